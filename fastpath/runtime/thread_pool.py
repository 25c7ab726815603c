"""Thread pools. All programs with the same number of threads on the same CPUs share one."""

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


def pool_for(threads: int) -> int:
    """The address of a pool's state, or 0 if the calling thread had better work alone."""
    if threads == 1:
        return 0
    cpus = allowed_cpus()
    return _pool(min(threads, len(cpus)), cpus) if len(cpus) > 1 else 0


@cache
def _pool(size: int, cpus: frozenset[int]) -> int:
    """Start the workers, which inherit `cpus`. They are not Python's, and never take the GIL.

    A worker sleeps on a lock, which serves as its semaphore. If one cannot be started, the others
    take its chunks.
    """
    state = forever(aligned_bytes(8 * (layout.WORKER_SLOTS + size * layout.LINE)).view(np.int64))
    pointer, work = ctypes.c_void_p, runtime_address("runner", "work")
    wait = api("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)
    wake = api("PyThread_release_lock", None, pointer)
    state[[layout.YIELD, layout.WAIT, layout.WAKE]] = _yield(), address_of(wait), address_of(wake)
    state[layout.POOL_SIZE] = size
    for number, worker in enumerate(state[layout.WORKER_SLOTS :].reshape(size, -1)[1:], 1):
        semaphore = api("PyThread_allocate_lock", pointer)()
        wait(semaphore, 1)
        worker[layout.POOL], worker[layout.NUMBER] = state.ctypes.data, number
        worker[layout.SEMAPHORE] = semaphore
        api("PyThread_start_new_thread", None, pointer, pointer)(work, worker.ctypes.data)
    return state.ctypes.data


def _yield() -> int:
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_pool.cache_clear)
