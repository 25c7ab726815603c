"""The schedule for stream compaction, which lists the positions where a mask is true.

Eight elements of the mask make a byte, for which a table has the positions of its set bits. All
eight entries are stored, and the end of the list moves on past those that count.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastpath.cpu.source import Schedule
from fastpath.cpu.target import Target
from fastpath.loopir.builder import Builder
from fastpath.loopir.lowering import Lowering, buffer_of, variable_of
from fastpath.loopir.statements import Store
from fastpath.loopir.values import Access, Buffer, Load, Ramp, apply, constant, load
from fastpath.loopir.vectorising import in_lanes
from fastpath.plan.costs import size_hint
from refimpl.ir.dims import Dim, maximum, minimum
from refimpl.ir.types import BOOL, INT64, UINT8
from refimpl.loops import instructions as ins
from refimpl.loops.handlers import ops
from refimpl.loops.kernel import Kernel
from refimpl.loops.recorder import Recorder
from refimpl.ops.along_axes import claim_slot

_UINT64 = np.dtype("uint64")
#: The mask is computed, and its positions are listed, for so many elements at a time.
_BLOCK = 1024
#: Times a word whose bytes are 0 or 1, these put their sum, or their bits, in its top byte.
_SUM_BYTES, _GATHER_BITS = 0x0101010101010101, 0x0102040810204080


class _Compaction(NamedTuple):
    #: The instructions that compute an element of the mask.
    mask: list[ins.Instruction]
    result: Buffer
    slots: Dim


def schedule_compaction(kernel: Kernel, target: Target) -> Schedule | None:
    found = _as_compaction(kernel)
    if found is None or size_hint(length := kernel.variables[0].extent) < _BLOCK:
        return None
    lowering, (step,) = Lowering(kernel), kernel.variables
    out, widest = lowering.out, max(part.result.dtype.itemsize for part in found.mask)
    lanes = min(max(2 * target.vector_bytes // widest, 8), 32)
    flags = out.allocate("flags", UINT8, _BLOCK + lanes)
    listed = out.allocate("listed", INT64, _BLOCK + 8)
    table, done = _set_bits(out), out.mutable("done", 0)
    with out.loop("first", 0, length, _BLOCK) as first:
        size = out.let("size", minimum(length - first, _BLOCK))
        with out.loop(step, first, first + size, lanes):
            live = out.let("live", minimum(length - step.expr, lanes))
            with in_lanes(out, step, lanes, live):
                for instruction in found.mask:
                    lowering.write(instruction)
                flag = variable_of(found.mask[-1].result).cast(UINT8)
                out.store(flags, step.expr - first, flag)
        out.store(flags, size, constant(0, UINT8).splat(8), 8)
        count = out.mutable("count", 0)
        with out.loop("word", 0, (size + 7) // 8) as word:
            eight = out.assign("eight", load(flags.view(_UINT64), word))
            byte = out.let("byte", (eight * _GATHER_BITS >> 56).cast(INT64))
            within = load(table.view(UINT8), 8 * byte, 8).cast(INT64)
            out.store(listed, count, within + Ramp(first + 8 * word), 8)
            out.set(count, Ramp(count) + (eight * _SUM_BYTES >> 56).cast(INT64))
        kept = out.let("kept", maximum(minimum(count, found.slots - done), 0))
        with out.loop("entry", 0, kept, 8) as entry:
            slots = Access(found.result, done + entry, 8, out.let("left", minimum(kept - entry, 8)))
            out.add(Store(slots, apply("min", Load(slots), load(listed, entry, 8))))
        out.set(done, done + count)
    return Schedule(lowering.finish(), length)


def _set_bits(out: Builder) -> Buffer:
    """For each byte, a word whose first bytes are the positions of its set bits."""
    table = out.allocate("set_bits", _UINT64, 256)
    out.store(table, 0, constant(0, _UINT64))
    with out.loop("pattern", 1, 256) as pattern:
        higher = load(table, pattern // 2) + _SUM_BYTES
        out.store(table, pattern, higher << Ramp(8 * (pattern % 2)).cast(_UINT64))
    return table


def _as_compaction(kernel: Kernel) -> _Compaction | None:
    """Its parts, if the kernel is just what `claim_slot` records for some mask."""
    scans, stores = kernel.all(ins.Scan), kernel.all(ins.Store)
    indirect = kernel.all(ins.IndirectIndexing)
    if not len(kernel.variables) == len(scans) == len(stores) == len(indirect) == 1:
        return None
    mask = list(kernel.instructions[: scans[0].value.number])  # which is the mask as an integer
    if not mask or mask[-1].result.dtype != BOOL or any(part.loops for part in mask):
        return None
    slots, buffer = indirect[0].size, stores[0].buffer
    again = Recorder()
    is_chosen = Kernel(kernel.variables, kernel.buffers, tuple(mask)).replay(again)[-1]
    with ops.set_handler(again):
        slot, position = claim_slot(kernel.variables[0].expr, is_chosen, slots)
        ops.store(buffer, slot, position, "min")
    is_same = list(map(_unchecked, again.instructions)) == list(
        map(_unchecked, kernel.instructions)
    )
    return _Compaction(mask, buffer_of(buffer), slots) if is_same else None


def _unchecked(instruction: ins.Instruction) -> ins.Instruction:
    """The planner may have found that an index needs no check."""
    if isinstance(instruction, ins.IndirectIndexing):
        return replace(instruction, check=False, wrap_neg=False)
    return instruction
