"""The recorded kernel: a short, immutable list of instructions that any handler can replay."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from refimpl.ir.dims import Dim, Expr, Symbol, substitute, symbols_in
from refimpl.locks import cached_property
from refimpl.loops.handlers import V
from refimpl.loops.indices import Indirect, Variable
from refimpl.loops.instructions import Bits, Buffer, Instruction, Load, Store, Temp

Record = TypeVar("Record", bound=Instruction)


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

    def _describe(self) -> str:
        """What it does, if it has no instructions to say that."""
        return ""

    def find(self, *ops: str) -> list[Instruction]:
        """The instructions that call these methods of a handler, in order."""
        return [instruction for instruction in self.instructions if instruction.op in ops]

    def all(self, *records: type[Record]) -> list[Record]:
        """The instructions of these kinds, in order."""
        return [found for found in self.instructions if isinstance(found, records)]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        loaded = {load.buffer for load in self.all(Load)}
        return tuple(buffer for buffer in self.buffers if buffer in loaded)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        stored = {store.buffer for store in self.all(Store)}
        return tuple(buffer for buffer in self.buffers if buffer in stored)

    def needed_for(self, number: int) -> list[Instruction]:
        """Instruction `number`, after all those whose results lead to it."""
        needed = {number}
        for instruction in reversed(self.instructions):
            if instruction.result.number in needed:
                needed.update(instruction.uses)
        return [self.instructions[number] for number in sorted(needed)]

    @property
    def ordered(self) -> bool:
        """Whether steps may store to the same element, so that they must run in order."""
        return any(store.combine for store in self.all(Store))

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
