"""ONNX's sequences and optionals, which exist only while a model is read.

A sequence is a tuple of tensors. An optional is its contents, or None.
"""

from copy import copy
from typing import Any, NoReturn

from refimpl.frontends.onnx.control import stack
from refimpl.frontends.onnx.converters import Context, Item, NotKnownError, converts, scalar
from refimpl.frontends.onnx.scopes import Subgraph
from refimpl.frontends.onnx.structure import split_by_lengths
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.dims import Expr
from refimpl.ir.op import require
from refimpl.ir.types import INT64
from refimpl.ops.indexed import Gather
from refimpl.ops.sources import Size
from refimpl.tensor import Tensor, constant, source

Tensors = tuple[Tensor, ...]

_MAX_LENGTH = 100_000


class _Rows(tuple[Tensor, ...]):
    """The rows along an axis of symbolic size. They can be counted and indexed, but not listed."""

    whole: Tensor
    axis: int
    keeps_axis: bool
    refusal: NotKnownError

    @classmethod
    def of(cls, context: Context, whole: Tensor, axis: int, keeps_axis: bool) -> "_Rows":
        rows = cls()
        rows.whole, rows.axis, rows.keeps_axis = whole, axis, keeps_axis
        problem = f"the length of a sequence must be constant here, not {whole.shape[axis]}"
        rows.refusal = context.depends_on_sizes(problem)
        return rows

    def _refuse(self, *_: Any) -> NoReturn:
        raise copy(self.refusal)

    __len__ = __iter__ = __getitem__ = _refuse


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
    if isinstance(sequence, _Rows):
        return source(context.builder, Size(sequence.whole.shape[sequence.axis]))
    return constant(context.builder, INT64.type(len(sequence)))


def _position(context: Context, position: Tensor | int, length: int, last: int) -> int:
    at = context.integer(position, "position")
    require(-length <= at <= last, f"position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at


@converts("SequenceAt")
def sequence_at(context: Context, sequence: Tensors, position: Tensor) -> Tensor:
    if isinstance(sequence, _Rows):
        index = scalar(position).astype(INT64).reshape([1] * sequence.keeps_axis)
        return sequence.whole.then(Gather(sequence.axis), index)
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
    each = context.integer(split or 1, "split")
    if each == 1 and isinstance(x.shape[axis], Expr):
        return _Rows.of(context, x, axis, bool(keepdims or split))
    size = context.fixed(x.shape[axis], "length")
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
