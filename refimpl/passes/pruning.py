"""Removing the results of branches and loops that nothing reads, and the operands that go unused.

A value that a loop carries only for its own next value is dead too, which dead code elimination
alone cannot see.
"""

from collections.abc import Sequence
from dataclasses import replace

from refimpl.ir.builder import default_output_names
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ops.control import If, While


def prune_regions(graph: Graph) -> Graph:
    """`graph` without dead code, where a region's unused results count as dead."""
    nodes, needed = [], set(graph.results)
    for node in reversed(graph.nodes):
        if node.has_effect or not needed.isdisjoint(node.outputs):
            used = [at for at, value in enumerate(node.outputs) if value in needed]
            nodes.append(node := _pruned(node, used) if isinstance(node.op, If | While) else node)
            needed.update(node.inputs)
    return replace(graph, nodes=tuple(reversed(nodes)))


def _pruned(node: Node, used: list[int]) -> Node:
    if isinstance(node.op, If):
        arms = [_giving(arm, used) for arm in (node.op.then, node.op.otherwise)]
        taken = _read_by(arms)
        operands = [node.inputs[0], *_picked(node.inputs[1:], taken)]
        op: If | While = If(*(_taking(arm, taken) for arm in arms))
    else:
        assert isinstance(node.op, While)
        condition, count = prune_regions(node.op.condition), len(node.outputs)
        used = sorted({*used, *(at for at in _read_by([condition]) if at < count)})
        while True:
            body = _giving(node.op.body, used)
            taken = sorted({*used, *_read_by([condition, body])})
            if (carried := [at for at in taken if at < count]) == used:
                break
            used = carried
        operands = list(_picked(node.inputs, taken))
        op = While(_taking(condition, taken), _taking(body, taken))
    return replace(node, op=op, inputs=tuple(operands), outputs=_picked(node.outputs, used))


def _picked(values: Sequence[Value], positions: Sequence[int]) -> tuple[Value, ...]:
    return tuple(values[at] for at in positions)


def _giving(region: Graph, positions: Sequence[int]) -> Graph:
    count = len(positions)
    outputs, names = _picked(region.outputs, positions), default_output_names(count)
    return prune_regions(
        replace(region, outputs=outputs, structure=tuple(range(count)), output_names=names)
    )


def _taking(region: Graph, positions: Sequence[int]) -> Graph:
    return replace(region, inputs=_picked(region.inputs, positions))


def _read_by(regions: Sequence[Graph]) -> list[int]:
    return sorted(
        {at for region in regions for at, value in enumerate(region.inputs) if region.reads[value]}
    )
