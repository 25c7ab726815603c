"""The source that keeps the running result of a reduction, a dot product or a scan."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastpath.cpu.source import Writer
from fastpath.cpu.statements import Simd, converter, literal, name, word
from refimpl.ir.dims import Dim
from refimpl.ir.types import FLOAT64, accumulator_dtype, is_float
from refimpl.loops.indices import Variable
from refimpl.loops.kernel import Instruction, Temp
from refimpl.ops.combining import identity

#: A float sum takes this many steps at a time. The sums of these runs are added without error.
_RUN = 32


class Accumulator:
    """Writes its own start. `across` says that the lanes are parts of one result."""

    def __init__(
        self, out: Writer, instruction: Instruction, lanes: int, across: bool, steps: Dim
    ) -> None:
        self.out, self.instruction, self.across = out, instruction, across
        self.kind = "add" if instruction.op == "dot" else instruction.arguments[0]
        dtype, number = instruction.result.dtype, instruction.result.number
        rounds = is_float(dtype) and self.kind in ("add", "mul")
        is_sum = rounds and self.kind == "add" and instruction.op != "scan"
        self.dtype = accumulator_dtype(dtype) if is_sum else FLOAT64 if rounds else dtype
        self.in_runs = is_sum and not (isinstance(steps, int) and steps <= _RUN)
        self.total, self.error, self.run = f"total{number}", f"error{number}", f"run{number}"
        # A scan starts from its first element, and adding -0.0 leaves even that one's sign alone.
        is_running_sum = rounds and self.kind == "add" and not is_sum
        first = literal(-0.0 if is_running_sum else identity(self.kind, self.dtype), self.dtype)
        self.start = f"spread({first}, {lanes})"
        out.line(f"{self.total} = {f'{self.error} = ' * self.in_runs}{self.start}")

    @contextmanager
    def runs(self, variable: Variable, lanes: int) -> Iterator[tuple[str, str]]:
        """Gives the bounds for the innermost loop."""
        out, extent, first = self.out, self.out.dim(variable.extent), f"first{variable.level}"
        if not self.in_runs:
            yield "0", extent
            return
        with out.block(f"for {first} in range(0, {extent}, {_RUN * lanes})"):
            out.line(f"{self.run} = {self.start}")
            yield first, f"min({first} + {_RUN * lanes}, {extent})"
            out.line(f"{self.error} = add({self.error}, rounding_error({self.total}, {self.run}))")
            out.line(f"{self.total} = add({self.total}, {self.run})")

    def add(self, simd: Simd) -> None:
        """Take in one step. The dead lanes of `simd` stay as they are."""
        total = self.run if self.in_runs else self.total
        operands = ", ".join(
            name(it) if it.dtype == self.dtype else f"{converter(self.dtype)}({name(it)})"
            for it in self.instruction.arguments
            if isinstance(it, Temp)
        )
        step = "multiply_add" if self.instruction.op == "dot" else word(self.kind)
        updated = f"{step}({operands}, {total})"
        if simd.live != str(simd.lanes):
            updated = f"select({simd.mask}, {updated}, {total})"
        self.out.line(f"{total} = {updated}")

    def finish(self) -> None:
        result, value = self.instruction.result, self.total
        value = f"add({value}, {self.error})" if self.in_runs else value
        value = f"{self.kind}_across({value})" if self.across else value
        value = value if result.dtype == self.dtype else f"{converter(result.dtype)}({value})"
        self.out.line(f"{name(result)} = {value}")
