"""Whether `np.errstate` asks for more than a warning, which compiled code cannot give."""

from contextvars import Context, ContextVar, copy_context
from functools import lru_cache
from typing import Any

import numpy as np

TRAPS = "np.errstate asks for floating-point errors, which only NumPy reports"


def _variable_of_errstate() -> ContextVar[Any]:
    np.seterr(all="ignore")
    return next(iter(copy_context()))


#: `errstate(None)` is a token for the settings now in force, and is far quicker than `np.geterr`.
errstate = Context().run(_variable_of_errstate).get


@lru_cache(maxsize=64)
def has_traps(current: object) -> bool:
    """`current` is `errstate(None)`, under which the answer is remembered."""
    return not set(np.geterr().values()) <= {"ignore", "warn"}
