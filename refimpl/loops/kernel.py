"""The recorded kernel: a short, immutable list of instructions that any handler can replay."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.ir.dims import Dim, Expr, Symbol, atoms, substitute, symbols_in
from refimpl.ir.types import DType
from refimpl.locks import cached_property
from refimpl.loops.handlers import V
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
    def home(self) -> Variable | None:
        """The outermost loop in which the value can be computed."""
        return deepest(self.variables)


@dataclass(frozen=True)
class Bits:
    """A constant, compared by its bits, so that 0.0 is not -0.0 and NaN is NaN."""

    data: bytes
    dtype: DType

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


@dataclass(frozen=True)
class Instruction:
    """One call to a handler."""

    op: str
    arguments: tuple[Any, ...]
    result: Temp

    @cached_property
    def indices(self) -> tuple[Dim, ...]:
        return tuple(argument for argument in self.arguments if _is_index(argument))

    @cached_property
    def loops(self) -> tuple[Variable, ...]:
        """The variables that a reduction, dot, scan or sort runs over."""
        flat = (item for it in self.arguments for item in (it if isinstance(it, tuple) else (it,)))
        return tuple(item for item in flat if isinstance(item, Variable))

    @cached_property
    def uses(self) -> tuple[int, ...]:
        """The numbers of the instructions whose results this one needs."""
        parts = [*self.arguments, *(atom for index in self.indices for atom in atoms(index))]
        return tuple(part.number for part in parts if isinstance(part, Temp | Indirect))


def _is_index(argument: Any) -> bool:
    return isinstance(argument, int | Expr) and not isinstance(argument, bool)


@dataclass(frozen=True, repr=False)
class Kernel:
    """Instructions that run once for every value of `variables`.

    The steps are independent of each other, unless the kernel is `ordered`.
    """

    variables: tuple[Variable, ...]
    buffers: tuple[Buffer, ...]
    instructions: tuple[Instruction, ...]

    def __str__(self) -> str:
        from refimpl.loops.printer import format_kernel

        return format_kernel(self)

    __repr__ = __str__

    def find(self, *ops: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.op in ops]

    def needed_for(self, number: int) -> list[Instruction]:
        """Instruction `number`, after all those whose results lead to it."""
        needed = {number}
        for instruction in reversed(self.instructions):
            if instruction.result.number in needed:
                needed.update(instruction.uses)
        return [self.instructions[it] for it in sorted(needed)]

    @property
    def ordered(self) -> bool:
        """Whether steps may store to the same element, so that they must run in order."""
        return any(store.arguments[3] for store in self.find("store"))

    @cached_property
    def all_variables(self) -> tuple[Variable, ...]:
        """The kernel's variables and those of its reductions, outer loops first."""
        inner = (variable for instruction in self.instructions for variable in instruction.loops)
        return tuple(sorted({*self.variables, *inner}))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that the kernel takes as parameters."""
        return symbols_in(*self._dims())

    def _dims(self) -> Iterator[Dim]:
        yield from (variable.extent for variable in self.all_variables)
        for instruction in self.instructions:
            yield from instruction.indices

    def replay(self, handler: Any) -> list[Any]:
        """Make the recorded calls on `handler`, with `V.kernel` set, and give what each returned.

        Results are passed on as operands. An index from `indirect_indexing` is put into later ones.
        """
        results: list[Any] = []
        indirect: dict[Indirect, Dim] = {}

        def present(argument: Any) -> Any:
            if isinstance(argument, Temp):
                return results[argument.number]
            if isinstance(argument, Expr) and indirect:
                return substitute(argument, indirect)
            return argument.value if isinstance(argument, Bits) else argument

        with V.set_kernel_handler(self):
            for instruction in self.instructions:
                name, temp = instruction.op, instruction.result
                results.append(getattr(handler, name)(*map(present, instruction.arguments)))
                if name == "indirect_indexing" and isinstance(results[-1], int | Expr):
                    indirect[Indirect(temp.number, temp.variables)] = results[-1]
        return results
