"""The parameters of torch modules: constants in a graph, but variables of a backward pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, is_float, type_of
from refimpl.ops.sources import Constant
from refimpl.oracle.specifications import is_exported_program
from refimpl.oracle.tensors import is_torch_module, to_numpy
from refimpl.passes.rewriting import Rewriter


@dataclass(frozen=True)
class Weight:
    #: The labels of the graph's constants that stand for it. Tied weights have several.
    labels: tuple[str, ...]
    array: Array
    #: The torch tensor that the kernel's gradient is taken for.
    tensor: Any


def trainable(owner: Any) -> dict[str, Any]:
    """The parameters of a module or an exported program that require a gradient, by name."""
    if is_torch_module(owner):
        named = owner.named_parameters(remove_duplicate=False)
    else:
        named = owner.named_parameters() if is_exported_program(owner) else ()
    return {name: tensor for name, tensor in named if tensor.requires_grad}


def labelled_constants(graph: Graph) -> dict[str, Constant]:
    ops = (node.op for node in graph.nodes if isinstance(node.op, Constant))
    return {op.label: op for op in ops if op.label and is_float(op.value.dtype)}


def matched(graph: Graph, tensors: Iterable[Any], owners: Iterable[Any]) -> list[Weight]:
    """Those of the kernel's `tensors` that are constants of `graph`.

    A tensor is known by the name that one of the `owners` has for it, or else by its values, if no
    other tensor and no other constant has the same.
    """
    left, names = labelled_constants(graph), defaultdict(list)
    for name, tensor in (pair for owner in owners for pair in trainable(owner).items()):
        names[id(tensor)].append(name)
    weights, nameless = [], defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        constant = Constant(to_numpy(tensor))
        labels = tuple(
            name for name in dict.fromkeys(names[id(tensor)]) if left.get(name) == constant
        )
        if labels:
            weights.append(Weight(labels, constant.value, tensor))
            left = {label: op for label, op in left.items() if label not in labels}
        else:
            nameless[constant].append(tensor)
    for constant, equals in nameless.items():
        labels = tuple(label for label, op in left.items() if op == constant)
        if len(labels) == len(equals) == 1:
            weights.append(Weight(labels, constant.value, equals[0]))
    return weights


def with_weights_as_inputs(graph: Graph, weights: Sequence[Weight]) -> Graph:
    """They follow the graph's own inputs."""
    return _Lifting(weights).rewrite(graph) if weights else graph


class _Lifting(Rewriter):
    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__()
        self._weights = weights
        self._inputs: dict[str, Value] = {}

    def rewrite_nodes(self, nodes: Sequence[Node], values: dict[Value, Value]) -> None:
        for weight in self._weights:
            name = weight.labels[0]
            name = f"self.{name}" if name in self.builder.inputs else name
            value = self.builder.input(name, type_of(weight.array))
            self._inputs |= dict.fromkeys(weight.labels, value)
        super().rewrite_nodes(nodes, values)

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if isinstance(node.op, Constant) and node.op.label in self._inputs:
            return [self._inputs[node.op.label]]
        return super().node(node, inputs)


def autograd_leaves(outputs: Iterable[Any]) -> list[Any]:
    """The tensors whose gradients a backward pass from `outputs` would accumulate."""
    pending = [output.grad_fn for output in outputs if hasattr(output, "grad_fn")]
    seen: dict[Any, None] = {}
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen[step] = None
            pending += [earlier for earlier, _ in step.next_functions]
    return [step.variable for step in seen if hasattr(step, "variable")]
