"""Complex arrays at the edge of a graph, where their parts alternate as they do in memory."""

from collections.abc import Mapping, Sequence

from refimpl.frontends.shared.shapes import concatenate, take_slice
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Value
from refimpl.ir.trees import map_leaves
from refimpl.tensor import Tensor


def interleaved(parts: Sequence[Tensor]) -> Tensor:
    """The two parts of each number along a new last axis."""
    return concatenate([part.reshape((*part.shape, 1)) for part in parts], -1)


def interleave_inputs(graph: Graph, wholes: Mapping[Value, Sequence[Value]]) -> Graph:
    """`graph` with one input, whose last axis is of two, in place of each of these pairs."""
    if not wholes:
        return graph
    builder, values = Builder(), dict[Value, Value]()
    whole_of = {part: whole for whole, parts in wholes.items() for part in parts}
    for given in dict.fromkeys(whole_of.get(value, value) for value in graph.inputs):
        x = Tensor(builder, values.setdefault(given, builder.input(given.name, given.type)))
        for at, part in enumerate(wholes.get(given, ())):
            values[part] = take_slice(x, x.rank - 1, at, at + 1).reshape(part.type.shape).value
    builder.copy_nodes(graph.nodes, values)
    updates = {}
    for given in dict.fromkeys(whole_of.get(value, value) for value in graph.updates):
        new = [values[graph.updates.get(part, part)] for part in wholes.get(given, [given])]
        is_pair = given in wholes
        updates[values[given]] = (
            interleaved([Tensor(builder, part) for part in new]).value if is_pair else new[0]
        )
    outputs = map_leaves(lambda position: values[graph.outputs[position]], graph.structure)
    return builder.finish(outputs, updates, graph.output_names)
