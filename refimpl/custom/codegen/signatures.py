"""The C++ types in which PyTorch's dispatcher passes the arguments and results of a schema."""

from refimpl.schemas.c_interface import identifier
from refimpl.schemas.schema import TENSOR, Parameter, Schema, Type

_BASES = {
    **{name: f"at::{name}" for name in ("Tensor", "Scalar", "ScalarType", "MemoryFormat")},
    **{name: f"at::{name}" for name in ("Layout", "Device")},
    "str": "std::string",
    "int": "int64_t",
    "SymInt": "int64_t",
    "float": "double",
    "bool": "bool",
}


def declarator(schema: Schema, name: str) -> str:
    parameters = (f"{_argument_type(it)} {identifier(it.name)}" for it in schema.arguments)
    return f"{return_type(schema)} {name}({', '.join(parameters)})"


def argument_types(schema: Schema) -> str:
    """What tells two C++ functions of one name apart."""
    return f"({', '.join(map(_argument_type, schema.arguments))})"


def forwarding(schema: Schema, function: str) -> str:
    """The statement that passes every argument on."""
    return (
        f"return {function}({', '.join(identifier(formal.name) for formal in schema.arguments)});"
    )


def return_type(schema: Schema) -> str:
    types = [
        owning_type(parameter.type) + ("&" if _is_reference(parameter) else "")
        for parameter in schema.returns
    ]
    return f"std::tuple<{', '.join(types)}>" if len(types) > 1 else next(iter(types), "void")


def owning_type(wanted: Type) -> str:
    held = f"std::vector<{owning_type(wanted.item)}>" if wanted.is_list else _BASES[wanted.base]
    return f"std::optional<{held}>" if wanted.is_optional else held


def _argument_type(argument: Parameter) -> str:
    if _is_reference(argument):
        return "at::Tensor&"
    borrowed = _borrowing_type(argument.type)
    is_heavy = argument.type.base in ("Tensor", "Scalar") and "ArrayRef" not in borrowed
    return f"const {borrowed}&" if is_heavy else borrowed


def _borrowing_type(wanted: Type) -> str:
    if not wanted.is_list:
        held = "std::string_view" if wanted.base == "str" else _BASES[wanted.base]
    elif wanted.has_optional_items or wanted.base in ("bool", "str"):
        held = f"c10::List<{owning_type(wanted.item)}>"
    elif wanted.is_optional and _BASES[wanted.base] == "int64_t":
        return "at::OptionalIntArrayRef"
    else:
        held = f"at::ArrayRef<{_BASES[wanted.base]}>"
    return f"std::optional<{held}>" if wanted.is_optional else held


def _is_reference(parameter: Parameter) -> bool:
    return parameter.is_written and parameter.type == TENSOR
