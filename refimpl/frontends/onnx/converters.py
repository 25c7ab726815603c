"""The table of ONNX ops, and what a converter may ask about the node it converts.

A converter is `function(context, *inputs, **attributes)`. An input that the node leaves out is
None, and the defaults of its keywords are those of the specification.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx

from refimpl.errors import LoadError, UnsupportedError
from refimpl.frontends.shared.known import KnownValues
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, Expr
from refimpl.ir.types import Array, DType, as_dtype
from refimpl.tensor import Tensor

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


@dataclass
class Context:
    builder: Builder
    known: KnownValues
    opset: int
    output_count: int

    def sizes(self, operand: Tensor | list[int], role: str) -> list[Any]:
        """The elements of an operand that later opsets moved from an attribute to an input."""
        if not isinstance(operand, Tensor):
            return list(operand)
        known = self.known[operand.value]
        if known is None:
            raise UnsupportedError(
                f"its {role} must follow from shapes and constants, not from data"
            )
        if operand.dtype.kind not in "iu":
            raise LoadError(f"its {role} must be integers, not {operand.dtype}")
        return [size if isinstance(size, Expr) else int(size) for size in known.flat]

    def integers(self, operand: Tensor | list[int], role: str) -> list[int]:
        sizes: list[Dim] = self.sizes(operand, role)
        if any(isinstance(size, Expr) for size in sizes):
            raise UnsupportedError(f"its {role} must be constant, not {sizes}")
        return [size for size in sizes if isinstance(size, int)]


def dtype_from_onnx(element_type: int) -> DType:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise LoadError(f"{element_type} is not an ONNX element type")
    try:
        return as_dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except UnsupportedError:
        name = onnx.TensorProto.DataType.Name(element_type).lower()
        raise UnsupportedError(f"element type {name} is not supported") from None


def array_from_onnx(tensor: onnx.TensorProto) -> Array:
    dtype = dtype_from_onnx(tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise LoadError(f"the data of {tensor.name!r} is in another file. Use refimpl.load(path)")
    try:
        if any(size < 0 for size in tensor.dims):
            raise ValueError("a size is negative")
        array = onnx.numpy_helper.to_array(tensor)
        return array.view("u1") != 0 if dtype.kind == "b" else array.astype(dtype, copy=False)
    except (ValueError, TypeError) as error:
        raise LoadError(f"tensor {tensor.name!r} is damaged: {error}") from None
