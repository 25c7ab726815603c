"""Once conversions are decomposed, narrow elements are only moved, so bytes can stand for them."""

from collections.abc import Sequence

from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import UINT8, Array, TensorType, is_narrow
from refimpl.ops.pointwise import Bitcast
from refimpl.ops.sources import Constant
from refimpl.passes.rewriting import Rewriter, map_regions


def as_bytes(graph: Graph) -> Graph:
    """`graph`, which has no composites, with uint8 in the place of every narrow dtype."""
    values = (*graph.inputs, *(value for node in graph.walk() for value in node.outputs))
    has_narrow = any(is_narrow(value.type.dtype) for value in values)
    return _Retyper().rewrite(graph) if has_narrow else graph


def view_as_bytes(array: Array) -> Array:
    return array.view(UINT8) if is_narrow(array.dtype) else array


class _Retyper(Rewriter):
    def input(self, graph: Graph, value: Value) -> Value:
        if not is_narrow(value.type.dtype):
            return super().input(graph, value)
        if value in graph.state:
            return self.builder.state_input(value.name, view_as_bytes(graph.state[value]))
        return self.builder.input(value.name, TensorType(UINT8, value.type.shape))

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        op = map_regions(node, as_bytes)
        if isinstance(op, Constant):
            op = Constant(view_as_bytes(op.value), op.label)
        elif isinstance(op, Bitcast) and is_narrow(op.dtype):
            op = Bitcast(UINT8)
        return self.builder.emit_many(op, inputs)
