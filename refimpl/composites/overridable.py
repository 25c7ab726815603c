"""A weight that is only the default of an input."""

from refimpl.composites.composite import Composite
from refimpl.ir.types import TensorType
from refimpl.tensor import Tensor


class Overridable(Composite):
    """x, a constant. In a written ONNX model it is the default of the input named `input`."""

    input: str
    has_effect = True  # a caller may pass it even if nothing reads it
    never_folded = "a caller may override it, and freeze_defaults is not set"

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Tensor) -> Tensor:
        return x
