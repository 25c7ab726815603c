"""The schedule for a pointwise kernel that reads across the direction in which it writes.

Two of its loops are cut into blocks. What lies the wrong way is packed into scratch memory, a
square of registers at a time, and the kernel then runs along the rows of the block.
"""

from functools import partial

from fastpath.cpu.cost_model import estimate_work
from fastpath.cpu.source import Schedule
from fastpath.cpu.target import Target
from fastpath.loopir.builder import Builder
from fastpath.loopir.lowering import Lowering, buffer_of
from fastpath.loopir.rewrites import pack, parallelise, reorder, split
from fastpath.loopir.statements import For, Matrix, Prefetch, TransposeTile
from fastpath.loopir.values import Access, Buffer, Space
from fastpath.loopir.vectorising import SHORT_STEPS, vectorise
from fastpath.plan.costs import size_hint
from fastpath.plan.indices import is_affine, stride
from fastpath.plan.memory import ALIGNMENT
from refimpl.ir.dims import minimum, substitute
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Load, Store
from refimpl.loops.kernel import Kernel

_SHORTEST_SIDE, _LARGEST_SQUARE = 8, 16
#: The sides of a block. Memory is only fast where many bytes in a row are used together.
_HEIGHT_IN_BYTES, _WIDTH = 1024, 128


def schedule_transpose(kernel: Kernel, target: Target) -> Schedule | None:
    if kernel.ordered or any(instruction.loops for instruction in kernel.instructions):
        return None
    long = [loop for loop in kernel.variables if size_hint(loop.extent) >= _SHORTEST_SIDE]
    stored = kernel.all(Store)[-1].index
    for columns, rows in ((a, b) for a in long if stride(stored, a) == 1 for b in long):
        if across := [load for load in kernel.all(Load) if _lies_across(load, rows, columns)]:
            return _in_blocks(kernel, rows, columns, across, target)
    return None


def _lies_across(load: Load, rows: Variable, columns: Variable) -> bool:
    """Whether the load is contiguous along `rows`, and would be a gather along `columns`."""
    is_plain = load.mask is None and is_affine(load.index) and stride(load.index, rows) == 1
    return is_plain and stride(load.index, columns) not in (0, 1, *SHORT_STEPS)


def _in_blocks(
    kernel: Kernel, rows: Variable, columns: Variable, across: list[Load], target: Target
) -> Schedule:
    itemsize = max(load.buffer.dtype.itemsize for load in across)
    side = min(target.vector_bytes // itemsize, _LARGEST_SQUARE)
    height = _HEIGHT_IN_BYTES // itemsize
    lanes = side * (2 if size_hint(columns.extent) > side else 1)
    width = min(_WIDTH, columns.extent) if isinstance(columns.extent, int) else _WIDTH
    # The padding keeps the rows of a square from competing for one set of the cache.
    pitch = width + -width % lanes + ALIGNMENT // itemsize
    others = [loop for loop in kernel.variables if loop not in (rows, columns)]

    function, row_block = split(Lowering(kernel).serial(), rows, height, "row_block")
    function, column_block = split(function, columns, _WIDTH, "column_block")
    function = reorder(function, [*others, row_block, column_block, rows, columns])
    function = parallelise(function, [*others, row_block, column_block])
    for load in across:
        name = f"block{load.result.number}"
        block = Buffer(name, load.buffer.dtype, Space.SCRATCH, height * pitch)
        access = Access(buffer_of(load.buffer), load.index)
        copy = partial(_copy, access, block, pitch, side)
        function = pack(function, access, rows, block, pitch, copy)
    return Schedule(vectorise(function, columns, lanes), estimate_work(kernel) // 8)


def _copy(
    access: Access, block: Buffer, pitch: int, side: int, out: Builder, rows: For, columns: For
) -> None:
    assert isinstance(rows.counter, Variable) and isinstance(columns.counter, Variable)
    step = stride(access.index, columns.counter) or 0
    with (
        out.loop("left", columns.start, columns.stop, side) as left,
        out.loop("top", rows.start, rows.stop, side) as top,
    ):
        corner = substitute(access.index, {rows.counter: top, columns.counter: left})
        height = side if rows.counter.extent % side == 0 else minimum(rows.stop - top, side)
        width = side if columns.counter.extent % side == 0 else minimum(columns.stop - left, side)
        into = Matrix(block, (top - rows.start) * pitch + left - columns.start, pitch)
        out.add(Prefetch(access.buffer, corner + side * step + side - 1, step, side))
        out.add(TransposeTile(into, Matrix(access.buffer, corner, step), side, width, height))
