"""The command that folds a model, checks the result, and only then saves it."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from refimpl.cli.arrays import files_read, generate_inputs, read_inputs
from refimpl.cli.models import load_model
from refimpl.cli.options import add_force_option, add_input_options, add_model_options, natural
from refimpl.cli.terminal import status
from refimpl.cli.timing import relative_difference
from refimpl.errors import InputError, TruefoldError, UnsupportedError
from refimpl.interpreter.arguments import as_array, bind_sizes, by_position
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array, float_info, is_float
from refimpl.loading import beside, data_locations, load, local_file
from refimpl.outputs import Outputs
from refimpl.passes.folding import ConstantFolder
from refimpl.saving import save

Inputs = Mapping[str, Array]

#: Absorbed scales round differently, as do the formulas that ONNX is given for ops such as log1p.
#: Results may then differ by this many units in the last place of the largest element.
_ULPS = 64


def fold(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_input_options(parser, dim_help="fix a size in the folded model")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="an .onnx file, an .npz file, or any other name for the text form",
    )
    parser.add_argument(
        "--max-growth", type=natural, metavar="BYTES", help="how much a fold may add to the model"
    )
    parser.add_argument(
        "--max-work", type=natural, metavar="OPERATIONS", help="how much work a fold may take"
    )
    parser.add_argument(
        "--absorb-scales",
        action="store_true",
        help="move batch norms and scales into weights, which changes rounding",
    )
    parser.add_argument(
        "--freeze-defaults",
        action="store_true",
        help="make constants of the inputs that have an initializer",
    )
    add_force_option(parser)
    parser.set_defaults(command=_fold)


def _fold(arguments: argparse.Namespace) -> None:
    graph = load_model(arguments)
    data = [beside(arguments.model, location) for location in data_locations(arguments.model)]
    outputs = Outputs("fold", [*files_read(arguments), *data], arguments.force)
    outputs.require_replaceable(arguments.output)
    if arguments.input:
        inputs = read_inputs(graph, arguments.input)
    else:
        inputs = generate_inputs(graph, {}, arguments.seed)
    expected = _original_results(graph, inputs)

    limits = {name: getattr(arguments, name) for name in ("max_growth", "max_work")}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    with status("folding"):
        folder = ConstantFolder(
            graph,
            skip_constructors=True,
            absorb_scales=arguments.absorb_scales,
            freeze_defaults=arguments.freeze_defaults,
            **limits,
        )
        folded = folder.run()
    print(folder.report)
    with status("checking"):
        found = _results(folded, inputs)
    print(f"checked: {_compare('the folded graph', found, expected, arguments.absorb_scales)}")

    with status("writing"), outputs.writing(arguments.output) as draft:
        save(folded, draft)
        verdict = _check_file(draft, folded, inputs, found)
        before = _Summary.of(source := local_file(arguments.model), source.parent)
        for weights in set(draft.parent.iterdir()) - {draft}:
            _move_weights(weights, Path(arguments.output).resolve(), outputs)
    after = _Summary.of(written := Path(arguments.output), written.resolve().parent)
    print(
        f"checked: {verdict}", f"file before: {before.size}", f"file after:  {after.size}", sep="\n"
    )
    for assumption in after.assumptions:
        print(f"{assumption} (or it fails when run)")
    print(f"wrote {arguments.output}")


def _move_weights(draft: Path, model: Path, outputs: Outputs) -> None:
    from refimpl.backends.onnx.model import data_conflict

    outputs.require_replaceable(model)
    outputs.require_no_input(data := model.with_name(draft.name))
    if cause := data_conflict(data, model):
        outputs.refuse(data, cause)
    draft.replace(data)


class _Summary(NamedTuple):
    #: The file's own size, with its weights. ONNX's nodes are not the ones that the report counts.
    size: str
    #: What the guards of a written model require of its sizes.
    assumptions: list[str]

    @classmethod
    def of(cls, path: Path, folder: Path) -> Self:
        """`folder` holds its external data."""
        if not _is_onnx(path):
            return cls(f"{path.stat().st_size:,} bytes", [])
        from refimpl.backends.onnx.guards import ASSUMES
        from refimpl.frontends.onnx.files import external_tensors, parse_model
        from refimpl.frontends.onnx.schemas import all_nodes

        model = parse_model(path.read_bytes())
        files = [path, *(folder / name for name in external_tensors(model))]
        names = [node.name for node in all_nodes(model.graph.node)]
        size = f"{len(names):,} ONNX nodes, {sum(file.stat().st_size for file in files):,} bytes"
        return cls(size, [name for name in names if name.startswith(ASSUMES)])


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _results(graph: Graph, inputs: Inputs) -> list[Array]:
    """The outputs and then the updates of a first call. Nothing is written to."""
    arguments = list(map(as_array, graph.parameters, by_position(graph, (), inputs)))
    arrays = dict(zip(graph.parameters, arguments, strict=True)) | dict(graph.state)
    sizes = bind_sizes(graph.parameters, arguments)
    return list(
        map(np.asarray, evaluate_graph(graph, [arrays[value] for value in graph.inputs], sizes))
    )


def _original_results(graph: Graph, inputs: Inputs) -> list[Array]:
    try:
        with status("running the original"):
            return _results(graph, inputs)
    except InputError as error:
        raise InputError(f"the check needs inputs that the model accepts (-i): {error}") from None


def _check_file(path: Path, folded: Graph, inputs: Inputs, expected: Sequence[Array]) -> str:
    """Read the file back and run it. Returns how well it agrees."""
    is_onnx, how = _is_onnx(path), "read back"
    try:
        found = _results(load(path), inputs)
    except UnsupportedError:
        if not is_onnx:
            raise
        found, how = _onnx_reference_results(path, folded, inputs), "run by onnx.reference"
    return _compare(f"the file, {how},", found, expected, may_round=is_onnx)


def _compare(what: str, found: Sequence[Array], expected: Sequence[Array], may_round: bool) -> str:
    if _same_bits(found, expected):
        return f"{what} gives the same bits"
    if not may_round or not all(map(_is_close, found, expected)):
        raise TruefoldError(f"{what} differs from the original, so nothing was written")
    return f"{what} agrees to {relative_difference(found, expected):.1e}"


def _onnx_reference_results(path: Path, graph: Graph, inputs: Inputs) -> list[Array]:
    """For a model with ops that truefold writes but does not read."""
    from onnx.reference import ReferenceEvaluator

    feeds = {value.name: as_array(value, inputs[value.name]) for value in graph.parameters}
    try:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, ReferenceEvaluator(str(path)).run(None, feeds)))
    except Exception as error:  # its errors have no base of their own
        cause = str(error).partition("\n")[0]
        raise UnsupportedError(f"onnx.reference cannot run the file to check it: {cause}") from None


def _same_bits(found: Sequence[Array], expected: Sequence[Array]) -> bool:
    """NaN payloads aside."""

    def bits(x: Array) -> tuple[object, ...]:
        return x.dtype, x.shape, (x != x).tobytes(), x[x == x].tobytes()

    return list(map(bits, found)) == list(map(bits, expected))


def _is_close(found: Array, expected: Array) -> bool:
    if not is_float(expected.dtype):
        return _same_bits([found], [expected])
    limit = _ULPS * float(float_info(expected.dtype).eps)
    return relative_difference(found, expected) <= limit
