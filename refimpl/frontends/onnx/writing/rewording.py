"""Passes that say a graph again, with the same results, in what ONNX has and defines.

A rule is `function(op, *tensors)`. It returns the result, or None to keep the node. The nodes that
a rule emits are not looked at again by the same pass.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Op
from refimpl.ir.types import Array
from refimpl.ops.movement import Broadcast, Reshape
from refimpl.ops.sources import Constant
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor

Rules = Mapping[type[Op], Callable[..., Tensor | None]]


def reword(graph: Graph, rules: Rules) -> Graph:
    if not any(type(node.op) in rules for node in graph.walk()):
        return graph
    return _Reworder(rules).rewrite(graph)


class _Reworder(Rewriter):
    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.rules = rules

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        rule = self.rules.get(type(node.op))
        if rule and (result := rule(node.op, *(Tensor(self.builder, it) for it in inputs))):
            return [result.value]
        return self.builder.emit_many(map_regions(node, partial(reword, rules=self.rules)), inputs)


def constant_elements(x: Tensor) -> Array | None:
    """The elements that `x` is made of, if it is a constant, perhaps repeated."""
    node = x.builder.producers.get(x.value)
    while node and isinstance(node.op, Broadcast | Reshape):
        node = x.builder.producers.get(node.inputs[0])
    return node.op.value if node and isinstance(node.op, Constant) else None
