"""What follows from the ranges of loop counters: bounds on sizes, and so proofs about them.

It is symbolic range analysis. Counters are eliminated from the innermost outwards, each by the end
of its range that is the worst case. That end may mention outer counters, as in a triangular nest.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from refimpl.ir import dims
from refimpl.ir.dims import (
    Apply,
    Atom,
    Dim,
    Symbol,
    as_atom,
    atoms,
    never_negative,
    polynomial,
    substitute,
    terms,
)

#: The directions of a bound.
UP, DOWN = 1, -1
_MAX_CASE_SPLITS = 3


@dataclass(frozen=True)
class Ranges:
    #: Symbols in the order that they are bound, each with its largest value if that is known.
    limits: tuple[tuple[Symbol, Dim | None], ...] = ()

    def with_limit(self, symbol: Symbol, largest: Dim | None) -> Ranges:
        return Ranges((*self.limits, (symbol, largest)))

    def in_loop(self, counter: Symbol, count: Dim) -> Ranges:
        """Inside the loop there is a step, so a count of `max(n, 0)` is `n`."""
        match as_atom(count):
            case Apply(function="max", left=left, right=0):
                count = left
        return self.with_limit(counter, count - 1)

    def bound(self, dim: Dim, direction: int) -> Dim | None:
        """A bound that mentions none of these symbols, or None if there is none."""
        found: Dim | None = dim
        for symbol, largest in reversed(self.limits):
            found = None if found is None else eliminate(found, symbol, largest, direction)
        return found

    def proves(self, dim: Dim) -> bool:
        """Whether `dim >= 0` is sure."""
        return _proves(self.limits, dim, _MAX_CASE_SPLITS)

    def simplify(self, dim: Dim) -> Dim:
        """`dim` without each min and max whose outcome is sure."""
        return _simplify(self, dim) if self.limits and _extremes(dim) else dim


def _extremes(dim: Dim) -> list[Apply]:
    return [atom for atom in atoms(dim) if isinstance(atom, Apply) and not atom.divides]


@lru_cache(maxsize=1 << 12)
def _simplify(ranges: Ranges, dim: Dim) -> Dim:
    for atom in _extremes(dim):
        for winner, loser in (atom.left, atom.right), (atom.right, atom.left):
            if ranges.proves(winner - loser if atom.function == "max" else loser - winner):
                return _simplify(ranges, substitute(dim, {atom: winner}))
    return dim


@lru_cache(maxsize=1 << 14)
def _proves(limits: tuple[tuple[Symbol, Dim | None], ...], dim: Dim, splits: int) -> bool:
    if never_negative(dim) or never_negative(dim := _without_rounding(dim)):
        return True
    mentioned = [at for at, (symbol, _) in enumerate(limits) if symbol in atoms(dim)]
    if not mentioned:
        return False
    least = eliminate(dim, *limits[mentioned[-1]], DOWN)
    if least is not None and _proves(limits[: mentioned[-1]], least, splits):
        return True
    if not splits or not (extremes := _extremes(dim)):
        return False
    atom = extremes[-1]
    sides = (substitute(dim, {atom: side}) for side in (atom.left, atom.right))
    cases = (_proves(limits, side, splits - 1) for side in sides)
    helps = dict(terms(dim)).get((atom,), 0) * (1 if atom.function == "max" else -1) > 0
    return any(cases) if helps and extremes.count(atom) == 1 else all(cases)


def _without_rounding(dim: Dim) -> Dim:
    """No more than `dim`, since `-d * (x // d) >= -x`. The last step of a strided loop is such."""
    for monomial, scale in terms(dim):
        match monomial:
            case (Apply(function="//", left=left, right=int(divisor)) as atom,):
                if scale < 0 < divisor and scale % divisor == 0:
                    dim = dim - scale * atom.expr + scale // divisor * left
    return dim


def eliminate(dim: Dim, symbol: Symbol, largest: Dim | None, direction: int) -> Dim | None:
    """A bound on `dim` for every value of `symbol` from 0 to `largest`."""

    def of_atom(atom: Atom, direction: int) -> Dim | None:
        if not isinstance(atom, Apply):
            return largest if direction == UP else 0
        left, right = (eliminate(x, symbol, largest, direction) for x in (atom.left, atom.right))
        if not atom.divides:
            if left is not None and right is not None:
                return dims.FUNCTIONS[atom.function](left, right)
            is_capped = (atom.function == "min") == (direction == UP)
            return (right if left is None else left) if is_capped else None
        if not never_negative(atom.right):
            return None
        if atom.function == "%":
            return 0 if direction == DOWN else None if right is None else dims.maximum(right - 1, 0)
        if left is None or symbol in atoms(atom.right):
            return None
        return dims.floor_divide(left, atom.right)

    total: Dim = 0
    for monomial, scale in terms(dim):
        moving = [atom for atom in monomial if symbol in atoms(atom.expr)]
        term = polynomial([(tuple(atom for atom in monomial if atom not in moving), scale)])
        if moving and len(monomial) > 1 and not _are_natural(monomial):
            return None
        for atom in moving:
            if (end := of_atom(atom, direction if scale > 0 else -direction)) is None:
                return None
            term = term * (dims.maximum(end, 0) if len(moving) > 1 else end)
        total = total + term
    return total


def _are_natural(factors: Iterable[Atom]) -> bool:
    return all(never_negative(atom.expr) for atom in factors)


def slope(dim: Dim, symbol: Symbol) -> int | None:
    """UP if `dim` never falls as `symbol` grows, DOWN if it never rises, and 0 if both."""

    def of_atom(atom: Atom) -> int | None:
        if not isinstance(atom, Apply):
            return UP
        left, right = slope(atom.left, symbol), slope(atom.right, symbol)
        if not atom.divides:
            return _common([left, right])
        return left if atom.function == "//" and right == 0 and never_negative(atom.right) else None

    found: list[int | None] = []
    for monomial, scale in terms(dim):
        moving = [of_atom(atom) for atom in monomial if symbol in atoms(atom.expr)]
        own = (
            _common(moving) if not moving or len(monomial) == 1 or _are_natural(monomial) else None
        )
        found.append(own and own * (1 if scale > 0 else -1))
    return _common(found)


def _common(slopes: list[int | None]) -> int | None:
    distinct = set(slopes) - {0}
    return None if len(distinct) > 1 else next(iter(distinct), 0)
