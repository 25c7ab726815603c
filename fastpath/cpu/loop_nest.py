"""The source of a kernel as nested loops.

Each value is computed in the outermost loop that can, just before the first loop that needs it. A
reduction is a loop of its own there, so a softmax is three passes over a row that stays in cache.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from fastpath.cpu.accumulators import Accumulator, Contest, Scan, runs
from fastpath.cpu.rows import REDUCTIONS, worth_keeping
from fastpath.cpu.source import KernelSource, Writer, ceil_divide
from fastpath.cpu.statements import Simd, name, write_statement
from fastpath.cpu.target import Target
from fastpath.cpu.vectorisation import (
    choose_lanes,
    estimate_work,
    far_pitch,
    has_masked_stores,
    ordered_loops,
)
from fastpath.plan.costs import typical
from fastpath.plan.memory import ALIGNMENT
from fastpath.plan.overwriting import only_copies
from refimpl.ir.dims import Dim, product
from refimpl.ir.types import INT64, accumulator_dtype, is_float
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Instruction, Temp
from refimpl.loops.kernel import Kernel

#: The price of the work that a thread takes at a time, so that finding its place costs little.
_UNIT_OF_WORK = 16384
#: A sort counts the keys with each value of a byte.
_DIGITS = 256
_ROWS_AHEAD = 8


def write_loop_nest(kernel: Kernel, target: Target) -> KernelSource:
    return _LoopNest(kernel, target).source()


class _LoopNest:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.out = kernel, Writer(kernel)
        self.lanes = choose_lanes(kernel, target)
        self.has_masked_stores = has_masked_stores(target)
        self.worth_keeping = worth_keeping(kernel, self.lanes)
        self.simd = Simd()
        self.open: set[Variable] = set()
        #: The instructions whose results can be named here, and those that wait in scratch rows.
        self.ready: set[int] = set()
        self.kept: set[int] = set()
        self.scans: dict[int, Scan] = {}

    def source(self) -> KernelSource:
        shared, effects = self.shared_loops(), self.effects(self.kernel.variables)
        counts: dict[str, Dim] = {repr(it): it.extent for it in shared[:-1]}
        spans = {}
        if shared:
            last, lanes = shared[-1], self.lanes.get(shared[-1], 1)
            grain = (
                max(_UNIT_OF_WORK // typical(estimate_work(self.kernel, last)) // lanes, 1) * lanes
            )
            counts["part"] = ceil_divide(last.extent, grain)
            spans[last] = (
                f"part*{grain}",
                f"min(part*{grain} + {grain}, {self.out.dim(last.extent)})",
            )
        if only_copies(self.kernel):
            with self.out.block("if same_memory(buf0, buf1)"):
                self.out.line("return 0")
        self.compute(effects)
        with self.out.block("for unit in range(start, stop)"):
            self.out.split_unit(counts)
            self.open.update(shared[:-1])
            remaining = self.kernel.variables[max(len(shared) - 1, 0) :]
            self.nest(remaining, effects, partial(self.write_stores, effects), spans)
        work = estimate_work(self.kernel) // (8 if self.lanes else 1)
        return self.out.finish(product(counts.values()), work, {})

    def shared_loops(self) -> tuple[Variable, ...]:
        """The outer loops, whose steps are shared out among threads. The last is cut into parts."""
        shared: tuple[Variable, ...] = ()
        whole = {it for instruction in self.kernel.instructions for it in instruction.loops}
        for variable in self.kernel.variables:
            if variable in whole or variable in ordered_loops(self.kernel):
                break
            shared += (variable,)
            work = estimate_work(self.kernel, variable)
            is_small = isinstance(work, int) and work <= _UNIT_OF_WORK
            if is_small or variable in self.lanes or any(it.parent == variable for it in whole):
                break
        return shared

    def effects(self, loops: Sequence[Variable]) -> list[Instruction]:
        """What these loops must do though nothing uses it: stores, and checks of indices."""
        is_outermost = loops is self.kernel.variables
        checks = self.kernel.find("indirect_indexing")
        own = [
            it
            for it in checks
            if it.result.loop_level in loops or (is_outermost and not it.result.loop_level)
        ]
        return own + (self.kernel.find("store") if is_outermost else [])

    def write_stores(self, effects: list[Instruction]) -> None:
        for store in (it for it in effects if it.op == "store"):
            write_statement(self.out, store, self.simd)

    def nest(
        self,
        variables: Sequence[Variable],
        goals: list[Instruction],
        body: Callable[[], None],
        spans: dict[Variable, tuple[str, str]],
    ) -> None:
        """Write the loops over `variables`, and in them `goals` and then `body`."""
        self.compute(goals)
        if not variables:
            return body()
        variable = variables[0]
        for instruction in self.needed(goals):
            if instruction.op in ("scan", "sort") and instruction.loops == (variable,):
                self.prepare(instruction)
        with self.loop(variable, *spans.get(variable, ("0", self.out.dim(variable.extent)))):
            return self.nest(variables[1:], goals, body, spans)

    @contextmanager
    def loop(self, variable: Variable, start: str, stop: str) -> Iterator[None]:
        outer_simd, outer_ready, lanes = self.simd, set(self.ready), self.lanes.get(variable)
        with self.out.block(
            f"for {variable} in range({start}, {stop}{f', {lanes}' if lanes else ''})"
        ):
            if lanes and variable.extent % lanes == 0:
                self.simd = Simd(variable, lanes, str(lanes), self.has_masked_stores)
            elif lanes:
                self.out.line(
                    f"live = min({self.out.dim(variable.extent - variable.expr)}, {lanes})"
                )
                self.simd = Simd(variable, lanes, "live", self.has_masked_stores)
            self.open.add(variable)
            yield
        self.open.remove(variable)
        self.simd, self.ready = outer_simd, outer_ready

    def needed(self, goals: Iterable[Instruction]) -> list[Instruction]:
        """The goals and all that they wait for, in the kernel's order."""
        found: set[int] = set()
        waiting = [goal.result.number for goal in goals]
        while waiting:
            number = waiting.pop()
            if number not in found and number not in self.ready:
                found.add(number)
                waiting += () if number in self.kept else self.inputs(number)
        return [self.kernel.instructions[number] for number in sorted(found)]

    def inputs(self, number: int) -> list[int]:
        instruction = self.kernel.instructions[number]
        checks = self.effects(instruction.loops) if instruction.op in REDUCTIONS else []
        return [
            *instruction.uses,
            *(it.result.number for it in checks if it.result.number < number),
        ]

    def compute(self, goals: Iterable[Instruction]) -> None:
        """Write all that the goals wait for and that needs no further loop to be open."""
        needed = self.needed(goals)
        for instruction in needed:
            if instruction.op == "store" or not self.is_due(instruction):
                continue
            if instruction.op in REDUCTIONS and instruction.result.number not in self.kept:
                self.write_reductions([it for it in needed if self.share_a_pass(instruction, it)])
            else:
                self.write(instruction)

    def is_due(self, instruction: Instruction) -> bool:
        result = instruction.result
        return result.variables <= self.open and result.number not in self.ready

    def share_a_pass(self, reduction: Instruction, other: Instruction) -> bool:
        """Whether `other` runs over the same loops, and waits for no other pass."""
        if other is reduction:
            return True
        if other.op not in REDUCTIONS or other.loops != reduction.loops:
            return False
        return self.is_due(other) and [it for it in self.needed([other]) if it.loops] == [other]

    def write(self, instruction: Instruction) -> None:
        result, number = instruction.result, instruction.result.number
        if number in self.kept:
            self.out.line(f"{name(result)} = load({self.place_in_row(result)})")
        elif instruction.op == "scan":
            self.scans[number].add(self.simd)
        elif instruction.op == "sort":
            place = f"order{number} + {result.loop_level}, {self.simd.lanes}, {self.simd.live}"
            self.out.line(f"{name(result)} = load(row{number}, {place})")
        else:
            write_statement(self.out, instruction, self.simd)
        if instruction.op == "load":
            self.look_ahead(instruction)
        self.now_ready(result)

    def look_ahead(self, load: Instruction) -> None:
        """Prefetch down a strip of columns, which the CPU would not do by itself."""
        if self.simd.variable and (pitch := far_pitch(load, self.simd.variable)):
            buffer, index, _ = load.arguments
            line = ALIGNMENT // buffer.dtype.itemsize
            ahead, lines = self.out.dim(index + _ROWS_AHEAD * pitch), -(-self.simd.lanes // line)
            self.out.line(f"prefetch_rows({buffer}, {ahead}, {line}, {lines})")

    def now_ready(self, result: Temp) -> None:
        number = result.number
        self.ready.add(number)
        if number in self.worth_keeping and number not in self.kept and result.loop_level:
            self.out.scratch(
                f"row{number}", result.dtype, result.loop_level.extent + self.simd.lanes
            )
            self.out.line(f"store({self.place_in_row(result)}, {name(result)})")
            self.kept.add(number)

    def place_in_row(self, result: Temp) -> str:
        return f"row{result.number}, {result.loop_level}, {self.simd.lanes}, {self.simd.lanes}"

    def write_reductions(self, reductions: list[Instruction]) -> None:
        """One pass for them all."""
        *outer, last = loops = reductions[0].loops
        across = next((it for it in loops if it in self.lanes), None)
        steps = product(ceil_divide(it.extent, self.lanes.get(it, 1)) for it in loops)
        totals, goals = [], []
        for reduction in reductions:
            lanes = self.lanes[across] if across else self.simd.of(reduction.result.variables).lanes
            kind = Contest if reduction.op == "arg_reduction" else Accumulator
            totals.append(kind(self.out, reduction, lanes, across, steps))
            goals += [self.kernel.instructions[it] for it in self.inputs(reduction.result.number)]

        def add_step() -> None:
            for total in totals:
                total.add(self.simd if across else Simd())

        def innermost() -> None:
            with runs(self.out, totals, last, self.lanes.get(last, 1)) as span:
                self.nest([last], goals, add_step, {last: span})

        self.nest(outer, goals, innermost, {})
        for total in totals:
            total.finish()
            self.now_ready(total.instruction.result)

    def prepare(self, instruction: Instruction) -> None:
        """What comes before the loop of a scan or a sort."""
        number, (variable,) = instruction.result.number, instruction.loops
        if instruction.op == "scan":
            across = variable if variable in self.lanes else None
            lanes = self.lanes.get(variable) or self.simd.of(instruction.result.variables).lanes
            self.scans[number] = Scan(self.out, instruction, lanes, across, 1)
            return
        room = self.out.scratch(f"row{number}", INT64, 3 * variable.extent + _DIGITS)
        element = self.kernel.instructions[instruction.uses[0]]

        def store_key() -> None:
            place = f"{room}, {variable}, {self.simd.lanes}, {self.simd.live}"
            self.out.line(f"store({place}, sort_key({name(element.result)}))")

        self.nest([variable], [element], store_key, {})
        dtype = element.result.dtype
        key_bytes = (accumulator_dtype(dtype) if is_float(dtype) else dtype).itemsize
        length = self.out.dim(variable.extent)
        self.out.line(f"order{number} = sort_row({room}, {length}, {key_bytes})")
