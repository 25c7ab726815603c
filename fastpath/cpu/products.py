"""A kernel seen as a matrix product, and the pieces that it is cut into.

One loop of the kernel gives the *columns*. The loops that the right factor ignores are the *rows*,
those of the dot product are the *depth*, and the rest are the *batch*. So a convolution over a
padded image is a product too, whose rows and depth are several loops each.

The sums of a *tile* fill the registers. The right factor is read as *panels*, which are as wide as
a tile. A unit of work is a *block* of rows by a *strip* of panels, and it goes through the depth in
*slabs* that stay in cache.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import permutations

from fastpath.cpu.factors import Axis, Factor
from fastpath.cpu.panels import as_panels
from fastpath.cpu.source import Packing, ceil_divide
from fastpath.cpu.target import Target
from fastpath.plan.bytewise import GROUP, INT32
from fastpath.plan.costs import typical
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim, maximum, minimum
from refimpl.ir.types import FLOAT32, is_float
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Buffer
from refimpl.loops.kernel import Kernel

_SHORTEST_SIDE = 8
#: Up to this many rows, a product waits for its right factor to come from memory.
_FEW_ROWS = 12
#: From this many rows, a packed panel repays its making: it is aligned, and spreads over the cache.
_ROWS_TO_PACK_FOR = 32
#: Blocks are whole multiples of a height that every tile's divides.
_BLOCK_UNIT, _TALLEST_BLOCK = 24, 384
#: What a block of the left factor may take of L2, beside this panel and the next.
_BLOCK_BYTES = 384 << 10
#: Products are summed in runs of this many, so that a long sum's error stays small.
RUN = 256


@dataclass(frozen=True)
class Blocking:
    blocks: Dim
    #: The most rows of a block, panels of a strip and steps of a slab.
    tallest: int
    strip: int
    slab: int


class Product:
    """`kernel` as `left @ right`, with the tile that fits the target and its constants packed."""

    def __init__(
        self,
        kernel: Kernel,
        left: Factor,
        right: Factor,
        columns: Variable,
        constants: Collection[Buffer],
        target: Target,
    ) -> None:
        self.kernel, self.columns = kernel, columns
        (self.dot,) = kernel.find("dot")
        others = [it for it in kernel.variables if it != columns]
        self.rows = Axis(tuple(it for it in others if it not in right.variables))
        self.batch = Axis(tuple(it for it in others if it in right.variables))
        self.depth = Axis(self.dot.loops)
        self.has_few_rows = isinstance(self.rows.extent, int) and self.rows.extent <= _FEW_ROWS

        dtype = self.dot.result.dtype
        #: The dtype of the sums, and how many steps one lane of them takes at a time.
        self.dtype = dtype if dtype.itemsize >= 4 else FLOAT32 if is_float(dtype) else INT32
        self.group = 1
        narrow = {left.before_cast.dtype.name, right.before_cast.dtype.name}
        if dtype == INT32 and narrow == {"int8", "uint8"} and self.depth.extents[-1] % GROUP == 0:
            left, right, self.group = left.before_cast, right.before_cast, GROUP
        self.left_dtype, self.right_dtype = (
            it.dtype if self.group > 1 else self.dtype for it in (left, right)
        )

        self.lanes = target.vector_bytes // self.dtype.itemsize
        vectors = target.vector_registers // 8
        while vectors > 1 and typical(columns.extent) <= vectors // 2 * self.lanes:
            vectors //= 2
        # The sums, a row of the panel and one broadcast element must all fit in registers.
        self.height = min((target.vector_registers - 2) // vectors - 1, 8)
        self.width = vectors * self.lanes
        self.panels = ceil_divide(columns.extent, self.width)

        self.packings: dict[int, Packing] = {}
        self.left, self.right = left, self._with_packed_constants(right, constants)

    def _with_packed_constants(self, right: Factor, constants: Collection[Buffer]) -> Factor:
        """`right`, reading from panels each constant that nothing else in the kernel reads."""
        buffers, indices = [it.arguments[0] for it in self.kernel.find("load")], {}
        is_read_by_tiles = right.is_in_memory(self.right_dtype)
        for load in right.loads:
            buffer, loops = load.arguments[0], load.result.variables
            is_matrix = self.columns in loops and not loops.isdisjoint(self.depth.loops)
            if is_matrix and buffer in constants and buffers.count(buffer) == 1:
                depth = self.depth if is_read_by_tiles else self.depth.within(loops)
                group = self.group if is_read_by_tiles else 1
                axes = self.batch.within(loops), depth, self.columns
                if found := as_panels(load.indices[0], *axes, self.width, group):
                    self.packings[buffer.number], indices[load] = found
        return right.reading(indices)

    @property
    def right_is_transposed(self) -> bool:
        is_across = self.right.is_contiguous(Axis((self.columns,)))
        return not is_across and self.right.is_contiguous(self.depth)

    @property
    def left_is_in_place(self) -> bool:
        """Whether tiles read the left factor where it lies."""
        is_along_depth = self.left.is_contiguous(self.depth)
        is_scattered = self.left.is_contiguous(self.rows) and not is_along_depth
        if self.group > 1 or (is_scattered and typical(self.panels) > 2):
            return is_along_depth and self.left.is_in_memory(self.left_dtype)
        return self.left.is_in_memory(self.left_dtype)

    @property
    def right_is_in_place(self) -> bool:
        """Whether tiles read the right factor where it lies: if it is as good as panels."""
        if not self.right.is_in_memory(self.right_dtype):
            return False
        if self.packings:
            return True
        columns, pitch = self.columns.extent, self.depth.stride(self.right.loads[0].indices[0])
        is_whole = columns % (self.lanes if isinstance(columns, int) else self.width) == 0
        is_plain = self.group == 1 and self.right.is_contiguous(Axis((self.columns,)))
        is_close = isinstance(pitch, int) and 0 <= pitch <= self.width
        is_seldom_read = isinstance(self.rows.extent, int) and self.rows.extent < _ROWS_TO_PACK_FOR
        return is_whole and is_plain and pitch is not None and (is_close or is_seldom_read)

    def cycles(self) -> float:
        """A guess at the time of one step of the depth, to choose which loop gives the columns."""
        rows, columns = typical(self.rows.extent), typical(self.columns.extent)
        packing = 0 if self.packings else 8 if self.right_is_transposed else 2
        is_scattered = stride(self.kernel.find("store")[-1].indices[0], self.columns) != 1
        scattering = is_scattered * 2 * rows * columns / typical(self.depth.extent)
        vectors = -(-columns // self.lanes)
        return typical(self.batch.extent) * (vectors * (rows + packing) + scattering)

    def _strip_and_slab(self, threads: int) -> tuple[int, int]:
        is_narrow = isinstance(self.panels, int) and self.panels <= 2
        if self.has_few_rows and not (self.packings or self.right_is_transposed or is_narrow):
            # A few long rows at a time, since that is how they lie in memory.
            share = -(-self.panels // threads) if isinstance(self.panels, int) else 16
            return min(share, 64), 8 if typical(self.rows.extent) <= 4 else 32
        strip = 1 if self.left_is_in_place or self.has_few_rows else 4  # to repay the packing
        if self.right_is_in_place:
            return strip, (4 if self.packings else 2) * RUN * self.group
        # Weights that are stored small often meet one row, when a model generates text.
        is_open = not isinstance(self.rows.extent, int) and self.left_is_in_place
        if self.has_few_rows or (is_open and self.packings):
            return strip, RUN // 4  # what is packed stays in L1
        return strip, 2 * RUN * self.group

    def blocking(self, threads: int) -> Blocking:
        strip, slab = self._strip_and_slab(threads)
        if isinstance(self.depth.extent, int):
            slab = max(min(slab, self.depth.extent), 1)
        rows, tallest = self.rows.extent, _TALLEST_BLOCK
        if self.packings and self.right_is_in_place and self.depth.extents == (slab,):
            # With nothing to pack, a block need only be as tall as stays in cache between panels.
            fitting = _BLOCK_BYTES // (slab * self.left_dtype.itemsize)
            tallest = min(tallest, fitting // _BLOCK_UNIT * _BLOCK_UNIT)
        tallest = min(tallest, rows) if isinstance(rows, int) else tallest
        # Threads need several units each to finish together, though each block reads every panel.
        strips = self.batch.extent * ceil_divide(self.panels, strip)
        wanted = (3 * threads + strips - 1) // maximum(strips, 1) if threads > 1 else 1
        blocks = maximum(ceil_divide(rows, tallest), minimum(wanted, rows // (4 * self.height)))
        return Blocking(blocks, tallest, strip, slab)


def as_product(kernel: Kernel, constants: Collection[Buffer], target: Target) -> Product | None:
    """The best way to see a kernel whose only inner loops are a dot product's, if tiles pay."""
    inner = [instruction for instruction in kernel.instructions if instruction.loops]
    if [it.op for it in inner] != ["dot"] or kernel.ordered:
        return None
    factors = [Factor(kernel.needed_for(number)) for number in inner[0].uses]
    ways = [
        Product(kernel, left, right, columns, constants, target)
        for left, right in permutations(factors)
        for columns in reversed(kernel.variables)
        if columns in right.variables - left.variables
    ]
    return min(filter(_repays_tiles, ways), key=Product.cycles, default=None)


def _repays_tiles(product: Product) -> bool:
    """Whether the product is large enough, and reuses enough, to beat a plain nest of loops."""
    rows, depth = typical(product.rows.extent), typical(product.depth.extent)
    columns = typical(product.columns.extent)
    if rows == 1 and not (product.packings or product.right_is_in_place):
        is_plain = product.right.is_contiguous(Axis((product.columns,)))
        return is_plain and len(product.depth.loops) == 1 and typical(product.panels) > 1
    return max(rows, columns) >= _SHORTEST_SIDE and min(rows, columns) * depth >= 2 * _SHORTEST_SIDE
