"""A stable sort of one row, on int64 keys that order as the values do.

Keys of up to 32 bits take an LSD radix sort, which is a counting sort by each byte in turn.

Wider keys would need too many passes. An MSD radix sort deals a *span* of them into buckets by
their leading bits, and each bucket that is still large becomes a span in its turn. Every key is
then close to its place, which it finds by comparing itself with its neighbours, in SIMD lanes.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from fastpath.loopir.builder import Builder
from fastpath.loopir.statements import Function, Invoke
from fastpath.loopir.values import (
    Buffer,
    Compare,
    LaneMask,
    Local,
    Ramp,
    Value,
    apply,
    constant,
    load,
)
from fastpath.loopir.vectorising import horizontal
from refimpl.ir.dims import Dim, bounds, maximum, minimum
from refimpl.ir.types import INT64, DType, accumulator_dtype, is_float
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Sort

_UINT64 = np.dtype("uint64")
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_LANES, _DIGITS = 8, 256
#: Up to this length, a row is sorted by comparing all pairs.
_SHORT_ROW = 64
#: A bucket of no more keys than this is not dealt again.
_SMALL_BUCKET = 24
#: With more buckets than this, the places that keys are dealt to would not stay in cache.
_MOST_BUCKETS = 1 << 14
#: Room on each side of the keys, so that the first and the last have neighbours too.
_MARGIN = _SMALL_BUCKET + _LANES
_ROOM, _LENGTH = Buffer("room", INT64), Local("length")


class _Layout(NamedTuple):
    """Where each array starts in the scratch buffer, which is called the room."""

    keys: Dim
    positions: Dim
    dealt_keys: Dim
    #: This one also takes the result.
    dealt_positions: Dim
    #: The start and the stop of each span that is waiting.
    stack: Dim
    counts: Dim
    end: Dim


def _layout(length: Dim) -> _Layout:
    rows = (_MARGIN + row * (length + _MARGIN) for row in range(5))
    keys, positions, dealt_keys, dealt_positions, stack = rows
    counts = stack + 2 * (length // _SMALL_BUCKET + 1)
    end = counts + maximum(minimum(length, _MOST_BUCKETS) + _LANES, 4 * _DIGITS)
    return _Layout(keys, positions, dealt_keys, dealt_positions, stack, counts, end)


def sorting_room(out: Builder, sort: Sort) -> Buffer:
    return out.allocate(f"room{sort.result.number}", INT64, _layout(sort.variable.extent).end)


def store_key(out: Builder, room: Buffer, position: Variable, x: Value) -> None:
    """Stores a key that orders as `x` does. -0.0 equals 0.0, and all NaNs are equal and last."""
    if is_float(x.dtype):
        x = x.cast(accumulator_dtype(x.dtype))
        size = abs(x).bitcast(np.dtype(f"i{x.dtype.itemsize}"))
        x = x.equals(x).select((x < 0).select(-size, size), np.iinfo(size.dtype).max)
    key = x.bitcast(INT64) ^ _LOWEST if x.dtype == _UINT64 else x.cast(INT64)
    out.store(room, _layout(position.extent).keys + position.expr, key)


def sort_row(out: Builder, room: Buffer, length: Dim, dtype: DType) -> None:
    """Each radix sort is compiled once, and all kernels call it."""
    key_bytes = (accumulator_dtype(dtype) if is_float(dtype) else dtype).itemsize
    longest = {_all_pairs_sort(): _SHORT_ROW}
    if key_bytes <= 4:
        longest[_lsd_radix_sort(key_bytes, is_signed=dtype.kind not in "bu")] = 2**31
    longest[_msd_radix_sort()] = _HIGHEST
    (least, most), shorter = bounds(length), -1
    for function, limit in longest.items():
        if least <= limit and shorter < most:
            with out.when(Compare(shorter, "<", length), Compare(length, "<=", limit)):
                out.add(Invoke(function, (room,), (length,), is_inlined=limit == _SHORT_ROW))
        shorter = limit


def sorted_position(room: Buffer, rank: Variable) -> Value:
    return load(room, _layout(rank.extent).dealt_positions + rank.expr)


def _vector(number: int) -> Value:
    return constant(number, INT64).splat(_LANES)


@cache
def _all_pairs_sort() -> Function:
    """A key's rank is the number of keys that belong before it."""
    out, length, at = Builder(), _LENGTH.expr, _layout(_LENGTH.expr)
    with out.loop("first", 0, length, _LANES) as first:
        keys = out.assign("keys", load(_ROOM, at.keys + first, _LANES))
        ranks = out.assign("ranks", Ramp(first).splat(_LANES))
        end = minimum(first + _LANES, length)
        with out.loop("other", 0, first) as other:
            out.update(ranks, ranks - (keys < load(_ROOM, at.keys + other)).cast(INT64))
        with out.loop("other", first, end) as other:
            key = out.assign("key", load(_ROOM, at.keys + other))
            is_earlier = (Ramp(other) < Ramp(first, _LANES)).select(key <= keys, key < keys)
            out.update(ranks, ranks + is_earlier.cast(INT64))
        with out.loop("other", end, length) as other:
            out.update(ranks, ranks + (load(_ROOM, at.keys + other) < keys).cast(INT64))
        out.store(_ROOM, at.dealt_keys + first, ranks, _LANES)
    with out.loop("position", 0, length) as position:
        rank = out.let("rank", load(_ROOM, at.dealt_keys + position))
        out.store(_ROOM, at.dealt_positions + rank, Ramp(position))
    return out.finish("all_pairs_sort", [_ROOM], [_LENGTH])


