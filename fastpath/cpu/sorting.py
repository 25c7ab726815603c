"""A stable sort of one row, on unsigned keys that order as the values do.

Its scratch buffer, `room`, holds a row of keys and two of positions, and then a count for each of
256 digits. The sorted positions end up just after the keys.
"""

from functools import cache

import numpy as np

from fastpath.loopir.builder import Builder
from fastpath.loopir.statements import Function, Invoke
from fastpath.loopir.values import Buffer, Compare, LaneMask, Local, Ramp, Value, constant, load
from fastpath.loopir.vectorising import horizontal
from refimpl.ir.dims import Dim, maximum
from refimpl.ir.types import INT64, DType, accumulator_dtype, is_float
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Sort

_UINT64 = np.dtype("uint64")
_DIGITS = 256
_KEYS_AT_ONCE = 8
#: For each byte of a key, the length up to which comparing all pairs is faster than counting.
_SHORT_ROW = 16
_ROOM, _LENGTH = Buffer("room", _UINT64), Local("length")


def sorting_room(out: Builder, sort: Sort) -> Buffer:
    return out.allocate(f"room{sort.result.number}", _UINT64, 3 * sort.variable.extent + _DIGITS)


def sort_key(x: Value) -> Value:
    """An unsigned key that orders as `x` does. -0.0 equals 0.0, and all NaNs are equal and last.

    Only as many low bytes are used as `x` has, or as a float32 has if `x` is a 16-bit float.
    """
    if x.dtype.kind in "bu":
        return x.cast(_UINT64)
    if is_float(x.dtype):
        x = x.cast(accumulator_dtype(x.dtype))
        size = abs(x).bitcast(np.dtype(f"i{x.dtype.itemsize}"))
        x = x.equals(x).select((x < 0).select(-size, size), np.iinfo(size.dtype).max)
    return (x ^ np.iinfo(x.dtype).min).cast(np.dtype(f"u{x.dtype.itemsize}")).cast(_UINT64)


def sort_row(room: Buffer, length: Dim, dtype: DType) -> Invoke:
    key_bytes = (accumulator_dtype(dtype) if is_float(dtype) else dtype).itemsize
    return Invoke(_sorting_function(key_bytes), (room,), (length,))


def sorted_position(room: Buffer, rank: Variable) -> Value:
    return load(room, rank.extent + rank.expr).cast(INT64)


@cache
def _sorting_function(key_bytes: int) -> Function:
    out, length = Builder(), _LENGTH.expr
    with out.when(Compare(length, "<=", _SHORT_ROW * key_bytes)):
        _rank_by_comparing(out, length)
    with out.otherwise():
        _radix_sort(out, length, key_bytes)
    return out.finish(f"sort_{8 * key_bytes}_bit_keys", [_ROOM], [_LENGTH])


def _unsigned(index: Dim) -> Value:
    return Ramp(index).cast(_UINT64)


def _rank_by_comparing(out: Builder, length: Dim) -> None:
    """A key's rank is the number of keys that belong before it."""
    with out.loop("position", 0, length) as position:
        key = out.assign("key", load(_ROOM, position))
        earlier = out.assign("earlier", constant(0, INT64).splat(_KEYS_AT_ONCE))
        with out.loop("first", 0, length, _KEYS_AT_ONCE) as first:
            keys = out.assign("keys", load(_ROOM, first, _KEYS_AT_ONCE))
            exists, wins_tie = (LaneMask(end - first, _KEYS_AT_ONCE) for end in (length, position))
            is_earlier = exists & ((keys < key) | (keys.equals(key) & wins_tie))
            out.update(earlier, earlier + is_earlier.cast(INT64))
        rank = out.let("rank", horizontal(out, "add", earlier))
        out.store(_ROOM, length + rank, _unsigned(position))


def _radix_sort(out: Builder, length: Dim, key_bytes: int) -> None:
    """An LSD radix sort of the positions: a counting sort by each byte of their keys in turn.

    An entry is `position << spare | some bytes of its key`, so most passes need not look keys up.
    A row that is sorted already takes no pass, and a byte that all keys share is skipped.
    """
    source, target = out.mutable("source", length), out.mutable("target", 2 * length)
    spare = out.assign("spare", Compare(length, "<", 2**31).select(constant(32, _UINT64), 16))
    low_bits = out.assign("low_bits", (constant(1, _UINT64) << spare) - 1)
    varying_bits = out.assign("varying_bits", constant(0, _UINT64))
    descents = out.assign("descents", constant(0, _UINT64))
    with out.loop("position", 0, length) as position:
        key, previous = out.assign("key", load(_ROOM, position)), maximum(position - 1, 0)
        out.update(varying_bits, varying_bits | (key ^ load(_ROOM, 0)))
        out.update(descents, descents + (key < load(_ROOM, previous)).cast(_UINT64))
        out.store(_ROOM, source + position, _unsigned(position) << spare | key & low_bits)
    with out.when(~descents.equals(0)), out.loop("bit", 0, 8 * key_bytes, 8) as bit:
        shift = out.assign("shift", _unsigned(bit) & (spare - 1))
        with out.when(Compare(0, "<", bit), shift.equals(0)), out.loop("at", 0, length) as at:
            position = out.let("position", (load(_ROOM, source + at) >> spare).cast(INT64))
            higher_bytes = load(_ROOM, position) >> _unsigned(bit) & low_bits
            out.store(_ROOM, source + at, _unsigned(position) << spare | higher_bytes)
        with out.when(~(varying_bits >> _unsigned(bit) & 255).equals(0)):
            _counting_sort(out, source, target, length, shift)
            out.set(source, target)
            out.set(target, 3 * length - source)
    with out.loop("at", 0, length) as at:
        out.store(_ROOM, length + at, load(_ROOM, source + at) >> spare)


def _counting_sort(out: Builder, source: Dim, target: Dim, length: Dim, shift: Value) -> None:
    """Moves the entries from `source` to `target`, in a stable order of one of their bytes."""
    counts = 3 * length

    def count_of(entry: Value) -> Dim:
        return counts + out.let("byte", (entry >> shift & 255).cast(INT64))

    with out.loop("digit", 0, _DIGITS) as digit:
        out.store(_ROOM, counts + digit, constant(0, _UINT64))
    with out.loop("at", 0, length) as at:
        count = count_of(load(_ROOM, source + at))
        out.store(_ROOM, count, load(_ROOM, count) + 1)
    end = out.assign("end", _unsigned(target))
    with out.loop("digit", 0, _DIGITS) as digit:  # each count becomes its digit's next place
        number = out.assign("number", load(_ROOM, counts + digit))
        out.store(_ROOM, counts + digit, end)
        out.update(end, end + number)
    with out.loop("at", 0, length) as at:
        count = count_of(entry := out.assign("entry", load(_ROOM, source + at)))
        place = out.let("place", load(_ROOM, count).cast(INT64))
        out.store(_ROOM, count, _unsigned(place + 1))
        out.store(_ROOM, place, entry)
