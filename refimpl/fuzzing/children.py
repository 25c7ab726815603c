"""A pool of child processes.

Executors have no hooks for a worker's start and end. So a task borrows an idle child, and a child
that nobody wants for a while is closed.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from refimpl.fuzzing.isolation import Child

_IDLE_SECONDS = 30
_lock = threading.Lock()
_owners: dict[Child, str] = {}
_idle: dict[Child, threading.Timer] = {}
_dismissed: set[str] = set()


@contextmanager
def borrowed(owner: str) -> Iterator[Child]:
    """Owners never share a child, so a new campaign sees the newest code of its target."""
    with _lock:
        if owner in _dismissed:
            raise CancelledError
        child = next((it for it in _idle if _owners[it] == owner), None) or Child()
        if child in _idle:
            _idle.pop(child).cancel()
        _owners[child] = owner
    try:
        yield child
    finally:
        with _lock:
            if child in _owners:
                _idle[child] = threading.Timer(_IDLE_SECONDS, _close_if_idle, [child])
                _idle[child].daemon = True
                _idle[child].start()


def dismiss(owner: str) -> None:
    """Close the owner's children, busy or not, and start no more for it."""
    with _lock:
        _dismissed.add(owner)
        for child in [it for it, its_owner in _owners.items() if its_owner == owner]:
            _close(child)


def _close_if_idle(child: Child) -> None:
    with _lock:
        if child in _idle:
            _close(child)


def _close(child: Child) -> None:
    if child in _idle:
        _idle.pop(child).cancel()
    del _owners[child]
    child.close()
