"""Reductions, dot products and scans, and the pass that gives them accumulators.

They stay whole while a schedule is chosen, since their loops may yet be shared among SIMD lanes or
among a GPU's threads. Each of these *peers* then has an accumulator, and they combine their partial
results in an order that depends only on the sizes. So every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fastpath.loopir.builder import Builder
from fastpath.loopir.statements import Block, For, Function, Nested, Statement, walk
from fastpath.loopir.values import Compare, LaneMask, Ramp, Value, Var, apply, constant
from refimpl.ir.dims import Dim, bounds, minimum, product
from refimpl.ir.types import INT64, DType, is_float
from refimpl.loops.indices import Variable, steps_taken
from refimpl.loops.instructions import ArgReduction, Dot, Fold, Instruction, Scan
from refimpl.ops.combining import identity


class Peers:
    """The lanes or threads that share a reduction's steps. This base class is a lone thread."""

    lanes = 1

    def steps(self, loops: tuple[Variable, ...]) -> Dim:
        """How many steps of these loops each takes."""
        return product(loop.extent for loop in loops)

    def combine(self, out: Builder, kind: str, x: Value) -> Value:
        """An all-reduce: the `x` of every peer, combined by the op `kind`."""
        return x

    def prefix(self, out: Builder, kind: str, x: Value, start: Value) -> tuple[Value, Value]:
        """The inclusive scan of `x` across the peers, and its total. `start` is the identity."""
        return x, x

    def own_position(self, position: Value, index: Dim) -> Value:
        """Each peer's value of `index`. An argmax records only lane 0's, which is `position`."""
        return position

    def __str__(self) -> str:
        return ""


@dataclass(frozen=True)
class Reduce(Nested):
    """The scope of some accumulators. After it, each reduction's result is a variable."""

    instructions: tuple[Instruction, ...]
    peers: Peers


@dataclass(frozen=True)
class Accumulate(Statement):
    """One step of an enclosing `Reduce`. After it, a scan's result is a variable."""

    instruction: Instruction
    operands: tuple[Value, ...]
    #: If it is given, only so many lanes take the step.
    live: Dim | None = None


@dataclass(frozen=True)
class Precision:
    """How a device keeps the error of a long sum small."""

    #: The accumulator's dtype, given the instruction and the dtype of its operands.
    dtype: Callable[[Instruction, DType], DType]
    #: A long sum is blocked into *runs* of this many steps. Each run is summed plainly, and the
    #: runs' sums are added by compensated summation.
    run: int
    #: Whether the running sums of a scan are added in that way too.
    compensates_scans: bool


#: A sum of no more floats than this is good enough as it is.
_SHORT_SUM = 32


def kind_of(instruction: Instruction) -> str:
    """The op that combines two of its steps."""
    return instruction.kind if isinstance(instruction, Fold | Scan) else "add"


def beats(kind: str, x: Value, best: Value) -> Value:
    """Whether x is strictly the better "max" or "min". A NaN beats all but another NaN."""
    loses = x <= best if kind == "max" else best <= x
    return ~loses & best.equals(best) if is_float(x.dtype) else ~loses


def expand_reductions(function: Function, precision: Precision) -> Function:
    """Before: `reduce` and `accumulate`. After: variables that the loops carry."""
    out = Builder(function.locals)

    def expand(block: Block, active: Mapping[int, _Accumulator]) -> None:
        for statement in block:
            match statement:
                case Reduce(instructions=instructions, body=body):
                    own = {
                        reduction.result.number: _accumulator(out, reduction, statement, precision)
                        for reduction in instructions
                    }
                    expand(body, {**active, **own})
                    for accumulator in own.values():
                        accumulator.finish()
                case Accumulate(instruction=instruction):
                    active[instruction.result.number].add(statement)
                case For():
                    expand_loop(statement, active)
                case _:
                    keep(statement, active)

    def expand_loop(loop: For, active: Mapping[int, _Accumulator]) -> None:
        """The innermost loop of a long sum is split into runs."""
        sums = [accumulator for accumulator in active.values() if accumulator.has_runs_in(loop)]
        if not sums:
            keep(loop, active)
            return
        length = precision.run * loop.step
        with out.loop(f"run_{loop.counter}", loop.start, loop.stop, length) as first:
            for accumulator in sums:
                accumulator.start_run()
            keep(replace(loop, start=first, stop=minimum(first + length, loop.stop)), active)
            for accumulator in sums:
                accumulator.end_run()

    def keep(statement: Statement, active: Mapping[int, _Accumulator]) -> None:
        """Writes the statement as it is, but with its blocks expanded."""
        blocks: list[Block] = []

        def set_aside(body: Block) -> Block:
            blocks.append(body)
            return ()

        for block in statement.blocks:
            with out.nested(set_aside):
                expand(block, active)
        out.add(statement.with_blocks(*blocks))

    expand(function.body, {})
    return replace(function, locals=tuple(out.locals.values()), body=tuple(out.statements))


def _accumulator(
    out: Builder, instruction: Instruction, scope: Reduce, precision: Precision
) -> _Accumulator:
    kinds = {ArgReduction: _ArgAccumulator, Scan: _ScanAccumulator}
    return kinds.get(type(instruction), _Accumulator)(out, instruction, scope, precision)


def _step_in(block: Block, instruction: Instruction) -> Accumulate | None:
    steps = (statement for statement in walk(block) if isinstance(statement, Accumulate))
    return next((step for step in steps if step.instruction is instruction), None)


