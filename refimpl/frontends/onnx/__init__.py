"""Reading ONNX models. Importing this package imports `onnx`."""

from refimpl.errors import needs_extra

with needs_extra("onnx", "reading ONNX"):
    from refimpl.frontends.onnx import (
        casts,
        convolution,
        layers,
        pointwise,
        quantisation,
        selection,
        structure,
    )

__all__ = ["casts", "convolution", "layers", "pointwise", "quantisation", "selection", "structure"]
