"""Machine code, kept on disk and in this process under a hash of all that it was made from."""

import hashlib
import os
import threading
import warnings
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target, host
from refimpl.files import replacing

_DIGEST_BYTES = 32
_loading = threading.RLock()
_addresses: dict[str, int] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("TRUEFOLD_CACHE") or platformdirs.user_cache_dir("truefold"))


def kernel_address(source: KernelSource, target: Target) -> int:
    def build(symbol: str) -> bytes:
        from fastpath.cpu.compilation import compile_kernel

        return compile_kernel(source, symbol, target)

    return code_address(f"{source.text}{source.dtypes}{target}", build)


def code_address(description: str, build: Callable[[str], bytes]) -> int:
    """The address of a function. `build(symbol)` makes its object file, if no cache has that."""
    symbol = (
        "truefold_" + hashlib.sha256(f"{_compiler_version()}{description}".encode()).hexdigest()
    )
    with _loading:
        if symbol not in _addresses:
            path = cache_folder() / f"{symbol}.kernel"
            code = _read(path, symbol) or _write(path, symbol, build(symbol))
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[symbol] = _engine().get_function_address(symbol)
        return _addresses[symbol]


def _digest(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


def _read(path: Path, symbol: str) -> bytes | None:
    """The code in an entry, unless the entry is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _digest(symbol, code) else None


def _write(path: Path, symbol: str, code: bytes) -> bytes:
    """An entry appears whole or not at all, so writers need no lock."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path) as draft:
            draft.write_bytes(_digest(symbol, code) + code)
    except OSError as error:
        warnings.warn(f"kernels cannot be cached in {path.parent}: {error.strerror}", stacklevel=1)
    return code


@cache
def _compiler_version() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest} {version('numba')} {version('llvmlite')} {llvm.get_process_triple()} {host()}"


@cache
def _engine() -> Any:
    host()  # initialises LLVM
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
