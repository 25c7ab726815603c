"""The verifier: everything that executors and passes may assume of a graph."""

from collections.abc import Iterable

from refimpl.errors import GraphError, TruefoldError, locate
from refimpl.ir.builder import apply_type_rule
from refimpl.ir.dims import Symbol, atoms
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize, Check, require
from refimpl.ir.trees import flatten
from refimpl.ir.types import type_of


def verify(graph: Graph) -> Graph:
    """Return `graph`, or raise a GraphError that names the first rule it breaks."""
    _verify_graph(graph, frozenset(graph.symbols), set(graph.symbols))
    return graph


def _verify_graph(graph: Graph, sizes: frozenset[Symbol], taken: set[Symbol]) -> None:
    """`sizes` are in scope. A size is defined once, so `taken` has those of other regions too."""
    names = [value.name for value in graph.inputs]
    require(len(set(names)) == len(names), "two inputs have the same name")
    for value in graph.inputs:
        _require_bound((atom for dim in value.type.shape for atom in atoms(dim)), sizes)

    defined = set(graph.inputs)
    checks: set[tuple[object, ...]] = set()
    for node in graph.nodes:
        try:
            _verify_node(node, defined, sizes, checks)
            for region in node.regions.values():
                is_pure = not region.updates and not region.state
                require(is_pure, "a region cannot have state or updates")
                _verify_graph(region, sizes, taken)
            if isinstance(node.op, BindSize):
                require(node.op.symbol not in taken, f"size {node.op.size} already has a value")
                taken.add(node.op.symbol)
                sizes |= {node.op.symbol}
        except TruefoldError as error:
            locate(error, node.op.name, node.source)
            raise
        defined.update(node.outputs)

    require(defined.issuperset(graph.results), "a result is never defined")
    positions = list(range(len(graph.outputs)))
    require(flatten(graph.structure)[0] == positions, "the structure does not match the outputs")
    require(len(graph.output_names) == len(graph.outputs), "each output needs one name")
    inputs = set(graph.inputs)
    for target, value in graph.updates.items():
        require(target in inputs, "only an input can be updated")
        require(
            target.type == value.type,
            f"input {target.name!r} is {target.type}, but its update is {value.type}",
        )
    for target, initial in graph.state.items():
        require(
            target in inputs and target.type == type_of(initial),
            f"state {target.name!r} is {target.type}, but starts as {type_of(initial)}",
        )


def _verify_node(
    node: Node, defined: set[Value], sizes: frozenset[Symbol], checks: set[tuple[object, ...]]
) -> None:
    require(defined.issuperset(node.inputs), "an operand is used before it is defined")
    require(defined.isdisjoint(node.outputs), "a value is defined twice")
    _require_bound(node.op.symbols(), sizes)
    expected, undecided = apply_type_rule(node.op, node.inputs)
    if expected != (found := tuple(value.type for value in node.outputs)):
        raise GraphError(f"the results are {list(expected)}, not {list(found)}")
    if isinstance(node.op, Check):
        checks.add((node.op.left, node.op.relation, node.op.right))
    for check in undecided:
        checked = (check.left, check.relation, check.right) in checks
        require(checked, f"nothing rules out that {check.message}")


def _require_bound(used: Iterable[object], sizes: frozenset[Symbol]) -> None:
    for atom in used:
        if isinstance(atom, Symbol) and atom not in sizes:
            raise GraphError(f"size {atom} is not the size of any axis of an input, nor bound yet")
