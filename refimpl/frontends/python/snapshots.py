"""The membrane of `refimpl.trace`: what the function reads from outside is fixed as it is now.

So nothing needs a guard, and a library may be called for real. What a graph could not repeat at
each run is still refused: a change to something outside, output, and a random draw.
"""

import builtins
import functools
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from refimpl.errors import TraceError, locate
from refimpl.frontends.numpy.recording import line_of
from refimpl.frontends.numpy.views import traced
from refimpl.frontends.python import purity
from refimpl.frontends.python.calls import Reader, Wrapper
from refimpl.frontends.python.guards import Source
from refimpl.frontends.python.proxies import Handle, find, unwrapped
from refimpl.ir.types import read_only_view

_DRAWING = ("numpy.random", "random", "_random", "time")
_ADVICE = "Do that outside, and pass the result as an argument, or use fastpath.jit"


class Snapshot(Reader):
    def run(self, function: Any, arguments: Sequence[tuple[str, Any]], count: int) -> Any:
        """Call `function` behind the membrane. The first `count` arguments go by position."""
        lifted = [(name, self.lift(it, self.guards.fixed(it, name))) for name, it in arguments]
        callee = self.lift(function, self.guards.fixed(function, getattr(function, "__name__", "")))
        try:
            returned = callee(*(it for _, it in lifted[:count]), **dict(lifted[count:]))
        except ValueError as error:
            if type(error) is not ValueError or "read-only" not in str(error):
                raise
            refusal = TraceError("a graph cannot write to a real array")
            locate(refusal, "", line_of(error))
            self.recording.refuse(refusal, "Pass that array as an argument")
        self.require_unchanged()
        return returned

    def lift_numeric(self, value: Any, source: Source) -> Any:
        if (
            type(value) is np.ndarray
            and self.attempt.traces_all_arrays
            and value.dtype.kind in "biuf"
        ):
            with self.recording.outside(0):
                return self.register(value, source, traced(self.recording, value))
        if type(value) is np.ndarray:
            return self.register(value, source, read_only_view(value))
        return value if type(value) in (int, float) else None

    def note(self, source: Source, fact: object, text: str) -> bool:
        return True

    def proxy(self, value: Any, source: Source) -> Any:
        """Only what may lead to an effect is watched."""
        if any(value is it for it in (exec, globals)):  # they look at their caller
            return value
        is_watched = type(value) in (ModuleType, FunctionType, BuiltinFunctionType)
        is_watched |= purity.is_numpys(value) or value is type or isinstance(value, Wrapper)
        is_watched |= _draws(value) or _is_users_object(value) or type(value) is functools.partial
        if not is_watched and not isinstance(value, type):
            self.attempt.unwatched = type(value).__name__
        return super().proxy(value, source) if is_watched else value

    def unguarded(self, cause: str, function: Callable[..., Any], /, *args: Any) -> Any:
        return function(*map(unwrapped, args))

    def traces_creation(self, function: Any) -> bool:
        return False

    def call_numpy(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _call_for_real(function, args, kwargs)

    def call_other(
        self, callee: Handle, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        value = callee.value
        makes_generator = isinstance(value, type) or getattr(value, "__name__", "") == "default_rng"
        is_seeded = makes_generator and any(seed is not None for seed in (*args, *kwargs.values()))
        if value is builtins.print or value is builtins.input or (_draws(value) and not is_seeded):
            cause = f"the call of {callee.name} would happen once, and not at each run of the graph"
            self.recording.refuse(cause, _ADVICE)
        function = value if callee.kind is FunctionType else find(callee.kind, "__call__")[0]
        if _is_users(function):
            return super().call_other(callee, source, args, kwargs)
        return _call_for_real(value, args, kwargs)


def _call_for_real(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = {name: unwrapped(argument) for name, argument in kwargs.items()}
    return function(*map(unwrapped, args), **named)


def _draws(value: Any) -> bool:
    """Whether it is a generator of random numbers, or a function of one, or reads a clock."""
    if isinstance(value, ModuleType):
        return False
    owners = value, type(value), type(getattr(value, "__self__", None))
    modules = map(purity.module_of, owners if callable(value) else owners[1:2])
    return any(name in _DRAWING or name.startswith("numpy.random.") for name in modules)


def _is_users(function: Any) -> bool:
    if type(function) is not FunctionType or purity.module_of(function).startswith(_OURS):
        return False
    return not purity.is_library_file(function.__code__.co_filename)


def _is_users_object(value: Any) -> bool:
    kind: Any = type(value)
    module = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__array__")
    is_ours = kind.__module__.startswith(_OURS) or not purity.is_mutable_class(kind)
    return kind is SimpleNamespace or (
        is_plain and not is_ours and not purity.is_library_file(module)
    )


_OURS = ("refimpl.", "fastpath.")
