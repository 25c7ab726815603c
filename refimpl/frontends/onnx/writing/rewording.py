"""Passes that say a graph again, with the same results, in what ONNX has and defines.

A rule is `function(op, *tensors)`. It returns the result, or None to keep the node. The nodes that
a rule emits are not looked at again by the same pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Op
from refimpl.ir.types import Array
from refimpl.ops.movement import Broadcast, Reshape
from refimpl.ops.sources import Constant
from refimpl.passes.rewriting import map_regions
from refimpl.tensor import Tensor

Rules = Mapping[type[Op], Callable[..., Tensor | None]]


def reword(graph: Graph, rules: Rules) -> Graph:
    """Few nodes change, so the others keep their values and skip their type rules."""
    if not any(type(node.op) in rules for node in graph.walk()):
        return graph
    builder, replaced = Builder(), dict[Value, Value]()

    def current(value: Value) -> Value:
        return replaced.get(value, value)

    for node in graph.nodes:
        builder.source = node.source
        inputs = tuple(map(current, node.inputs)) if replaced else node.inputs
        rule = rules.get(type(node.op))
        if rule and (result := rule(node.op, *(Tensor(builder, it) for it in inputs))):
            replaced[node.outputs[0]] = result.value
            continue
        op = map_regions(node, lambda region: reword(region, rules))
        is_same = op is node.op and inputs == node.inputs
        builder.nodes.append(node if is_same else replace(node, op=op, inputs=inputs))
        for value in node.outputs:
            builder.producers[value] = builder.nodes[-1]
    return replace(
        graph,
        nodes=tuple(builder.nodes),
        outputs=tuple(map(current, graph.outputs)),
        updates={target: current(value) for target, value in graph.updates.items()},
    )


def constant_elements(x: Tensor) -> Array | None:
    """The elements that `x` is made of, if it is a constant, perhaps repeated."""
    node = x.builder.producers.get(x.value)
    while node and isinstance(node.op, Broadcast | Reshape):
        node = x.builder.producers.get(node.inputs[0])
    return node.op.value if node and isinstance(node.op, Constant) else None
