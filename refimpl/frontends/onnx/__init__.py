"""Reading ONNX models. Importing this package imports `onnx`."""

from refimpl.errors import needs_extra

with needs_extra("onnx", "reading ONNX"):
    from refimpl.frontends.onnx import (
        casts,
        control,
        convolution,
        indexing,
        layers,
        pointwise,
        quantisation,
        randomness,
        reductions,
        selection,
        sequences,
        structure,
    )

__all__ = [
    "casts",
    "control",
    "convolution",
    "indexing",
    "layers",
    "pointwise",
    "quantisation",
    "randomness",
    "reductions",
    "selection",
    "sequences",
    "structure",
]
