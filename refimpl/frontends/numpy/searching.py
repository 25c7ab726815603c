"""Searches in sorted vectors."""

from typing import Any

import numpy as np

from refimpl.frontends.numpy.control import cond, while_loop
from refimpl.frontends.numpy.promotion import require_all, require_shape
from refimpl.frontends.numpy.views import in_numpy, traced
from refimpl.frontends.shared.index_checks import valid_indices
from refimpl.ir.op import require

#: From this many values, and this many for each entry of the table, it pays to look for order.
_MANY_VALUES, _VALUES_PER_ENTRY = 1 << 14, 4
#: A table of up to this many entries is searched in few steps anyway.
_SHORT_TABLE = 32


@in_numpy(np.searchsorted, arrays=2)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    require(a.ndim == 1 and side in ("left", "right"), "it needs a vector, and left or right")
    if sorter is not None:
        sorter = traced(a.recording, sorter)
        require_shape(a.recording, sorter.type.shape, a.type.shape, "the sorter")
        require_all(sorter >= 0, "the sorter holds a negative index")
        a = a[sorter]
    entries, values = a.type.size, v.type.size
    are_many = (
        isinstance(entries, int)
        and isinstance(values, int)
        and entries > _SHORT_TABLE
        and values >= max(_MANY_VALUES, _VALUES_PER_ENTRY * entries)
    )
    with valid_indices(a.recording.builder):
        if are_many and v.ndim == 1:
            return cond((v[:-1] <= v[1:]).all(), _merge, _bisect, a, v, side)
        return _bisect(a, v, side)[()]


def _bisect(table: Any, values: Any, side: str) -> Any:
    """A binary search with no branch: each answer is from `first` to `first + width`."""

    def halve(state: Any) -> Any:
        first, width = state
        half = width - width // 2
        entry = table[first + (half - 1)]
        is_past = _before(entry, values) if side == "left" else ~_before(values, entry)
        return np.where(is_past, first + half, first), width // 2

    state = np.zeros_like(values, np.int64), table.size
    if not isinstance(table.type.size, int):
        return while_loop(lambda state: state[1] > 0, halve, state)[0]
    while state[1]:
        state = halve(state)
    return state[0]


def _merge(table: Any, values: Any, side: str) -> Any:
    """For values that are in order too: the answer goes up by one where each entry fits in."""
    steps = table.__array_namespace__().zeros(values.size + 1, np.int64)
    np.add.at(steps, _bisect(values, table, "right" if side == "left" else "left"), 1)
    return np.cumsum(steps[:-1])


def _before(x: Any, y: Any) -> Any:
    """The order of a sort, in which NaN is last."""
    return ~(y <= x) & (x == x)


@in_numpy(np.digitize, arrays=2)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    is_monotonic = ~_before(bins[1:], bins[:-1]).any() | ~_before(bins[:-1], bins[1:]).any()
    require_all(is_monotonic & ~np.isnan(bins[:-1]).any(), "the bins must rise, or fall")
    is_falling = (bins[:1] > bins[-1:]).any()
    found = searchsorted(np.where(is_falling, bins[::-1], bins), x, "left" if right else "right")
    return np.where(is_falling, bins.size - found, found)
