"""Sizes and indices: integers, or canonical polynomials over symbols.

A polynomial is a sum of products of *atoms*. An atom is a named size, or floor division, modulo,
min or max of two polynomials. Equal canonical forms mean equal values; the converse can fail, so
`never_negative` may only answer "proved" or "not proved".
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from refimpl.errors import GraphError
from refimpl.ir.tokens import format_name

Monomial: TypeAlias = tuple["Atom", ...]
Bounds: TypeAlias = tuple[float, float]

_MAX_CASE_SPLITS = 4
#: Multiplying out 32 sums of two sizes would take 2**32 terms.
_MAX_PRODUCT_TERMS = 4096
#: Bounds past this count as infinite, because an integer that meets a float must fit in one.
_MAX_BOUND = 2**400


class Atom:
    """A factor of a polynomial. Atoms are equal when their keys are."""

    key: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return self.key

    @property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))

    def bounds(self) -> Bounds:
        return 0, math.inf


class Symbol(Atom):
    """A size that is known only when the graph runs. It may be zero."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = format_name(name)


class Apply(Atom):
    """`left // right`, `left % right`, `min(left, right)` or `max(left, right)`."""

    def __init__(self, function: str, left: Dim, right: Dim) -> None:
        self.function, self.left, self.right = function, left, right
        self.key = f"{function}({_key(left)}, {_key(right)})"

    @property
    def divides(self) -> bool:
        return self.function in ("//", "%")

    def bounds(self) -> Bounds:
        (low, high), (right_low, right_high) = bounds(self.left), bounds(self.right)
        if not self.divides:
            pick = min if self.function == "min" else max
            return pick(low, right_low), pick(high, right_high)
        if right_low < 0:
            return -math.inf, math.inf
        if self.function == "%":
            return 0, max(right_high - 1, 0)
        largest = high if math.isinf(high) else high // max(right_low, 1)
        return min(low, 0), max(largest, 0)


class KnowsSizes:
    """An operand whose own operators take a polynomial, which therefore leaves them to it."""

    __slots__ = ()


class Expr:
    """A polynomial that is not a constant. `==` compares canonical forms."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.terms == other.terms
        return NotImplemented if isinstance(other, KnowsSizes) else False

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)  # string hashes differ between processes

    def __repr__(self) -> str:
        return format_dim(self)

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, KnowsSizes):
            return NotImplemented
        return polynomial([*self.terms, *terms(other)]) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):  # the terms keep their order
            scaled = tuple((monomial, scale * other) for monomial, scale in self.terms)
            return self if other == 1 else Expr(scaled) if other else 0
        if isinstance(other, KnowsSizes):
            return NotImplemented
        if isinstance(other, Expr) and len(self.terms) * len(other.terms) > _MAX_PRODUCT_TERMS:
            raise GraphError("a size expression is too large")
        return polynomial(
            (tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return NotImplemented if isinstance(other, KnowsSizes) else floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return NotImplemented if isinstance(other, KnowsSizes) else modulo(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return modulo(other, self)


Dim: TypeAlias = int | Expr


def symbol(name: str) -> Expr:
    return Symbol(name).expr


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    """The (product of atoms, coefficient) pairs that add up to `dim`."""
    if isinstance(dim, Expr):
        return dim.terms
    return (((), operator.index(dim)),) if dim else ()


def polynomial(summands: Iterable[tuple[Monomial, int]]) -> Dim:
    """The canonical form of a sum of terms: like terms merged, in a fixed order."""
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in summands:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    constant = merged.pop((), 0)
    varying = sorted(term for term in merged.items() if term[1])
    return Expr((*varying, *terms(constant))) if varying else constant


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is just one."""
    match terms(dim):
        case (((atom,), 1),):
            return atom
    return None


