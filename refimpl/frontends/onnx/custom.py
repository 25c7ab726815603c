"""Custom ops as ONNX nodes: `ns::name.overload` has the domain "ns" and the type "name.overload".

Its tensors are the node's inputs, in order, and its other arguments are attributes. The outputs are
the new tensors, and then each written one after the call. The writer is in `writing/custom.py`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from refimpl.errors import LoadError, UnsupportedError
from refimpl.frontends.onnx.converters import CONVERTERS, Item, dtype_from_onnx
from refimpl.frontends.onnx.schemas import op_name
from refimpl.ir.builder import Builder
from refimpl.ops.custom import emit_call
from refimpl.schemas.registry import DEFINITIONS
from refimpl.schemas.schema import Parameter, Schema
from refimpl.schemas.values import bind
from refimpl.tensor import Tensor

_READERS: dict[str, Any] = {
    "Tensor": lambda tensor: tensor.value,
    "bool": lambda it: bool(it) if it in (0, 1) else it,
    "ScalarType": lambda it: dtype_from_onnx(it) if isinstance(it, int) else it,
}


def custom_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}::{node.op_type}"


def custom_schema(node: onnx.NodeProto) -> Schema | None:
    definition = None if op_name(node) in CONVERTERS else DEFINITIONS.get(custom_name(node))
    return definition.schema if definition else None


def tensor_arguments(schema: Schema) -> list[Parameter]:
    tensors = [parameter for parameter in schema.arguments if parameter.is_tensor]
    if any(parameter.type.is_list for parameter in tensors[:-1]):
        raise UnsupportedError(f"in ONNX only the last tensor argument can be a list: {schema}")
    return tensors


def convert_custom(
    builder: Builder, schema: Schema, node: onnx.NodeProto, inputs: Sequence[Item]
) -> list[Item]:
    tensors = tensor_arguments(schema)
    if any(isinstance(operand, tuple) for operand in inputs):
        raise LoadError("its inputs must be tensors")
    named: dict[str, Any] = {
        parameter.name: None for parameter in schema.arguments if may_be_left_out(parameter)
    }
    named |= zip((parameter.name for parameter in tensors), inputs, strict=False)
    if tensors and tensors[-1].type.is_list:
        named[tensors[-1].name] = inputs[len(tensors) - 1 :]
    elif len(inputs) > len(tensors):
        raise LoadError(f"it has {len(inputs)} inputs, but the op is {schema}")
    for attribute in node.attribute:
        if any(attribute.name == parameter.name for parameter in tensors):
            raise LoadError(f"{attribute.name!r} must be an input, not an attribute")
        named[attribute.name] = _attribute(attribute)
    call = emit_call(builder, schema, bind(schema, (), named, _READERS))
    return [Tensor(builder, value) for value in call.outputs]


def may_be_left_out(argument: Parameter) -> bool:
    """Whether a node that does not give this argument means None."""
    return argument.type.is_optional and argument.default is None


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    items = value if isinstance(value, list) else [value]
    if attribute.type in (attribute.FLOAT, attribute.FLOATS):
        items = _exact(items, attribute.doc_string)
    items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    return items if isinstance(value, list) else items[0]


def _exact(rounded: list[float], noted: str) -> list[float]:
    """An attribute is a float32, so the writer notes the float64 that it came from."""
    try:
        exact = [float(word) for word in noted.split()]
    except ValueError:
        return rounded
    with np.errstate(over="ignore"):
        is_current = np.array_equal(np.array(exact, np.float32), rounded, equal_nan=True)
    return exact if is_current else rounded