class _Accumulator:
    """For a reduction or a dot product. Making one writes the code that initialises it."""

    def __init__(
        self, out: Builder, instruction: Instruction, scope: Reduce, precision: Precision
    ) -> None:
        self.out, self.instruction, self.peers = out, instruction, scope.peers
        self.kind, self.number = kind_of(instruction), instruction.result.number
        step = _step_in(scope.body, instruction)
        assert step is not None
        given, lanes = step.operands[0].dtype, max(x.lanes for x in step.operands)
        self.dtype, self.lanes = precision.dtype(instruction, given), max(lanes, self.peers.lanes)

        is_sum, is_scan = is_float(given) and self.kind == "add", isinstance(instruction, Scan)
        is_long = bounds(self.peers.steps(instruction.loops))[1] > _SHORT_SUM
        is_compensated = is_sum and is_long and (precision.compensates_scans or not is_scan)
        self.has_runs = is_compensated and precision.run > 1
        # A scan starts from its first element, and adding -0.0 leaves even that one's sign alone.
        first = -0.0 if is_sum and is_scan else identity(self.kind, given)
        self.start = constant(first, self.dtype).splat(self.lanes)
        self.total = out.assign(f"total{self.number}", self.start)
        self.error = out.assign(f"error{self.number}", self.start) if is_compensated else None
        self.run = Var(f"run{self.number}", self.dtype, self.lanes)

    def has_runs_in(self, loop: For) -> bool:
        """Whether this is the loop to cut into runs."""
        is_innermost = self.has_runs and loop.counter == self.instruction.loops[-1]
        return is_innermost and _step_in(loop.body, self.instruction) is not None

    def start_run(self) -> None:
        self.out.update(self.run, self.start)

    def end_run(self) -> None:
        self.add_to_total(self.run)

    def add(self, step: Accumulate) -> None:
        operands = [operand.cast(self.dtype) for operand in step.operands]
        is_dot = isinstance(self.instruction, Dot)
        if self.error and not self.has_runs:
            return self.add_to_total(apply("mul", *operands) if is_dot else operands[0])
        total = self.run if self.has_runs else self.total
        new = apply("multiply_add" if is_dot else self.kind, *operands, total)
        return self.out.update(total, self.in_live_lanes(step, new, total))

    def in_live_lanes(self, step: Accumulate, new: Value, old: Value) -> Value:
        """`new` in the live lanes, and `old` in the rest.

        Only a partial vector pays for the select. Loads branch on the same condition, so LLVM
        merges this branch with theirs.
        """
        if step.live is None:
            return new
        result = self.out.assign(f"next{self.number}", new.splat(self.lanes))
        with self.out.when(~Compare(step.live, "==", self.lanes)):
            self.out.update(result, LaneMask(step.live, self.lanes).select(result, old))
        return result

    def add_to_total(self, term: Value) -> None:
        """Adds to the total. Knuth's two-sum finds exactly what that addition loses."""
        out, total = self.out, self.total
        if not self.error:
            return out.update(total, apply(self.kind, total, term))
        term = out.assign(f"term{self.number}", term)
        rounded = out.assign(f"rounded{self.number}", total + term)
        taken = out.assign(f"taken{self.number}", rounded - total)
        out.update(self.error, self.error + ((total - (rounded - taken)) + (term - taken)))
        return out.update(total, rounded)

    @property
    def corrected(self) -> Value:
        """The total plus its rounding error.

        An error of 0.0 is left out, since it would turn a total of -0.0 into 0.0. So is one that is
        not finite, which would turn an infinite total into NaN.
        """
        if not self.error:
            return self.total
        matters = ~self.error.equals(0) & (abs(self.error) < np.inf)
        return matters.select(self.total + self.error, self.total)

    def finish(self) -> None:
        self.give(self.peers.combine(self.out, self.kind, self.corrected))

    def give(self, value: Value) -> None:
        self.out.assign(f"tmp{self.number}", value.cast(self.instruction.result.dtype))


class _ScanAccumulator(_Accumulator):
    """Its total is the carry: all steps before the ones that the peers are now at, combined.

    Dead lanes do no harm, since no live one follows them.
    """

    def add(self, step: Accumulate) -> None:
        x = step.operands[0].cast(self.dtype).splat(self.lanes)
        so_far, whole = self.peers.prefix(self.out, self.kind, x, self.start)
        self.give(apply(self.kind, self.corrected, so_far))
        self.add_to_total(whole)

    def finish(self) -> None:
        pass


class _ArgAccumulator(_Accumulator):
    """For an argmax or an argmin: the best value, and the first step that gave it."""

    def __init__(
        self, out: Builder, instruction: Instruction, scope: Reduce, precision: Precision
    ) -> None:
        super().__init__(out, instruction, scope, precision)
        self.now = steps_taken(instruction.loops)
        is_short = bounds(product(loop.extent for loop in instruction.loops))[1] < 2**30
        dtype = np.dtype("int32") if is_short and self.dtype.itemsize <= 4 else INT64
        self.where = out.assign(f"where{self.number}", constant(0, dtype).splat(self.lanes))

    def add(self, step: Accumulate) -> None:
        out, best, where = self.out, self.total, self.where
        x = self.in_live_lanes(step, step.operands[0].cast(self.dtype), best)
        wins = out.assign(f"wins{self.number}", beats(self.kind, x, best))
        out.update(best, wins.select(x, best))
        out.update(where, wins.select(Ramp(self.now).cast(where.dtype), where))

    def finish(self) -> None:
        """The earliest step at which any peer met the winner."""
        best, where = self.total, self.peers.own_position(self.where, self.now)
        if (winner := self.peers.combine(self.out, self.kind, best)) is not best:
            has_won = best.equals(winner) | ~best.equals(best)
            where = has_won.select(where, np.iinfo(where.dtype).max)
        self.give(self.peers.combine(self.out, "min", where))
