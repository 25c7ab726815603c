"""Replacing composites by the primitives that define them."""

from collections.abc import Sequence
from functools import partial

from refimpl.composites.composite import Composite
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Op
from refimpl.ops.along_axes import Matmul
from refimpl.ops.precision import HasPrecision, narrows
from refimpl.ops.rounding import RoundTo
from refimpl.passes.rewriting import Rewriter, map_regions


class _Decomposer(Rewriter):
    def __init__(self, keep: tuple[type[Op], ...]) -> None:
        super().__init__()
        self.keep = keep

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if isinstance(node.op, Composite) and not isinstance(node.op, self.keep):
            self.builder.origin = node.origin or node.op.name
            return node.op.expand(self.builder, inputs)
        if isinstance(node.op, Matmul) and narrows(node.op.precision):
            rounded = (self.builder.emit(RoundTo(node.op.precision), value) for value in inputs)
            return [self.builder.emit(Matmul("ieee"), *rounded)]
        return self.builder.emit_many(map_regions(node, partial(decompose, keep=self.keep)), inputs)


def decompose(graph: Graph, keep: tuple[type[Op], ...] = ()) -> Graph:
    """`graph` with primitives and the ops to `keep` alone, and with each rounding as a node."""
    while any(
        isinstance(node.op, Composite)
        or (isinstance(node.op, HasPrecision) and narrows(node.op.precision))
        for node in graph.walk()
        if not isinstance(node.op, keep)
    ):
        graph = _Decomposer(keep).rewrite(graph)
    return graph
