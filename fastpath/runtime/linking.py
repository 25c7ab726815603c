"""From a plan and the code of its kernels to an image."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastpath.cpu.code import ObjectCode
from fastpath.cpu.panels import pack
from fastpath.cpu.source import KernelSource, Packing
from fastpath.plan.memory import ALIGNMENT, aligned
from fastpath.plan.planning import Plan
from fastpath.runtime import layout
from fastpath.runtime.assembling import Assembly
from fastpath.runtime.image import Image, interface_of
from refimpl.ir.dims import Expr
from refimpl.ir.graph import Node, Value
from refimpl.ir.op import Check
from refimpl.ir.types import Array
from refimpl.loops.external import ExternalLaunch
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Guard, Jump, Step


class _Needs(NamedTuple):
    """The words that hold these sizes of a launch."""

    units: int
    work: int
    scratch_bytes: int


class Linkage:
    """An image, and what ties it to its plan: the word of each value and the row of each step."""

    def __init__(
        self, plan: Plan, sources: Sequence[KernelSource], code: Sequence[ObjectCode], threads: int
    ) -> None:
        self.plan, self.sources, self._out = plan, sources, Assembly()
        self._lists: list[int] = []
        #: By word, each weight that is read, and how it is packed if it is.
        self.constants: dict[int, tuple[Array, Packing | None]] = {}
        self._checks: dict[int, Node] = {}
        graph, out = plan.graph, self._out

        copies = self._place_arguments()
        size_words = list(map(out.word, graph.symbols))
        for node in (node for node in graph.nodes if isinstance(node.op, Check)):
            self._add_row(self._requirement(node), node)  # before any memory is taken
        shape_words = [list(map(out.size, it.type.shape)) for it in graph.results]
        values = (*graph.inputs, *graph.results, *(it for step in plan.steps for it in step.values))
        dims = (dim for value in values for dim in value.type.shape if isinstance(dim, Expr))
        #: Where a frame has each size of any value, for an exported model to check and to show.
        self.word_of_size = {dim: out.size(dim) for dim in dims}
        needs = list(map(self._needs, plan.launches, sources))
        self._lay_out_arena(needs)
        launches = iter(map(self._launch, plan.launches, sources, code, needs))
        rows = [next(launches) if isinstance(it, Launch) else self._row(it) for it in plan.steps]
        rows += [self._copy(word, holder) for word, holder in copies]
        out.add_row(layout.STOP)

        self.first_step = out.frame[layout.FIRST_STEP] = len(out.rows)
        steps = dict(enumerate(plan.steps, self.first_step))
        for row in rows:
            step = steps.get(len(out.rows))
            self._add_row(row, step.node if isinstance(step, Guard) else None)
        out.add_row(layout.STOP)
        out.frame[layout.THREADS] = threads
        out.frame[layout.FIRST_OVERWRITE] = self.first_step + plan.first_overwrite
        table = np.array(out.rows, np.int64)
        table[table[:, layout.KIND] == layout.JUMP, layout.TARGET] += self.first_step
        launched = {row: step for row, step in steps.items() if isinstance(step, Launch)}
        self.image = Image(
            interface=interface_of(graph),
            summary=f"{len(plan.launches)} launch(es) on {threads} thread(s): {graph!r}",
            table=table,
            lists=np.array(self._lists, np.int64),
            frame=np.array(out.frame, np.int64),
            code={out.words[it]: it for it in code},
            weights={
                word: pack(array, packing) if packing else array
                for word, (array, packing) in self.constants.items()
            },
            size_words=size_words,
            shape_words=shape_words,
            checks=self._checks,
            blame={
                row: [(node.op.title, node.source) for node in step.indexers]
                for row, step in launched.items()
                if step.indexers
            },
            custom_rows=[at for at, it in launched.items() if isinstance(it, ExternalLaunch)],
            in_place=plan.in_place,
        )

    def word_of(self, value: Value, packing: Packing | None = None) -> int:
        """The word that points to a value."""
        key = (value, packing) if packing else self.plan.arena.slot_of.get(value, value)
        word = self._out.word(key)
        if value in self.plan.constants:
            self.constants[word] = self.plan.constants[value], packing
        return word

    def _place_arguments(self) -> list[tuple[int, Value]]:
        """Gives the results that no kernel writes: inputs, constants and earlier results."""
        out, copies = self._out, []
        for value in self.plan.graph.inputs:
            out.word(value)
        for position, holder in enumerate(self.plan.holders):
            if holder in out.words or holder in self.plan.constants:
                copies.append((out.word(("result", position)), holder))
            else:
                out.word(holder)
        return copies

    def _needs(self, launch: Launch, source: KernelSource) -> _Needs:
        """A launch with an empty loop does not run at all."""
        out = self._out
        extents = dict.fromkeys([1, *(variable.extent for variable in launch.kernel.variables)])
        runs = out.largest([out.combine(layout.MIN, map(out.size, extents))])
        sizes = map(out.size, (source.units, source.work, source.scratch_bytes))
        return _Needs(*(out.apply(layout.MULTIPLY, runs, out.largest([it])) for it in sizes))

    def _lay_out_arena(self, needs: Sequence[_Needs]) -> None:
        """The slots, one after the other, and then the scratch of each thread."""
        out, end = self._out, layout.ARENA
        for slot, tenants in enumerate(self.plan.arena.tenants):
            out.assign(out.word(slot), end)
            room = out.largest(out.size(aligned(it)) for it in sorted(tenants, key=repr))
            end = out.apply(layout.ADD, end, room)
        out.assign(layout.SCRATCH, end)
        scratch = out.largest(it.scratch_bytes for it in needs)
        out.add_row(layout.ADD, layout.SCRATCH_STRIDE, scratch, out.size(ALIGNMENT))
        all_scratch = out.apply(layout.MULTIPLY, layout.SCRATCH_STRIDE, layout.THREADS)
        out.add_row(layout.ADD, layout.ARENA_END, end, all_scratch)
        counts = Counter(it.work for it in needs)
        works = [out.apply(layout.MULTIPLY, it, out.size(count)) for it, count in counts.items()]
        out.assign(layout.TOTAL_WORK, out.combine(layout.ADD, [out.size(0), *works]))

    def _launch(
        self, launch: Launch, source: KernelSource, code: ObjectCode, needs: _Needs
    ) -> tuple[int, ...]:
        start = len(self._lists)
        self._lists += [
            self.word_of(it, source.packings.get(at)) for at, it in enumerate(launch.values)
        ]
        self._lists += map(self._out.word, launch.kernel.symbols)
        return layout.RUN, self._out.word(code), start, needs.units, needs.work

    def _row(self, step: Step) -> tuple[int, ...]:
        if isinstance(step, Jump):
            return layout.JUMP, step.target, self.word_of(step.unless) if step.unless else 0
        assert isinstance(step, Guard)
        return self._requirement(step.node)

    def _requirement(self, node: Node) -> tuple[int, ...]:
        assert isinstance(node.op, Check)
        kind = layout.EQUAL if node.op.relation == "==" else layout.AT_MOST
        return kind, 0, self._out.size(node.op.left), self._out.size(node.op.right)

    def _copy(self, word: int, holder: Value) -> tuple[int, ...]:
        count = self._out.size(holder.type.size * holder.type.dtype.itemsize)
        return layout.COPY, word, self.word_of(holder), count

    def _add_row(self, row: tuple[int, ...], check: Node | None) -> None:
        number = self._out.add_row(*row)
        if check:
            self._checks[number] = check
