"""Ops that read or replace the elements that other tensors choose."""

from typing import Any, cast

import torch

from refimpl.composites.conventions import StraightThrough, with_own_gradient
from refimpl.errors import UnsupportedError
from refimpl.frontends.shared import data_sizes
from refimpl.frontends.shared.arithmetic import (
    add,
    combiner,
    floor_divide,
    full_like,
)
from refimpl.frontends.shared.assertions import assert_all
from refimpl.frontends.shared.shapes import (
    concatenate,
    element_positions,
    forwards_only,
    take_along_axis,
    take_slice,
)
from refimpl.frontends.torch.arrays import dtype_from_torch
from refimpl.frontends.torch.converters import Call, along, by_name, converts, op_name
from refimpl.ir.dims import Dim
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, INT64, is_float
from refimpl.ops.along_axes import Cumulate
from refimpl.ops.combining import identity
from refimpl.ops.indexed import Gather, Scatter
from refimpl.ops.movement import Slice
from refimpl.tensor import Tensor, broadcast, maximum, minimum, where

_KINDS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_KINDS |= {"amax": "max", "amin": "min", "set": "set"}
_BAGS = "aten._embedding_bag", "aten._embedding_bag_forward_only"
_BAG_SUM, _BAG_MEAN = 0, 1


@converts("embedding")
def embedding(
    call: Call, table: Tensor, index: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    rows = table.then(Gather(0), forwards_only(index, table.shape[0]))
    if padding >= 0 and is_float(rows.dtype):  # that row gets no gradient
        is_padding = index.equals(padding).reshape((*index.shape, 1))
        rows = rows.then(StraightThrough(), where(is_padding, 0, rows))
    return with_own_gradient("scale_grad_by_freq", rows, [table]) if by_frequency else rows


@converts("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(call: Call, table: Tensor, index: Tensor, offsets: Tensor, *options: Any) -> Any:
    """The sum or the mean of the rows that `index` chooses from each offset to the next."""
    by_frequency, mode, _, weights, has_last_offset, padding = options
    if mode not in (_BAG_SUM, _BAG_MEAN):
        raise UnsupportedError('only the modes "sum" and "mean" are supported')
    if call.shape[0] == 0:
        return [table.scalar(0).broadcast_to(call.shape)]
    bags = _bags(offsets.astype(INT64), index.shape[0], has_last_offset)
    rows = call.promoted(embedding(call, table, index, padding, by_frequency, False))
    rows = rows if weights is None else rows * call.promoted(weights).reshape((*index.shape, 1))
    counted = rows.scalar(1).broadcast_to((*index.shape, 1))
    if padding >= 0:
        is_padding = index.equals(padding).reshape(counted.shape)
        rows, counted = where(is_padding, 0, rows), where(is_padding, 0, counted)

    def totals(terms: Tensor) -> Tensor:
        return terms.scalar(0).broadcast_to((call.shape[0], terms.shape[1])).add_at(0, terms, bags)

    return [totals(rows) / maximum(totals(counted), 1) if mode == _BAG_MEAN else totals(rows)]


def why_not_as_bags(node: torch.fx.Node) -> str:
    """Eager's kernels disagree on indices past the last offset, so a graph can only refuse them."""
    if op_name(node.target) not in _BAGS:
        return ""
    given = by_name(cast(Any, node.target)._schema, node.args, node.kwargs)
    return "the last offset may leave indices over" if given.get("include_last_offset") else ""


def _bags(offsets: Tensor, count: Dim, has_last_offset: bool) -> Tensor:
    """The bag that each of `count` indices falls in."""
    if has_last_offset:
        last = take_slice(offsets, 0, -1, None)
        assert_all(last.equals(count), "the last offset must be the number of indices")
    else:
        offsets = concatenate([offsets, offsets.scalar(count).reshape([1])], 0)
    starts, ends = take_slice(offsets, 0, 0, -1), take_slice(offsets, 0, 1, None)
    assert_all(take_slice(starts, 0, 0, 1).equals(0), "the first offset must be 0")
    assert_all(starts <= ends, "offsets must not fall, or pass the number of indices")
    ended = offsets.scalar(0).broadcast_to([count + 1]).add_at(0, full_like(ends, 1), ends)
    return ended.then(Cumulate("add", 0)).part(0, 0, count)


@converts("index_select")
def index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, axis = along(x, dim)
    return x.then(Gather(axis), forwards_only(along(index, 0)[0], x.shape[axis]))


def _coordinates(x: Tensor, axis: int, index: Tensor) -> list[Tensor]:
    return element_positions(forwards_only(along(index, 0)[0], x.shape[axis]), axis)


@converts("gather")
def gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_gradient: bool) -> Tensor:
    if index.type.size == 0:
        return x.scalar(0).broadcast_to(call.shape)
    x, axis = along(x, dim)
    return x.then(Gather(0), *_coordinates(x, axis, index))


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    call: Call, x: Tensor, dim: int, index: Tensor, new: Any, how: str = "set", own: bool = True
) -> Tensor:
    """`own` says whether an element that is written to takes part in its own reduction."""
    if index.type.size == 0:
        return x
    x, axis = along(call.promoted(x), dim)
    places, new = _coordinates(x, axis, index), call.promoted(new)
    shape, kind = places[0].shape, _KINDS[how]
    new = new.then(Slice((0,) * x.rank, (1,) * x.rank, shape)) if new.rank else new

    def written(kind: str, target: Tensor, values: Tensor) -> Tensor:
        return target.then(Scatter(0, combiner(kind, x.dtype)), values.broadcast_to(shape), *places)

    start = x if own else written("set", x, x.scalar(identity(kind, x.dtype)))
    result = written(kind, start, new)
    if how != "mean":
        return result
    count = maximum(written("add", full_like(x, int(own)), x.scalar(1)), 1)
    return result / count if is_float(x.dtype) else floor_divide(result, count)


