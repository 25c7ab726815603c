"""The command that runs a model, perhaps under the debug printer."""

import argparse
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from refimpl.cli.arrays import files_read, inputs_for, write_arrays
from refimpl.cli.models import cached_program, compile_graph, load_call, load_for_its_sizes
from refimpl.cli.options import add_force_option, add_input_options, add_model_options, positive
from refimpl.cli.terminal import print_table, status
from refimpl.debugging.printer import DEFAULT_FOLDER, debug
from refimpl.errors import GraphError, InputError, SizeError, UnsupportedError
from refimpl.interpreter.executor import signature_of
from refimpl.ir.graph import Graph
from refimpl.ir.trees import flatten
from refimpl.ir.types import Array, type_of
from refimpl.outputs import Outputs


def run(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_input_options(parser)
    _add_debug_options(parser)
    parser.add_argument(
        "--backend",
        default="fastpath",
        help="fastpath (the default), reference, another name, or module:name",
    )
    parser.add_argument("--threads", type=positive, help="default: every CPU")
    parser.add_argument("-o", "--output", metavar="FILE.npz", help="save the outputs, by name")
    add_force_option(parser)
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.output and not arguments.output.lower().endswith(".npz"):
        raise InputError(f"--output {arguments.output}: the file's name must end in .npz")
    files = Outputs("run", files_read(arguments), arguments.force)
    if arguments.output:
        files.require_replaceable(arguments.output)
    scope = _debug_scope(arguments)
    graph, inputs, program = _prepare(arguments)
    try:
        with scope:
            results = program(inputs=inputs)
    except SizeError as error:
        graph, inputs = load_for_its_sizes(arguments, error, inputs)
        program = compile_graph(graph, arguments.backend, arguments.threads)
        with _debug_scope(arguments):
            results = program(inputs=inputs)
    outputs = dict(zip(graph.output_names, flatten(results)[0], strict=True))
    print_table([(name, type_of(array), _summary(array)) for name, array in outputs.items()])
    if arguments.output:
        with files.writing(arguments.output) as draft:
            write_arrays(draft, outputs)


def _prepare(arguments: argparse.Namespace) -> tuple[Graph, dict[str, Array], Any]:
    """The graph or its interface, the inputs, and the program."""
    inputs: dict[str, Array] = {}

    def compile(graph: Graph) -> Any:
        inputs.update(inputs or inputs_for(graph, arguments))  # bad ones are refused with no wait
        return compile_graph(graph, arguments.backend, arguments.threads)

    if arguments.backend != "fastpath":
        graph, inputs = load_call(arguments)
        return graph, inputs, compile(graph)
    try:
        program = cached_program(arguments, compile)
    except (GraphError, UnsupportedError) as error:
        if inputs:  # the model was read, so it is the compiler that refuses
            raise
        graph, inputs = load_for_its_sizes(arguments, error)
        return graph, inputs, compile(graph)
    graph = signature_of(program)
    inputs.update(inputs or inputs_for(graph, arguments))
    return graph, inputs, program


def _summary(array: Array) -> str:
    if array.size <= 8:
        return " ".join(map(str, array.flat))
    with np.errstate(all="ignore"):
        return f"min {array.min():.6g}  max {array.max():.6g}  mean {array.mean(dtype=float):.6g}"


def _add_debug_options(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("debugging")
    options.add_argument(
        "--debug",
        nargs="?",
        const="print",
        metavar="LEVEL",
        help="print (the default), save, names, off, or several as in save,print",
    )
    options.add_argument(
        "--debug-kernels", metavar="NAMES", help="only these, as in 'softmax*,*layer.3*'"
    )
    options.add_argument(
        "--debug-folder", metavar="FOLDER", help=f"where to save (default {DEFAULT_FOLDER})"
    )
    options.add_argument(
        "--stop-at-nan", action="store_true", help="name the first kernel that gives a NaN"
    )


def _debug_scope(arguments: argparse.Namespace) -> AbstractContextManager[Any]:
    """The scope that the options ask for. Without any, TRUEFOLD_DEBUG decides."""
    kernels, folder = arguments.debug_kernels, arguments.debug_folder
    if arguments.debug is None and not arguments.stop_at_nan:
        if kernels is not None or folder is not None:
            raise InputError("--debug-kernels and --debug-folder need --debug")
        return status("running")
    return debug(
        arguments.debug or "off",
        kernels or "",
        folder=folder or DEFAULT_FOLDER,
        stop_at_nan=arguments.stop_at_nan,
    )
