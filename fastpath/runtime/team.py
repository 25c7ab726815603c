"""Teams of threads. All programs with the same number of threads share one."""

import ctypes
import os
import sys
import threading
from functools import cache
from typing import Any

import numpy as np

from fastpath.cpu.cache import code_address
from fastpath.cpu.generation import aligned_bytes
from fastpath.cpu.target import host
from fastpath.runtime import layout


def available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def native(name: str, arity: int) -> Any:
    """A function of `runner.py`, compiled. ctypes releases the GIL while it runs."""

    def build(symbol: str) -> bytes:
        from fastpath.cpu.compilation import compile_plain
        from fastpath.runtime import runner

        return compile_plain(getattr(runner, name), symbol, host())

    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (arity + 1))(code_address(name, build))


class Team:
    def __init__(self, threads: int) -> None:
        self.board = aligned_bytes(8 * (layout.CURSORS + threads * layout.LINE)).view(np.int64)
        self.board[layout.THREADS] = threads
        self.board[layout.YIELD] = ctypes.cast(_yield_function(), ctypes.c_void_p).value or 0
        self._address, self._busy = self.board.ctypes.data, threading.Lock()
        self._follow_natively = native("follow", 2)
        #: A follower sleeps by waiting for its alarm to be released.
        self._alarms = [threading.Lock() for _ in range(threads - 1)]
        for number, alarm in enumerate(self._alarms, 1):
            threading.Thread(
                target=self._follow, args=(number, alarm), name="truefold", daemon=True
            ).start()

    def run(self, table: int, count: int, frame: int) -> int:
        """Run a launch table. While another call has the team, this one runs on its own thread."""
        if not self._busy.acquire(blocking=False):
            return run_alone(table, count, frame)
        try:
            self.board[layout.RUNNING] = 1
            for alarm in self._alarms:
                if alarm.locked():
                    alarm.release()
            return native("lead", 4)(table, count, frame, self._address)
        finally:
            self.board[layout.RUNNING] = 0
            self._busy.release()

    def _follow(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self._follow_natively(self._address, number)


def run_alone(table: int, count: int, frame: int) -> int:
    return native("lead", 4)(table, count, frame, 0)


@cache
def team_of(threads: int) -> Team:
    return Team(threads)


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=team_of.cache_clear)
