"""Graphs to files, and to ONNX models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from refimpl.archive import write_archive
from refimpl.errors import InputError
from refimpl.files import PICTURE_SUFFIXES, naming, replacing
from refimpl.interpreter.executor import require_graph
from refimpl.ir.graph import Graph
from refimpl.ir.printer import FilePrinter

if TYPE_CHECKING:
    import onnx


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write `graph` as the suffix says: `.npz`, `.onnx`, or else the text form.

    The file appears whole or not at all.
    """
    require_graph(graph)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path, not {type(path).__name__}")
    suffix = Path(path).suffix.lower()
    if suffix in PICTURE_SUFFIXES:
        raise InputError(f"{path}: to write a picture, use refimpl.draw(graph).save(path)")
    if suffix == ".onnx":
        from refimpl.backends.onnx.model import write_file

        write_file(graph, path)
        return
    with naming(path), replacing(path) as draft:
        if suffix == ".npz":
            write_archive(graph, draft)
        else:
            draft.write_bytes(FilePrinter().file(graph).encode())


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """An ONNX model that computes `graph`."""
    from refimpl.backends.onnx.model import write_model

    return write_model(require_graph(graph))
