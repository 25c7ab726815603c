"""ONNX's ops that read or replace elements by position."""

from typing import Any

import numpy as np

from refimpl.errors import LoadError
from refimpl.frontends.onnx import data_shapes
from refimpl.frontends.onnx.converters import Context, converts, scalar
from refimpl.frontends.shared import arithmetic, shapes
from refimpl.frontends.shared.shapes import (
    extended,
    normal_axes,
    normal_axis,
    positions_along,
    take_slice,
)
from refimpl.ir import dims
from refimpl.ir.op import Check, require
from refimpl.ir.types import BOOL, FLOAT64, INT64, Shape, is_float
from refimpl.loops.indices import replace_axes
from refimpl.ops.indexed import Gather, Scatter
from refimpl.ops.movement import Pad, Slice
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, broadcast, source, where


def _as_indices(indices: Tensor) -> Tensor:
    require(indices.dtype.kind == "i", f"{indices.type} cannot be an index")
    return indices.astype(INT64)


def shaped(x: Tensor, shape: Shape, role: str) -> Tensor:
    """`x` under a shape that is its own, though its sizes may have other names."""
    problem = f"its {role} must have the shape {list(shape)}, not {list(x.shape)}"
    require(x.rank == len(shape), problem)
    for own, wanted in zip(x.shape, shape, strict=True):
        x.builder.emit_many(Check(own, "==", wanted, problem))
    return x.reshape(shape)


