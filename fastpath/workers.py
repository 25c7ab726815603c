"""Compiling on several cores. LLVM is behind one lock, so this takes processes.

A worker only fills the cache, starting from the far end of the list. The caller never waits for
one, and compiles whatever it does not find. So a worker that fails costs nothing but time.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from fastpath.cpu.cache import takes_entries
from fastpath.cpu.code import is_compiled, kernel_code
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target
from refimpl.cpus import available_cpus

#: So many lines of kernels take about as long to compile as a worker takes to start, twice over.
_LINES_PER_WORKER = 400
_MAX_WORKERS = 7


@contextmanager
def compiling_ahead(
    sources: Sequence[KernelSource], target: Target, threads: int
) -> Iterator[None]:
    """Have the last of these compiled elsewhere, while the block compiles the first."""
    # A custom op's kernel needs the user's code, which only this process has.
    missing = [
        each for each in reversed(sources) if each.function and not is_compiled(each, target)
    ]
    lines = sum(source.text.count("\n") for source in missing)
    count = min(lines // _LINES_PER_WORKER, min(threads, available_cpus()) - 1, _MAX_WORKERS)
    with ExitStack() as running:
        for number in range(count if count > 0 and _can_help() else 0):
            with suppress(OSError):
                worker = _start([target, missing[number::count]])
                running.enter_context(worker)
                running.callback(worker.kill)
        yield


def _can_help() -> bool:
    """Whether there is a Python to start, and a cache for it to leave its work in."""
    return bool(sys.executable) and not hasattr(sys, "frozen") and takes_entries()


def _start(order: Any) -> subprocess.Popen[bytes]:
    folders = (it for it in sys.path if isinstance(it, str))  # imports ignore the rest too
    with tempfile.TemporaryFile() as file:
        file.write(pickle.dumps(order))
        file.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)},
        )


def _work(target: Target, sources: Sequence[KernelSource]) -> None:
    for source in sources:
        kernel_code(source, target)


if __name__ == "__main__":
    _work(*pickle.load(sys.stdin.buffer))
