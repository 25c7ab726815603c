"""The backend of `torch.compile(model, backend="truefold")`.

PyTorch hands over a pure function in which weights are inputs like any other. Every call reads
them where they lie, so an update to one is never missed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
from refimpl.ir.types import BOOL, Array, Sizes, TensorType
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
    makers = [_output_maker(symbols, *pair) for pair in zip(results, traced, strict=True)]

    def run(arguments: list[Any]) -> list[Any]:
        arrays = list(map(_as_array, arguments))
        outputs, sizes = iter(program(*arrays)), bind_sizes(graph.inputs, arrays)
        return [make(outputs, sizes) for make in makers]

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
    return np.empty((max(argument, 0), max(-argument, 0), 0), BOOL)


def _output_maker(
    symbols: Symbols, result: Any, example: Any
) -> Callable[[Iterator[Array], Sizes], Any]:
    """How to get one output, given the arrays that the graph returns and its sizes."""
    if not isinstance(result, Tensor):
        return lambda arrays, sizes: substitute(result, sizes)
    if not isinstance(example, torch.Tensor):
        return lambda arrays, sizes: next(arrays).item()
    layout = [symbols.size_of(it) for it in (example.storage_offset(), *example.stride())]
    return lambda arrays, sizes: _laid_out(
        array_to_torch(next(arrays)), *(substitute(it, sizes) for it in layout)
    )


def _laid_out(tensor: torch.Tensor, offset: int, *strides: int) -> torch.Tensor:
    """`tensor` with the layout that was traced. PyTorch rebuilds views of inputs from it."""
    if (offset, strides) == (0, tensor.stride()):
        return tensor
    last = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    result = tensor.new_empty(offset + last + 1).as_strided(tensor.shape, strides, offset)
    array_from_torch(result)[...] = array_from_torch(tensor)
    return result
