"""What is left of Numba in code that was written for it. None of this imports Numba."""

import sys
from typing import Any

import numpy as np

#: Where Numba has not compiled them, these are other names for Python's and NumPy's own.
_SYNONYMS = {"prange": range, "pndindex": np.ndindex}


def plain_callable(function: Any) -> Any:
    """`range` for `numba.prange`, and so on. Any other callable is given back."""
    numba = sys.modules.get("numba")
    for name, plain in _SYNONYMS.items():
        if function is getattr(numba, name, plain):
            return plain
    return function


def is_compiled_by_numba(function: Any) -> bool:
    """Such a function's source is not traced: Numba's ints wrap, and its globals are frozen."""
    kinds = {"Dispatcher", "DUFunc", "GUFunc"}
    return any(
        base.__name__ in kinds and base.__module__.startswith("numba.")
        for base in type(function).__mro__
    )
