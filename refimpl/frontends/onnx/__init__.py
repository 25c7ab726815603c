"""Reading ONNX models. Importing this package imports `onnx`."""

from refimpl.errors import needs_extra

with needs_extra("onnx", "reading ONNX"):
    from refimpl.frontends.onnx import layers, pointwise, quantisation, structure

__all__ = ["layers", "pointwise", "quantisation", "structure"]
