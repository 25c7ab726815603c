"""The schedule for a matrix product, with whatever was fused after it as an epilogue on each tile.

`blocking.py` explains the pieces. From the outside in, the loops are:

    parallel: batch, block of rows (mc), block of columns (nc)
        block of the depth (kc)            pack the left operand here, if it needs that
            panel                          pack the right operand here, if it needs that
                tile                       the micro-kernel, and after the last kc the epilogue

A large right operand that is not a constant has a block's panels packed together, and then the loop
over tiles is the outer one. A symmetric product skips the tiles below the diagonal, as BLAS's SYRK
does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from fastpath.cpu.cost_model import estimate_work
from fastpath.cpu.gemm.blocking import Gemm, as_gemm
from fastpath.cpu.gemm.micro_kernels import multiply, outlined
from fastpath.cpu.gemm.packing import FIRST, Packer, Span
from fastpath.cpu.gemm.panels import PANEL
from fastpath.cpu.source import Schedule
from fastpath.cpu.target import Target
from fastpath.cpu.weights import Weights
from fastpath.loopir.lowering import buffer_of
from fastpath.loopir.statements import RUN, Kind, Matrix, MultiplyTile, Prefetch
from fastpath.loopir.values import Buffer, Compare, Value, ceil_divide, load
from fastpath.plan.indices import stride
from fastpath.plan.memory import ALIGNMENT
from refimpl.ir.dims import Dim, maximum, minimum, substitute, symbols_in
from refimpl.loops import instructions as ins
from refimpl.loops.indices import unflatten_index
from refimpl.loops.kernel import Kernel


def schedule_gemm(
    kernel: Kernel, weights: Weights, target: Target, threads: Dim
) -> Schedule | None:
    gemm = as_gemm(kernel, weights, target)
    return _Loops(gemm, threads).schedule() if gemm else None


class _Loops(Packer):
    def __init__(self, gemm: Gemm, threads: Dim) -> None:
        super().__init__(gemm, threads)
        # Between blocks of the depth, every tile's sums are kept. Otherwise one tile's will do, or
        # one for each panel if those may be multiplied at once.
        tile = (self.height if self.is_one_pass else self.blocking.mc) * self.width
        self.panel_pitch = 0 if self.is_one_pass and gemm.streams == 1 else tile
        room = self.blocking.nc * tile if self.panel_pitch else tile
        self.sums = self.out.allocate("sums", gemm.dtype, room)

    def schedule(self) -> Schedule:
        out, gemm, rows = self.out, self.gemm, self.rows.extent
        column_blocks = ceil_divide(gemm.panels, self.blocking.nc)
        units = gemm.batch.extent * self.blocking.row_blocks * column_blocks
        blocks = out.let("blocks", self.blocking.row_blocks)
        tiles = out.let("tiles", ceil_divide(rows, self.height))
        with out.loop("unit", 0, units, kind=Kind.PARALLEL) as unit:
            extents = (*gemm.batch.extents, blocks, column_blocks)
            *batch, block, column_block = unflatten_index(unit, extents)
            for loop, step in zip(gemm.batch.loops, batch, strict=True):
                out.set(loop.expr, step)
            block = out.let("block", block)
            self.first_panel = out.let("first_panel", column_block * self.blocking.nc)
            # The blocks of rows share the tiles evenly.
            top = out.let("top", block * tiles // blocks * self.height, below=rows)
            bottom = minimum((block + 1) * tiles // blocks * self.height, rows)
            count = out.let("count", bottom - top)
            self.block = Span(self.rows, top, count, self.blocking.mc)
            with self.depth_blocks():
                left = self.find_left() if gemm.left_is_in_place else self.pack_left()
                (self.by_tiles if gemm.packs_by_rows else self.by_panels)(left)
        blocking_sizes = symbols_in(self.blocking.row_blocks, self.blocking.nc)
        sizes = dict.fromkeys([*self.kernel.symbols, *blocking_sizes])
        function = out.finish("kernel", map(buffer_of, self.kernel.buffers), sizes)
        work = estimate_work(self.kernel) // (32 if gemm.group == 1 else 64)
        return Schedule(function, work, gemm.packings)

    @contextmanager
    def depth_blocks(self) -> Iterator[None]:
        """The loop over blocks of the depth. `front` is the first step of the block at hand."""
        depth, kc = self.depth.extent, self.blocking.kc
        if self.is_one_pass:
            self.steps = Span(self.depth, 0, depth, kc)
            yield
            return
        with self.out.loop("front", 0, maximum(depth, 1), kc) as front:
            length = self.out.let("steps", minimum(depth - front, kc))
            self.steps = Span(self.depth, front, length, kc)
            yield

    def by_panels(self, left: Matrix) -> None:
        """One panel stays in L1 while the tiles of the block pass."""
        gemm, count = self.gemm, self.block.length
        if gemm.streams > 1:
            with self.out.when(Compare(self.rows.extent, "==", 1)):
                self.multiply_one_row(left)
        with self.panels():
            panel = self.find_panel() if gemm.right_is_in_place else self.pack_panel()
            diagonal = (PANEL.expr + 1) * self.width - self.block.first
            stop = minimum(count, diagonal) if gemm.is_symmetric else count
            self.rows.go_to(self.out, self.block.first)
            with self.out.loop(FIRST, 0, stop, self.height) as first:
                self.tile(left, panel, first)

    def multiply_one_row(self, left: Matrix) -> None:
        """By all the unit's panels at once: memory delivers several streams faster than one."""
        gemm, steps = self.gemm, self.steps
        self.out.set(FIRST.expr, 0)
        self.out.set(PANEL.expr, self.first_panel)
        self.out.set(self.columns.expr, self.first_panel * self.width)
        panels = replace(self.find_panel(), columns=self.depth.extent * self.width)
        operands = Matrix(self.sums, 0, self.width, self.panel_pitch), left, 0, panels
        shape = 1, self.width // gemm.lanes, gemm.lanes
        call = MultiplyTile(*operands, 1, steps.length, steps.first, *shape, None, gemm.pairs_fit)
        self.out.add(outlined(replace(call, panels=gemm.streams)))

    def by_tiles(self, left: Matrix) -> None:
        """The rows of one tile stay in L1 while the panels pass, which are all packed first."""
        out, panel = self.out, self.pack_panels()
        with out.loop(FIRST, 0, self.block.length, self.height) as first, self.panels():
            self.rows.go_to(out, self.block.first + first)
            self.tile(left, panel, first)

    def tile(self, left: Matrix, panel: Matrix, first: Dim) -> None:
        """Multiplies the rows from `first` by the panel. The last kc ends in the epilogue."""
        out, gemm, height, width = self.out, self.gemm, self.height, self.width
        front, steps = self.steps.first, self.steps.length
        sums, is_last = self.sums, Compare(front + steps, "==", self.depth.extent)
        # A *thin* block of the depth is shorter than a run, so several of them add up to one.
        is_thin = not self.is_one_pass and self.blocking.kc < RUN
        rows = out.let("rows", minimum(self.block.length - first, height))
        place = (PANEL.expr - self.first_panel) * self.panel_pitch
        tile = out.let("tile", place if self.is_one_pass else place + first * width)
        operands = Matrix(sums, tile, width), left, first, panel
        counts = rows, steps, front % RUN if is_thin else front
        shape = height, width // gemm.lanes, gemm.lanes
        if gemm.streams == 1 or self.rows.extent != 1:
            with out.when(Compare(1, "<", self.rows.extent) if gemm.streams > 1 else None):
                call = MultiplyTile(*operands, *counts, *shape, None, gemm.pairs_fit)
                multiply(out, gemm, call, self.live, partial(self.upcoming, first))
        if is_thin:
            sums = self.add_finished_run(sums, tile, rows, is_last)
        with (
            out.when(None if self.is_one_pass else is_last),
            self.rows.onward(out, "row", self.block.first + first, rows) as row,
            self.along_columns(),
        ):
            finished = load(sums, tile + row * width, width)
            self.epilogue(self.gemm.dot, finished, self.write_and_prefetch)
            if gemm.is_symmetric:
                self.epilogue(self.gemm.dot, finished, self.write_mirrored)

    def add_finished_run(self, sums: Buffer, tile: Dim, rows: Dim, is_last: Value) -> Buffer:
        """At the end of a run, adds the tile's sums to a buffer of totals. Gives that buffer."""
        out, width, front = self.out, self.width, self.steps.first
        totals = out.allocate("totals", sums.dtype, sums.size)
        ends_run = Compare((front + self.steps.length) % RUN, "==", 0)
        with out.when(is_last | ends_run), out.loop("row", 0, rows) as row:
            total = out.assign("total", load(sums, tile + row * width, width))
            with out.when(Compare(RUN, "<=", front)):
                out.update(total, total + load(totals, tile + row * width, width))
            out.store(totals, tile + row * width, total, width)
        return totals

    def write_and_prefetch(self, instruction: ins.Instruction) -> None:
        self.write(instruction)
        if isinstance(instruction, ins.Access) and self.rows.loops:
            self.prefetch_below(instruction)

    def write_mirrored(self, instruction: ins.Instruction) -> None:
        """For the tile across the diagonal, whose sums are the same."""
        (rows,), columns = self.rows.loops, self.columns
        if isinstance(instruction, ins.Access | ins.IndexExpr):
            index = substitute(instruction.index, {rows: columns.expr, columns: rows.expr})
            instruction = replace(instruction, index=index)
        self.write(instruction)

    def prefetch_below(self, access: ins.Access) -> None:
        """Asks for the next tile's row. Rows are too short for the hardware to see them coming."""
        index, line = access.index, ALIGNMENT // access.buffer.dtype.itemsize
        if (pitch := stride(index, self.rows.loops[-1])) and stride(index, self.columns) == 1:
            below = index + self.height * pitch
            self.out.add(Prefetch(buffer_of(access.buffer), below, line, -(-self.width // line)))
