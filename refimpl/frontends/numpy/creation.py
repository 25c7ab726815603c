"""Functions that make, copy or convert arrays."""

from functools import partial
from typing import Any

import numpy as np

from refimpl import tensor
from refimpl.frontends.numpy.memory import Cell, View
from refimpl.frontends.numpy.promotion import (
    dtype_of,
    is_weak,
    require_cast,
    result_dtype,
    store,
    to_tensor,
)
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import Size, as_shape, as_size, present
from refimpl.frontends.numpy.tracer import FUNCTIONS, Tracer, implements
from refimpl.frontends.numpy.views import traced
from refimpl.ir import dims
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, FLOAT64, as_dtype, is_float
from refimpl.ops.pointwise import Bitcast
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, source


def _array(recording: Recording, tensor: Tensor, like: Any = None) -> Tracer:
    """A new array, even if its rank is 0."""
    row_major = not isinstance(like, Tracer) or like.view_of_memory.in_row_major_order
    return Tracer(recording, View(Cell(tensor, row_major)))


@implements(np.asarray, np.asanyarray)
def asarray(
    recording: Recording, a: Any, dtype: Any = None, *, copy: Any = None, device: Any = None
) -> Tracer:
    dtype = dtype_of(a) if dtype is None else as_dtype(dtype)
    if isinstance(a, Tracer | np.ndarray) and dtype_of(a) == dtype and not copy:
        return traced(recording, a)
    return _array(recording, to_tensor(recording, a, dtype), a)


FUNCTIONS[np.array] = partial(asarray, copy=True)
FUNCTIONS[np.copy] = lambda recording, a: asarray(recording, a, copy=True)


@implements(np.ndarray.copy)
def copy(recording: Recording, a: Tracer, order: str = "C") -> Tracer:
    result = Tracer.of(recording, a.tensor) if a.is_scalar else _array(recording, a.tensor)
    result.view_of_memory.cell.row_major = order == "C"
    return result


@implements(np.ndarray.flatten)
def flatten(recording: Recording, a: Tracer, order: str = "C") -> Tracer:
    return a.ravel(order).copy()


@implements(np.astype)
def astype(
    recording: Recording, x: Any, dtype: Any, *, copy: bool = True, device: Any = None
) -> Tracer:
    result = asarray(recording, x, dtype, copy=copy)
    return Tracer.of(recording, result.tensor) if getattr(x, "is_scalar", False) else result


@implements(np.ndarray.view)
def view(recording: Recording, a: Tracer, dtype: Any = None) -> Tracer:
    if dtype is None or as_dtype(dtype) == a.dtype:
        return a
    return Tracer(recording, a.view_of_memory.then(Bitcast(as_dtype(dtype))), a.is_scalar)


@implements(np.full)
def full(
    recording: Recording, shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None
) -> Tracer:
    value = to_tensor(recording, fill_value, None if dtype is None else as_dtype(dtype))
    return _array(recording, value.broadcast_to(as_shape(shape)))


@implements(np.full_like)
def full_like(
    recording: Recording,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    shape: Any = None,
    device: Any = None,
) -> Tracer:
    x = to_tensor(recording, a)
    value = to_tensor(recording, fill_value, x.dtype if dtype is None else as_dtype(dtype))
    return _array(recording, value.broadcast_to(x.shape if shape is None else as_shape(shape)), a)


def _filled(
    number: int, recording: Recording, shape: Any, dtype: Any = None, *, device: Any = None
) -> Tracer:
    return full(recording, shape, number, FLOAT64 if dtype is None else dtype)


def _filled_like(
    number: int,
    recording: Recording,
    a: Any,
    dtype: Any = None,
    *,
    shape: Any = None,
    device: Any = None,
) -> Tracer:
    return full_like(recording, a, number, dtype, shape=shape)


