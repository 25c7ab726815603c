"""Reading ONNX models. Importing this package imports `onnx`."""

from refimpl.errors import needs_extra

with needs_extra("onnx", "reading ONNX"):
    from refimpl.frontends.onnx import (
        attention,
        control,
        convolution,
        indexing,
        layers,
        microsoft,
        norms,
        pointwise,
        pools,
        quantisation,
        randomness,
        recurrent,
        reductions,
        resampling,
        selection,
        sequences,
        signals,
        structure,
    )

__all__ = [
    "attention",
    "control",
    "convolution",
    "indexing",
    "layers",
    "microsoft",
    "norms",
    "pointwise",
    "pools",
    "quantisation",
    "randomness",
    "recurrent",
    "reductions",
    "resampling",
    "selection",
    "sequences",
    "signals",
    "structure",
]
