"""Convolution and correlation of vectors, as products of sliding windows with a vector."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refimpl.frontends.numpy.control import cond
from refimpl.frontends.numpy.views import in_numpy
from refimpl.ir.op import require
from refimpl.ir.types import is_float


@in_numpy(np.correlate, arrays=2)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    require(a.ndim == v.ndim == 1, "it needs two vectors")
    require(mode in ("valid", "same", "full"), f"there is no mode {mode!r}")
    if a.size < v.size:
        return correlate(v, a, mode)[::-1]
    require(v.size != 0, "a vector is empty")
    dtype = np.result_type(a, v)
    a, v = a.astype(dtype), v.astype(dtype)
    if mode == "valid":
        return sliding_window_view(a, v.size) @ v
    widths = (v.size // 2, (v.size - 1) // 2) if mode == "same" else v.size - 1

    def windows(x: Any) -> Any:
        return sliding_window_view(np.pad(x, widths), v.size)

    def masked() -> Any:
        """What hangs over an end adds nothing, though zero times an infinity would be NaN."""
        return (windows(a) * v).sum(-1, dtype, where=windows(np.ones_like(a, bool)))

    if not is_float(dtype):
        return windows(a) @ v
    return cond(np.isfinite(v).all(), lambda: windows(a) @ v, masked)


@in_numpy(np.convolve, arrays=2)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = np.atleast_1d(a), np.atleast_1d(v)
    return correlate(v, a[::-1], mode) if a.size < v.size else correlate(a, v[::-1], mode)
