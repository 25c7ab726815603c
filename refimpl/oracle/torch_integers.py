"""Partial evaluation of a PyTorch specification, on the integers of the one call that is checked.

References for ragged batches and for experts steer Python by integer tensors, as in
`x[offsets[i] : offsets[i + 1]]` and `if (expert == i).any()`, which exporting alone cannot follow.
No rounding can change those integers, so Python may read them. Floats stay unknown.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from refimpl.errors import TraceError

#: The methods that hand a tensor's elements to Python.
_READS = {"item", "tolist", "equal", "is_nonzero", "__bool__", "__int__", "__index__", "__float__"}
#: These take a scalar tensor for a size, and read it where no mode can see that.
_FACTORIES = {"arange", "empty", "full", "ones", "zeros"}
_SIZED_METHODS = {"expand", "narrow", "pad", "repeat", "reshape", "split", "topk", "view"}
_SIZED_METHODS |= {"new_empty", "new_full", "new_ones", "new_zeros"}


@dataclass(frozen=True)
class _Known:
    #: It is held so that no other tensor takes its `id`.
    traced: torch.Tensor
    #: PyTorch's count of the writes to it. After another, the value is stale.
    version: int
    #: Computes the real tensor, which most programs never ask for.
    value: Callable[[], torch.Tensor]


class KnownIntegers(torch.overrides.TorchFunctionMode):
    """Traces every op as usual, and answers a read of what follows from integer inputs alone."""

    def __init__(self, inputs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """`inputs` pairs each traced tensor with its real one."""
        super().__init__()
        self._known: dict[int, _Known] = {}
        for traced, real in inputs:
            if _is_exact(real):
                self._remember(traced, real.clone)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not self._known:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if any(id(target) in self._known for target in _uncounted_writes(func, name, args)):
            self._known.clear()
        args = tree_map_only(slice, self._with_known_bounds, args)
        if name in _FACTORIES or name in _SIZED_METHODS:
            first = int(name in _SIZED_METHODS)
            args = (*args[:first], *tree_map(self._number, args[first:]))
        operands = tree_leaves((args, kwargs))
        if not all(map(self._is_known, operands)):
            return func(*args, **kwargs)
        known = tree_map_only(torch.Tensor, lambda x: self._known[id(x)], (args, kwargs))
        known = tree_map_only(np.ndarray, np.copy, known)  # it may change before it is needed
        evaluate = cache(partial(_evaluate, func, known))
        if name in _READS and all(map(_is_exact, operands)):
            return _untraced(evaluate)
        result = func(*args, **kwargs)
        if not all(map(self._is_known, operands)):  # it wrote in place, so aliases are now stale
            if "out" not in kwargs and isinstance(args[0], torch.Tensor):
                self._remember(args[0], cache(partial(_after_write, func, known)))
            return result
        tensors = _tensors(result)
        if all(map(_is_exact, tensors)) and any(_is_traced(n) for x in tensors for n in x.shape):
            # As after `nonzero`. The real result has a size that Python can branch on.
            result = tree_map_only(torch.Tensor, torch.clone, _untraced(evaluate))
        for position, tensor in enumerate(_tensors(result)):
            if id(tensor) not in self._known:
                self._remember(tensor, partial(_nth_tensor, evaluate, position))
        return result

    def _remember(self, traced: torch.Tensor, value: Callable[[], torch.Tensor]) -> None:
        if not traced.is_inference():  # which has no count of writes
            self._known[id(traced)] = _Known(traced, traced._version, value)

    def _is_known(self, operand: Any) -> bool:
        if isinstance(operand, torch.Tensor):
            known = self._known.get(id(operand))
            return known is not None and known.version == operand._version
        if isinstance(operand, torch.Generator):
            return False
        if isinstance(operand, slice):
            return not any(map(_is_traced, (operand.start, operand.stop, operand.step)))
        return not any(map(_is_traced, operand if isinstance(operand, torch.Size) else [operand]))

    def _with_known_bounds(self, bounds: slice) -> slice:
        return slice(*map(self._number, (bounds.start, bounds.stop, bounds.step)))

    def _number(self, size: Any) -> Any:
        """A size or a bound as a Python number, if it is a known tensor."""
        is_scalar = isinstance(size, torch.Tensor) and not size.ndim and _is_exact(size)
        if is_scalar and self._is_known(size):
            return _untraced(lambda: self._known[id(size)].value().item())
        return size


def _uncounted_writes(func: Any, name: str, args: Any) -> list[torch.Tensor]:
    """The tensors that may be written through this call, while their `_version` stays."""
    is_data = getattr(func, "__self__", None) is torch.Tensor.data
    is_foreach = name.startswith("_foreach_") and name.partition(".")[0].endswith("_")
    return _tensors(args[:1]) if is_data or is_foreach else []


def _real(known: Any) -> Any:
    return tree_map(lambda x: x.value() if isinstance(x, _Known) else x, known)


def _evaluate(func: Callable[..., Any], known: Any) -> Any:
    args, kwargs = _real(known)
    return func(*args, **kwargs)


def _after_write(func: Callable[..., Any], known: Any) -> torch.Tensor:
    """The first operand of an in-place op. Earlier values must stay as they were."""
    (target, *args), kwargs = _real(known)
    func(target := target.clone(), *args, **kwargs)
    return target


def _untraced(compute: Callable[[], Any]) -> Any:
    """PyTorch's tracing belongs to a thread, so another thread computes for real."""

    def unless_random() -> Any:
        before = torch.get_rng_state()
        result = compute()
        if not torch.equal(before, torch.get_rng_state()):
            raise TraceError("Python reads a random tensor. Draw it first, and pass it in")
        return result

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(unless_random).result()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _nth_tensor(evaluate: Callable[[], Any], position: int) -> torch.Tensor:
    return _tensors(evaluate())[position]


def _is_exact(operand: Any) -> bool:
    is_tensor = isinstance(operand, torch.Tensor)
    return not (is_tensor and (operand.is_floating_point() or operand.is_complex()))


def _is_traced(item: Any) -> bool:
    return isinstance(item, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
