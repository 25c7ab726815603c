"""The schedule for a region that is one kernel: its steps as one function, with real loops.

A tiny kernel is written out in place, so that its values stay in registers. Any other keeps its own
schedule, and is invoked. The outermost loop goes to threads if its steps are independent.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from fastpath.cpu.region_lanes import with_lanes
from fastpath.cpu.source import Schedule, scratch_offsets
from fastpath.cpu.target import Target
from fastpath.loopir.builder import Builder
from fastpath.loopir.lowering import Lowering, buffer_of
from fastpath.loopir.promoting import promote, unrolled
from fastpath.loopir.statements import BoundsCheck, Function, Invoke, Let, Require, map_parts
from fastpath.loopir.values import Buffer, Compare, Ramp, Space, constant, load
from fastpath.plan.regions.dependence import Independence
from fastpath.plan.regions.fusing import RegionKernel
from fastpath.plan.regions.structure import Block, Branch, Item, Loop
from refimpl.ir.dims import Dim, Symbol, maximum, minimum, product
from refimpl.ir.graph import Value
from refimpl.ir.ranges import UP
from refimpl.ir.types import BOOL, INT64, UINT8, TensorType
from refimpl.loops.instructions import Sort
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Bind, Guard

#: A tiny kernel has no more instructions than this once it is unrolled, and no longer a loop.
_TINY, _TINY_LOOP = 400, 9


def schedule_region(
    kernel: RegionKernel,
    target: Target,
    schedule: Callable[[Kernel], Schedule],
    expand: Callable[[Function], Function],
) -> Schedule:
    """`schedule` is for a kernel on one thread. `expand` gives reductions their accumulators."""
    function = promote(_Writer(kernel, schedule, expand).function())
    lockstep = {symbol for symbol, found in kernel.independence.items() if found}
    shared = _shared_counter(kernel)
    return Schedule(with_lanes(function, lockstep, shared, kernel.ranges, target), kernel.work)


def _shared_counter(kernel: RegionKernel) -> Symbol | None:
    match kernel.block:
        case [Loop(counter=counter)] if counter and not kernel.steps_per_launch:
            is_free = kernel.independence[counter.symbol] is Independence.THREADS
            return counter.symbol if is_free else None
    return None


def _is_tiny(kernel: Kernel) -> bool:
    extents = [loop.extent for loop in kernel.all_variables]
    if kernel.all(Sort) or not all(
        isinstance(size, int) and size <= _TINY_LOOP for size in extents
    ):
        return False
    loops = (own.loops[-1] if own.loops else own.result.loop_level for own in kernel.instructions)
    steps = sum(product(outer.extent for outer in loop.nest) if loop else 0 for loop in loops)
    return isinstance(steps, int) and steps <= _TINY


class _Writer:
    def __init__(
        self,
        kernel: RegionKernel,
        schedule: Callable[[Kernel], Schedule],
        expand: Callable[[Function], Function],
    ) -> None:
        self.kernel, self.schedule, self.expand, self.out = kernel, schedule, expand, Builder()
        self.parameters = dict(zip(kernel.parameters, map(buffer_of, kernel.buffers), strict=True))
        self.buffers: dict[Value, Buffer] = {}
        #: The number of the last check so far, as `checks_in` counts them.
        self.checks = 0
        self.counters: set[Symbol] = set()
        self.parts: dict[Kernel, Function] = {}
        self.scratch_sizes: list[Dim] = []

    def function(self) -> Function:
        """A scalar parameter is read into a variable first, and written back at the end."""
        out, kernel = self.out, self.kernel
        scalars = [value for value in kernel.parameters if value.type.size == 1]
        for value in scalars:
            out.store(self.own_buffer(value, 1), 0, load(self.parameters[value], 0))
        self.block(kernel.block, kernel.steps_per_launch)
        for value in scalars:
            if value in kernel.written and not _shared_counter(kernel):
                out.store(self.parameters[value], 0, load(self.buffers[value], 0))
        function = out.finish("kernel", self.parameters.values(), kernel.symbols)
        if self.scratch_sizes:
            whole = replace(_OF_PARTS, size=reduce(maximum, self.scratch_sizes))
            body = map_parts(function.body, lambda part: whole if part is _OF_PARTS else None)
            function = replace(function, locals=(*function.locals, whole), body=body)
        return replace(function, inner_sizes=kernel.inner_symbols, is_restricted=True)

    def own_buffer(self, value: Value, size: Dim) -> Buffer:
        self.buffers[value] = self.out.allocate(f"v{len(self.buffers)}", value.type.dtype, size)
        return self.buffers[value]

    def buffer(self, value: Value) -> Buffer:
        if value in self.buffers or value in self.parameters:
            return self.buffers.get(value) or self.parameters[value]
        return self.own_buffer(value, maximum(self.kernel.temporaries[value], 0))

    def block(self, block: Block, most_steps: int | None = None) -> None:
        for item in block:
            self.item(item, most_steps)

    def item(self, item: Item, most_steps: int | None) -> None:
        out = self.out
        match item:
            case Launch():
                self.launch(item)
            case Guard(check=check):
                self.require(Compare(check.left, check.relation, check.right))
            case Bind(symbol=symbol) if symbol not in self.counters:
                size = load(self.buffer(item.values[0]), 0)
                self.require(~(size < 0))
                out.add(Let(symbol, size))
            case Branch(truth, then, otherwise):
                with out.when(load(self.buffer(truth), 0)):
                    self.block(then)
                with out.otherwise():
                    self.block(otherwise)
            case Loop(counter=counter) if counter and counter.is_exact:
                self.counted_loop(item, most_steps)
            case Loop():
                self.loop(item, most_steps)

    def require(self, condition: Any) -> None:
        self.checks += 1
        self.out.add(Require(self.checks, condition))

    def counted_loop(self, loop: Loop, most_steps: int | None) -> None:
        assert loop.counter is not None
        out, symbol, place = self.out, loop.counter.symbol, self.buffer(loop.entry.values[0])
        self.counters.add(symbol)
        start: Dim = out.let("resumed", load(place, 0)) if most_steps else 0
        stop = minimum(loop.counter.count, start + most_steps) if most_steps else loop.counter.count
        with out.loop(symbol, start, stop):
            out.store(place, 0, Ramp(symbol.expr))
            self.block(loop.body)
        out.store(place, 0, Ramp(maximum(stop, start)))

    def loop(self, loop: Loop, most_steps: int | None) -> None:
        out = self.out
        goes_on = self.own_buffer(Value(loop.truth.type), 1)
        if most_steps:
            left = self.own_buffer(Value(TensorType(INT64, ())), 1)
            out.store(left, 0, constant(most_steps, INT64))
        out.store(goes_on, 0, constant(True, BOOL))
        with out.repeat_while(load(goes_on, 0)):
            self.block(loop.test)
            out.store(goes_on, 0, load(self.buffer(loop.truth), 0))
            with out.when(load(goes_on, 0)):
                if loop.counter:
                    self.counters.add(loop.counter.symbol)
                    out.add(Let(loop.counter.symbol, load(self.buffer(loop.entry.values[0]), 0)))
                self.block(loop.body)
                if most_steps:
                    out.store(left, 0, load(left, 0) - 1)
                    out.store(goes_on, 0, ~(load(left, 0) <= 0))

    def launch(self, launch: Launch) -> None:
        kernel, buffers, first_check = (
            launch.kernel,
            list(map(self.buffer, launch.values)),
            self.checks,
        )
        self.checks += len(launch.indexers)
        if _is_tiny(kernel):
            function = self.expand(Lowering(kernel).serial())
            names = dict(zip(function.buffers, buffers, strict=True))

            def change(part: Any) -> Any:
                if isinstance(part, BoundsCheck):
                    return replace(part, number=first_check + part.number)
                return names[part] if isinstance(part, Buffer) else None

            self.out.add(*unrolled(map_parts(function.body, change)))
            return
        if kernel not in self.parts:
            function = self.schedule(kernel).function
            self.parts[kernel] = replace(function, name=f"part{len(self.parts)}")
        function = self.parts[kernel]
        scratch = self.kernel.ranges.bound([*scratch_offsets(function)][-1], UP)
        assert scratch is not None, "a kernel's scratch is no larger than its loops"
        self.scratch_sizes.append(scratch)
        sizes = tuple(size.expr for size in function.sizes)
        checks = tuple(range(first_check + 1, self.checks + 1))
        extents = [loop.extent for loop in kernel.variables if not isinstance(loop.extent, int)]
        with self.out.when(*(Compare(0, "<", size) for size in extents)):
            self.out.add(Invoke(function, tuple(buffers), sizes, _OF_PARTS, checks))


#: The parts take turns in it. Its size is known once all of them are.
_OF_PARTS = Buffer("of_parts", UINT8, Space.SCRATCH)
