"""The command that asks whether a backend's answer is right."""

import argparse
import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from refimpl.cli.arrays import files_read, read_arrays, typed
from refimpl.cli.models import on_call
from refimpl.cli.options import Exit, add_force_option, add_input_options, add_model_options
from refimpl.cli.terminal import status
from refimpl.debugging.names import printable
from refimpl.errors import InputError, TruefoldError, UnsupportedError
from refimpl.interpreter.contract import Contract
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array
from refimpl.loading import is_onnx_file, local_file, read_file
from refimpl.oracle import checking
from refimpl.oracle.report import Report
from refimpl.oracle.reproducing import shrink
from refimpl.outputs import Outputs


def check(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    candidate = parser.add_mutually_exclusive_group(required=True)
    candidate.add_argument("--against", metavar="NAME", help="a backend's name, or module:name")
    candidate.add_argument("--outputs", metavar="FILE", help="an .npy or .npz computed elsewhere")
    parser.add_argument(
        "--by-kernel", action="store_true", help="check every step alone, as well as the outputs"
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a term of the candidate's contract, such as operands=tf32 or fma=false",
    )
    parser.add_argument(
        "--shrink", metavar="FILE.py", help="if it fails, write a small standalone test"
    )
    add_force_option(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_input_options(parser)
    parser.set_defaults(command=_check, unable=Exit.UNABLE)


def _check(arguments: argparse.Namespace) -> int:
    if arguments.outputs and (arguments.shrink or arguments.by_kernel):
        raise InputError("--shrink and --by-kernel run a backend, so they need --against")
    contract = _contract(arguments.allow) if arguments.allow else None
    outputs = Outputs("check", files_read(arguments), arguments.force)
    if arguments.shrink:
        outputs.require_replaceable(arguments.shrink)
    return on_call(arguments, partial(_judge, arguments, contract, outputs))


def _judge(
    arguments: argparse.Namespace,
    contract: Contract | None,
    outputs: Outputs,
    graph: Graph,
    inputs: dict[str, Array],
) -> int:
    candidate = arguments.against or _outputs(graph, arguments.outputs)
    try:
        with status("checking"):
            report = checking.check(
                graph, candidate, contract=contract, by_kernel=arguments.by_kernel, inputs=inputs
            )
    except UnsupportedError as error:
        if not (graph.state and _runs_the_file(arguments)):  # it cannot draw our random numbers
            raise
        report = Report("undecided", reason=f"no bound could be tested: {error}")
    except (TruefoldError, MemoryError):
        raise
    except Exception as error:  # the backend's own
        cause = printable(f"{type(error).__name__}: {error}".strip())
        report = Report("wrong", "error", f"{arguments.against} raised {cause}")
    can_shrink = report.failed
    if _runs_the_file(arguments):
        report = _print_with_parting(report, arguments, inputs)
    else:
        print(report.to_json() if arguments.json else report, flush=True)
    if can_shrink and arguments.shrink:
        with status("shrinking"):
            reproducer = shrink(graph, candidate, contract=contract, inputs=inputs)
        with outputs.writing(arguments.shrink) as draft:
            reproducer.save(draft)
    return Exit.FOUND if report.failed else Exit.NOTHING_FOUND if report else Exit.UNDECIDED


def _runs_the_file(arguments: argparse.Namespace) -> bool:
    """Whether the candidate can also run the model as it is, and not only its graph."""
    return arguments.against == "onnxruntime" and is_onnx_file(local_file(arguments.model))


def _print_with_parting(
    report: Report, arguments: argparse.Namespace, inputs: Mapping[str, Array]
) -> Report:
    from refimpl.cli.parting import find_partings, summary

    model, partings = read_file(arguments.model), None
    assert not isinstance(model, Graph)
    try:
        with status("comparing node by node"):
            partings = find_partings(model, inputs)
    except (InputError, UnsupportedError) as error:
        warnings.warn(f"the two were not compared node by node: {error}", stacklevel=1)
    disputed = [parting.node for parting in partings or () if parting.kind == "computed"]
    if disputed and not report.failed:
        reason = f"on the file itself, the two compute {printable(disputed[0])} differently"
        report = Report("suspect", "value", reason)
    if arguments.json:
        listed = None if partings is None else [asdict(parting) for parting in partings]
        print(json.dumps(json.loads(report.to_json()) | {"partings": listed}, indent=2), flush=True)
    else:
        print(report, *([] if partings is None else [summary(partings)]), sep="\n", flush=True)
    return report


def _contract(terms: list[str]) -> Contract:
    stated: dict[str, Any] = {}
    for term in terms:
        name, _, text = (it.strip() for it in term.partition("="))
        name = name.replace("-", "_")
        if name not in Contract.__dataclass_fields__ or not text:
            names = ", ".join(Contract.__dataclass_fields__)
            raise InputError(f"--allow {term}: write NAME=VALUE, where NAME is one of {names}")
        try:
            stated[name] = json.loads(text.lower())
        except ValueError:
            stated[name] = text
    return Contract(**stated)


def _outputs(graph: Graph, path: str) -> Any:
    arrays, names = read_arrays(path), graph.output_names
    if len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if not arrays.keys() >= set(names):
        raise InputError(f"{path} holds {list(arrays)}, but the outputs are {list(names)}")
    pairs = zip(names, graph.outputs, strict=True)
    return {name: typed(arrays[name], value.type.dtype) for name, value in pairs}
