"""A failure as one test file, to hand to the authors of the faulty system.

A backend's `standalone(graph)` gives source that defines `run`, from an array for each of the
graph's inputs to a list of its results. Its `packages` are those whose versions matter.
"""

import dataclasses
import math
import platform
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from refimpl.backends.foreign import array_source, comment, definitions, imports_for
from refimpl.interpreter.arguments import bind_sizes
from refimpl.interpreter.backend import find_backend
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.ir.graph import Graph
from refimpl.ir.printer import format_graph
from refimpl.ir.types import Array
from refimpl.ops.precision import stamp
from refimpl.oracle.layouts import laid_out, layouts_of
from refimpl.oracle.report import Report

Failure = Report | BaseException | str

_MAX_QUOTED_LINES = 40

#: Users keep these files, so it uses only public names.
_THROUGH_TRUEFOLD = """{imports}

import refimpl

GRAPH = refimpl.parse(
{text})


def run(*arrays):
    given = {{it.name: array for it, array in zip(GRAPH.inputs, arrays)}}
    program = refimpl.find_backend({name!r}).compile(GRAPH)
    outputs = program(*(given[it.name] for it in GRAPH.parameters))
    given |= getattr(program, "state", {{}})
    return [np.asarray(it) for it in outputs] + [given[it.name] for it in GRAPH.updates]
"""

_IN_THIS_PROCESS = """def test_{name}():
    arrays = inputs()
    results = run(*arrays)
{assertions}


if __name__ == "__main__":
    test_{name}()
"""

_IN_ANOTHER_PROCESS = """def test_it_ends_well():
    import subprocess
    import sys

    subprocess.run([sys.executable, __file__, "--here"], check=True, timeout={timeout!r})


if __name__ == "__main__":
    import sys

    run(*inputs()) if "--here" in sys.argv else test_it_ends_well()
"""


def write_test(
    graph: Graph,
    arrays: Sequence[Array],
    backend_name: str,
    failure: Failure,
    *,
    layout: str = "",
    timeout: float = 120,
) -> str:
    """A test, for pytest or as a script, that fails for as long as the backend does.

    `failure` is the report of a check of this graph and these arguments, the exception that was
    raised, or words for a crash or a hang. Then the test runs in a process of its own, for at most
    `timeout` seconds. `layout` is how the arguments lie in memory.
    """
    backend: Any = find_backend(backend_name)
    graph = stamp(graph)
    given = {**dict(zip(graph.parameters, map(np.asarray, arrays), strict=True)), **graph.state}
    inputs = [given[value] for value in graph.inputs]
    if isinstance(failure, str):
        test = _IN_ANOTHER_PROCESS.format(timeout=timeout)
    elif isinstance(failure, BaseException):
        assertion = f"    assert len(results) == {len(graph.results)}"
        test = _IN_THIS_PROCESS.format(name="it_raises_nothing", assertions=assertion)
    else:
        assertions = "\n".join(f"    {line}" for line in _assertions(graph, inputs, failure))
        test = _IN_THIS_PROCESS.format(name="the_result_is_right", assertions=assertions)
    is_own = hasattr(backend, "standalone")
    source = backend.standalone(graph) if is_own else _through_truefold(graph, backend_name)
    # Most sources have the imports that the inputs and the assertions need.
    needed = imports_for(operand.dtype for operand in inputs).splitlines()
    missing = "\n".join(line for line in needed if line and line not in source.splitlines())
    # An access past the end must meet what it met in the check. A peer was given plain copies.
    if not is_own or (isinstance(failure, Report) and failure.kind == "write"):
        layout = layout or "contiguous"
    layouts = dict(zip(graph.parameters, layouts_of(graph, layout), strict=True))
    sources = (_input_source(given[value], layouts.get(value, "")) for value in graph.inputs)
    listed = textwrap.indent("".join(f"{text},\n" for text in sources), " " * 8)
    helpers = definitions(laid_out) if layout else ""
    header = _header(graph, backend_name, getattr(backend, "packages", ["truefold"]), failure)
    making = f"def inputs():\n    return [\n{listed}    ]"
    sections = [header + source, missing, helpers, making, test]
    return "\n\n\n".join(section.strip() for section in sections if section) + "\n"


def _input_source(array: Array, layout: str) -> str:
    return f'laid_out({array_source(array)}, "{layout}")' if layout else array_source(array)


def _header(graph: Graph, name: str, packages: Sequence[str], failure: Failure) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in dict.fromkeys([*packages, "numpy"]):
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    kind = f"{type(failure).__name__}: " if isinstance(failure, BaseException) else ""
    paragraphs = [
        f"A failure of {name}, found by truefold. Run this file with pytest or as a script.\n"
        f"Seen with {', '.join(versions)}, on {platform.system()} {platform.machine()}.",
        _shortened(f"{kind}{failure}"),
        _shortened(format_graph(graph, weights=False)),
    ]
    return comment("\n\n".join(paragraphs)) + "\n\n"


def _shortened(text: str) -> str:
    lines = text.strip().splitlines()
    return "\n".join(lines[:_MAX_QUOTED_LINES] + ["..."] * (len(lines) > _MAX_QUOTED_LINES))


def _through_truefold(graph: Graph, name: str) -> str:
    flat = dataclasses.replace(graph, structure=tuple(range(len(graph.outputs))))
    text = "".join(f"    {line!r}\n" for line in str(flat).splitlines(keepends=True))
    return _THROUGH_TRUEFOLD.format(imports=imports_for([]), text=text, name=name)


def _assertions(graph: Graph, inputs: Sequence[Array], report: Report) -> Iterator[str]:
    if report.kind == "write":
        yield from _memory_assertions(graph)
        return
    expected = evaluate_graph(graph, inputs, bind_sizes(graph.inputs, inputs))
    types = [(array.dtype.name, array.shape) for array in expected]
    yield f"assert [(it.dtype.name, it.shape) for it in results] == {types}"
    if (worst := report.worst) is None:
        return
    right = expected[worst.output][*worst.index].item()
    got, low, high = (np.asarray(it).item() for it in (worst.got, worst.low, worst.high))
    index = ", ".join(map(str, worst.index)) or "()"
    yield f"got = results[{worst.output}][{index}].item()  # it was {got}"
    if math.isnan(right):
        yield "assert np.isnan(got), got"
    elif got == right == 0 or not low <= high:  # no interval tells the zeros apart
        yield f'assert str(got) == "{right}"'
    elif low == high:
        yield f"assert got == {right}, got"
    else:
        # Of the numbers between the two answers that a step may give, none is right.
        also = f" and got != {got!r}" if low <= got <= high else ""
        yield f"assert {low!r} <= got <= {high!r}{also}, got  # the reference gives {right}"


def _memory_assertions(graph: Graph) -> Iterator[str]:
    yield "fresh = inputs()"
    for at, value in enumerate(graph.inputs):
        if value in graph.state:
            continue
        if value in graph.updates:
            yield f"arrays[{at}][...] = fresh[{at}]  # it may write to these elements"
        yield f"assert arrays[{at}].base.tobytes() == fresh[{at}].base.tobytes()"
    yield "assert [it.shape for it in arrays] == [it.shape for it in fresh]"
