"""Placeholder kernels, which let a model be written before its kernels are."""

from refimpl.custom.codegen.signatures import owning_type, return_type
from refimpl.errors import UnsupportedError
from refimpl.schemas.c_interface import identifier
from refimpl.schemas.schema import TENSOR, Parameter, Schema

_EMPTY_TENSOR = "at::empty({0})"


def stub_body(schema: Schema) -> str:
    """A statement that returns something of the right type, or nothing if there is no result."""
    if len(schema.returns) == 1:
        return f"return {_stand_in(schema, *schema.returns)};"
    if not schema.returns:
        return ""
    if len(schema.outs) == len(schema.returns):
        results = [identifier(parameter.name) for parameter in schema.outs]
    else:
        results = [_empty(schema, parameter) for parameter in schema.returns]
    return f"return {return_type(schema)}({', '.join(results)});"


def _stand_in(schema: Schema, result: Parameter) -> str:
    if schema.outs:
        return identifier(schema.outs[0].name)
    for argument in schema.arguments:
        if argument.type == result.type and (argument.is_written or not result.is_written):
            return _owned(identifier(argument.name), result)
    return _empty(schema, result)


def _owned(name: str, result: Parameter) -> str:
    """An argument only borrows a list or a string."""
    if not result.type.is_list and result.type.base != "str":
        return name
    owner = owning_type(result.type)
    if not result.type.is_optional:
        return f"{owner}({name}.begin(), {name}.end())"
    copy = f"{owner}(std::in_place, {name}->begin(), {name}->end())"
    return f"{name}.has_value() ? {copy} : std::nullopt"


def _empty(schema: Schema, result: Parameter) -> str:
    if result.type != TENSOR or result.is_written:
        raise UnsupportedError(f"no stub can be made for {schema}: nothing can stand for {result}")
    return _EMPTY_TENSOR
