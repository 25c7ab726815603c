"""Differences, integrals, interpolation and polynomials, written in NumPy itself."""

import operator
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.promotion import new_array, require_all, require_shape
from refimpl.frontends.numpy.views import in_numpy, traced
from refimpl.frontends.shared.shapes import normal_axes
from refimpl.ir.op import require
from refimpl.ir.types import is_float


@in_numpy(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    if edge_order != 1:
        raise UnsupportedError("only edge_order=1 can be traced")
    require(f.dtype != bool, "a mask has no differences")
    axes, f = normal_axes(axis, f.ndim), f if is_float(f.dtype) else f.astype(np.float64)
    if len(spacings) <= 1 and not any(map(np.ndim, spacings)):
        spacings = (spacings or (1.0,)) * len(axes)
    require(len(spacings) == len(axes), "it needs one spacing, or one for each axis")
    slopes = []
    for at, spacing in zip(axes, spacings, strict=True):
        rows = np.moveaxis(f, at, 0)
        parts = (_slopes_at_points if np.ndim(spacing) else _even_slopes)(rows, spacing)
        slope: Any = np.concatenate([parts[0][None], parts[1], parts[2][None]])
        slope = np.moveaxis(slope.reshape(rows.shape), 0, at).astype(f.dtype)
        slopes.append(new_array(f.recording, slope.tensor, f))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _even_slopes(rows: Any, step: Any) -> tuple[Any, Any, Any]:
    """At the first row, at the inner ones, and at the last."""
    inner = (rows[2:] - rows[:-2]) / (2.0 * step)
    return (rows[1] - rows[0]) / step, inner, (rows[-1] - rows[-2]) / step


def _slopes_at_points(rows: Any, points: Any) -> tuple[Any, Any, Any]:
    """The slope of the parabola through each row and its neighbours."""
    points = traced(rows.recording, points)
    require_shape(rows.recording, points.type.shape, rows.type.shape[:1], "the points")
    require(points.dtype != bool, "a mask has no differences")
    steps = np.diff(points if is_float(points.dtype) else points.astype(np.float64))
    column = steps.reshape(-1, *[1] * (rows.ndim - 1))
    before, after = column[:-1], column[1:]
    uneven = (
        -after / (before * (before + after)) * rows[:-2]
        + (after - before) / (before * after) * rows[1:-1]
        + before / (after * (before + after)) * rows[2:]
    )
    # With even steps NumPy leaves the middle row out, so a NaN there does not spread.
    first, even, _ = _even_slopes(rows, steps[0])
    inner = np.where((steps == steps[0]).all(), even, uneven)
    return first, inner, (rows[-1] - rows[-2]) / steps[-1]


@in_numpy(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    flat = ary.flatten()
    pieces = [piece for piece in (to_begin, flat[1:] - flat[:-1], to_end) if piece is not None]
    return np.concatenate([traced(ary.recording, piece) for piece in pieces], None, dtype=ary.dtype)


@in_numpy(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    steps = np.diff(np.moveaxis(p, axis, -1))
    dtype, half = np.result_type(steps, period), period / 2
    if not is_float(dtype) or np.ndim(period) or np.ndim(discont):
        raise UnsupportedError("it can be traced for floats, with one period and one threshold")
    wrapped = np.mod(steps + half, period) - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    result = p.astype(dtype)
    np.moveaxis(result, axis, -1)[..., 1:] += jumps.cumsum(-1)
    return result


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


@in_numpy(np.polyder)
def polyder(p: Any, m: int = 1) -> Any:
    require(p.ndim == 1 and operator.index(m) >= 0, "it needs a vector, and an order of 0 or more")
    for _ in range(m):
        p = p[:-1] * p.__array_namespace__().arange(p.size - 1, 0, -1)
    return p


@in_numpy(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    require(x.ndim == 1, f"{x.type} is not a vector")
    shape = x.size, x.size if N is None else N
    factors = x.__array_namespace__().ones(shape, np.promote_types(x.dtype, int))
    factors[:, 1:] = x[:, None]
    powers = factors.cumprod(1)
    return powers if increasing else powers[:, ::-1].copy()


@in_numpy(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)[()]
