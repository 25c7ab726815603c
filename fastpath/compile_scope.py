"""What every part of a compile needs of the process around it."""

import contextvars
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from refimpl.float_mode import default_float_mode
from refimpl.locks import delaying_forks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextmanager
def compile_scope() -> Iterator[None]:
    """Forks wait, since a child could finish neither a compile nor the imports that it makes.

    And a subnormal constant reaches the code, and so the cache, whatever the caller's mode.
    """
    with delaying_forks(), default_float_mode(), _without_collection():
        yield


def compile_again(
    function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call it on a graph that was compiled before, and so has its precision already.

    In an empty context, the caller's precision scope has no say.
    """
    with compile_scope():
        return contextvars.Context().run(function, *args, **kwargs)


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
