"""The source of a matrix product, with whatever was fused after it as an epilogue on each tile.

`products.py` explains the words. A factor that tiles cannot read where it lies, such as a
transposed or a dequantised one, is *packed*: the unit of work computes its part in scratch memory.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from fastpath.cpu.factors import Axis
from fastpath.cpu.products import RUN, Product, as_product
from fastpath.cpu.source import KernelSource, Local, Writer, ceil_divide
from fastpath.cpu.statements import Simd, converter, name, write_statement
from fastpath.cpu.target import Target
from fastpath.cpu.vectorisation import estimate_work
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim, substitute
from refimpl.ir.types import INT64
from refimpl.loops.instructions import Buffer, Instruction
from refimpl.loops.kernel import Kernel

#: The first row of the block and of the tile, the first step of the slab, and the panel's number.
TOP, FIRST, FRONT, PANEL = (Local(it).expr for it in ("top", "first", "front", "panel"))
_NOTHING_TO_PREFETCH = "scratch, 0, 0, 0"


class _Span(NamedTuple):
    """The steps of an axis that are at hand: the block's rows, or the slab's depth."""

    axis: Axis
    first: Dim
    length: str
    most: int


def write_matmul(
    kernel: Kernel, constants: Collection[Buffer], target: Target, threads: int
) -> KernelSource | None:
    product = as_product(kernel, constants, target)
    return _Matmul(product, threads).source() if product else None


class _Matmul:
    def __init__(self, product: Product, threads: int) -> None:
        self.product, self.out = product, Writer(product.kernel)
        self.rows, self.columns, self.depth = product.rows, product.columns, product.depth
        self.height, self.width = product.height, product.width
        self.blocking = product.blocking(threads)
        self.is_one_slab = self.depth.extent == self.blocking.slab
        is_even = self.columns.extent % self.width == 0
        self.simd = Simd(self.columns, self.width, str(self.width) if is_even else "live")

    def source(self) -> KernelSource:
        out, product, blocks, rows = self.out, self.product, self.blocking.blocks, self.rows.extent
        strips = ceil_divide(product.panels, self.blocking.strip)
        out.line(f"blocks, tiles = {out.dim(blocks)}, {out.dim(ceil_divide(rows, self.height))}")
        with out.block("for unit in range(start, stop)"):
            batch = {repr(it): it.extent for it in product.batch.loops}
            known = blocks if isinstance(blocks, int) else Local("blocks").expr
            out.split_unit({**batch, "block": known, "strip": strips})
            out.line(f"top = block * tiles // blocks * {self.height}")
            bottom = f"(block + 1) * tiles // blocks * {self.height}"
            out.line(f"count = min({bottom}, {out.dim(rows)}) - top")
            with self.slabs():
                left = self.find_left() if product.left_is_in_place else self.pack_left()
                with self.panels():
                    panel = self.find_panel() if product.right_is_in_place else self.pack_panel()
                    self.tiles(left, panel)
        units = product.batch.extent * blocks * strips
        return out.finish(units, estimate_work(product.kernel) // 32, product.packings)

    @contextmanager
    def slabs(self) -> Iterator[None]:
        out, depth, slab = self.out, self.out.dim(self.depth.extent), self.blocking.slab
        if self.is_one_slab:
            out.line(f"front, steps = 0, {depth}")
            yield
            return
        with out.block(f"for front in range(0, max({depth}, 1), {slab})"):
            out.line(f"steps = min({depth} - front, {slab})")
            yield

    @contextmanager
    def panels(self) -> Iterator[None]:
        out, columns, strip = self.out, self.columns, self.blocking.strip
        out.line(f"panel = strip * {strip}")
        end = f"min(panel + {strip}, {out.dim(self.product.panels)})"
        with out.block(f"for panel in range(panel, {end})") if strip > 1 else nullcontext():
            out.line(f"{columns} = panel * {self.width}")
            out.line(f"live = min({out.dim(columns.extent - columns.expr)}, {self.width})")
            yield

    def spans(self) -> tuple[_Span, _Span]:
        block = _Span(self.rows, TOP, "count", self.blocking.tallest)
        return block, _Span(self.depth, FRONT, "steps", self.blocking.slab)

    def find_left(self) -> str:
        """The arguments that tell `multiply_tile` where the block's part of the slab is."""
        out, (buffer, index, _) = self.out, self.product.left.loads[0].arguments
        start, layouts = index - self.rows.offset(index) - self.depth.offset(index), []
        for axis, first, count, most in self.spans():
            if (step := axis.stride(index)) is not None:
                start += first * step
                layouts.append(out.dim(step))
                continue
            layouts.append(out.scratch(f"offsets_from_{first}", INT64, most))
            with axis.steps(out, "entry", first, count):
                out.line(f"store({layouts[-1]}, entry, 1, 1, i64({out.dim(axis.offset(index))}))")
        return f"{buffer}, {out.dim(start)}, first, {', '.join(layouts)}"

    def pack_left(self) -> str:
        """As `find_left`, after computing that part in scratch, in the order that it is read."""
        out, product, dtype = self.out, self.product, self.product.left_dtype
        lanes = product.lanes * product.group
        is_transposed = product.group == 1 and product.left.is_contiguous(self.rows)
        block, slab = self.spans()
        outer, inner = (slab, block) if is_transposed else (block, slab)
        pitch = (inner.most // lanes + 2 | 1) * lanes  # odd, to spread over the cache's sets
        packed = out.scratch("packed_left", dtype, outer.most * pitch)
        with (
            outer.axis.steps(out, "line", outer.first, outer.length) as line,
            inner.axis.vectors(out, inner.first, inner.length, lanes) as (done, simd),
        ):
            product.left.write(out, simd, packed, line * pitch + done, dtype)
        return f"{packed}, 0, first, " + (f"1, {pitch}" if is_transposed else f"{pitch}, 1")

    def corner(self, load: Instruction, panel: Dim, front: Dim) -> Dim:
        """Where a load from the right factor starts, in this slab of this panel."""
        index = load.indices[0]
        start = index - self.depth.offset(index) + front * (self.depth.stride(index) or 0)
        return substitute(start, {self.columns: panel * self.width})

    def find_panel(self) -> str:
        """The arguments that tell `multiply_tile` where the panel's slab is."""
        load = self.product.right.loads[0]
        start, pitch = self.corner(load, PANEL, FRONT), self.depth.stride(load.indices[0]) or 0
        return f"{load.arguments[0]}, {self.out.dim(start)}, {self.out.dim(pitch)}"

    def pack_panel(self) -> str:
        """As `find_panel`, after computing the panel's slab in scratch."""
        out, product, width = self.out, self.product, self.width
        packed = out.scratch(
            "packed", product.right_dtype, (self.blocking.slab + product.lanes) * width
        )
        if product.group > 1:
            self.pack_groups(packed)
        elif product.right_is_transposed:
            self.pack_transposing(packed)
        else:
            with self.depth.steps(out, "step", FRONT, "steps") as step:
                product.right.write(out, self.simd, packed, step * width, product.dtype)
        return f"{packed}, 0, {width}"

    def pack_groups(self, packed: str) -> None:
        out, product, width, step = self.out, self.product, self.width, Local("step").expr
        with out.block(f"for step in range(0, steps, {product.group})"):
            out.line(f"group = spread(u32(0), {width})")
            with self.depth.steps(out, "byte", FRONT + step, str(product.group)):
                byte = product.right.compute(out, self.simd, product.right_dtype)
                out.line(f"group = push_byte(group, u32({byte}))")
            out.line(f"store_group({packed}, step * {width}, group)")

    def pack_transposing(self, packed: str) -> None:
        out, product, width, side = self.out, self.product, self.width, self.product.lanes
        square = out.scratch("square", product.dtype, side * side)
        across, edge = Axis((self.columns,)), Local("edge").expr
        with out.block(f"for edge in range(0, live, {side})"):
            out.line(f"columns = min(live - edge, {side})")
            with self.depth.vectors(out, FRONT, "steps", side) as (done, simd):
                with across.steps(out, "column", PANEL * width + edge, "columns") as column:
                    product.right.write(out, simd, square, column * side, product.dtype)
                into = f"{packed}, {out.dim(done * width + edge)}, {width}, {side}"
                out.line(f"transpose_tile({into}, {square}, 0, {side}, columns, {side})")
        across.go_to(out, PANEL * width)

    def upcoming(self) -> str:
        """The arguments that have the tiles of a block share the prefetching of the next panel."""
        out, product, width, lanes = self.out, self.product, self.width, self.product.lanes
        load = next(iter(product.right.loads), None)
        if load is None or (pitch := self.depth.stride(load.indices[0])) is None:
            return _NOTHING_TO_PREFETCH
        buffer = load.arguments[0]
        if pitch == width:  # it follows this one in memory, and each tile fetches a stretch of it
            here = out.dim(self.corner(load, PANEL, FRONT))
            out.line(f"pace = {width * self.height - 1} // max(count, {self.height}) + 1")
            start = f"{here} + steps * ({width} + first // {self.height} * pace)"
            return f"{buffer}, {start}, pace, pace * {product.group} // 2"
        if product.right_is_transposed:  # each column is a stream, which the hardware follows
            return _NOTHING_TO_PREFETCH
        if self.is_one_slab or self.blocking.strip > 1:
            following = self.corner(load, PANEL + 1, FRONT)
        else:
            following = self.corner(load, PANEL, FRONT + self.blocking.slab)
        # The last few tiles fetch two vectors of each row. Rows that are far apart compete for a
        # few sets of the cache, so what came sooner would not last.
        turn = f"((count - 1 - first) // {self.height})"
        is_due = f"({turn} <= {width // lanes // 2})"
        start = f"{out.dim(following)} + {turn} * {2 * lanes}"
        return f"{buffer}, {start}, {is_due} * {out.dim(pitch)}, {lanes}"

    def shapes(self) -> str:
        """The arguments that tell `multiply_tile` which shapes of tile it may meet."""
        lanes, columns = self.product.lanes, self.columns.extent
        most = self.width // lanes
        vectors = ceil_divide(columns, lanes) if isinstance(columns, int) else most
        heights, widths = _piece_sizes(self.rows.extent, self.height), _piece_sizes(vectors, most)
        return f"{heights:#b}, {widths:#b}, {lanes}, {self.width}"

    def tiles(self, left: str, panel: str) -> None:
        """Multiply the block by the panel, and after the last slab finish each tile while hot."""
        out, height, width, dtype = self.out, self.height, self.width, self.product.dtype
        strip, tallest, upcoming = self.blocking.strip, self.blocking.tallest, self.upcoming()
        room = (height if self.is_one_slab else strip * tallest) * width
        sums, row = out.scratch("sums", dtype, room), f"tile + row * {width}, {width}, {width}"
        is_last = f"front + steps == {out.dim(self.depth.extent)}"
        in_thin_slabs = not self.is_one_slab and self.blocking.slab < RUN
        is_continued = f"front % {RUN} > 0" if in_thin_slabs else "front > 0"
        with out.block(f"for first in range(0, count, {height})"):
            out.line(f"rows = min(count - first, {height})")
            place = f"(panel % {strip} * {tallest} + first) * {width}"
            out.line(f"tile = {0 if self.is_one_slab else place}")
            into = f"{sums}, tile, {is_continued}"
            shape = f"{self.shapes()}, rows, {self.simd.live}, steps"
            out.line(f"multiply_tile({into}, {shape}, {left}, {panel}, {upcoming})")
            if in_thin_slabs:
                sums = self.add_finished_run(sums, room, row, is_last)
            finished = "rows" if self.is_one_slab else f"rows * ({is_last})"
            with self.rows.steps(out, "row", TOP + FIRST, finished):
                self.epilogue(f"load({sums}, {row})")

    def add_finished_run(self, sums: str, room: int, row: str, is_last: str) -> str:
        """Several thin slabs make a run, which is then added to the totals that this gives."""
        out = self.out
        totals = out.scratch("totals", self.product.dtype, room)
        with out.block(f"for row in range(rows * ({is_last} or (front + steps) % {RUN} == 0))"):
            run = f"load({sums}, {row})"
            total = f"add({run}, load({totals}, {row})) if front >= {RUN} else {run}"
            out.line(f"store({totals}, {row}, {total})")
        return totals

    def epilogue(self, sums: str) -> None:
        for instruction in self.product.kernel.instructions:
            result = instruction.result
            if instruction is self.product.dot:
                self.out.line(f"{name(result)} = {converter(result.dtype)}({sums})")
            elif result.variables.isdisjoint(self.depth.loops):
                write_statement(self.out, instruction, self.simd)
                if instruction.op in ("load", "store") and self.rows.loops:
                    self.prefetch_below(*instruction.arguments[:2])

    def prefetch_below(self, buffer: Buffer, index: Dim) -> None:
        """Ask for the next tile's row. Rows are too short for the hardware to see them coming."""
        if (pitch := stride(index, self.rows.loops[-1])) and stride(index, self.columns) == 1:
            below = self.out.dim(index + self.height * pitch)
            self.out.line(f"prefetch({buffer}, {below}, {self.width})")


def _piece_sizes(total: Dim, most: int) -> int:
    """A bit for each size of piece to have code for, when `total` is cut into pieces of `most`."""
    if isinstance(total, int):
        sizes = {min(total, most), total % most}
    else:
        sizes = {min(2, most), min(4, most), most}
    return sum(1 << size for size in sizes if size)
