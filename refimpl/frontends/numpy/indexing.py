"""`x[key]` and `x[key] = value`.

A key is taken in two steps. Its slices, integers and new axes make a view, and its arrays then
gather from, or scatter into, that view.
"""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.errors import BadIndexError, UnsupportedError
from refimpl.frontends.numpy.memory import Pick
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import (
    deliver,
    dtype_of,
    in_any_order,
    native_dtype,
    new_array,
    require_array,
    require_cast,
    store,
    to_element,
    to_tensor,
)
from refimpl.frontends.numpy.recording import FROM_DATA, Recording
from refimpl.frontends.numpy.sizes import (
    Size,
    as_size,
    bind,
    is_traced_int,
    polynomial_of,
    require_at_most,
)
from refimpl.frontends.numpy.tracer import Tracer, implements
from refimpl.frontends.numpy.views import reshaped, through, traced
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.ir.op import Check, require
from refimpl.ir.types import BOOL, INT64, Shape
from refimpl.ops.indexed import Gather, Scatter
from refimpl.ops.movement import Slice, Transpose
from refimpl.ops.pointwise import Bitcast, Rem
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, apply, broadcast, maximum, minimum, source, where

_OUT_OF_RANGE = "an index is out of range"
_BACKWARDS = "the step of a slice changes, and is not positive"


@dataclass
class Selection:
    view: Tracer
    #: Arrays of one shape, that index the axes of `view` from `axis` on.
    indices: list[Tensor]
    axis: int = 0

    @property
    def shape(self) -> Shape:
        if not self.indices:
            return self.view.type.shape
        return (
            Gather(self.axis).infer(self.view.type, *(index.type for index in self.indices)).shape
        )


@implements(operator.getitem)
def get_item(recording: Recording, a: Tracer, key: Any) -> Tracer:
    if not isinstance(a, Tracer):
        native_dtype(np.asarray(a).dtype)
    key = _without_traced_lists(recording, key)
    selection = select(recording, traced(recording, a), key)
    x, items = selection.view.tensor, key if isinstance(key, tuple) else [key]
    if selection.indices:
        result = x.then(Gather(selection.axis), *selection.indices)
        if selection.axis:
            return in_any_order(recording, result)
        is_mask = (isinstance(item, np.ndarray) and item.dtype == BOOL for item in items)
        made_from = [item for item, skip in zip(items, is_mask, strict=True) if not skip]
        copy = new_array(recording, result, selection.view, *made_from)
        return traced(recording, copy) if any(item is Ellipsis for item in items) else copy
    has_ellipsis = any(item is Ellipsis for item in items)
    return selection.view if x.rank or has_ellipsis else Tracer.of(recording, x)


@implements(operator.setitem)
def set_item(recording: Recording, a: Tracer, key: Any, value: Any) -> None:
    require_array(a)
    key = _without_traced_lists(recording, key)
    is_mask = isinstance(key, Tracer) and isinstance(key, np.ndarray) and key.dtype == BOOL
    items = key if isinstance(key, tuple) else [key]
    # Only basic indexing checks that a NumPy scalar fits.
    is_advanced = any(_is_array(item) and getattr(item, "ndim", 1) for item in items)
    new = (to_tensor if is_advanced else to_element)(recording, value, a.dtype)
    if is_advanced and len(items) == 1 and _picks(key := items[0]) and dtype_of(key) == BOOL:
        require(np.ndim(key) < a.ndim or new.rank <= 1, "a whole mask takes one value, or a vector")
    # One value, or one row, can be written without counting the mask.
    if (
        is_mask
        and key.ndim <= a.ndim
        and _trimmed(new, a.ndim - key.ndim).rank <= a.ndim - key.ndim
    ):
        mask, row = key.tensor, a.type.shape[key.ndim :]
        for own, size in zip(mask.shape, a.type.shape, strict=False):
            recording.builder.emit_many(Check(own, "==", size, "the mask does not fit the array"))
        mask = mask.broadcast_to(a.type.shape[: key.ndim]).reshape(
            a.type.shape[: key.ndim] + (1,) * len(row)
        )
        store(a, where(mask, _trimmed(new, len(row)), a.tensor))
        return
    selection = select(recording, a, key)
    if not (selection.shape or any(item is Ellipsis for item in items)):
        require(not new.rank, f"one element cannot be set to {new.type}")
    elif isinstance(value, list | tuple) and not selection.indices:
        require(new.rank <= len(selection.shape), "the lists are nested too deep")
    if selection.indices:
        updates = _trimmed(new, len(selection.shape)).broadcast_to(selection.shape)
        new = selection.view.tensor.then(
            Scatter(selection.axis, "set"), updates, *selection.indices
        )
    store(selection.view, _trimmed(new, selection.view.ndim))


