"""The command that folds a model, checks the result, and only then saves it."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from refimpl.cli.agreement import Disagreement, compare
from refimpl.cli.arrays import files_read, generate_inputs, read_inputs
from refimpl.cli.models import load_model
from refimpl.cli.options import (
    add_force_option,
    add_input_options,
    add_model_options,
    import_ops,
    natural,
)
from refimpl.cli.terminal import status
from refimpl.errors import InputError, UnsupportedError
from refimpl.files import blaming
from refimpl.interpreter.arguments import as_array, bind_sizes, by_position
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array
from refimpl.loading import beside, data_locations, is_onnx_file, load, local_file, read_file
from refimpl.outputs import Outputs
from refimpl.passes.constants import Budget
from refimpl.passes.folding import ConstantFolder
from refimpl.saving import save

if TYPE_CHECKING:
    import onnx

Inputs = Mapping[str, Array]
#: Writes what was folded to a draft, checks that file, and says how well it agrees.
Write = Callable[[Path], str]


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
    data = [beside(arguments.model, location) for location in data_locations(arguments.model)]
    outputs = Outputs("fold", [*files_read(arguments), *data], arguments.force)
    outputs.require_replaceable(arguments.output)
    source, written = local_file(arguments.model), Path(arguments.output)
    is_edit = is_onnx_file(source) and _is_onnx(written) and not arguments.absorb_scales
    try:
        write = _fold_model(arguments) if is_edit else _fold_graph(arguments)
        with status("writing"), outputs.writing(arguments.output) as draft:
            verdict = write(draft)
            before = _Summary.of(source, source.parent)
            for weights in set(draft.parent.iterdir()) - {draft}:
                _move_weights(weights, written.resolve(), outputs)
    except Disagreement as error:
        raise Disagreement(f"{error}, so nothing was written") from None
    after = _Summary.of(written, written.resolve().parent)
    print(
        f"checked: {verdict}", f"file before: {before.size}", f"file after:  {after.size}", sep="\n"
    )
    for assumption in after.assumptions:
        print(f"{assumption} (or it fails when run)")
    print(f"wrote {arguments.output}")


def _limits(arguments: argparse.Namespace) -> dict[str, Any]:
    limits = {name: getattr(arguments, name) for name in ("max_growth", "max_work")}
    return {name: limit for name, limit in limits.items() if limit is not None}


def _fold_model(arguments: argparse.Namespace) -> Write:
    """From ONNX to ONNX, the model itself is edited."""
    from refimpl.backends.onnx import model as writing
    from refimpl.backends.onnx.folding import editing
    from refimpl.cli.fold_checking import Baseline, fold_faithfully
    from refimpl.frontends.onnx.reader import require_whole

    import_ops(arguments.ops)
    with status("reading the model"):
        model = _read_onnx(arguments.model)
    with blaming(arguments.model):
        require_whole(model)
    if arguments.dim:
        editing.fix_sizes(model, dict(arguments.dim))
    with status("running the original"):
        baseline = Baseline(model, arguments.input, arguments.seed)
    budget = Budget(**_limits(arguments))
    fold = partial(editing.ModelFolder, model, budget, arguments.freeze_defaults)
    with status("folding"), blaming(arguments.model):
        folder, verdict = fold_faithfully(model, fold, baseline)
    print(folder.report, *([f"checked: {verdict}"] if verdict else []), sep="\n")

    def write(draft: Path) -> str:
        if writing.is_too_large(folder.model):
            writing.write_with_data_beside(folder.model, draft)
        else:
            draft.write_bytes(folder.model.SerializeToString())
        return baseline.check(_read_onnx(draft))

    return write


def _read_onnx(path: str | Path) -> "onnx.ModelProto":
    model = read_file(path)
    assert not isinstance(model, Graph)
    return model


def _fold_graph(arguments: argparse.Namespace) -> Write:
    graph = load_model(arguments)
    if arguments.input:
        inputs = read_inputs(graph, arguments.input)
    else:
        inputs = generate_inputs(graph, arguments.seed)
    expected = _original_results(graph, inputs)

    with status("folding"):
        folder = ConstantFolder(
            graph,
            skip_constructors=True,
            absorb_scales=arguments.absorb_scales,
            freeze_defaults=arguments.freeze_defaults,
            **_limits(arguments),
        )
        folded = folder.run()
    print(folder.report)
    with status("checking"):
        found = _results(folded, inputs)
    verdict = compare("the folded graph", _names(folded), found, expected, arguments.absorb_scales)
    print(f"checked: {verdict}")

    def write(draft: Path) -> str:
        save(folded, draft)
        return _check_file(draft, folded, inputs, found)

    return write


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
    return compare(f"the file, {how},", _names(folded), found, expected, may_round=is_onnx)


def _names(graph: Graph) -> list[str]:
    return [*graph.output_names, *(value.name for value in graph.updates)]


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
