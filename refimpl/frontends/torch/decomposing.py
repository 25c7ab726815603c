"""The rules with which PyTorch decomposes a program into the ops that we read.

PyTorch's rules give the right values for good data, but some lose what else the eager kernel does.
Wrappers put that back. A wrapper is `function(op, *arguments)`, and runs while PyTorch traces.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.utils._pytree import tree_map_only

from refimpl.frontends.torch import encoders
from refimpl.frontends.torch.checks import CHECKED
from refimpl.frontends.torch.converters import CONVERTERS, Wrapper, op_name, overloads

Rule = Callable[..., Any]

#: Ops that Core ATen keeps, though PyTorch has a rule that decomposes each into simpler ones.
_ALSO_DECOMPOSED = """
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d col2im _native_batch_norm_legit_functional
    tril_indices triu_indices
"""
#: Ops whose rules round a 16-bit float between their steps.
_ROUNDED_ONCE = """
    index_add _weight_norm_interface nll_loss_forward nll_loss2d_forward
    multi_margin_loss multilabel_margin_loss_forward
"""
_RUNNING: ContextVar[frozenset[Rule]] = ContextVar("running", default=frozenset())


def decompositions() -> dict[Any, Rule]:
    """PyTorch's own rules for reaching Core ATen, less those for ops that we convert whole."""
    others = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()]
    table = get_decompositions(others) | torch.export.default_decompositions().materialize()
    table = {
        op: rule for op, rule in table.items() if op_name(op) not in CONVERTERS
    } | encoders.RULES
    for names, wrapper in {**CHECKED, _ROUNDED_ONCE: _in_float32}.items():
        table |= {op: _wrapped(op, table.get(op), wrapper) for op in overloads(names)}
    return table


def draws_numbers(op: Any) -> bool:
    """Whether `op` is random. Attention is tagged so too, for a dropout that inference lacks."""
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()


def _in_float32(op: Any, *arguments: Any, **named: Any) -> Any:
    dtype = arguments[0].dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return op(*arguments, **named)

    def cast(old: torch.dtype, new: torch.dtype, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, tree)

    wide, wide_named = cast(dtype, torch.float32, (arguments, named))
    return cast(torch.float32, dtype, op(*wide, **wide_named))


def _wrapped(op: Any, inner: Rule | None, wrapper: Wrapper) -> Rule:
    """The wrapper's own call of `op` comes back to this rule, which then passes it on."""

    def rule(*arguments: Any, **named: Any) -> Any:
        if rule in _RUNNING.get():
            return inner(*arguments, **named) if inner else NotImplemented
        token = _RUNNING.set(_RUNNING.get() | {rule})
        try:
            return wrapper(op, *arguments, **named)
        finally:
            _RUNNING.reset(token)

    return rule
