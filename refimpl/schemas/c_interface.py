"""How a C kernel takes the arguments of its schema. `fastpath/cpu/external.py` makes the call."""

from refimpl.schemas.schema import Parameter, Schema, Type

_PREAMBLE = """#include <stdint.h>

#ifndef TRUEFOLD_OPERAND
#define TRUEFOLD_OPERAND
/* Dense and row-major. The dtype is numbered as in PyTorch. An absent tensor has no data. */
typedef struct { void *data; const int64_t *shape; int64_t rank, dtype; } truefold_operand;
#endif
"""
_ITEM_TYPES = {
    "Tensor": "truefold_operand",
    **dict.fromkeys(["float", "Scalar"], "double"),
    **dict.fromkeys(["int", "SymInt", "bool", "ScalarType"], "int64_t"),
    **dict.fromkeys(["str", "MemoryFormat", "Layout", "Device"], "char *const"),
}
#: The keywords of C and C++, and the macros and types that a generated file is sure to meet.
RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
    concept const const_cast constexpr continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int linux long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    struct switch template this throw true try typedef typeid typename union unix unsigned using
    virtual void volatile while xor xor_eq char8_t char16_t char32_t co_await co_return co_yield
    consteval constinit thread_local typeof wchar_t assert errno stderr stdin stdout int64_t
    truefold_operand EOF INFINITY NAN NULL""".split()  # noqa: SIM905
)


def identifier(name: str) -> str:
    """A name from a schema, as one that C and C++ allow. Different names stay different."""
    return f"{name}_" if name.rstrip("_") in RESERVED else name


def c_parameters(schema: Schema) -> list[Parameter]:
    """The arguments, and then the new tensors for the kernel to fill."""
    results = enumerate(schema.fresh_returns)
    return [
        *schema.arguments,
        *(Parameter(parameter.type, f"result{at}") for at, parameter in results),
    ]


def is_by_value(wanted: Type) -> bool:
    """All else goes by pointer, which is null for None. A list's length follows its pointer."""
    return not (wanted.is_list or wanted.is_optional or wanted.base == "Tensor")


def c_declaration(schema: Schema, symbol: str) -> str:
    """The prototype of a kernel, which returns 0, or any other status to make the run fail."""
    parameters: dict[str, str] = {}

    def declare(c_type: str, name: str) -> None:
        while name in parameters:  # an argument may be called "result0" or "xs_count"
            name += "_"
        parameters[name] = c_type + name

    for parameter in c_parameters(schema):
        item = _ITEM_TYPES[parameter.type.base]
        by_value = "const char *" if "char" in item else f"{item} "
        declare(
            by_value if is_by_value(parameter.type) else f"const {item} *",
            identifier(parameter.name),
        )
        if parameter.type.is_list:
            declare("int64_t ", f"{parameter.name}_count")
    return f"{_PREAMBLE}\nint {symbol}({', '.join(parameters.values()) or 'void'});\n"
