"""The handler that records a lowering into a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.ir.dims import Dim, Expr
from refimpl.ir.op import Primitive, python_name
from refimpl.ir.types import BOOL, INT64, DType, TensorType
from refimpl.loops.handlers import PointwiseByRecord
from refimpl.loops.indices import Indirect, Variable, variables_in
from refimpl.loops.kernel import Bits, Buffer, Instruction, Kernel, Temp


class Recorder(PointwiseByRecord):
    """Collects instructions. A call that repeats an earlier one returns the earlier result.

    That is safe because no kernel loads from a buffer that it stores to.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        #: The condition of the enclosing `masked` calls.
        self.mask: Temp | None = None
        self._seen: dict[tuple[Any, ...], Temp] = {}

    def finish(self, variables: tuple[Variable, ...], buffers: tuple[Buffer, ...]) -> Kernel:
        return Kernel(variables, buffers, tuple(self.instructions))

    def constant(self, value: Any, dtype: DType) -> Temp:
        return self._record("constant", dtype, Bits(np.array(value, dtype).tobytes(), dtype), dtype)

    def index_expr(self, index: Dim) -> Temp:
        return self._record("index_expr", INT64, index)

    def load(self, buffer: Buffer, index: Dim, mask: Temp | None = None) -> Temp:
        return self._record("load", buffer.dtype, buffer, index, mask or self.mask)

    def store(self, buffer: Buffer, index: Dim, value: Temp, combine: str | None = None) -> None:
        self._record("store", BOOL, buffer, index, value, combine)

    def indirect_indexing(self, value: Temp, size: Dim, mask: Temp | None = None) -> Dim:
        temp = self._record("indirect_indexing", INT64, value, size, mask or self.mask)
        return Indirect(temp.number, temp.variables).expr

    def masked(self, mask: Temp, body: Callable[[], Temp], other: Temp) -> Temp:
        outer = self.mask
        self.mask = self.and_(outer, mask) if outer else mask
        try:
            return self.select(mask, body(), other)
        finally:
            self.mask = outer

    def reduction(self, kind: str, variables: tuple[Variable, ...], value: Temp) -> Temp:
        return self._record("reduction", value.dtype, kind, variables, value, over=variables)

    def dot(self, variables: tuple[Variable, ...], left: Temp, right: Temp) -> Temp:
        return self._record("dot", left.dtype, variables, left, right, over=variables)

    def scan(self, kind: str, variable: Variable, value: Temp) -> Temp:
        return self._record("scan", value.dtype, kind, variable, value)

    def sort(self, variable: Variable, value: Temp) -> Temp:
        return self._record("sort", INT64, variable, value)

    def pointwise(self, op: Primitive, operands: tuple[Any, ...]) -> Temp:
        dtype = op.infer(*(TensorType(operand.dtype, ()) for operand in operands)).dtype
        return self._record(python_name(op.name), dtype, *operands, *op.attributes.values())

    def _record(
        self, op: str, dtype: DType, *arguments: Any, over: tuple[Variable, ...] = ()
    ) -> Temp:
        if (known := self._seen.get((op, *arguments))) is not None:
            return known
        variables: set[Variable] = set()
        for argument in arguments:
            if isinstance(argument, Temp):
                variables |= argument.variables
            elif isinstance(argument, Expr):
                variables |= variables_in(argument)
            elif isinstance(argument, Variable):
                variables.add(argument)
        variables -= set(over)
        if over and over[0].parent:
            variables.add(over[0].parent)
        temp = Temp(len(self.instructions), dtype, frozenset(variables))
        self.instructions.append(Instruction(op, arguments, temp))
        self._seen[op, *arguments] = temp
        return temp
