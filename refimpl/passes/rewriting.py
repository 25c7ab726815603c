"""The walk that all passes share: re-emit a graph, node by node, into a new builder."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from itertools import count

from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Control, Op
from refimpl.ir.trees import map_leaves


class Rewriter:
    """Copies a graph. A pass overrides `node` to emit something else in a node's place."""

    def __init__(self) -> None:
        self.builder = Builder()
        #: What stands for each value of the old graph.
        self.values: dict[Value, Value] = {}

    def rewrite(self, graph: Graph) -> Graph:
        self.builder.metadata.update(graph.metadata)
        for value in graph.inputs:
            self.values[value] = self.input(graph, value)
        self.rewrite_nodes(graph.nodes, self.values)
        return self.builder.finish(
            map_leaves(lambda position: self.values[graph.outputs[position]], graph.structure),
            {self.values[target]: self.values[value] for target, value in graph.updates.items()},
            graph.output_names,
        )

    def rewrite_nodes(self, nodes: Sequence[Node], values: dict[Value, Value]) -> None:
        """`values` says what stands for the values that `nodes` read, and is extended."""
        for node in nodes:
            self.builder.inherit(node)
            outputs = self.node(node, [values[value] for value in node.inputs])
            values.update(zip(node.outputs, outputs, strict=True))

    def input(self, graph: Graph, value: Value) -> Value:
        if value in graph.state:
            return self.builder.state_input(value.name, graph.state[value])
        return self.builder.input(value.name, value.type)

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        return self.builder.emit_many(node.op, inputs)


def map_regions(node: Node, transform: Callable[[Graph], Graph]) -> Op:
    """The op of `node`, with `transform` applied to each of its regions."""
    if not isinstance(node.op, Control):
        return node.op
    regions = {name: transform(region) for name, region in node.regions.items()}
    return type(node.op)(**node.op.attributes | regions)


def within_regions(node: Node, transform: Callable[[Graph], Graph]) -> Node:
    """`node` itself, unless it has regions for `transform` to be applied to."""
    return replace(node, op=map_regions(node, transform)) if node.regions else node


def unused_names(stem: str, taken: Container[str]) -> Iterator[str]:
    """`stem` with 0, 1, 2 and so on after it."""
    names = (f"{stem}{number}" for number in count())
    return (name for name in names if name not in taken)
