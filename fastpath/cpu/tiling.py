"""The source of a kernel as tiles, for a transposed operand here and for a product in `matmul.py`.

Two of the kernel's loops become the rows and the columns of a tile. Something fills a small tile
of scratch memory, and the rest of the kernel then runs on its rows, while they are in cache.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fastpath.cpu.source import KernelSource, Local, Writer, ceil_divide
from fastpath.cpu.statements import SHORT_STRIDES, Simd, name, write_statement
from fastpath.cpu.target import Target
from fastpath.cpu.vectorisation import estimate_work
from fastpath.plan.costs import typical
from fastpath.plan.indices import is_affine, stride
from refimpl.ir.dims import Dim, product, substitute
from refimpl.loops.indices import Variable
from refimpl.loops.kernel import Buffer, Instruction, Kernel

SHORTEST_SIDE = 8
#: The first row of the current tile.
FIRST = Local("first").expr


@dataclass(frozen=True)
class Matrix:
    """A load whose index has a fixed stride for each loop."""

    buffer: Buffer
    index: Dim

    @staticmethod
    def of(instruction: Instruction) -> Matrix | None:
        if instruction.op != "load":
            return None
        buffer, index, mask = instruction.arguments
        return Matrix(buffer, index) if mask is None and is_affine(index) else None

    def stride(self, variable: Variable | None) -> Dim:
        return (stride(self.index, variable) or 0) if variable else 0

    def at(self, steps: dict[Variable | None, Dim]) -> Dim:
        return substitute(self.index, steps)


class Tiled:
    """The loops around the tiles. A unit of work is a block of rows by `width` columns."""

    def __init__(
        self, kernel: Kernel, rows: Variable | None, columns: Variable, width: int
    ) -> None:
        self.kernel, self.out = kernel, Writer(kernel)
        self.rows, self.columns, self.width = rows, columns, width
        self.batch = [it for it in kernel.variables if it not in (rows, columns)]
        self.height: Dim = rows.extent if rows else 1
        self.simd = Simd(columns, width, str(width) if columns.extent % width == 0 else "live")
        self.panels = ceil_divide(columns.extent, width)

    def unit_count(self, blocks: Dim) -> Dim:
        return product([*(it.extent for it in self.batch), blocks, self.panels])

    @contextmanager
    def units(self, blocks: Dim, block_height: Dim) -> Iterator[None]:
        out, columns = self.out, self.columns
        with out.block("for unit in range(start, stop)"):
            batch = {repr(it): it.extent for it in self.batch}
            out.split_unit({**batch, "block": blocks, "panel": self.panels})
            out.line(f"{columns} = panel * {self.width}")
            out.line(f"live = min({out.dim(columns.extent - columns.expr)}, {self.width})")
            out.line(f"top = block * {out.factor(block_height)}")
            out.line(f"bottom = min(top + {out.dim(block_height)}, {out.dim(self.height)})")
            yield

    @contextmanager
    def tiles(self, tile_height: int) -> Iterator[None]:
        with self.out.block(f"for first in range(top, bottom, {tile_height})"):
            self.out.line(f"rows = min(bottom - first, {tile_height})")
            yield

    def finish_rows(self, tiles: dict[Instruction, str], done: Collection[Instruction]) -> None:
        """The rest of the kernel, given scratch tiles that hold the results of some of it."""
        width = self.width
        with self.out.block("for row in range(rows)"):
            if self.rows:
                self.out.line(f"{self.rows} = first + row")
            for instruction in self.kernel.instructions:
                if instruction in tiles:
                    row = f"load({tiles[instruction]}, row * {width}, {width}, {width})"
                    self.out.line(f"{name(instruction.result)} = {row}")
                elif instruction not in done:
                    write_statement(self.out, instruction, self.simd)

    def transpose(self, target: str, row: Dim, matrix: Matrix, count: str, side: int) -> None:
        """Fill `side` rows of `target` from `count` rows of a matrix with contiguous columns."""
        out, column, step = self.out, Local("column").expr, matrix.stride(self.columns)
        with out.block(f"for column in range(0, live, {side})"):
            into = f"{target}, {out.dim(row * self.width + column)}, {self.width}, {side}"
            source = f"{matrix.buffer}, {out.dim(matrix.index + column * step)}, {out.dim(step)}"
            out.line(f"transpose_tile({into}, {source}, live - column, {count})")


def write_transposing(kernel: Kernel, target: Target) -> KernelSource | None:
    """Tiles for a pointwise kernel, if it reads across the direction in which it writes."""
    if kernel.ordered or any(instruction.loops for instruction in kernel.instructions):
        return None
    long = [it for it in kernel.variables if typical(it.extent) >= SHORTEST_SIDE]
    stored = kernel.find("store")[-1].indices[0]
    for columns, rows in ((a, b) for a in long if stride(stored, a) == 1 for b in long):
        across = {
            instruction: Matrix(matrix.buffer, matrix.at({rows: FIRST}))
            for instruction in kernel.instructions
            if (matrix := Matrix.of(instruction)) and matrix.buffer.dtype.itemsize >= 4
            if matrix.stride(rows) == 1 and matrix.stride(columns) not in (0, 1, *SHORT_STRIDES)
        }
        if across:
            side = target.vector_bytes // max(it.result.dtype.itemsize for it in across)
            return _transposing(Tiled(kernel, rows, columns, 4 * side), across, side)
    return None


def _transposing(tiled: Tiled, across: dict[Instruction, Matrix], side: int) -> KernelSource:
    out, blocks = tiled.out, ceil_divide(tiled.height, tiled.width)
    tiles = {
        it: out.scratch(f"tile{it.result.number}", it.result.dtype, side * tiled.width)
        for it in across
    }
    with tiled.units(blocks, tiled.width), tiled.tiles(side):
        for instruction, matrix in across.items():
            tiled.transpose(tiles[instruction], 0, matrix, "rows", side)
        tiled.finish_rows(tiles, ())
    return out.finish(tiled.unit_count(blocks), estimate_work(tiled.kernel) // 8, {})
