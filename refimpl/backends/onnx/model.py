"""From a graph to an ONNX model, or to its files."""

import errno
import os
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from refimpl.backends.onnx import (
    control,
    custom,
    emitters,
    indexing,
    layers,
    narrow,
    pointwise,
    products,
    promotion,
    quantisation,
)
from refimpl.backends.onnx.containers import restore_containers
from refimpl.backends.onnx.draft import Draft, OpsetTooOld, Term, element_type
from refimpl.backends.onnx.guards import after_guards
from refimpl.backends.onnx.originals import restore_draws, restore_originals
from refimpl.backends.onnx.protos import GraphFiller
from refimpl.backends.onnx.sizes import SizeWriter
from refimpl.backends.onnx.writer import EMITTERS, Writer
from refimpl.composites.overridable import Overridable
from refimpl.errors import LoadError, UnsupportedError
from refimpl.files import replacing
from refimpl.frontends.onnx.defaults import OVERRIDABLE_SINCE
from refimpl.frontends.onnx.files import external_tensors, parse_model, stored_tensors
from refimpl.frontends.onnx.interface import is_container, next_name, note_updates, noted_outputs
from refimpl.frontends.onnx.metadata import OPSET, domain_version, integer_entry, write_metadata
from refimpl.frontends.onnx.reader import OLDEST_OPSET
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array, is_narrow
from refimpl.ops.along_axes import Matmul, Nonzero
from refimpl.passes.decomposition import decompose
from refimpl.passes.legalisation import apply_rules, nonzero_by_scatter

# Importing `control`, `custom` and `emitters` fills the table of emitters.
__all__ = ["control", "custom", "data_conflict", "emitters", "write_file", "write_model"]

#: For a graph that did not come from ONNX.
DEFAULT_OPSET = 18
#: Protobuf cannot serialise a larger message.
MAX_MODEL_BYTES = 2**31 - 1
#: Smaller tensors stay in the model, where shape inference can read them.
_MIN_EXTERNAL_BYTES = 1024
#: Runtimes map a tensor into memory only if it starts on a page.
_PAGE_BYTES = 4096
#: A bound on what an initializer's data adds to the model besides itself.
_FRAMING_BYTES = 16
#: Ops that are common, and legalised only in forms that no ONNX node is read as.
_KEPT_WHOLE = {Matmul, *quantisation.RULES}

Weights = Sequence[tuple[onnx.TensorProto, Array]]


def write_model(graph: Graph) -> onnx.ModelProto:
    """The model that computes `graph`.

    The next value of each written input, state included, is one more output, `NAME_next`. State
    is an input whose initializer is its initial value.
    """
    model, weights = _model_without_data(graph)
    _embed(weights)
    return model


def write_file(
    graph: Graph, path: str | os.PathLike[str], external_above: int = MAX_MODEL_BYTES
) -> None:
    """Save the model. Past `external_above` bytes, its weights go beside it, in `PATH.data`."""
    model, weights = _model_without_data(graph)
    size = model.ByteSize() + sum(array.nbytes + _FRAMING_BYTES for _, array in weights)
    with replacing(path) as draft:
        if size <= external_above:
            _embed(weights)
            draft.write_bytes(model.SerializeToString())
            return
        target = Path(path).resolve()
        if cause := data_conflict(beside := Path(f"{target}.data"), target):
            raise FileExistsError(errno.EEXIST, f"{cause}. Choose another name", str(beside))
        with replacing(beside) as data:
            _embed([weight for weight in weights if weight[1].nbytes < _MIN_EXTERNAL_BYTES])
            large = (weight for weight in weights if weight[1].nbytes >= _MIN_EXTERNAL_BYTES)
            _store(((tensor, _little_endian(array)) for tensor, array in large), data)
            draft.write_bytes(model.SerializeToString())


def is_too_large(model: onnx.ModelProto) -> bool:
    """Whether it needs external data. Protobuf may refuse even to measure such a message."""
    try:
        return bool(model.ByteSize() > MAX_MODEL_BYTES)
    except EncodeError:
        return True


def write_with_data_beside(model: onnx.ModelProto, path: Path) -> None:
    """Move the model's weights into `PATH.data`, and write the rest. Both files must be new."""
    tensors = (it for it in stored_tensors(model) if len(it.raw_data) >= _MIN_EXTERNAL_BYTES)
    _store(((tensor, tensor.raw_data) for tensor in tensors), Path(f"{path}.data"))
    path.write_bytes(model.SerializeToString())


def data_conflict(data: Path, model: Path) -> str | None:
    """Why the weights of `model` may not replace `data`, a file that the user never named."""
    if not data.exists():
        return None
    for other in sorted(data.parent.glob("*.onnx")):
        if other.resolve() != model and _keeps_weights_in(other, data):
            return f"{other.name} keeps its weights in this file"
    if not _keeps_weights_in(model, data):
        return f"the weights of {model.name} would replace this file, which is no part of it"
    return None


def _keeps_weights_in(model: Path, data: Path) -> bool:
    with suppress(OSError, LoadError):  # then it is no model that could lose anything
        files = [model.parent / name for name in external_tensors(parse_model(model.read_bytes()))]
        return any(file.exists() and file.samefile(data) for file in files)
    return False


