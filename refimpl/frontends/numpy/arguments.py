"""Arguments that hold others: tuples, lists, dicts, and instances of Python classes."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import MethodType, SimpleNamespace
from typing import Any

from refimpl.errors import InputError
from refimpl.ir.types import TensorType

_MAX_DEPTH = 32
#: An array on a GPU has one of these, and may well lack `__array__`.
_ON_A_GPU = "__dlpack__", "__cuda_array_interface__"


def parts_of(argument: Any) -> Mapping[Any, Any] | None:
    """What `argument` holds, by key, position or attribute. None if it is a leaf."""
    kind: Any = type(argument)
    if isinstance(argument, dict | tuple | list) and getattr(argument, "__dict__", None):
        raise InputError(f"a {kind.__name__} has both items and attributes. Pass them apart")
    if kind is MethodType:
        return {"__func__": argument.__func__, "__self__": argument.__self__}
    if isinstance(argument, dict):
        return argument
    if isinstance(argument, tuple | list):
        return dict(zip(getattr(kind, "_fields", range(len(argument))), argument, strict=True))
    if kind is TensorType or hasattr(kind, "__array__"):
        return None
    has_only_attributes = kind.__new__ is object.__new__ and (
        kind.__hash__ in (None, object.__hash__) or dataclasses.is_dataclass(kind)
    )
    if not has_only_attributes and kind is not SimpleNamespace:
        return None
    if any(hasattr(kind, it) or it in getattr(argument, "__dict__", ()) for it in _ON_A_GPU):
        return None
    state: Any = object.__getstate__(argument)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state or None


def walk(name: str, argument: Any, depth: int = 0) -> Iterator[tuple[str, Any, Any]]:
    """`argument` and all that it holds, each with a dotted name and its keys (None for a leaf)."""
    if depth > _MAX_DEPTH:
        raise InputError(f"argument {name.split('.')[0]!r} holds itself, or is nested too deep")
    parts = parts_of(argument)
    yield name, argument, None if parts is None else tuple(parts)
    for key, part in (parts or {}).items():
        yield from walk(f"{name}.{key}", part, depth + 1)


def replace_leaves(function: Callable[[str, Any], Any], name: str, argument: Any) -> Any:
    """`argument` with `function(name, leaf)` for each leaf. What holds a new leaf is a copy."""
    parts = parts_of(argument)
    if parts is None:
        return function(name, argument)
    new = {key: replace_leaves(function, f"{name}.{key}", part) for key, part in parts.items()}
    if all(new[key] is part for key, part in parts.items()):
        return argument
    if type(argument) is MethodType:
        return MethodType(*new.values())
    if isinstance(argument, tuple | list):
        return getattr(argument, "_make", type(argument))(new.values())
    if isinstance(argument, dict):
        result = copy.copy(argument)
        result.update(new)
        return result
    kind: Any = type(argument)
    result = kind.__new__(kind)
    for key, part in new.items():
        object.__setattr__(result, key, part)
    return result


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional arguments. Those in `*args` are numbered."""
    if not callable(function):
        raise InputError(f"expected a function to trace, not {type(function).__name__}")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in
        parameters = []
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    rest = next(
        (parameter.name for parameter in parameters if parameter.kind is parameter.VAR_POSITIONAL),
        "args",
    )
    return names[:count] + [f"{rest}{number}" for number in range(count - len(names))]
