"""Choosing which loops of a region's kernel run in SIMD lanes, and sharing out the outermost."""

from collections.abc import Collection
from typing import Any

from fastpath.cpu.target import Target
from fastpath.loopir.masking import varying_in, vectorise_with_masks
from fastpath.loopir.rewrites import at_loops, parallelise, split
from fastpath.loopir.statements import (
    Block,
    For,
    Function,
    If,
    Scatter,
    Statement,
    Store,
    While,
    parts_of,
)
from fastpath.loopir.values import AnyLane, Gather, Load, Op
from fastpath.plan.costs import price
from refimpl.ir.dims import Apply, Atom, Dim, Symbol, atoms, substitute
from refimpl.ir.ranges import UP, Ranges

#: The steps of a `while`, and how many more it takes until its last lane has left.
_STEPS_HINT, _DIVERGENCE = 32, 2
_SIZE_HINT = 256
#: These have no SIMD instruction for integers.
_LANE_BY_LANE = ("quot", "rem")


def with_lanes(
    function: Function,
    independent: Collection[Atom],
    shared: Atom | None,
    ranges: Ranges,
    target: Target,
) -> Function:
    """The steps of `independent` loops may run in lock step. Those of `shared` go to threads."""
    chooser = _Chooser(independent, ranges, target)
    chosen = chooser.best(function.body)[1]
    if shared is not None:
        function, part = split(function, shared, chosen.get(shared, 1), "part")
        function = parallelise(function, [part])

    def widened(loop: For) -> Block:
        return (vectorise_with_masks(loop, chosen[loop.counter], varying_in(loop) or set()),)

    return at_loops(function, list(chosen), widened)


class _Chooser:
    """Each candidate is vectorised, and its code is priced."""

    def __init__(self, independent: Collection[Atom], ranges: Ranges, target: Target) -> None:
        self._independent, self._ranges, self._target = independent, ranges, target

    def best(self, block: Block) -> tuple[float, dict[Atom, int]]:
        """The least cost of a block, and the lanes of the loops that give it."""
        total, chosen = 0.0, dict[Atom, int]()
        for statement in block:
            inner = [self.best(own) for own in statement.blocks]
            cost = self._own_cost(statement) + self._steps(statement) * sum(
                cost for cost, _ in inner
            )
            choice = {counter: lanes for _, found in inner for counter, lanes in found.items()}
            if (
                isinstance(statement, For)
                and statement.counter in self._independent
                and statement.step == 1
            ):
                lanes = self._lanes(statement)
                if lanes > 1 and (varying := varying_in(statement)) is not None:
                    widened = self._cost([vectorise_with_masks(statement, lanes, varying)])
                    if widened < 0.8 * cost:
                        cost, choice = widened, {statement.counter: lanes}
            total, chosen = total + cost, chosen | choice
        return total, chosen

    def _lanes(self, loop: For) -> int:
        """Two registers' worth if there is a loop inside, whose steps wait for each other."""
        accesses = (part.access for part in parts_of(loop.body) if isinstance(part, Load | Store))
        width = max((max(access.buffer.dtype.itemsize, 4) for access in accesses), default=8)
        has_loops = any(isinstance(part, For | While) for part in parts_of(loop.body))
        lanes = self._target.vector_bytes // width * (2 if has_loops else 1)
        return min(lanes, 1 << max(self._hint(loop.stop - loop.start) - 1, 0).bit_length(), 32)

    def _hint(self, dim: Dim) -> int:
        bound = self._ranges.bound(dim, UP)
        if bound is None:
            return _STEPS_HINT
        return max(
            substitute(
                bound,
                {
                    atom: _SIZE_HINT * isinstance(atom, Symbol)
                    for atom in atoms(bound)
                    if not isinstance(atom, Apply)
                },
            ),
            1,
        )

    def _steps(self, statement: Statement) -> float:
        if isinstance(statement, For):
            return -(-self._hint(statement.stop - statement.start) // statement.step)
        if isinstance(statement, If | While):
            is_masked = isinstance(statement.condition, AnyLane)
            if isinstance(statement, While):
                return _STEPS_HINT * (_DIVERGENCE if is_masked else 1)
            return 1 if is_masked else 0.5
        return 1

    def _cost(self, block: Any) -> float:
        return sum(
            self._own_cost(statement)
            + self._steps(statement) * sum(map(self._cost, statement.blocks))
            for statement in block
        )

    def _own_cost(self, statement: Statement) -> float:
        if statement.blocks:
            return 1
        total = 0.0
        for part in parts_of(statement):
            match part:
                case Gather():
                    total += 1.5 * part.lanes
                case Scatter():
                    total += 3 * part.mask.lanes
                case Op(name, operands):
                    is_scalar = name in _LANE_BY_LANE and operands[0].dtype.kind != "f"
                    total += price(name) * (part.lanes if is_scalar else self._registers(part))
                case Load():
                    total += self._registers(part) * (1 if part.access.step == 1 else 4)
                case Store():
                    total += self._registers(part.value)
        return total

    def _registers(self, value: Any) -> float:
        """A vector unit is taken to be half as quick as the scalar ones together."""
        return (
            1
            if value.lanes == 1
            else max(1.5 * value.lanes * value.dtype.itemsize / self._target.vector_bytes, 1.5)
        )
