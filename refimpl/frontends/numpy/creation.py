"""Functions that make, copy or convert arrays."""

from functools import partial
from typing import Any

import numpy as np

from refimpl import tensor
from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.promotion import (
    dtype_of,
    is_weak,
    native_dtype,
    new_array,
    require_array,
    require_cast,
    result_dtype,
    store,
    to_element,
    to_tensor,
)
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import Size, as_shape, as_size, present
from refimpl.frontends.numpy.tracer import FUNCTIONS, Tracer, implements
from refimpl.frontends.numpy.views import through, traced
from refimpl.ir import dims
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, FLOAT64
from refimpl.ops.pointwise import Bitcast
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, source


def _array(recording: Recording, tensor: Tensor, *like: Any, device: Any = None) -> Tracer:
    """A new array, even if its rank is 0."""
    _require_cpu(device)
    return Tracer(recording, new_array(recording, tensor, *like).view_of_memory)


def _require_cpu(device: Any) -> None:
    require(device in (None, "cpu"), f"there is no device {device!r}")


@implements(np.asarray, np.asanyarray)
def asarray(
    recording: Recording, a: Any, dtype: Any = None, *, copy: Any = None, device: Any = None
) -> Tracer:
    _require_cpu(device)
    if dtype is None:
        dtype = a.dtype if isinstance(a, np.ndarray) else dtype_of(a)
    dtype = native_dtype(dtype)
    if isinstance(a, np.ndarray) and a.dtype == dtype and not copy:
        return traced(recording, a)
    require(copy is None or copy, "it has to copy here, which copy=False forbids")
    return _array(recording, to_tensor(recording, a, dtype), a)


FUNCTIONS[np.array] = partial(asarray, copy=True)
FUNCTIONS[np.copy] = lambda recording, a: asarray(recording, a, copy=True)


@implements(np.ndarray.copy)
def copy(recording: Recording, a: Tracer, order: str = "C") -> Tracer:
    if order == "F":
        return _array(recording, a.T.tensor).T
    require(order in ("C", "A", "K", None), f"there is no order {order!r}")
    return _array(recording, a.tensor, *([a] if order in ("A", "K") else []))


@implements(np.astype)
def astype(
    recording: Recording, x: Any, dtype: Any, *, copy: bool = True, device: Any = None
) -> Tracer:
    return asarray(recording, x, native_dtype(dtype), copy=copy or None, device=device)


@implements(np.ndarray.view)
def view(recording: Recording, a: Tracer, dtype: Any = ...) -> Tracer:
    dtype = a.dtype if dtype is ... else dtype
    if isinstance(dtype, type) and issubclass(dtype, np.ndarray):
        raise UnsupportedError("a view as a class of array cannot be traced")
    op = None if native_dtype(dtype) == a.dtype else Bitcast(native_dtype(dtype))
    return Tracer(recording, a.view_of_memory.then(op), a.is_scalar)


@implements(np.full)
def full(
    recording: Recording, shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None
) -> Tracer:
    value = to_tensor(recording, fill_value, None if dtype is None else native_dtype(dtype))
    return _array(recording, value.broadcast_to(as_shape(shape)), device=device)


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
    value = to_tensor(recording, fill_value, x.dtype if dtype is None else native_dtype(dtype))
    filled = value.broadcast_to(x.shape if shape is None else as_shape(shape))
    return _array(recording, filled, a, device=device)


def _filled(
    number: int, recording: Recording, shape: Any, dtype: Any = None, *, device: Any = None
) -> Tracer:
    return full(recording, shape, number, FLOAT64 if dtype is None else dtype, device=device)


def _filled_like(
    number: int,
    recording: Recording,
    a: Any,
    dtype: Any = None,
    *,
    shape: Any = None,
    device: Any = None,
) -> Tracer:
    return full_like(recording, a, number, dtype, shape=shape, device=device)


for _name, _number in {"zeros": 0, "ones": 1, "empty": 0}.items():
    FUNCTIONS[getattr(np, _name)] = partial(_filled, _number)
    FUNCTIONS[getattr(np, f"{_name}_like")] = partial(_filled_like, _number)


@implements(np.arange)
def arange(recording: Recording, *bounds: Any, dtype: Any = None, device: Any = None) -> Tracer:
    _require_cpu(device)
    if not any(isinstance(bound, Size) for bound in bounds):
        return asarray(recording, np.arange(*bounds, dtype=dtype), copy=True)
    require(len(bounds) <= 3, "give the dtype by name")
    start, stop, step = (
        (0, as_size(bounds[0]), 1) if len(bounds) == 1 else (*as_shape(bounds), 1)[:3]
    )
    distance, stride = (stop - start, step) if dims.never_negative(step) else (start - stop, -step)
    length = dims.maximum(distance + stride - 1, 0) // stride
    steps = source(recording.builder, Iota(length)) * step + start
    return _array(recording, steps.astype(steps.dtype if dtype is None else native_dtype(dtype)))


@implements(np.imag)
def imag(recording: Recording, val: Any) -> Tracer:
    return through(full_like(recording, val, 0), None, read_only=True)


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
    _require_cpu(device)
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
    return (np.floor(points) if native_dtype(dtype).kind in "iu" else points).astype(dtype)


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
    if np.ndim(base):
        raise UnsupportedError("only one base can be traced")
    exponents = linspace(recording, start, stop, num, endpoint)
    return asarray(recording, np.power(base, exponents), dtype)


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
    # A negative size is an error in `eye`, and means 0 in `tri`.
    positions = _positions if compare is np.equal else arange
    rows, columns = positions(recording, N), positions(recording, N if M is None else M)
    return astype(recording, compare(columns - rows[:, None], k), dtype, device=device)


def _positions(recording: Recording, size: Any) -> Tracer:
    return _array(recording, source(recording.builder, Iota(as_size(size))))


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
    require(native_dtype(dtype) != BOOL, "positions cannot be bools")
    lines = (_positions(recording, size).astype(dtype) for size in dimensions)
    return np.stack(meshgrid(recording, *lines, indexing="ij"))


@implements(np.copyto)
def copyto(
    recording: Recording, dst: Any, src: Any, casting: str = "same_kind", where: Any = True
) -> None:
    require_array(dst)
    value = to_tensor(recording, src, dst.dtype if is_weak(src) else None)
    if where is not True:
        require_cast(value.dtype, dtype_of(dst), casting)
        old = to_tensor(recording, dst)
        value = tensor.where(to_tensor(recording, where, BOOL), value.astype(old.dtype), old)
    store(dst, value, casting)


@implements(np.ndarray.fill)
def fill(recording: Recording, a: Tracer, value: Any) -> None:
    element = to_element(recording, value, a.dtype)
    require(not element.rank, f"it needs one value, not {element.type}")
    store(a, element)
