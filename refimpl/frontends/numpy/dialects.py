"""Arrays of PyTorch and JAX, whose methods and operators do not all mean what NumPy's do.

NumPy's own functions mean the same whatever they are given, and CuPy follows NumPy throughout.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_LIBRARIES = {"torch": "PyTorch", "jax": "JAX", "jaxlib": "JAX"}
_COMMON = "shape getitem reshape ravel squeeze swapaxes matrix_transpose sum mean prod any all clip"
#: The methods that agree with NumPy's, so long as no dtype changes.
_AGREEING = {
    "PyTorch": {*_COMMON.split(), "setitem", "in place"},
    "JAX": {*_COMMON.split(), *"size transpose max min std var flatten copy astype dot".split()},  # noqa: SIM905
}
#: In PyTorch, these agree only when they have no argument, as in `x.T` and `x.max()`.
_AGREEING_ALONE = {"transpose", "max", "min"}


def dialect_of(array: Any) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(array).__mro__)
    return next(filter(None, map(_LIBRARIES.get, packages)), "")


def require_same_meaning(
    name: str, operands: Sequence[Any], options: Mapping[str, Any], result: Any
) -> Any:
    """`result`, which NumPy's method or operator gives, unless the inputs' library may differ."""
    recording, is_scalar = operands[0].recording, operands[0].is_scalar
    if not recording.dialect or recording.is_in_step or not isinstance(operands[0], _ARRAYS):
        return result
    agrees = name.startswith("__") or name in _AGREEING[recording.dialect]
    agrees |= name in _AGREEING_ALONE and len(operands) == 1 and not options
    if name.endswith("item"):  # PyTorch applies integers first, so it may order the axes otherwise
        key = operands[1] if isinstance(operands[1], tuple) else ()
        has_array = any(isinstance(item, np.ndarray | list) for item in key)
        agrees &= not (has_array and any(isinstance(item, int | np.integer) for item in key))
    elif name != "astype":  # each library promotes in its own way
        dtypes = {array.dtype for array in (*operands, result) if isinstance(array, _ARRAYS)}
        agrees &= len(dtypes - {np.dtype(bool)}) <= 1 and (
            operands[0].dtype != bool or len(dtypes) == 1 or name.startswith("__")
        )
    if not agrees or (name == "in place" and is_scalar):
        recording.refuse(
            f"{name.strip('_')}: here {recording.dialect} may not mean what NumPy does",
            "For NumPy's meaning, call NumPy's function, as in np.std(x) or np.add(x, y)",
        )
    return result


_ARRAYS = np.ndarray | np.generic
