"""Primitives with no operands."""

import zlib

import numpy as np

from refimpl.ir.dims import Dim
from refimpl.ir.op import Accuracy, Check, Pattern, Primitive
from refimpl.ir.types import INT64, Array, TensorType, type_of
from refimpl.locks import cached_property
from refimpl.loops.handlers import ops
from refimpl.loops.indices import Index
from refimpl.loops.operands import Scalar


class Source(Primitive, abstract=True):
    accuracy, pattern = Accuracy.EXACT, Pattern.VIEW


class Constant(Source):
    """A stored array. Constants are equal when their bits are, whatever their labels."""

    value: Array
    label: str = ""

    def __post_init__(self) -> None:
        # Graphs share constants, so an array that someone else could change is copied.
        if self.value.flags.writeable or not self.value.flags.c_contiguous:
            object.__setattr__(self, "value", self.value.copy())
            self.value.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Constant)
            and (self.value.dtype, self.value.shape) == (other.value.dtype, other.value.shape)
            and self.value.tobytes() == other.value.tobytes()
        )

    def __hash__(self) -> int:
        return self._checksum

    @cached_property
    def _checksum(self) -> int:
        return zlib.crc32(self.value.reshape(-1).view(np.uint8).data)

    def infer(self) -> TensorType:
        return type_of(self.value)

    def evaluate(self) -> Array:
        return self.value

    def lower(self, index: Index) -> Scalar:
        """A single element becomes a literal. Larger constants are buffers, and are not lowered."""
        return ops.constant(self.value.reshape(()), self.value.dtype)


class Iota(Source):
    """The int64 vector 0, 1, ..., length - 1."""

    length: Dim

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.length,))

    def conditions(self) -> list[Check]:
        return [Check(0, "<=", self.length, "the length is negative")]

    def evaluate(self) -> Array:
        return np.arange(self.infer().shape_at({})[0], dtype=INT64)

    def lower(self, index: Index) -> Scalar:
        return ops.index_expr(index[0])


class Size(Source):
    """A size, or an expression in sizes, as an int64 scalar."""

    value: Dim

    def infer(self) -> TensorType:
        return TensorType(INT64, ())

    def evaluate(self) -> Array:
        return np.array(self.value, INT64)

    def lower(self, index: Index) -> Scalar:
        return ops.index_expr(self.value)
