"""Products of 8-bit integers, in the form that CPUs and GPUs have instructions for.

Those multiply unsigned by signed bytes, four at a time, and know nothing of zero points. In int32,
which wraps, it is exactly true that

    (a - za) @ (b - zb) = a @ b - za * sum(b) - sum(a - za) * zb

if the zero points za and zb stay the same along the sums.
"""

from collections.abc import Sequence

import numpy as np

from fastpath.plan.indices import simplify
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Pattern
from refimpl.ir.types import Array
from refimpl.loops.handlers import ops
from refimpl.loops.indices import Index, Variable, loops_over, replace_axes, variables_in
from refimpl.loops.lowering import operands_of, primitive_of
from refimpl.loops.recorder import Recorder
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Pad, Slice
from refimpl.ops.pointwise import Bitcast, Cast, Sub
from refimpl.ops.sources import Constant
from refimpl.passes.folding import constant_fold
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor, constant

#: So many products are added by one instruction.
GROUP = 4
INT32, _SIGNED, _UNSIGNED = np.dtype("int32"), np.dtype("int8"), np.dtype("uint8")
#: Bytes, and the int32 zero points that are subtracted from them.
Centred = tuple[Tensor, list[Tensor]]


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
            left, right = inputs
            rank = left.type.rank
            a, b = self.operand(left, rank - 1), self.operand(right, rank - 2)
            if a and b:
                return [_product(*a, *b).value]
        return self.builder.emit_many(map_regions(node, multiply_bytewise), inputs)

    def operand(self, value: Value, axis: int) -> Centred | None:
        """`value` as bytes less a zero point for each line along `axis`, if it is that."""
        shape = value.type.shape
        index, _ = loops_over(shape)
        (step,) = variables_in(index[axis])
        if not (found := self.centred(value, index, step)):
            return None
        line = Slice((0,) * len(shape), (1,) * len(shape), replace_axes(shape, [axis], [1]))
        return found[0], [zero.then(line) for zero in found[1]]

    def centred(self, value: Value, index: Index, step: Variable) -> Centred | None:
        node = self.builder.producers.get(value)
        if node is None or not node.inputs:
            return None
        first, last = (Tensor(self.builder, node.inputs[at]) for at in (0, -1))
        if isinstance(node.op, Cast) and first.dtype in (_SIGNED, _UNSIGNED):
            return first, []
        if isinstance(node.op, Sub) and not self.changes(last.value, index, step):
            found = self.centred(first.value, index, step)
            return found and (found[0], [*found[1], last])
        if _is_view(node):
            found = self.centred(first.value, _source_index(node, index), step)
            return found and (found[0].then(node.op), [zero.then(node.op) for zero in found[1]])
        return None

    def changes(self, value: Value, index: Index, step: Variable) -> bool:
        while (node := self.builder.producers.get(value)) and _is_view(node):
            value, index = node.inputs[0], _source_index(node, index)
        return step in variables_in(*index)


def _is_view(node: Node) -> bool:
    return node.op.pattern is Pattern.VIEW and len(node.inputs) == 1


def _source_index(view: Node, index: Index) -> Index:
    with ops.set_handler(Recorder()):
        read = primitive_of(view).lower(index, *operands_of(view, lambda _, at: at))
    return tuple(map(simplify, read))


def _product(a: Tensor, a_zeros: list[Tensor], b: Tensor, b_zeros: list[Tensor]) -> Tensor:
    across, down, depth = a.rank - 1, a.rank - 2, a.shape[-1]
    is_weight, row_sums = _is_weight(b), a.astype(INT32).reduce("add", [across])
    if a.dtype == b.dtype:  # flipping the top bit moves a byte by 128, into the other range
        other, move = (_SIGNED, -128) if b.dtype == _UNSIGNED else (_UNSIGNED, 128)
        b, b_zeros = (b ^ -move).then(Bitcast(other)), [*b_zeros, row_sums.scalar(move)]
    a, b = _in_groups(a, across), _in_groups(b, down)
    column_sums = b.astype(INT32).reduce("add", [down])
    if is_weight:
        b, column_sums = _stored(b), _stored(column_sums)
    total = a.astype(INT32).then(Matmul(), b.astype(INT32))
    for zero in a_zeros:
        total = total - zero * column_sums
        row_sums = row_sums - zero * depth
    for zero in b_zeros:
        total = total - row_sums * zero
    return total


def _in_groups(x: Tensor, axis: int) -> Tensor:
    """Bytes, with zeros to fill their last group along `axis`."""
    none = (0,) * x.rank
    if missing := -x.shape[axis] % GROUP:
        x = x.then(Pad(none, replace_axes(none, [axis], [missing])), x.scalar(0))
    return x


def _is_weight(x: Tensor) -> bool:
    node = x.builder.producers.get(x.value)
    while node and _is_view(node) and node.outputs[0].type.size == node.inputs[0].type.size:
        node = x.builder.producers.get(node.inputs[0])
    return node is not None and isinstance(node.op, Constant)


def _stored(x: Tensor) -> Tensor:
    """`x`, which follows from a weight, as a constant, though folding might find it too large."""

    def evaluate(value: Value) -> Array:
        node = x.builder.producers[value]
        return evaluate_node(node, [evaluate(value) for value in node.inputs], {})[0]

    return constant(x.builder, evaluate(x.value))
