"""From an ONNX model to a graph."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from refimpl.errors import InputError, LoadError, TruefoldError, UnsupportedError, locate
from refimpl.frontends.onnx import schemas
from refimpl.frontends.onnx.converters import (
    CONVERTERS,
    Item,
    NotKnownError,
    array_from_onnx,
    dtype_from_onnx,
)
from refimpl.frontends.onnx.custom import custom_schema
from refimpl.frontends.onnx.defaults import KnownByDefault, defaults_of, overridable
from refimpl.frontends.onnx.indexing import shaped
from refimpl.frontends.onnx.interface import (
    Updates,
    next_name,
    note_outputs,
    noted_updates,
    tensor_names,
)
from refimpl.frontends.onnx.metadata import read_metadata
from refimpl.frontends.onnx.nchwc import channel_block
from refimpl.frontends.onnx.provenance import Setting
from refimpl.frontends.onnx.randomness import next_keys
from refimpl.frontends.onnx.schemas import OLDEST_OPSET as OLDEST_OPSET
from refimpl.frontends.onnx.scopes import Scope, function_key, local_functions
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Symbol, substitute, symbols_in
from refimpl.ir.graph import Graph, Value
from refimpl.ir.types import Array, TensorType
from refimpl.ir.verify import verify
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor, constant

#: What a caller can fix of an input: its elements, its type, either for each tensor of a sequence,
#: or that it is an empty optional.
Given = Array | TensorType | tuple[Array | TensorType, ...] | None

#: What exporters write for a size that has no name. Two such sizes need not be equal.
_NO_NAME = ("", "?", "*", "-1", "None")


def read_model(
    model: onnx.ModelProto,
    given: Mapping[str, Given] | None = None,
    *,
    specialises: bool = False,
    cautious: bool = False,
) -> Graph:
    """The graph takes each tensor of the model's inputs whose elements are not `given`.

    The options are those of `Context`. A caller that `specialises` keeps to ONNX's interface, in
    which nothing is state.
    """
    require_supported(model)
    given, opsets, builder = given or {}, schemas.opsets_of(model), Builder()
    builder.metadata.update(read_metadata(model, max(opsets.get("", 0), OLDEST_OPSET)))
    updated = Updates() if specialises else noted_updates(model)
    arguments = _arguments(builder, model, given, updated.state)
    op_types = frozenset(node.op_type for node in model.graph.node)
    setting = Setting(opsets.get("", 0), builder.inputs, op_types)
    known = KnownByDefault(builder)
    scope = Scope(
        builder,
        known,
        local_functions(model),
        opsets,
        specialises=specialises,
        setting=setting,
        cautious=cautious,
    )
    scope = replace(scope, channel_block=channel_block(model))
    outputs = list(zip(model.graph.output, scope.read_graph(model.graph, arguments), strict=True))
    known.require_defaults()
    targets = [arguments[name] for name in (*updated.state, *updated.written)]
    updates = _take_updates(outputs, targets)
    updates |= next_keys(builder, [key for key in builder.state if key not in updates])
    builder.metadata.update(note_outputs(outputs))
    names = [name for info, result in outputs for name in tensor_names(info.name, result)]
    graph = builder.finish(tuple(_returned(result) for _, result in outputs), updates, names)
    return verify(remove_dead_code(graph))


def _arguments(
    builder: Builder, model: onnx.ModelProto, given: Mapping[str, Given], state: Container[str]
) -> dict[str, Any]:
    defaults, passed = defaults_of(model), {info.name for info in passed_inputs(model)}
    arguments = {}
    for info in model.graph.input:
        if (name := info.name) in given or name in passed:
            arguments[name] = _input(
                builder, name, given[name] if name in given else declared_type(info)
            )
        elif name in defaults and name in state:
            initial = array_from_onnx(defaults[name])
            arguments[name] = Tensor(builder, builder.state_input(name, initial))
        elif name in defaults:
            arguments[name] = overridable(builder, defaults[name])
    return arguments


def _take_updates(
    outputs: list[tuple[onnx.ValueInfoProto, Item]], targets: Sequence[Tensor]
) -> dict[Value, Value]:
    """The next values of these inputs, which are removed from the end of `outputs`."""
    by_output = {next_name(target.value.name): target for target in targets}
    updates = []
    for position, (info, result) in reversed(list(enumerate(outputs))):
        if target := by_output.pop(info.name, None):
            if not isinstance(result, Tensor):
                raise LoadError(f"output {info.name!r} is an input's next value, but no tensor")
            del outputs[position]
            updates.append((target.value, shaped(result, target.shape, "next value").value))
    return dict(reversed(updates))


def require_whole(model: onnx.ModelProto) -> None:
    if not isinstance(model, onnx.ModelProto):
        raise InputError(
            f"expected an onnx.ModelProto, not {type(model).__name__}. For a file, use refimpl.load"
        )
    if not model.opset_import or not model.graph.output:
        raise LoadError("this is not a whole ONNX model: it lacks an opset or outputs")


def require_supported(model: onnx.ModelProto) -> None:
    require_whole(model)
    if missing := unsupported_ops(model):
        listed = ", ".join(f"{name} ({count})" for name, count in missing.items())
        raise UnsupportedError(f"the model has unsupported ops: {listed}")


def _input(builder: Builder, name: str, given: Given) -> Any:
    if isinstance(given, tuple):
        return tuple(map(partial(_input, builder), tensor_names(name, given), given))
    if isinstance(given, np.ndarray):
        builder.source = name
        return constant(builder, given)
    return None if given is None else Tensor(builder, builder.input(name, given))


def _returned(item: Item) -> Any:
    if isinstance(item, tuple):
        return [tensor.value for tensor in item]
    return None if item is None else item.value


def passed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must pass, since they have no initializer."""
    stored = {initializer.name for initializer in model.graph.initializer}
    stored |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return [info for info in model.graph.input if info.name not in stored]