@lru_cache(maxsize=1 << 14)
def atoms(dim: Dim) -> tuple[Atom, ...]:
    """Every atom in `dim`, inner ones before those that hold them."""
    found: list[Atom] = []
    for monomial, _ in terms(dim):
        for atom in monomial:
            if isinstance(atom, Apply):
                found += atoms(atom.left) + atoms(atom.right)
            found.append(atom)
    return tuple(found)


def symbols_in(*dims: Dim) -> tuple[Symbol, ...]:
    """The sizes that `dims` mention, each once and in order."""
    found = (atom for dim in dims for atom in atoms(dim))
    return tuple(dict.fromkeys(atom for atom in found if isinstance(atom, Symbol)))


@lru_cache(maxsize=1 << 12)
def guess_size(dim: Dim) -> int:
    """What `dim` would be if every size were 128. It serves only to weigh choices."""
    return dim if isinstance(dim, int) else substitute(dim, dict.fromkeys(symbols_in(dim), 128))


def substitute(dim: Dim, values: Mapping[Any, Any]) -> Any:
    """Evaluate `dim` with atoms replaced by integers, polynomials or arrays of integers."""
    if not isinstance(dim, Expr) or not any(atom in values for atom in atoms(dim)):
        return dim
    total: Any = 0
    for monomial, coefficient in dim.terms:
        term: Any = coefficient
        for atom in monomial:
            if atom in values:
                term = term * values[atom]
            elif isinstance(atom, Apply):
                left, right = substitute(atom.left, values), substitute(atom.right, values)
                is_same = left is atom.left and right is atom.right
                term = term * (atom.expr if is_same else FUNCTIONS[atom.function](left, right))
            else:
                term = term * atom.expr
        total = total + term
    return total


def floor_divide(left: Any, right: Any) -> Any:
    """`left // right`. As for integer tensors, division by zero gives zero."""
    if not _symbolic(left, right):
        return left // right if np.any(right) else left * 0
    whole, rest = _split_multiples(left, right)
    if right == 0 or rest == 0 or (never_negative(rest) and never_negative(right - 1 - rest)):
        return whole
    if not _symbolic(rest, right):
        return whole + rest // right
    if never_negative(right) and (simpler := _simpler_quotient(rest, right)):
        return whole + floor_divide(*simpler)
    return whole + Apply("//", rest, right).expr


