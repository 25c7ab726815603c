"""The schedule for a depthwise convolution, whose operands both change from channel to channel.

That is no GEMM, and a plain nest takes two loads for each multiply-add. Here a tile of neighbouring
places is summed at once, with the taps along the row unrolled. The places then share each load of
the filter, and their windows overlap, so LLVM merges most loads of the image too.
"""

import math

from fastpath.cpu.cost_model import estimate_work
from fastpath.cpu.gemm.operands import Axis, Operand
from fastpath.cpu.source import Schedule
from fastpath.cpu.target import Target
from fastpath.loopir.lowering import Lowering, buffer_of
from fastpath.loopir.statements import RUN, Kind
from fastpath.loopir.values import Access, Buffer, Compare, Load, Value, apply, constant, load
from fastpath.loopir.vectorising import in_lanes
from fastpath.plan.costs import is_at_most, size_hint
from refimpl.ir.dims import Atom, Dim, maximum, minimum, substitute
from refimpl.ir.types import FLOAT32
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Dot
from refimpl.loops.kernel import Kernel

_PLACES, _MOST_UNROLLED_TAPS = 8, 7


def schedule_depthwise(kernel: Kernel, target: Target) -> Schedule | None:
    match [instruction for instruction in kernel.instructions if instruction.loops]:
        case [Dot() as dot] if is_at_most(Axis(dot.loops).extent, RUN) and not kernel.ordered:
            image, taps = (Operand(kernel.needed_for(number)) for number in dot.uses)
        case _:
            return None
    if not (image.is_in_memory(FLOAT32) and taps.is_in_memory(FLOAT32)):
        return None
    lanes = target.vector_bytes // FLOAT32.itemsize
    places = [loop for loop in kernel.variables if loop in image.variables - taps.variables]
    for channels in kernel.variables:
        is_contiguous = all(operand.is_contiguous(Axis((channels,))) for operand in (image, taps))
        if places and is_contiguous and size_hint(channels.extent) >= lanes // 2:
            return _Loops(kernel, image, taps, places[-1], channels, lanes).schedule()
    return None


class _Loops(Lowering):
    def __init__(
        self,
        kernel: Kernel,
        image: Operand,
        taps: Operand,
        places: Variable,
        channels: Variable,
        lanes: int,
    ) -> None:
        super().__init__(kernel)
        (self.dot,), self.image, self.taps = kernel.all(Dot), image, taps
        self.places, self.channels, self.lanes = places, channels, lanes
        self.rows = Axis(tuple(loop for loop in kernel.variables if loop not in (places, channels)))

    def schedule(self) -> Schedule:
        out, length, lanes = self.out, self.places.extent, self.lanes
        # The last tile goes back to end with the row, and computes some places again. So a row of
        # a known length is cut into tiles that are as nearly equal as can be.
        size = _PLACES
        if isinstance(length, int):
            size = math.ceil(length / math.ceil(length / _PLACES))
        count = self.channels.extent
        sums = out.allocate("sums", FLOAT32, size * lanes)
        tiles = (length + size - 1) // size
        with out.loop("unit", 0, self.rows.extent * tiles, kind=Kind.PARALLEL) as unit:
            row = out.let("row", unit // tiles, below=self.rows.extent)
            self.rows.go_to(out, row)
            new = out.let("new", (unit - row * tiles) * size, below=length)
            stop = out.let("stop", minimum(new + size, length))
            with out.loop(self.channels, 0, count, lanes):
                rest = minimum(count - self.channels.expr, lanes)
                live = None if count % lanes == 0 else out.let("live", rest)
                first = out.let("first", maximum(stop - size, 0))
                with out.when(None if isinstance(length, int) else Compare(size, "<=", length)):
                    self.tile(sums, first, 0, size, live)
                if not isinstance(length, int):
                    with out.otherwise(), out.loop("alone", 0, length) as place:
                        self.tile(sums, 0, place, 1, live)
                with out.loop("place", new, stop) as place:
                    out.set(self.places.expr, place)
                    with in_lanes(out, self.channels, lanes, live):
                        self.epilogue(self.dot, load(sums, (place - first) * lanes, lanes))
        return Schedule(self.finish(), estimate_work(self.kernel) // 16)

    def tile(self, sums: Buffer, first: Dim, offset: Dim, size: int, live: Dim | None) -> None:
        out, lanes, (*rows, along) = self.out, self.lanes, self.dot.loops
        is_unrolled = is_at_most(along.extent, _MOST_UNROLLED_TAPS)
        rolled = Axis(tuple(rows) if is_unrolled else self.dot.loops)
        zeros = constant(0, FLOAT32).splat(lanes)
        totals = [out.assign(f"total{place}", zeros) for place in range(size)]

        def read(operand: Operand, steps: dict[Atom, Dim]) -> Value:
            (source,) = operand.loads
            return Load(
                Access(buffer_of(source.buffer), substitute(source.index, steps), lanes, live)
            )

        with rolled.steps(out, "step", 0, rolled.extent):
            for tap in range(size_hint(along.extent)) if is_unrolled else [along.expr]:
                weight = out.assign("weight", read(self.taps, {along: tap}))
                for place, total in enumerate(totals):
                    element = read(self.image, {along: tap, self.places: first + offset + place})
                    out.update(total, apply("multiply_add", element, weight, total))
        for place, total in enumerate(totals):
            out.store(sums, (offset + place) * lanes, total, lanes)
