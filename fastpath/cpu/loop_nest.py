"""The schedule for any kernel: outer loops go to threads, and one loop of each nest to lanes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from fastpath.cpu.cost_model import (
    choose_lanes,
    estimate_work,
    far_pitch,
    has_fast_short_stores,
    prefers_scalar_tail,
)
from fastpath.cpu.interleaving import merge_interleaved
from fastpath.cpu.jamming import unroll_and_jam
from fastpath.cpu.rows import worth_keeping
from fastpath.cpu.sorting import sort_row, sorted_position, sorting_room, store_key
from fastpath.cpu.source import Schedule
from fastpath.cpu.target import Target
from fastpath.loopir.builder import counter_for
from fastpath.loopir.lowering import Lowering, buffer_of, variable_of
from fastpath.loopir.rewrites import at_loops, parallelise, prefetch, split
from fastpath.loopir.statements import Block, For, Function, If, Let, Prefetch
from fastpath.loopir.values import Intrinsic, Value, load
from fastpath.loopir.vectorising import vectorise
from fastpath.plan.bufferisation import only_copies
from fastpath.plan.costs import size_hint
from fastpath.plan.loops import ordered_loops
from fastpath.plan.memory import ALIGNMENT
from refimpl.ir.types import BOOL
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Dot, Instruction, Load, Sort
from refimpl.loops.kernel import Kernel

#: The price of one step of the parallel loop: enough to hide the index arithmetic that starts it.
_UNIT_OF_WORK = 16384
_ROWS_AHEAD = 8


def schedule_loop_nest(kernel: Kernel, target: Target) -> Schedule:
    lanes = choose_lanes(kernel, target)
    if jammed := unroll_and_jam(kernel, lanes):
        kernel, lanes = jammed, {jammed.all(Dot)[0].loops[0]: _jammed_lanes(jammed, target)}
    function = SerialLowering(kernel, lanes).serial()
    function = _prefetch_far_rows(function, kernel, lanes)
    if shared := _shared_loops(kernel, lanes):
        *outer, last = shared
        step = lanes.get(last, 1)
        steps_per_unit = _UNIT_OF_WORK // size_hint(estimate_work(kernel, last)) // step
        function, part = split(function, last, max(steps_per_unit, 1) * step, "part")
        function = parallelise(function, [*outer, part])
    for variable, count in lanes.items():
        if prefers_scalar_tail(kernel, variable, target):
            function = at_loops(function, [variable], partial(_peel_tail, count))
        function = vectorise(
            function, variable, count, has_fast_short_stores(kernel, variable, target)
        )
    if not kernel.ordered:
        function = merge_interleaved(function, target)
    if only_copies(kernel):  # the planner may have put the copy in the original's memory
        is_needed = ~Intrinsic("same_memory", function.buffers, BOOL)
        function = replace(function, body=(If(is_needed, body=function.body),))
    return Schedule(function, estimate_work(kernel) // (8 if lanes else 1))


def _peel_tail(lanes: int, loop: For) -> Block:
    """The loop over whole vectors, and another for the rest, which will stay scalar."""
    length = loop.stop - loop.start
    if not isinstance(length, int) or length % lanes == 0:
        return (loop,)
    middle = loop.stop - length % lanes
    rest = counter_for("rest", middle, loop.stop)
    tail = For(rest, middle, loop.stop, body=(Let(loop.counter, rest.expr), *loop.body))
    return (replace(loop, stop=middle), tail) if length > lanes else (tail,)


def _jammed_lanes(kernel: Kernel, target: Target) -> int:
    """Two registers for each row's sum."""
    return 2 * target.vector_bytes // max(kernel.all(Dot)[0].result.dtype.itemsize, 4)


def _shared_loops(kernel: Kernel, lanes: Mapping[Variable, int]) -> list[Variable]:
    """The outer loops to parallelise. A loop that is reduced, scanned or sorted is never one."""
    shared: list[Variable] = []
    reduced = {loop for instruction in kernel.instructions for loop in instruction.loops}
    for variable in kernel.variables:
        if variable in reduced or variable in ordered_loops(kernel):
            break
        shared.append(variable)
        work = estimate_work(kernel, variable)
        is_small = isinstance(work, int) and work <= _UNIT_OF_WORK
        if is_small or variable in lanes or any(loop.parent == variable for loop in reduced):
            break
    return shared


def _prefetch_far_rows(
    function: Function, kernel: Kernel, lanes: Mapping[Variable, int]
) -> Function:
    """Prefetches for loads that walk down columns, at a stride too long for the hardware to see."""
    for columns, count in lanes.items():
        for read in kernel.all(Load):
            if pitch := far_pitch(read, columns):
                line = ALIGNMENT // read.buffer.dtype.itemsize
                ahead, lines = read.index + _ROWS_AHEAD * pitch, -(-count // line)
                request = Prefetch(buffer_of(read.buffer), ahead, line, lines)
                function = prefetch(function, Lowering(kernel).expression(read), request)
    return function


class SerialLowering(Lowering):
    """It sorts in scratch memory, and keeps costly values there for a later pass over their row.

    `lanes` are those that the loops are going to have, which such a row needs room for.
    """

    def __init__(self, kernel: Kernel, lanes: Mapping[Variable, int]) -> None:
        super().__init__(kernel)
        self.lanes, self.worth_keeping = lanes, worth_keeping(kernel, lanes)
        self.kept: dict[int, Value] = {}

    def inputs(self, instruction: Instruction) -> list[Instruction]:
        return [] if instruction.result.number in self.kept else super().inputs(instruction)

    def write(self, instruction: Instruction) -> None:
        result, row = instruction.result, instruction.result.loop_level
        if result.number in self.kept:
            return self.give(result, self.kept[result.number])
        super().write(instruction)
        if result.number in self.worth_keeping and row:
            size = row.extent + self.lanes.get(row, 1)
            kept = self.out.allocate(f"row{result.number}", result.dtype, size)
            self.out.store(kept, row.expr, variable_of(result))
            self.kept[result.number] = load(kept, row.expr)
        return None

    def sort(self, instruction: Sort) -> None:
        room, row = sorting_room(self.out, instruction), instruction.variable
        store = partial(store_key, self.out, room, row, variable_of(instruction.value))
        self.nest((row,), self.inputs(instruction), store)
        sort_row(self.out, room, row.extent, instruction.value.dtype)

    def sorted_position(self, instruction: Sort) -> Value:
        return sorted_position(sorting_room(self.out, instruction), instruction.variable)
