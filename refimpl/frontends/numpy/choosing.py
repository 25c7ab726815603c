"""Functions that compare, choose, find or place elements, most of them written in NumPy itself."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import (
    is_weak,
    require_all,
    require_array,
    require_cast,
    require_shape,
    result_dtype,
    to_tensor,
)
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import FUNCTIONS, Tracer, implements
from refimpl.frontends.numpy.views import in_numpy, traced, writable_diagonal
from refimpl.frontends.shared import data_sizes
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.op import require
from refimpl.ir.types import BOOL


def _python_bool(truth: Any) -> Any:
    return (
        Number(truth.recording, truth.tensor, frozenset())
        if isinstance(truth, Tracer)
        else bool(truth)
    )


def _checked_positions(positions: Any, size: Any) -> Any:
    """For the functions in which a negative index does not count from the end."""
    require(positions.dtype.kind in "biu", f"{positions.type} cannot be an index")
    positions = positions.astype(np.int64)
    require_all((positions >= 0) & (positions < size), "an index is out of range")
    return positions


@implements(np.isclose)
def isclose(
    recording: Recording,
    a: Any,
    b: Any,
    rtol: Any = 1e-5,
    atol: Any = 1e-8,
    equal_nan: bool = False,
) -> Any:
    x: Any = a if is_weak(a) else traced(recording, a)
    y: Any = b if is_weak(b) else traced(recording, b) * 1.0
    close = (np.less_equal(abs(x - y), atol + rtol * abs(y)) & np.isfinite(y)) | np.equal(x, y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


FUNCTIONS[np.allclose] = lambda *args, **kwargs: _python_bool(isclose(*args, **kwargs).all())
in_numpy(np.isposinf)(lambda x: np.isinf(x) & (x > 0))
in_numpy(np.isneginf)(lambda x: np.isinf(x) & (x < 0))


@in_numpy(np.array_equal, arrays=2)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if a1.shape != a2.shape:
        return False
    same = (a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2
    return _python_bool(same.all())


@implements(np.select)
def select(recording: Recording, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(len(condlist) == len(choicelist) > 0, "each condition needs one choice")
    result: Any = traced(recording, default).astype(result_dtype(*choicelist, default))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = np.where(condition, choice, result)
    return result


@in_numpy(np.choose)
def choose(a: Any, choices: Any) -> Any:
    xp, dtype = a.__array_namespace__(), result_dtype(*choices)
    index, *options = np.broadcast_arrays(a, *(xp.asarray(choice, dtype) for choice in choices))
    index = _checked_positions(index, len(options))
    return np.take_along_axis(np.stack(options), index[None], 0)[0]


@in_numpy(np.put_along_axis, arrays=2)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    if axis is None:
        raise UnsupportedError("it needs an axis to be traced")
    require(arr.ndim == indices.ndim, f"{indices.type} cannot index {arr.type}, whose rank differs")
    xp = arr.__array_namespace__()
    key = list(xp.meshgrid(*map(xp.arange, arr.shape), indexing="ij", sparse=True))
    key[normal_axis(axis, arr.ndim)] = indices
    arr[tuple(key)] = values


def _cycled(values: Any, count: Any) -> Any:
    return np.take(values, values.__array_namespace__().arange(count), mode="wrap")


def _values_for(recording: Recording, destination: Any, values: Any) -> Any:
    require_array(destination)
    return traced(recording, Tracer.of(recording, to_tensor(recording, values, destination.dtype)))


@implements(np.put)
def put(recording: Recording, a: Any, ind: Any, v: Any) -> None:
    values, positions = _values_for(recording, a, v), traced(recording, ind).flatten()
    require(positions.dtype != bool, "a mask cannot be the indices")
    flat = a.flatten()
    flat[positions] = _cycled(values, positions.size)
    a[...] = flat.reshape(a.shape)


@implements(np.putmask)
def putmask(recording: Recording, a: Any, mask: Any, values: Any) -> None:
    if isinstance(values, np.ndarray):
        require_cast(values.dtype, a.dtype, "safe")
    cycled = _cycled(_values_for(recording, a, values), a.size).reshape(a.shape)
    np.copyto(a, cycled, where=traced(recording, mask).astype(bool).reshape(a.shape))


@implements(np.place)
def place(recording: Recording, arr: Any, mask: Any, vals: Any) -> None:
    values = _values_for(recording, arr, vals)
    if isinstance(vals, np.ndarray):
        require_cast(vals.dtype, arr.dtype, "safe")
    if isinstance(vals, Tracer) and vals.alias_root is arr.alias_root:
        raise UnsupportedError("NumPy may read the values after it has written over them")
    chosen = traced(recording, mask).astype(bool).flatten()
    require_shape(recording, chosen.type.shape, (arr.type.size,), "the flattened mask")
    placed = np.take(values, chosen.cumsum() - 1, mode="wrap")
    np.copyto(arr, placed.reshape(arr.shape), where=chosen.reshape(arr.shape))


@implements(np.fill_diagonal)
def fill_diagonal(recording: Recording, a: Any, val: Any) -> None:
    values = _values_for(recording, a, val)
    if a.ndim != 2:
        raise UnsupportedError("only the diagonal of a matrix can be filled")
    diagonal = writable_diagonal(a)
    diagonal[...] = _cycled(values, diagonal.size)


def _triangle_indices(indices: Any, arr: Any, k: Any = 0) -> Any:
    require(arr.ndim == 2, f"{arr.type} is not a matrix")
    rows, columns = map(operator.index, arr.shape)
    xp = arr.__array_namespace__()
    return tuple(xp.array(line) for line in indices(rows, operator.index(k), columns))


in_numpy(np.tril_indices_from)(partial(_triangle_indices, np.tril_indices))
in_numpy(np.triu_indices_from)(partial(_triangle_indices, np.triu_indices))


@in_numpy(np.diag_indices_from)
def diag_indices_from(arr: Any) -> tuple[Any, ...]:
    is_cube = arr.ndim >= 2 and all(size == arr.shape[0] for size in arr.shape)
    require(is_cube, f"{arr.type} needs two axes or more, all of one size")
    return (arr.__array_namespace__().arange(arr.shape[0]),) * arr.ndim


@in_numpy(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    for size in shape:
        require_all(size >= 0, "a size is negative")
    rest, digits = _checked_positions(indices, math.prod(shape)), []
    for size in shape[::-1]:
        rest, digit = divmod(rest, size)
        digits.append(digit)
    # NumPy gives the columns of one table.
    return tuple(np.moveaxis(np.stack(digits[::-1], -1), -1, 0))


@implements(np.ravel_multi_index)
def ravel_multi_index(recording: Recording, multi_index: Any, dims: Any) -> Any:
    flat = 0
    for index, size in zip(multi_index, dims, strict=True):
        flat = flat * size + _checked_positions(traced(recording, index), size)
    return flat


@implements(np.nonzero)
def nonzero(recording: Recording, a: Any) -> tuple[Tracer, ...]:
    mask = to_tensor(recording, a, BOOL)
    require(mask.rank, "nonzero needs an array with at least one axis")
    # NumPy gives the columns of one table, which have gaps if there are several.
    storages = (
        Storage(positions, row_major=mask.rank == 1) for positions in data_sizes.nonzero(mask)
    )
    return tuple(Tracer(recording, View(storage)) for storage in storages)


@implements(np.flatnonzero)
def flatnonzero(recording: Recording, a: Any) -> Tracer:
    return Tracer.of(recording, data_sizes.flat_nonzero(to_tensor(recording, a, BOOL)))


@implements(np.argwhere)
def argwhere(recording: Recording, a: Any) -> Any:
    return np.stack(nonzero(recording, a)).T
