"""Where the tiles of a GEMM find their operands.

An operand that they cannot read where it lies, such as a transposed or a dequantised one, is
*packed*: the unit of work computes its part in scratch memory.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from fastpath.cpu.gemm.blocking import TALLEST_TILE, Gemm
from fastpath.cpu.gemm.operands import Axis, Operand
from fastpath.cpu.gemm.panels import PANEL
from fastpath.loopir.lowering import Lowering, buffer_of
from fastpath.loopir.statements import Matrix, Prefetch, TransposeTile
from fastpath.loopir.values import Buffer, Compare, Local, Ramp, ceil_divide, constant
from fastpath.loopir.vectorising import in_lanes
from refimpl.ir.dims import Dim, maximum, minimum, substitute
from refimpl.ir.types import INT64
from refimpl.loops import instructions as ins

#: The first row of the tile at hand, within its block.
FIRST = Local("first")
_STEPS_AHEAD = 8


class Span(NamedTuple):
    """The steps of an axis that are at hand: a block of the rows, or of the depth."""

    axis: Axis
    first: Dim
    length: Dim
    #: A bound on `length`, which sizes scratch buffers.
    most: int


class Packer(Lowering):
    #: The loops of the schedule set these to what is at hand.
    block: Span
    steps: Span
    first_panel: Dim

    def __init__(self, gemm: Gemm, threads: Dim) -> None:
        super().__init__(gemm.kernel)
        self.gemm, self.blocking = gemm, gemm.blocking(threads)
        self.rows, self.columns, self.depth = gemm.rows, gemm.columns, gemm.depth
        self.height, self.width = gemm.height, gemm.width
        self.is_one_pass = self.depth.extent == self.blocking.kc

    @contextmanager
    def panels(self) -> Iterator[None]:
        out, columns, first, nc = self.out, self.columns, self.first_panel, self.blocking.nc
        stop = first + 1 if nc == 1 else minimum(first + nc, self.gemm.panels)
        start = maximum(first, self.block.first // self.width) if self.gemm.is_symmetric else first
        with out.loop(PANEL, start, stop):
            out.set(columns.expr, PANEL.expr * self.width)
            rest = columns.extent if self.gemm.panels == 1 else columns.extent - columns.expr
            is_even = columns.extent % self.width == 0
            self.live = None if is_even else out.let("live", minimum(rest, self.width))
            yield

    def along_columns(self) -> AbstractContextManager[None]:
        return in_lanes(self.out, self.columns, self.width, self.live)

    def find_left(self) -> Matrix:
        """The left operand's block, in place. An axis with no fixed stride gets a table of offsets.

        That is how a convolution reads its windows without im2col.
        """
        out, read = self.out, self.gemm.left.loads[0]
        start = read.index - self.rows.offset(read.index) - self.depth.offset(read.index)
        layouts: list[Dim | Buffer] = []
        for name, (axis, first, count, most) in ("rows", self.block), ("steps", self.steps):
            if (step := axis.stride(read.index)) is not None:
                start += first * step
                layouts.append(step)
                continue
            layouts.append(table := out.allocate(f"offsets_of_{name}", INT64, most))
            with axis.steps(out, "entry", first, count) as entry:
                out.store(table, entry, Ramp(axis.offset(read.index)))
        return Matrix(buffer_of(read.buffer), start, *layouts)

    def pack_left(self) -> Matrix:
        """Computes the block in scratch memory, in the order that its operand is read in."""
        out, gemm, dtype = self.out, self.gemm, self.gemm.left_dtype
        lanes = gemm.lanes * gemm.group
        is_transposed = gemm.group == 1 and gemm.left.is_contiguous(self.rows)
        if is_transposed and len(self.rows.loops) == 1:
            return self.pack_left_by_tiles()
        outer, inner = (self.steps, self.block) if is_transposed else (self.block, self.steps)
        pitch = (inner.most // lanes + 2 | 1) * lanes  # odd, to spread over the cache's sets
        packed = out.allocate("packed_left", dtype, outer.most * pitch)
        with (
            outer.axis.steps(out, "line", outer.first, outer.length) as line,
            inner.axis.vectors(out, inner.first, inner.length, lanes) as (done, taken),
            in_lanes(out, inner.axis.loops[-1], lanes, taken),
        ):
            out.store(packed, line * pitch + done, gemm.left.compute(self, dtype), lanes)
        return Matrix(packed, 0, *((1, pitch) if is_transposed else (pitch, 1)))

    def pack_left_by_tiles(self) -> Matrix:
        """Each tile's rows lie side by side, step after step, so that it reads one stream."""
        out, gemm, steps, (rows,) = self.out, self.gemm, self.steps, self.rows.loops
        pitch, tiles = (steps.most + 2) * TALLEST_TILE, ceil_divide(self.block.most, self.height)
        packed = out.allocate("packed_left", gemm.left_dtype, tiles * pitch)
        with (
            self.depth.steps(out, "step", steps.first, steps.length) as step,
            out.loop("slot", 0, ceil_divide(self.block.length, self.height)) as slot,
        ):
            out.set(rows.expr, self.block.first + slot * self.height)
            taken = out.let("taken", minimum(rows.extent - rows.expr, TALLEST_TILE))
            with in_lanes(out, rows, TALLEST_TILE, taken):
                elements = gemm.left.compute(self, gemm.left_dtype)
                self.prefetch_later_step(gemm.left)
                out.store(packed, slot * pitch + step * TALLEST_TILE, elements, TALLEST_TILE)
        return Matrix(packed, FIRST.expr // self.height * pitch - FIRST.expr, 1, TALLEST_TILE)

    def corner(self, read: ins.Load, panel: Dim, front: Dim) -> Dim:
        """Where a load from the right operand starts, at this step of this panel."""
        step = self.depth.stride(read.index) or 0
        start = read.index - self.depth.offset(read.index) + front * step
        return substitute(start, {self.columns: panel * self.width})

    def find_panel(self) -> Matrix:
        read = self.gemm.right.loads[0]
        start = self.corner(read, PANEL.expr, self.steps.first)
        return Matrix(buffer_of(read.buffer), start, self.depth.stride(read.index) or 0)

    def pack_panel(self) -> Matrix:
        out, gemm, width, steps = self.out, self.gemm, self.width, self.steps
        packed = out.allocate("packed", gemm.right_dtype, (steps.most + gemm.lanes) * width)
        if gemm.group > 1:
            self.pack_groups(packed.view(np.dtype(f"u{gemm.group}")))
        elif gemm.right_is_transposed:
            self.pack_transposing(packed)
        else:
            with (
                self.depth.steps(out, "step", steps.first, steps.length) as step,
                self.along_columns(),
            ):
                out.store(packed, step * width, gemm.right.compute(self, gemm.dtype), width)
        return Matrix(packed, 0, width)

    def pack_panels(self) -> Matrix:
        """All of a unit's panels, a whole row at a time. Gives the one at hand."""
        out, gemm, width, steps = self.out, self.gemm, self.width, self.steps
        pitch = (steps.most + 1) * width  # odd, to spread over the cache's sets
        packed = out.allocate("packed", gemm.right_dtype, self.blocking.nc * pitch)
        start = (PANEL.expr - self.first_panel) * pitch
        with (
            self.depth.steps(out, "step", steps.first, steps.length) as step,
            self.panels(),
            self.along_columns(),
        ):
            out.store(packed, start + step * width, gemm.right.compute(self, gemm.dtype), width)
            self.prefetch_later_step(gemm.right)
        return Matrix(packed, start, width)

    def pack_groups(self, packed: Buffer) -> None:
        """Each lane of `packed` takes the bytes of a group of steps, in their order in memory."""
        out, gemm, size = self.out, self.gemm, self.gemm.group
        with out.loop("group", 0, self.steps.length // size) as group, self.along_columns():
            lanes = out.assign("bytes", constant(0, packed.dtype).splat(self.width))
            with self.depth.steps(out, "byte", self.steps.first + group * size, size):
                byte = gemm.right.compute(self, gemm.right_dtype).cast(packed.dtype)
                out.update(lanes, lanes >> 8 | byte << 8 * (size - 1))
            out.store(packed, group * self.width, lanes, self.width)

    def pack_transposing(self, packed: Buffer) -> None:
        out, gemm, width, side = self.out, self.gemm, self.width, self.gemm.lanes
        square = out.allocate("square", gemm.dtype, side * side)
        across, first, live = Axis((self.columns,)), PANEL.expr * width, self.live or width
        with out.loop("edge", 0, live, side) as edge:
            columns = out.let("columns", minimum(live - edge, side))
            steps = self.steps
            with self.depth.vectors(out, steps.first, steps.length, side) as (done, taken):
                with (
                    across.steps(out, "column", first + edge, columns) as column,
                    in_lanes(out, self.depth.loops[-1], side, taken),
                ):
                    out.store(square, column * side, gemm.right.compute(self, gemm.dtype), side)
                into = Matrix(packed, done * width + edge, width)
                out.add(TransposeTile(into, Matrix(square, 0, side), side, columns, side))
        out.set(self.columns.expr, first)

    def upcoming(self, first: Dim) -> Matrix | None:
        """The share of the next panel that the tile from row `first` on is to prefetch."""
        gemm, width, lanes, panel = self.gemm, self.width, self.gemm.lanes, PANEL.expr
        read, front, count = next(iter(gemm.right.loads), None), self.steps.first, self.block.length
        if read is None or (pitch := self.depth.stride(read.index)) is None:
            return None
        if gemm.packs_by_rows or (self.is_one_pass and gemm.panels == gemm.batch.extent == 1):
            return None
        buffer = buffer_of(read.buffer)
        if pitch == width:  # it follows this one in memory, and each tile fetches a stretch of it
            per_step = (width * self.height - 1) // maximum(count, self.height) + 1
            pace = self.out.let("pace", per_step)
            stretch = self.steps.length * (width + first // self.height * pace)
            start = self.corner(read, panel, front) + stretch
            return Matrix(buffer, start, pace, pace * gemm.group // 2)
        if gemm.right_is_transposed:  # each column is a stream, which the hardware follows
            return None
        if self.is_one_pass or self.blocking.nc != 1:
            following = self.corner(read, panel + 1, front)
        else:
            following = self.corner(read, panel, front + self.blocking.kc)
        # The last few tiles fetch two vectors of each row. Rows that are far apart compete for a
        # few sets of the cache, so what came sooner would not last.
        turn = self.out.let("turn", (count - 1 - first) // self.height)
        pace = self.out.let("pace", Compare(turn, "<=", width // lanes // 2).select(Ramp(pitch), 0))
        return Matrix(buffer, following + turn * 2 * lanes, pace, lanes)

    def prefetch_later_step(self, operand: Operand) -> None:
        """While packing, since the stretch that is read of each row is short."""
        for read in operand.loads[:1]:
            if pitch := self.depth.stride(read.index):
                ahead = read.index + _STEPS_AHEAD * pitch
                self.out.add(Prefetch(buffer_of(read.buffer), ahead, 0, 1))
