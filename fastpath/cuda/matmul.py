"""A kernel whose only inner loops are a dot product's, as a tiled matrix product.

The loops that only the left factor has are the *rows*, those that only the right one has are the
*columns*, and those of the dot product are the *depth*. Each may be several loops, so a convolution
is a product too. A block computes a slab of both factors into shared memory, and each thread
multiplies them into a small tile of sums in its registers. Those are added up in shared memory,
from where the epilogue takes them in the order that suits its stores.
"""

import math
from itertools import product as pairs

from fastpath.cpu.source import ceil_divide
from fastpath.cuda import scalars
from fastpath.cuda.scalars import call
from fastpath.cuda.source import KernelSource, SharedArray, local
from fastpath.cuda.statements import Scope, name
from fastpath.cuda.target import Target, power_of_two_from
from fastpath.cuda.tiles import Side, count_tiles, each_place, each_tile, if_inside
from fastpath.plan.costs import typical
from refimpl.ir.dims import minimum, product
from refimpl.ir.types import is_float
from refimpl.loops.instructions import Instruction
from refimpl.loops.kernel import Kernel

#: Products are summed in runs of this many, so that a long sum's error stays small.
_RUN = 256
_SHORTEST_SIDE = 4


def write_matmul(kernel: Kernel, target: Target) -> KernelSource | None:
    match [it for it in kernel.instructions if it.loops]:
        case [dot] if dot.op == "dot" and dot.loops[0].level == len(kernel.variables):
            tiled = _Product(kernel, dot, target)
            return tiled.source() if tiled.repays_tiles() else None
    return None


class _Product(Scope):
    def __init__(self, kernel: Kernel, dot: Instruction, target: Target) -> None:
        super().__init__(kernel)
        self.dot, self.block, self.side = dot, target.block, math.isqrt(target.block)
        self.dtype = scalars.working(dot.result.dtype)
        self.left, self.right = (kernel.instructions[it.number] for it in dot.arguments[1:])
        left, right = self.left.result.variables, self.right.result.variables
        rows = tuple(it for it in kernel.variables if it in left - right)
        columns = tuple(it for it in kernel.variables if it in right - left)
        self.batch = [it for it in kernel.variables if it not in rows + columns]

        # A thread's tile is as large as shared memory allows, unless that leaves the device idle.
        counts = [
            typical(product(it.extent for it in loops)) for loops in (rows, columns, self.batch)
        ]
        is_large = self.dtype.itemsize == 4 and math.prod(counts) >= 8 * target.threads
        self.height, self.width = (
            min(power_of_two_from(-(-count // self.side)), most)
            for count, most in zip(counts, (8 if is_large else 4, 4), strict=False)
        )
        self.rows = Side("row", rows, self.height * self.side)
        self.columns = Side("column", columns, self.width * self.side)
        slab = min(self.side * 4, 64 // self.dtype.itemsize)
        self.depth = Side(
            "depth", dot.loops, max(slab, self.block // min(self.rows.length, self.columns.length))
        )

    def repays_tiles(self) -> bool:
        is_plain = not self.kernel.ordered and all(it in self.effects() for it in self.checks)
        return (
            is_plain
            and min(typical(self.rows.extent), typical(self.columns.extent)) >= _SHORTEST_SIDE
        )

    def source(self) -> KernelSource:
        out, rows, columns, depth = self.out, self.rows, self.columns, self.depth
        # Odd pitches spread a column over the banks.
        self.lefts = out.shared("lefts", self.dtype, depth.length * (rows.length + 1))
        self.rights = out.shared("rights", self.dtype, depth.length * (columns.length + 1))
        self.totals = out.shared("totals", self.dtype, rows.length * (columns.length + 1))
        out.split(local("thread"), [("y", self.side), ("x", self.side)])
        self.compute(it for it in self.kernel.instructions if it.op == "constant")
        slabs = _RUN // depth.length
        with each_tile(self, self.batch, rows, columns):
            for _, place in self.sums():
                out.line(self.totals.store(place, scalars.literal(0, self.dtype)))
            with out.block(f"for run in range({out.dim(ceil_divide(depth.tiles, slabs))})"):
                out.line(
                    " = ".join([*(it for it, _ in self.sums()), scalars.literal(0, self.dtype)])
                )
                first = local("run") * slabs
                stop = out.dim(minimum(first + slabs, depth.tiles))
                with out.block(f"for depth_tile in range({out.dim(first)}, {stop})"):
                    self.fill(self.lefts, self.left, rows)
                    self.fill(self.rights, self.right, columns)
                    out.line("barrier()")
                    self.multiply()
                    out.line("barrier()")
                for total, place in self.sums():
                    out.line(
                        self.totals.store(
                            place, call("add", self.dtype, self.totals.load(place), total)
                        )
                    )
            out.line("barrier()")
            self.write_epilogue()
            out.line("barrier()")
        return out.finish(self.block, count_tiles(self.batch, rows, columns))

    def sums(self) -> list[tuple[str, str]]:
        """A thread's registers, and their places among the totals. They are `side` apart."""
        pitch = self.columns.length + 1
        corner = local("y") * pitch + local("x")
        return [
            (f"sum{i}_{j}", self.out.dim(corner + (i * pitch + j) * self.side))
            for i, j in pairs(range(self.height), range(self.width))
        ]

    def fill(self, slab: SharedArray, factor: Instruction, side: Side) -> None:
        loads = [it for it in self.needed([factor]) if it.op == "load"]
        order = (side, self.depth) if self.depth.is_contiguous_in(loads) else (self.depth, side)
        with each_place(self, self.block, *order):
            self.out.line(f"element = {scalars.literal(0, self.dtype)}")
            with if_inside(self, *order):
                self.compute([factor])
                element = scalars.cast(name(factor.result), factor.result.dtype, self.dtype)
                self.out.line(f"element = {element}")
            self.out.line(slab.store(f"depth*{side.length + 1} + {side.name}", "element"))

    def multiply(self) -> None:
        out, dtype = self.out, self.dtype
        with out.block(f"for depth in range({self.depth.length})"):
            for slab, side, own in (self.lefts, self.rows, "y"), (self.rights, self.columns, "x"):
                for at, offset in enumerate(range(0, side.length, self.side)):
                    place = local("depth") * (side.length + 1) + local(own) + offset
                    out.line(f"{side.name}{at} = {slab.load(out.dim(place))}")
            for i, j in pairs(range(self.height), range(self.width)):
                total, factors = f"sum{i}_{j}", (f"row{i}", f"column{j}")
                if is_float(dtype):
                    out.line(f"{total} = {call('fma', dtype, *factors, total)}")
                else:
                    out.line(f"{total} = {call('add', dtype, call('mul', dtype, *factors), total)}")

    def write_epilogue(self) -> None:
        order = (self.rows, self.columns)
        order = order[::-1] if self.rows.is_contiguous_in(self.stores) else order
        with each_place(self, self.block, *order), if_inside(self, *order):
            total = self.totals.load(f"row*{self.columns.length + 1} + column")
            self.give(self.dot.result, scalars.cast(total, self.dtype, self.dot.result.dtype))
            self.compute(self.effects())
            self.write_stores()
