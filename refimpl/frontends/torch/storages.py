"""Where the tensors of a compiled call lie in memory, of which a graph knows nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._guards import TracingContext
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from refimpl.errors import UnsupportedError
from refimpl.frontends.torch.arrays import borrowed_array
from refimpl.frontends.torch.converters import by_name
from refimpl.frontends.torch.sizes import Symbols
from refimpl.ir.dims import Dim, substitute
from refimpl.ir.types import Shape, Sizes

aten = torch.ops.aten


@dataclass(frozen=True)
class InputView:
    """A view of an argument's storage. PyTorch does not retrace when an argument's offset changes,
    so the view's own is counted from there, in bytes."""

    position: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    shift: Dim

    def of(self, arguments: Sequence[Any], sizes: Sizes) -> torch.Tensor:
        base = arguments[self.position]
        shape, strides = (
            [substitute(dim, sizes) for dim in dims] for dims in (self.shape, self.strides)
        )
        start = _first_byte(base) + substitute(self.shift, sizes)
        if base.dtype != self.dtype:
            base = base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage())
        view: torch.Tensor = base.as_strided(shape, strides, start // self.dtype.itemsize)
        return view


def input_view(symbols: Symbols, node: Any) -> InputView | None:
    """What `node` is, if it is a tensor that only views of an argument lead to."""
    example = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(example, torch.Tensor):
        return None
    if (node := _base(node)).op != "placeholder":
        return None
    shape, strides = (tuple(map(symbols.size_of, it)) for it in (example.shape, example.stride()))
    shift = symbols.size_of(_first_byte(example) - _first_byte(node.meta["val"]))
    position = node.graph.find_nodes(op="placeholder").index(node)
    return InputView(position, example.dtype, shape, strides, shift)


def _base(node: Node) -> Node:
    """The first tensor in the chain of views that leads to `node`."""
    base, storage = node, node.meta["val"].untyped_storage()
    while node.all_input_nodes and _holds(node.all_input_nodes[0], storage):
        node = node.all_input_nodes[0]
        base = node if isinstance(node.meta["val"], torch.Tensor) else base
    return base


def stride_from_bases(module: GraphModule) -> None:
    """`as_strided` of a view sees all of the storage, so give it the tensor that fills that."""
    for node in module.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if (base := _base(node)) is not node and not is_reinterpreted(node):
            node.update_arg(0, base)


def is_reinterpreted(node: Node) -> bool:
    return bool(_base(node).meta["val"].dtype != node.meta["val"].dtype)


def _holds(node: Node, storage: torch.UntypedStorage) -> bool:
    examples = tree_leaves(node.meta.get("val"))
    return any(
        isinstance(example, torch.Tensor) and example.untyped_storage() is storage
        for example in examples
    )


def _first_byte(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def take_out_windows(module: GraphModule, symbols: Symbols) -> dict[Node, InputView]:
    """`as_strided` of an argument can see all of its storage, so each becomes one more input."""
    graph, windows = module.graph, {}
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if view := input_view(symbols, node):
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                window = graph.placeholder(f"{node.name}_window")
            node.replace_all_uses_with(window, propagate_meta=True)
            graph.erase_node(node)
            windows[window] = view
    return windows


def is_strided(node: Node) -> bool:
    return node.target in (aten.as_strided.default, aten.as_strided_scatter.default)


def _names_an_offset(node: Any) -> bool:
    """Such an offset counts from the start of the storage, not of the operand."""
    return by_name(node.target._schema, node.args, node.kwargs).get("storage_offset") is not None


def guard_offsets(dynamos: GraphModule, functional: GraphModule) -> None:
    """Have Dynamo trace again for an argument that starts elsewhere, if the program can tell."""
    if any(map(_names_an_offset, filter(is_strided, functional.graph.nodes))):
        for node in dynamos.graph.find_nodes(op="placeholder"):
            if isinstance(node.meta["example_value"], torch.Tensor):
                source = vars(node)["_dynamo_source"]
                offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
                install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def require_whole_when_written(module: GraphModule) -> None:
    """PyTorch gives a written argument a new, dense storage, so `as_strided` would go astray."""
    strided = [  # less the windows, which read the argument itself
        node for node in module.graph.nodes if is_strided(node) and _base(node).op != "placeholder"
    ]
    facts = TracingContext.get().fw_metadata
    if not strided or not facts:
        return
    for node, fact in zip(
        module.graph.find_nodes(op="placeholder"), facts.input_info, strict=False
    ):
        if fact.mutates_data:
            example = node.meta["val"]
            is_shifted = any(map(_names_an_offset, strided)) and example.storage_offset() != 0
            if is_shifted or not is_non_overlapping_and_dense_or_false(example):
                raise UnsupportedError(
                    "as_strided cannot follow a write to an argument that is part of another "
                    "tensor. Pass a clone"
                )


def layouts_by_storage(symbols: Symbols, traced: Sequence[Any]) -> list[dict[int, list[Dim]]]:
    """For each storage, the offset and the strides of the outputs in it, by their positions."""
    storages: dict[torch.UntypedStorage, dict[int, list[Dim]]] = {}
    for position, example in enumerate(traced):
        if isinstance(example, torch.Tensor):
            layout = [symbols.size_of(it) for it in (example.storage_offset(), *example.stride())]
            storages.setdefault(example.untyped_storage(), {})[position] = layout
    return list(storages.values())


def lay_out(outputs: list[Any], layouts: Mapping[int, list[int]]) -> None:
    """Copy outputs into one storage as they were traced, so that each sees writes to another.

    Even a lone one is copied, since PyTorch cannot resize a tensor in memory that is not its own.
    """
    first, *others = layouts
    if not others and layouts[first] == [0, *outputs[first].stride()]:
        outputs[first] = outputs[first].clone()
        return
    length = max(_bytes_spanned(outputs[at], *layouts[at]) for at in layouts)
    storage = torch.empty(length, dtype=torch.uint8).untyped_storage()
    for position, (offset, *strides) in layouts.items():
        tensor = outputs[position]
        outputs[position] = tensor.new_empty(0).set_(storage, offset, tensor.shape, strides)
        borrowed_array(outputs[position])[...] = borrowed_array(tensor)


def _bytes_spanned(tensor: torch.Tensor, offset: int, *strides: int) -> int:
    last = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    return (offset + last + 1) * tensor.element_size()
