"""Functions that compare, choose or place elements, written in NumPy itself."""

from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.promotion import is_weak, result_dtype
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import FUNCTIONS, implements
from refimpl.frontends.numpy.views import in_numpy, traced
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.op import require


def checked_positions(positions: Any, is_valid: Any, size: Any) -> Any:
    """Indices that are out of range wherever they are not valid: a graph's one way to raise."""
    return np.where(is_valid, positions.astype(np.int64), size)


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


FUNCTIONS[np.allclose] = lambda *args, **kwargs: isclose(*args, **kwargs).all()
in_numpy(np.isposinf)(lambda x: np.isinf(x) & (x > 0))
in_numpy(np.isneginf)(lambda x: np.isinf(x) & (x < 0))


@in_numpy(np.array_equal, arrays=2)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if a1.shape != a2.shape:
        return False
    return ((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2).all()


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
    index, *options = np.broadcast_arrays(a, *(xp.asarray(it, dtype) for it in choices))
    require(a.dtype.kind in "biu", f"{a.type} cannot be an index")
    index = checked_positions(index, index.astype(np.int64) >= 0, len(options))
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


@in_numpy(np.put, arrays=3)
def put(a: Any, ind: Any, v: Any) -> None:
    flat = a.flatten()
    flat[ind.ravel()] = _cycled(v, ind.size)
    a[...] = flat.reshape(a.shape)


@in_numpy(np.putmask, arrays=3)
def putmask(a: Any, mask: Any, values: Any) -> None:
    np.copyto(a, _cycled(values, a.size).reshape(a.shape), "unsafe", mask.reshape(a.shape))


@in_numpy(np.fill_diagonal, arrays=2)
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise UnsupportedError("only the diagonal of a matrix can be filled")
    diagonal = np.diagonal(a)
    diagonal[...] = _cycled(val, diagonal.size)


@in_numpy(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    xp, rest, digits = indices.__array_namespace__(), indices, []
    for size in shape[:0:-1]:
        rest, digit = divmod(rest, size)
        digits.append(digit.astype(np.int64))
    return xp.arange(shape[0])[checked_positions(rest, rest >= 0, shape[0])], *digits[::-1]


@implements(np.ravel_multi_index)
def ravel_multi_index(recording: Recording, multi_index: Any, dims: Any) -> Any:
    flat = 0
    for index, size in zip(multi_index, dims, strict=True):
        digit: Any = traced(recording, index)
        digits = digit.__array_namespace__().arange(size)
        flat = flat * size + digits[checked_positions(digit, digit >= 0, size)]
    return flat
