"""Reading ONNX models. Importing this package imports `onnx`."""

from refimpl.errors import needs_extra

with needs_extra("onnx", "reading ONNX"):
    from refimpl.frontends.onnx import convolution, layers, pointwise, quantisation, structure

__all__ = ["convolution", "layers", "pointwise", "quantisation", "structure"]
