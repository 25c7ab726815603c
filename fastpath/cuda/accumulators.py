"""The source that keeps the running result of a reduction, a dot product or a scan.

Members of a team combine their results as a butterfly: at each distance, two threads swap what they
have. The order depends only on the sizes, so every run gives the same bits.
"""

from fastpath.cuda import scalars
from fastpath.cuda.scalars import call, cast, literal, pointwise
from fastpath.cuda.source import Writer
from fastpath.cuda.statements import name
from fastpath.cuda.teams import Team
from refimpl.ir.dims import Dim, bounds
from refimpl.ir.types import BOOL, INT64, is_float
from refimpl.loops.indices import steps_taken
from refimpl.loops.instructions import Instruction, Temp
from refimpl.ops.combining import identity

#: A thread that adds more floats than this also adds up its rounding errors.
_RUN = 32


class Accumulator:
    """Writes its own start. Each member of `team` will take so many `steps`."""

    def __init__(self, out: Writer, instruction: Instruction, team: Team, steps: Dim) -> None:
        self.out, self.instruction, self.team = out, instruction, team
        self.kind = "add" if instruction.op == "dot" else instruction.arguments[0]
        operands = [it for it in instruction.arguments if isinstance(it, Temp)]
        given, number = operands[0].dtype, instruction.result.number
        self.dtype = dtype = scalars.working(given)
        self.operands = [cast(name(it), given, dtype) for it in operands]
        self.total, self.error = f"total{number}", f"error{number}"
        is_sum, is_scan = is_float(dtype) and self.kind == "add", instruction.op == "scan"
        self.is_compensated = is_sum and bounds(steps)[1] > _RUN
        # A scan starts from its first element, and adding -0.0 leaves even that one's sign alone.
        start = literal(-0.0 if is_sum and is_scan else identity(self.kind, given), dtype)
        out.line(f"{self.total} = {f'{self.error} = ' * self.is_compensated}{start}")

    def add(self) -> None:
        if len(self.operands) == 1:
            self.take(self.operands[0])
        elif is_float(self.dtype) and not self.is_compensated:
            self.out.line(f"{self.total} = {call('fma', self.dtype, *self.operands, self.total)}")
        else:
            self.take(call("mul", self.dtype, *self.operands))

    def finish(self) -> str:
        """Gives the result, which every member has."""
        if self.is_compensated:
            self.out.line(f"{self.total} = {self.corrected}")
        for distance in self.team.distances:
            self.team.exchange(self.out, distance, (self.total, self.dtype))
            self.out.line(f"{self.total} = {self.combined(self.total, 'other0')}")
        return cast(self.total, self.dtype, self.instruction.result.dtype)

    def combined(self, x: str, y: str) -> str:
        return pointwise(self.kind, self.dtype, [x, y])

    def take(self, term: str) -> None:
        out, total, dtype = self.out, self.total, self.dtype
        if not self.is_compensated:
            return out.line(f"{total} = {self.combined(total, term)}")
        # Knuth's sum of two, which finds exactly what the addition lost.
        out.line(f"term = {term}")
        out.line(f"rounded = {call('add', dtype, total, 'term')}")
        out.line(f"taken = {call('sub', dtype, 'rounded', total)}")
        of_total = call("sub", dtype, total, call("sub", dtype, "rounded", "taken"))
        lost = call("add", dtype, of_total, call("sub", dtype, "term", "taken"))
        out.line(f"{self.error} = {call('add', dtype, self.error, lost)}")
        return out.line(f"{total} = rounded")

    @property
    def corrected(self) -> str:
        """The total. Its error is NaN once it is infinite, and a zero could change its sign."""
        if not self.is_compensated:
            return self.total
        dtype = self.dtype
        matters = call("lt", dtype, literal(0, dtype), call("abs", dtype, self.error))
        return call(
            "select", dtype, matters, call("add", dtype, self.total, self.error), self.total
        )


class Scan(Accumulator):
    """The members have consecutive steps, and the total is of all the steps before theirs."""

    def step(self) -> str:
        out, number = self.out, self.instruction.result.number
        so_far, whole = f"so_far{number}", f"whole{number}"
        out.line(f"{so_far} = {whole} = {self.operands[0]}")
        for distance in self.team.distances:
            self.team.exchange(out, distance, (whole, self.dtype))
            with out.block(f"if thread & {distance}"):
                out.line(f"{so_far} = {self.combined('other0', so_far)}")
            out.line(f"{whole} = {self.combined(whole, 'other0')}")
        out.line(f"{so_far} = {self.combined(self.corrected, so_far)}")
        self.take(whole)
        return cast(so_far, self.dtype, self.instruction.result.dtype)


class Contest(Accumulator):
    """Keeps, for an argmax or an argmin, the best value and the first step that gave it."""

    def __init__(self, out: Writer, instruction: Instruction, team: Team, steps: Dim) -> None:
        super().__init__(out, instruction, team, steps)
        self.where = f"where{instruction.result.number}"
        out.line(f"{self.where} = {literal(2**63 - 1, INT64)}")

    def add(self) -> None:
        self.challenge(
            self.operands[0], f"i64({self.out.dim(steps_taken(self.instruction.loops))})"
        )

    def finish(self) -> str:
        for distance in self.team.distances:
            self.team.exchange(self.out, distance, (self.total, self.dtype), (self.where, INT64))
            self.challenge("other0", "other1")
        return self.where

    def challenge(self, rival: str, place: str) -> None:
        out, best, where = self.out, self.total, self.where
        wins, loses = (
            scalars.beats(self.kind, self.dtype, *pair) for pair in [(rival, best), (best, rival)]
        )
        is_first = call("and", BOOL, call("not", BOOL, loses), call("lt", INT64, place, where))
        out.line(f"wins = {call('or', BOOL, wins, is_first)}")
        out.line(f"{best} = {call('select', self.dtype, 'wins', rival, best)}")
        out.line(f"{where} = {call('select', INT64, 'wins', place, where)}")
