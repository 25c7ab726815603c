"""A kernel seen as a GEMM, and the blocks that it is cut into.

One loop of the kernel gives the *columns*. The loops that the right operand ignores are the *rows*,
those of the dot product are the *depth*, and the rest are the *batch*. So a convolution over a
padded image is a GEMM too, whose rows and depth are several loops each.

The sums of a *tile* fill the registers. The right operand is read as *panels*, which are as wide as
a tile. A unit of work is a block of up to `mc` rows by `nc` panels. It takes `kc` steps of the
depth at a time, so that what it reads again stays in cache.

In BLAS's terms, rows, columns and depth are M, N and K, and a tile's height and width are mr and
nr. Unlike BLIS's, `nc` counts panels and not columns.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from fastpath.cpu.gemm.operands import Axis, Operand
from fastpath.cpu.gemm.panels import as_panels
from fastpath.cpu.source import Packing
from fastpath.cpu.target import Target
from fastpath.cpu.weights import Weights
from fastpath.loopir.statements import RUN
from fastpath.loopir.values import ceil_divide
from fastpath.plan.bytewise import GROUP
from fastpath.plan.costs import is_at_most, size_hint
from fastpath.plan.indices import stride
from refimpl.composites.quantisation import INT32
from refimpl.ir.dims import Dim, bounds, maximum, minimum, substitute
from refimpl.ir.types import FLOAT32, is_float
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Dot, IndirectIndexing, Load, Store
from refimpl.loops.kernel import Kernel

TALLEST_TILE = 8
_SHORTEST_SIDE = 8
#: Up to this many rows, a product is bound by the memory traffic of its right operand.
_FEW_ROWS = 12
#: From this many rows, a packed panel repays its making: it is aligned, and spreads over the cache.
_ROWS_TO_PACK_FOR = 32
_COLUMNS_TO_WIDEN_FOR = 64
#: From this depth, a sum costs more than a second, scattered store of it.
_DEPTH_TO_MIRROR = 64
#: The panels in a block of a symmetric product, whose rows skip half of them on average.
_SYMMETRIC_PANELS = 8
_TALLEST_BLOCK, _SHORT_BLOCK = 384, 48
#: Weights up to this size are read again for each short block.
_SMALL_WEIGHT_BYTES = 64 << 10
#: What a block of the left operand may take of L2, beside this panel and the next.
_BLOCK_BYTES = 384 << 10


@dataclass(frozen=True)
class Blocking:
    row_blocks: Dim
    #: The most that a block has of rows, of panels and of steps of the depth.
    mc: int
    nc: Dim
    kc: int


class Gemm:
    """`kernel` as `left @ right`, with the tile that fits the target and its constants packed."""

    def __init__(
        self,
        kernel: Kernel,
        left: Operand,
        right: Operand,
        columns: Variable,
        weights: Weights,
        target: Target,
    ) -> None:
        self.kernel, self.columns = kernel, columns
        (self.dot,) = kernel.all(Dot)
        others = [loop for loop in kernel.variables if loop != columns]
        self.rows = Axis(tuple(loop for loop in others if loop not in right.variables))
        self.batch = Axis(tuple(loop for loop in others if loop in right.variables))
        self.depth = Axis(self.dot.loops)
        self.has_few_rows = isinstance(self.rows.extent, int) and self.rows.extent <= _FEW_ROWS

        dtype = self.dot.result.dtype
        #: The dtype of the sums, and how many steps one lane of them takes at a time.
        self.dtype = dtype if dtype.itemsize >= 4 else FLOAT32 if is_float(dtype) else INT32
        self.group, self.left_dtype, self.right_dtype = 1, self.dtype, self.dtype
        self.pairs_fit, temporaries = False, 0
        narrow = {left.before_cast.dtype.name, right.before_cast.dtype.name}
        if dtype == INT32 and narrow == {"int8", "uint8"} and self.depth.extents[-1] % GROUP == 0:
            left, right = left.before_cast, right.before_cast
            temporaries = self._multiply_bytes(left, right, weights, target)

        self.lanes = target.vector_bytes // self.dtype.itemsize
        vectors = target.vector_registers // 8
        while vectors > 1 and size_hint(columns.extent) <= vectors // 2 * self.lanes:
            vectors //= 2
        if (vectors, self.group) == (2, 1) and columns.extent in (3 * self.lanes, 9 * self.lanes):
            vectors = 3  # so that no panel is half empty
        # The sums, a row of the panel and one broadcast element must all fit in registers.
        self.height = min((target.vector_registers - 1 - temporaries) // vectors - 1, TALLEST_TILE)
        self.width = vectors * self.lanes
        self.panels = ceil_divide(columns.extent, self.width)

        self.packings: dict[int, Packing] = {}
        self.left, self.right = left, self._with_packed_constants(right, weights)

    def _multiply_bytes(
        self, left: Operand, right: Operand, weights: Weights, target: Target
    ) -> int:
        """Chooses the way to do that, and gives the registers that its partial products take."""
        self.group, self.left_dtype, self.right_dtype = GROUP, left.dtype, right.dtype
        self.pairs_fit = left.is_small(weights) or right.is_small(weights)
        if target.has_byte_products:
            return 0
        is_weight = right.is_in_memory(right.dtype) and right.loads[0].buffer in weights.buffers
        is_wide = size_hint(self.columns.extent) >= _COLUMNS_TO_WIDEN_FOR
        if is_weight and is_wide and not self.pairs_fit:
            # The left operand is widened once, as it is packed, and not again for each panel.
            self.group, self.left_dtype = 2, np.dtype("int16")
            return 1
        return 5

    def _with_packed_constants(self, right: Operand, weights: Weights) -> Operand:
        """`right`, reading from panels each constant that nothing else in the kernel reads."""
        buffers, indices = [load.buffer for load in self.kernel.all(Load)], {}
        is_read_by_tiles = right.is_in_memory(self.right_dtype)
        for load in right.loads:
            buffer, loops = load.buffer, load.result.variables
            is_matrix = self.columns in loops and not loops.isdisjoint(self.depth.loops)
            if is_matrix and buffer in weights.buffers and buffers.count(buffer) == 1:
                depth = self.depth if is_read_by_tiles else self.depth.within(loops)
                group = self.group if is_read_by_tiles else 1
                axes = self.batch.within(loops), depth, self.columns
                if found := as_panels(load.index, *axes, self.width, group):
                    self.packings[buffer.number], indices[load] = found
        return right.reading(indices)

    @property
    def right_is_transposed(self) -> bool:
        is_across = self.right.is_contiguous(Axis((self.columns,)))
        return not is_across and self.right.is_contiguous(self.depth)

    @property
    def left_is_scattered(self) -> bool:
        return self.left.is_contiguous(self.rows) and not self.left.is_contiguous(self.depth)

    @property
    def left_is_in_place(self) -> bool:
        """Whether tiles read the left operand where it lies."""
        is_along_depth = self.left.is_contiguous(self.depth)
        few_panels = _SYMMETRIC_PANELS if self.is_symmetric else 2
        if self.group > 1 or (self.left_is_scattered and size_hint(self.panels) > few_panels):
            return is_along_depth and self.left.is_in_memory(self.left_dtype)
        return self.left.is_in_memory(self.left_dtype)

    @property
    def right_is_in_place(self) -> bool:
        """Whether tiles read the right operand where it lies, since packing would gain nothing."""
        if not self.right.is_in_memory(self.right_dtype):
            return False
        if self.packings:
            return True
        columns, pitch = self.columns.extent, self.depth.stride(self.right.loads[0].index)
        is_whole = columns % (self.lanes if isinstance(columns, int) else self.width) == 0
        is_plain = self.group == 1 and self.right.is_contiguous(Axis((self.columns,)))
        is_close = isinstance(pitch, int) and 0 <= pitch <= self.width
        is_seldom_read = isinstance(self.rows.extent, int) and self.rows.extent < _ROWS_TO_PACK_FOR
        return is_whole and is_plain and pitch is not None and (is_close or is_seldom_read)

    @property
    def is_symmetric(self) -> bool:
        """Whether it is a matrix times its own transpose, deep enough that half is worth saving."""
        match self.rows.loops, self.left.instructions, self.right.instructions:
            case [rows], [Load(mask=None) as left], [Load(mask=None) as right]:
                return (
                    (left.buffer, rows.extent) == (right.buffer, self.columns.extent)
                    and substitute(left.index, {rows: self.columns.expr}) == right.index
                    and size_hint(self.depth.extent) >= _DEPTH_TO_MIRROR
                    and size_hint(rows.extent) > 2 * self.width
                    and not self.kernel.all(IndirectIndexing)
                )
        return False

    @property
    def streams(self) -> int:
        """How many panels of large weights a single row takes at once, if there may be just one."""
        rows, size = self.rows.extent, self.depth.extent * self.columns.extent
        is_large = isinstance(size, int) and size * self.right_dtype.itemsize >= _SMALL_WEIGHT_BYTES
        if not (is_large and self.packings and self.right_is_in_place and bounds(rows)[0] <= 1):
            return 1
        return next(count for count in (3, 4, 2, 1) if self.panels % count == 0)

    @property
    def packs_by_rows(self) -> bool:
        """Whether several panels are packed at once, to read each row in one long stretch."""
        is_packed = not (self.right_is_in_place or self.packings or self.right_is_transposed)
        is_tall = size_hint(self.rows.extent) >= _ROWS_TO_PACK_FOR
        return is_packed and is_tall and self.group == 1 and not self.is_symmetric

    @property
    def has_small_weights(self) -> bool:
        """Whether all the panels stay in cache, so that short blocks of rows can stream past."""
        size = self.depth.extent * self.columns.extent * self.right_dtype.itemsize
        is_tall = size_hint(self.rows.extent) >= _TALLEST_BLOCK
        is_packed = bool(self.packings) and self.right_is_in_place
        return is_packed and is_tall and is_at_most(size, _SMALL_WEIGHT_BYTES)

    def cycles(self) -> float:
        """A guess at the time of one step of the depth, to choose which loop gives the columns."""
        rows, columns = size_hint(self.rows.extent), size_hint(self.columns.extent)
        packing = 0 if self.packings else 8 if self.right_is_transposed else 2
        is_scattered = stride(self.kernel.all(Store)[-1].index, self.columns) != 1
        scattering = is_scattered * 2 * rows * columns / size_hint(self.depth.extent)
        gathering = rows / 2 if self.left_is_scattered else 0
        vectors = -(-columns // self.lanes)
        return size_hint(self.batch.extent) * (vectors * (rows + packing) + gathering + scattering)

    def _nc_and_kc(self, threads: Dim) -> tuple[Dim, int]:
        is_narrow = isinstance(self.panels, int) and self.panels <= 2
        if self.has_few_rows and not (self.packings or self.right_is_transposed or is_narrow):
            # A few long rows at a time, since that is how they lie in memory.
            share = ceil_divide(self.panels, threads) if isinstance(self.panels, int) else 16
            rows = size_hint(self.rows.extent)
            return minimum(share, max(256 // rows, 64)), 8
        if self.packs_by_rows and not self.left_is_in_place:
            return 16, RUN
        if self.packs_by_rows:
            return 8 if size_hint(self.panels) % 16 == 0 else 4, 2 * RUN
        nc: Dim = 1 if self.left_is_in_place or self.has_few_rows else 4  # to repay the packing
        nc = 8 if self.group == 2 else nc
        nc = _SYMMETRIC_PANELS if self.is_symmetric else nc
        nc = self.panels if self.has_small_weights else nc
        if self.streams > 1:
            has_one_row = maximum(2 - maximum(self.rows.extent, 1), 0)  # 1 or 0, when it runs
            nc += (self.streams - nc) * has_one_row
        if self.right_is_in_place:
            return nc, (4 if self.packings else 2) * RUN * self.group
        # Weights that are stored small often meet one row, when a model generates text.
        may_have_one_row = not isinstance(self.rows.extent, int) and self.left_is_in_place
        if self.has_few_rows or (may_have_one_row and self.packings):
            return nc, RUN // 4  # what is packed stays in L1
        return nc, 2 * RUN * self.group

    def blocking(self, threads: Dim) -> Blocking:
        nc, kc = self._nc_and_kc(threads)
        if isinstance(self.depth.extent, int):
            kc = max(min(kc, self.depth.extent), 1)
        rows, mc = self.rows.extent, _TALLEST_BLOCK
        if self.packings and self.right_is_in_place and self.depth.extents == (kc,):
            # With nothing to pack, a block need only be as tall as stays in cache between panels.
            fitting = _BLOCK_BYTES // (kc * self.left_dtype.itemsize)
            mc = min(mc, fitting)
        mc = _SHORT_BLOCK if self.has_small_weights else mc
        mc -= mc % self.height  # whole tiles
        mc = min(mc, rows) if isinstance(rows, int) else mc
        # Threads need several units each to finish together, though each block reads every panel.
        others = self.batch.extent * ceil_divide(self.panels, nc)
        units = 3 * threads * minimum(threads - 1, 1)  # 0 for a single thread
        wanted = (units + others - 1) // maximum(others, 1)
        blocks = maximum(ceil_divide(rows, mc), minimum(wanted, rows // (4 * self.height)))
        return Blocking(blocks, mc, nc, kc)


def as_gemm(kernel: Kernel, weights: Weights, target: Target) -> Gemm | None:
    """The best way to see a kernel whose only inner loops are a dot product's, if tiles pay."""
    inner = [instruction for instruction in kernel.instructions if instruction.loops]
    if list(map(type, inner)) != [Dot] or kernel.ordered:
        return None
    operands = [Operand(kernel.needed_for(number)) for number in inner[0].uses]
    ways = [
        Gemm(kernel, left, right, columns, weights, target)
        for left, right in permutations(operands)
        for columns in reversed(kernel.variables)
        if columns in right.variables - left.variables
    ]
    return min(filter(_repays_tiles, ways), key=Gemm.cycles, default=None)


def _repays_tiles(gemm: Gemm) -> bool:
    """Whether the product is large enough, and reuses enough, to beat a plain nest of loops."""
    rows, depth = size_hint(gemm.rows.extent), size_hint(gemm.depth.extent)
    columns = size_hint(gemm.columns.extent)
    if rows == 1 and not (gemm.packings or gemm.right_is_in_place):
        # Sliding windows are contiguous both ways, and to pack them would copy each many times.
        is_across = gemm.right.is_contiguous(Axis((gemm.columns,)))
        is_plain = is_across and not gemm.right.is_contiguous(gemm.depth)
        return is_plain and len(gemm.depth.loops) == 1 and size_hint(gemm.panels) > 1
    return max(rows, columns) >= _SHORTEST_SIDE and min(rows, columns) * depth >= 2 * _SHORTEST_SIDE
