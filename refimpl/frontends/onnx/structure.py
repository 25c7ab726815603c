"""ONNX's ops that make tensors, or move their elements."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.onnx import data_shapes
from refimpl.frontends.onnx.broadcasting import stretched
from refimpl.frontends.onnx.converters import Context, converts, dtype_from_onnx, scalar
from refimpl.frontends.onnx.sparse import dense_array
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.shapes import normal_axes, normal_axis
from refimpl.ir import dims
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import Check, require
from refimpl.ir.types import FLOAT32, INT64, Array, Shape, accumulator_dtype, as_dim, is_float
from refimpl.loops.indices import replace_axes
from refimpl.ops.movement import Slice, Transpose
from refimpl.ops.pointwise import Ceil
from refimpl.ops.sources import Iota, Size
from refimpl.tensor import Tensor, broadcast_shapes, constant, source, where

_CONSTANT_DTYPES = {
    "value": None,
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}


@converts("Constant")
def constant_(context: Context, **attributes: Any) -> Tensor:
    require(len(attributes) == 1, "it needs exactly one attribute")
    ((name, value),) = attributes.items()
    if name == "sparse_value":
        return constant(context.builder, dense_array(value))
    if name not in _CONSTANT_DTYPES:
        raise UnsupportedError("strings are not supported")
    return constant(context.builder, np.asarray(value, _CONSTANT_DTYPES[name]))


@converts("ConstantOfShape")
def constant_of_shape(context: Context, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = constant(context.builder, np.float32(0) if value is None else value)
    return fill.reshape(()).broadcast_to(data_shapes.sizes(context, shape, "shape"))


@converts("Range")
def range_(context: Context, *bounds: Tensor, stash_type: int = 1) -> Tensor:
    require(len({bound.dtype for bound in bounds}) == 1, "its bounds need one dtype")
    start, limit, delta = (scalar(bound).astype(accumulator_dtype(bound.dtype)) for bound in bounds)
    length = _range_length(context, start, limit, delta)
    positions = source(context.builder, Iota(dims.maximum(length, 0)))
    return (start + positions.astype(start.dtype) * delta).astype(bounds[0].dtype)


def _range_length(context: Context, start: Tensor, limit: Tensor, delta: Tensor) -> Any:
    if any(data_shapes.must_bind(context, x) for x in (start, limit, delta)):
        return data_shapes.range_length(start, limit, delta)
    step = context.constant(delta, "delta").item()
    require(step, "the range never ends")
    if is_float(start.dtype):
        steps = ((limit - start) / delta).then(Ceil())
        known = context.known[steps.value]
        require(known is None or np.isfinite(known), "the range never ends")
        (length,) = context.sizes(steps.astype(INT64), "bounds")
    else:
        (first,), (last,) = context.sizes(start, "start"), context.sizes(limit, "limit")
        distance = dims.maximum((last - first) * (1 if step > 0 else -1) + abs(step) - 1, 0)
        length = distance // abs(step)
    return length


def _vector_of(context: Context, sizes: Shape) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return constant(context.builder, np.array(sizes, INT64))
    return shapes.concatenate(
        [source(context.builder, Size(size)).reshape([1]) for size in sizes], 0
    )


@converts("Shape")
def shape_(context: Context, data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return _vector_of(context, data.shape[start:end])


@converts("Size")
def size_(context: Context, data: Tensor) -> Tensor:
    return _vector_of(context, (as_dim(data.type.size),)).reshape(())


@converts("Reshape")
def reshape(context: Context, data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = data_shapes.new_shape(context, data, shape, allowzero)
    return data.reshape(shapes.complete_shape(data.shape, wanted))


@converts("Flatten")
def flatten(_: Context, x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Unsqueeze")
def unsqueeze(context: Context, data: Tensor, axes: Any) -> Tensor:
    return data.reshape(shapes.with_unit_axes(data.shape, context.integers(axes, "axes")))


@converts("Squeeze")
def squeeze(context: Context, data: Tensor, axes: Any = None) -> Tensor:
    if axes is None:
        return data.without_axes(shapes.unit_axes(data))
    return data.without_axes(normal_axes(context.integers(axes, "axes"), data.rank))


@converts("Transpose")
def transpose(_: Context, data: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return data.then(Transpose(tuple(reversed(range(data.rank)) if perm is None else perm)))


@converts("Expand")
def expand(context: Context, x: Tensor, shape: Tensor) -> Tensor:
    if data_shapes.must_bind(context, shape):
        return data_shapes.expanded(context, x, shape)
    wanted = tuple(context.sizes(shape, "shape"))
    x = stretched(context, x, [x.shape, wanted])
    result = broadcast_shapes(x.shape, wanted)
    for size, found in zip(reversed(wanted), reversed(result), strict=False):
        if size != 1 and not isinstance(found, int):  # which may turn out to be 1, and stretch
            x.builder.emit_many(Check(found, "==", size, f"{x.type} does not expand to the shape"))
    return x.broadcast_to(result)


@converts("Tile")
def tile(context: Context, x: Tensor, repeats: Tensor) -> Tensor:
    return shapes.tile(x, data_shapes.sizes(context, repeats, "repeats"))


@converts("Concat")
def concat(_: Context, *inputs: Tensor, axis: int) -> Tensor:
    return shapes.concatenate(inputs, axis)


@converts("Slice")
def slice_(
    context: Context, data: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    starts = data_shapes.positions(context, starts, "starts")
    ends = data_shapes.positions(context, ends, "ends")
    axes = range(len(starts)) if axes is None else context.integers(axes, "axes")
    steps = [1] * len(starts) if steps is None else context.integers(steps, "steps")
    require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    slices = {}
    for axis, start, end, step in zip(
        normal_axes(axes, data.rank), starts, ends, steps, strict=True
    ):
        if step < 0 and not dims.never_negative(start):
            start = dims.maximum(start, -data.shape[axis])  # where Python would give nothing
        slices[axis] = slice(start, end, step)
    return data.then(shapes.slice_op(data.shape, slices))


def split_by_lengths(x: Tensor, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
    problem = f"axis {axis} of {x.type} cannot be split into {list(lengths)}"
    for length in lengths:
        x.builder.emit_many(Check(0, "<=", length, problem))
    x.builder.emit_many(Check(sum(lengths), "==", x.shape[axis], problem))

    def piece(start: Dim, length: Dim) -> Tensor:
        starts = replace_axes((0,) * x.rank, [axis], [start])
        return x.then(Slice(starts, (1,) * x.rank, replace_axes(x.shape, [axis], [length])))

    return list(map(piece, accumulate(lengths, initial=0), lengths))


@converts("Split")
def split_(
    context: Context, x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    axis, count = normal_axis(axis, x.rank), context.output_count
    require(split is None or num_outputs is None, "it takes split or num_outputs, not both")
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count}")
    size = x.shape[axis]
    if split is not None:
        lengths = data_shapes.sizes(context, split, "split")
    elif num_outputs is None:
        lengths = [size // count] * count
    else:  # the last pieces are what is left
        ends = (dims.minimum((size + count - 1) // count * it, size) for it in range(count))
        lengths = [end - start for start, end in pairwise([*ends, size])]
    require(len(lengths) == count, f"it has {count} outputs for the sizes {lengths}")
    return split_by_lengths(x, axis, lengths)


def _blocks(x: Tensor, blocksize: int, mode: str) -> Shape:
    require(x.rank == 4, f"it needs a batch of images, not {x.type}")
    require(blocksize > 0, "the block size must be positive")
    require(mode in ("DCR", "CRD"), f"there is no mode named {mode!r}")
    return x.shape


@converts("DepthToSpace")
def depth_to_space(_: Context, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = _blocks(x, blocksize, mode)
    block, channels = (blocksize, blocksize), depth // blocksize**2
    if mode == "DCR":
        x = x.reshape((batch, *block, channels, height, width)).transpose([0, 3, 4, 1, 5, 2])
    else:
        x = x.reshape((batch, channels, *block, height, width)).transpose([0, 1, 4, 2, 5, 3])
    return x.reshape((batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(_: Context, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _blocks(x, blocksize, mode)
    rows, columns = height // blocksize, width // blocksize
    x = x.reshape((batch, channels, rows, blocksize, columns, blocksize))
    x = x.transpose([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return x.reshape((batch, channels * blocksize**2, rows, columns))


@converts("EyeLike")
def eye_like(_: Context, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.rank == 2, f"{x.type} is not a matrix")
    ones = shapes.diagonal_offsets(x).equals(k)
    return ones.astype(x.dtype if dtype is None else dtype_from_onnx(dtype))


@converts("Trilu")
def trilu(_: Context, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    offsets, diagonal = shapes.diagonal_offsets(x), 0 if k is None else scalar(k)
    return where(offsets >= diagonal if upper else offsets <= diagonal, x, 0)
