"""The graph of a `torch.export` program: its weights, its state and the ranges of its sizes."""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec

from refimpl.composites.pairs import Pair
from refimpl.errors import InputError, UnsupportedError
from refimpl.frontends.torch.arrays import array_from_torch
from refimpl.frontends.torch.decomposing import decompositions
from refimpl.frontends.torch.guards import check_guards
from refimpl.frontends.torch.ranges import check_ranges, check_small_sizes
from refimpl.frontends.torch.reader import labelled_constant, read_module, require_supported
from refimpl.frontends.torch.recurrent import keeping_lengths
from refimpl.frontends.torch.sizes import Symbols
from refimpl.frontends.torch.storages import stride_from_bases
from refimpl.frontends.torch.strides import keep_eager_strides
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Expr
from refimpl.ir.graph import Graph, Value
from refimpl.ops.sources import Constant, Size
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def read_program(original: ExportedProgram, trust_small_sizes: bool) -> Graph:
    if not isinstance(original, ExportedProgram):
        raise InputError(
            f"expected an exported program, not {type(original).__name__}. "
            "Make one with torch.export.export(model, example_inputs)"
        )
    program = copy.copy(original)
    program._guards_code = []  # decomposing would run their text as Python
    if any(map(_can_tell_strides, program.graph.nodes)):
        program._graph_module = copy.deepcopy(program.graph_module)
        keep_eager_strides(program.graph_module)
    if any(map(_is_without_gradients, program.graph.nodes)):
        program._graph_module = copy.deepcopy(program.graph_module)
        _detach_blocks(program.graph_module)
    with warnings.catch_warnings(), keeping_lengths(program.graph):
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals
        program = program.run_decompositions(decompositions())
    require_supported(program.graph_module)
    stride_from_bases(program.graph_module)
    signature, builder, symbols = program.graph_signature, Builder(), Symbols()
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    for example in (x for x in examples if isinstance(x, torch.Tensor)):
        symbols.declare(example)
    written = {_target(it) for it in signature.output_specs if it.kind != OutputKind.USER_OUTPUT}
    names = [_target(spec) for spec in signature.input_specs]
    inputs = [
        _read_input(builder, symbols, program, spec, example, name in written)
        for name, spec, example in zip(names, signature.input_specs, examples, strict=True)
    ]
    check_ranges(builder, symbols, program)
    arguments = [x for (is_user, _), x in zip(names, inputs, strict=True) if is_user]
    check_guards(builder, original, arguments)

    outputs, updates = [], {}
    results = read_module(builder, symbols, program.graph_module, *inputs)
    if not trust_small_sizes:
        check_small_sizes(builder, symbols, original)
    if any(isinstance(result, Pair) for result in results):
        raise UnsupportedError("an output is complex. Return torch.view_as_real of it")
    for spec, result in zip(signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs += [] if result is None else [_as_value(builder, result)]
        elif _target(spec) in names:
            target = inputs[names.index(_target(spec))]
            updates[target.value] = result.astype(target.dtype).value
        else:
            raise UnsupportedError(f"an output of kind {spec.kind.name} is not supported")
    return remove_dead_code(builder.finish(tuple(outputs), updates))


def _can_tell_strides(node: torch.fx.Node) -> bool:
    """A write can, since strides decide whether a `reshape` before it was a view or a copy."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and (schema.is_mutable or "as_strided" in schema.name)


def _is_without_gradients(node: torch.fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled" and not node.args[0]


def _detach_blocks(module: torch.fx.GraphModule) -> None:
    """Decomposing forgets `torch.no_grad()`, so what such a block gives is detached instead."""
    graph = module.graph
    for result in [
        user for node in filter(_is_without_gradients, graph.nodes) for user in node.users
    ]:
        if isinstance(result.meta.get("val"), torch.Tensor):
            with graph.inserting_before(result):
                inner = graph.node_copy(result)
            result.target, result.args = torch.ops.aten.detach.default, (inner,)
    module.recompile()


def _target(spec: InputSpec | OutputSpec) -> tuple[bool, str]:
    """Whether `spec` is about an argument, and its name, which a buffer may have too."""
    is_user = spec.kind in (InputKind.USER_INPUT, OutputKind.USER_INPUT_MUTATION)
    return is_user, spec.target or spec.arg.name


def _read_input(
    builder: Builder,
    symbols: Symbols,
    program: ExportedProgram,
    spec: InputSpec,
    example: Any,
    is_written: bool,
) -> Any:
    if spec.kind in _WEIGHTS and spec.target:
        weights: Any = (
            program.state_dict if spec.target in program.state_dict else program.constants
        )
        if is_written:
            initial = array_from_torch(weights[spec.target])
            prefix = "self." if spec.target in program.graph_signature.user_inputs else ""
            return Tensor(builder, builder.state_input(prefix + spec.target, initial))
        return labelled_constant(builder, weights[spec.target], spec.target)
    if spec.kind != InputKind.USER_INPUT or isinstance(example, torch.SymInt):
        raise UnsupportedError(f"input {spec.arg.name!r} must be a tensor or a constant")
    if isinstance(example, torch.Tensor):
        return Tensor(builder, builder.input(spec.arg.name, symbols.type_of(example)))
    return example  # exporting has fixed its value


def _as_value(builder: Builder, result: Any) -> Value:
    if isinstance(result, Tensor):
        return result.value
    return builder.emit(Size(result) if isinstance(result, Expr) else Constant(np.array(result)))
