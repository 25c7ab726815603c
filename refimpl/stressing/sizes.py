"""Which axes of the arguments can change their lengths, and which must change together.

Only the specification knows, so it is asked: a size is a least set of axes that it lets change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, groupby, islice

import numpy as np

from refimpl.errors import InputError
from refimpl.ir.types import Array
from refimpl.stressing.subject import Arrays

#: An argument's name, and one of its axes.
Site = tuple[str, int]
Shapes = Mapping[str, tuple[int, ...]]
Accepts = Callable[[Shapes], bool]
#: `all` if a size must be free to grow and to shrink, and `any` if either will do.
Ways = Callable[[Iterable[bool]], bool]

#: Of the sets of some axes, how many are tried before the rest are taken to go together.
_MAX_SETS = 200


@dataclass(frozen=True)
class Size:
    """A number n. The axis at each of the `sites` has the length `factor * n + offset`."""

    sites: tuple[Site, ...]
    factors: tuple[int, ...]
    offsets: tuple[int, ...]
    #: The specification takes only multiples of this.
    step: int = 1

    def __str__(self) -> str:
        return " ~ ".join(f"{name}[{axis}]" for name, axis in self.sites)

    def value_in(self, shapes: Shapes) -> int:
        name, axis = self.sites[0]
        return (shapes[name][axis] - self.offsets[0]) // self.factors[0]

    def set_to(self, n: int, shapes: Shapes) -> Shapes:
        changed = {name: list(shape) for name, shape in shapes.items()}
        for (name, axis), factor, offset in zip(
            self.sites, self.factors, self.offsets, strict=True
        ):
            changed[name][axis] = factor * n + offset
        return {name: tuple(shape) for name, shape in changed.items()}

    def rounded_up(self, n: int) -> int:
        return n + -n % self.step


def shapes_of(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def find_sizes(
    shapes: Shapes,
    accepts: Accepts,
    stated: Mapping[str, Sequence[int | str]],
    fixed: Collection[int],
) -> list[Size]:
    """The sizes that the user has `stated`, and those of the other arguments' axes.

    An axis of length 1 may be a broadcast, and so stays, as do those of the `fixed` lengths.
    """
    named = _named_sites(shapes, stated)

    def length(site: Site) -> int:
        return shapes[site[0]][site[1]]

    def tied(ways: Ways, units: Sequence[tuple[Site, ...]]) -> Size | None:
        return _as_size(tuple(site for unit in units for site in unit), shapes, accepts, ways)

    sites = ((name, axis) for name, shape in shapes.items() for axis in range(len(shape)))
    free = (site for site in sites if site[0] not in stated and length(site) > 1)
    stuck = [*named.values(), *((site,) for site in free if length(site) not in fixed)]
    sizes: list[Size] = []
    # An axis that can only shrink alone may be held by another, with which it can grow too.
    for ways in all, any:
        units, stuck = sorted(stuck, key=lambda unit: length(unit[0])), []
        # Most relations are equalities, so those are sought first.
        for _, equal in groupby(units, key=lambda unit: length(unit[0])):
            sizes += _least_sets(left := list(equal), partial(tied, ways))
            stuck += left
        if len({length(unit[0]) for unit in stuck}) > 1:
            sizes += _least_sets(stuck, partial(tied, ways))
    return sorted(sizes, key=lambda size: (list(shapes).index(size.sites[0][0]), size.sites[0][1]))


def _named_sites(
    shapes: Shapes, stated: Mapping[str, Sequence[int | str]]
) -> dict[str, tuple[Site, ...]]:
    if not isinstance(stated, Mapping):
        raise InputError(f"shapes must be a dict, as in {{'x': ('n', 64)}}, not {stated!r}")
    named: dict[str, tuple[Site, ...]] = {}
    lengths: dict[str, int] = {}
    for name, dims in stated.items():
        if name not in shapes:
            raise InputError(f"shapes: there is no array named {name!r}, only {list(shapes)}")
        problem = f"shapes: {name!r} has the shape {shapes[name]}, which does not fit {dims!r}"
        if not isinstance(dims, tuple | list) or len(dims) != len(shapes[name]):
            raise InputError(problem)
        for axis, (dim, length) in enumerate(zip(dims, shapes[name], strict=True)):
            if length != (lengths.setdefault(dim, length) if isinstance(dim, str) else dim):
                raise InputError(problem)
            if isinstance(dim, str):
                named[dim] = (*named.get(dim, ()), (name, axis))
    return named


def _least_sets(
    units: list[tuple[Site, ...]], tied: Callable[[Sequence[tuple[Site, ...]]], Size | None]
) -> Iterator[Size]:
    """The sizes that `units` make up, the smallest sets first. Their units leave the list."""
    sets = (it for count in range(1, len(units)) for it in combinations(list(units), count))
    whole = (it for it in sets if set(it) <= set(units))
    for chosen in islice(whole, _MAX_SETS):
        if len(chosen) < len(units) and (size := tied(chosen)):
            units[:] = [unit for unit in units if unit not in chosen]
            yield size
    if units and (size := tied(units)):
        units.clear()
        yield size


def _as_size(sites: tuple[Site, ...], shapes: Shapes, accepts: Accepts, ways: Ways) -> Size | None:
    """These axes as one size, if they may grow in proportion, or else by the same amount."""
    lengths = [shapes[name][axis] for name, axis in sites]
    unit, least, count = math.gcd(*lengths) or 1, min(lengths), len(sites)
    scaled = Size(sites, tuple(length // unit for length in lengths), (0,) * count)
    shifted = Size(sites, (1,) * count, tuple(length - least for length in lengths))

    def moves_by(size: Size, step: int, ways: Ways = ways) -> bool:
        """Not to 1, which any axis may broadcast from."""
        n = size.value_in(shapes)
        return ways(accepts(size.set_to(m, shapes)) for m in (n + step, n - step) if m > 1)

    for size in dict.fromkeys([scaled, shifted] if least else [shifted]):
        n = size.value_in(shapes)
        if moves_by(size, 1):
            return size
        if size is scaled and not moves_by(size, 1, any) and moves_by(size, n):
            steps = (step for step in range(2, n) if n % step == 0 and moves_by(size, step))
            return replace(size, step=next(steps, n))
    return None


def resized(
    arrays: Arrays, shapes: Shapes, random: np.random.Generator, from_the_end: bool = False
) -> Arrays:
    """`arrays` cut to these shapes, or extended by elements drawn from their own."""
    changes = {
        (old, new)
        for name, array in arrays.items()
        for old, new in zip(array.shape, shapes[name], strict=True)
        if new < old
    }
    return {
        name: _within(_resized(array, shapes[name], random, from_the_end), array, changes)
        for name, array in arrays.items()
    }


def _resized(
    array: Array, shape: tuple[int, ...], random: np.random.Generator, from_the_end: bool
) -> Array:
    common = tuple(map(min, array.shape, shape))
    kept = array[tuple(slice(-it, None) if from_the_end and it else slice(it) for it in common)]
    if common == shape:
        return kept
    pool = array.reshape(-1) if array.size else np.ones(1, array.dtype)
    result = pool[random.integers(pool.size, size=shape)]
    result[tuple(map(slice, common))] = kept
    is_sorted = array.ndim == 1 and array.dtype.kind in "iu" and (array[:-1] <= array[1:]).all()
    return np.sort(result) if is_sorted else result


def _within(array: Array, example: Array, changes: Collection[tuple[int, int]]) -> Array:
    """Integers that could be positions along an axis, or lengths of it, shrink with that axis.

    One negative number may be among them as a mark, such as an `ignore_index`, and stays.
    """
    if array.dtype.kind not in "iu" or not array.size or len(np.unique(example[example < 0])) > 1:
        return array
    for old, new in sorted(changes):
        if new <= (top := int(array.max())) <= old:
            scaled = array.astype(np.int64) * new // min(top + 1, old)
            array = np.where(array < 0, array, scaled.astype(array.dtype))
    return array
