"""The source of a matrix product, with whatever was fused after it as an epilogue on each tile.

The right operand is read as *panels*: a few vectors wide, with their rows one after the other. A
constant is packed so once; anything else is packed by the unit of work that uses it.
"""

from collections.abc import Collection
from itertools import permutations
from typing import Any

from fastpath.cpu.source import KernelSource, Local, Packing, ceil_divide
from fastpath.cpu.statements import load
from fastpath.cpu.target import Target
from fastpath.cpu.tiling import FIRST, SHORTEST_SIDE, Matrix, Tiled
from fastpath.cpu.vectorisation import estimate_work
from fastpath.plan.costs import typical
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim
from refimpl.loops.indices import Variable, flatten_index
from refimpl.loops.kernel import Buffer, Kernel


def write_matmul(
    kernel: Kernel, constants: Collection[Buffer], target: Target, threads: int
) -> KernelSource | None:
    """Tiles for a kernel whose only inner loop is a dot product of 32- or 64-bit matrices."""
    inner = [instruction for instruction in kernel.instructions if instruction.loops]
    if [(it.op, len(it.loops)) for it in inner] != [("dot", 1)]:
        return None
    operands = (Matrix.of(kernel.instructions[number]) for number in inner[0].uses)
    matrices = [it for it in operands if it and it.buffer.dtype.itemsize >= 4]
    stored = kernel.find("store")[-1].indices[0]
    for columns in sorted(kernel.variables, key=lambda it: stride(stored, it) != 1):
        for left, right in permutations(matrices, 2):
            is_long = typical(columns.extent) >= SHORTEST_SIDE
            if is_long and left.stride(columns) == 0 and right.stride(columns) != 0:
                candidates = [it for it in reversed(kernel.variables) if right.stride(it) == 0]
                rows = max(candidates, key=lambda it: typical(it.extent), default=None)
                if rows or right.buffer in constants:  # or nothing would repay the packing
                    matmul = _Matmul(kernel, rows, columns, target)
                    return matmul.source(left, right, right.buffer in constants, threads)
    return None


class _Matmul(Tiled):
    def __init__(
        self, kernel: Kernel, rows: Variable | None, columns: Variable, target: Target
    ) -> None:
        (self.dot,) = kernel.find("dot")
        (self.depth,) = self.dot.loops
        self.side = target.vector_bytes // self.dot.result.dtype.itemsize
        vectors = target.vector_registers // 8
        while vectors > 1 and typical(columns.extent) <= vectors // 2 * self.side:
            vectors //= 2
        # The sums, a row of the panel and one broadcast element must all fit in registers.
        self.tile_height = min((target.vector_registers - 2) // vectors - 1, 8) if rows else 1
        super().__init__(kernel, rows, columns, vectors * self.side)

    def source(self, left: Matrix, right: Matrix, is_constant: bool, threads: int) -> KernelSource:
        out, depth, height = self.out, self.depth, self.tile_height
        tile = out.scratch("tile", self.dot.result.dtype, height * self.width)
        packing = self.packing(right) if is_constant else None
        # More threads need more units, at the price of reading each panel more often.
        blocks = ceil_divide(self.height, max(384 // max(threads, 2), 48))
        block_height = ceil_divide((self.height + blocks - 1) // blocks, height) * height
        with self.units(blocks, block_height):
            panel, upcoming = self.find_panel(right) if packing else self.pack_panel(right)
            with self.tiles(height):
                corner = left.at({depth: 0, self.rows: FIRST})
                layout = ", ".join(
                    map(out.dim, [corner, left.stride(self.rows), left.stride(depth)])
                )
                operands = f"{left.buffer}, {layout}, {panel}, {out.dim(depth.extent)}"
                out.line(f"ahead = {upcoming}")
                out.line(
                    f"multiply_tile({tile}, {height}, {self.width}, rows, {operands}, "
                    f"{right.buffer}, ahead, pace)"
                )
                in_tile = [it for it in self.kernel.instructions if depth in it.result.variables]
                self.finish_rows({self.dot: tile}, in_tile)
        packings = {right.buffer.number: packing} if packing else {}
        return out.finish(self.unit_count(blocks), estimate_work(self.kernel) // 32, packings)

    def batch_of(self, right: Matrix) -> list[Variable]:
        return [it for it in self.batch if right.stride(it) != 0]

    def packing(self, right: Matrix) -> Packing | None:
        """How to pack a constant once and for all, unless sizes decide that or others read it."""
        loops = [*self.batch_of(right), self.depth, self.columns]
        offset: Any = right.at(dict.fromkeys(loops, 0))
        shape: Any = tuple(it.extent for it in loops)
        strides: Any = tuple(map(right.stride, loops))
        readers = [it for it in self.kernel.find("load") if it.arguments[0] == right.buffer]
        is_fixed = all(isinstance(it, int) for it in (offset, *shape, *strides))
        return (
            Packing(offset, shape, strides, self.width) if is_fixed and len(readers) == 1 else None
        )

    def find_panel(self, right: Matrix) -> tuple[str, str]:
        """Where this unit's panel is, and the part of the next one that a tile prefetches."""
        out, batch, height = self.out, self.batch_of(right), self.tile_height
        index: tuple[Dim, ...] = (*(it.expr for it in batch), Local("panel").expr)
        number = flatten_index(index, (*(it.extent for it in batch), self.panels))
        out.line(f"origin = {out.dim(number * self.depth.extent * self.width)}")
        out.line(f"pace = {self.width * height} // max(bottom - top, {height}) + 1")
        share = f"{self.width} + (first - top) // {height} * pace"
        return f"{right.buffer}, origin", f"origin + {out.factor(self.depth.extent)} * ({share})"

    def pack_panel(self, right: Matrix) -> tuple[str, str]:
        """As `find_panel`, after copying this unit's columns into scratch."""
        out, depth, width, side = self.out, self.depth, self.width, self.side
        packed = out.scratch("packed", right.buffer.dtype, (depth.extent + side) * width)
        if right.stride(depth) == 1 and right.stride(self.columns) != 1:
            with out.block(f"for {depth} in range(0, {out.dim(depth.extent)}, {side})"):
                count = f"min({out.dim(depth.extent - depth.expr)}, {side})"
                self.transpose(packed, depth.expr, right, count, side)
        else:
            with out.block(f"for {depth} in range({out.dim(depth.extent)})"):
                row = load(out, right.buffer, right.index, self.simd)
                out.line(f"store({packed}, {depth}*{width}, {width}, {width}, {row})")
        # Each of the first few tiles prefetches one more vector of the next unit's rows.
        out.line(f"pace = {out.dim(right.stride(depth))}")
        share = f"min((first - top) // {self.tile_height} * {side}, {width})"
        return f"{packed}, 0", f"{out.dim(right.at({depth: 0}) + width)} + {share}"
