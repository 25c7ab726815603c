"""What a lowering is given: operands to read by index, and for a staged op, a result to write."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from refimpl.ir.types import DType, Shape
from refimpl.loops.indices import Index

#: One element, in whatever form the installed handler gives it.
Scalar: TypeAlias = Any


@dataclass(frozen=True)
class Operand:
    """`x[index]` is a load or, if the producer is fused in, the calls that compute the element."""

    dtype: DType
    shape: Shape
    read: Callable[[Index], Scalar]

    def __getitem__(self, index: Index) -> Scalar:
        return self.read(index)

    __iter__ = None  # or Python would read elements 0, 1, 2 and so on, for ever


@dataclass(frozen=True)
class Result:
    """`store(index, value, combine)` writes an element of the result."""

    shape: Shape
    store: Callable[[Index, Scalar, str | None], None]

    def __setitem__(self, index: Index, value: Scalar) -> None:
        self.store(index, value, None)


@dataclass(frozen=True)
class Stage:
    """One kernel's worth of a lowering: `body` runs for every index in `shape`."""

    shape: Shape
    body: Callable[[Index], None]
    #: Stages that together do the same, each with plain stores of one operand.
    parts: tuple["Stage", ...] = ()
