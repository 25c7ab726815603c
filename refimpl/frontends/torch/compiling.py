"""The backend of `torch.compile(model, backend="truefold")`.

PyTorch hands over a pure function in which weights are inputs like any other. Every call reads
them where they lie, so an update to one is never missed.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from refimpl.errors import InputError, UnsupportedError
from refimpl.frontends.torch.arrays import array_from_torch, array_to_torch
from refimpl.frontends.torch.reader import decompositions, read_module, require_supported
from refimpl.frontends.torch.sizes import Symbols
from refimpl.interpreter.arguments import bind_sizes
from refimpl.interpreter.backend import find_backend
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, substitute, symbol
from refimpl.ir.types import BOOL, Array, TensorType
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor

_DEFAULT_OPTIONS = {"backend": "fastpath", "threads": None}


def compile_module(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    for name in (options or {}).keys() - _DEFAULT_OPTIONS.keys():
        raise InputError(f"there is no option {name!r} (there are 'backend' and 'threads')")
    return aot_autograd(
        inference_compiler=partial(_compile_function, **{**_DEFAULT_OPTIONS, **(options or {})}),
        fw_compiler=_refuse_gradients,
        decompositions=decompositions(),
        keep_inference_input_mutations=False,
    )(module, examples)


def _refuse_gradients(module: GraphModule, examples: Sequence[Any]) -> Any:
    raise UnsupportedError(
        "truefold computes no gradients. Call the model under torch.no_grad() "
        "or torch.inference_mode()"
    )


def _compile_function(
    module: GraphModule, examples: Sequence[Any], *, backend: str, threads: int | None
) -> Callable[[list[Any]], list[Any]]:
    require_supported(module)
    builder, symbols = Builder(), Symbols()
    placeholders = {it.name: it.meta["val"] for it in module.graph.find_nodes(op="placeholder")}
    for example in (it for it in placeholders.values() if isinstance(it, torch.Tensor)):
        symbols.declare(example)
    inputs = [_read_input(builder, symbols, *it) for it in placeholders.items()]
    results = read_module(builder, symbols, module, *inputs)
    computed = tuple(it.value for it in results if isinstance(it, Tensor))
    graph = remove_dead_code(builder.finish(computed))
    program = find_backend(backend).compile(graph, threads)
    returned: Any = module.graph.output_node().args[0]
    traced = [it.meta["val"] if isinstance(it, torch.fx.Node) else it for it in returned]
    storages = _layouts_by_storage(symbols, traced)

    def run(arguments: list[Any]) -> list[Any]:
        arrays = list(map(_as_array, arguments))
        remaining, sizes = iter(program(*arrays)), bind_sizes(graph.inputs, arrays)
        outputs = [
            _from_array(next(remaining), it)
            if isinstance(ours, Tensor)
            else substitute(ours, sizes)
            for ours, it in zip(results, traced, strict=True)
        ]
        for layouts in storages:
            known = {at: [substitute(it, sizes) for it in layouts[at]] for at in layouts}
            _lay_out(outputs, known)
        return outputs

    vars(run)["_boxed_call"] = True  # PyTorch's mark for a function that takes one list
    return run


def _read_input(builder: Builder, symbols: Symbols, name: str, example: Any) -> Tensor | Dim:
    if isinstance(example, torch.Tensor):
        return Tensor(builder, builder.input(name, symbols.type_of(example)))
    # Only shapes carry sizes into a graph, and no size is negative. So an integer comes as the
    # difference between two axes of an empty array.
    above, below = symbol(f"{name}_above"), symbol(f"{name}_below")
    builder.input(name, TensorType(BOOL, (above, below, 0)))
    if isinstance(example, torch.SymInt) and example.node.expr.is_Symbol:
        symbols.setdefault(example.node.expr, above - below)
    return symbols.size_of(example)


def _as_array(argument: Any) -> Array:
    if isinstance(argument, torch.Tensor):
        return array_from_torch(argument)
    if abs(argument) > sys.maxsize:
        raise UnsupportedError(f"a dynamic integer must lie within ±{sys.maxsize}, not {argument}")
    return np.empty((max(argument, 0), max(-argument, 0), 0), BOOL)


def _from_array(array: Array, example: Any) -> Any:
    return array_to_torch(array) if isinstance(example, torch.Tensor) else array.item()


def _layouts_by_storage(symbols: Symbols, traced: Sequence[Any]) -> list[dict[int, list[Dim]]]:
    """For each storage, the offset and the strides of the outputs in it, by their positions."""
    storages: dict[torch.UntypedStorage, dict[int, list[Dim]]] = {}
    for position, example in enumerate(traced):
        if isinstance(example, torch.Tensor):
            layout = [symbols.size_of(it) for it in (example.storage_offset(), *example.stride())]
            storages.setdefault(example.untyped_storage(), {})[position] = layout
    return list(storages.values())


def _lay_out(outputs: list[Any], layouts: Mapping[int, list[int]]) -> None:
    """Move some outputs into one storage as they were traced, so that each sees writes to another.

    PyTorch also rebuilds views of inputs from these layouts.
    """
    first, *others = layouts
    if not others and layouts[first] == [0, *outputs[first].stride()]:
        return
    length = max(_bytes_spanned(outputs[at], *layouts[at]) for at in layouts)
    storage = torch.empty(length, dtype=torch.uint8).untyped_storage()
    for position, (offset, *strides) in layouts.items():
        tensor = outputs[position]
        outputs[position] = tensor.new_empty(0).set_(storage, offset, tensor.shape, strides)
        array_from_torch(outputs[position])[...] = array_from_torch(tensor)


def _bytes_spanned(tensor: torch.Tensor, offset: int, *strides: int) -> int:
    last = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    return (offset + last + 1) * tensor.element_size()