@converts("scatter_add")
def scatter_add(call: Call, x: Tensor, dim: int, index: Tensor, new: Tensor) -> Tensor:
    return scatter(call, x, dim, index, new, "add")


@converts("nonzero")
def nonzero(call: Call, x: Tensor) -> Tensor:
    columns = [tensor.reshape((*tensor.shape, 1)) for tensor in data_sizes.nonzero(along(x, 0)[0])]
    positions = take_slice(concatenate(columns, 1), 1, 0, x.rank)
    call.symbols.learn(call.node.meta["val"], positions.shape)
    return positions


def _without_masks(x: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """A mask stands for the positions of its true elements, along as many axes as it has."""
    plain: list[Tensor | None] = []
    for tensor in indices:
        if tensor is None or tensor.dtype.kind == "i":
            plain.append(tensor)
        else:
            require(tensor.rank, "a scalar mask is not supported")
            plain += data_sizes.nonzero(tensor.broadcast_to(x.shape[len(plain) :][: tensor.rank]))
    return plain


def _advanced(x: Tensor, indices: list[Tensor | None]) -> tuple[list[int], int, list[Tensor]]:
    """An order of axes in which the indexed ones are together, the first of those, and indices."""
    given = {
        axis: tensor for axis, tensor in enumerate(_without_masks(x, indices)) if tensor is not None
    }
    chosen = broadcast(*(tensor.astype(INT64) for tensor in given.values()))
    if max(given) - min(given) < len(given):
        return list(range(x.rank)), min(given), chosen
    return [*given, *(axis for axis in range(x.rank) if axis not in given)], 0, chosen


@converts("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    order, first, chosen = _advanced(x, indices)
    result = x.transpose(order).then(Gather(first), *chosen)
    call.symbols.learn(call.node.meta["val"], result.shape)
    return result


@converts("masked_select")
def masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (tensor.reshape([tensor.type.size]) for tensor in broadcast(x, mask))
    return index(call, x, [mask])


@converts("index_put _unsafe_index_put")
def index_put(call: Call, x: Tensor, indices: list[Any], new: Tensor, accumulate: bool) -> Tensor:
    *skipped, mask = indices
    new = new.astype(x.dtype)
    new = new.reshape(()) if new.type.size == 1 else new
    if mask is not None and mask.dtype == BOOL and not any(skipped) and not new.rank:
        mask = mask.reshape(mask.shape + (1,) * (x.rank - len(skipped) - mask.rank))
        return where(mask, add(x, new) if accumulate else new, x)
    order, first, chosen = _advanced(x, indices)
    op = Scatter(first, combiner("add", x.dtype) if accumulate else "set")
    x = x.transpose(order)
    shape = op.selection_type(x.type, [tensor.type for tensor in chosen]).shape
    new = new.reshape(new.shape[max(new.rank - len(shape), 0) :]).broadcast_to(shape)
    return x.then(op, new, *chosen).transpose(map(order.index, range(x.rank)))


@converts("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, new: Tensor) -> Tensor:
    x, mask = broadcast(x, mask)
    taken = mask.astype(INT64).reshape([x.type.size]).then(Cumulate("add", 0)).reshape(x.shape)
    # Places outside the mask read a spare first element, since `new` may have none of its own.
    choices = concatenate([new.scalar(0).reshape([1]), new.reshape([new.type.size])], 0)
    return where(mask, choices.then(Gather(0), taken), x)


@converts("searchsorted.Tensor")
def search(call: Call, table: Tensor, x: Tensor, _: bool, is_right: bool, *options: Any) -> Tensor:
    """A binary search of each row of `table`, with as many steps as the longest one takes."""
    (side, sorter), length = options, table.shape[-1]
    if sorter is not None or not isinstance(length, int):
        raise UnsupportedError("the table must have a fixed length, and no sorter")
    dtype = dtype_from_torch(torch.result_type(call.example(0), call.example(1)))
    table, x = table.astype(dtype), x.astype(dtype)
    x = x if table.rank > 1 else x.reshape([x.type.size])
    low, high = (call.tensor(bound, INT64).broadcast_to(x.shape) for bound in (0, length))
    for _step in range(length.bit_length()):
        middle = (low + high) >> 1
        entry = take_along_axis(table, minimum(middle, length - 1), table.rank - 1)
        is_past = ~(entry > x if is_right or side == "right" else entry >= x) & (low < high)
        low, high = where(is_past, middle + 1, low), where(is_past, high, middle)
    return low.reshape(call.shape)


converts("bucketize.Tensor")(lambda call, x, table, *how: search(call, table, x, *how, None, None))
