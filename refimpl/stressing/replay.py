"""How a trial makes its tensors and its calls.

A saved test holds a copy of each of these that it needs, so they may use NumPy, `laid_out` and
each other, and nothing else. Their annotations are never evaluated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.oracle.layouts import laid_out


def placed(array: np.ndarray, layout: str, order: Sequence[int]) -> np.ndarray:
    """A copy in this layout, with its axes in this order in memory, the outermost first."""
    inner = array.transpose(order)
    return (laid_out(inner, layout) if layout else inner.copy()).transpose(np.argsort(order))


def on_torch(view: np.ndarray, device: str) -> Any:
    """A tensor with the strides and the offset of `view`, on a copy of all the memory around it."""
    import torch

    memory = view
    while isinstance(memory.base, np.ndarray):
        memory = memory.base
    storage = torch.tensor(memory.reshape(-1).view("uint8"), device=device)
    strides = [stride // view.itemsize for stride in view.strides]
    offset = (view.ctypes.data - memory.ctypes.data) // view.itemsize
    return storage.view(getattr(torch, view.dtype.name)).as_strided(view.shape, strides, offset)


def with_strided_cotangents(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, whose backward pass gets cotangents that are not contiguous, as after a `cat`."""
    from torch.utils._pytree import tree_leaves

    def strided(cotangent: Any) -> Any:
        return cotangent.new_full((*cotangent.shape, 2), np.nan)[..., 0].copy_(cotangent)

    def hooked(*inputs: Any) -> Any:
        results = run(*inputs)
        for result in tree_leaves(results):
            if getattr(result, "grad_fn", None):
                result.register_hook(strided)
        return results

    return hooked


def after_a_call(run: Callable[..., Any], others: Callable[[], list[Any]]) -> Callable[..., Any]:
    """`run`, when it has just been called on other inputs."""

    def repeated(*inputs: Any) -> Any:
        run(*others())
        return run(*inputs)

    return repeated


def before_a_call(run: Callable[..., Any], others: Callable[[], list[Any]]) -> Callable[..., Any]:
    """`run`, whose results are read only after it has been called on other inputs."""

    def repeated(*inputs: Any) -> Any:
        results = run(*inputs)
        run(*others())
        return results

    return repeated


def on_used_storage(
    run: Callable[..., Any], others: Callable[[], list[Any]], written: Sequence[int]
) -> Callable[..., Any]:
    """`run`, on tensors that it has just been called on, and that have new values since."""

    def repeated(*inputs: Any) -> Any:
        storage = others()
        run(*storage)
        for old, new in zip(storage, inputs, strict=True):
            if getattr(old, "ndim", 0):
                old[...] = new
        results = run(*storage)
        for at in written:
            inputs[at][...] = storage[at]
        return results

    return repeated
