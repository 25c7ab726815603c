"""The steps of a reduction: accumulators, dead lanes, and the fold across lanes at the end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastpath.cpu.simd.arithmetic import maximum, minimum
from fastpath.cpu.simd.binding import Vector, word
from fastpath.cpu.simd.lanes import Lanes, first_lanes
from refimpl.ir.types import BOOL, INT64


@word(lambda x, lanes: Vector(x.element, lanes.literal_value))
def spread(x: Lanes, lanes: int) -> Lanes:
    return x.spread(lanes)


@word(lambda start, lanes: Vector(INT64, lanes.literal_value))
def count_from(builder: Any, start: Any, lanes: int) -> Lanes:
    """The steps of a vectorised loop."""
    first = Lanes.of(builder, start).spread(lanes)
    return first + first.steps()


@word(lambda live, lanes: Vector(BOOL, lanes.literal_value))
def live_lanes(builder: Any, live: Any, lanes: int) -> Lanes:
    return first_lanes(builder, live, lanes)


@word()
def multiply_add(x: Lanes, y: Lanes, total: Lanes) -> Lanes:
    return x.multiply_add(y, total)


@word()
def rounding_error(x: Lanes, y: Lanes) -> Lanes:
    """Exactly what x + y loses (Knuth's two-sum), or zero once the sum is not finite."""
    total = x + y
    part = total - x
    error = (x - (total - part)) + (y - part)
    return (abs(error) < np.inf).select(error, 0)


def _add_fold(kind: str, combine: Callable[[Lanes, Lanes], Lanes]) -> None:
    @word(lambda x: Vector(x.element, 1), f"{kind}_across")
    def across(x: Lanes) -> Lanes:
        while x.count > 1:
            x = combine(x.shuffle(range(x.count // 2)), x.shuffle(range(x.count // 2, x.count)))
        return x


_add_fold("add", Lanes.__add__)
_add_fold("mul", Lanes.__mul__)
_add_fold("max", maximum)
_add_fold("min", minimum)
