"""Sorting, and what it gives: partitions, searches and quantiles."""

from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends.numpy.promotion import (
    dtype_of,
    in_any_order,
    is_weak,
    new_array,
    require_all,
    require_shape,
    store,
    to_tensor,
)
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.reductions import along
from refimpl.frontends.numpy.sizes import as_shape, present
from refimpl.frontends.numpy.tracer import FUNCTIONS, implements
from refimpl.frontends.numpy.views import in_numpy, traced
from refimpl.frontends.shared.shapes import normal_axes, take_along_axis
from refimpl.ir.dims import product
from refimpl.ir.op import Check, require
from refimpl.ir.types import is_float
from refimpl.ops.along_axes import Argsort
from refimpl.tensor import Tensor

#: How many bits a search allows for a length that is a symbol.
_SEARCH_BITS = 32
#: For each method of `quantile`, where it reads for a position between two elements.
_METHODS: dict[str, Any] = {"linear": np.positive, "lower": np.floor, "higher": np.ceil}
_METHODS |= {"nearest": np.rint, "midpoint": lambda it: (np.floor(it) + np.ceil(it)) / 2}


@implements(np.argsort)
def argsort(
    recording: Recording, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> Any:
    x, at = _to_sort(recording, a, axis, kind, stable)
    return new_array(recording, x.then(Argsort(at)))


@implements(np.sort)
def sort(
    recording: Recording, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> Any:
    x, at = _to_sort(recording, a, axis, kind, stable)
    return new_array(recording, take_along_axis(x, x.then(Argsort(at)), at), a)


def _to_sort(recording: Recording, a: Any, axis: Any, kind: Any, stable: Any) -> tuple[Tensor, int]:
    """Every sort here is stable, which each kind allows. NumPy only checks that it has the kind."""
    try:
        np.empty(0).sort(kind=kind, stable=stable)
    except ValueError as error:
        raise TraceError(str(error).rstrip(".")) from None
    return along(to_tensor(recording, a), axis)


@implements(np.ndarray.sort)
def sort_in_place(recording: Recording, a: Any, axis: Any = -1, kind: Any = None) -> None:
    store(a, sort(recording, a, axis, kind).tensor)


def _partition(sorter: Any, recording: Recording, a: Any, kth: Any, axis: Any = -1) -> Any:
    """A sorted array is partitioned at every position."""
    x, at = along(to_tensor(recording, a), axis)
    for position in as_shape(kth) if x.type.size != 0 else ():
        for low, high in (-x.shape[at], position), (position + 1, x.shape[at]):
            recording.builder.emit_many(Check(low, "<=", high, f"kth {position} is out of range"))
    return sorter(recording, a, axis)


FUNCTIONS[np.partition] = partial(_partition, sort)
FUNCTIONS[np.argpartition] = partial(_partition, argsort)
FUNCTIONS[np.ndarray.partition] = partial(_partition, sort_in_place)


@implements(np.lexsort)
def lexsort(recording: Recording, keys: Any, axis: int = -1) -> Any:
    first, *others = (traced(recording, key) for key in keys)
    order = argsort(recording, first, axis)
    for key in others:
        require_shape(recording, key.type.shape, first.type.shape, "each key")
        ranks = argsort(recording, np.take_along_axis(key, order, axis), axis)
        order = np.take_along_axis(order, ranks, axis)
    return order


@in_numpy(np.searchsorted, arrays=2)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """A binary search, which finds one bit of each answer at a time."""
    require(a.ndim == 1 and side in ("left", "right"), "it needs a vector, and left or right")
    (length,) = a.type.shape
    bits = length.bit_length() if isinstance(length, int) else _SEARCH_BITS
    a.recording.builder.emit_many(Check(length, "<=", 2**bits - 1, "the array is too long"))
    if sorter is not None:
        sorter = traced(a.recording, sorter)
        require_shape(a.recording, sorter.type.shape, a.type.shape, "the sorter")
        require_all(sorter >= 0, "the sorter holds a negative index")
    table, size = np.pad(a if sorter is None else a[sorter], (1, 0)), a.size
    count = np.zeros_like(v, np.int64)
    for bit in reversed(range(bits)):
        further = np.minimum(count + 2**bit, size)
        last = table[further]
        count = np.where(_before(last, v) if side == "left" else ~_before(v, last), further, count)
    return count[()]


def _before(x: Any, y: Any) -> Any:
    return (x < y) | (np.isnan(y) & ~np.isnan(x))


@in_numpy(np.digitize, arrays=2)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    side = "left" if right else "right"
    is_monotonic = ~_before(bins[1:], bins[:-1]).any() | ~_before(bins[:-1], bins[1:]).any()
    require_all(is_monotonic & ~np.isnan(bins[:-1]).any(), "the bins must rise, or fall")
    rising, falling = searchsorted(bins, x, side), bins.size - searchsorted(bins[::-1], x, side)
    return np.where((bins[:1] > bins[-1:]).any(), falling, rising)


@in_numpy(np.isin, arrays=2)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    found = (element[..., None] == test_elements.ravel()).any(-1)
    return ~found if invert else found


def _sorted_rows(a: Any, axis: Any, skips_nan: bool) -> tuple[Any, Any]:
    """The axes as one last axis, sorted, and the last position in each row that counts."""
    axes = normal_axes(axis, a.ndim)
    length = present(a.recording, product(a.type.shape[at] for at in axes))
    rows = np.moveaxis(a, axes, range(-len(axes), 0))
    rows = np.sort(rows.reshape(*rows.shape[: a.ndim - len(axes)], length))
    if skips_nan:
        return rows, np.maximum(np.sum(~np.isnan(rows), -1, keepdims=True) - 1, 0)
    if is_float(a.dtype):
        rows = np.where(np.isnan(rows[..., -1:]), np.nan, rows)
    return rows, np.full_like(rows[..., :1], length - 1, np.int64)


def _median(
    skips_nan: bool, recording: Recording, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    x: Any = traced(recording, a)
    if x.type.size == 0:
        require(normal_axes(axis, x.ndim), "it needs an axis")
        return x.mean(normal_axes(axis, x.ndim), keepdims=keepdims)
    rows, last = _sorted_rows(x, axis, skips_nan)
    middle = np.take_along_axis(rows, np.concatenate([last // 2, (last + 1) // 2], -1), -1)
    result: Any = np.where(last[..., 0] % 2, middle.mean(-1), middle[..., :1].mean(-1))
    result = np.expand_dims(result, normal_axes(axis, x.ndim)) if keepdims else result
    return new_array(recording, result.tensor, x)


def _quantile(
    function: Any,
    recording: Recording,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: Any = False,
) -> Any:
    if method not in _METHODS:
        raise UnsupportedError(f"the method {method!r} cannot be traced")
    x: Any = traced(recording, a)
    example = q.__class__(0) if is_weak(q) else np.zeros(1, dtype_of(q))
    dtype = function(np.zeros(1, x.dtype), example, method=method).dtype
    fractions: Any = traced(recording, q)
    fractions = fractions / 100 if "percent" in function.__name__ else fractions
    require(x.type.size != 0 and fractions.ndim <= 2, "it needs elements, and q of rank 2 or less")
    require_all((fractions >= 0) & (fractions <= 1), "q is out of range")
    rows, last = _sorted_rows(x, axis, function.__name__.startswith("nan"))
    steps = last.astype(fractions.dtype) if is_float(fractions.dtype) else last
    position = _METHODS[method](steps * fractions.ravel())
    below = np.minimum(position.astype(np.int64), last)
    low = np.take_along_axis(rows, below, -1)
    if method == "midpoint" or (method == "linear" and is_float(fractions.dtype)):
        high = np.take_along_axis(rows, np.minimum(below + 1, last), -1)
        gap, part = (high - low).astype(dtype), (position - below).astype(dtype)
        # It is measured from the nearer end, which keeps it monotonic.
        low = np.where(part < 0.5, low + gap * part, high - gap * (1 - part))
    low = low.astype(dtype)
    if keepdims:
        low = np.expand_dims(low, normal_axes(axis, x.ndim))
    result: Any = np.moveaxis(low, -1, 0).reshape(fractions.shape + low.shape[:-1])
    return in_any_order(recording, result.tensor)


FUNCTIONS |= {np.median: partial(_median, False), np.nanmedian: partial(_median, True)}
for _function in np.quantile, np.percentile, np.nanquantile, np.nanpercentile:
    FUNCTIONS[_function] = partial(_quantile, _function)
