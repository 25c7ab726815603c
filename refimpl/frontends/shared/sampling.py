"""Reading a tensor between its elements: resizing, and sampling at the points of a grid.

A position is a float, at which element i lies at i. A value there is a weighted sum of the nearest
elements, its taps.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.shared.shapes import positions_along, take_slice
from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.ir.op import require, require_kind
from refimpl.ir.types import FLOAT64, FLOATS, INT64, accumulator_dtype
from refimpl.ops.indexed import Gather
from refimpl.ops.pointwise import Ceil, Floor, Rem, Rint
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, apply, broadcast, maximum, minimum, source, where

#: How far from a position its taps lie.
_RADII = {"linear": 1, "cubic": 2}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": lambda x: x.then(Floor()),
    "ceil": lambda x: x.then(Ceil()),
    "round_prefer_floor": lambda x: (x - 0.5).then(Ceil()),
    "round_prefer_ceil": lambda x: (x + 0.5).then(Floor()),
}


def _weight(mode: str, distance: Tensor, slope: float = -0.75) -> Tensor:
    """A triangle, or Keys's cubic, which has this `slope` at a distance of 1."""
    d = abs(distance)
    if mode == "linear":
        return maximum(1 - d, 0)
    near, far = (d - 1) * (((slope + 2) * d - 1) * d - 1), slope * (d - 1) * (d - 2) * (d - 2)
    return where(d <= 1, near, where(d >= 2, 0, far))


def _index(position: Tensor, size: Dim) -> Tensor:
    """The element at a whole position, or the nearest that there is."""
    return maximum(minimum(position, size - 1).astype(INT64), 0)


def _is_inside(position: Tensor, size: Dim) -> Tensor:
    return (position >= 0) & (position <= size - 1)


def as_ratio(scale: float) -> Fraction:
    """The simple fraction that a scale stands for, such as 1/3, or else the scale as it is."""
    require(0 < scale < math.inf, f"the scale {scale} is not positive and finite")
    simple = Fraction(scale).limit_denominator(1000)
    return simple if scale in (float(simple), float(np.float32(simple))) else Fraction(scale)


def source_positions(
    x: Tensor, axis: int, size: Dim, alignment: str, scale: float | None = None
) -> Tensor:
    """Where in `axis` of x each of `size` new elements lies, by an alignment that ONNX names.

    `scale` is the magnification, if that is not simply the ratio of the sizes.
    """
    steps = source(x.builder, Iota(size)).astype(FLOAT64)
    old = steps.scalar(x.shape[axis])
    ratio = (size, x.shape[axis]) if scale is None else as_ratio(scale).as_integer_ratio()
    up, down = map(steps.scalar, ratio)

    def shrunk(length: Tensor) -> Tensor:
        return length * down / up  # dividing last keeps whole and half positions exact

    match alignment:
        case "asymmetric":
            return shrunk(steps)
        case "half_pixel":
            return shrunk(steps + 0.5) - 0.5
        case "half_pixel_symmetric":
            return shrunk(steps + 0.5 + (old * up / down - size) / 2) - 0.5
        case "pytorch_half_pixel":
            return where(steps.scalar(size) > 1, shrunk(steps + 0.5) - 0.5, 0)
        case "tf_half_pixel_for_nn":
            return shrunk(steps + 0.5)
        case "align_corners":
            return steps * (old - 1) / dims.maximum(size - 1, 1)
    raise UnsupportedError(f"the alignment {alignment!r} is not supported")


