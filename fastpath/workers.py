"""Compiling on several cores. LLVM is behind one lock, so this takes processes.

A worker only fills the cache, starting from the far end of the list. The caller never waits for
one, and compiles whatever it does not find. So a worker that fails costs nothing but time.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

from fastpath.cache import takes_entries
from fastpath.cpu.code import is_compiled, kernel_code
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target
from refimpl.cpus import available_cpus

#: So many lines of kernels take about as long to compile as a worker takes to start, twice over.
_LINES_PER_WORKER = 300
_MAX_WORKERS = 7


class Workers(ExitStack):
    """They start while kernels are still being generated, and end with the `with` block."""

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__()
        self._target, self._most = target, min(min(threads, available_cpus()) - 1, _MAX_WORKERS)
        self._processes: list[subprocess.Popen[bytes]] = []
        #: The text of each source that no cache has, and how many lines those have in all.
        self._missing: set[str] = set()
        self._lines = 0

    def expect(self, source: KernelSource) -> None:
        # A custom op's kernel needs the user's code, which only this process has.
        if not (self._most and source.function) or is_compiled(source, self._target):
            return
        self._missing.add(source.text)
        self._lines += source.text.count("\n")
        if len(self._processes) < min(self._lines // _LINES_PER_WORKER, self._most) and _can_help():
            with suppress(OSError):
                self._processes.append(process := _start())
                self.callback(process.wait)
                self.callback(process.kill)

    def share(self, sources: Sequence[KernelSource]) -> None:
        """They take these from the last, while the caller takes them from the first."""
        missing = [source for source in reversed(sources) if source.text in self._missing]
        for number, process in enumerate(self._processes):
            order = pickle.dumps((self._target, missing[number :: len(self._processes)]))
            threading.Thread(target=_send, args=(process, order), daemon=True).start()


def _send(process: Any, order: bytes) -> None:
    if hasattr(signal, "SIGPIPE"):  # which would end a program that has not chosen to ignore it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    with suppress(OSError), process.stdin:  # it may have ended already
        process.stdin.write(order)


def _can_help() -> bool:
    """Whether there is a Python to start, and a cache for it to leave its work in."""
    return bool(sys.executable) and not hasattr(sys, "frozen") and takes_entries()


def _start() -> subprocess.Popen[bytes]:
    folders = (folder for folder in sys.path if isinstance(folder, str))  # as imports do
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders), "OPENBLAS_NUM_THREADS": "1"},
    )


if __name__ == "__main__":
    import_module("fastpath.cpu.compilation")  # before there is work to wait for it
    _target, _sources = pickle.load(sys.stdin.buffer)
    for _source in _sources:
        kernel_code(_source, _target)
