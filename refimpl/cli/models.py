"""Loading and compiling the model that a command was given."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from refimpl.cli.arrays import announce_sizes, inputs_for, random_inputs, read_inputs
from refimpl.cli.options import import_ops
from refimpl.cli.sizes import Sizes, fitting_sizes
from refimpl.cli.terminal import progress, status
from refimpl.errors import GraphError, LoadError, SizeError, TruefoldError, UnsupportedError
from refimpl.interpreter.arguments import bind_sizes, by_position
from refimpl.interpreter.backend import find_backend
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array
from refimpl.loading import checked_dims, graph_of, load, read_file

if TYPE_CHECKING:
    import onnx

Result = TypeVar("Result")


def load_model(arguments: argparse.Namespace) -> Graph:
    import_ops(arguments.ops)
    with status("reading the model"):
        return load(arguments.model, _dims(arguments))


def load_call(arguments: argparse.Namespace) -> tuple[Graph, dict[str, Array]]:
    """The graph and its inputs. Where no graph serves all sizes, it is one for the inputs' own."""
    try:
        graph = load_model(arguments)
    except (GraphError, UnsupportedError) as error:
        return load_for_its_sizes(arguments, error)
    return graph, inputs_for(graph, arguments)


def on_call(
    arguments: argparse.Namespace, use: Callable[[Graph, dict[str, Array]], Result]
) -> Result:
    """`use(graph, inputs)`, and again on a graph for the inputs' sizes if they fail a check."""
    graph, inputs = load_call(arguments)
    try:
        return use(graph, inputs)
    except SizeError as error:
        return use(*load_for_its_sizes(arguments, error, inputs))


def load_for_its_sizes(
    arguments: argparse.Namespace, error: TruefoldError, inputs: dict[str, Array] | None = None
) -> tuple[Graph, dict[str, Array]]:
    """As if `--dim` had fixed every size. It raises `error` if that is of no help."""
    with suppress(GraphError, UnsupportedError, LoadError):
        if not isinstance(model := read_file(arguments.model), Graph):
            from refimpl.frontends.onnx.specialising import depends_on_the_call

            declared = graph_of(signature(model), dims := _dims(arguments))
            if declared.symbols and depends_on_the_call(model, error):
                is_announced = inputs is not None and not arguments.input
                sizes, inputs = _call_of(declared, arguments, inputs)
                graph = graph_of(model, dims | {size.name: sizes[size] for size in sizes})
                announce_sizes({} if is_announced else sizes)
                return graph, inputs
    raise error


def _call_of(
    declared: Graph, arguments: argparse.Namespace, inputs: dict[str, Array] | None
) -> tuple[Sizes, dict[str, Array]]:
    if inputs is None and not arguments.input:
        sizes = fitting_sizes(declared)
        return sizes, random_inputs(declared, sizes, arguments.seed)
    inputs = inputs or read_inputs(declared, arguments.input)
    return dict(bind_sizes(declared.parameters, by_position(declared, (), inputs))), inputs


def signature(model: "onnx.ModelProto") -> Graph:
    """A graph with just the model's inputs."""
    from refimpl.frontends.onnx.reader import input_types

    builder = Builder()
    for name, declared in input_types(model).items():
        builder.input(name, declared)
    return builder.finish(())


def cached_program(arguments: argparse.Namespace, compile: Callable[[Graph], Any]) -> Any:
    """The fast path's program for the model: from its cache, or else by `compile`."""
    import_ops(arguments.ops)
    backend: Any = find_backend("fastpath")
    with status("reading the model"):
        return backend.compile_cached(arguments.model, arguments.threads, compile, _dims(arguments))


def _dims(arguments: argparse.Namespace) -> dict[str, int]:
    return checked_dims(dict(getattr(arguments, "dim", ())))  # not every command has the option


def compile_graph(graph: Graph, backend: str, threads: int | None) -> Any:
    with status("compiling"):
        return find_backend(backend).compile(graph, threads, partial(progress, "compiling kernel"))
