"""Axes, slices, reshapes, padding and matrix products, where NumPy and ONNX agree."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.ir import dims
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import Check, require
from refimpl.ir.types import BOOL, INT64, Shape
from refimpl.ops.along_axes import Argsort, Matmul
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Concat, Slice
from refimpl.ops.pointwise import Rem
from refimpl.ops.sources import Iota
from refimpl.tensor import (
    Tensor,
    apply,
    broadcast,
    broadcast_shapes,
    maximum,
    minimum,
    source,
    where,
)


def normal_axis(axis: Any, rank: int) -> int:
    axis = operator.index(axis)
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis or several, each counted from the front. None means all."""
    if axes is None:
        return tuple(range(rank))
    listed = axes if np.iterable(axes) else [axes]
    normal = tuple(normal_axis(axis, rank) for axis in listed)
    require(len(set(normal)) == len(normal), f"axes {list(normal)} repeat")
    return normal


def with_unit_axes(shape: Shape, axes: Any) -> Shape:
    """`shape` with a 1 at each of `axes`, which are positions in the result."""
    count = len(axes) if isinstance(axes, tuple | list) else 1
    inserted, rest = normal_axes(axes, len(shape) + count), iter(shape)
    return tuple(1 if axis in inserted else next(rest) for axis in range(len(shape) + count))


def unit_axes(x: Tensor) -> list[int]:
    """The axes of size one. That a symbol is not one is checked when the graph runs."""
    for size in x.shape:
        not_one = dims.maximum(size - 1, 1 - size)
        if size != 1:
            x.builder.emit_many(
                Check(1, "<=", not_one, "name the axes to squeeze, or the rank would change")
            )
    return [axis for axis, size in enumerate(x.shape) if size == 1]


def complete_shape(x: Shape, wanted: Sequence[Dim]) -> Shape:
    """`wanted` with its -1, if it has one, replaced by the size that makes it hold `x`."""
    given = [size for size in wanted if size != -1]
    problem = f"{list(x)} cannot be reshaped to {list(wanted)}"
    require(
        len(given) >= len(wanted) - 1 and (len(given) == len(wanted) or 0 not in given), problem
    )
    missing = product(x) // product(given) if len(given) < len(wanted) else 0
    shape = tuple(missing if size == -1 else size for size in wanted)
    difference = product(shape) - product(x)
    require(difference == 0 or not isinstance(difference, int), problem)
    return shape


def from_the_front(position: Dim, size: Dim) -> Dim:
    """`position`, plus `size` if it is negative."""
    return position + size * dims.minimum(dims.maximum(-position, 0), 1)