@dataclass(frozen=True)
class Resampling:
    """A way to read one axis at new positions. Past its ends, the axis repeats its last element."""

    mode: str  #: "nearest", "linear" or "cubic"
    rounding: str = "floor"  #: which element is the nearest
    cubic_slope: float = -0.75
    exclude_outside: bool = False  #: taps past the ends get no weight
    antialias: bool = False  #: when shrinking, the filter widens to match

    def resize(
        self, x: Tensor, axis: int, size: Dim, alignment: str, scale: float | None = None
    ) -> Tensor:
        """x with `size` elements along `axis`. The last two are as for `source_positions`."""
        if size == x.shape[axis] and scale in (None, 1):
            return x
        return self.at(x, axis, source_positions(x, axis, size, alignment, scale), scale)

    def at(self, x: Tensor, axis: int, positions: Tensor, scale: float | None = None) -> Tensor:
        if self.mode == "nearest":
            require(self.rounding in _ROUNDINGS, f"unknown rounding {self.rounding!r}")
            return x.then(Gather(axis), _index(_ROUNDINGS[self.rounding](positions), x.shape[axis]))
        require(self.mode in _RADII, f"unknown mode {self.mode!r}")
        require_kind(x.type, FLOATS)
        taps, weights = self._taps(positions, x.shape[axis], scale)
        read = x.widened().then(Gather(axis), _index(taps, x.shape[axis]))
        weights = weights.astype(read.dtype).reshape(weights.shape + (1,) * (x.rank - axis - 1))
        return (read * weights).reduce("add", [axis]).without_axes([axis]).astype(x.dtype)

    def _taps(self, positions: Tensor, old: Dim, scale: float | None) -> tuple[Tensor, Tensor]:
        """The taps of each position and their weights, as [tap, position]."""
        radius: Dim = _RADII[self.mode]
        squeeze = positions.scalar(1)
        if self.antialias and scale is None:
            new = dims.maximum(positions.shape[0], 1)
            squeeze = minimum(positions.scalar(new) / old, 1)
            radius = dims.maximum((radius * old + new - 1) // new, radius)
        elif self.antialias and scale is not None and scale < 1:
            squeeze, radius = positions.scalar(scale), math.ceil(_RADII[self.mode] / scale)
        offsets = source(positions.builder, Iota(2 * radius)) + (1 - radius)
        taps = positions.then(Floor()) + offsets.astype(positions.dtype).reshape((2 * radius, 1))
        weights = _weight(self.mode, (taps - positions) * squeeze, self.cubic_slope)
        if self.exclude_outside:
            weights = where(_is_inside(taps, old), weights, 0)
        if self.exclude_outside or self.antialias:
            weights = weights / weights.reduce("add", [0])
        return taps, weights


def _reflected(position: Tensor, size: Dim, align_corners: bool) -> Tensor:
    """Mirrored into the axis, about the centres of its end elements or about their outer edges."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    turn = apply(Rem(), abs(position - low), dims.maximum(2 * span, 1))
    return minimum(turn, position.scalar(2 * span) - turn) + low


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """x [batch, channels, *space] at the points of `grid` [batch, *places, len(space)].

    A point lists its coordinates last axis first, each from -1 to 1. `mode` is "nearest", "linear"
    or "cubic", and `padding` is "zeros", "border" or "reflection".
    """
    require(mode in ("nearest", *_RADII), f"unknown mode {mode!r}")
    require(padding in ("zeros", "border", "reflection"), f"unknown padding {padding!r}")
    require_kind(grid.type, FLOATS)
    require(
        grid.rank == x.rank > 2 and grid.shape[-1] == x.rank - 2,
        f"{grid.type} is not a grid for {x.type}",
    )
    grid = grid.widened().broadcast_to((x.shape[0], *grid.shape[1:]))
    positions = []
    for axis, size in enumerate(reversed(x.shape[2:])):
        unit = take_slice(grid, x.rank - 1, axis, axis + 1).reshape(grid.shape[:-1]) + 1
        positions.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
    rows = positions_along(positions[0], 0)
    terms = weighted_taps(x, rows, positions[::-1], mode, padding, align_corners)
    return reduce(Tensor.__add__, terms).astype(x.dtype).transpose([1, 0, *range(2, x.rank)])


def weighted_taps(
    x: Tensor,
    rows: Tensor,
    positions: Sequence[Tensor],
    mode: str,
    padding: str,
    align_corners: bool = False,
) -> Iterator[Tensor]:
    """The terms [channels, *points] whose sum is x [batch, channels, *space] at some points.

    `rows` chooses from the batch, and there are `positions` for each spatial axis. They broadcast.
    """
    axes = zip(positions, x.shape[2:], strict=True)
    taps = [_grid_taps(at, size, mode, padding, align_corners) for at, size in axes]
    planes = x.transpose([1, 0, *range(2, x.rank)])
    if mode != "nearest":
        require_kind(x.type, FLOATS)
        planes = planes.astype(accumulator_dtype(x.dtype))
    for corner in itertools.product(*taps):
        indices, weights, insides = zip(*corner, strict=True)
        read = planes.then(Gather(1), *broadcast(rows, *indices))
        if padding == "zeros":
            read = where(reduce(Tensor.__and__, insides), read, 0)
        weight = reduce(Tensor.__mul__, weights).astype(read.dtype)
        yield read if mode == "nearest" else read * weight


def _grid_taps(
    position: Tensor, size: Dim, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each tap along one axis: its index, its weight, and whether it is inside the axis."""

    def folded(it: Tensor) -> Tensor:
        return _reflected(it, size, align_corners) if padding == "reflection" else it

    if mode == "nearest":
        taps = [(folded(position).then(Rint()), position.scalar(1))]
    else:
        below, radius = position.then(Floor()), _RADII[mode]
        whole = (below + offset for offset in range(1 - radius, radius + 1))
        taps = [(folded(x), _weight(mode, x - position)) for x in whole]
    return [(_index(at, size), weight, _is_inside(at, size)) for at, weight in taps]
