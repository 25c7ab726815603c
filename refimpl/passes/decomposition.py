"""Replacing composites by the primitives that define them."""

from collections.abc import Sequence

from refimpl.composites.composite import Composite
from refimpl.ir.graph import Graph, Node, Value
from refimpl.passes.rewriting import Rewriter, map_regions


class _Decomposer(Rewriter):
    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if isinstance(node.op, Composite):
            return node.op.expand(self.builder, inputs)
        return self.builder.emit_many(map_regions(node, decompose), inputs)


def decompose(graph: Graph) -> Graph:
    """`graph` with primitives alone."""
    while any(isinstance(node.op, Composite) for node in graph.walk()):
        graph = _Decomposer().rewrite(graph)
    return graph