def resolve_slice(start: Dim | None, stop: Dim | None, step: int, size: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of Python's `[start:stop:step]` on an axis of `size`."""
    require(step != 0, "a slice step is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def within(bound: Dim | None, limit: Dim, clamp: Callable[[Dim, Dim], Dim]) -> Dim:
        if bound is None:
            return limit
        if isinstance(bound, int) and abs(bound) >= 2**62:  # no axis is that long
            return high if bound > 0 else low
        return clamp(from_the_front(bound, size), limit)

    # Past its other limit a bound makes the slice empty, and that may start anywhere. Clamping it
    # there too would double the length of the size's expression with each slice of a slice.
    if step > 0:
        first = within(start, low, dims.maximum)
        distance = within(stop, high, dims.minimum) - first
    else:
        first = within(start, high, dims.minimum)
        distance = first - within(stop, low, dims.maximum)
    return first, dims.maximum(distance + abs(step) - 1, 0) // abs(step)


def slice_op(shape: Shape, slices: dict[int, slice]) -> Slice:
    """The op that takes these Python slices along some axes, and all of the others."""
    starts, steps, sizes = [], [], []
    for axis, size in enumerate(shape):
        chosen = slices.get(axis, slice(None))
        step = 1 if chosen.step is None else chosen.step
        start, length = resolve_slice(chosen.start, chosen.stop, step, size)
        starts.append(0 if length == 0 else start)
        steps.append(1 if length in (0, 1) else step)
        sizes.append(length)
    return Slice(tuple(starts), tuple(steps), tuple(sizes))


def take_slice(x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Tensor:
    return x.then(slice_op(x.shape, {axis: slice(start, stop, step)}))


def positions_along(x: Tensor, axis: int) -> Tensor:
    """The positions along one axis of `x`, in a shape that broadcasts to `x`."""
    positions = source(x.builder, Iota(x.shape[axis]))
    return positions.reshape(size if at == axis else 1 for at, size in enumerate(x.shape))


def diagonal_offsets(x: Tensor) -> Tensor:
    """For each element of a matrix, how far above the diagonal it is."""
    require(x.rank >= 2, f"{x.type} is not a matrix")
    return positions_along(x, x.rank - 1) - positions_along(x, x.rank - 2)


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    require(x.rank == indices.rank, f"{indices.type} cannot index {x.type}, whose rank differs")
    grids = (indices if at == axis else positions_along(x, at) for at in range(x.rank))
    return x.then(Gather(0), *broadcast(*grids))


def element_positions(indices: Tensor, axis: int) -> list[Tensor]:
    """Where each element of `indices` points: to its own position, except along `axis`."""
    return broadcast(
        *(indices if at == axis else positions_along(indices, at) for at in range(indices.rank))
    )


def forwards_only(index: Tensor, size: Dim) -> Tensor:
    """For an op that refuses a negative index, which is moved out of the range that wraps."""
    index = index.astype(INT64)
    return where(index < 0, index - size, index)


def sorting_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """The positions that sort `x`. Equal elements keep their order, and NaN is the largest."""
    if not descending:
        return x.then(Argsort(axis))
    mirrored = take_slice(x, axis, None, None, -1).then(Argsort(axis))
    return mirrored.scalar(x.shape[axis] - 1) - take_slice(mirrored, axis, None, None, -1)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    require(tensors, "there is nothing to concatenate")
    rank, axis = tensors[0].rank, normal_axis(axis, tensors[0].rank)
    columns = zip(*(x.shape for x in tensors if x.rank == rank), strict=True)
    # A 1 is taken wherever there is one, since it would be stretched to any other size.
    common = [1 if 1 in sizes else sizes[0] for sizes in columns]

    def aligned(x: Tensor) -> Tensor:
        """Sizes that may be equal get the same name, behind a check."""
        if x.rank != rank:
            return x
        return x.broadcast_to(
            own if at == axis or isinstance(own - other, int) else other
            for at, (own, other) in enumerate(zip(x.shape, common, strict=True))
        )

    first, *others = map(aligned, tensors)
    return first.then(Concat(axis), *others)


def tile(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    require(len(counts) == x.rank, f"{x.type} needs one count for each axis, not {list(counts)}")
    for axis, count in enumerate(counts):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        spread = x.reshape((*before, 1, size, *after)).broadcast_to((*before, count, size, *after))
        x = spread.reshape((*before, count * size, *after))
    return x


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Shape]:
    """The operands of `a @ b` with one rank and one batch, and the shape that its result takes.

    A vector is a row on the left and a column on the right, and batches broadcast.
    """
    require(a.rank and b.rank, f"a matrix product needs vectors or more, not {a.type} and {b.type}")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    b = b if b.rank > 1 else b.reshape((*b.shape, 1))
    if b.rank == 2:  # one matrix for the whole batch, so the batch is only more rows
        flat = a if a.rank == 2 else a.reshape((product(a.shape[:-1]), a.shape[-1]))
        return flat, b, a.shape[:-1] + columns
    a = a if a.rank > 1 else a.reshape((1, *a.shape))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.broadcast_to(batch + a.shape[-2:]), b.broadcast_to(batch + b.shape[-2:])
    return a, b, batch + rows + columns


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`."""
    if a.dtype == BOOL:
        return matmul(a.astype(INT64), b.astype(INT64)).astype(BOOL)
    left, right, shape = as_matrices(a, b)
    return left.then(Matmul(), right).reshape(shape)


def extended(x: Tensor, mode: str, axis: int, before: Dim, after: Dim) -> Tensor:
    """x padded along `axis` in NumPy's mode "edge", "reflect", "symmetric" or "wrap"."""
    sources, size = _padding_sources(x, mode, axis, before, after), x.shape[axis]
    if axis < x.rank - 1 or not all(map(dims.never_negative, [before, after])):
        return x.then(Gather(axis), sources)
    # Along the last axis a gather reads single elements, so it is kept to the margins.
    first, last = (
        x.then(Gather(axis), sources.then(Slice((start,), (1,), (width,))))
        for start, width in [(0, before), (before + size, after)]
    )
    return first.then(Concat(axis), x, last)


def _padding_sources(x: Tensor, mode: str, axis: int, before: Dim, after: Dim) -> Tensor:
    """For each position along the padded axis, the position that it is a copy of."""
    size = x.shape[axis]
    x.builder.emit_many(Check(1, "<=", size, "an empty axis cannot be extended"))
    positions = source(x.builder, Iota(before + size + after))
    if mode == "edge":
        return minimum(maximum(positions - before, 0), size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": dims.maximum(2 * size - 2, 1)}[mode]
    phase = apply(Rem(), positions + -before % period, period)
    return phase if mode == "wrap" else minimum(phase, -phase + (period - int(mode == "symmetric")))
