"""Writing the files of an exported model."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fastpath.compiler import link
from fastpath.cpu.target import Target
from fastpath.export.description import Description, c_string, layout_header
from fastpath.export.toolchain import copy_kernel, link_library
from fastpath.plan.planning import Plan
from refimpl.interpreter.backend import Progress
from refimpl.ir.graph import Graph

_HERE = Path(__file__).parent


def write_files(
    folder: Path,
    graph: Graph,
    target: Target,
    threads: int,
    name: str,
    compiler: Sequence[str],
    progress: Progress,
) -> None:
    description = Description(link(Plan(graph), target, threads, progress), target)
    copies = {
        path: copy_kernel(compiler, path, symbol, folder) for path, symbol in description.imports
    }
    with tempfile.TemporaryDirectory() as scratch:
        build = Path(scratch)
        for path in _HERE.glob("c/*.[ch]"):
            source = _filled_in(path.read_text("utf-8"), graph, name)
            (build / path.name).write_text(source, "utf-8")
        (build / "layout.h").write_text(layout_header())
        description.write(build / "program.c", folder / f"{name}.weights", copies)
        link_library(compiler, build, description.objects, folder / f"lib{name}.so", name)
        shutil.copyfile(build / "model.h", folder / f"{name}.h")
    package = (_HERE / "package.py").read_text("utf-8")
    package = package.replace('_NAME = "model"', f'_NAME = "{name}"')
    (folder / "__init__.py").write_text(package, "utf-8")


def _filled_in(source: str, graph: Graph, name: str) -> str:
    """A fixed C file, with the model's name in its functions and its ports in the header."""
    lines = []
    for role, names, values in [
        ("input", [value.name for value in graph.parameters], graph.parameters),
        ("output", graph.output_names, graph.outputs),
    ]:
        for at, (text, value) in enumerate(zip(names, values, strict=True)):
            lines.append(f"/* {role} {at}: {c_string(text)}, {c_string(str(value.type))} */")
        lines.append(f"#define {name.upper()}_{role.upper()}S {len(values)}")
    prefixes = {"model": name, "MODEL": name.upper()}
    renamed = re.sub(r"\b(model|MODEL)(?=_(?!inputs))", lambda match: prefixes[match[0]], source)
    return renamed.replace("/* @PORTS@ */", "\n".join(lines))
