"""Products of 8-bit integers, in the form that CPUs have instructions for.

Those multiply unsigned by signed bytes, four at a time, and know nothing of zero points. In int32,
which wraps, it is exactly true that

    (a - za) @ (b - zb) = a @ b - za * sum(b) - sum(a - za) * zb

if the zero points za and zb stay the same along the sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastpath.plan.provenance import is_view, known, limits, made_by, one_per_line, only_element
from refimpl.composites.quantisation import INT32
from refimpl.ir.dims import Dim
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, DType
from refimpl.loops.indices import replace_axes
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Broadcast, Pad, Transpose
from refimpl.ops.pointwise import Bitcast, Cast, Sub
from refimpl.passes.folding import constant_fold
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor, constant

#: So many products are added by one instruction.
GROUP = 4
SIGNED, UNSIGNED = np.dtype("int8"), np.dtype("uint8")
_OTHER = {SIGNED: UNSIGNED, UNSIGNED: SIGNED}


class _Centred(NamedTuple):
    """Bytes, and the int32 zero points that are subtracted from them."""

    bytes: Tensor
    zeros: list[Tensor]
    #: The sum of each line of bytes, if they are constants.
    sums: Tensor | None = None


def multiply_bytewise(graph: Graph) -> Graph:
    """`graph`, which is folded and has no composites, with its products of bytes in that form."""
    if not any(map(_may_be_of_bytes, graph.walk())):
        return graph
    return constant_fold(_Bytewise().rewrite(graph))


def _may_be_of_bytes(node: Node) -> bool:
    if not isinstance(node.op, Matmul):
        return False
    left = node.inputs[0].type
    return left.dtype == INT32 and isinstance(left.shape[-1], int) and left.shape[-1] >= GROUP


class _Bytewise(Rewriter):
    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if _may_be_of_bytes(node):
            left, right = (Tensor(self.builder, value) for value in inputs)
            across, down = left.rank - 1, left.rank - 2
            a, b = _weight(left, across), _weight(right, down)
            a = a or _operand(left, across, UNSIGNED if b else None)
            b = b or (a and _operand(right, down, _OTHER[a.bytes.dtype]))
            if a and b:
                return [_product(a, b, left.shape[across]).value]
        return self.builder.emit_many(map_regions(node, multiply_bytewise), inputs)


def _weight(x: Tensor, axis: int) -> _Centred | None:
    """A constant `x` as signed bytes, with a zero point for each line only if it needs one."""
    op, operands = made_by(x)
    # These stay views, since a convolution repeats its filters for every place.
    if isinstance(op, Transpose) and (inner := _weight(operands[0], op.order[axis])):
        zeros = [zero.then(op) for zero in inner.zeros]
        return _Centred(inner.bytes.then(op), zeros, inner.sums and inner.sums.then(op))
    is_repeated = isinstance(op, Broadcast) and operands[0].shape[axis] == x.shape[axis]
    if is_repeated and (inner := _weight(operands[0], axis)):
        shape = replace_axes(x.shape, [axis], [inner.bytes.shape[axis]])
        return inner._replace(bytes=inner.bytes.broadcast_to(shape))
    steps = known(x, (Cast, Sub, Pad))
    if steps is None or steps.size == 0:
        return None
    low, high = (
        extreme(axis, keepdims=True).astype(np.int64) for extreme in (steps.min, steps.max)
    )
    if (high - low).max() > 255:
        return None
    fits = low.min() >= -128 and high.max() <= 127
    middle = ((low + high + 1) // 2).astype(INT32)
    steps = (steps if fits else steps - middle).astype(SIGNED)

    def stored(array: Array) -> Tensor:
        return constant(x.builder, array)

    sums = stored(steps.sum(axis, INT32, keepdims=True))
    grouped = stored(np.pad(steps, [(0, missing) for missing in _missing(x, axis)]))
    return _Centred(grouped, [] if fits else [stored(-middle)], sums)


def _operand(x: Tensor, axis: int, dtype: DType | None) -> _Centred | None:
    """`x` as bytes, of this dtype if one is given, less a zero point for each line along `axis`."""
    if not (found := _centred(x, dtype)):
        return None
    zeros = [only_element(zero) or one_per_line(zero, axis) for zero in found.zeros]
    if not all(zeros):
        return None
    grouped = found.bytes
    if any(missing := _missing(x, axis)):
        grouped = grouped.then(Pad((0,) * x.rank, missing), grouped.scalar(0))
    return _Centred(grouped, list(filter(None, zeros)))


def _centred(x: Tensor, dtype: DType | None) -> _Centred | None:
    op, operands = made_by(x)
    if isinstance(op, Cast) and (q := operands[0]).dtype in _OTHER:
        if dtype is None or dtype == q.dtype:
            return _Centred(q, [])
        move = -128 if q.dtype == UNSIGNED else 128  # which is what flipping the top bit does
        return _Centred((q ^ -move).then(Bitcast(dtype)), [x.scalar(move).broadcast_to(x.shape)])
    if not op or not (is_view(x) or isinstance(op, Sub | Pad)):
        return None
    if not (found := _centred(operands[0], dtype)):
        return None
    if isinstance(op, Sub):
        return _Centred(found.bytes, [*found.zeros, operands[1]])
    if isinstance(op, Pad):
        return _padded(op, found, operands[1])
    return _Centred(found.bytes.then(op), [zero.then(op) for zero in found.zeros])


def _padded(op: Pad, x: _Centred, fill: Tensor) -> _Centred | None:
    """The margin holds the byte that stands for `fill`, which is usually the zero point."""
    zeros = list(map(only_element, x.zeros))
    if not all(zeros):
        return None
    terms = [fill, *filter(None, zeros)]
    low, high = map(sum, zip(*map(limits, terms), strict=True))
    if low < np.iinfo(x.bytes.dtype).min or high > np.iinfo(x.bytes.dtype).max:
        return None
    padded = x.bytes.then(op, sum(terms[1:], fill).astype(x.bytes.dtype))
    return _Centred(padded, [zero.broadcast_to(padded.shape) for zero in terms[1:]])


def _missing(x: Tensor, axis: int) -> tuple[int, ...]:
    """Along each axis, the zeros that fill the last group of a line."""
    length = x.shape[axis]
    assert isinstance(length, int)
    return tuple(-length % GROUP * (at == axis) for at in range(x.rank))


def _product(a: _Centred, b: _Centred, depth: Dim) -> Tensor:
    left, right = a.bytes.astype(INT32), b.bytes.astype(INT32)
    row_sums = a.sums or left.reduce("add", [left.rank - 1])
    column_sums = b.sums or right.reduce("add", [left.rank - 2])
    total = left.then(Matmul(), right)
    for zero in a.zeros:
        total = total - zero * column_sums
        row_sums = row_sums - zero * depth
    for zero in b.zeros:
        total = total - row_sums * zero
    return total
