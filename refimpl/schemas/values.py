"""The values of a call's arguments: one plain form for each type, and its text."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from refimpl.errors import InputError, TraceError, UnsupportedError
from refimpl.ir.dims import Expr
from refimpl.ir.types import DType, as_dtype
from refimpl.schemas.schema import Schema, Type

#: PyTorch's name and number for each dtype that it shares with truefold.
SCALAR_TYPES = {
    "uint8": ("Byte", 0),
    "int8": ("Char", 1),
    "int16": ("Short", 2),
    "int32": ("Int", 3),
    "int64": ("Long", 4),
    "float16": ("Half", 5),
    "float32": ("Float", 6),
    "float64": ("Double", 7),
    "bool": ("Bool", 11),
    "bfloat16": ("BFloat16", 15),
    "uint16": ("UInt16", 27),
    "uint32": ("UInt32", 28),
    "uint64": ("UInt64", 29),
}
_DTYPE_NAMES = {key: name for name, (word, n) in SCALAR_TYPES.items() for key in (word.lower(), n)}
_CHOICES = {
    "MemoryFormat": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
    "Layout": ("strided",),
}
#: For some base types, what takes a front end's own objects. Every front end has one for "Tensor".
Readers = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Slot:
    """In a node's arguments, what stands for one of its operands or one of its sizes."""

    number: int


def bind(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], readers: Readers
) -> list[Any]:
    """A plain value for every argument of `schema`, in order."""
    names = [parameter.name for parameter in schema.arguments]
    positional = [parameter.name for parameter in schema.arguments if not parameter.is_keyword]
    given = dict(zip(positional, args, strict=False))
    problems = [f"there is no argument {name!r}" for name in kwargs if name not in names]
    problems += [f"argument {name!r} is given twice" for name in kwargs if name in given]
    if len(args) > len(positional):
        problems.append(f"{len(args)} positional arguments are too many")
    given |= kwargs
    values = []
    for it in schema.arguments:
        if it.name not in given:
            problems += [] if it.default_text else [f"argument {it.name!r} is missing"]
            values.append(it.default)
            continue
        try:
            values.append(plain(it.type, given[it.name], readers))
        except InputError as error:
            problems.append(f"argument {it.name!r} {error}")
    if problems:
        raise InputError(f"{', '.join(problems)}. The op is {schema}")
    return values


def plain(wanted: Type, value: Any, readers: Readers) -> Any:
    """None, a bool, an int, a size, a float, a str, a dtype, a tensor, or a tuple of these."""
    if value is None and wanted.is_optional:
        return None
    try:
        if not wanted.is_list and value is not None:
            item = readers[wanted.base](value) if wanted.base in readers else value
            return item if wanted.base == "Tensor" else _plain_item(wanted.base, item)
        if isinstance(value, list | tuple) or (wanted.base != "Tensor" and np.ndim(value) == 1):
            return tuple(plain(wanted.item, it, readers) for it in value)
        if wanted.length and wanted.base != "Tensor":
            return (plain(wanted.item, value, readers),) * wanted.length
    except TraceError:
        raise  # a traced number, which asks for its value
    except (TypeError, ValueError, OverflowError, UnsupportedError):
        pass
    raise InputError(f"must be {wanted}, not {value!r:.60}")


def _plain_item(base: str, value: Any) -> Any:
    is_bool = isinstance(value, bool | np.bool_)
    match base:
        case "SymInt" if isinstance(value, Expr | Slot):
            return value
        case "bool" | "Scalar" if is_bool:
            return bool(value)
        case "Scalar" if isinstance(value, int | np.integer):
            return _plain_item("int", value)
        case "int" | "SymInt" if not is_bool and -(2**63) <= operator.index(value) < 2**63:
            return operator.index(value)
        case "float" | "Scalar" if isinstance(value, Real) and not is_bool:
            return float(value)
        case "str" | "Device" if isinstance(value, str):
            return str(value)
        case "MemoryFormat" | "Layout" if value in _CHOICES[base]:
            return value
        case "ScalarType":
            return scalar_type(value)
    raise TypeError


def scalar_type(value: Any) -> DType:
    """A dtype, given as NumPy or as PyTorch names it. As in PyTorch, "float" is float32."""
    if isinstance(value, str | int):
        value = _DTYPE_NAMES.get(value, value)
        if value not in SCALAR_TYPES:
            raise InputError(f"{value!r} is not a dtype ({', '.join(SCALAR_TYPES)} are)")
    return as_dtype(value)


def format_value(value: Any) -> str:
    """A plain value as the parser reads it back, bit for bit but for the payload of a NaN."""
    match value:
        case tuple():
            return f"[{', '.join(map(format_value, value))}]"
        case Slot(number):
            return f"%{number}"
        case str():
            return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
    return str(value)


def items_of(value: Any) -> Iterator[Any]:
    """What a plain value holds, whether it is a list, optional, or neither."""
    return (it for it in (value if isinstance(value, tuple) else [value]) if it is not None)


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map_items(function, it) for it in value)
    return None if value is None else function(value)
