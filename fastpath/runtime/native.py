"""The runtime's own native functions. Each is compiled only if the cache lacks it."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

from fastpath.cpu.code import ObjectCode, object_code
from fastpath.cpu.loader import LoadedCode
from fastpath.cpu.target import Target, host
from fastpath.runtime import layout
from fastpath.runtime.cpython import builtin, forever, has_known_layout
from refimpl.errors import UnsupportedError
from refimpl.ir.types import Array


def runtime_code(module: str, name: str, target: Target) -> ObjectCode:
    def build(symbol: str) -> bytes:
        from fastpath.cpu.compilation import compile_module
        from fastpath.runtime.translating import translate

        function = getattr(import_module(f"fastpath.runtime.{module}"), name)
        return compile_module(partial(translate, function), symbol, target)

    return object_code(f"{module}.{name} {target}", build)


@cache
def runtime_address(module: str, name: str) -> int:
    if sys.maxsize < 2**32 or sys.byteorder != "little":
        raise UnsupportedError("the fast path needs a 64-bit, little-endian machine")
    code = forever(runtime_code(module, name, host()))
    return forever(LoadedCode([code])).addresses[0]


@cache
def runner() -> Callable[[int, int, int, int], int]:
    """`runner.run`. ctypes releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(runtime_address("runner", "run"))


@cache
def entry(name: str) -> Callable[..., Any]:
    """A function of `entry.py`, or a slower one in Python where that cannot read objects."""
    if not has_known_layout():
        return _STAND_INS[name]
    return builtin(name, runtime_address("entry", name), runtime_address("runner", "run"))


def _describe_nothing(*arguments: Any) -> bytes:
    """So no call is remembered, and each checks its arguments in Python."""
    return b""


def _start_in_python(frame: Array, *arrays: Array) -> int:
    for slot, array in enumerate(arrays, layout.ARGUMENTS):
        frame[slot] = array.ctypes.data
    return int(frame[layout.FIRST_STEP])


_STAND_INS: dict[str, Callable[..., Any]] = {
    "describe": _describe_nothing,
    "start": _start_in_python,
}