@cache
def _lsd_radix_sort(key_bytes: int, is_signed: bool) -> Function:
    """It moves entries of `position << 32 | key`. A byte that all keys share takes no pass."""
    out, length, at = Builder(), _LENGTH.expr, _layout(_LENGTH.expr)

    def count_of(entry: Value, byte: Dim) -> Dim:
        return at.counts + _DIGITS * byte + out.let("digit", entry >> Ramp(8 * byte) & 255)

    with out.loop("first", 0, key_bytes * _DIGITS, _LANES) as first:
        out.store(_ROOM, at.counts + first, _vector(0), _LANES)
    previous, descents = (out.assign(name, constant(0, INT64)) for name in ("last", "descents"))
    with out.loop("position", 0, length) as position:
        key = out.assign("key", load(_ROOM, at.keys + position) + (is_signed << 8 * key_bytes - 1))
        out.update(descents, descents + (key < previous).cast(INT64))
        out.update(previous, key)
        out.store(_ROOM, at.keys + position, Ramp(position) << 32 | key)
        for byte in range(key_bytes):
            out.store(_ROOM, count := count_of(key, byte), load(_ROOM, count) + 1)
    source, both = out.mutable("source", at.keys), at.keys + at.dealt_keys
    with out.when(~descents.equals(0)), out.loop("byte", 0, key_bytes) as each:
        like_the_first = load(_ROOM, count_of(load(_ROOM, source), each))
        with out.when(like_the_first < Ramp(length)):
            end = out.assign("end", Ramp(both - source))
            with out.loop("bucket", 0, _DIGITS) as bucket:  # each count becomes a next place
                size = out.assign("size", load(_ROOM, count := at.counts + _DIGITS * each + bucket))
                out.store(_ROOM, count, end)
                out.update(end, end + size)
            with out.loop("old", 0, length) as old:
                count = count_of(entry := out.assign("entry", load(_ROOM, source + old)), each)
                new = out.let("new", load(_ROOM, count))
                out.store(_ROOM, count, Ramp(new + 1))
                out.store(_ROOM, new, entry)
            out.set(source, both - source)
    with out.loop("first", 0, length, _LANES) as first:
        positions = load(_ROOM, source + first, _LANES) >> 32
        out.store(_ROOM, at.dealt_positions + first, positions, _LANES)
    return out.finish(f"lsd_radix_sort_{'ui'[is_signed]}{8 * key_bytes}", [_ROOM], [_LENGTH])


@cache
def _msd_radix_sort() -> Function:
    out, length, at = Builder(), _LENGTH.expr, _layout(_LENGTH.expr)
    with out.loop("first", 0, length, _LANES) as first:
        out.store(_ROOM, at.positions + first, Ramp(first, _LANES), _LANES)
    with out.loop("first", 0, _MARGIN, _LANES) as first:
        out.store(_ROOM, first, _vector(_LOWEST), _LANES)
        out.store(_ROOM, at.keys + length + first, _vector(_HIGHEST), _LANES)
    out.store(_ROOM, at.stack, Ramp(0))
    out.store(_ROOM, at.stack + 1, Ramp(length))
    waiting, reach = out.mutable("waiting", 1), out.mutable("reach", 0)
    with out.repeat_while(Compare(0, "<", waiting)):
        out.set(waiting, waiting - 1)
        start = out.let("start", load(_ROOM, at.stack + 2 * waiting))
        stop = out.let("stop", load(_ROOM, at.stack + 2 * waiting + 1))
        lowest, highest, is_sorted = _survey(out, at, start, stop)
        with out.when(~is_sorted):
            _deal(out, at, start, stop, lowest, highest, waiting, reach)
    _rank_among_neighbours(out, at, length, reach)
    return out.finish("msd_radix_sort", [_ROOM], [_LENGTH])


