"""The source that keeps the running result of a reduction, a dot product or a scan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastpath.cpu.source import Writer
from fastpath.cpu.statements import Simd, converter, literal, name, word
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim, bounds, product
from refimpl.ir.types import FLOAT64, accumulator_dtype, is_float
from refimpl.loops.indices import Variable, steps_taken
from refimpl.loops.instructions import Instruction, Temp
from refimpl.ops.combining import identity

#: A float sum takes this many steps at a time. The sums of these runs are added without error.
_RUN = 32


class Accumulator:
    """Writes its own start. If the lanes are parts of one result, they run `across` a loop."""

    def __init__(
        self, out: Writer, instruction: Instruction, lanes: int, across: Variable | None, steps: Dim
    ) -> None:
        self.out, self.instruction, self.across = out, instruction, across
        self.kind = "add" if instruction.op == "dot" else instruction.arguments[0]
        dtype, number = instruction.arguments[-1].dtype, instruction.result.number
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

    def add(self, simd: Simd) -> None:
        """Take in one step. The dead lanes of `simd` stay as they are."""
        total = self.run if self.in_runs else self.total
        step = "multiply_add" if self.instruction.op == "dot" else word(self.kind)
        self.out.line(
            f"{total} = {_in_live_lanes(simd, f'{step}({self.operands}, {total})', total)}"
        )

    @property
    def operands(self) -> str:
        return ", ".join(
            name(it) if it.dtype == self.dtype else f"{converter(self.dtype)}({name(it)})"
            for it in self.instruction.arguments
            if isinstance(it, Temp)
        )

    def finish(self) -> None:
        value = f"add({self.total}, {self.error})" if self.in_runs else self.total
        self.give(f"{self.kind}_across({value})" if self.across else value)

    def give(self, value: str) -> None:
        result = self.instruction.result
        value = value if result.dtype == self.dtype else f"{converter(result.dtype)}({value})"
        self.out.line(f"{name(result)} = {value}")


class Scan(Accumulator):
    """Gives its total at every step."""

    def add(self, simd: Simd) -> None:
        if self.across:  # dead lanes do no harm, since no live one follows them
            lanes = f"spread({self.operands}, {simd.lanes})"
            self.out.line(
                f"{self.total} = running_{self.kind}({lanes}, {self.start}, {self.total})"
            )
        else:
            super().add(Simd())
        self.give(self.total)


class Contest(Accumulator):
    """Keeps, for an argmax or an argmin, the best value of each lane and the step that gave it."""

    def __init__(
        self, out: Writer, instruction: Instruction, lanes: int, across: Variable | None, steps: Dim
    ) -> None:
        super().__init__(out, instruction, lanes, across, steps)
        is_short = bounds(product(it.extent for it in instruction.loops))[1] < 2**30
        self.as_step = "i32" if is_short and self.dtype.itemsize <= 4 else "i64"
        self.where, self.now = f"where{instruction.result.number}", steps_taken(instruction.loops)
        out.line(f"{self.where} = spread({self.as_step}(0), {lanes})")

    def add(self, simd: Simd) -> None:
        out, best, value = self.out, self.total, name(self.instruction.arguments[-1])
        out.line(f"rival = {_in_live_lanes(simd, value, best)}")
        out.line(f"wins = beats_{self.kind}(rival, {best})")
        out.line(f"{best} = select(wins, rival, {best})")
        out.line(f"{self.where} = select(wins, {self.as_step}({out.dim(self.now)}), {self.where})")

    def finish(self) -> None:
        found = f"i64({self.where})"
        if self.across:
            winner = f"{self.kind}_across({self.total})"
            lane_stride = self.out.dim(stride(self.now, self.across) or 0)
            found = f"first_winner({self.total}, {winner}, {self.where}, {lane_stride})"
        self.out.line(f"{name(self.instruction.result)} = {found}")


def _in_live_lanes(simd: Simd, new: str, old: str) -> str:
    return new if simd.live == str(simd.lanes) else f"update_live({simd.live}, {new}, {old})"


@contextmanager
def runs(
    out: Writer, accumulators: Sequence[Accumulator], variable: Variable, lanes: int
) -> Iterator[tuple[str, str]]:
    """Gives the bounds for the innermost loop of these accumulators."""
    extent, first = out.dim(variable.extent), f"first{variable.level}"
    sums = [it for it in accumulators if it.in_runs]
    if not sums:
        yield "0", extent
        return
    with out.block(f"for {first} in range(0, {extent}, {_RUN * lanes})"):
        for it in sums:
            out.line(f"{it.run} = {it.start}")
        yield first, f"min({first} + {_RUN * lanes}, {extent})"
        for it in sums:
            out.line(f"{it.error} = add({it.error}, rounding_error({it.total}, {it.run}))")
            out.line(f"{it.total} = add({it.total}, {it.run})")
