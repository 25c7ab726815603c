"""The handler that records a lowering into a kernel."""

from typing import Any

from refimpl.ir.dims import Expr
from refimpl.loops.cse import Deduplicator
from refimpl.loops.dtypes import result_dtype
from refimpl.loops.indices import Indirect, Variable, variables_in
from refimpl.loops.instructions import Bits, Buffer, Instruction, Temp, instruction_for
from refimpl.loops.kernel import Kernel


class Recorder(Deduplicator):
    """Collects an instruction for each distinct call."""

    def __init__(self) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []

    @property
    def mask(self) -> Any:
        """The condition of the enclosing `masked` calls."""
        return self._mask

    def finish(self, variables: tuple[Variable, ...], buffers: tuple[Buffer, ...]) -> Kernel:
        return Kernel(variables, buffers, tuple(self.instructions))

    def _first_call(self, name: str, *arguments: Any) -> Any:
        dtype = result_dtype(name, arguments)
        if name == "constant":
            arguments = Bits(arguments[0].tobytes(), dtype), dtype
        temp = Temp(len(self.instructions), dtype, _variables_of(arguments))
        self.instructions.append(instruction_for(name, arguments, temp))
        return Indirect(temp.number, temp.variables).expr if name == "indirect_indexing" else temp


def _variables_of(arguments: tuple[Any, ...]) -> frozenset[Variable]:
    """The loop variables that the result of a call changes with."""
    variables: set[Variable] = set()
    reduced: tuple[Variable, ...] = ()
    for argument in arguments:
        if isinstance(argument, Temp):
            variables |= argument.variables
        elif isinstance(argument, Expr):
            variables |= variables_in(argument)
        elif isinstance(argument, Variable):
            variables.add(argument)
        elif isinstance(argument, tuple):
            reduced = argument
    if reduced and reduced[0].parent:
        variables.add(reduced[0].parent)
    return frozenset(variables.difference(reduced))
