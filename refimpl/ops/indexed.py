"""Primitives that read or replace chosen elements."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refimpl.errors import BadIndexError
from refimpl.ir.op import Accuracy, Check, Pattern, Primitive, require
from refimpl.ir.types import INT64, Array, TensorType, type_of
from refimpl.loops.handlers import ops
from refimpl.loops.indices import Index
from refimpl.loops.operands import Operand, Result, Scalar, Stage
from refimpl.ops.combining import combine, require_combiner
from refimpl.ops.movement import Strided


class Indexed(Primitive, abstract=True):
    """An op on `x[:, ..., :, i, j, ...]`: int64 arrays of one shape index the axes from `axis`."""

    axis: int
    accuracy = Accuracy.EXACT

    def selection_type(self, x: TensorType, indices: Sequence[TensorType]) -> TensorType:
        end = self.axis + len(indices)
        require(0 <= self.axis < end <= x.rank, f"{x} lacks {len(indices)} axes from {self.axis}")
        require(
            set(indices) == {TensorType(INT64, indices[0].shape)},
            f"indices must be int64 and of one shape, not {list(indices)}",
        )
        return TensorType(x.dtype, x.shape[: self.axis] + indices[0].shape + x.shape[end:])

    def checked_key(self, x: Array, indices: Sequence[Array]) -> Any:
        for index, size in zip(indices, x.shape[self.axis :], strict=False):
            bad = (index < -size) | (index >= size)
            if bad.any():
                raise BadIndexError.of(index[bad][0], size)
        return (slice(None),) * self.axis + tuple(indices)

    def position(self, index: Index, x: Operand, indices: Sequence[Operand]) -> Index:
        end = self.axis + len(indices[0].shape)
        chosen = [
            ops.indirect_indexing(operand[index[self.axis : end]], size)
            for operand, size in zip(indices, x.shape[self.axis :], strict=False)
        ]
        return (*index[: self.axis], *chosen, *index[end:])


class Gather(Indexed):
    """`x[:, ..., :, i, j, ...]`. A negative index counts from the end.

    An index outside its axis raises, unless the result is empty.
    """

    pattern = Pattern.GATHER

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return self.selection_type(x, indices)

    def evaluate(self, x: Array, *indices: Array) -> Array:
        if x.size == 0:
            shape = self.infer(type_of(x), *map(type_of, indices)).shape_at({})
            if 0 in shape:
                return np.empty(shape, x.dtype)
        return np.asarray(x[self.checked_key(x, indices)], x.dtype)

    def lower(self, index: Index, x: Operand, *indices: Operand) -> Scalar:
        return x[self.position(index, x, indices)]


class Scatter(Indexed):
    """x with `updates` combined into `x[:, ..., :, i, j, ...]`, one by one in row-major order.

    The kind is "set" (the last write wins), "add", "mul", "max" or "min". Indices are as in gather.
    """

    kind: str
    pattern = Pattern.STAGED

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        if self.kind != "set":
            require_combiner(self.kind, x)
        expected = self.selection_type(x, indices)
        require(updates == expected, f"the updates must be {expected}, not {updates}")
        return x

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Array:
        if updates.size == 0:
            return x
        # Flat and contiguous, since NumPy promises no order among repeats for other layouts.
        positions = np.ravel(np.arange(x.size).reshape(x.shape)[self.checked_key(x, indices)])

        def apply(ufunc: np.ufunc | None, x: Array, updates: Array) -> Array:
            result = x.flatten()
            (ufunc.at if ufunc else np.put)(result, positions, updates.ravel())
            return result.reshape(x.shape)

        if self.kind == "set":
            return apply(None, x, updates)
        return combine(self.kind, apply, x, updates)

    def lower(
        self, result: Result, x: Operand, updates: Operand, *indices: Operand
    ) -> Iterator[Stage]:
        def update(index: Index) -> None:
            result.store(self.position(index, x, indices), updates[index], self.kind)

        yield _copy(x, result)
        yield Stage(updates.shape, update)


class UpdateSlice(Strided):
    """x with the slice from `starts`, `steps` apart, replaced by `update`."""

    pattern = Pattern.STAGED

    def infer(self, x: TensorType, update: TensorType) -> TensorType:
        require(x.dtype == update.dtype, f"{update} cannot be written into {x}")
        self.require_fit(x, update.shape)
        return x

    def conditions(self, x: TensorType, update: TensorType) -> Iterator[Check]:
        return self.stays_inside(x, update.shape)

    def evaluate(self, x: Array, update: Array) -> Array:
        result = x.copy()
        self.part_of(result, update.shape)[...] = update
        return result

    def lower(self, result: Result, x: Operand, update: Operand) -> Iterator[Stage]:
        def overwrite(index: Index) -> None:
            result[self.position(index)] = update[index]

        yield _copy(x, result)
        yield Stage(update.shape, overwrite)


def _copy(x: Operand, result: Result) -> Stage:
    return Stage(x.shape, lambda index: result.store(index, x[index], None))
