"""A picture that shows itself in a notebook, or saves itself, through Graphviz's `dot` program."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from refimpl.debugging.names import launch_name, printable
from refimpl.errors import InputError, MissingExtraError, TruefoldError
from refimpl.files import PICTURE_SUFFIXES, replacing
from refimpl.interpreter.executor import Executor, plan_of, require_graph
from refimpl.ir.graph import DISPLAYS, Graph
from refimpl.ir.printer import format_graph
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import RegionLaunch, Steps
from refimpl.pictures.dot import to_dot
from refimpl.pictures.sketching import sketch
from refimpl.pictures.window import window

_PATIENCE_SECONDS = 30
_INSTALL = "pictures need Graphviz: apt install graphviz, or brew install graphviz"


def draw(
    subject: Graph | Executor | Steps, *, around: str | None = None, radius: int | None = None
) -> "Picture":
    """A picture of a graph, or of a compiled program with a box for each kernel.

    It shows the nodes within `radius` arrows of those that have `around` in their name, their
    source or their kernel's name. With neither, a large graph is shown near its inputs.
    """
    if not isinstance(around, str | None):
        raise InputError(f"around must be a name or a source, as text, not {around!r:.80}")
    if radius is not None and not (isinstance(radius, Integral) and int(radius) >= 0):
        raise InputError(f"radius must be a whole number, not {radius!r:.80}")
    # An executor that launches kernels has a plan. The interpreter has only its graph.
    shown = (plan_of(subject) or subject) if isinstance(subject, Executor) else subject
    graph = require_graph(shown.graph if isinstance(shown, Executor | Steps) else shown)
    return Picture(graph, _titled(shown) if isinstance(shown, Steps) else {}, around, radius)


DISPLAYS.append(lambda graph: draw(graph)._repr_mimebundle_())


def _titled(plan: Steps) -> dict[str, Launch]:
    """A region that is one kernel is shown as its parts: 3.0, 3.1 and so on."""
    titled: dict[str, Launch] = {}
    for number, launch in enumerate(step for step in plan.steps if isinstance(step, Launch)):
        if isinstance(launch, RegionLaunch):
            parts = enumerate(step for step in launch.steps if isinstance(step, Launch))
            titled |= {f"{number}.{at}: {launch_name(part)}": part for at, part in parts}
        else:
            titled[f"{number}: {launch_name(launch)}"] = launch
    return titled


class Picture:
    """What `draw` gives. `str` of it is the text that is shown where there is no Graphviz."""

    def __init__(
        self, graph: Graph, launches: Mapping[str, Launch], around: str | None, radius: int | None
    ) -> None:
        self._graph, self._launches = graph, launches
        self._diagram = window(sketch(graph, launches), around, radius)

    def __repr__(self) -> str:
        return f"<Picture of {self._graph!r}>"

    def __str__(self) -> str:
        kernels = (f"# launch {printable(title)}\n" for title in self._launches)
        return format_graph(self._graph, weights=False) + "".join(kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .svg, .png or .pdf file, or the .dot file that needs no Graphviz."""
        contents = self._render(picture_format(path))
        with replacing(path) as draft:
            draft.write_bytes(contents)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        try:
            return {"image/svg+xml": self._render("svg").decode()}
        except TruefoldError as error:
            return {"text/plain": f"{self}# {error}"}

    def _render(self, file_format: str) -> bytes:
        text = to_dot(self._diagram).encode()
        return text if file_format == "dot" else _run_dot(text, file_format)


def picture_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in PICTURE_SUFFIXES:
        raise InputError(f"{path}: a picture's name must end in {', '.join(PICTURE_SUFFIXES)}")
    return suffix[1:]


def _run_dot(text: bytes, file_format: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise MissingExtraError(_INSTALL)
    command = [program, f"-T{file_format}"]
    try:
        done = subprocess.run(command, input=text, capture_output=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        raise TruefoldError(
            f"Graphviz took over {_PATIENCE_SECONDS} seconds: ask for a smaller radius"
        ) from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise TruefoldError(f"Graphviz failed: {cause or f'exit status {done.returncode}'}")
    return done.stdout
