"""What a GPU's schedules have in common. A thread cannot stop early, for it would miss barriers."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastpath.cuda.source import AXIS_SIZE, BAD_INDEX, STATUS
from fastpath.loopir.lowering import Lowering, buffer_of, index_of, mask_of, variable_of, wrapped
from fastpath.loopir.statements import Function, Kind, Let
from fastpath.loopir.values import Compare, Intrinsic, Load, Local, Ramp, Value, all_of
from refimpl.ir.dims import Dim, atoms, never_negative
from refimpl.ir.types import BOOL
from refimpl.loops import instructions as ins
from refimpl.loops.indices import Indirect

#: The number of checks in the launches before this one, since they all share one status.
CHECKS_BEFORE = Local("checks_before")


class GpuLowering(Lowering):
    def finish(self) -> Function:
        buffers = STATUS, *map(buffer_of, self.kernel.buffers)
        return self.out.finish("kernel", buffers, (CHECKS_BEFORE, *self.kernel.symbols))

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        with self.out.loop("thread", 0, count, kind=Kind.THREAD) as self.thread:
            yield

    def expression(self, instruction: ins.Instruction) -> Value:
        value = super().expression(instruction)
        if isinstance(instruction, ins.Load) and isinstance(value, Load):
            return Load(value.access, all_of(value.mask, *self.nonempty_axes(instruction.index)))
        return value

    def write_store(self, store: ins.Store) -> None:
        with self.out.when(*self.nonempty_axes(store.index)):
            super().write_store(store)

    def write_index(self, instruction: ins.IndirectIndexing, number: int) -> None:
        """The first thread to meet a bad index reports it, and it becomes 0."""
        out, size, mask = self.out, Ramp(instruction.size), instruction.mask
        index: Value = variable_of(instruction.value)
        if instruction.check:
            is_bad = out.assign("is_bad", (index < Ramp(-instruction.size)) | (size <= index))
            is_first = Intrinsic("claim", (STATUS, CHECKS_BEFORE.expr + number), BOOL)
            with out.when(is_bad, mask_of(mask)), out.when(is_first):
                out.store(STATUS, BAD_INDEX, index)
                out.store(STATUS, AXIS_SIZE, size)
            index = out.assign("checked", is_bad.select(0, index))
        out.add(Let(index_of(instruction), wrapped(instruction, index)))

    def nonempty_axes(self, index: Dim) -> list[Value]:
        """Tests that the axes indexed by data are not empty, since a bad index is replaced by 0."""
        chosen = {atom.number for atom in atoms(index) if isinstance(atom, Indirect)}
        sizes = dict.fromkeys(check.size for check in self.checks if check.result.number in chosen)
        return [Compare(0, "<", size) for size in sizes if not never_negative(size - 1)]
