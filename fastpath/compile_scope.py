"""What every part of a compile needs of the process around it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from refimpl.float_mode import default_float_mode
from refimpl.locks import delaying_forks


@contextmanager
def compile_scope() -> Iterator[None]:
    """Forks wait, since a child could finish neither a compile nor the imports that it makes.

    And a subnormal constant reaches the code, and so the cache, whatever the caller's mode.
    """
    with delaying_forks(), default_float_mode(), _without_collection():
        yield


@contextmanager
def _without_collection() -> Iterator[None]:
    """Compiling makes so many objects that searching them for garbage takes a tenth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
