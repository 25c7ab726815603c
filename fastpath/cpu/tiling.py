"""The source of a kernel as tiles: for a matrix product, or for an operand read transposed.

Two of the kernel's loops become the rows and the columns of a tile. Something fills a small tile
of scratch memory, and the rest of the kernel then runs on its rows, while they are in cache.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fastpath.cpu.source import KernelSource, Packing, Writer, ceil_divide
from fastpath.cpu.statements import SHORT_STRIDES, Simd, load, name, write_statement
from fastpath.cpu.target import Target
from fastpath.cpu.vectorisation import estimate_work
from fastpath.plan.costs import typical
from fastpath.plan.indices import is_affine, stride
from refimpl.ir import dims
from refimpl.ir.dims import Dim, product, substitute
from refimpl.ir.types import FLOAT32, FLOAT64
from refimpl.loops.indices import Variable, flatten_index
from refimpl.loops.kernel import Buffer, Instruction, Kernel

_SHORTEST_SIDE = 8


@dataclass(frozen=True)
class _Matrix:
    """A load whose index has a fixed stride for each loop."""

    buffer: Buffer
    index: Dim

    def stride(self, variable: Variable | None) -> Dim:
        return (stride(self.index, variable) or 0) if variable else 0

    def start(self, out: Writer, **steps: Variable | None) -> str:
        """The index, with some loops at the step that a variable of the source holds."""
        replaced = {it: dims.symbol(text) for text, it in steps.items() if it}
        return out.dim(substitute(self.index, replaced))


def _matrix(instruction: Instruction) -> _Matrix | None:
    match instruction.op, *instruction.arguments:
        case "load", buffer, index, None if is_affine(index):
            return _Matrix(buffer, index)
    return None


class _Tiled:
    """The loops that both kinds share. A unit of work is a block of rows by `width` columns."""

    def __init__(
        self, kernel: Kernel, rows: Variable | None, columns: Variable, width: int
    ) -> None:
        self.kernel, self.out, self.rows, self.columns = kernel, Writer(kernel), rows, columns
        self.batch = [it for it in kernel.variables if it not in (rows, columns)]
        self.height: Dim = rows.extent if rows else 1
        self.simd = Simd(columns, width, str(width) if columns.extent % width == 0 else "live")
        self.panels = ceil_divide(columns.extent, width)

    @contextmanager
    def units(self, blocks: Dim, block_height: Dim) -> Iterator[None]:
        out, width = self.out, self.simd.lanes
        self.counts = {
            **{repr(it): it.extent for it in self.batch},
            "block": blocks,
            "panel": self.panels,
        }
        with out.block("for unit in range(start, stop)"):
            out.split_unit(self.counts)
            out.line(f"{self.columns} = panel * {width}")
            out.line(f"live = min({out.dim(self.columns.extent - self.columns.expr)}, {width})")
            out.line(f"top = block * {out.factor(block_height)}")
            out.line(f"bottom = min(top + {out.dim(block_height)}, {out.dim(self.height)})")
            yield

    @contextmanager
    def tiles(self, tile_height: int) -> Iterator[None]:
        with self.out.block(f"for first in range(top, bottom, {tile_height})"):
            self.out.line(f"rows = min(bottom - first, {tile_height})")
            yield

    def finish_rows(self, tiles: dict[Instruction, str], done: Collection[Instruction]) -> None:
        """The rest of the kernel, given scratch tiles that hold the results of some instructions."""
        width = self.simd.lanes
        with self.out.block("for row in range(rows)"):
            if self.rows:
                self.out.line(f"{self.rows} = first + row")
            for instruction in self.kernel.instructions:
                if instruction in tiles:
                    row = f"load({tiles[instruction]}, row * {width}, {width}, {width})"
                    self.out.line(f"{name(instruction.result)} = {row}")
                elif instruction not in done:
                    write_statement(self.out, instruction, self.simd)

    def transpose(
        self, target: str, row: str, matrix: _Matrix, start: str, count: str, side: int
    ) -> None:
        """Fill `side` rows of `target` from a matrix whose columns are contiguous."""
        step = self.out.factor(matrix.stride(self.columns))
        with self.out.block(f"for column in range(0, live, {side})"):
            into = f"{target}, {row}column, {self.simd.lanes}, {side}"
            source = f"{matrix.buffer}, {start} + column*{step}, {step}"
            self.out.line(f"transpose_tile({into}, {source}, live - column, {count})")


def write_transposing(kernel: Kernel, target: Target) -> KernelSource | None:
    """Tiles for a pointwise kernel, if it reads across the direction in which it writes."""
    if (
        kernel.ordered
        or len(kernel.all_variables) != len(kernel.variables)
        or kernel.find("scan", "sort", "reduction", "dot")
    ):
        return None
    long = [it for it in kernel.variables if typical(it.extent) >= _SHORTEST_SIDE]
    columns = next(
        (it for it in long if stride(kernel.find("store")[-1].indices[0], it) == 1), None
    )
    for rows in long if columns else ():
        across = {
            instruction: matrix
            for instruction in kernel.find("load")
            if (matrix := _matrix(instruction)) and matrix.buffer.dtype.itemsize >= 4
            if matrix.stride(rows) == 1 and matrix.stride(columns) not in (0, 1, *SHORT_STRIDES)
        }
        if across and columns:
            side = target.vector_bytes // max(it.buffer.dtype.itemsize for it in across.values())
            tiled = _Tiled(kernel, rows, columns, 4 * side)
            tiles = {
                it: tiled.out.scratch(f"tile{it.result.number}", it.result.dtype, 4 * side * side)
                for it in across
            }
            with tiled.units(ceil_divide(rows.extent, 4 * side), 4 * side), tiled.tiles(side):
                for instruction, matrix in across.items():
                    tiled.transpose(
                        tiles[instruction],
                        "",
                        matrix,
                        matrix.start(tiled.out, first=rows),
                        "rows",
                        side,
                    )
                tiled.finish_rows(tiles, ())
            return tiled.out.finish(product(tiled.counts.values()), estimate_work(kernel) // 8, {})
    return None


def write_matmul(
    kernel: Kernel, constants: Collection[Buffer], target: Target, threads: int
) -> KernelSource | None:
    """Tiles for a kernel whose only inner loop is a dot product of two float matrices."""
    match kernel.find("dot", "reduction", "scan", "sort"):
        case [dot] if (
            dot.op == "dot" and len(dot.loops) == 1 and dot.result.dtype in (FLOAT32, FLOAT64)
        ):
            operands = [_matrix(kernel.instructions[temp.number]) for temp in dot.arguments[1:]]
        case _:
            return None
    if not (operands[0] and operands[1]):
        return None
    stored = kernel.find("store")[-1].indices[0]
    for columns in sorted(kernel.variables, key=lambda it: stride(stored, it) != 1):
        for left, right in (operands[0], operands[1]), (operands[1], operands[0]):
            if (
                left.stride(columns) == 0 != right.stride(columns)
                and typical(columns.extent) >= _SHORTEST_SIDE
            ):
                candidates = [it for it in kernel.variables if right.stride(it) == 0]
                rows = max(reversed(candidates), key=lambda it: typical(it.extent), default=None)
                if rows or right.buffer in constants:  # or nothing would repay the packing
                    return _Matmul(kernel, dot, rows, columns, target).source(
                        left, right, constants, threads
                    )
    return None


class _Matmul(_Tiled):
    def __init__(
        self,
        kernel: Kernel,
        dot: Instruction,
        rows: Variable | None,
        columns: Variable,
        target: Target,
    ) -> None:
        self.dot, self.depth = dot, dot.loops[0]
        self.side = target.vector_bytes // dot.result.dtype.itemsize
        # The sums, a row of the panel and one broadcast element must all fit in registers.
        vectors = target.vector_registers // 8
        while vectors > 1 and typical(columns.extent) <= vectors // 2 * self.side:
            vectors //= 2
        self.tile_height = min((target.vector_registers - 2) // vectors - 1, 8) if rows else 1
        super().__init__(kernel, rows, columns, vectors * self.side)

    def source(
        self, left: _Matrix, right: _Matrix, constants: Collection[Buffer], threads: int
    ) -> KernelSource:
        out, width, depth, height = self.out, self.simd.lanes, self.depth, self.tile_height
        tile = out.scratch("tile", self.dot.result.dtype, height * width)
        packing = self.packing(right) if right.buffer in constants else None
        # More threads need more units, at the price of reading each panel more often.
        blocks = ceil_divide(self.height, max(384 // max(threads, 2), 48))
        block_height = (
            self.height
            if blocks == 1
            else ((self.height + blocks - 1) // blocks + height - 1) // height * height
        )
        with self.units(blocks, block_height):
            if packing:
                outer = [it for it in self.batch if right.stride(it) != 0]
                number = flatten_index(
                    (*(it.expr for it in outer), dims.symbol("panel")),
                    (*(it.extent for it in outer), self.panels),
                )
                out.line(f"origin = {out.dim(number * depth.extent * width)}")
                # The tiles of a block share the prefetching of the next panel.
                out.line(f"pace = {width * height} // max(bottom - top, {height}) + 1")
                ahead = f"origin + {out.factor(depth.extent)} * ({width} + (first - top) // {height} * pace)"
                panel = f"{right.buffer}, origin, {out.dim(depth.extent)}, {ahead}, pace"
            else:
                panel = f"{self.pack(right)}, 0, {out.dim(depth.extent)}, 0, 0"
            with self.tiles(height):
                start = _Matrix(left.buffer, substitute(left.index, {depth: 0})).start(
                    out, first=self.rows
                )
                strides = f"{out.dim(left.stride(self.rows))}, {out.dim(left.stride(depth))}"
                out.line(
                    f"multiply_tile({tile}, {height}, {width}, rows, {left.buffer}, {start}, {strides}, {panel})"
                )
                self.finish_rows(
                    {self.dot: tile},
                    [it for it in self.kernel.instructions if depth in it.result.variables],
                )
        packings = {right.buffer.number: packing} if packing else {}
        return out.finish(product(self.counts.values()), estimate_work(self.kernel) // 32, packings)

    def packing(self, right: _Matrix) -> Packing | None:
        """How to pack a constant once and for all, unless sizes decide that or others read it."""
        loops = [*(it for it in self.batch if right.stride(it) != 0), self.depth, self.columns]
        offset = substitute(right.index, dict.fromkeys(loops, 0))
        shape, strides = tuple(it.extent for it in loops), tuple(map(right.stride, loops))
        readers = [it for it in self.kernel.find("load") if it.arguments[0] == right.buffer]
        if len(readers) > 1 or not all(isinstance(it, int) for it in (offset, *shape, *strides)):
            return None
        return Packing(offset, shape, strides, self.simd.lanes)  # type: ignore[arg-type]

    def pack(self, right: _Matrix) -> str:
        """Copy this unit's columns of the right operand into consecutive rows of scratch."""
        out, depth, width = self.out, self.depth, self.simd.lanes
        packed = out.scratch("packed", right.buffer.dtype, (depth.extent + self.side) * width)
        if right.stride(depth) == 1 and right.stride(self.columns) != 1:
            with out.block(f"for {depth} in range(0, {out.dim(depth.extent)}, {self.side})"):
                count = f"min({out.dim(depth.extent - depth.expr)}, {self.side})"
                self.transpose(
                    packed, f"{depth}*{width} + ", right, out.dim(right.index), count, self.side
                )
        else:
            with out.block(f"for {depth} in range({out.dim(depth.extent)})"):
                row = load(out, right.buffer, right.index, self.simd)
                out.line(f"store({packed}, {depth}*{width}, {width}, {width}, {row})")
        return packed
