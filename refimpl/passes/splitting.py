"""Folding for weights that change later: what depends only on them becomes a graph of its own."""

from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import Any

from refimpl.errors import InputError
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Symbol, as_atom, atoms
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.trees import map_leaves
from refimpl.ir.verify import verify
from refimpl.ops.precision import stamp
from refimpl.passes.constants import Constants
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.folding import ConstantFolder
from refimpl.passes.hoisting import hoist

CONST_MODULE, MAIN_MODULE = "_CONST_MODULE", "_MAIN_MODULE"


def constant_graph_tag(graph: Graph, lifted: Iterable[str] = (), **options: Any) -> dict[Node, str]:
    """For each node, "_CONST_MODULE" if only the constant graph needs it, else "_MAIN_MODULE"."""
    constants = _folder(graph, lifted, options).with_lifted(graph)
    ahead = set(constants.needed()).difference(_main_nodes(constants))
    return {node: CONST_MODULE if node in ahead else MAIN_MODULE for node in graph.nodes}


def split_constants(
    graph: Graph, lifted: Iterable[str] = (), **options: Any
) -> tuple[Graph, Graph]:
    """(constant graph, main graph). The options are those of `constant_fold`.

    The constant graph takes the lifted inputs that it needs, and returns a tuple. The main graph
    takes the inputs that remain, and then that tuple's arrays.
    """
    folder = _folder(graph, lifted, options)
    graph = stamp(graph)
    graph = remove_dead_code(hoist(graph, folder.lifted_inputs(graph), folder.veto))
    constants = folder.with_lifted(graph)
    taken = {value.name for value in graph.inputs}
    names = (name for number in count() if (name := f"_FOLDED_CONST_{number}") not in taken)
    ahead, main_nodes = constants.needed(), _main_nodes(constants)
    read_ahead, read_by_main = _reads(ahead), _reads(main_nodes).union(graph.results)
    passed = {
        value: next(names)
        for node in graph.nodes
        for value in node.outputs
        if node in constants.stored and value in read_by_main
    }

    builder = Builder()
    weights = _with_their_sizes(constants.lifted, read_ahead, ahead, ())
    values = {value: builder.input(value.name, value.type) for value in weights}
    builder.copy_nodes(ahead, values)
    constant_graph = builder.finish(
        tuple(values[it] for it in passed), output_names=list(passed.values())
    )

    builder = Builder()
    builder.metadata.update(graph.metadata)
    remaining = {it for it in graph.inputs if it in read_by_main or it not in weights}
    values = {
        it: builder.state_input(it.name, graph.state[it])
        if it in graph.state
        else builder.input(it.name, it.type)
        for it in _with_their_sizes(graph.inputs, remaining, main_nodes, passed)
    }
    values |= {value: builder.input(name, value.type) for value, name in passed.items()}
    builder.copy_nodes(main_nodes, values)
    main_graph = builder.finish(
        map_leaves(lambda position: values[graph.outputs[position]], graph.structure),
        {values[target]: values[value] for target, value in graph.updates.items()},
        graph.output_names,
    )
    return verify(constant_graph), verify(main_graph)


def _folder(graph: Graph, lifted: Iterable[str], options: dict[str, Any]) -> ConstantFolder:
    if options.get("absorb_scales"):
        raise InputError("absorb_scales needs the weights themselves, so it cannot go with a split")
    options = {"skip_constructors": True, "lifted_constant_names": lifted, **options}
    return ConstantFolder(graph, **options)


def _main_nodes(constants: Constants) -> list[Node]:
    nodes, wanted = [], set(constants.graph.results)
    for node in reversed(constants.graph.nodes):
        is_live = node.has_effect or not wanted.isdisjoint(node.outputs)
        if is_live and node not in constants.stored:
            nodes.append(node)
            wanted.update(node.inputs)
    return nodes[::-1]


def _reads(nodes: Iterable[Node]) -> set[Value]:
    return {value for node in nodes for value in node.inputs}


def _with_their_sizes(
    inputs: Collection[Value], read: set[Value], nodes: Sequence[Node], passed: Collection[Value]
) -> list[Value]:
    """The `inputs` that are read, and those that alone can tell a size which is needed."""
    taken = [*(value for value in inputs if value in read), *passed]
    dims = [dim for value in taken for dim in value.type.shape]
    inner = (it for node in nodes for region in node.regions.values() for it in region.walk())
    needed = {symbol for node in (*nodes, *inner) for symbol in node.op.symbols()}
    needed.update(atom for dim in dims for atom in atoms(dim) if isinstance(atom, Symbol))
    missing = needed.difference(map(as_atom, dims))
    return [
        it for it in inputs if it in read or not missing.isdisjoint(map(as_atom, it.type.shape))
    ]
