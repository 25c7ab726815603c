"""Locks that a forked child can take.

Only the thread that forks lives on in the child. A lock that another thread held at that moment
would never be released there.
"""

import os
import weakref
from _thread import RLock
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


class _ForkSafeLock(RLock):  # type: ignore[misc]
    def __reduce__(self) -> tuple[Any, ...]:
        return fork_safe_lock, ()


def fork_safe_lock() -> RLock:
    """A reentrant lock that a forked child finds free, unless the thread that forked holds it.

    What it guards may then be half changed. A pickled or copied one is a new, free lock.
    """
    _locks.add(lock := _ForkSafeLock())
    return lock


def _free_orphaned_locks() -> None:
    for lock in list(_locks):
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_orphaned_locks)
