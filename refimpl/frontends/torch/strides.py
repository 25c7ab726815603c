"""Giving each result in a traced graph the strides that eager PyTorch gives it.

Tracing predicts strides by rules that imitate the kernels, and some of them, or of the
decompositions, predict wrongly. Programs can tell, through `view`, `reshape` and `as_strided`. So
where a layout is in doubt the kernel itself is asked, once, with stand-ins for its operands.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

#: Where PyTorch's functions of tensors are defined.
_PACKAGES = {"_operator", "torch", "torch.functional", "torch.nn.functional", "torch._tensor"}
_PACKAGES |= {f"torch._C.{name}" for name in ("_linalg", "_nn", "_special")}
_KEPT_FACTS = "example_value", "val", "stack_trace", "nn_module_stack"


@dataclass(frozen=True)
class _Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        axes = range(len(self.shape))
        return sorted(axes, key=lambda axis: (-self.strides[axis], self.shape[axis] == 1))

    def is_row_major(self) -> bool:
        return self.strides == torch.empty(self.shape, device="meta").stride()

    def stand_in(self) -> torch.Tensor:
        """Ones make good divisors, and good indices too, unless the axis has a single element."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return torch.ones(max(reach + 1, 0), dtype=self.dtype).as_strided(self.shape, self.strides)


def keep_eager_strides(module: GraphModule) -> None:
    """Follow each op that makes tensors with a step that puts their axes in eager's order."""
    described: dict[Node, Any] = {}
    answers: dict[str, Any] = {}
    for node in list(module.graph.nodes):
        example = _example(node)
        described[node] = tree_map(_describe, example)
        if not _is_pytorchs(node) or not _leaves(described[node], _Layout):
            continue
        arguments = map_arg((node.args, node.kwargs), described.__getitem__)
        if not all(map(_Layout.is_row_major, _leaves([arguments, described[node]], _Layout))):
            question = repr((node.target, arguments))
            if question not in answers:
                answers[question] = _ask_kernel(node, arguments)
            described[node] = answers[question] or described[node]
        if _storages([node]).isdisjoint(_storages(node.all_input_nodes)):
            step = _insert_after(node, [it.order() for it in _leaves(described[node], _Layout)])
            described[step] = described[node]
    module.recompile()


def _example(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))  # Dynamo's name, and export's


def _is_pytorchs(node: Node) -> bool:
    """Anything else may have an effect, so it must not run on stand-ins."""
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    package = getattr(node.target, "__module__", None) or ""
    return node.op == "call_method" or package in _PACKAGES


def _describe(leaf: Any) -> Any:
    """A tensor's layout or a number's value in the traced call, or None if it depends on data."""
    if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
        return leaf.node.hint if isinstance(leaf.node.hint, int | float) else None
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if not _is_plain(leaf):
        return None
    shape, strides = (tuple(map(_describe, sizes)) for sizes in (leaf.shape, leaf.stride()))
    return None if None in shape + strides else _Layout(leaf.dtype, shape, strides)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether strides describe it. They do not if it wraps others, as under `vmap`."""
    wraps = is_traceable_wrapper_subclass(tensor) or is_functorch_wrapped_tensor(tensor)
    return tensor.layout == torch.strided and not tensor.is_nested and not wraps


def _leaves(tree: Any, kind: type) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, kind)]


def _storages(nodes: list[Node]) -> set[torch.UntypedStorage]:
    tensors = _leaves([_example(node) for node in nodes], torch.Tensor)
    return {tensor.untyped_storage() for tensor in tensors if _is_plain(tensor)}


def _ask_kernel(node: Node, arguments: Any) -> Any:
    """The layouts of the real results, or None if the op refuses the stand-ins."""
    is_method = isinstance(node.target, str)
    function: Any = getattr(torch.Tensor, str(node.target)) if is_method else node.target
    try:
        positional, named = tree_map_only(_Layout, _Layout.stand_in, arguments)
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            return tree_map(_describe, function(*positional, **named))
    except Exception:
        return None


def _insert_after(node: Node, orders: list[list[int]]) -> Node:
    with node.graph.inserting_after(node):
        step = node.graph.call_function(_in_orders, (node, orders))
    node.replace_all_uses_with(step, lambda user: user is not step)
    step.meta = {key: node.meta[key] for key in _KEPT_FACTS if key in node.meta}
    return step


def _in_orders(results: Any, orders: list[list[int]]) -> Any:
    remaining = iter(orders)

    def in_order(tensor: torch.Tensor) -> torch.Tensor:
        layout = _describe(tensor)
        order = next(remaining) if layout else None
        # An op such as `unsqueeze_` may have given the example another rank since.
        if not order or order == layout.order() or len(order) != tensor.ndim:
            return tensor
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)

    return tree_map_only(torch.Tensor, in_order, results)
