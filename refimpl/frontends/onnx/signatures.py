"""Checking a node against its converter's annotations, where `onnx` has no schema for its op."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from refimpl.errors import LoadError, UnsupportedError
from refimpl.frontends.onnx.converters import Converter, Item
from refimpl.tensor import Tensor

#: By annotation: whether the attribute is a list, and the types of its value or of its entries.
_KINDS: dict[Any, tuple[bool, Any]] = {
    **dict.fromkeys((int, int | None), (False, int)),
    **dict.fromkeys((float, float | None), (False, int | float)),
    **dict.fromkeys((Sequence[int], Sequence[int] | None), (True, int)),
    str: (False, str | bytes),
    Sequence[float]: (True, int | float),
    Sequence[bytes]: (True, bytes),
}


@cache
def _parameters(function: Converter) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def check_signature(
    converter: Converter, inputs: Sequence[Item], attributes: Mapping[str, Any]
) -> None:
    if any(isinstance(operand, tuple) for operand in inputs):
        raise LoadError("its inputs must be tensors")
    _, *parameters = _parameters(converter).values()
    for parameter, operand in zip(parameters, inputs, strict=False):
        if operand is None and parameter.annotation is Tensor:
            raise LoadError(f"its input {parameter.name!r} may not be empty")
    for parameter in parameters:
        if parameter.name in attributes:
            _check_attribute(parameter, attributes[parameter.name])


def passed_on(function: Converter, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """The attributes that a converter leaves to `function`, checked against its keywords."""
    for name, value in attributes.items():
        parameter = _parameters(function).get(name)
        if parameter is None or parameter.kind != parameter.KEYWORD_ONLY:
            raise UnsupportedError(f"its attribute {name!r} is not supported")
        _check_attribute(parameter, value)
    return attributes


def _check_attribute(parameter: inspect.Parameter, value: Any) -> None:
    is_list, kind = _KINDS.get(parameter.annotation, (isinstance(value, list), object))
    entries = value if isinstance(value, list) else [value]
    if is_list != isinstance(value, list) or not all(isinstance(it, kind) for it in entries):
        raise LoadError(f"its attribute {parameter.name!r} has the wrong type")
