"""Teams of threads. All programs with the same number of threads on the same CPUs share one."""

import ctypes
import os
import sys
from functools import cache

import numpy as np

from fastpath.plan.memory import aligned_bytes
from fastpath.runtime import layout
from fastpath.runtime.cpython import address_of, api, forever
from fastpath.runtime.native import runtime_address
from refimpl.cpus import allowed_cpus


def board_for(threads: int) -> int:
    """The address of a team's board, or 0 if the calling thread had better work alone."""
    if threads == 1:
        return 0
    cpus = allowed_cpus()
    return _team(min(threads, len(cpus)), cpus) if len(cpus) > 1 else 0


@cache
def _team(members: int, cpus: frozenset[int]) -> int:
    """Start the followers, which inherit `cpus`. They are not Python's, and never take the GIL.

    A follower sleeps by waiting for its alarm, a lock that is held, to be released. If one cannot
    be started, the others take its chunks.
    """
    board = forever(aligned_bytes(8 * (layout.SEATS + members * layout.LINE)).view(np.int64))
    pointer, follow = ctypes.c_void_p, runtime_address("runner", "follow")
    wait = api("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)
    wake = api("PyThread_release_lock", None, pointer)
    board[[layout.YIELD, layout.WAIT, layout.WAKE]] = _yield(), address_of(wait), address_of(wake)
    board[layout.MEMBERS] = members
    for number, seat in enumerate(board[layout.SEATS :].reshape(members, -1)[1:], 1):
        alarm = api("PyThread_allocate_lock", pointer)()
        wait(alarm, 1)
        seat[[layout.BOARD, layout.NUMBER, layout.ALARM]] = board.ctypes.data, number, alarm
        api("PyThread_start_new_thread", None, pointer, pointer)(follow, seat.ctypes.data)
    return board.ctypes.data


def _yield() -> int:
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_team.cache_clear)