def _without_traced_lists(recording: Recording, key: Any) -> Any:
    """A list of traced numbers, as in `a[[i, j]]`, indexes as an array does."""

    def plain(item: Any) -> Any:
        if type(item) is list and any(isinstance(own, Tracer) for own in item):
            return Tracer.of(recording, to_tensor(recording, item))
        return item

    return tuple(map(plain, key)) if isinstance(key, tuple) else plain(key)


def _trimmed(value: Tensor, rank: int) -> Tensor:
    """`value` less the leading axes of size one that an assignment may drop."""
    extra = range(max(value.rank - rank, 0))
    return value.without_axes([axis for axis in extra if value.shape[axis] == 1])


def select(recording: Recording, a: Tracer, key: Any) -> Selection:
    items = _expand(recording, key, a.type.shape)
    if recording.scopes:
        a, items = _with_fixed_steps(a, items)
    view, arrays = _view_and_arrays(recording, a, items)
    if not any(map(_is_array, items)):  # numbers that come from data still give a view
        for axis, position in reversed(arrays.items()):
            view = through(view, Pick(axis, (position,)))
        return Selection(view, [])
    indices = broadcast(*arrays.values())
    if 0 in indices[0].shape:  # NumPy still checks an index that is one number
        for axis, position in arrays.items():
            if not position.rank:
                size = view.type.shape[axis]
                assert_all(
                    (position >= -size) & (position < size),
                    _OUT_OF_RANGE,
                    "IndexError",
                )
    places = [at for at, item in enumerate(items) if _picks(item)]
    if places[-1] - places[0] + 1 == len(places):
        return Selection(view, indices, min(arrays))
    # Arrays that are not side by side put their axes first.
    order = (*arrays, *(axis for axis in range(view.ndim) if axis not in arrays))
    return Selection(through(view, Transpose(order)), indices)


def _with_fixed_steps(a: Tracer, items: list[Any]) -> tuple[Tracer, list[Any]]:
    """A slice's step is an attribute, so one that a loop changes picks its positions instead."""
    rest, recording = list(items), a.recording
    for axis, at in enumerate(at for at, item in enumerate(items) if _takes_an_axis(item)):
        if isinstance(item := items[at], slice) and _changes_in_a_run(item.step):
            require_at_most(recording, 1, step := as_size(item.step), _BACKWARDS, "RuntimeError")
            bounds = _slice_of_sizes(slice(item.start, item.stop), a.type.shape[axis])
            dense = shapes.slice_op(a.type.shape, {axis: bounds})
            count = dims.floor_divide(dense.sizes[axis] + step - 1, dims.maximum(step, 1))
            positions = source(recording.builder, Iota(count)) * step + dense.starts[axis]
            a, rest[at] = through(a, Pick(axis, (positions,))), slice(None)
    return a, rest


def _changes_in_a_run(number: Any) -> bool:
    """Whether it is an int that comes from a loop or from data, so that no call could fix it."""
    unknowns = number.unknowns if isinstance(number, Number) else FROM_DATA
    return is_traced_int(number) and any(isinstance(unknown, tuple) for unknown in unknowns)


