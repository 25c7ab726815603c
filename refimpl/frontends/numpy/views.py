"""Functions whose results share memory with their operand, and those that describe an array."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.memory import Pick, Storage, View
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import new_array, to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import as_shape, as_size, present
from refimpl.frontends.numpy.tracer import FUNCTIONS, Tracer, checked_call, implements
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.shapes import normal_axes, normal_axis
from refimpl.ir.dims import maximum, minimum
from refimpl.ir.op import Check, require
from refimpl.ir.types import Shape
from refimpl.ops.movement import Broadcast, Movement, Transpose, Window
from refimpl.ops.sources import Iota
from refimpl.tensor import broadcast_shapes, source


def traced(recording: Recording, a: Any) -> Tracer:
    """`a` itself if it is a traced array, and otherwise a traced copy."""
    if isinstance(a, Tracer) and not a.is_scalar and a.recording is recording:
        return a
    contents = to_tensor(recording, a)
    if isinstance(a, np.ndarray):
        return Tracer(recording, View(Storage(contents, a.flags.c_contiguous, is_captured=True)))
    return Tracer(recording, View(Storage(contents)))


def in_numpy(*functions: Any, arrays: int = 1) -> Callable[[Callable[..., Any]], Any]:
    """As `implements`, for a function that is itself written in NumPy.

    It gets no recording, and its first few arguments are traced arrays.
    """

    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(implementation).parameters)[:arrays]

        def call(recording: Recording, /, *args: Any, **kwargs: Any) -> Any:
            kwargs |= {name: traced(recording, kwargs[name]) for name in names if name in kwargs}
            first = (traced(recording, argument) for argument in args[:arrays])
            return checked_call(implementation, *first, *args[arrays:], **kwargs)

        FUNCTIONS.update(dict.fromkeys(functions, call))
        return implementation

    return register


def through(a: Tracer, op: Movement | Pick | None, read_only: bool = False) -> Tracer:
    return Tracer(a.recording, a.view_of_memory.then(op, read_only))


def reshaped(a: Tracer, shape: Shape) -> Tracer:
    return Tracer(a.recording, a.view_of_memory.reshaped(shape))


@implements(np.shape)
def shape(recording: Recording, a: Tracer) -> tuple[Any, ...]:
    return tuple(present(recording, dim) for dim in a.type.shape)


@implements(np.size)
def size(recording: Recording, a: Tracer, axis: Any = None) -> Any:
    return present(recording, a.type.size if axis is None else a.type.shape[axis])


FUNCTIONS[np.ndim] = lambda recording, a: a.type.rank
FUNCTIONS[np.real] = FUNCTIONS[np.ndarray.conj] = lambda recording, val: (
    val if isinstance(val, Tracer) else traced(recording, val)
)
FUNCTIONS[np.iscomplexobj] = lambda recording, x: False
FUNCTIONS[np.can_cast] = lambda recording, x, *args, **kwargs: np.can_cast(
    getattr(x, "dtype", x), *args, **kwargs
)


@implements(np.result_type)
def result_type(recording: Recording, *operands: Any) -> Any:
    return np.result_type(*(map(_stand_in, operands)))


def _stand_in(operand: Any) -> Any:
    if isinstance(operand, Number):
        return operand.__class__(0)
    return operand.dtype if isinstance(operand, Tracer) else operand


@implements(np.reshape)
def reshape(
    recording: Recording, a: Any, shape: Any, order: str = "C", *, copy: Any = None
) -> Tracer:
    x = traced(recording, a)
    if _is_column_major(order):
        reversed_shape = list(shape)[::-1] if np.iterable(shape) else shape
        return reshape(recording, x.T, reversed_shape, copy=copy).T
    wanted = shapes.complete_shape(x.type.shape, as_shape(shape))
    if copy:
        return Tracer(recording, View(Storage(x.tensor.reshape(wanted))))
    result = reshaped(x, wanted)
    if copy is not None and result.view_of_memory.storage is not x.view_of_memory.storage:
        raise UnsupportedError("it may have to copy here, which copy=False forbids")
    return result


@implements(np.ravel)
def ravel(recording: Recording, a: Any, order: str = "C") -> Tracer:
    x = traced(recording, a)
    return Tracer(recording, (x.T if _is_column_major(order) else x).view_of_memory.raveled())


@implements(np.ndarray.flatten)
def flatten(recording: Recording, a: Tracer, order: str = "C") -> Tracer:
    x = traced(recording, a).T.tensor if _is_column_major(order) else a.tensor
    return new_array(recording, x.reshape([x.type.size]))


def _is_column_major(order: str) -> bool:
    if order not in ("C", "F"):
        raise UnsupportedError(f"order {order!r} depends on memory layout, and cannot be traced")
    return order == "F"


@implements(np.expand_dims)
def expand_dims(recording: Recording, a: Any, axis: Any) -> Tracer:
    x = traced(recording, a)
    return reshaped(x, shapes.with_unit_axes(x.type.shape, axis))


@implements(np.squeeze)
def squeeze(recording: Recording, a: Any, axis: Any = None) -> Tracer:
    x = traced(recording, a)
    axes = shapes.unit_axes(x.tensor) if axis is None else normal_axes(axis, x.ndim)
    for at in axes:
        recording.builder.emit_many(Check(x.type.shape[at], "==", 1, "the axis is not of size 1"))
    kept = tuple(dim for at, dim in enumerate(x.type.shape) if at not in axes)
    return reshaped(x, kept) if axes else x


def at_least(rank: int, a: Tracer) -> Tracer:
    return a if a.ndim >= rank else reshaped(a, (1,) * (rank - a.ndim) + a.type.shape)


@implements(np.transpose)
def transpose(recording: Recording, a: Any, axes: Any = None) -> Tracer:
    x = traced(recording, a)
    order = tuple(reversed(range(x.ndim))) if axes is None else normal_axes(axes, x.ndim)
    return through(x, Transpose(order))


@implements(np.swapaxes)
def swapaxes(recording: Recording, a: Any, axis1: int, axis2: int) -> Tracer:
    x = traced(recording, a)
    first, second = normal_axis(axis1, x.ndim), normal_axis(axis2, x.ndim)
    return transpose(
        recording, x, [{first: second, second: first}.get(at, at) for at in range(x.ndim)]
    )


FUNCTIONS[np.matrix_transpose] = FUNCTIONS[np.linalg.matrix_transpose] = lambda recording, x: (
    swapaxes(recording, x, -1, -2)
)


@implements(np.moveaxis)
def moveaxis(recording: Recording, a: Any, source: Any, destination: Any) -> Tracer:
    x = traced(recording, a)
    sources, destinations = normal_axes(source, x.ndim), normal_axes(destination, x.ndim)
    require(len(sources) == len(destinations), "source and destination differ in length")
    moved = dict(zip(destinations, sources, strict=True))
    rest = (at for at in range(x.ndim) if at not in sources)
    return transpose(
        recording, x, [moved[at] if at in moved else next(rest) for at in range(x.ndim)]
    )


@implements(np.broadcast_to)
def broadcast_to(recording: Recording, array: Any, shape: Any) -> Tracer:
    wanted = as_shape(shape)
    return through(at_least(len(wanted), traced(recording, array)), Broadcast(wanted))


@implements(np.broadcast_arrays)
def broadcast_arrays(recording: Recording, *arrays: Any) -> tuple[Tracer, ...]:
    operands = [traced(recording, array) for array in arrays]
    common = broadcast_shapes(*(x.type.shape for x in operands))
    return tuple(
        x if x.type.shape == common else through(at_least(len(common), x), Broadcast(common))
        for x in operands
    )


def _sliced(x: Tracer, slices: dict[int, slice]) -> Tracer:
    return through(x, shapes.slice_op(x.type.shape, slices))


@implements(np.flip)
def flip(recording: Recording, m: Any, axis: Any = None) -> Tracer:
    x = traced(recording, m)
    return _sliced(x, dict.fromkeys(normal_axes(axis, x.ndim), slice(None, None, -1)))


FUNCTIONS[np.flipud] = lambda recording, m: flip(recording, m, 0)
FUNCTIONS[np.fliplr] = lambda recording, m: flip(recording, m, 1)


@implements(np.array_split)
def array_split(
    recording: Recording, ary: Any, indices_or_sections: Any, axis: int = 0
) -> list[Tracer]:
    x = traced(recording, ary)
    axis = normal_axis(axis, x.ndim)
    if np.iterable(indices_or_sections):
        cuts = as_shape(indices_or_sections)
    else:
        count, length = int(indices_or_sections), x.type.shape[axis]
        require(count > 0, "the number of sections must be positive")
        cuts = tuple(
            part * (length // count) + minimum(part, length % count) for part in range(1, count)
        )
    return [_sliced(x, {axis: slice(start, stop)}) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def split(recording: Recording, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    x = traced(recording, ary)
    if not np.iterable(indices_or_sections) and indices_or_sections > 0:
        count = int(indices_or_sections)
        require(count == indices_or_sections, "the number of sections must be whole")
        left_over = x.type.shape[normal_axis(axis, x.ndim)] % count
        recording.builder.emit_many(Check(left_over, "==", 0, "the sections are not equal"))
    return array_split(recording, x, indices_or_sections, axis)


@in_numpy(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> list[Tracer]:
    require(ary.ndim >= 2, f"{ary.type} has no rows")
    return split(ary.recording, ary, indices_or_sections)


FUNCTIONS[np.hsplit] = lambda recording, ary, parts: split(recording, ary, parts, int(ary.ndim > 1))
FUNCTIONS[np.dsplit] = lambda recording, ary, parts: split(recording, ary, parts, 2)


@in_numpy(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


def atleast_3d(a: Any) -> Any:
    return a if a.ndim > 2 else at_least(2, a)[..., None]


def _for_each(function: Callable[[Tracer], Tracer], recording: Recording, *arys: Any) -> Any:
    results = tuple(function(traced(recording, a)) for a in arys)
    return results[0] if len(results) == 1 else results


FUNCTIONS[np.atleast_1d] = partial(_for_each, partial(at_least, 1))
FUNCTIONS[np.atleast_2d] = partial(_for_each, partial(at_least, 2))
FUNCTIONS[np.atleast_3d] = partial(_for_each, atleast_3d)


@in_numpy(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Tracer:
    x, memory = at_least(1, a), a.view_of_memory
    if dtype is not None and np.dtype(dtype) != a.dtype:
        return Tracer.of(a.recording, x.astype(dtype).tensor)
    if memory.is_contiguous:
        return x
    flat = memory.raveled()  # which copies just when this does
    return Tracer(a.recording, flat.reshaped(x.type.shape))


@in_numpy(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    require(-a.ndim <= start <= a.ndim, f"start {start} is out of range for rank {a.ndim}")
    axis, start = normal_axis(axis, a.ndim), start + a.ndim * (start < 0)
    return np.moveaxis(a, axis, start - (axis < start))


@in_numpy(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    require(len(normal_axes(axes, m.ndim)) == 2, "it needs two axes")
    for _ in range(k % 4):
        m = np.flip(m, axes[1]).swapaxes(*axes)
    return m[...]


@in_numpy(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    return through(writable_diagonal(a, offset, axis1, axis2), None, read_only=True)


def writable_diagonal(a: Tracer, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    x, above = moveaxis(a.recording, a, (axis1, axis2), (-2, -1)), as_size(offset)
    row, column = maximum(-above, 0), maximum(above, 0)
    length = maximum(minimum(x.type.shape[-2] - row, x.type.shape[-1] - column), 0)
    steps = source(a.recording.builder, Iota(length))
    return through(x, Pick(x.ndim - 2, (steps + row, steps + column)))


in_numpy(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    recording: Recording, x: Any, window_shape: Any, axis: Any = None
) -> Tracer:
    result = through(traced(recording, x), None, read_only=True)
    axes = range(result.ndim) if axis is None else axis if np.iterable(axis) else [axis]
    axes, lengths = [normal_axis(at, result.ndim) for at in axes], as_shape(window_shape)
    require(len(axes) == len(lengths), "the window needs one size for each axis")
    for at, length in zip(axes, lengths, strict=True):
        result = through(result, Window(at, length))
    return result
