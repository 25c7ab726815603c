"""Backends: anything that turns a graph into a callable. They are found through entry points."""

from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import entry_points
from typing import Any, Protocol

from refimpl.errors import InputError
from refimpl.interpreter.executor import Interpreter
from refimpl.ir.graph import Graph

#: Wraps a list of slow steps, so that a terminal can show how far the work has got.
Progress = Callable[[Sequence[Any]], Iterable[Any]]


class Backend(Protocol):
    def compile(
        self, graph: Graph, threads: int | None = None, progress: Progress = iter
    ) -> Callable[..., Any]:
        """A callable that takes and returns what `Interpreter(graph)` does."""


class ReferenceBackend:
    def compile(
        self, graph: Graph, threads: int | None = None, progress: Progress = iter
    ) -> Interpreter:
        return Interpreter(graph)


def find_backend(name: str) -> Backend:
    installed = entry_points(group="truefold.backends")
    if name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise InputError(f"there is no backend named {name!r} (installed: {known})")
    return installed[name].load()()