def _view_and_arrays(
    recording: Recording, a: Tracer, items: list[Any]
) -> tuple[Tracer, dict[int, Tensor]]:
    """The view that `items` make, and what is left to index each of some of its axes."""
    is_advanced = any(map(_is_array, items))  # then an integer counts as an array too
    slices: dict[int, slice] = {}
    fixed: dict[int, Dim] = {}
    #: For each axis of the view: the axis of `a` that it is, or None if it is new.
    kept: list[int | None] = []
    arrays: dict[int, Tensor] = {}
    axes = iter(range(a.ndim))
    for item in items:
        if item is None:
            kept.append(None)
        elif isinstance(item, slice):
            kept.append(axis := next(axes))
            slices[axis] = _slice_of_sizes(item, a.type.shape[axis])
        elif item is Ellipsis:
            continue
        elif recording.scopes and not is_advanced and _is_unknown(item) and is_traced_int(item):
            axis = next(axes)
            fixed[axis] = _position_as_size(item, a.type.shape[axis])
        elif is_advanced or _is_unknown(item):
            arrays[len(kept)] = _index_tensor(recording, item)
            kept.append(axis := next(axes))
            if not (_is_array(item) or _is_unknown(item)):
                _checked_position(recording, as_size(item), a.type.shape[axis])
        else:
            axis = next(axes)
            fixed[axis] = _checked_position(recording, as_size(item), a.type.shape[axis])

    whole = shapes.slice_op(a.type.shape, slices)
    starts = tuple(fixed.get(axis, start) for axis, start in enumerate(whole.starts))
    sizes = tuple(1 if axis in fixed else size for axis, size in enumerate(whole.sizes))
    if recording.scopes:
        starts, sizes = (tuple(map(recording.ranges.simplify, part)) for part in (starts, sizes))
        view = Tracer(recording, a.view_of_memory.sliced(Slice(starts, whole.steps, sizes)))
    else:
        view = through(a, Slice(starts, whole.steps, sizes))
    return reshaped(view, tuple(1 if axis is None else sizes[axis] for axis in kept)), arrays


def _slice_of_sizes(item: slice, size: Dim) -> slice:
    step = 1 if item.step is None else operator.index(item.step)

    def as_bound(bound: Any) -> Dim | None:
        if not is_traced_int(bound):
            return None if bound is None else operator.index(bound)
        if (dim := polynomial_of(bound)) is not None:
            return dim
        # A size is never negative, so it is counted from the end at which the slice stops.
        if step > 0:
            return bind(bound, (size, "start"), lambda x: _clamped(_wrapped(x, size), size))
        behind = bind(
            bound, (size, "end"), lambda x: _clamped(-_wrapped(x, size) + (size - 1), size)
        )
        return -1 - behind

    return slice(as_bound(item.start), as_bound(item.stop), step)


def _wrapped(position: Tensor, size: Dim) -> Tensor:
    return where(position < 0, position + size, position)


def _clamped(position: Tensor, size: Dim) -> Tensor:
    return minimum(maximum(position, 0), size)


def _position_as_size(index: Any, size: Dim) -> Dim:
    """In a region, an index is a size, so that every access is a slice that can be analysed."""
    if (dim := polynomial_of(index)) is not None:
        return _checked_position(index.recording, dim, size)

    def in_range(x: Tensor) -> Tensor:  # one unsigned comparison checks both ends
        unsigned = _wrapped(x, size).then(Bitcast(np.dtype("uint64")))
        return minimum(unsigned, size).then(Bitcast(INT64))

    position = bind(index, (size, "index"), in_range)
    require_at_most(index.recording, position + 1, size, _OUT_OF_RANGE, "IndexError")
    return position


