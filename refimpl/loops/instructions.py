"""The instructions of a kernel, in SSA form: one typed record for each op of `protocol.py`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from refimpl.ir.dims import Dim, atoms
from refimpl.ir.types import DType
from refimpl.locks import cached_property
from refimpl.loops.indices import Indirect, Variable, deepest


@dataclass(frozen=True)
class Buffer:
    """A flat array that the kernel takes as its parameter `number`."""

    number: int
    dtype: DType

    def __repr__(self) -> str:
        return f"buf{self.number}"


@dataclass(frozen=True)
class Temp:
    """The result of instruction `number`, and the loop variables that it changes with."""

    number: int
    dtype: DType
    variables: frozenset[Variable]

    @property
    def loop_level(self) -> Variable | None:
        """The outermost loop in which the value can be computed."""
        return deepest(self.variables)


@dataclass(frozen=True)
class Bits:
    """A constant, compared by its bits, so that 0.0 is not -0.0 and NaN is NaN."""

    data: bytes
    dtype: DType

    @classmethod
    def of(cls, value: Any, dtype: DType) -> Bits:
        return cls(np.array(value, dtype).tobytes(), dtype)

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


@dataclass(frozen=True)
class Instruction:
    """One call to a handler. The fields after `result` are its arguments, in order."""

    result: Temp
    #: The handler's method.
    method: ClassVar[str]

    @property
    def op(self) -> str:
        return self.method

    @cached_property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self)[1:])

    @property
    def indices(self) -> tuple[Dim, ...]:
        return ()

    @property
    def loops(self) -> tuple[Variable, ...]:
        """The variables that a reduction, dot, scan or sort runs over."""
        return ()

    @cached_property
    def uses(self) -> tuple[int, ...]:
        """The numbers of the instructions whose results this one needs."""
        parts = [*self.arguments, *(atom for index in self.indices for atom in atoms(index))]
        return tuple(part.number for part in parts if isinstance(part, Temp | Indirect))


@dataclass(frozen=True)
class Constant(Instruction):
    bits: Bits
    dtype: DType
    method = "constant"


@dataclass(frozen=True)
class IndexExpr(Instruction):
    index: Dim
    method = "index_expr"

    @property
    def indices(self) -> tuple[Dim, ...]:
        return (self.index,)


@dataclass(frozen=True)
class Access(Instruction):
    buffer: Buffer
    index: Dim

    @property
    def indices(self) -> tuple[Dim, ...]:
        return (self.index,)


@dataclass(frozen=True)
class Load(Access):
    mask: Temp | None
    method = "load"


@dataclass(frozen=True)
class Store(Access):
    value: Temp
    combine: str | None
    method = "store"


@dataclass(frozen=True)
class IndirectIndexing(Instruction):
    value: Temp
    size: Dim
    mask: Temp | None
    check: bool
    wrap_neg: bool
    method = "indirect_indexing"

    @property
    def indices(self) -> tuple[Dim, ...]:
        return (self.size,)


@dataclass(frozen=True)
class Fold(Instruction):
    """A reduction of either kind, to a value or to a position."""

    kind: str
    variables: tuple[Variable, ...]
    value: Temp

    @property
    def loops(self) -> tuple[Variable, ...]:
        return self.variables


@dataclass(frozen=True)
class Reduction(Fold):
    method = "reduction"


@dataclass(frozen=True)
class ArgReduction(Fold):
    method = "arg_reduction"


@dataclass(frozen=True)
class Dot(Instruction):
    variables: tuple[Variable, ...]
    left: Temp
    right: Temp
    method = "dot"

    @property
    def loops(self) -> tuple[Variable, ...]:
        return self.variables


@dataclass(frozen=True)
class Scan(Instruction):
    kind: str
    variable: Variable
    value: Temp
    method = "scan"

    @property
    def loops(self) -> tuple[Variable, ...]:
        return (self.variable,)


@dataclass(frozen=True)
class Sort(Instruction):
    variable: Variable
    value: Temp
    method = "sort"

    @property
    def loops(self) -> tuple[Variable, ...]:
        return (self.variable,)


@dataclass(frozen=True)
class Pointwise(Instruction):
    """Any pointwise primitive. Only a cast and a bitcast have an attribute, which is the dtype."""

    name: str
    operands: tuple[Temp, ...]
    attributes: tuple[Any, ...]

    @property
    def op(self) -> str:
        return self.name

    @cached_property
    def arguments(self) -> tuple[Any, ...]:
        return *self.operands, *self.attributes


#: The instructions that give one result for a whole loop.
REDUCTIONS = (Reduction, ArgReduction, Dot)
_BY_METHOD = {
    record.method: record
    for record in (Constant, IndexExpr, Load, Store, IndirectIndexing, *REDUCTIONS, Scan, Sort)
}


def instruction_for(name: str, arguments: tuple[Any, ...], result: Temp) -> Instruction:
    """The record of a call to a handler."""
    if name in _BY_METHOD:
        return _BY_METHOD[name](result, *arguments)
    operands = tuple(argument for argument in arguments if isinstance(argument, Temp))
    return Pointwise(result, name, operands, arguments[len(operands) :])