def _simpler_quotient(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim] | None:
    """Other operands with the same quotient, given that `divisor` is not negative."""
    constant = dict(terms(dividend)).get((), 0)
    varying = dividend - constant
    # (a // m + c) // n is (a + c*m) // (m*n), so a chain of strides is one division. If m could
    # be 0, that holds only without the c.
    inner = as_atom(varying)
    if (
        isinstance(inner, Apply)
        and inner.function == "//"
        and (constant == 0 or never_negative(inner.right - 1))
    ):
        return inner.left + constant * inner.right, inner.right * divisor
    # (g*a + c) // (g*n) is (a + c // g) // n.
    common = math.gcd(*(coefficient for _, coefficient in (*terms(varying), *terms(divisor))))
    return (dividend // common, divisor // common) if common > 1 else None


def modulo(left: Any, right: Any) -> Any:
    """`left % right`, with the sign of `right`. Modulo zero gives zero."""
    if not _symbolic(left, right):
        return left % right if np.any(right) else left * 0
    _, rest = _split_multiples(left, right)
    if right == 0 or rest == 0:
        return 0
    if never_negative(rest) and never_negative(right - 1 - rest):
        return rest
    return Apply("%", rest, right).expr if _symbolic(rest, right) else rest % right


def _split_multiples(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """(whole, rest) with dividend = whole * divisor + rest, by dividing term by term."""
    if len(terms(divisor)) != 1:
        return (1, 0) if divisor != 0 and dividend == divisor else (0, dividend)
    ((factors, scale),) = terms(divisor)
    whole = polynomial(
        (tuple(sorted((Counter(monomial) - Counter(factors)).elements())), coefficient // scale)
        for monomial, coefficient in terms(dividend)
        if Counter(factors) <= Counter(monomial) and (coefficient % scale == 0 or not monomial)
    )
    return whole, dividend - whole * divisor


def minimum(left: Any, right: Any) -> Any:
    return _extreme("min", left, right)


def maximum(left: Any, right: Any) -> Any:
    return _extreme("max", left, right)


def _extreme(function: str, left: Any, right: Any) -> Any:
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return (np.minimum if function == "min" else np.maximum)(left, right)
    sign = 1 if function == "max" else -1
    for winner, loser in (left, right), (right, left):
        if never_negative(sign * (winner - loser)):
            return winner
    # max(max(a, b) + c, d) is max(a + c, d) when d >= b + c. Slices of slices stay short.
    for nested, other in (left, right), (right, left):
        match terms(nested):
            case (((Apply() as inner,), 1), *_) if inner.function == function:
                shift = nested - inner.expr
                for kept, dropped in (inner.left, inner.right), (inner.right, inner.left):
                    if bounds(sign * (other - dropped - shift))[0] >= 0:
                        return _extreme(function, kept + shift, other)
    first, second = sorted((left, right), key=lambda dim: (isinstance(dim, int), _key(dim)))
    return Apply(function, first, second).expr


FUNCTIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "//": floor_divide,
    "%": modulo,
    "min": minimum,
    "max": maximum,
}


@lru_cache(maxsize=1 << 14)
def bounds(dim: Dim) -> Bounds:
    """An interval that holds `dim` for all sizes."""
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms(dim):
        corners = _widened(coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in corners for b in atom.bounds()]
            corners = _widened(min(corners), max(corners))
        low, high = low + corners[0], high + corners[-1]
    return low, high


def _widened(low: float, high: float) -> list[float]:
    """An interval that holds this one, and whose finite ends can be multiplied as floats."""
    return [
        -math.inf if low < -_MAX_BOUND else min(low, _MAX_BOUND),
        math.inf if high > _MAX_BOUND else max(high, -_MAX_BOUND),
    ]


@lru_cache(maxsize=1 << 14)
def never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved for all sizes, by intervals and by cases of min and max."""
    low, high = bounds(dim)
    if low >= 0 or high < 0:
        return low >= 0
    extremes = [atom for atom in atoms(dim) if isinstance(atom, Apply) and not atom.divides]
    if not 0 < len(set(extremes)) <= _MAX_CASE_SPLITS:
        return False
    atom = extremes[0]
    cases = (never_negative(substitute(dim, {atom: side})) for side in (atom.left, atom.right))
    # A max that is only added (or a min only subtracted) helps at least as much as either side.
    scale = dict(terms(dim)).get((atom,), 0) * (1 if atom.function == "max" else -1)
    return any(cases) if scale > 0 and extremes.count(atom) == 1 else all(cases)


def format_dim(dim: Dim, name: Callable[[Atom], str] = str) -> str:
    """`dim` as a Python expression, in which `name` gives the text of a symbol."""

    def operand(dim: Dim) -> str:
        text = format_dim(dim, name)
        return text if as_atom(dim) or text.isdigit() else f"({text})"

    def factor(atom: Atom) -> str:
        if not isinstance(atom, Apply):
            return name(atom)
        if atom.divides:
            return f"({operand(atom.left)} {atom.function} {operand(atom.right)})"
        return f"{atom.function}({format_dim(atom.left, name)}, {format_dim(atom.right, name)})"

    text = ""
    for monomial, coefficient in terms(dim):
        scale = [] if abs(coefficient) == 1 and monomial else [str(abs(coefficient))]
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + "*".join(scale + [factor(atom) for atom in monomial])
    return text or "0"


def _key(dim: Dim) -> str:
    return format_dim(dim, lambda atom: atom.key)


def _symbolic(left: Any, right: Any) -> bool:
    return isinstance(left, Expr) or isinstance(right, Expr)
