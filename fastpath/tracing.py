"""`jit`: Python functions, compiled for the CPU or a GPU as they are called."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from fastpath.programs import checked_threads, compile
from fastpath.runtime.dispatch_cache import NativeDispatchCache
from fastpath.runtime.program import Program, unchecked_call
from refimpl.errors import InputError
from refimpl.frontends.numpy.arguments import positional_names
from refimpl.frontends.python.explaining import Explanation
from refimpl.frontends.python.jitting import Jitted
from refimpl.frontends.python.target import DispatchCache, Run, Target
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array, as_dtype

Function = Callable[..., Any]


@overload
def jit(function: Function, /, *args: Any, **options: Any) -> Function: ...
@overload
def jit(**options: Any) -> Callable[[Function], Function]: ...
def jit(  # type: ignore[misc]
    function: Function | None = None,
    /,
    device: str = "cpu",
    threads: int | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    check: bool = False,
    strict: bool = False,
) -> Any:
    """`function`, compiled. Also a decorator, with or without options.

    It does what `function` does. What cannot be compiled stays in Python, or with `strict` raises.
    Each value of a static argument compiles again. With `check`, each program that it compiles is
    checked on its first call.
    """
    checked_threads(device, threads)
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)

    def wrap(function: Function) -> Jitted:
        static = _static_names(function, numbers, names)
        return Jitted(function, _Compiler(device, threads, check), static, strict)

    return wrap if function is None else wrap(function)


def explain(jitted: Function, /) -> Explanation:
    """What has been compiled, what stays in Python and why, and each recompile's cause."""
    function = getattr(jitted, "__func__", jitted)
    if not isinstance(function, Jitted):
        raise InputError(f"explain takes what fastpath.jit returned, not {jitted!r}")
    return function.explain()


@dataclass(frozen=True)
class _Compiler(Target):
    device: str
    threads: int | None
    check: bool

    least_work = 20_000

    def compile(self, graph: Graph) -> Run:
        return compile(graph, device=self.device, threads=self.threads, check=self.check)

    def dispatch_cache(self) -> DispatchCache:
        return _NativeCache()

    def outline(self, name: str, value: Any) -> Array | None:
        if self.device != "cuda":
            return None
        from fastpath.cuda.arrays import borrow, is_on_device
        from fastpath.cuda.discovery import find_device

        return borrow(find_device(), name, value).outline() if is_on_device(value) else None


class _NativeCache(NativeDispatchCache, DispatchCache):
    def remember(self, inputs: Sequence[Any], program: Run, taken: Sequence[Any]) -> None:
        if all(map(_is_described, inputs)):
            faster = unchecked_call(program, taken) if isinstance(program, Program) else None
            self.add(inputs, faster or program)


def _is_described(value: Any) -> bool:
    """Whether its description is all there is to know. A dtype is named by its address."""
    if type(value) is not np.ndarray:
        return type(value) is float
    return value.dtype is as_dtype(value.dtype) and value.flags.c_contiguous


def _static_names(function: Function, numbers: list[int], names: list[str]) -> frozenset[str]:
    positional = positional_names(function, max(numbers, default=0) + 1)
    if min(numbers, default=0) < 0:
        raise InputError(f"static_argnums count from 0, so cannot be {numbers}")
    static = frozenset([*names, *(positional[number] for number in numbers)])
    parameters = inspect.signature(function).parameters if static else {}
    takes_any = any(
        parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        for parameter in parameters.values()
    )
    if not takes_any and (unknown := static - parameters.keys()):
        raise InputError(f"static arguments {sorted(unknown)} are not among {list(parameters)}")
    return static
