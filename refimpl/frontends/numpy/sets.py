"""Arrays as sets. Integers that lie close together go through a table, and the rest are sorted."""

from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.control import cond
from refimpl.frontends.numpy.deferring import prefer_numpy_for_sort
from refimpl.frontends.numpy.searching import searchsorted
from refimpl.frontends.numpy.sizes import present
from refimpl.frontends.numpy.views import in_numpy
from refimpl.frontends.shared.data_sizes import bind_sizes
from refimpl.frontends.shared.index_checks import valid_indices
from refimpl.ir.dims import Dim
from refimpl.ir.types import is_float

#: What `unique` can give, by name.
Parts = dict[str, Any]

#: So few candidates are each compared with every element.
_FEW_CANDIDATES = 32
#: For fewer elements than this, a table is not worth its code.
_FEWEST_FOR_A_TABLE = 1 << 10
#: The most bytes of table that `isin` takes for each element.
_TABLE_BYTES = 8


def as_length(number: Any) -> Any:
    """An integer that comes from data, as a size."""
    return present(number.recording, *bind_sizes([number.astype(np.int64).tensor]))


def _may_use_table(x: Any, count: Dim) -> bool:
    return x.dtype.kind in "iu" and (not isinstance(count, int) or count >= _FEWEST_FOR_A_TABLE)


def _extent(x: Any) -> tuple[Any, Any]:
    """The least integer, and the distance to the greatest, which only a uint64 is sure to hold."""
    limits = np.iinfo(x.dtype)
    lowest, highest = x.min(initial=limits.max), x.max(initial=limits.min)
    return lowest, _distance(highest, lowest)


def _distance(x: Any, lowest: Any) -> Any:
    return x.astype(np.uint64) - lowest.astype(np.uint64)


@in_numpy(np.isin, arrays=2)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    candidates, dtype = test_elements.ravel(), np.result_type(element, test_elements)
    is_few = isinstance(candidates.type.size, int) and candidates.size <= _FEW_CANDIDATES
    # No dtype holds both an int64 and a uint64, but a comparison is exact.
    would_round = is_float(dtype) and {element.dtype.kind, candidates.dtype.kind} == {"i", "u"}
    if is_few or would_round or element.type.size == 1:
        found = (element[..., None] == candidates).any(-1)
    else:
        with valid_indices(element.recording.builder):
            found = _is_among(element.astype(dtype), candidates.astype(dtype))
    return ~found if invert else found


def _is_among(x: Any, candidates: Any) -> Any:
    def by_search() -> Any:
        ordered = candidates[np.argsort(candidates)]
        places = searchsorted(ordered, x)
        return (places < ordered.size) & (np.pad(ordered, (0, 1))[places] == x)

    def by_table() -> Any:
        table = x.__array_namespace__().zeros(as_length(width) + 2, bool)
        table[_distance(candidates, lowest).astype(np.int64)] = True
        return table[np.minimum(_distance(x, lowest), width + 1).astype(np.int64)]

    if not _may_use_table(x, x.type.size + candidates.type.size):
        return by_search()
    lowest, width = _extent(candidates)
    return cond(width < _TABLE_BYTES * (x.size + candidates.size), by_table, by_search)


@in_numpy(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
) -> Any:
    if axis is not None and ar.ndim != 1:
        raise UnsupportedError("only its unique elements can be traced, and not its unique slices")
    x = ar.ravel()
    options = {"index": return_index, "inverse": return_inverse, "counts": return_counts}
    wanted = ["values", *(name for name, is_wanted in options.items() if is_wanted)]
    if is_float(x.dtype) and not (return_index or return_inverse):
        prefer_numpy_for_sort(x.recording, x.type, 0)
    with valid_indices(x.recording.builder):
        if _may_use_table(x, x.type.size):
            parts = _group_integers(x, wanted)
        else:
            parts = _group_by_sorting(x, equal_nan)
    if return_inverse:
        parts["inverse"] = parts["inverse"].reshape(ar.shape)
    return tuple(parts[name] for name in wanted) if len(wanted) > 1 else parts["values"]


def _group_integers(x: Any, wanted: list[str]) -> Parts:
    """A size from data cannot leave its branch, so each part leaves as long as `x`."""

    def padded(parts: Parts) -> tuple[Parts, Any]:
        vectors = {name: np.pad(parts[name], (0, x.size - parts[name].size)) for name in wanted}
        return vectors, parts["values"].size

    lowest, width = _extent(x)
    parts, count = cond(
        width < x.size,
        lambda: padded(_group_by_table(x, lowest, width, "counts" in wanted)),
        lambda: padded(_group_by_sorting(x, equal_nan=True)),
    )
    length = as_length(count)
    return {
        name: part if name == "inverse" else part[:length].copy() for name, part in parts.items()
    }


def _group_by_sorting(x: Any, equal_nan: bool) -> Parts:
    """Sorting puts equal elements side by side."""
    order = np.argsort(x)
    ordered = x[order]
    previous = np.pad(ordered, (1, 0))[:-1]
    is_first = (ordered != previous) & ((previous == previous) | (not equal_nan))
    is_first |= x.__array_namespace__().arange(x.size) == 0
    starts, inverse = np.flatnonzero(is_first), np.zeros_like(order)
    inverse[order] = np.cumsum(is_first) - 1
    counts = np.pad(starts, (0, 1), constant_values=x.size)[1:] - starts
    return {"values": ordered[starts], "index": order[starts], "inverse": inverse, "counts": counts}


def _group_by_table(x: Any, lowest: Any, width: Any, needs_counts: bool) -> Parts:
    """The table has a slot for each integer from the least to the greatest."""
    xp, slots = x.__array_namespace__(), _distance(x, lowest).astype(np.int64)
    counts = xp.zeros(as_length(width) + 1, np.int64 if needs_counts else bool)
    if needs_counts:
        np.add.at(counts, slots, 1)
    else:
        counts[slots] = True
    firsts = xp.full(counts.size, x.size, np.int64)
    np.minimum.at(firsts, slots, xp.arange(x.size))
    used, ranks = np.flatnonzero(counts), np.cumsum(counts != 0) - 1
    values = used.astype(x.dtype) + lowest
    return {
        "values": values,
        "index": firsts[used],
        "inverse": ranks[slots],
        "counts": counts[used],
    }