def _survey(out: Builder, at: _Layout, start: Dim, stop: Dim) -> tuple[Value, Value, Value]:
    """The least and the greatest key of a span, and whether it is in order."""
    least = out.assign("least", _vector(_HIGHEST))
    greatest = out.assign("greatest", _vector(_LOWEST))
    descents = out.assign("descents", _vector(0))
    with out.loop("first", start, stop, _LANES) as first:
        keys = out.assign("keys", load(_ROOM, at.keys + first, _LANES))
        exists = out.assign("exists", LaneMask(minimum(stop - first, _LANES), _LANES))
        out.update(least, apply("min", least, keys))  # the keys after the span are greater
        out.update(greatest, apply("max", greatest, exists.select(keys, _LOWEST)))
        descends = exists & (keys < load(_ROOM, at.keys + first - 1, _LANES))
        out.update(descents, descents + descends.cast(INT64))
    is_sorted = horizontal(out, "add", descents).equals(0)
    return horizontal(out, "min", least), horizontal(out, "max", greatest), is_sorted


def _deal(
    out: Builder,
    at: _Layout,
    start: Dim,
    stop: Dim,
    lowest: Value,
    highest: Value,
    waiting: Dim,
    reach: Dim,
) -> None:
    """A counting sort of a span, by the leading bits of each key's distance from the lowest.

    It pushes the large buckets on the stack. `reach` grows to the size of each small one.
    """
    width = out.assign("width", (highest - lowest).bitcast(_UINT64))
    most = out.assign("most", Ramp(minimum((stop - start) // 2, _MOST_BUCKETS)).cast(_UINT64))
    shift = out.assign("shift", constant(0, _UINT64))
    for step in 32, 16, 8, 4, 2, 1:  # a binary search for the least shift that gives few enough
        out.update(shift, (width >> (shift + (step - 1)) < most).select(shift, shift + step))
    buckets = out.let("buckets", (width >> shift).cast(INT64) + 1)

    def count_of(key: Value) -> Dim:
        distance = (key - lowest).bitcast(_UINT64)
        return at.counts + out.let("bucket", (distance >> (shift & 63)).cast(INT64))

    with out.loop("first", 0, buckets, _LANES) as first:
        out.store(_ROOM, at.counts + first, _vector(0), _LANES)
    with out.loop("old", start, stop) as old:
        count = count_of(load(_ROOM, at.keys + old))
        out.store(_ROOM, count, load(_ROOM, count) + 1)
    end = out.mutable("end", start)
    with out.loop("each", 0, buckets) as bucket:  # each count becomes its bucket's next place
        size = out.let("size", load(_ROOM, at.counts + bucket))
        out.store(_ROOM, at.counts + bucket, Ramp(end))
        with out.when(Compare(reach, "<", size), ~shift.equals(0)):
            with out.when(Compare(size, "<=", _SMALL_BUCKET)):
                out.set(reach, size)
            with out.otherwise():
                out.store(_ROOM, at.stack + 2 * waiting, Ramp(end))
                out.store(_ROOM, at.stack + 2 * waiting + 1, Ramp(end + size))
                out.set(waiting, waiting + 1)
        out.set(end, end + size)
    with out.loop("old", start, stop) as old:
        count = count_of(key := out.assign("key", load(_ROOM, at.keys + old)))
        new = out.let("new", load(_ROOM, count))
        out.store(_ROOM, count, Ramp(new + 1))
        out.store(_ROOM, at.dealt_keys + new, key)
        out.store(_ROOM, at.dealt_positions + new, load(_ROOM, at.positions + old))
    with out.loop("first", start, stop, _LANES) as first:
        exists = out.assign("exists", LaneMask(minimum(stop - first, _LANES), _LANES))
        for source, target in (at.dealt_keys, at.keys), (at.dealt_positions, at.positions):
            dealt, kept = (load(_ROOM, row + first, _LANES) for row in (source, target))
            out.store(_ROOM, target + first, exists.select(dealt, kept), _LANES)


def _rank_among_neighbours(out: Builder, at: _Layout, length: Dim, reach: Dim) -> None:
    """A key moves past the lesser keys after it and the greater before it, all within `reach`."""
    with out.loop("first", 0, length, _LANES) as first:
        here = at.keys + first
        keys = out.assign("keys", load(_ROOM, here, _LANES))
        ranks = out.assign("ranks", Ramp(first, _LANES))
        with out.loop("gap", 1, maximum(reach, 1)) as gap:
            lesser = (load(_ROOM, here + gap, _LANES) < keys).cast(INT64)
            greater = (keys < load(_ROOM, here - gap, _LANES)).cast(INT64)
            out.update(ranks, ranks + (lesser - greater))
        out.store(_ROOM, at.dealt_keys + first, ranks, _LANES)
    with out.loop("old", 0, length) as old:
        rank = out.let("rank", load(_ROOM, at.dealt_keys + old))
        out.store(_ROOM, at.dealt_positions + rank, load(_ROOM, at.positions + old))
