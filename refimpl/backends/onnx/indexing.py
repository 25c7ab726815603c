"""Indexed ops and ops along axes, in the forms that ONNX has and with NaN where it belongs."""

import math
from collections.abc import Sequence

from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.frontends.shared.shapes import positions_along
from refimpl.ir.dims import Dim, product
from refimpl.ir.types import FLOAT32, INT64, is_float
from refimpl.ops.along_axes import ArgReduce, Argsort, Cumulate, Matmul, Reduce
from refimpl.ops.combining import COMBINERS
from refimpl.ops.indexed import Gather, Scatter, UpdateSlice
from refimpl.ops.movement import Broadcast, Reshape, Slice, Window
from refimpl.ops.pointwise import Cast
from refimpl.ops.sources import Iota
from refimpl.passes.legalisation import Rules
from refimpl.passes.regions import scan
from refimpl.tensor import Tensor, apply, maximum, source, where

#: A running maximum along an axis of unknown length is right up to 2**32 elements.
_MAX_LENGTH_BITS = 32


def _positions(like: Tensor, length: Dim) -> Tensor:
    return source(like.builder, Iota(length))


def _merged(x: Tensor, axis: int, count: int) -> Tensor:
    """`x` with `count` axes, starting at `axis`, flattened into one."""
    end = axis + count
    return x.reshape((*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:]))


def _merged_index(x: Tensor, axis: int, indices: Sequence[Tensor]) -> Tensor:
    """The single index that `indices` become once their axes are flattened."""
    if len(indices) == 1:
        return indices[0]
    sizes = x.shape[axis : axis + len(indices)]
    total, *others = map(_checked, indices, sizes)
    for index, size in zip(others, sizes[1:], strict=True):
        total = total * size + index
    return total


def _checked(index: Tensor, size: Dim) -> Tensor:
    """`index` counted from the front. One out of range must fail, and not reach the next row."""
    maker = index.builder.producers.get(index.value)
    while maker and isinstance(maker.op, Broadcast | Reshape):
        maker = index.builder.producers.get(maker.inputs[0])
    is_safe = maker and maker.op == Iota(size)
    return index if is_safe else _positions(index, size).then(Gather(0), index)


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
    if op.kind in ("max", "min") or is_float(x.dtype) or not op.axes or _is_small_sum(op, x):
        return None
    # ONNX Runtime reduces integers in float64, which rounds and saturates. Its MatMul and Mul wrap.
    others = [axis for axis in range(x.rank) if axis not in op.axes]
    length, count = (product(x.shape[axis] for axis in axes) for axes in (op.axes, others))
    if op.kind == "add":
        rows = x.transpose([*others, *op.axes]).reshape((count, length))
        total = rows.then(Matmul(), x.scalar(1).broadcast_to((length, 1)))
    else:
        rows = x.transpose([*op.axes, *others]).reshape((length, count))
        (total,) = scan(
            lambda so_far, row: [so_far * row], [x.scalar(1).broadcast_to([count])], [rows]
        )
    return total.reshape(op.infer(x.type).shape)


def _is_small_sum(op: Reduce, x: Tensor) -> bool:
    """Whether it adds up bools or short integers in int64, which stays exact in float64."""
    maker = x.builder.producers.get(x.value)
    if op.kind != "add" or x.dtype != INT64 or not maker or not isinstance(maker.op, Cast):
        return False
    before = maker.inputs[0].type.dtype
    return before.kind in "biu" and before.itemsize <= 2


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
    """A running maximum as a Hillis-Steele scan: step k combines elements 2**k apart."""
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
