"""`jit`: trace and compile a NumPy function when it is first called with each kind of arguments."""

import functools
import threading
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from fastpath.compiler import checked_threads, compile
from fastpath.runtime.program import Program
from refimpl.errors import InputError
from refimpl.frontends.numpy.recording import NeedsValueError
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.numpy.tracing import positional_names, trace_call
from refimpl.ops.precision import settings

Function = Callable[..., Any]


@overload
def jit(function: Function, /, device: str = ..., threads: int | None = ...) -> Function: ...
@overload
def jit(*, device: str = ..., threads: int | None = ...) -> Callable[[Function], Function]: ...
def jit(
    function: Function | None = None, /, device: str = "cpu", threads: int | None = None
) -> Any:
    """`function`, compiled. Also a decorator, with or without options.

    Arrays, floats and ints are inputs. An argument of any other type, and a number whose value the
    function needs (as an axis, or in an `if`), is fixed: each new value compiles again.
    """
    checked_threads(device, threads)
    if function is None:
        return functools.partial(jit, device=device, threads=threads)
    compiled = _Specialisations(
        function, functools.partial(compile, device=device, threads=threads)
    )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled.call(args, kwargs)

    return call


class _Specialisations:
    def __init__(self, function: Function, compile: Callable[..., Program]) -> None:
        positional_names(function, 0)  # refuses what is not callable
        self.function, self.compile = function, compile
        self.names = functools.cache(functools.partial(positional_names, function))
        self.programs: dict[tuple[Any, ...], Program] = {}
        #: The numbers whose values the function has needed.
        self.needed: frozenset[str] = frozenset()
        self.tracing = threading.RLock()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key: list[Any] = [*settings.get().items()]
        inputs, fixed = [], []
        for name, argument in (*zip(self.names(len(args)), args, strict=True), *kwargs.items()):
            kind = type(argument)
            if kind is np.ndarray:
                key.append((name, argument.dtype, argument.shape, argument.flags.c_contiguous))
            elif isinstance(argument, Tracer):
                return self.function(*args, **kwargs)  # called from a function that is being traced
            elif name not in self.needed and (
                kind is float or (kind is int and abs(argument) < 2**31)
            ):
                key.append((name, kind))
            elif hasattr(argument, "__array__") and not isinstance(argument, type):
                array = np.asarray(argument)
                key.append((name, kind, array.dtype, array.shape, array.flags.c_contiguous))
            else:
                key.append((name, _fixed_key(name, argument)))
                fixed.append(name)
                continue
            inputs.append(argument)
        program = self.programs.get(signature := tuple(key))
        if program is None:
            with self.tracing:
                try:
                    program = self.programs.get(signature) or self.compile(
                        trace_call(self.function, args, kwargs, fixed)
                    )
                except NeedsValueError as error:
                    if error.arguments <= self.needed:
                        raise
                    self.needed |= error.arguments
                    return self.call(args, kwargs)
                self.programs[signature] = program
        return program(*inputs)


def _fixed_key(name: str, argument: Any) -> Any:
    """Equal only for arguments that nothing can tell apart, unlike 1 and 1.0, or 0.0 and -0.0."""
    if type(argument) in (tuple, list):
        return type(argument), *(_fixed_key(name, item) for item in argument)
    if isinstance(argument, np.ndarray | dict | set) or type(argument).__hash__ is None:
        raise InputError(
            f"argument {name!r} is, or holds, a {type(argument).__name__}. "
            "Pass each array as an argument of its own, and other things as hashable values"
        )
    return type(argument), argument.hex() if isinstance(argument, float) else argument
