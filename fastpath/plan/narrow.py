"""Once conversions are decomposed, narrow elements are only moved, so bytes can stand for them."""

from collections.abc import Sequence
from dataclasses import replace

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


def with_dtypes_of(original: Graph, graph: Graph) -> Graph:
    """`graph`, which came from `as_bytes(original)`, taking and giving what `original` does.

    Its values stay the same objects, between bitcasts that move nothing.
    """
    if not any(is_narrow(value.type.dtype) for value in (*original.inputs, *original.results)):
        return graph
    before: list[Node] = []
    after: list[Node] = []

    def taken(value: Value, typed: Value) -> Value:
        if value.type.dtype == typed.type.dtype:
            return value
        before.append(Node(Bitcast(UINT8), (typed,), (value,)))
        return typed

    def given(value: Value, typed: Value) -> Value:
        if value.type.dtype == (dtype := typed.type.dtype):
            return value
        after.append(Node(Bitcast(dtype), (value,), (Value(TensorType(dtype, value.type.shape)),)))
        return after[-1].outputs[0]

    inputs = dict(zip(graph.inputs, map(taken, graph.inputs, original.inputs), strict=True))
    results, count = tuple(map(given, graph.results, original.results)), len(graph.outputs)
    return replace(
        graph,
        inputs=tuple(inputs.values()),
        nodes=(*before, *graph.nodes, *after),
        outputs=results[:count],
        updates=dict(zip(map(inputs.__getitem__, graph.updates), results[count:], strict=True)),
        state={
            inputs[value]: array.view(inputs[value].type.dtype)
            for value, array in graph.state.items()
        },
    )


def _view_as_bytes(array: Array) -> Array:
    return array.view(UINT8) if is_narrow(array.dtype) else array


class _Retyper(Rewriter):
    def input(self, graph: Graph, value: Value) -> Value:
        if not is_narrow(value.type.dtype):
            return super().input(graph, value)
        if value in graph.state:
            return self.builder.state_input(value.name, _view_as_bytes(graph.state[value]))
        return self.builder.input(value.name, TensorType(UINT8, value.type.shape))

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        op = map_regions(node, as_bytes)
        if isinstance(op, Constant):
            op = Constant(_view_as_bytes(op.value), op.label)
        elif isinstance(op, Bitcast) and is_narrow(op.dtype):
            op = Bitcast(UINT8)
        return self.builder.emit_many(op, inputs)
