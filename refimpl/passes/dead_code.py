"""Dead code elimination."""

import dataclasses

from refimpl.ir.graph import Graph, Node
from refimpl.passes.rewriting import map_regions


def remove_dead_code(graph: Graph) -> Graph:
    """`graph` without the nodes that have no effect and that no result depends on."""
    needed = set(graph.results)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.has_effect:
            needed.update(node.inputs)
            op = map_regions(node, remove_dead_code)
            kept.append(node if op is node.op else dataclasses.replace(node, op=op))
    return dataclasses.replace(graph, nodes=tuple(reversed(kept)))
