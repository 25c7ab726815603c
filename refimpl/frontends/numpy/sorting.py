"""Sorting, and what it gives: partitions and quantiles."""

from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends.numpy.deferring import prefer_numpy, prefer_numpy_for_sort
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
from refimpl.frontends.numpy.views import traced
from refimpl.frontends.shared.shapes import normal_axes, take_along_axis
from refimpl.ir.dims import product
from refimpl.ir.op import Check, require
from refimpl.ir.types import is_float
from refimpl.ops.along_axes import Argsort
from refimpl.tensor import Tensor

#: For each method of `quantile`, where it reads for a position between two elements.
_METHODS: dict[str, Any] = {"linear": np.positive, "lower": np.floor, "higher": np.ceil}
_METHODS |= {"nearest": np.rint, "midpoint": lambda it: (np.floor(it) + np.ceil(it)) / 2}
#: From this length, only the elements near a rank are sorted. A regular sample finds them.
_FEWEST_TO_SAMPLE, _SAMPLE_STEP = 1 << 14, 37
#: So few quantiles are each selected by themselves, and what lies between them is not sorted.
_MOST_SELECTIONS = 4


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
    if not stable and kind in (None, "quicksort"):
        prefer_numpy_for_sort(recording, x.type, at)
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
    prefer_numpy(recording, "only NumPy knows the order that it leaves")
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


class _Ranked:
    """Some axes of an array as one last axis, from which elements are taken by rank."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        axes = normal_axes(axis, a.ndim)
        length = present(a.recording, product(a.type.shape[at] for at in axes))
        rows = np.moveaxis(a, axes, range(-len(axes), 0))
        self.rows = rows.reshape(*rows.shape[: a.ndim - len(axes)], length)
        self.skips_nan = skips_nan
        #: The last rank in each row that counts.
        self.last = a.__array_namespace__().full((*self.rows.shape[:-1], 1), length - 1, np.int64)
        if skips_nan:
            self.last = np.maximum(np.sum(~np.isnan(self.rows), -1, keepdims=True) - 1, 0)

    def take(self, low: Any, high: Any) -> Any:
        """The elements of the `low` ranks, and after them those of the `high`, which are close."""
        rows, size, count = self.rows, self.rows.type.size, low.type.size
        ranks = np.concatenate([low, high], -1)
        if rows.ndim > 1 or (isinstance(size, int) and size < _FEWEST_TO_SAMPLE):
            chosen = _by_rank(rows, ranks)
        elif count in range(2, _MOST_SELECTIONS + 1):
            pairs = [_by_rank(*_candidates(rows, ranks[at::count])) for at in range(count)]
            chosen = np.stack(pairs, 1).ravel()
        else:
            chosen = _by_rank(*_candidates(rows, ranks))
        if self.skips_nan or not is_float(chosen.dtype):
            return chosen
        return np.where(np.isnan(self.rows).any(-1, keepdims=True), np.nan, chosen)


def _by_rank(rows: Any, ranks: Any) -> Any:
    return np.take_along_axis(rows, np.take_along_axis(np.argsort(rows), ranks, -1), -1)


def _candidates(x: Any, ranks: Any) -> tuple[Any, Any]:
    """Few elements that include those of these ranks, and the ranks among them.

    As in Floyd and Rivest's selection, a sample gives two bounds. If they miss, all are kept.
    """
    sample = x[::_SAMPLE_STEP]
    sample, count = sample[np.argsort(sample)], x.__array_namespace__().asarray(sample.size)
    margin = (2 * np.sqrt(count)).astype(np.int64)  # at least four standard deviations
    lowest, highest = ranks.min(initial=x.size), ranks.max(initial=0)
    first, last = lowest // _SAMPLE_STEP - margin, highest // _SAMPLE_STEP + margin
    is_below = (first >= 0) & (x < np.take(sample, first, mode="clip"))
    is_above = (last < count) & ~(x <= np.take(sample, last, mode="clip"))
    below = is_below.sum()
    misses = (below > lowest) | (is_above.sum() + highest >= x.size)
    return x[misses | ~(is_below | is_above)], ranks - np.where(misses, 0, below)


def _median(
    skips_nan: bool, recording: Recording, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    x: Any = traced(recording, a)
    if x.type.size == 0:
        require(normal_axes(axis, x.ndim), "it needs an axis")
        return x.mean(normal_axes(axis, x.ndim), keepdims=keepdims)
    ranked = _Ranked(x, axis, skips_nan)
    last = ranked.last
    middle = ranked.take(last // 2, (last + 1) // 2)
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
    ranked = _Ranked(x, axis, function.__name__.startswith("nan"))
    last = ranked.last
    steps = last.astype(fractions.dtype) if is_float(fractions.dtype) else last
    position = _METHODS[method](steps * fractions.ravel())
    below = np.minimum(position.astype(np.int64), last)
    both = ranked.take(below, np.minimum(below + 1, last))
    low, high = both[..., : fractions.size], both[..., fractions.size :]
    if method == "midpoint" or (method == "linear" and is_float(fractions.dtype)):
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