def _model_without_data(graph: Graph) -> tuple[onnx.ModelProto, Weights]:
    graph = restore_draws(graph, _wanted_opset(graph))
    output_names, containers = _output_names(graph), noted_outputs(graph)
    draft = _draft_at_lowest_opset(graph)
    names = {term: value.name for term, value in zip(draft.inputs, graph.inputs, strict=True)}
    names |= {term: term.label for term in draft.defaults}
    reserved = [info.name for info, _ in containers if is_container(info)]
    _name_outputs(draft, names, output_names, reserved)
    arrays = {term: term.array for term in reversed(draft.prune()) if term.array is not None}
    for term, value in zip(draft.inputs, graph.inputs, strict=True):
        if value in graph.state:
            arrays[term] = graph.state[value]
    arrays |= draft.defaults
    draft.inputs += draft.defaults

    model, filler = _empty_model(draft.opset), GraphFiller(names, reserved)
    weights = []
    for term, array in arrays.items():
        name, dtype = filler.name(term, "constant"), element_type(array.dtype)
        tensor = model.graph.initializer.add(name=name, data_type=dtype, dims=array.shape)
        weights.append((tensor, array))
    filler.fill(model.graph, draft, "main")
    if containers:
        restore_containers(model.graph, containers, len(graph.outputs), filler)
    for domain in sorted(filler.domains):
        model.opset_import.add(domain=domain, version=domain_version(graph.metadata, domain))
    write_metadata({**graph.metadata, **note_updates(graph)}, model)
    return model, weights


def _legalised(graph: Graph, opset: int) -> Graph:
    """Each pass may emit what only a later one can make fit for ONNX."""
    passes = (
        layers.rules(_wanted_opset(graph)),
        {**products.RULES, **quantisation.RULES},
        {**narrow.RULES, Nonzero: nonzero_by_scatter},
        {**pointwise.RULES, **indexing.RULES},
        promotion.RULES,
    )
    plain = EMITTERS.keys() - {op for rules in passes for op in rules if op not in _KEPT_WHOLE}
    graph = decompose(graph, keep=(*EMITTERS, *(op for rules in passes for op in rules)))
    return reduce(apply_rules, passes, restore_originals(graph, opset, plain))


def _wanted_opset(graph: Graph) -> int:
    wanted = integer_entry(graph.metadata, OPSET) or DEFAULT_OPSET
    return min(max(wanted, OLDEST_OPSET), onnx.defs.onnx_opset_version())


def _draft_at_lowest_opset(graph: Graph) -> Draft:
    opset = _wanted_opset(graph)
    while True:
        draft = Draft(opset, inputs=[Term(value.type) for value in graph.inputs])
        try:
            writer = Writer(_legalised(graph, opset), draft, SizeWriter(draft))
            results = writer.write(draft.inputs)
            return draft.finish(after_guards(draft, writer.zeros, results))
        except OpsetTooOld as needed:
            opset = needed.opset


def _output_names(graph: Graph) -> list[str]:
    names = [*graph.output_names, *(next_name(value.name) for value in graph.updates)]
    if not names and (graph.has_effect or not noted_outputs(graph)):  # a check needs a tensor
        raise UnsupportedError("an ONNX model needs an output, and the graph has none")
    if not all([*names, *(value.name for value in graph.inputs)]):
        raise UnsupportedError("ONNX needs a name for every input and output, and one is empty")
    # In ONNX a name is a tensor, so only one value can go by it.
    named = {(value.name, value) for value in graph.inputs}
    named |= {
        (node.op.input, node.outputs[0]) for node in graph.nodes if isinstance(node.op, Overridable)
    }
    named |= set(zip(names, graph.results, strict=True))
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            raise UnsupportedError(f"ONNX cannot give two inputs or outputs the name {name!r}")
    return names


def _name_outputs(
    draft: Draft, names: dict[Term, str], output_names: Sequence[str], containers: Container[str]
) -> None:
    """An output that has the name of an input, or of an earlier output, is that tensor.

    The tensor in an optional leaves the name to the optional.
    """
    terms = {name: term for term, name in names.items()}
    for position, name in enumerate(output_names):
        if name not in containers:
            draft.outputs[position] = terms.setdefault(name, draft.outputs[position])
            names[draft.outputs[position]] = name


def _empty_model(opset: int) -> onnx.ModelProto:
    imports = [onnx.helper.make_opsetid("", opset)]
    version = max(onnx.helper.find_min_ir_version_for(imports), OVERRIDABLE_SINCE)
    return onnx.ModelProto(ir_version=version, opset_import=imports, producer_name="truefold")


def _little_endian(array: Array) -> bytes:
    if is_narrow(array.dtype):  # ONNX packs several elements into a byte
        return bytes(onnx.numpy_helper.from_array(array).raw_data)
    bits = array.view(f"u{array.itemsize}")
    return bits.astype(f"<u{array.itemsize}", copy=False).tobytes()


def _embed(weights: Weights) -> None:
    for tensor, array in weights:
        tensor.raw_data = _little_endian(array)


def _store(weights: Iterable[tuple[onnx.TensorProto, bytes]], path: Path) -> None:
    with path.open("wb") as file:
        for tensor, data in weights:
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            place = {"location": path.name, "offset": file.tell(), "length": len(data)}
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(data)
