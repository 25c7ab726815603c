"""From a plan and the code of its kernels to an image.

The bytecode is that of a register machine. Its registers are the *slots* of a *frame*, an array of
int64 that holds every size, pointer and kernel address of one call.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastpath.cpu.code import ObjectCode
from fastpath.cpu.source import THREADS, KernelSource, Packing, pack
from fastpath.linker.assembling import Assembly, Instruction
from fastpath.plan.memory import ALIGNMENT, aligned
from fastpath.plan.planning import Plan
from fastpath.runtime import layout
from fastpath.runtime.image import Image, interface_of
from refimpl.ir.dims import Expr
from refimpl.ir.graph import Node, Value
from refimpl.ir.op import BindSize, Check
from refimpl.loops.external import ExternalLaunch
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Bind, Guard, Jump, Step, Swap


class _Needs(NamedTuple):
    """The slots that hold these sizes of a launch."""

    units: int
    work: int
    scratch_bytes: int


def _culprit(node: Node) -> Node | tuple[str, str]:
    return node if isinstance(node.op, Check | BindSize) else (node.op.title, node.source)


class Linkage:
    """An image, and what ties it to its plan: the slot of each value and where each launch is."""

    def __init__(
        self, plan: Plan, sources: Sequence[KernelSource], code: Mapping[str, ObjectCode]
    ) -> None:
        """`code` has that of each source and of its callees, by their text."""
        self.plan, self.sources, self._code, self._out = plan, sources, code, Assembly()
        #: By slot, each weight that is read, and how it is packed if it is.
        self.constants: dict[int, tuple[Value, Packing | None]] = {}
        #: The slots of the address and the capacity of each arena for sizes from data, in order.
        self.reserved_arenas: list[tuple[int, int]] = []
        self._argument_lists: list[int] = []
        #: By scope, the slots of the first thread's scratch and of the distance to the next one's.
        self._scratch: dict[int, tuple[int, int]] = {}
        graph, out = plan.graph, self._out

        copied_results = self._place_arguments()
        out.slots[THREADS] = layout.THREADS
        size_slots = {
            symbol: out.slot(symbol, scope=plan.scope_of(symbol.expr))
            for symbol in (*graph.symbols, *graph.bound_symbols)
        }
        self._hoisted = self._hoist_checks()
        shape_slots = [list(map(out.size, result.type.shape)) for result in graph.results]
        used = (value for step in plan.steps for value in step.values)
        dims = (dim for value in (*graph.inputs, *graph.results, *used) for dim in value.type.shape)
        #: Where a frame has each size of any value, for an exported model to check and to show.
        self.slot_of_size = {dim: out.size(dim) for dim in dims if isinstance(dim, Expr)}
        needs = list(map(self._needs, plan.launches, sources))
        for scope in range(len(graph.bound_symbols) + 1):
            self._lay_out_memory(scope, needs)
        self._add_up_work(needs)

        launches = map(self._launch, plan.launches, sources, needs)
        blocks = [
            [next(launches)] if isinstance(step, Launch) else self._instructions(step)
            for step in plan.steps
        ]
        blocks.append([self._copy(slot, buffer) for slot, buffer in copied_results])
        bytecode = self._assemble(blocks)
        steps = {at: instruction.step for at, instruction in enumerate(bytecode)}
        #: By the number of its instruction.
        self.launches = {at: step for at, step in steps.items() if isinstance(step, Launch)}
        self.image = Image(
            interface=interface_of(plan.typed),
            summary=repr(plan.typed),
            bytecode=np.array([instruction.encoded() for instruction in bytecode], np.int64),
            argument_lists=np.array(self._argument_lists, np.int64),
            frame=np.array(out.frame, np.int64),
            code={out.slots[kernel]: kernel for kernel in code.values()},
            weights={
                slot: pack(plan.constants[value], packing) if packing else plan.constants[value]
                for slot, (value, packing) in self.constants.items()
            },
            size_slots=size_slots,
            shape_slots=shape_slots,
            checks={at: step.node for at, step in steps.items() if isinstance(step, Guard | Bind)},
            blame={
                at: list(map(_culprit, launch.indexers))
                for at, launch in self.launches.items()
                if launch.indexers
            },
            external_calls=[at for at, step in steps.items() if isinstance(step, ExternalLaunch)],
            in_place=plan.in_place,
        )

    def slot_of(self, value: Value, packing: Packing | None = None) -> int:
        """The slot that points to a value."""
        key = (value, packing) if packing else self.plan.arenas.slot_of.get(value, value)
        slot = self._out.slot(key)
        if value in self.plan.constants:
            self.constants[slot] = value, packing
        return slot

    def _place_arguments(self) -> list[tuple[int, Value]]:
        """Gives the inputs and the results their slots, and lists the results to copy at the end.

        Those are the ones that no kernel writes: an input, a constant or a repeated result.
        """
        out, copied = self._out, []
        for value in self.plan.graph.inputs:
            out.slot(value)
        for position, buffer in enumerate(self.plan.result_buffers):
            if buffer in out.slots or buffer in self.plan.constants:
                copied.append((out.slot(("result", position)), buffer))
            else:
                out.slot(buffer)
        return copied

    def _hoist_checks(self) -> set[Guard]:
        """A check that is in no region is sure to be reached, so it comes before any allocation."""
        outermost = set(self.plan.graph.nodes)
        guards = [step for step in self.plan.steps if isinstance(step, Guard)]
        hoisted = [guard for guard in guards if guard.node in outermost]
        for guard in hoisted:
            opcode, (_, left, right), _ = self._check(guard)
            self._out.emit(opcode, 0, left, right, guard)
        return set(hoisted)

    def _needs(self, launch: Launch, source: KernelSource) -> _Needs:
        """What a launch needs. All of it is 0 if one of its loops is empty, so it does not run."""
        out = self._out
        extents = dict.fromkeys([1, *(variable.extent for variable in launch.kernel.variables)])
        runs = out.largest([out.combine(layout.MIN, map(out.size, extents))])
        units, work, scratch_bytes = (
            out.apply(layout.MULTIPLY, runs, out.largest([out.size(size)])) if size else out.size(0)
            for size in (source.units, source.work, source.scratch_bytes)
        )
        return _Needs(units, work, scratch_bytes)

    def _lay_out_memory(self, scope: int, needs: Sequence[_Needs]) -> None:
        """A scope's arena has its buffers, one after the other, and then each thread's scratch."""
        out, slots = self._out, self.plan.arenas.slots_in(scope)
        scratches = [need.scratch_bytes for need in needs]
        scratches = [size for size in scratches if out.scope_of(size) == scope]
        offsets = [out.size(0)]
        for slot in slots:
            room = out.largest(out.size(aligned(size)) for size in sorted(slot.sizes, key=repr))
            offsets.append(out.apply(layout.ADD, offsets[-1], room))
        stride = out.apply(layout.ADD, out.largest(scratches), out.size(ALIGNMENT))
        all_scratch = out.apply(layout.MULTIPLY, stride, layout.THREADS)
        total = out.apply(layout.ADD, offsets[-1], all_scratch)
        if scope == 0:
            start = layout.ARENA
            out.emit(layout.ADD, layout.ARENA_END, start, total)
        else:
            self._reserve_results(scope)
            if not slots and not scratches:
                return
            start, capacity = (out.slot((key, scope), scope=scope) for key in ("arena", "capacity"))
            out.emit(layout.RESERVE, start, total, capacity)
            self.reserved_arenas.append((start, capacity))
        for slot, offset in zip(slots, offsets, strict=False):
            out.emit(layout.ADD, out.slot(slot), start, offset)
        self._scratch[scope] = out.apply(layout.ADD, start, offsets[-1]), stride

    def _reserve_results(self, scope: int) -> None:
        """Asks for the results whose shapes this scope settles.

        Each RESERVE is given a capacity that never suffices, so the runner always stops for it.
        """
        out, graph = self._out, self.plan.graph
        sizes = {
            slot: self._bytes(result)
            for slot, result in enumerate(graph.results, layout.ARGUMENTS + len(graph.inputs))
            if self.plan.scope_of(*result.type.shape) == scope
        }
        for slot, size in sizes.items():
            out.emit(layout.RESERVE, slot, size, out.slot(("no room", scope), scope=scope))

    def _add_up_work(self, needs: Sequence[_Needs]) -> None:
        """Totals the launches' work. Any that depends on data counts as too large to be small."""
        out, total = self._out, self._out.size(0)
        for work, count in Counter(need.work for need in needs).items():
            known = out.size(layout.SMALL_WORK) if out.scope_of(work) else work
            total = out.apply(layout.ADD, total, out.apply(layout.MULTIPLY, known, out.size(count)))
        out.emit(layout.ADD, layout.TOTAL_WORK, total, out.size(0))

    def _launch(self, launch: Launch, source: KernelSource, needs: _Needs) -> Instruction:
        start = len(self._argument_lists)
        self._argument_lists += [
            self.slot_of(value, source.packings.get(at)) for at, value in enumerate(launch.values)
        ]
        self._argument_lists += map(self._out.slot, source.sizes)
        self._argument_lists += (
            self._out.slot(self._code[callee.text]) for callee in source.callees
        )
        scratch = self._scratch[self._out.scope_of(needs.scratch_bytes)]
        operands = self._out.slot(self._code[source.text]), start, needs.units, needs.work, *scratch
        return Instruction(layout.RUN, operands, launch)

    def _instructions(self, step: Step) -> list[Instruction]:
        """The bytecode of a step that is no launch. `_assemble` resolves the targets of jumps."""
        if isinstance(step, Jump):
            unless = self.slot_of(step.unless) if step.unless else 0
            return [Instruction(layout.JUMP, (step.target, unless))]
        if isinstance(step, Swap):
            return [Instruction(layout.SWAP, tuple(map(self.slot_of, step.values)))]
        if isinstance(step, Guard):
            return [] if step in self._hoisted else [self._check(step)]
        assert isinstance(step, Bind)
        size = self._out.slot(step.symbol)
        return [
            Instruction(layout.LOAD, (size, self.slot_of(step.values[0]))),
            Instruction(layout.AT_MOST, (0, self._out.size(0), size), step),
        ]

    def _check(self, guard: Guard) -> Instruction:
        check, size = guard.check, self._out.size
        opcode = layout.EQUAL if check.relation == "==" else layout.AT_MOST
        return Instruction(opcode, (0, size(check.left), size(check.right)), guard)

    def _copy(self, slot: int, buffer: Value) -> Instruction:
        return Instruction(layout.COPY, (slot, self.slot_of(buffer), self._bytes(buffer)))

    def _bytes(self, value: Value) -> int:
        return self._out.size(value.type.size * value.type.dtype.itemsize)

    def _assemble(self, blocks: list[list[Instruction]]) -> list[Instruction]:
        """The whole bytecode, from a block for each step and one for the end."""
        out, stop = self._out, Instruction(layout.STOP)
        for step, block in zip(self.plan.steps, blocks, strict=False):
            if isinstance(step, Bind):
                block += out.prologues[self.plan.scope_of(step.symbol.expr)]
        bytecode = [*out.prologues[0], stop]
        starts = list(accumulate(map(len, blocks), initial=len(bytecode)))
        out.frame[layout.FIRST_STEP] = starts[0]
        out.frame[layout.FIRST_OVERWRITE] = starts[self.plan.first_overwrite]
        for instruction in (instruction for block in blocks for instruction in block):
            if instruction.opcode == layout.JUMP:
                target, unless = instruction.operands
                instruction = Instruction(layout.JUMP, (starts[target], unless))
            bytecode.append(instruction)
        return [*bytecode, stop]
