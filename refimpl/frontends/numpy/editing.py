"""Functions that add, remove or assemble parts of arrays, written in NumPy itself."""

import operator
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.deferring import prefer_numpy_for_block, prefer_numpy_for_edit
from refimpl.frontends.numpy.promotion import (
    in_any_order,
    new_array,
    require_all,
    to_element,
)
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sets import as_length
from refimpl.frontends.numpy.sizes import Size, as_size, present
from refimpl.frontends.numpy.tracer import Tracer, implements
from refimpl.frontends.numpy.views import at_least, in_numpy, traced
from refimpl.frontends.shared.data_sizes import bind_sizes
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.op import require
from refimpl.ir.trees import flatten
from refimpl.ops.sources import Iota
from refimpl.tensor import source


def _with_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """No axis means the only axis of the flattened array."""
    return (a.flatten(), 0) if axis is None else (a, normal_axis(axis, a.ndim))


def _along(axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, key)


def _steps(a: Any, length: Any) -> Any:
    """Unlike `arange` of a fixed length, it is never a constant in memory."""
    return Tracer.of(a.recording, source(a.recording.builder, Iota(as_size(length))))


def _is_known_position(obj: Any) -> bool:
    return type(obj) in (int, Size) or issubclass(type(obj), np.integer)


def _from_the_front(positions: Any, size: Any, last: Any) -> Any:
    require(positions.dtype.kind == "i", f"{positions.type} cannot be traced as positions")
    positions = positions.astype(np.int64)
    require_all(
        (positions >= -size) & (positions <= last), "an index is out of range", "IndexError"
    )
    return np.where(positions < 0, positions + size, positions)


@in_numpy(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = _with_axis(arr, axis)
    xp, size = arr.__array_namespace__(), arr.shape[axis]
    is_traced = any(isinstance(leaf, Tracer) for leaf in flatten(obj)[0])
    if _is_known_position(obj) or (is_traced and xp.asarray(obj).ndim == 0):
        position = _from_the_front(xp.asarray(obj), size, size - 1)
        earlier, later = arr[_along(axis, slice(-1))], arr[_along(axis, slice(1, None))]
        length = earlier.shape[axis]
        steps = _steps(arr, length).reshape(length, *[1] * (arr.ndim - axis - 1))
        kept: Any = np.where(steps < position, earlier, later)
        return new_array(arr.recording, kept.tensor, arr)
    if is_traced:  # positions may repeat, so the size of the result depends on them
        given, is_kept = xp.asarray(obj), xp.ones(size, bool)
        if axis == arr.ndim - 1:
            prefer_numpy_for_edit(arr.recording, arr.type, given.type)
        is_kept[given] = False
        kept = arr[_along(axis, is_kept)]
    else:
        kept = arr[_along(axis, np.delete(np.arange(operator.index(size)), obj))]
    return in_any_order(arr.recording, kept.tensor) if axis else kept


@in_numpy(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = _with_axis(arr, axis)
    xp, size = arr.__array_namespace__(), arr.shape[axis]
    given = xp.arange(size)[obj] if isinstance(obj, slice) else xp.asarray(obj)
    require(given.ndim <= 1, "the positions must be one number, or a vector")
    positions, count = _from_the_front(given.flatten(), size, size), given.size
    if count == 1:  # any number of values may go in at one position
        values = at_least(arr.ndim, xp.asarray(values, arr.dtype))
        values = values if given.ndim else np.moveaxis(values, 0, axis)
        count = values.shape[axis]
    elif not isinstance(values, np.ndarray):
        values = Tracer.of(arr.recording, to_element(arr.recording, values, arr.dtype))
    new = xp.empty((*arr.shape[:axis], count, *arr.shape[axis + 1 :]), arr.dtype)
    new[...] = values
    if given.size == 1:
        at = obj if _is_known_position(obj) else as_length(positions[0])
        pieces = [arr[_along(axis, slice(at))], new, arr[_along(axis, slice(at, None))]]
        joined: Any = np.concatenate(pieces, axis)
        joined = joined.reshape(*arr.shape[:axis], size + count, *arr.shape[axis + 1 :])
    else:
        if arr.ndim == 1:
            prefer_numpy_for_edit(arr.recording, arr.type, given.type)
        # Each new element moves along by one for each that goes in before it.
        places = positions + np.argsort(np.argsort(positions, stable=True), stable=True)
        is_new = xp.zeros(size + count, bool)
        is_new[places] = True
        sources = _steps(arr, size + count) - is_new.cumsum()
        sources[places] = size + xp.arange(count)
        joined = np.take(np.concatenate([arr, new], axis), sources, axis)
    return new_array(arr.recording, joined.tensor, arr)


in_numpy(np.extract, arrays=2)(lambda condition, arr: np.take(arr, np.flatnonzero(condition)))


@in_numpy(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    if filt.ndim != 1 or trim not in ("f", "b", "fb"):
        raise UnsupportedError("only a vector can be traced, with trim 'f', 'b' or 'fb'")
    size, is_kept = filt.size, filt != 0
    steps = filt.__array_namespace__().arange(size)
    first, end = steps.min(where=is_kept, initial=size), (steps + 1).max(where=is_kept, initial=0)
    start, stop = bind_sizes(
        [first.tensor if "f" in trim else 0, end.tensor if "b" in trim else filt.type.size]
    )
    return filt[present(filt.recording, start) : present(filt.recording, stop)]


@implements(np.block)
def block(recording: Recording, arrays: Any) -> Any:
    depth, first = 0, arrays
    while isinstance(first, list) and first:
        depth, first = depth + 1, first[0]
    leaves = flatten(arrays)[0]
    types = [traced(recording, leaf).type for leaf in leaves]
    rank = max([depth, *(own.rank for own in types)])
    if depth > 1:
        prefer_numpy_for_block(recording, sum(own.size for own in types))

    def assembled(part: Any, levels: int) -> Any:
        require(isinstance(part, list) == (levels > 0), "the lists must be nested equally deep")
        if not levels:
            return at_least(rank, traced(recording, part))
        return np.concatenate([assembled(item, levels - 1) for item in part], -levels)

    return new_array(recording, assembled(arrays, depth).tensor, *leaves)


@implements(np.ix_)
def open_mesh(recording: Recording, *args: Any) -> tuple[Any, ...]:
    mesh = []
    for axis, given in enumerate(args):
        line: Any = traced(recording, given)
        require(line.ndim == 1, "each index must be a vector")
        if line.dtype == bool:
            line = np.flatnonzero(line)
        elif line.type.size == 0 and not isinstance(given, np.ndarray):
            line = line.astype(np.intp)
        mesh.append(line.reshape([line.size if at == axis else 1 for at in range(len(args))]))
    return tuple(mesh)
