"""A hash of all that Numba would read in compiling a user's function."""

import hashlib
import inspect
import sys
import uuid
from collections.abc import Iterator
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

#: What these hold changes only with the versions that the cache is keyed by.
_LIBRARIES = ("builtins", "math", "cmath", "operator", "numpy", "numba")
_PLAIN = (int, float, complex, str, bytes, NoneType, EllipsisType, np.generic, np.dtype)


def fingerprint(*objects: Any) -> str:
    parts = _parts([objects, _extensions()], frozenset(), set())
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()


def _extensions() -> list[Any]:
    """What users have taught Numba. Any call, method or operator may lead to one of these."""
    if "numba" not in sys.modules:  # then there are none, and a warm start need not import it
        return []
    from numba.core import imputils
    from numba.core.typing import templates

    typing, lowering = templates.builtin_registry, imputils.builtin_registry
    found = [
        getattr(template, "_overload_func", None)
        for template in typing.functions + typing.attributes
    ]
    found += [entry[0] for entry in lowering.functions + lowering.getattrs + lowering.casts]
    return [
        function
        for function in found
        if function and _package_of(inspect.unwrap(function)) not in (*_LIBRARIES, "fastpath")
    ]


def _package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", None)).partition(".")[0]


def _parts(thing: Any, names: frozenset[str], seen: set[Any]) -> Iterator[Any]:
    """`names` are those that the function at hand mentions, and so may read from a module."""
    yield getattr(thing, "targetoptions", None)
    if hasattr(thing, "py_func") and getattr(thing, "signatures", None):
        yield uuid.uuid4()  # Numba reuses its code, which holds what the globals once were
    thing = inspect.unwrap(thing)  # from under Numba's decorators
    module = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    inner: Any = ()
    if isinstance(thing, ModuleType | FunctionType) and (thing, names) in seen:
        yield thing.__name__
    elif str(module).partition(".")[0] in _LIBRARIES and hasattr(thing, "__name__"):
        yield module, thing.__name__
    elif isinstance(thing, ModuleType):
        seen.add((thing, names))
        inner = _mentioned(vars(thing), names)
    elif isinstance(thing, FunctionType):
        seen.add((thing, names))
        names = frozenset(_names_in(thing.__code__))
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        inner = [thing.__code__, thing.__defaults__, cells, _mentioned(thing.__globals__, names)]
    elif isinstance(thing, CodeType):
        yield thing.co_code, thing.co_names, thing.co_argcount, thing.co_exceptiontable
        inner = thing.co_consts
    elif isinstance(thing, np.ndarray):
        yield thing.dtype, thing.shape, hashlib.sha256(thing.tobytes()).digest()
    elif isinstance(thing, tuple | list | dict):
        yield type(thing), getattr(thing, "_fields", None), len(thing)
        inner = thing.items() if isinstance(thing, dict) else thing
    else:  # what cannot be seen into may have changed, so the kernel is compiled again
        is_plain = isinstance(thing, _PLAIN) or type(thing).__module__.startswith(
            "numba.core.types"
        )
        yield repr(thing) if is_plain else uuid.uuid4()
    for item in inner:
        yield from _parts(item, names, seen)


def _mentioned(namespace: dict[str, Any], names: frozenset[str]) -> list[tuple[str, Any]]:
    return [(name, namespace[name]) for name in sorted(names & namespace.keys())]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
