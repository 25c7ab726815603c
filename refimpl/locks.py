"""Keeping forks and signals from leaving work half done.

Only the thread that forks lives on in the child. A lock that another thread held at that moment
would never be released there, and what that thread was changing would stay as it was left.
"""

import functools

# Hooks run before a fork in reverse order of registration. Ours must come before the one that takes
# the lock of `logging`, since the work that ours waits for may log.
import logging  # noqa: F401
import operator
import os
import threading
import weakref
from _thread import RLock
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

Cached = TypeVar("Cached")
Result = TypeVar("Result")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
#: A thread holds its own one of these while it delays forks.
_delays: weakref.WeakSet[RLock] = weakref.WeakSet()
_forking = RLock()
_lock_finders: list[Callable[[], Iterable[AbstractContextManager[Any]]]] = []


class _ForkSafeLock(RLock):  # type: ignore[misc]
    def __reduce__(self) -> tuple[Any, ...]:
        return fork_safe_lock, ()


def fork_safe_lock() -> RLock:
    """A reentrant lock that a forked child finds free, unless the thread that forked holds it.

    What it guards may then be half changed. A pickled or copied one is a new, free lock.
    """
    _locks.add(lock := _ForkSafeLock())
    return lock


def holding(lock: RLock, function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` under `lock`, which Ctrl-C cannot leave held.

    Python 3.14 may handle a signal after a `with` has taken a lock, and before its block begins.
    """
    try:
        lock.acquire()
        return function(*args)
    finally:
        try:  # noqa: SIM105  (`suppress` would run Python code, and so handle signals)
            lock.release()
        except RuntimeError:  # it was interrupted while it waited
            pass


class cached_property(functools.cached_property[Cached]):
    """Without the lock that Python 3.11 gives it, which all instances of a class share."""

    def __init__(self, function: Callable[[Any], Cached]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.delay: Any = RLock()
        self.held_for_fork = ExitStack()
        holding(_forking, _delays.add, self.delay)


_this_thread = _ThisThread()


def delaying_forks() -> RLock:
    """Another thread's fork waits until this block ends. Many threads may be in such blocks.

    It is for work that ends by itself, and that a child could not take up half way, as with an
    import, a compile or a write to state.
    """
    delay = _this_thread.delay
    if not delay._is_owned():
        holding(_forking, bool)  # a fork that is already waiting goes first
    return delay


def hold_during_forks(find_locks: Callable[[], Iterable[AbstractContextManager[Any]]]) -> None:
    """Have each fork take these locks of another library, so that the child finds them free."""
    _lock_finders.append(find_locks)


def run_atomically(steps: Iterable[Callable[[], int | None]]) -> int:
    """Call `steps` until one gives a nonzero status, and give that, or else 0.

    They must be written in C, or be partials of such. Python handles signals only between
    bytecodes and none runs here, so neither Ctrl-C nor a fork can come between two steps.
    """
    return holding(delaying_forks(), next, filter(None, map(operator.call, steps)), 0)


def _before_fork() -> None:
    hold = _this_thread.held_for_fork.enter_context
    hold(_forking)
    for delay in list(_delays):
        hold(delay)
    for find_locks in _lock_finders:
        for lock in find_locks():
            hold(lock)


def _after_fork() -> None:
    _this_thread.held_for_fork.close()


def _after_fork_in_child() -> None:
    _after_fork()
    for lock in list(_locks):
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
