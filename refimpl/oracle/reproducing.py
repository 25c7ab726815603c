"""`refimpl.shrink`: from a large failure of a backend to a small one of the same kind."""

import inspect
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from refimpl.errors import InputError, MissingExtraError, UnsupportedError
from refimpl.files import replacing
from refimpl.interpreter.arguments import as_array, by_position
from refimpl.interpreter.backend import as_backend, find_backend
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import merge_named, require_graph
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array
from refimpl.ops.precision import stamp
from refimpl.oracle import shrinking
from refimpl.oracle.checking import check
from refimpl.oracle.layouts import LAYOUTS, arguments_in
from refimpl.oracle.report import Report
from refimpl.oracle.shrinking.search import DEFAULT_ATTEMPTS
from refimpl.oracle.standalone import write_test
from refimpl.oracle.tensors import to_numpy

#: An error of this many times its bound is no accident of rounding.
_CLEAR_RATIO = 4


@dataclass(frozen=True, repr=False)
class Shrunk:
    """A small failing case. It has a `report`, or else the `error` that the backend raised."""

    graph: Graph
    inputs: list[Array]
    report: Report | None
    error: Exception | None
    backend: Any = field(compare=False)
    #: How the inputs lie in memory, such as "transposed", if contiguous ones do not fail.
    layout: str = ""

    def __repr__(self) -> str:
        pairs = zip(self.graph.parameters, self.inputs, strict=True)
        lines = [str(self.graph).rstrip(), *(f"{value.name} = {array}" for value, array in pairs)]
        lines += [f"The inputs are {self.layout} in memory."] * bool(self.layout)
        return "\n".join([*lines, repr(self._failure)])

    @property
    def _failure(self) -> Any:
        return self.error if self.report is None else self.report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a test file that fails until the backend is mended."""
        name = importable_name(self.backend)
        text = write_test(self.graph, self.inputs, name, self._failure, layout=self.layout)
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")


def shrink(
    graph: Graph,
    backend: Any,
    /,
    *arrays: Any,
    contract: Contract | None = None,
    attempts: int = DEFAULT_ATTEMPTS,
    inputs: Any = None,
    **named: Any,
) -> Shrunk:
    """A small graph and inputs on which `backend` fails as it does on these.

    The backend is a name, an object, or a function from a graph to a callable. It is given at most
    `attempts` smaller graphs, in this process.
    """
    graph = stamp(require_graph(graph))
    if not isinstance(attempts, int) or attempts < 0:
        raise InputError(f"attempts must be a whole number from 0 up, not {attempts!r}")
    arguments = by_position(graph, arrays, merge_named(inputs, named))
    given = list(map(as_array, graph.parameters, map(to_numpy, arguments)))
    found = find_backend(backend) if isinstance(backend, str) else as_backend(backend, str(backend))

    def outcome(graph: Graph, arrays: Sequence[Array], blame: bool = False) -> Report | Exception:
        try:
            return check(graph, found, *arrays, contract=contract, blame=blame)
        except Exception as error:
            return error

    first = outcome(graph, given)
    if isinstance(first, InputError | UnsupportedError | MissingExtraError):
        raise first
    if isinstance(first, Report) and not first.failed:
        raise InputError(f"there is no failure to shrink: the verdict is {first.verdict!r}")

    def still_fails(layout: str, graph: Graph, arrays: Sequence[Array]) -> bool:
        return is_alike(outcome(graph, arguments_in(layout, graph, arrays)), first)

    layout = next((it for it in ("", *LAYOUTS) if still_fails(it, graph, given)), None)
    if layout is None:
        raise InputError(
            "the failure does not happen again on copies of the inputs, so it depends on chance or "
            f"on how they share memory: {first}"
        )
    graph, smallest = shrinking.shrink(graph, given, partial(still_fails, layout), attempts)
    smallest = arguments_in(layout, graph, smallest)
    last = outcome(graph, smallest, blame=True)
    if isinstance(last, Exception):
        return Shrunk(graph, smallest, None, last, backend, layout)
    if not last.failed:
        raise InputError(f"the failure comes and goes, so it cannot be shrunk: {first}")
    return Shrunk(graph, smallest, last, None, backend, layout)


def is_alike(new: Report | Exception, old: Report | Exception) -> bool:
    """The same kind of failure, or the same exception but for sizes and names.

    It must be no less clear, or the search would slide to the very edge of the bound.
    """
    if not isinstance(new, Report) or not isinstance(old, Report):
        return type(new) is type(old) and _first_words(new) == _first_words(old)
    if new.kind != old.kind or new.verdict not in ("wrong", old.verdict):
        return False
    if new.worst is None or old.worst is None:
        return True
    # Equal values that are still wrong are zeros of opposite signs.
    only_signs = [element.got == element.expected for element in (new.worst, old.worst)]
    return only_signs[0] <= only_signs[1] and new.worst.ratio >= min(old.worst.ratio, _CLEAR_RATIO)


def _first_words(error: object) -> list[str]:
    """The first few plain words of a message. Later ones tend to describe the graph."""
    plain = re.sub(r"\[.*?\]|\(.*?\)|(?<=.)(['\"]).*?\1|\w*\d\w*", " ", str(error))
    return re.findall(r"[A-Za-z_]+", plain)[:8]


def importable_name(backend: Any) -> str:
    """The name by which a test file, or another process, finds `backend`."""
    if isinstance(backend, str):
        return backend
    is_named = inspect.isfunction(backend) or inspect.isclass(backend)
    owner = backend if is_named else type(backend)
    name = f"{owner.__module__}:{owner.__qualname__}"
    if "<" in name or name.startswith("__main__:") or not (is_named or _is_stateless(backend)):
        raise InputError(
            f"another process cannot import {backend!r}. Define it at the top level of a module, "
            "and give it as 'module:name'"
        )
    return name


def _is_stateless(instance: object) -> bool:
    return not getattr(instance, "__dict__", True)
