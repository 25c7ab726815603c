"""Reading PyTorch programs. Importing this package imports `torch`."""

from refimpl.errors import needs_extra

with needs_extra("torch", "reading PyTorch programs"):
    from refimpl.frontends.torch import (
        checks,
        complex_numbers,
        control,
        float8,
        indexing,
        layers,
        pointwise,
        quantisation,
        recurrent,
        reductions,
        structure,
    )

__all__ = [
    "checks",
    "complex_numbers",
    "control",
    "float8",
    "indexing",
    "layers",
    "pointwise",
    "quantisation",
    "recurrent",
    "reductions",
    "structure",
]
