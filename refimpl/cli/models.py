"""Loading and compiling the model that a command was given."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from refimpl.cli.options import import_ops
from refimpl.cli.terminal import progress, status
from refimpl.interpreter.backend import find_backend
from refimpl.ir.graph import Graph
from refimpl.loading import checked_dims, load


def load_model(arguments: argparse.Namespace) -> Graph:
    import_ops(arguments.ops)
    with status("reading the model"):
        return load(arguments.model, _dims(arguments))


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
