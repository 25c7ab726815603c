"""Work on whole tiles of registers: the inner product of a matmul, and a transpose.

Each is one intrinsic, since Numba would take seconds to infer types for them written out.
"""

from typing import Any

from llvmlite import ir

from fastpath.cpu.simd.binding import NOTHING, Memory, word
from fastpath.cpu.simd.lanes import I32, I64, Lanes, call, loop
from fastpath.cpu.simd.memory import load

#: Products are summed in runs of this many, so that a long sum's error stays small.
_RUN = 256


def _offset(builder: Any, start: Any, count: Any, stride: Any) -> Any:
    return builder.add(start, builder.mul(I64(count) if isinstance(count, int) else count, stride))


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


@word(NOTHING)
def multiply_tile(
    tile: Memory,
    most_rows: int,
    columns: int,
    rows: Any,
    left: Memory,
    left_start: Any,
    row_stride: Any,
    depth_stride: Any,
    panel: Memory,
    panel_start: Any,
    depth: Any,
    upcoming: Memory,
    ahead: Any,
    pace: Any,
) -> None:
    """tile[:rows] = left[:rows, :depth] @ panel[:depth], where a panel's row is one wide vector.

    The sums stay in registers, and an element of `left` is broadcast to meet a whole row of the
    panel. Meanwhile `upcoming` is prefetched from `ahead` on, `pace` elements further at each step.
    """
    builder = tile.builder
    zeros = ir.VectorType(tile.stored_type, columns)(None)

    def step(k: Any, sums: list[Any]) -> None:
        row_of_panel = builder.load(
            panel.at(_offset(builder, panel_start, k, I64(columns)), columns), align=1
        )
        soon = builder.bitcast(upcoming.at(_offset(builder, ahead, k, pace)), panel.start.type)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), soon, I32(0), I32(2), I32(1))
        for row, total in enumerate(sums):
            position = _offset(
                builder, _offset(builder, left_start, row, row_stride), k, depth_stride
            )
            factor = Lanes.of(builder, builder.load(left.at(position), align=1), tile.dtype)
            sums[row] = factor.multiply_add(
                factor.holding(row_of_panel), factor.holding(total)
            ).value

    def multiply(height: int) -> None:
        addresses = [tile.at(I64(row * columns), columns) for row in range(height)]
        for address in addresses:
            builder.store(zeros, address, align=1)
        runs = builder.sdiv(builder.add(depth, I64(_RUN - 1)), I64(_RUN))
        with (
            builder.if_then(builder.icmp_signed(">", depth, I64(0))),
            loop(builder, I64(0), runs, []) as run,
        ):
            first, sums = builder.mul(run, I64(_RUN)), [zeros] * height
            with loop(
                builder, first, _smaller(builder, builder.add(first, I64(_RUN)), depth), sums
            ) as k:
                step(k, sums)
            for address, total in zip(addresses, sums, strict=True):
                earlier = Lanes(builder, builder.load(address, align=1), tile.dtype)
                builder.store((earlier + earlier.holding(total)).value, address, align=1)

    for height in range(1, most_rows + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            multiply(height)


@word(NOTHING)
def transpose_tile(
    target: Memory,
    target_start: Any,
    target_stride: Any,
    side: int,
    source: Memory,
    source_start: Any,
    source_stride: Any,
    rows: Any,
    columns: Any,
) -> None:
    """Write a whole square to `target`: the transpose of `source[:rows, :columns]`, and filler."""
    builder, last = target.builder, target.builder.sub(rows, I64(1))
    starts = (
        _offset(builder, source_start, _smaller(builder, I64(row), last), source_stride)
        for row in range(side)
    )
    vectors = [load(source, start, side, columns) for start in starts]
    # Interleaving the two halves of the rows rotates the bits of (row, column) by one place.
    half = side // 2
    picks = [[lane // 2 + start + side * (lane % 2) for lane in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        vectors = [
            vectors[row].shuffle(pick, vectors[row + half]) for row in range(half) for pick in picks
        ]
    for row, vector in enumerate(vectors):
        builder.store(
            vector.value,
            target.at(_offset(builder, target_start, row, target_stride), side),
            align=1,
        )
