"""What every part of a compile needs of the process around it."""

from collections.abc import Iterator
from contextlib import contextmanager

from refimpl.float_mode import default_float_mode
from refimpl.locks import delaying_forks


@contextmanager
def compile_scope() -> Iterator[None]:
    """Forks wait, since a child could finish neither a compile nor the imports that it makes.

    And a subnormal constant reaches the code, and so the cache, whatever the caller's mode.
    """
    with delaying_forks(), default_float_mode():
        yield