def _expand(recording: Recording, key: Any, shape: Shape) -> list[Any]:
    """The items of `key`, with masks as positions and with a slice for each axis it leaves out."""
    items: list[Any] = []
    masked: dict[int, Dim] = {}
    for item in key if isinstance(key, tuple) else [key]:
        if not _picks(item) or dtype_of(item) != BOOL:
            items.append(item)
        elif np.ndim(item) == 0:
            raise UnsupportedError("a mask needs at least one axis")
        else:
            masked |= dict(enumerate(map(as_size, np.shape(item)), len(items)))
            items += np.nonzero(item)
    missing = len(shape) - sum(map(_takes_an_axis, items))
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    require(missing >= 0, f"there are too many indices for an array of rank {len(shape)}")
    require(len(ellipses) <= 1, "an index can only have one ellipsis")
    gap = ellipses[0] if ellipses else len(items)
    for at, length in masked.items():
        axis = sum(map(_takes_an_axis, items[:at])) + (missing if at > gap else 0)
        misfit = f"a mask of size {length} does not fit an axis of {shape[axis]}"
        recording.builder.emit_many(Check(shape[axis], "==", length, misfit))
    return [*items[:gap], *[slice(None)] * missing, *items[gap:]]


def _takes_an_axis(item: Any) -> bool:
    return item is not None and item is not Ellipsis


def _picks(item: Any) -> bool:
    """Whether `item` is a number, an array or a mask."""
    return _takes_an_axis(item) and not isinstance(item, slice)


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray | list | tuple | range)


def _is_unknown(item: Any) -> bool:
    return isinstance(item, Tracer) and not isinstance(item, Size)


def _index_tensor(recording: Recording, item: Any) -> Tensor:
    indices = to_tensor(recording, item)
    is_empty_list = indices.type.size == 0 and not isinstance(item, np.ndarray)
    require(indices.dtype.kind in "iu" or is_empty_list, f"{indices.type} cannot be an index")
    if indices.dtype == np.uint64:  # or the largest would wrap, and count from the end
        indices = minimum(indices, 2**63 - 1)
    return indices.astype(INT64)


def _checked_position(recording: Recording, position: Dim, size: Dim) -> Dim:
    if isinstance(position, int) and isinstance(size, int) and not -size <= position < size:
        raise BadIndexError.of(position, size)
    failure = (
        (_OUT_OF_RANGE, "IndexError")
        if recording.scopes
        else (f"index {position} is out of range",)
    )
    for low, high in (-size, position), (position + 1, size):
        require_at_most(recording, low, high, *failure)
    if recording.ranges.proves(position):
        return position
    return shapes.from_the_front(position, size)


@implements(np.take)
def take(
    recording: Recording,
    a: Any,
    indices: Any,
    axis: Any = None,
    out: Any = None,
    mode: str = "raise",
) -> Any:
    x = to_tensor(recording, a)
    x, axis = (
        (x.reshape([x.type.size]), 0) if axis is None else (x, shapes.normal_axis(axis, x.rank))
    )
    positions, size = _index_tensor(recording, indices), x.shape[axis]
    require(mode in ("raise", "clip", "wrap"), f"there is no mode {mode!r}")
    if mode != "raise":
        x.builder.emit_many(
            Check(dims.minimum(positions.type.size, 1), "<=", size, "the axis is empty")
        )
    if mode == "clip":
        positions = minimum(maximum(positions, 0), size - 1)
    elif mode == "wrap":
        positions = apply(Rem(), positions, size)  # what is left negative counts from the end
    if out is not None:  # NumPy reads `out` as well
        require_cast(dtype_of(out), x.dtype, "safe")
    return deliver(recording, x.then(Gather(axis), positions), out)


@implements(np.take_along_axis)
def take_along_axis(recording: Recording, arr: Any, indices: Any, axis: Any = -1) -> Tracer:
    if axis is None:
        require(np.ndim(indices) == 1, "with no axis, the indices must be a vector")
        return take(recording, arr, indices)
    x, positions = to_tensor(recording, arr), _index_tensor(recording, indices)
    taken = shapes.take_along_axis(x, positions, shapes.normal_axis(axis, x.rank))
    return new_array(recording, taken, indices)
