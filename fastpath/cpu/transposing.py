"""The source of a pointwise kernel that reads across the direction in which it writes.

Two of its loops become the rows and the columns of a block. What lies the wrong way is transposed
into scratch memory, a square of registers at a time, and the kernel then runs along the rows.
"""

from fastpath.cpu.source import KernelSource, Local, Writer, ceil_divide
from fastpath.cpu.statements import SHORT_STRIDES, Simd, name, write_statement
from fastpath.cpu.target import Target
from fastpath.cpu.vectorisation import estimate_work
from fastpath.plan.costs import typical
from fastpath.plan.indices import is_affine, stride
from fastpath.plan.memory import ALIGNMENT
from refimpl.ir.dims import product, substitute
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Instruction
from refimpl.loops.kernel import Kernel

_SHORTEST_SIDE, _LARGEST_SQUARE = 8, 16
#: The sides of a block. Memory is only fast where many bytes in a row are used together.
_HEIGHT_IN_BYTES, _WIDTH = 1024, 128


def write_transposing(kernel: Kernel, target: Target) -> KernelSource | None:
    if kernel.ordered or any(instruction.loops for instruction in kernel.instructions):
        return None
    long = [it for it in kernel.variables if typical(it.extent) >= _SHORTEST_SIDE]
    stored = kernel.find("store")[-1].indices[0]
    for columns, rows in ((a, b) for a in long if stride(stored, a) == 1 for b in long):
        if across := [it for it in kernel.find("load") if _lies_across(it, rows, columns)]:
            return _Blocks(kernel, rows, columns, across, target).source()
    return None


def _lies_across(load: Instruction, rows: Variable, columns: Variable) -> bool:
    _, index, mask = load.arguments
    is_plain = mask is None and is_affine(index) and stride(index, rows) == 1
    return is_plain and stride(index, columns) not in (0, 1, *SHORT_STRIDES)


class _Blocks:
    """A unit of work is one block."""

    def __init__(
        self,
        kernel: Kernel,
        rows: Variable,
        columns: Variable,
        across: list[Instruction],
        target: Target,
    ) -> None:
        self.kernel, self.out, self.rows, self.columns = kernel, Writer(kernel), rows, columns
        itemsize = max(it.result.dtype.itemsize for it in across)
        self.side = min(target.vector_bytes // itemsize, _LARGEST_SQUARE)
        self.height = _HEIGHT_IN_BYTES // itemsize
        self.lanes = self.side * (2 if typical(columns.extent) > self.side else 1)
        width = min(_WIDTH, columns.extent) if isinstance(columns.extent, int) else _WIDTH
        # The padding keeps the rows of a square from competing for one set of the cache.
        self.pitch = width + -width % self.lanes + ALIGNMENT // itemsize
        self.blocks = {
            it: self.out.scratch(
                f"block{it.result.number}", it.result.dtype, self.height * self.pitch
            )
            for it in across
        }

    def source(self) -> KernelSource:
        out, rows, columns = self.out, self.rows, self.columns
        counts = {repr(it): it.extent for it in self.kernel.variables if it not in (rows, columns)}
        counts["band"] = ceil_divide(rows.extent, self.height)
        counts["strip"] = ceil_divide(columns.extent, _WIDTH)
        with out.block("for unit in range(start, stop)"):
            out.split_unit(counts)
            out.line(f"top, left = band * {self.height}, strip * {_WIDTH}")
            out.line(f"height = min({out.dim(rows.extent)} - top, {self.height})")
            out.line(f"width = min({out.dim(columns.extent)} - left, {_WIDTH})")
            self.transpose()
            self.run_along_rows()
        return out.finish(product(counts.values()), estimate_work(self.kernel) // 8, {})

    def transpose(self) -> None:
        out, side = self.out, self.side
        top, left, row, column = (Local(it).expr for it in ("top", "left", "row", "column"))
        corner = {self.rows: top + row, self.columns: left + column}
        with (
            out.block(f"for column in range(0, width, {side})"),
            out.block(f"for row in range(0, height, {side})"),
        ):
            size = f"width - column, {self.count('height - row', self.rows, side)}"
            for load, block in self.blocks.items():
                buffer, index, _ = load.arguments
                start, step = substitute(index, corner), stride(index, self.columns) or 0
                into = f"{block}, row * {self.pitch} + column, {self.pitch}, {side}"
                source = f"{buffer}, {out.dim(start)}, {out.dim(step)}"
                beside = out.dim(start + side * step + side - 1)
                out.line(f"prefetch_rows({buffer}, {beside}, {out.dim(step)}, {side})")
                out.line(f"transpose_tile({into}, {source}, {size})")

    def run_along_rows(self) -> None:
        out, lanes = self.out, self.lanes
        with (
            out.block("for row in range(height)"),
            out.block(f"for column in range(0, width, {lanes})"),
        ):
            out.line(f"{self.rows}, {self.columns} = top + row, left + column")
            out.line(f"live = {self.count('width - column', self.columns, lanes)}")
            for instruction in self.kernel.instructions:
                if block := self.blocks.get(instruction):
                    place = f"{block}, row * {self.pitch} + column, {lanes}, {lanes}"
                    out.line(f"{name(instruction.result)} = load({place})")
                else:
                    write_statement(out, instruction, Simd(self.columns, lanes, "live"))

    def count(self, remaining: str, variable: Variable, step: int) -> str:
        """How much of a step exists."""
        return str(step) if variable.extent % step == 0 else f"min({remaining}, {step})"
