"""Our meaning of the ops whose corners PyTorch leaves open or defines otherwise.

Generated source holds a copy of each of these that it calls, so they may use `torch` and each
other, and nothing else. Their annotations are never evaluated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def ordered_zeros(extreme: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """A maximum or a minimum in which -0.0 is below 0.0."""
    result = extreme(*operands)
    signs = extreme(*(torch.ones_like(x).copysign(x) for x in operands))
    return torch.where(result == 0, result.copysign(signs), result)


def reduce_extreme(x: Tensor, kind: str, axes: list[int], identity: Any) -> Tensor:
    """amax or amin, which refuse an empty axis."""
    if x.numel() == 0:
        return x.new_full([1 if at in axes else size for at, size in enumerate(x.shape)], identity)
    return x.amax(axes, keepdim=True) if kind == "max" else x.amin(axes, keepdim=True)


def running_sum(x: Tensor, axis: int) -> Tensor:
    """cumsum starts from 0.0, and so loses the sign of a leading run of -0.0."""
    is_past_run = ((x != 0) | ~x.signbit()).cumsum(axis) > 0
    return torch.where(is_past_run, x.cumsum(axis), x)


def to_half(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds once. `to` passes through float32, so an inexact float32 is first made odd."""
    if x.dtype in (torch.int64, torch.uint64):  # and so is an inexact float64
        odd = torch.where(x.long() & 2047 != 0, x.long() & -2048 | 2048, x.long())
        x = torch.where(x.double().abs() < 2.0**53, x.double(), odd.to(x.dtype).double())
    x = x.double()
    near = x.float()
    toward_zero = near.view(torch.int32) - (near.double().abs() > x.abs()).int()
    return (toward_zero | (near.double() != x).int()).view(torch.float32).to(dtype)


def round_to(x: Tensor, dropped: int, rounding: str, subnormals: str) -> Tensor:
    """A float32 without its lowest `dropped` bits."""
    if subnormals == "flush":
        x = torch.where(x.abs() < 2.0**-126, torch.zeros_like(x).copysign(x), x)
    bits = x.view(torch.int32)
    if rounding != "truncate":
        carry = (bits >> dropped) & 1 if rounding == "even" else 1
        bits = bits + (carry + 2 ** (dropped - 1) - 1)
    return torch.where(x.isnan(), x, (bits & -(2**dropped)).view(torch.float32))


def gather(x: Tensor, axis: int, *indices: Tensor) -> Tensor:
    """Indexing, which would read a scalar index as a number, and refuse any into an empty axis."""
    shape = (*x.shape[:axis], *indices[0].shape, *x.shape[axis + len(indices) :])
    if x.numel() == 0 and any(size == 0 for size in shape):
        return x.new_empty(shape)
    return x[(slice(None),) * axis + tuple(index[None] for index in indices)].squeeze(axis)


def scatter(x: Tensor, updates: Tensor, axis: int, kind: str, *indices: Tensor) -> Tensor:
    """Repeated indices are all combined, or, if the kind is "set", the last of them wins."""
    if updates.numel() == 0:
        return x
    places = gather(torch.arange(x.numel()).reshape(x.shape), axis, *indices).flatten()
    if kind != "set":
        return x.flatten().scatter_reduce(0, places, updates.flatten(), kind).reshape(x.shape)
    turns = torch.arange(places.numel())
    last = torch.full([x.numel()], -1).scatter_reduce(0, places, turns, "amax").reshape(x.shape)
    return torch.where(last >= 0, gather(updates.flatten(), 0, last), x)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """A mask hides a NaN or an infinity in a score. PyTorch adds its mask, and so gets NaN."""
    fused = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
    if not torch.compiler.is_compiling() and not fused.isnan().any():
        return fused
    seen = options.get("attn_mask")
    if seen is None:
        seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
    if options.get("enable_gqa"):
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
    scores = q @ k.mT * options["scale"]
    leaks = (~seen & ~(scores < torch.inf)).any(-1, keepdim=True)
    scores = torch.where(seen, scores, -torch.inf)
    weights = torch.where((scores == -torch.inf).all(-1, keepdim=True), 0, scores.softmax(-1))
    return torch.where(leaks, (weights @ v).to(fused.dtype), fused)


def update_slice(x: Tensor, update: Tensor, *key: slice) -> Tensor:
    result = x.clone()
    result[key] = update
    return result


def fresh(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Compiled control flow allows no aliases, and needs the same strides on every path."""
    return tuple(x.flatten().clone().view(x.shape) for x in tensors)


def cond(
    then: Callable[..., Any], otherwise: Callable[..., Any], truth: Tensor, *operands: Tensor
) -> Any:
    if not torch.compiler.is_compiling():
        return (then if truth else otherwise)(*operands)
    return torch.cond(
        truth, lambda *xs: fresh(then(*xs)), lambda *xs: fresh(otherwise(*xs)), fresh(operands)
    )


def while_loop(
    condition: Callable[..., Any], body: Callable[..., Any], count: int, *operands: Tensor
) -> Any:
    """The first `count` operands are carried."""
    carried, fixed = fresh(operands[:count]), fresh(operands[count:])
    if not torch.compiler.is_compiling():
        while condition(*carried, *fixed)[0]:
            carried = body(*carried, *fixed)
        return carried
    return torch.while_loop(  # type: ignore[no-untyped-call]
        lambda *xs: condition(*xs, *fixed)[0].clone(), lambda *xs: fresh(body(*xs, *fixed)), carried
    )


def scan(
    body: Callable[..., Any], count: int, end: int, empty: Sequence[Tensor], *operands: Tensor
) -> Any:
    """`count` operands are carried, and those up to `end` scanned. No steps stack to `empty`."""
    carried, steps = operands[:count], []
    for step in range(len(operands[count])):
        results = body(*carried, *(x[step] for x in operands[count:end]), *operands[end:])
        carried = results[:count]
        steps.append(results[count:])
    return *carried, *([torch.stack(rows) for rows in zip(*steps, strict=True)] if steps else empty)