@converts("Gather")
def gather(_: Context, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.then(Gather(normal_axis(axis, data.rank)), _as_indices(indices))


@converts("GatherElements")
def gather_elements(_: Context, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normal_axis(axis, data.rank)
    covered = {at: slice(size) for at, size in enumerate(indices.shape) if at != axis}
    return shapes.take_along_axis(
        data.then(shapes.slice_op(data.shape, covered)), _as_indices(indices), axis
    )


def _coordinates(context: Context, indices: Tensor) -> list[Tensor]:
    """The entries along the last axis, each of which indexes one axis of the data."""
    require(indices.rank, "its indices need an axis")
    last, count = indices.rank - 1, context.fixed(indices.shape[-1], "number of coordinates")
    require(count <= 32, f"no tensor has {count} axes to index")
    indices = _as_indices(indices)
    return [take_slice(indices, last, at, at + 1).without_axes([last]) for at in range(count)]


def _with_leading_axis(data: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """No coordinates select all of `data`, as zeros do along a new axis of size one."""
    return data.reshape((1, *data.shape)), data.scalar(0).astype(INT64).broadcast_to(shape)


@converts("GatherND")
def gather_nd(context: Context, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(0 <= batch_dims < indices.rank and batch_dims <= data.rank, "batch_dims is too large")
    indices = shaped(indices, data.shape[:batch_dims] + indices.shape[batch_dims:], "indices")
    shape = indices.shape[:-1]
    batches = (positions_along(indices, at).without_axes([len(shape)]) for at in range(batch_dims))
    chosen = [*(x.broadcast_to(shape) for x in batches), *_coordinates(context, indices)]
    if not chosen:
        data, *chosen = _with_leading_axis(data, shape)
    return data.then(Gather(0), *chosen)


def _scatter(data: Tensor, updates: Tensor, indices: list[Tensor], reduction: str) -> Tensor:
    if reduction not in ("none", "add", "mul", "max", "min", "mean"):
        raise LoadError(f"there is no reduction named {reduction!r}")
    updates = shaped(updates, indices[0].shape + data.shape[len(indices) :], "updates")
    if reduction != "mean":
        return data.then(Scatter(0, "set" if reduction == "none" else reduction), updates, *indices)
    require(data.dtype != BOOL and data.dtype == updates.dtype, "a mean needs numbers of one type")
    # The element that was there counts too. Sums are wide, so that they do not overflow.
    wide = FLOAT64 if is_float(data.dtype) else np.dtype(f"{data.dtype.kind}8")
    terms = [data.astype(wide), updates.astype(wide)]
    total = _scatter(terms[0], terms[1], indices, "add")
    ones = [arithmetic.full_like(term, 1) for term in terms]
    count = _scatter(ones[0], ones[1], indices, "add")
    mean = total / count if is_float(wide) else arithmetic.floor_divide(total, count)
    return mean.astype(data.dtype)


@converts("Scatter", "ScatterElements")
def scatter_elements(
    _: Context,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    require(data.rank == indices.rank, f"{indices.type} cannot index {data.type}: the ranks differ")
    positions = shapes.element_positions(_as_indices(indices), normal_axis(axis, data.rank))
    return _scatter(data, updates, positions, reduction)


@converts("ScatterND")
def scatter_nd(
    context: Context, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    target, chosen = data, _coordinates(context, indices)
    if not chosen:
        target, *chosen = _with_leading_axis(data, indices.shape[:-1])
    return _scatter(target, updates, chosen, reduction).reshape(data.shape)


@converts("TensorScatter")
def tensor_scatter(
    _: Context,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normal_axis(axis, cache.rank)
    require(axis > 0, "the sequence axis cannot be the batch axis")
    require(mode in ("linear", "circular"), f"there is no mode named {mode!r}")
    require(update.rank == cache.rank, f"{update.type} cannot be written into {cache.type}")
    written = (*cache.shape[:axis], update.shape[axis])
    grid = cache.scalar(0).broadcast_to(written)
    *before, along = (positions_along(grid, at) for at in range(axis + 1))
    if starts is not None:
        starts = shaped(_as_indices(starts), cache.shape[:1], "write_indices")
        along = along + starts.reshape(before[0].shape)
    if mode == "circular":
        along = arithmetic.modulo(along, along.scalar(cache.shape[axis]))
    return _scatter(cache, update, broadcast(*before, along), "none")


@converts("OneHot")
def one_hot(
    context: Context, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    (size,) = data_shapes.sizes(context, scalar(depth).astype(INT64), "depth")
    axis, values = normal_axis(axis, indices.rank + 1), shaped(values, (2,), "values")
    chosen = indices.astype(INT64).reshape(shapes.with_unit_axes(indices.shape, axis))
    if context.opset >= 11:
        chosen = where(chosen < 0, chosen + size, chosen)
    classes = source(context.builder, Iota(size)).reshape((size,) + (1,) * (indices.rank - axis))
    return where(chosen.equals(classes), take_slice(values, 0, 1, 2), take_slice(values, 0, 0, 1))


@converts("TopK")
def top_k(
    context: Context, x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    axis = normal_axis(axis, x.rank)
    (count,) = [k] if isinstance(k, int) else data_shapes.sizes(context, scalar(k), "k")
    for low, high in (0, count), (count, x.shape[axis]):
        context.builder.emit_many(Check(low, "<=", high, f"{x.type} has no top {count}"))
    order = shapes.sorting_order(x, axis, descending=bool(largest))
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    positions = take_slice(order, axis, 0, count).reshape(shape)
    return [shapes.take_along_axis(x, positions, axis), positions]


def checked_lengths(lengths: Tensor, steps: dims.Dim) -> Tensor:
    """Each length is looked up among those from 0 to `steps`, so any other is a bad index."""
    allowed = source(lengths.builder, Iota(steps + 1))
    return allowed.then(Gather(0), shapes.forwards_only(lengths, steps + 1))


@converts("ReverseSequence")
def reverse_sequence(
    _: Context, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "its axes must be 0 and 1")
    lengths = shaped(_as_indices(lengths), (x.shape[batch_axis],), "sequence_lens")
    lengths = checked_lengths(lengths, x.shape[time_axis]).reshape(
        positions_along(x, batch_axis).shape
    )
    time = positions_along(x, time_axis)
    return shapes.take_along_axis(x, where(time < lengths, lengths - 1 - time, time), time_axis)


@converts("Pad")
def pad(
    context: Context,
    x: Tensor,
    pads: Any,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"there is no mode named {mode!r}")
    widths = data_shapes.positions(context, pads, "pads")
    padded = normal_axes(axes and context.integers(axes, "axes"), x.rank)
    require(len(widths) == 2 * len(padded), f"it needs two pads for each of {len(padded)} axes")
    before, after = (
        replace_axes((0,) * x.rank, padded, it)
        for it in (widths[: len(padded)], widths[len(padded) :])
    )
    added = [tuple(dims.maximum(size, 0) for size in side) for side in (before, after)]
    cropped = [tuple(dims.maximum(-size, 0) for size in side) for side in (before, after)]
    if mode == "constant":
        filler = x.scalar(value) if fill is None or fill.type.size == 0 else scalar(fill)
        return _crop(x.then(Pad(*added), filler), *cropped)
    x = _crop(x, *cropped)
    for axis, (first, last) in enumerate(zip(*added, strict=True)):
        if (first, last) != (0, 0):
            x = extended(x, mode, axis, first, last)
    return x


def _crop(x: Tensor, before: Shape, after: Shape) -> Tensor:
    sizes = tuple(size - a - b for size, a, b in zip(x.shape, before, after, strict=True))
    for size in sizes:
        x.builder.emit_many(Check(0, "<=", size, "its pads leave a negative size"))
    return x if sizes == x.shape else x.then(Slice(before, (1,) * x.rank, sizes))
