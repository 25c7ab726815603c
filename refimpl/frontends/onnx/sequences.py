"""ONNX's sequences and optionals, which exist only while a model is read.

A sequence is a tuple of tensors. An optional is its contents, or None.
"""

from typing import Any

from refimpl.frontends.onnx.control import stack
from refimpl.frontends.onnx.converters import Context, Item, converts
from refimpl.frontends.onnx.scopes import Subgraph
from refimpl.frontends.onnx.structure import split_by_lengths
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.op import require
from refimpl.ir.types import INT64
from refimpl.tensor import Tensor, constant

Tensors = tuple[Tensor, ...]

_MAX_LENGTH = 100_000


@converts("Optional")
def optional(_: Context, item: Item = None, *, type: Any = None) -> Item:
    return item


@converts("OptionalHasElement")
def optional_has_element(context: Context, item: Item = None) -> Tensor:
    return constant(context.builder, item is not None)


@converts("OptionalGetElement")
def optional_get_element(_: Context, item: Item) -> Item:
    require(item is not None, "the optional is empty")
    return item


@converts("SequenceEmpty")
def sequence_empty(_: Context, *, dtype: int = 1) -> Tensors:
    return ()


@converts("SequenceConstruct")
def sequence_construct(_: Context, *tensors: Tensor) -> Tensors:
    require(
        len({tensor.dtype for tensor in tensors}) == 1, "the tensors of a sequence need one dtype"
    )
    return tensors


@converts("SequenceLength")
def sequence_length(context: Context, sequence: Tensors) -> Tensor:
    return constant(context.builder, INT64.type(len(sequence)))


def _position(context: Context, position: Tensor | int, length: int, last: int) -> int:
    at = context.integer(position, "position")
    require(-length <= at <= last, f"position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at


@converts("SequenceAt")
def sequence_at(context: Context, sequence: Tensors, position: Tensor) -> Tensor:
    return sequence[_position(context, position, len(sequence), len(sequence) - 1)]


@converts("SequenceInsert")
def sequence_insert(
    context: Context, sequence: Tensors, tensor: Tensor, position: Tensor | None = None
) -> Any:
    at = _position(context, position or len(sequence), len(sequence), len(sequence))
    return sequence_construct(context, *sequence[:at], tensor, *sequence[at:])


@converts("SequenceErase")
def sequence_erase(context: Context, sequence: Tensors, position: Tensor | None = None) -> Tensors:
    at = _position(context, position or -1, len(sequence), len(sequence) - 1)
    return sequence[:at] + sequence[at + 1 :]


@converts("ConcatFromSequence")
def concat_from_sequence(_: Context, sequence: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    return (stack if new_axis else shapes.concatenate)(sequence, axis)


@converts("SplitToSequence")
def split_to_sequence(
    context: Context, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = normal_axis(axis, x.rank)
    if split is not None and split.rank:
        return tuple(split_by_lengths(x, axis, context.sizes(split, "split")))
    size, each = context.fixed(x.shape[axis], "length"), context.integer(split or 1, "split")
    require(each > 0 and size <= each * _MAX_LENGTH, f"{size} cannot be cut into pieces of {each}")
    pieces = split_by_lengths(x, axis, [min(each, size - it) for it in range(0, size, each)])
    return tuple(piece if keepdims or split else piece.without_axes([axis]) for piece in pieces)


@converts("SequenceMap")
def sequence_map(context: Context, first: Tensors, *others: Any, body: Subgraph) -> list[Any]:
    columns = [it if isinstance(it, tuple) else (it,) * len(first) for it in (first, *others)]
    require(all(len(column) == len(first) for column in columns), "its sequences differ in length")
    rows = [body(*row) for row in zip(*columns, strict=True)]
    require(all(isinstance(it, Tensor) for row in rows for it in row), "its body must give tensors")
    return [tuple(row[position] for row in rows) for position in range(len(body.proto.output))]
