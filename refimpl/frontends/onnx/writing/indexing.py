"""Indexed ops and ops along axes, in the forms that ONNX has and with NaN where it belongs."""

import math
from collections.abc import Sequence

from refimpl.frontends.onnx.writing.rewording import Rules
from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.frontends.shared.shapes import positions_along
from refimpl.ir.dims import Dim, product
from refimpl.ir.types import FLOAT32, is_float
from refimpl.ops.along_axes import ArgReduce, Argsort, Cumulate, Reduce
from refimpl.ops.combining import COMBINERS
from refimpl.ops.indexed import Gather, Scatter, UpdateSlice
from refimpl.ops.movement import Slice, Window
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, apply, maximum, source, where

#: A running maximum along an axis of unknown length is right up to 2**32 elements.
_MAX_LENGTH_BITS = 32


def _positions(like: Tensor, length: Dim) -> Tensor:
    return source(like.builder, Iota(length))


def _merged(x: Tensor, axis: int, count: int) -> Tensor:
    """`x` with `count` axes from `axis` on made one."""
    end = axis + count
    return x.reshape((*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:]))


def _merged_index(x: Tensor, axis: int, indices: Sequence[Tensor]) -> Tensor:
    """Where the indices point once their axes are one. Only the first may stay negative."""
    total = indices[0]
    for index, size in zip(indices[1:], x.shape[axis + 1 :], strict=False):
        total = total * size + where(index < 0, index + size, index)
    return total


def _gather(op: Gather, x: Tensor, *indices: Tensor) -> Tensor:
    return _merged(x, op.axis, len(indices)).then(op, _merged_index(x, op.axis, indices))


def _scatter(op: Scatter, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """ScatterElements takes one vector of indices here, and has no order among repeats."""
    rows, index = _merged(x, op.axis, len(indices)), _merged_index(x, op.axis, indices)
    updates, index = _merged(updates, op.axis, index.rank), _merged(index, 0, index.rank)
    if op.kind == "set" and index.shape != (1,):
        updates = updates.then(Gather(op.axis), _last_writers(index, rows.shape[op.axis]))
    result = rows.then(op, updates, index)
    if op.kind in ("max", "min") and is_float(x.dtype):
        result = _with_nan(result, abs(rows).then(Scatter(op.axis, "add"), abs(updates), index))
    return result.reshape(x.shape)


def _last_writers(index: Tensor, size: Dim) -> Tensor:
    """For each write, the last one to the same place."""
    turns, nobody = _positions(index, index.shape[0]), index.scalar(0).broadcast_to([size])
    return nobody.then(Scatter(0, "max"), turns, index).then(Gather(0), index)


def _update_slice(op: UpdateSlice, x: Tensor, update: Tensor) -> Tensor:
    """A scatter along each axis that is cut, into the part that the axes before it choose."""
    cuts = zip(op.starts, op.steps, update.shape, x.shape, strict=True)
    axes = [axis for axis, (*cut, extent) in enumerate(cuts) if cut != [0, 1, extent]]
    for axis in reversed(axes):
        whole = x.rank - axis
        starts, steps = op.starts[:axis] + (0,) * whole, op.steps[:axis] + (1,) * whole
        part = x.then(Slice(starts, steps, update.shape[:axis] + x.shape[axis:]))
        index = _positions(x, update.shape[axis]) * op.steps[axis] + op.starts[axis]
        update = part.then(Scatter(axis, "set"), update, index)
    return update


def _window(op: Window, x: Tensor) -> Tensor:
    count = x.shape[op.axis] - op.size + 1
    index = _positions(x, count).reshape([count, 1]) + _positions(x, op.size)
    others = [axis for axis in range(x.rank + 1) if axis != op.axis + 1]
    return x.then(Gather(op.axis), index).transpose([*others, op.axis + 1])


def _with_nan(result: Tensor, magnitudes: Tensor) -> Tensor:
    """Runtimes may skip NaN in a maximum. A sum of magnitudes is NaN just if one of them is."""
    return where(is_nan(magnitudes), magnitudes, result)


def _reduce(op: Reduce, x: Tensor) -> Tensor | None:
    if op.kind in ("max", "min") and is_float(x.dtype):
        return _with_nan(x.then(op), abs(x).reduce("add", op.axes))
    return None


def _arg_reduce(op: ArgReduce, x: Tensor) -> Tensor | None:
    if not is_float(x.dtype):
        return None
    marks = is_nan(x).astype(FLOAT32)
    has_nan = marks.reduce("add", [op.axis]) > 0
    return where(has_nan, marks.then(ArgReduce("max", op.axis)), x.then(op))


def _argsort(op: Argsort, x: Tensor) -> Tensor | None:
    """TopK has no place for NaN. Sort it as infinity, then sort by whether it is NaN."""
    if x.shape[op.axis] == 0:  # TopK wants at least one element
        return positions_along(x, op.axis).broadcast_to(x.shape)
    if not is_float(x.dtype):
        return None
    order = where(is_nan(x), math.inf, x).then(op)
    marks = _in_order(is_nan(x).astype(FLOAT32), order, op.axis)
    return _in_order(order, marks.then(op), op.axis)


def _in_order(x: Tensor, order: Tensor, axis: int) -> Tensor:
    indices = (order if at == axis else positions_along(x, at) for at in range(x.rank))
    return _gather(Gather(0), x, *indices)


def _cumulate(op: Cumulate, x: Tensor) -> Tensor | None:
    """A running maximum looks 1, 2, 4, ... places back, each time at what it has so far."""
    if op.kind in ("add", "mul"):
        return None
    length = x.shape[op.axis]
    doublings = max(length - 1, 0).bit_length() if isinstance(length, int) else _MAX_LENGTH_BITS
    for doubling in range(doublings):
        earlier = maximum(_positions(x, length) - 2**doubling, 0)
        x = apply(COMBINERS[op.kind](), x, x.then(Gather(op.axis), earlier))
    return x


RULES: Rules = {
    Gather: _gather,
    Scatter: _scatter,
    UpdateSlice: _update_slice,
    Window: _window,
    Reduce: _reduce,
    ArgReduce: _arg_reduce,
    Argsort: _argsort,
    Cumulate: _cumulate,
}
