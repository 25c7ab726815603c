"""The schedule for a product of quantised operands that have a scale for each block of the depth.

Its kernel is a float dot product over the blocks, and each term of that holds the integer dot
products of one block:

    y[m, n] = dot over b of (scale[m, b], float(dot over j of (a[m, b, j], w[n, b, j])) * s[n, b])

Weights of 4 bits have one integer product for each half of their bytes. They stay packed in their
panels, and the kernel's own shifts and masks unpack them in registers.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from fastpath.cpu.cost_model import estimate_work
from fastpath.cpu.gemm.operands import Axis, Operand
from fastpath.cpu.gemm.panels import PANEL, as_panels
from fastpath.cpu.source import Packing, Schedule
from fastpath.cpu.target import Target
from fastpath.cpu.weights import Weights
from fastpath.loopir.lowering import Lowering, buffer_of, variable_of
from fastpath.loopir.statements import Kind
from fastpath.loopir.values import (
    AddByteProducts,
    Compare,
    Local,
    Var,
    apply,
    ceil_divide,
    constant,
    load,
)
from fastpath.loopir.vectorising import in_lanes
from fastpath.plan.bytewise import GROUP, SIGNED, UNSIGNED
from refimpl.composites.quantisation import INT32
from refimpl.ir.dims import Dim, minimum, product
from refimpl.ir.types import FLOAT32
from refimpl.loops.indices import Variable, unflatten_index
from refimpl.loops.instructions import Constant, Dot, Instruction, Load, Pointwise
from refimpl.loops.kernel import Kernel

#: A tile has this many rows of one panel. A row that is left over takes all of a unit's panels,
#: since memory delivers several streams faster than one.
_HEIGHT, _PANELS = 4, 2
_TALLEST_BLOCK = 64
_BYTE = Local("byte")
#: A row, and the number of a panel among those of the unit.
_Member = tuple[Dim, Dim]


def schedule_block_scaled(kernel: Kernel, weights: Weights, target: Target) -> Schedule | None:
    dots = kernel.all(Dot)
    if len(dots) < 2 or kernel.ordered or dots[-1].result.dtype != FLOAT32:
        return None
    if sum(bool(instruction.loops) for instruction in kernel.instructions) > len(dots):
        return None
    *inner, outer = dots
    found = {_weights_of(kernel, dot, outer, weights) for dot in inner}
    if len(found) > 1 or not (read := found.pop()):
        return None
    loops = _Loops(kernel, inner, outer, read, weights, target)
    return loops.schedule() if read.buffer.number in loops.packings else None


def _operand(kernel: Kernel, number: int) -> Operand:
    return Operand(kernel.needed_for(number)).before_cast


def _weights_of(kernel: Kernel, dot: Dot, outer: Dot, weights: Weights) -> Load | None:
    """The load of the right operand, if both are bytes that a tile can read four at a time."""
    left, right = (_operand(kernel, number) for number in dot.uses)
    depth, loads = Axis(dot.loops), right.loads
    is_nested = len(dot.loops) == 1 and dot.loops[0].parent == outer.loops[-1]
    are_bytes = {left.dtype, right.dtype} == {SIGNED, UNSIGNED}
    is_in_groups = depth.extent % GROUP == 0 and right.variables.issuperset(dot.loops)
    if not (is_nested and are_bytes and is_in_groups):
        return None
    others = [instruction for instruction in right.instructions if instruction not in loads[:1]]
    if not loads or not all(isinstance(other, Constant | Pointwise) for other in others):
        return None
    columns = right.variables.intersection(kernel.variables)
    has_columns = columns and columns.isdisjoint(left.variables)
    is_in_place = left.is_in_memory(left.dtype) and left.is_contiguous(depth)
    is_weight = loads[0].buffer in weights.buffers and loads[0].buffer.dtype.itemsize == 1
    return loads[0] if has_columns and is_in_place and is_weight else None


class _Loops(Lowering):
    def __init__(
        self,
        kernel: Kernel,
        inner: Sequence[Dot],
        outer: Dot,
        read: Load,
        weights: Weights,
        target: Target,
    ) -> None:
        super().__init__(kernel)
        self.inner, self.outer, self.weights = inner, outer, weights
        *batch, self.columns = Axis(kernel.variables).within(read.result.variables).loops
        self.batch = Axis(tuple(batch))
        self.rows = Axis(kernel.variables).within(
            frozenset(kernel.variables) - read.result.variables
        )
        self.blocks, (self.step,) = Axis(outer.loops), inner[0].loops
        self.lanes = target.vector_bytes // 4
        self.width = 2 * self.lanes
        self.panels = ceil_divide(self.columns.extent, self.width)
        self.packings: dict[int, Packing] = {}
        self.packed: dict[Instruction, Load] = {}
        for other in kernel.all(Load):
            self.pack(other)

    def pack(self, read: Load) -> None:
        """Weights, their scales and their zero points are all laid out as panels."""
        loops = read.result.variables
        is_alone = [other.buffer for other in self.kernel.all(Load)].count(read.buffer) == 1
        is_matrix = (
            self.columns in loops and not loops.isdisjoint(self.blocks.loops) and not read.mask
        )
        if is_alone and is_matrix and read.buffer in self.weights.buffers:
            depth = Axis((*self.blocks.loops, self.step)).within(loops)
            group = GROUP if self.step in loops else 1
            axes = self.batch.within(loops), depth, self.columns
            if found := as_panels(read.index, *axes, self.width, group):
                self.packings[read.buffer.number], index = found
                self.packed[read] = replace(read, index=index + _BYTE.expr if group > 1 else index)

    def schedule(self) -> Schedule:
        out, rows, width = self.out, self.rows.extent, self.width
        extents = (
            ceil_divide(rows, _TALLEST_BLOCK),
            self.batch.extent,
            ceil_divide(self.panels, _PANELS),
        )
        self.totals = out.allocate("totals", FLOAT32, _HEIGHT * _PANELS * width)
        with out.loop("unit", 0, product(extents), kind=Kind.PARALLEL) as unit:
            block, batch, group = unflatten_index(unit, extents)
            self.batch.go_to(out, batch)
            self.first_panel = out.let("first_panel", group * _PANELS)
            panels = out.let("panels", minimum(self.panels - self.first_panel, _PANELS))
            self.top = out.mutable("top", block * _TALLEST_BLOCK)
            bottom = out.let("bottom", minimum(self.top + _TALLEST_BLOCK, rows))
            with out.repeat_while(Compare(self.top, "<", bottom)):
                height = out.mutable("height", 1)
                if not isinstance(rows, int) or rows >= _HEIGHT:
                    with out.when(Compare(self.top + _HEIGHT, "<=", bottom)):
                        out.set(height, _HEIGHT)
                        with out.loop("member", 0, panels) as member:
                            self.multiply([(row, member) for row in range(_HEIGHT)])
                with out.when(Compare(height, "==", 1)):
                    self.multiply([(0, minimum(member, panels - 1)) for member in range(_PANELS)])
                with out.loop("row", 0, height) as row, out.loop("member", 0, panels) as member:
                    self.finish_member(row, member)
                out.set(self.top, self.top + height)
        function = self.finish()
        return Schedule(function, estimate_work(self.kernel) // 256, self.packings)

    def finish_member(self, row: Dim, member: Dim) -> None:
        with self.at(row, member):
            self.give(self.outer.result, load(self.totals, self.place(row, member), self.width))
            self.write_all(self.kernel.instructions, without=self.blocks.loops)

    def place(self, row: Dim, member: Dim) -> Dim:
        return (row * _PANELS + member) * self.width

    def go_to(self, row: Dim, member: Dim) -> None:
        self.rows.go_to(self.out, self.top + row)
        self.out.set(PANEL.expr, self.first_panel + member)
        self.out.set(self.columns.expr, PANEL.expr * self.width)

    def at(self, row: Dim, member: Dim) -> AbstractContextManager[None]:
        """What the block writes is done for the columns of this row and panel."""
        self.go_to(row, member)
        rest = minimum(self.columns.extent - self.columns.expr, self.width)
        live = None if self.columns.extent % self.width == 0 else self.out.let("live", rest)
        return in_lanes(self.out, self.columns, self.width, live)

    def write_all(self, instructions: Sequence[Instruction], without: Sequence[Variable]) -> None:
        for instruction in instructions:
            if not instruction.loops and instruction.result.variables.isdisjoint(without):
                self.write(self.packed.get(instruction, instruction))

    def multiply(self, members: Sequence[_Member]) -> None:
        """Leaves in `totals` the whole dot product for each of these rows and panels."""
        out, width = self.out, self.width
        zeros = constant(0, FLOAT32).splat(width)
        totals = [out.assign(f"total{number}", zeros) for number in range(len(members))]
        with self.blocks.steps(out, "block", 0, self.blocks.extent):
            sums = [self.integer_sums(dot, members) for dot in self.inner]
            for number, (member, total) in enumerate(zip(members, totals, strict=True)):
                with self.at(*member):
                    for dot, of_members in zip(self.inner, sums, strict=True):
                        low, high = of_members[number]
                        self.give(dot.result, low.shuffle(range(width), high))
                    needed = self.kernel.needed_for(self.outer.result.number)
                    self.write_all(needed, without=[self.step])
                    terms = variable_of(self.outer.left), variable_of(self.outer.right)
                    out.update(total, apply("multiply_add", *terms, total))
        for member, total in zip(members, totals, strict=True):
            out.store(self.totals, self.place(*member), total, width)

    def integer_sums(self, dot: Dot, members: Sequence[_Member]) -> list[list[Var]]:
        """One block's sums, as two vectors for each member. LLVM merges the loads they share."""
        out, count = self.out, self.lanes * GROUP
        left, right = (_operand(self.kernel, number) for number in dot.uses)
        zeros, name = constant(0, INT32).splat(self.lanes), f"sums{dot.result.number}"
        sums = [
            [out.assign(f"{name}_{number}_{half}", zeros) for half in range(2)]
            for number in range(len(members))
        ]
        with out.loop(self.step, 0, self.step.extent, GROUP):
            for member, halves in zip(members, sums, strict=True):
                self.go_to(*member)
                four = load(buffer_of(left.loads[0].buffer), left.loads[0].index, GROUP)
                a = out.assign("repeated", four.shuffle([*range(GROUP)] * self.lanes))
                for half, total in enumerate(halves):
                    out.set(_BYTE.expr, half * count)
                    with in_lanes(out, _BYTE, count, None):
                        self.write_all(right.instructions, without=())
                    b = replace(variable_of(right.instructions[-1].result), count=count)
                    pair = (a, b) if left.dtype == UNSIGNED else (b, a)
                    out.update(total, AddByteProducts(total, *pair, right.is_small(self.weights)))
        return sums
