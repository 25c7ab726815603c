"""Whether a value of a graph is computed just as a value of a small pattern is."""

from collections.abc import Mapping

from refimpl.ir.graph import Graph, Node, Value
from refimpl.ops.movement import Reshape

Producers = Mapping[Value, Node]


def before_reshapes(value: Value, producers: Producers) -> Value:
    while (node := producers.get(value)) and isinstance(node.op, Reshape):
        value = node.inputs[0]
    return value


def match(
    pairs: list[tuple[Value, Value]], pattern: Producers, graph: Producers
) -> dict[Value, Value] | None:
    """What each value of the pattern stands for, if the two values of every pair are alike.

    Folding merges reshapes across ONNX nodes, so a value stands for one with its elements in any
    shape. Every other op must have operands of the same types on both sides.
    """
    found: dict[Value, Value] = {}
    while pairs:
        wanted, given = pairs.pop()
        if wanted.type != given.type:
            return None
        wanted, given = before_reshapes(wanted, pattern), before_reshapes(given, graph)
        if found.get(wanted) is given:
            continue
        if found.setdefault(wanted, given) is not given:
            return None
        if ours := pattern.get(wanted):
            theirs = graph.get(given)
            if not theirs or not _same_op(ours, theirs):
                return None
            if ours.outputs.index(wanted) != theirs.outputs.index(given):
                return None
            pairs += zip(ours.inputs, theirs.inputs, strict=True)
    return found


def _same_op(a: Node, b: Node) -> bool:
    if type(a.op) is not type(b.op) or len(a.inputs) != len(b.inputs):
        return False
    if not a.regions:
        return a.op == b.op
    pairs = zip(a.op.attributes.values(), b.op.attributes.values(), strict=True)
    return all(_same_region(x, y) if isinstance(x, Graph) else x == y for x, y in pairs)


def _same_region(a: Graph, b: Graph) -> bool:
    if len(a.inputs) != len(b.inputs) or len(a.outputs) != len(b.outputs):
        return False
    pairs = list(zip(a.inputs + a.outputs, b.inputs + b.outputs, strict=True))
    return match(pairs, a.producers, b.producers) is not None
