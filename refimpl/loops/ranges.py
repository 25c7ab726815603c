"""Value ranges: an interval that holds a value at every step, for all inputs and sizes.

Bounds checks are removed on the strength of these, so a range must hold on every backend. That is
why only exact ops have rules: a backend may round a transcendental or a float sum its own way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.ir.dims import Dim, Symbol, as_atom, atoms, bounds, never_negative
from refimpl.ir.op import Primitive
from refimpl.ir.types import BOOL, INT64, Array, DType, is_float
from refimpl.loops.dtypes import result_dtype
from refimpl.loops.indices import Indirect, Variable, steps_taken
from refimpl.loops.instructions import Buffer
from refimpl.loops.protocol import DefaultHandler, Variables, pointwise_record, split_call

#: Ops that are monotonic in each operand on either side of zero, unless they wrap around.
_MAY_WRAP = {"add", "sub", "mul", "neg", "abs"}
_MONOTONIC = {"div", "sqrt", "floor", "ceil", "trunc", "rint", "max", "min", "lt", "le", "not"}


@dataclass(frozen=True)
class ValueRange:
    """The values from `low` to `high`, where -0.0 is below 0.0, and NaN too if `maybe_nan`."""

    dtype: DType
    low: int | float
    high: int | float
    maybe_nan: bool = False
    #: A size that the value is below, for when `high` cannot say so because the size is symbolic.
    below: Dim | None = None

    @staticmethod
    def whole(dtype: DType) -> ValueRange:
        if is_float(dtype):
            return ValueRange(dtype, -math.inf, math.inf, maybe_nan=True)
        if dtype == BOOL:
            return ValueRange(dtype, 0, 1)
        return ValueRange(dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)

    @staticmethod
    def of(array: Array) -> ValueRange:
        """The narrowest range of the elements. With no numbers among them, the whole range."""
        if not is_float(array.dtype) and array.size:
            return ValueRange(array.dtype, int(array.min()), int(array.max()))
        elements = array.astype(np.float64).ravel().tolist()
        numbers = [element for element in elements if not math.isnan(element)]
        if not numbers:
            return ValueRange.whole(array.dtype)
        return ValueRange(array.dtype, *_ends(numbers), maybe_nan=len(numbers) < array.size)

    def __contains__(self, number: Any) -> bool:
        number = float(number) if is_float(self.dtype) else int(number)
        if number != number:
            return self.maybe_nan
        return _order(self.low) <= _order(number) <= _order(self.high)

    def __or__(self, other: ValueRange) -> ValueRange:
        low, high = _ends([self.low, self.high, other.low, other.high])
        below = self.below if self.below == other.below else None
        return ValueRange(self.dtype, low, high, self.maybe_nan or other.maybe_nan, below)

    def is_index_into(self, size: Dim) -> bool:
        """Whether -size <= value < size is proved."""
        is_below = never_negative(size - 1 - int(self.high)) or (
            self.below is not None and never_negative(size - self.below)
        )
        return is_below and never_negative(size + int(self.low))


class ValueRangeAnalysis(DefaultHandler):
    """Gives each value's range. `buffers` says what is known of the elements that are loaded."""

    def __init__(self, buffers: Mapping[Buffer, ValueRange] | None = None) -> None:
        self.buffers = buffers or {}

    def default(self, name: str, *arguments: Any) -> ValueRange:
        dtype = result_dtype(name, arguments)
        if pointwise_record(name):
            op, operands = split_call(name, arguments)
            if _is_monotonic(op, operands, dtype):
                return _at_landmarks(op, operands)
        return ValueRange.whole(dtype)

    def constant(self, value: Any, dtype: DType) -> ValueRange:
        return ValueRange.of(np.array(value, dtype))

    def index_expr(self, index: Dim) -> ValueRange:
        whole, atom, (low, high) = ValueRange.whole(INT64), as_atom(index), bounds(index)
        if isinstance(atom, Variable | Symbol):
            below = atom.extent if isinstance(atom, Variable) else None
            return ValueRange(INT64, 0, min(high, whole.high), below=below)
        if any(isinstance(atom, Indirect) for atom in atoms(index)):  # anything, under a false mask
            return whole
        return ValueRange(INT64, low, high) if _fit([low, high], INT64) else whole

    def load(self, buffer: Buffer, index: Dim, mask: Any = None) -> ValueRange:
        elements = self.buffers.get(buffer) or ValueRange.whole(buffer.dtype)
        return elements if mask is None else elements | self.constant(0, buffer.dtype)

    def store(
        self, buffer: Buffer, index: Dim, value: Any, combine: str | None = None
    ) -> ValueRange:
        """The range of what the store adds to the buffer's elements."""
        return ValueRange.whole(buffer.dtype) if combine in ("add", "mul") else value

    def indirect_indexing(self, value: Any, size: Dim, *_: Any, **__: Any) -> Dim:
        return Indirect(0).expr

    def reduction(self, kind: str, variables: Variables, value: Any) -> ValueRange:
        has_elements = all(never_negative(loop.extent - 1) for loop in variables)
        return value if kind in ("max", "min") and has_elements else ValueRange.whole(value.dtype)

    def arg_reduction(self, kind: str, variables: Variables, value: Any) -> ValueRange:
        return self.index_expr(steps_taken(variables))

    def sort(self, variable: Variable, value: Any) -> ValueRange:
        return self.index_expr(variable.expr)

    def select(self, condition: ValueRange, x: ValueRange, y: ValueRange) -> ValueRange:
        return x if condition.low else x | y if condition.high else y

    def and_(self, x: ValueRange, y: ValueRange) -> ValueRange:
        """Clearing bits of a number that is not negative can only bring it closer to zero."""
        limits = [operand.high for operand in (x, y) if operand.low >= 0]
        return ValueRange(x.dtype, 0, min(limits)) if limits else ValueRange.whole(x.dtype)

    def rem(self, x: ValueRange, y: ValueRange) -> ValueRange:
        if is_float(x.dtype):
            return ValueRange.whole(x.dtype)
        largest = max(-y.low, y.high, 1) - 1
        return ValueRange(x.dtype, max(min(x.low, 0), -largest), min(max(x.high, 0), largest))

    def min(self, x: ValueRange, y: ValueRange) -> ValueRange:
        return replace(self.default("min", x, y), below=y.below if x.below is None else x.below)


