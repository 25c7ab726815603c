"""The commands that look at a model or run it."""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from refimpl.cli.arrays import inputs_for, write_arrays
from refimpl.cli.debug import running
from refimpl.cli.terminal import print_table, progress, status
from refimpl.errors import InputError, MissingExtraError, UnsupportedError
from refimpl.files import blaming
from refimpl.interpreter.backend import find_backend
from refimpl.ir.dims import Symbol, atoms
from refimpl.ir.graph import Graph
from refimpl.ir.printer import format_graph
from refimpl.ir.trees import flatten
from refimpl.ir.types import Array, TensorType, type_of
from refimpl.loading import from_onnx, load, read_file
from refimpl.passes.folding import constant_fold
from refimpl.pictures.picture import draw


def load_model(arguments: argparse.Namespace) -> Graph:
    with status("reading the model"):
        return load(arguments.model)


def compile_graph(graph: Graph, backend: str, threads: int | None) -> Any:
    with status("compiling"):
        return find_backend(backend).compile(graph, threads, partial(progress, "compiling kernel"))


def info(arguments: argparse.Namespace) -> None:
    """list a model's inputs, outputs, sizes and unsupported ops"""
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
    dims = (dim for it in inputs.values() for dim in it.shape)
    sizes = dict.fromkeys(atom for dim in dims for atom in atoms(dim) if isinstance(atom, Symbol))
    sections: dict[str, list[Any]] = {
        "inputs": list(inputs.items()),
        "outputs": list(outputs.items()),
        "dimensions": [(size.name,) for size in sizes],
        "unsupported ops": [(name, f"{count} node(s)") for name, count in unsupported.items()],
    }
    for title, rows in sections.items():
        print(f"{title}:" if rows else f"{title}: none")
        print_table(rows, "  ")


def run(arguments: argparse.Namespace) -> None:
    """run a model, and summarise or save its outputs"""
    if arguments.output and not arguments.output.endswith(".npz"):
        raise InputError(f"--output {arguments.output}: the file's name must end in .npz")
    scope = running(arguments)
    graph = load_model(arguments)
    inputs = inputs_for(graph, arguments)
    program = compile_graph(graph, arguments.backend, arguments.threads)
    with scope:
        outputs = dict(zip(graph.output_names, flatten(program(inputs=inputs))[0], strict=True))
    print_table([(name, type_of(array), _summary(array)) for name, array in outputs.items()])
    if arguments.output:
        write_arrays(arguments.output, outputs)


def _summary(array: Array) -> str:
    if array.size <= 8:
        return " ".join(map(str, array.flat))
    with np.errstate(all="ignore"):
        return f"min {array.min():.6g}  max {array.max():.6g}  mean {array.mean(dtype=float):.6g}"


def show(arguments: argparse.Namespace) -> None:
    """print or draw a model's graph, its fused kernels, or their generated code"""
    if arguments.output is not None:
        _draw(arguments)
    elif arguments.around is not None or arguments.radius is not None:
        raise InputError("--around and --radius choose a part of a picture, so they need -o FILE")
    else:
        _print(arguments)


def _print(arguments: argparse.Namespace) -> None:
    graph = load_model(arguments)
    if arguments.level == "graph":
        print(
            format_graph(
                constant_fold(graph) if arguments.fold else graph, weights=arguments.weights
            ),
            end="",
        )
        return
    with status("planning"):
        listing = "\n\n".join(getattr(find_backend("fastpath"), arguments.level)(graph))
    print(listing)


def _draw(arguments: argparse.Namespace) -> None:
    if arguments.level == "code":
        raise InputError("code has no picture: draw the graph or the kernels")
    subject = load_model(arguments)
    with status("drawing"):
        if arguments.level == "kernels":
            backend: Any = find_backend("fastpath")
            subject = backend.plan(subject)
        elif arguments.fold:
            subject = constant_fold(subject)
        picture = draw(subject, around=arguments.around, radius=arguments.radius)
    try:
        picture.save(arguments.output)
    except MissingExtraError:
        print(picture, end="", flush=True)
        raise
