"""What the backends that run a graph as an ONNX model share."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from refimpl.backends.foreign import bytes_source, comment, imports_for
from refimpl.interpreter.executor import require_graph
from refimpl.ir.builder import default_output_names
from refimpl.ir.graph import Graph
from refimpl.ops.precision import stamp

if TYPE_CHECKING:
    import onnx


def model_of(graph: Graph) -> onnx.ModelProto:
    """A model that is passed every input, state included, and gives every result in order."""
    from refimpl.backends.onnx.model import write_model  # it needs the onnx extra

    taken = {value.name for value in require_graph(graph).inputs}
    names = default_output_names(len(graph.results) + len(taken))
    plain = dataclasses.replace(
        stamp(graph),
        outputs=graph.results,
        structure=list(range(len(graph.results))),
        output_names=tuple(name for name in names if name not in taken)[: len(graph.results)],
        updates={},
        state={},
    )
    return write_model(plain)


def model_source(graph: Graph, imports: str, functions: str, call: str) -> str:
    """A standalone `run`, in which `call` computes the results from `MODEL` and `arrays`."""
    import onnx

    model = model_of(graph)
    dtypes = [value.type.dtype for value in (*graph.inputs, *graph.results)]
    readable = onnx.printer.to_text(model)
    readable = "\n".join(f"{it[:400]}..." if len(it) > 400 else it for it in readable.splitlines())
    return (
        f"{imports_for(dtypes)}\n{imports}\n\n{comment(readable)}\n"
        f"MODEL = {bytes_source(model.SerializeToString())}\n\n\n{functions}\n\n\n"
        f"def run(*arrays):\n    return {call}\n"
    )
