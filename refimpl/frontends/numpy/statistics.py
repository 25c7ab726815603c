"""Averages, counts, and the reductions that skip NaN, written in NumPy itself."""

from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.control import cond
from refimpl.frontends.numpy.promotion import deliver, require_all, require_shape
from refimpl.frontends.numpy.sets import as_length
from refimpl.frontends.numpy.sizes import as_size, present
from refimpl.frontends.numpy.views import in_numpy
from refimpl.ir.op import require
from refimpl.ir.types import is_float


def _with_nan_as(function: Any, neutral: float, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(np.where(np.isnan(a), neutral, a) if is_float(a.dtype) else a, *args, **kwargs)


def _without_nan(function: Any, a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
    if not is_float(a.dtype):
        return function(a, *args, where=where, **kwargs)
    return function(a, *args, where=~np.isnan(a) & where, **kwargs)


def _nan_spread(
    function: Any,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Any:
    options = {"where": where} | ({} if correction is None else {"correction": correction})
    result = _without_nan(function, a, axis, dtype, out, ddof, keepdims, **options)
    if not is_float(a.dtype):
        return result
    count = np.sum(~np.isnan(a), axis, keepdims=keepdims, where=where)
    spread: Any = np.where(count > (ddof if correction is None else correction), result, np.nan)
    return deliver(a.recording, spread.tensor, out, spread)


def _nan_extreme(
    function: Any, neutral: float, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    result = _with_nan_as(function, neutral, a, axis, keepdims=keepdims)
    if not is_float(a.dtype):
        return result

    def is_void() -> Any:
        return np.isnan(a).all(axis, keepdims=keepdims)

    if function in (np.argmax, np.argmin):
        require_all(~is_void(), "every element of a slice is NaN")
        return result
    # A slice that is all NaN gives the neutral value, so it is seldom that one need be looked for.
    may_be_void = (result == neutral).any()
    return cond(may_be_void, lambda: np.where(is_void(), np.nan, result), lambda: result)[()]


for _name, _neutral in {"sum": 0, "cumsum": 0, "prod": 1, "cumprod": 1}.items():
    in_numpy(getattr(np, f"nan{_name}"))(partial(_with_nan_as, getattr(np, _name), _neutral))
in_numpy(np.nanmean)(partial(_without_nan, np.mean))
in_numpy(np.nanvar)(partial(_nan_spread, np.var))
in_numpy(np.nanstd)(partial(_nan_spread, np.std))
for _name in "max", "argmax", "min", "argmin":
    _never = -np.inf if "max" in _name else np.inf
    in_numpy(getattr(np, f"nan{_name}"))(partial(_nan_extreme, getattr(np, _name), _never))


@in_numpy(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@in_numpy(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        require(mean.type.size != 0, "there is nothing to average")
        return mean
    w = a.__array_namespace__().asarray(weights)
    dtype = np.result_type(a.dtype, w.dtype, *([] if is_float(a.dtype) else [np.float64]))
    if w.shape != a.shape:
        require(axis is not None, "weights of another shape need an axis")
        axes = tuple(axis) if np.iterable(axis) else (axis,)
        require(w.shape == tuple(a.shape[at] for at in axes), "the weights do not fit the axes")
        w = np.moveaxis(w.reshape(w.shape + (1,) * (a.ndim - w.ndim)), range(w.ndim), axes)
    total = np.multiply(a, w, dtype=dtype).sum(axis, keepdims=keepdims)
    scale = w.sum(axis, dtype, keepdims=keepdims)
    require_all(scale != 0, "the weights add up to zero", "ZeroDivisionError")
    return total / scale


@in_numpy(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    rows = m if rowvar else m.T
    if y is not None:  # NumPy takes one row as one variable, whatever `rowvar` says
        y = m.__array_namespace__().asarray(y)
        rows = np.vstack([rows, y if rowvar or y.type.shape[:1] == (1,) else y.T])
    require(rows.ndim <= 2, "it needs vectors or matrices")
    require(ddof is None or isinstance(ddof, int) or ddof == int(ddof), "ddof must be whole")
    require(m.ndim < 2 or 0 not in m.type.shape, "there are no samples")
    rows = np.atleast_2d(rows).astype(np.float64)
    rows -= rows.mean(1, keepdims=True)
    freedom = np.maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return (rows @ rows.T / freedom).squeeze()


@in_numpy(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(covariance.diagonal())
    return np.clip(covariance / spread[:, None] / spread, -1, 1)


@in_numpy(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """A `minlength` is taken as the length, and a value past it raises. So the length is fixed."""
    require(x.ndim == 1 and x.dtype.kind in "biu", f"{x.type} is not a vector of integers")
    xp, positions = x.__array_namespace__(), x.astype(np.int64)
    lowest, highest = positions.min(initial=0), positions.max(initial=-1)
    require_all(lowest >= 0, "a value is negative")
    length = present(x.recording, as_size(minlength))
    if as_size(length) == 0:
        length = as_length(highest + 1)
    if weights is not None:
        weights = xp.asarray(weights, np.float64)
        require_shape(x.recording, weights.type.shape, x.type.shape, "the weights")
    counts = xp.zeros(length, np.int64 if weights is None or x.type.size == 0 else np.float64)
    np.add.at(counts, positions, 1 if weights is None else weights)
    return counts


@in_numpy(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    xp = a.__array_namespace__()
    if isinstance(bins, str):
        raise UnsupportedError("the number of bins depends on the data")
    if np.ndim(bins):
        edges = xp.asarray(bins)
        require(edges.ndim == 1, "the edges must be a vector")
        require_all(~(edges[:-1] > edges[1:]), "the edges must increase")
    else:
        require_all(bins > 0, "there must be a bin")
        low, high = (a.min(), a.max()) if range is None else range
        dtype, margin = np.result_type(low, high, a, 1.0), 0.5 * (low == high)
        margin = margin.astype(dtype) if range is None else margin
        edges = xp.linspace(low - margin, high + margin, bins + 1, dtype=dtype)
        is_valid = (edges[:-1] < edges[1:]) & np.isfinite(edges).all()
        require_all(is_valid, "the range must be finite, and wide enough for the bins")
    values = a.ravel()
    # One more bin at each end takes what is outside. The last edge belongs to the last bin.
    places = np.searchsorted(edges, values, "right") - (values == edges[-1])
    amounts = xp.asarray(1 if weights is None else weights)
    if weights is not None:
        require_shape(a.recording, amounts.type.shape, a.type.shape, "the weights")
        amounts = amounts.ravel()
        if np.ndim(bins):  # NumPy takes differences of running totals, which one NaN would spoil
            require_all(np.isfinite(amounts), "a weight is not finite")
    counts = xp.zeros(edges.size + 1, amounts.dtype)
    np.add.at(counts, places, amounts)
    return counts[1:-1].copy(), edges
