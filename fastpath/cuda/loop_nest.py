"""The source of any kernel, as passes that teams of threads make over its rows.

What the first pass loads and a later one needs again waits in shared memory, so a softmax or a norm
reads its row once.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fastpath.cpu.source import ceil_divide
from fastpath.cuda.accumulators import Accumulator, Contest, Scan
from fastpath.cuda.sorting import Sort
from fastpath.cuda.source import KernelSource, local
from fastpath.cuda.statements import Scope, name
from fastpath.cuda.target import Target
from fastpath.cuda.teams import Team, choose_team, rows_of
from fastpath.plan.costs import typical
from refimpl.ir.dims import Dim, bounds, product
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Instruction
from refimpl.loops.kernel import Kernel

Loops = tuple[Variable, ...]
#: The number of a load, and the loops of a pass that makes it.
Read = tuple[int, Loops]

_REDUCTIONS = ("reduction", "arg_reduction", "dot")
#: The shared memory for rows that are kept, if their length is known and if it is not.
_KEPT_BYTES, _GUESSED_BYTES = 32 * 1024, 16 * 1024
#: The fewest steps of a scatter that are worth another owner.
_STEPS_OF_AN_OWNER = 64


def write_loop_nest(kernel: Kernel, target: Target) -> KernelSource:
    source = (draft := _LoopNest(kernel, target, ())).source()
    repeated = [read for read, count in draft.reads.items() if count > 1]
    return _LoopNest(kernel, target, repeated).source() if repeated else source


class _LoopNest(Scope):
    def __init__(self, kernel: Kernel, target: Target, repeated: Collection[Read]) -> None:
        super().__init__(kernel)
        self.rows = rows_of(kernel)
        self.inner = tuple(it for it in kernel.variables if it not in self.rows)
        self.owners = self.count_owners(target)
        self.count = self.owners * product(it.extent for it in self.rows)
        self.team = choose_team(kernel, self.rows, self.count, target)
        self.repeated, self.reads = repeated, Counter[Read]()
        #: The loops that the team is sharing out, if it is, and the scans and sorts under way.
        self.spread: Loops = ()
        self.running: dict[int, Scan | Sort] = {}

    def count_owners(self, target: Target) -> int:
        """Several threads may go through a scatter in order, if each stores only its own places."""
        if not self.kernel.ordered or any(it.loops for it in self.kernel.instructions):
            return 1
        rows, steps = (
            typical(product(it.extent for it in part)) for part in (self.rows, self.inner)
        )
        return max(min(4 * target.block // rows, steps // _STEPS_OF_AN_OWNER), 1)

    def source(self) -> KernelSource:
        out, team, effects = self.out, self.team, self.effects()
        team.introduce(out)
        self.compute(effects if self.rows else [])
        turns = ceil_divide(self.count, team.per_block)
        with out.across_grid("turn", turns), self.inside(self.rows):
            is_live = None if self.count % team.per_block == 0 else "is_live"
            out.line(f"row = turn*{team.per_block} + team")
            if is_live:  # a team without a row repeats the last, so as to meet every barrier
                out.line(f"is_live = row < {out.dim(self.count)}")
                out.line(f"row = min(row, {out.dim(self.count - 1)})")
            owners = [("owner", self.owners)] * (self.owners > 1)
            out.split(local("row"), [*owners, *((it, it.extent) for it in self.rows)])

            def store() -> None:
                is_first = "member == 0" if team.size > 1 and not self.inner else None
                with out.when(is_first, self.ownership()):
                    self.write_stores()

            with out.when(is_live if team.size == 1 else None):
                self.nest(self.inner, effects, store, is_live if team.size > 1 else None)
        return out.finish(team.block, turns)

    def ownership(self) -> str | None:
        if self.owners == 1:
            return None
        (store,) = self.stores
        return f"{self.out.divide('%', store.indices[0], self.owners, float('inf'))} == owner"

    @property
    def sharers(self) -> Team:
        """Who takes the steps of a pass that starts here. Inside another, a thread is alone."""
        return replace(self.team, size=1) if self.spread else self.team

    def nest(
        self, loops: Loops, goals: list[Instruction], body: Callable[[], None], *tests: str | None
    ) -> None:
        """Write these loops, and in them `goals`, and then `body` if it passes the tests."""
        self.compute(goals)
        if not loops:
            with self.out.when(*tests):
                return body()
        running = [
            it for it in self.needed(goals) if it.op in ("scan", "sort") and it.loops == loops[:1]
        ]
        for instruction in running:
            self.prepare(instruction)
        if self.sharers.size == 1:
            header = f"for {loops[0]} in range({self.out.dim(loops[0].extent)})"
            with self.out.block(header), self.inside(loops[:1]):
                return self.nest(loops[1:], goals, body, *tests)
        outer = self.outer_part(loops)
        with self.shared_out(outer, together=any(it.op == "scan" for it in running)) as is_inside:
            return self.nest(loops[len(outer) :], goals, body, *tests, is_inside)

    def outer_part(self, loops: Loops) -> Loops:
        """The first loops, up to one that another pass starts in, or that a scan or a sort has."""
        ends = {it.loops[0].parent for it in self.kernel.instructions if it.loops}
        ends |= {it.loops[0] for it in self.kernel.find("scan", "sort")}
        return loops[: next((at + 1 for at, it in enumerate(loops) if it in ends), len(loops))]

    @contextmanager
    def shared_out(self, loops: Loops, together: bool) -> Iterator[str | None]:
        """Members take consecutive steps. To keep them `together`, the body gets the end's test."""
        out, size, extent = self.out, self.team.size, product(it.extent for it in loops)
        is_inside = None if extent % size == 0 else f"at < {out.dim(extent)}"
        with out.block(f"for step in range({out.dim(ceil_divide(extent, size))})"):
            out.line(f"at = step*{size} + member")
            with out.when(None if together else is_inside), self.inside(loops):
                at = f"min(at, {out.dim(extent - 1)})" if together and is_inside else "at"
                out.split(local(at), [(it, it.extent) for it in loops])
                self.spread = loops
                yield is_inside if together else None
                self.spread = ()

    def steps_of(self, loops: Loops) -> Dim:
        """How many steps of these loops a thread takes."""
        outer = self.outer_part(loops)
        share = ceil_divide(product(it.extent for it in outer), self.sharers.size)
        return share * product(it.extent for it in loops[len(outer) :])

    def write(self, instruction: Instruction) -> None:
        result = instruction.result
        if instruction.op in _REDUCTIONS:
            self.write_reductions(instruction)
        elif instruction.loops:
            self.give(result, self.running[result.number].step())
        elif instruction.op == "load" and self.is_in_a_row(instruction):
            self.write_read(instruction)
        else:
            super().write(instruction)

    def write_reductions(self, first: Instruction) -> None:
        """One pass for this reduction and for those beside it that wait for no other."""
        reductions = [
            it
            for it in self.kernel.find(*_REDUCTIONS)
            if it.loops == first.loops and self.is_due(it)
            if it is first or [other for other in self.needed([it]) if other.loops] == [it]
        ]
        goals = [goal for it in reductions for goal in self.inputs(it)]
        steps, totals = self.steps_of(first.loops), []
        for it in reductions:
            kind = Contest if it.op == "arg_reduction" else Accumulator
            totals.append(kind(self.out, it, self.sharers, steps))

        def add_step() -> None:
            for total in totals:
                total.add()

        self.nest(first.loops, goals, add_step)
        for total in totals:
            self.give(total.instruction.result, total.finish())

    def prepare(self, instruction: Instruction) -> None:
        """What comes before the loop of a scan or a sort."""
        number, loops = instruction.result.number, instruction.loops
        if instruction.op == "scan":
            self.running[number] = Scan(self.out, instruction, self.sharers, self.steps_of(loops))
            return
        self.running[number] = sort = Sort(self.out, instruction, self.team)
        self.nest(loops, self.inputs(instruction), sort.add)
        sort.finish()

    def is_in_a_row(self, load: Instruction) -> bool:
        """A scan's members go on past the end of the row, where they have kept nothing."""
        is_scanned = any(it.loops == self.spread for it in self.kernel.find("scan"))
        is_own = load.result.loop_level in self.spread and self.open == {*self.rows, *self.spread}
        return is_own and not is_scanned

    def write_read(self, load: Instruction) -> None:
        """A thread reads back only what it kept itself, so this needs no barrier."""
        read, result = (load.result.number, self.spread), load.result
        self.reads[read] += 1
        steps = bounds(ceil_divide(product(it.extent for it in self.spread), self.team.size))[1]
        budget = _KEPT_BYTES if steps < float("inf") else _GUESSED_BYTES
        sizes: Sequence[int] = [
            self.kernel.instructions[it].result.dtype.itemsize for it, _ in self.repeated
        ]
        room = int(min(steps, budget // (self.team.block * max(sum(sizes), 1))))
        if read not in self.repeated or room <= 0:
            return super().write(load)
        row_name = f"kept{list(self.repeated).index(read)}"
        kept = self.out.shared(row_name, result.dtype, room * self.team.block)
        place, fits = f"step*{self.team.block} + thread", f"step < {room}" * (steps > room)
        if self.reads[read] > 1:
            otherwise = f" if {fits} else {self.expression(load)}" if fits else ""
            return self.give(result, kept.load(place) + otherwise)
        super().write(load)
        with self.out.when(fits):
            return self.out.line(kept.store(place, name(result)))
