"""The order in memory that NumPy gives to the axes of a new array.

Its rules differ from one function to the next, so NumPy is asked: the calls that made the array are
repeated on arrays with the same layouts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.memory import Storage
from refimpl.frontends.numpy.sizes import Size, as_size
from refimpl.frontends.numpy.tracer import Tracer, has_layout
from refimpl.ir.dims import substitute
from refimpl.ir.trees import flatten
from refimpl.ir.types import BOOL, Array, DType

UNKNOWN_LAYOUT = "only NumPy knows how it lays out this array"


def axis_order(array: Array) -> tuple[int, ...]:
    """From the axis with the longest stride to that with the shortest."""
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def laid_out_alike(*paths: Sequence[Any]) -> list[Any]:
    """One array for each variable, given those that it holds on each path. None is unbound."""
    columns = [[x for x in column if x is not None] for column in zip(*paths, strict=True)]
    if any(len(set(map(axis_order, column))) > 1 for column in columns):
        raise TraceError(UNKNOWN_LAYOUT)
    return [column[0] if column else None for column in columns]


def layout_of(array: Array, is_exact: bool) -> object:
    """Equal for arrays that give their results the same order, or if `is_exact`, the same views."""
    if array.flags.c_contiguous:
        return None
    if is_exact:
        return array.strides
    return axis_order(array), tuple(map(bool, array.strides)), may_overlap_itself(array)


def may_overlap_itself(array: Array) -> bool:
    """Whether two of its elements may be at one address, as in a sliding window."""
    span = array.itemsize
    for axis in reversed(axis_order(array)):
        stride, size = abs(array.strides[axis]), array.shape[axis]
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


class Layouts:
    """`strided` holds the real array behind each input that is not row-major."""

    def __init__(self, strided: Mapping[Storage, Array]) -> None:
        self._strided = strided
        self._examples: dict[int, Any] = {}

    def axis_order(self, array: Tracer) -> tuple[int, ...]:
        if _is_row_major(array):
            return tuple(range(array.parts[0].type.rank))
        try:
            with np.errstate(all="ignore"):
                return axis_order(self._example(array))
        except Exception as error:
            raise TraceError(UNKNOWN_LAYOUT) from error

    def _example(self, value: Any) -> Any:
        """`value`, with a real array or number in place of each traced one."""
        kind = type(value)
        if issubclass(kind, Size):
            return substitute(as_size(value), value.recording.sizes)
        if issubclass(kind, Tracer) and value.is_python_number:
            return value.__class__(0)
        if issubclass(kind, Tracer):
            self._make_examples(value)
            return self._examples[id(value)]
        if kind is slice:
            return slice(*self._example((value.start, value.stop, value.step)))
        if issubclass(kind, list | tuple):
            return (list if issubclass(kind, list) else tuple)(map(self._example, value))
        if kind is dict:
            return {name: self._example(item) for name, item in value.items()}
        return value

    def _make_examples(self, array: Tracer) -> None:
        """For `array` and what it was made from, which may be too long a chain to recurse over."""
        pending = [array]
        while pending:
            call = None if _is_row_major(pending[-1]) else pending[-1].made_by
            operands = flatten((call.args, call.kwargs))[0] if call else []
            missing = [
                operand
                for operand in operands
                if has_layout(operand) and id(operand) not in self._examples
            ]
            pending += missing
            if not missing and id(last := pending.pop()) not in self._examples:
                self._examples[id(last)] = self._array(last)

    def _array(self, array: Tracer) -> Any:
        memory, call = array.parts[0].view_of_memory, array.made_by
        if memory.parent is None and memory.storage in self._strided:
            return self._strided[memory.storage]
        if _is_row_major(array):
            sizes = (substitute(dim, array.recording.sizes) for dim in array.parts[0].type.shape)
            shape = [size if isinstance(size, int) else 2 for size in sizes]  # or data decides it
            return _blank(shape, array.dtype, range(len(shape)))
        if call is None:
            raise TraceError(UNKNOWN_LAYOUT)
        result = call.function(*self._example(call.args), **self._example(call.kwargs))
        result = result if call.position is None else result[call.position]
        is_view = call.base is not None
        return result if is_view else _blank(result.shape, result.dtype, axis_order(result))


def _is_row_major(array: Tracer) -> bool:
    return array.parts[0].view_of_memory.in_row_major_order


def _blank(shape: Sequence[int], dtype: DType, order: Sequence[int]) -> Array:
    """Zeros take no memory, and are in range as indices. A mask must select something."""
    make = np.ones if dtype == BOOL else np.zeros
    return make([shape[axis] for axis in order], dtype).transpose(np.argsort(order).tolist())
