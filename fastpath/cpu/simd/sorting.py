"""A stable sort of one row, on integer keys that order as the values do."""

from typing import Any

import numba
import numpy as np

from fastpath.cpu.simd.binding import NOTHING, VOCABULARY, Memory, Vector, gives, word
from fastpath.cpu.simd.conversion import cast
from fastpath.cpu.simd.lanes import Lanes
from refimpl.ir.types import FLOAT64, INT64, is_float


@word(lambda x: Vector(INT64, x.lanes))
def sort_key(x: Lanes) -> Lanes:
    if not is_float(x.dtype):
        return cast(x, INT64) ^ (-(2**63) if x.dtype == np.uint64 else 0)
    size = abs(cast(x, FLOAT64)).bits()
    return x.is_nan().select(2**63 - 1, (x < 0).select(-size, size))


@word(gives(numba.int64))
def read(memory: Memory, index: Any) -> Any:
    return memory.builder.load(memory.at(index))


@word(NOTHING)
def write(memory: Memory, index: Any, value: Any) -> None:
    memory.builder.store(value, memory.at(index))


_read, _write = VOCABULARY["read"], VOCABULARY["write"]


@numba.njit(inline="always")
def merge_sort(room: Any, length: int) -> int:
    """Sort the positions of the keys in `room[:length]`, and return where in `room` they start.

    The room holds three rows: the keys, and two of positions, which swap roles at each pass.
    """
    source, target, run = length, 2 * length, 1
    for position in range(length):
        _write(room, source + position, position)
    while run < length:
        for start in range(0, length, 2 * run):
            middle, end = min(start + run, length), min(start + 2 * run, length)
            left, right = start, middle
            for position in range(start, end):
                a, b = (
                    _read(room, source + min(left, end - 1)),
                    _read(room, source + min(right, end - 1)),
                )
                take_left = right == end or (left < middle and _read(room, a) <= _read(room, b))
                _write(room, target + position, a if take_left else b)
                left, right = left + take_left, right + (not take_left)
        source, target, run = target, source, 2 * run
    return source


VOCABULARY["merge_sort"] = merge_sort
