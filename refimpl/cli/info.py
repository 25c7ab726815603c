"""The command that describes a model, even one that cannot be loaded."""

import argparse
from collections.abc import Mapping
from typing import Any

from refimpl.cli.options import add_model_options, import_ops
from refimpl.cli.terminal import print_table, status
from refimpl.errors import UnsupportedError
from refimpl.files import blaming
from refimpl.ir.dims import symbols_in
from refimpl.ir.graph import Graph
from refimpl.ir.types import TensorType
from refimpl.loading import from_onnx, read_file


def info(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.set_defaults(command=_info)


def _info(arguments: argparse.Namespace) -> None:
    import_ops(arguments.ops)
    with status("reading the model"):
        contents = read_file(arguments.model)
    try:
        with blaming(arguments.model):
            graph = contents if isinstance(contents, Graph) else from_onnx(contents)
    except UnsupportedError:
        assert not isinstance(contents, Graph)
        from refimpl.frontends.onnx.reader import input_types, unsupported_ops

        with blaming(arguments.model):
            inputs, missing = input_types(contents), unsupported_ops(contents)
        if not missing:
            raise
        return _describe(inputs, {it.name: "" for it in contents.graph.output}, missing)
    outputs = dict(zip(graph.output_names, (value.type for value in graph.outputs), strict=True))
    return _describe({value.name: value.type for value in graph.parameters}, outputs, {})


def _describe(
    inputs: Mapping[str, TensorType], outputs: Mapping[str, Any], unsupported: Mapping[str, int]
) -> None:
    sizes = symbols_in(*(dim for operand in inputs.values() for dim in operand.shape))
    sections: dict[str, list[Any]] = {
        "inputs": list(inputs.items()),
        "outputs": list(outputs.items()),
        "dimensions": [(size.name,) for size in sizes],
        "unsupported ops": [(name, f"{count} node(s)") for name, count in unsupported.items()],
    }
    for title, rows in sections.items():
        print(f"{title}:" if rows else f"{title}: none")
        print_table(rows, "  ")