for _name, _number in {"zeros": 0, "ones": 1, "empty": 0}.items():
    FUNCTIONS[getattr(np, _name)] = partial(_filled, _number)
    FUNCTIONS[getattr(np, f"{_name}_like")] = partial(_filled_like, _number)


@implements(np.arange)
def arange(recording: Recording, *bounds: Any, dtype: Any = None, device: Any = None) -> Tracer:
    if not any(isinstance(bound, Size) for bound in bounds):
        return asarray(recording, np.arange(*bounds, dtype=dtype), copy=True)
    start, stop, step = (
        (0, as_size(bounds[0]), 1) if len(bounds) == 1 else (*as_shape(bounds), 1)[:3]
    )
    distance, stride = (stop - start, step) if dims.never_negative(step) else (start - stop, -step)
    length = dims.maximum(distance + stride - 1, 0) // stride
    steps = source(recording.builder, Iota(length)) * step + start
    return _array(recording, steps.astype(steps.dtype if dtype is None else as_dtype(dtype)))


FUNCTIONS[np.imag] = partial(_filled_like, 0)


@implements(np.linspace)
def linspace(
    recording: Recording,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    axis: int = 0,
    device: Any = None,
) -> Any:
    wide = result_dtype(start, stop, 1.0)
    first, last = np.broadcast_arrays(*(asarray(recording, it, wide) for it in (start, stop)))
    count = as_size(num)
    gaps = present(recording, dims.maximum(count - 1 if endpoint else count, 1))
    steps = source(recording.builder, Iota(count)).reshape((count,) + (1,) * first.ndim)
    positions: Any = _array(recording, steps)
    points = positions.astype(wide) * ((last - first) / gaps) + first
    points = np.moveaxis(np.where(positions == gaps, last, points), 0, axis)
    if dtype is None:
        return points
    return (points if is_float(as_dtype(dtype)) else np.floor(points)).astype(dtype)


@implements(np.logspace)
def logspace(
    recording: Recording,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
) -> Any:
    return asarray(
        recording, np.power(base, linspace(recording, start, stop, num, endpoint)), dtype
    )


def _banded(
    compare: np.ufunc,
    recording: Recording,
    N: Any,
    M: Any = None,
    k: Any = 0,
    dtype: Any = None,
    *,
    device: Any = None,
) -> Any:
    rows, columns = arange(recording, N), arange(recording, N if M is None else M)
    return compare(columns - rows[:, None], k).astype(FLOAT64 if dtype is None else dtype)


FUNCTIONS |= {np.eye: partial(_banded, np.equal), np.tri: partial(_banded, np.less_equal)}
FUNCTIONS[np.identity] = lambda recording, n, dtype=None: _banded(
    np.equal, recording, n, dtype=dtype
)


@implements(np.meshgrid)
def meshgrid(recording: Recording, *xi: Any, sparse: bool = False, indexing: str = "xy") -> Any:
    require(indexing in ("xy", "ij"), f"indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(xi)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    lines = [to_tensor(recording, it) for it in xi]
    grids = [
        line.reshape(line.type.size if at == axis else 1 for at in range(len(xi)))
        for line, axis in zip(lines, axes, strict=True)
    ]
    return tuple(
        _array(recording, grid) for grid in (grids if sparse else tensor.broadcast(*grids))
    )


@implements(np.indices)
def indices(recording: Recording, dimensions: Any, dtype: Any = int) -> Any:
    lines = (arange(recording, size, dtype=dtype) for size in dimensions)
    return np.stack(meshgrid(recording, *lines, indexing="ij"))


@implements(np.copyto)
def copyto(
    recording: Recording, dst: Any, src: Any, casting: str = "same_kind", where: Any = True
) -> None:
    value = to_tensor(recording, src, dtype_of(dst) if is_weak(src) else None)
    if where is not True:
        require_cast(value.dtype, dtype_of(dst), casting)
        old = to_tensor(recording, dst)
        value = tensor.where(to_tensor(recording, where, BOOL), value.astype(old.dtype), old)
    store(dst, value, casting)
