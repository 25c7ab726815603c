"""Making regions out of code that reads whatever is in scope.

The code runs on the enclosing builder, as any other does. Its nodes are then cut out, and the outer
values that they read become operands.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import TensorType
from refimpl.ops.control import If, Scan
from refimpl.ops.sources import Constant, Size
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor


@dataclass(frozen=True)
class OpenRegion:
    parameters: Sequence[Value]
    nodes: Sequence[Node]
    results: Sequence[Value]

    def captured(self) -> list[Value]:
        own = {*self.parameters, *(value for node in self.nodes for value in node.outputs)}
        read = [*(value for node in self.nodes for value in node.inputs), *self.results]
        return [value for value in read if value not in own]


def record_region(
    builder: Builder, types: Sequence[TensorType], body: Callable[..., Sequence[Value]]
) -> OpenRegion:
    """The nodes that `body` emits, given values of these types."""
    parameters = [Value(tensor_type) for tensor_type in types]
    with builder.aside() as nodes:
        results = body(*parameters)
    return OpenRegion(parameters, nodes, results)


def close_regions(
    *regions: OpenRegion, producers: Mapping[Value, Node] | None = None
) -> tuple[list[Graph], list[Value]]:
    """A graph for each region, and the outer values that all of them take after their own.

    A number or a size among the outer `producers` is made again inside, where passes can see it.
    """
    read = dict.fromkeys(value for region in regions for value in region.captured())
    made = (
        node for value in read if not value.type.rank and (node := (producers or {}).get(value))
    )
    literals = {node.outputs[0]: node for node in made if isinstance(node.op, Constant | Size)}
    captured = [value for value in read if value not in literals]
    graphs = []
    for region in regions:
        builder, outer = Builder(), [*region.parameters, *captured]
        values = {
            value: builder.input(f"x{number}", value.type) for number, value in enumerate(outer)
        }
        builder.copy_nodes([*literals.values(), *region.nodes], values)
        graphs.append(
            remove_dead_code(builder.finish(tuple(values[value] for value in region.results)))
        )
    return graphs, captured


def branch(
    condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]
) -> Tensor:
    """The result of an `If` whose arms are these functions."""
    builder = condition.builder

    def region(arm: Callable[[], Tensor]) -> OpenRegion:
        return record_region(builder, [], lambda: [arm().value])

    arms, captured = close_regions(region(then), region(otherwise))
    return Tensor(builder, builder.emit(If(*arms), condition.value, *captured))


def scan(
    step: Callable[..., Sequence[Tensor]], carried: Sequence[Tensor], scanned: Sequence[Tensor]
) -> list[Tensor]:
    """The results of a `Scan` whose body is `step(*carried, *rows)`."""
    builder = scanned[0].builder

    def body(*values: Value) -> list[Value]:
        return [tensor.value for tensor in step(*(Tensor(builder, value) for value in values))]

    types = [tensor.type for tensor in carried] + [
        TensorType(tensor.dtype, tensor.shape[1:]) for tensor in scanned
    ]
    (region,), captured = close_regions(record_region(builder, types, body))
    operands = [tensor.value for tensor in (*carried, *scanned)] + captured
    results = builder.emit_many(Scan(region, len(carried), len(scanned)), operands)
    return [Tensor(builder, value) for value in results]