def input_types(model: onnx.ModelProto) -> dict[str, TensorType]:
    return {info.name: declared_type(info) for info in passed_inputs(model)}


def fixed_types(model: onnx.ModelProto, dims: Mapping[str, int]) -> dict[str, TensorType]:
    """The types of the inputs that have one of these sizes, with its value in its place."""
    if not dims:
        return {}
    require_supported(model)
    ranked = (info for info in passed_inputs(model) if info.type.tensor_type.HasField("shape"))
    types = {info.name: declared_type(info) for info in ranked}
    names = [size.name for size in symbols_in(*(dim for it in types.values() for dim in it.shape))]
    for name in sorted(dims.keys() - names):
        listed = ", ".join(names) or "all fixed"
        raise InputError(f"there is no size named {name!r}: the model's sizes are {listed}")
    values = {Symbol(name): size for name, size in dims.items()}
    return {
        name: TensorType(it.dtype, (substitute(dim, values) for dim in it.shape))
        for name, it in types.items()
        if not values.keys().isdisjoint(symbols_in(*it.shape))
    }


def declared_type(info: onnx.ValueInfoProto) -> TensorType:
    tensor = info.type.tensor_type
    try:
        if not tensor.HasField("shape"):
            raise NotKnownError("it must be a tensor of known rank", shapes=[info.name])
        shape = (
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else _size_name(dim.dim_param, f"{info.name}_{axis}")
            for axis, dim in enumerate(tensor.shape.dim)
        )
        return TensorType(dtype_from_onnx(tensor.elem_type), shape)
    except TruefoldError as error:
        locate(error, f"input {info.name!r}", "")
        raise


def _size_name(declared: str, otherwise: str) -> str:
    return otherwise if declared in _NO_NAME else declared


def unsupported_ops(model: onnx.ModelProto) -> dict[str, int]:
    """How often the model, or a function that it calls, uses each op that cannot be read."""
    nodes = (node for node in foreign_nodes(model) if not custom_schema(node))
    return dict(sorted(Counter(map(schemas.op_name, nodes)).items()))


def foreign_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes that neither a converter nor a function's body defines."""
    functions, called, opsets = local_functions(model), set(), schemas.opsets_of(model)
    pending = [(model.graph.node, opsets)]
    while pending:
        nodes, versions = pending.pop()
        for node in schemas.all_nodes(nodes):
            if (key := function_key(node)) not in functions:
                if schemas.op_name(node) not in CONVERTERS and not schemas.has_body(node, versions):
                    yield node
            elif key not in called:
                called.add(key)
                pending.append((functions[key].node, opsets | schemas.opsets_of(functions[key])))
