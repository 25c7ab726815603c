"""Averages, counts, and the reductions that skip NaN, written in NumPy itself."""

from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.choosing import checked_positions
from refimpl.frontends.numpy.sizes import as_size, present
from refimpl.frontends.numpy.views import in_numpy
from refimpl.ir.op import require
from refimpl.ir.types import is_float


def _with_nan_as(function: Any, neutral: float, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(np.where(np.isnan(a), neutral, a) if is_float(a.dtype) else a, *args, **kwargs)


def _without_nan(function: Any, a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
    return function(a, *args, where=~np.isnan(a) & where, **kwargs)


def _nan_extreme(
    function: Any, neutral: float, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    result = _with_nan_as(function, neutral, a, axis, keepdims=keepdims)
    is_void = np.isnan(a).all(axis, keepdims=keepdims)
    if function in (np.argmax, np.argmin):
        size = np.size(a, axis)
        return a.__array_namespace__().arange(size)[checked_positions(result, ~is_void, size)]
    return np.where(is_void, np.nan, result)[()] if is_float(a.dtype) else result


for _name, _neutral in {"sum": 0, "cumsum": 0, "prod": 1, "cumprod": 1}.items():
    in_numpy(getattr(np, f"nan{_name}"))(partial(_with_nan_as, getattr(np, _name), _neutral))
for _name in "mean", "var", "std":
    in_numpy(getattr(np, f"nan{_name}"))(partial(_without_nan, getattr(np, _name)))
for _name in "max", "argmax", "min", "argmin":
    _never = -np.inf if "max" in _name else np.inf
    in_numpy(getattr(np, f"nan{_name}"))(partial(_nan_extreme, getattr(np, _name), _never))


@in_numpy(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@in_numpy(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    w = a.__array_namespace__().asarray(weights)
    dtype = np.result_type(a.dtype, w.dtype, *([] if is_float(a.dtype) else [np.float64]))
    if w.shape != a.shape:
        require(axis is not None, "weights of another shape need an axis")
        axes = tuple(axis) if np.iterable(axis) else (axis,)
        require(w.shape == tuple(a.shape[at] for at in axes), "the weights do not fit the axes")
        w = np.moveaxis(w.reshape(w.shape + (1,) * (a.ndim - w.ndim)), range(w.ndim), axes)
    total = np.multiply(a, w, dtype=dtype).sum(axis, keepdims=keepdims)
    return total / w.sum(axis, dtype, keepdims=keepdims)


@in_numpy(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    samples = [m] if y is None else [m, m.__array_namespace__().asarray(y)]
    require(all(it.ndim <= 2 for it in samples), "it needs vectors or matrices")
    rows = np.vstack([it if rowvar else it.T for it in samples]).astype(np.float64)
    rows -= rows.mean(1, keepdims=True)
    freedom = np.maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return (rows @ rows.T / freedom).squeeze()


@in_numpy(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    spread = np.sqrt(np.atleast_2d(covariance).diagonal())
    return np.clip(covariance / spread[:, None] / spread, -1, 1).reshape(covariance.shape)


@in_numpy(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """`minlength` is taken as the length, and a value past it raises."""
    xp, length = x.__array_namespace__(), present(x.recording, as_size(minlength))
    if as_size(length) == 0:
        raise UnsupportedError("its length depends on the data. Give `minlength`, past every value")
    require(x.ndim == 1 and x.dtype.kind in "biu", f"{x.type} is not a vector of integers")
    counts = xp.zeros(length, np.int64 if weights is None else np.float64)
    positions = checked_positions(x, x.astype(np.int64) >= 0, length)
    np.add.at(counts, positions, 1 if weights is None else xp.asarray(weights, np.float64))
    return counts


@in_numpy(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    xp = a.__array_namespace__()
    if isinstance(bins, str):
        raise UnsupportedError("the number of bins depends on the data")
    if np.ndim(bins):
        edges = xp.array(bins)
    else:
        low, high = (a.min(), a.max()) if range is None else range
        dtype, margin = np.result_type(low, high, a, 1.0), 0.5 * (low == high)
        margin = margin.astype(dtype) if range is None else margin
        edges = xp.linspace(low - margin, high + margin, bins + 1, dtype=dtype)
    values = a.ravel()
    # One more bin at each end takes what is outside. The last edge belongs to the last bin.
    places = np.searchsorted(edges, values, "right") - (values == edges[-1])
    amounts = xp.asarray(1) if weights is None else xp.asarray(weights).ravel()
    counts = xp.zeros(edges.size + 1, amounts.dtype)
    np.add.at(counts, places, amounts)
    return counts[1:-1], edges
