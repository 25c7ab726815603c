"""Differences, integrals, interpolation and polynomials, written in NumPy itself."""

from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.promotion import new_array, require_all
from refimpl.frontends.numpy.views import in_numpy
from refimpl.frontends.shared.shapes import normal_axes
from refimpl.ir.op import require
from refimpl.ir.types import is_float


@in_numpy(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    if edge_order != 1 or any(np.ndim(spacing) for spacing in spacings):
        raise UnsupportedError("only even spacings, with edge_order=1, can be traced")
    require(f.dtype != bool, "a mask has no differences")
    axes, f = normal_axes(axis, f.ndim), f if is_float(f.dtype) else f.astype(np.float64)
    spacings = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    require(len(spacings) == len(axes), "it needs one spacing, or one for each axis")
    slopes = []
    for at, step in zip(axes, spacings, strict=True):
        rows = np.moveaxis(f, at, 0)
        first, last = (rows[1] - rows[0]) / step, (rows[-1] - rows[-2]) / step
        slope: Any = np.concatenate(
            [first[None], (rows[2:] - rows[:-2]) / (2.0 * step), last[None]]
        )
        slope = np.moveaxis(slope.reshape(rows.shape), 0, at).astype(f.dtype)
        slopes.append(new_array(f.recording, slope.tensor, f))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@in_numpy(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    rows = np.moveaxis(y, axis, -1)
    if x is not None:
        x = y.__array_namespace__().asarray(x)
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    elif np.ndim(dx):
        raise UnsupportedError("`dx` must be one number. Pass the points as `x`")
    return (dx * (rows[..., 1:] + rows[..., :-1]) / 2.0).sum(-1)


@in_numpy(np.interp, arrays=3)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    require(xp.ndim == 1 and xp.shape == fp.shape, "the points need two vectors of one length")
    require(not (np.ndim(left) or np.ndim(right)), "`left` and `right` must be numbers")
    x, xp, fp = (it.astype(np.float64) for it in (x, xp, fp))
    require_all(~(xp[1:] < xp[:-1]), "the points must be in order")
    start = np.clip(np.searchsorted(xp, x, "right") - 1, 0, None)
    end = np.minimum(start + 1, xp.size - 1)
    x0, x1, y0, y1 = xp[start], xp[end], fp[start], fp[end]
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    # Next to an infinity, one end of the interval may give an answer where the other does not.
    y = np.where(np.isnan(y), slope * (x - x1) + y1, y)
    y = np.where((x == x0) | (np.isnan(y) & (y0 == y1) & ~np.isnan(x)), y0, y)
    y = np.where(x < xp[0], fp[0] if left is None else left, y)
    return np.where(x > xp[-1], fp[-1] if right is None else right, y)[()]


@in_numpy(np.polyval, arrays=2)
def polyval(p: Any, x: Any) -> Any:
    require(p.type.size != 0, "there are no coefficients")
    y = np.zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


@in_numpy(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)[()]
