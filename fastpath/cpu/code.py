"""Object code, which is found in the cache or else compiled."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from fastpath.cache import key_of, read_entry, write_entry
from fastpath.compile_scope import compile_scope
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target
from refimpl.locks import hold_during_forks


@dataclass(frozen=True)
class ObjectCode:
    """An object file that defines one function. This process can load it, and a linker can too."""

    symbol: str
    data: bytes = field(compare=False, repr=False)
    #: The library of each C kernel that it calls, by symbol.
    imports: dict[str, str] = field(compare=False, default_factory=dict)


_working = threading.RLock()
#: The code that live programs hold.
_known: WeakValueDictionary[str, ObjectCode] = WeakValueDictionary()


def kernel_code(source: KernelSource, target: Target) -> ObjectCode:
    def build(symbol: str) -> bytes:
        from fastpath.cpu.compilation import compile_kernel

        return compile_kernel(source, symbol, target)

    return object_code(_description(source, target), build, source.imports)


def is_compiled(source: KernelSource, target: Target) -> bool:
    symbol = key_of(_description(source, target))
    return symbol in _known or read_entry(f"{symbol}.kernel") is not None


def _description(source: KernelSource, target: Target) -> str:
    return f"{source.text}{source.dtypes}{target}"


@compile_scope()
def object_code(
    description: str, build: Callable[[str], bytes], imports: Mapping[str, Path] | None = None
) -> ObjectCode:
    """`build(symbol)` makes the object file, if no cache has it."""
    symbol = key_of(description)
    with _working:
        if (code := _known.get(symbol)) is None:
            data: bytes | memoryview | None = read_entry(f"{symbol}.kernel")
            if data is None:
                write_entry(f"{symbol}.kernel", [data := build(symbol)])
            libraries = {name: str(path) for name, path in (imports or {}).items()}
            code = _known[symbol] = ObjectCode(symbol, bytes(data), libraries)
        return code


def _compilers_locks() -> Iterator[Any]:
    """Numba's and then LLVM's, in the order that Numba takes them. A user's thread may hold one."""
    with suppress(KeyError, AttributeError):  # it has not been imported
        yield sys.modules["numba.core.compiler_lock"].global_compiler_lock
    with suppress(KeyError, AttributeError):
        yield sys.modules["llvmlite.binding.ffi"].lib._lock


hold_during_forks(_compilers_locks)