def _is_monotonic(op: Any, operands: tuple[ValueRange, ...], dtype: DType) -> bool:
    """Whether `op` takes its extremes, and any NaN, at the landmarks of its operands."""
    if op.name in _MAY_WRAP:
        corners = itertools.product(*((operand.low, operand.high) for operand in operands))
        exact = (type(op).function(*np.array(corner, object)[:, None])[0] for corner in corners)
        return is_float(dtype) or _fit(exact, dtype)
    if op.name == "cast":
        return is_float(dtype) or dtype == BOOL or _fit([operands[0].low, operands[0].high], dtype)
    if op.name in ("quot", "shr"):
        return operands[1].low >= (1 if op.name == "quot" else 0)
    return op.name in _MONOTONIC


def _at_landmarks(op: Primitive, operands: tuple[ValueRange, ...]) -> ValueRange:
    """The record's own arithmetic decides, so rounding, overflow and signed zeros come right."""
    with np.errstate(all="ignore"):
        return ValueRange.of(op.evaluate(*np.meshgrid(*map(_landmarks, operands))))


def _landmarks(values: ValueRange) -> Array:
    special = [-0.0, 0.0, math.nan] if is_float(values.dtype) else [0]
    inside = [number for number in special if number in values]
    return np.array([values.low, values.high, *inside], values.dtype)


def _fit(numbers: Iterable[int | float], integer: DType) -> bool:
    limits = np.iinfo(integer)
    return all(limits.min <= number <= limits.max for number in numbers)


def _ends(numbers: list[int | float]) -> tuple[int | float, int | float]:
    return min(numbers, key=_order), max(numbers, key=_order)


def _order(number: int | float) -> tuple[int | float, float]:
    return number, math.copysign(1, number)
