"""A weight that is only the default of an input."""

from collections.abc import Container
from dataclasses import replace

from refimpl.composites.composite import Composite
from refimpl.ir.graph import Graph, Value
from refimpl.ir.types import TensorType
from refimpl.tensor import Tensor


class Overridable(Composite):
    """x, a constant. In a written ONNX model it is the default of the input named `input`."""

    input: str
    has_effect = True  # a caller may pass it even if nothing reads it
    never_folded = "a caller may override it, and freeze_defaults is not set"

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Tensor) -> Tensor:
        return x


def overridable_names(graph: Graph) -> set[str]:
    return {node.op.input for node in graph.nodes if isinstance(node.op, Overridable)}


def with_overrides(graph: Graph, names: Container[str]) -> Graph:
    """`graph` with these inputs after its own, in place of their defaults."""
    inputs, nodes = list(graph.inputs), list(graph.nodes)
    for position, node in enumerate(nodes):
        if isinstance(node.op, Overridable) and node.op.input in names:
            inputs.append(Value(node.outputs[0].type, node.op.input))
            nodes[position] = replace(node, inputs=(inputs[-1],))
    return replace(graph, inputs=tuple(inputs), nodes=tuple(nodes))
