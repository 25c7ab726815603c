"""Graphs to files, and to ONNX models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from refimpl.errors import InputError
from refimpl.files import replacing
from refimpl.ir.graph import Graph

if TYPE_CHECKING:
    import onnx


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write `graph` as the suffix says: `.npz`, `.onnx`, or else the text form.

    The file appears whole or not at all.
    """
    _require_graph(graph)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path, not {type(path).__name__}")
    if Path(path).suffix.lower() == ".onnx":
        from refimpl.frontends.onnx.writing.model import write_file

        write_file(graph, path)
        return
    with replacing(path) as draft:
        draft.write_bytes(str(graph).encode())


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """An ONNX model that computes `graph`."""
    from refimpl.frontends.onnx.writing.model import write_model

    _require_graph(graph)
    return write_model(graph)


def _require_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise InputError(f"expected a graph, not {type(graph).__name__}")
