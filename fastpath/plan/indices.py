"""Index algebra: removing floor division and modulo under the ranges of loops, and finding strides.

A reshape reads `x[i // n, i % n]`. Through a chain of views these pile up, and yet most chains are
plain strided accesses. Every rule here is an identity for all steps that the loops take.
"""

import math
import operator
from collections import Counter, defaultdict
from functools import lru_cache, reduce

from refimpl.ir import dims
from refimpl.ir.dims import (
    Apply,
    Atom,
    Dim,
    Monomial,
    as_atom,
    atoms,
    polynomial,
    substitute,
    terms,
)
from refimpl.loops.indices import Indirect, Variable, variables_in


def divisions(index: Dim) -> list[Apply]:
    """The floor divisions and modulos in `index` that change from step to step."""
    found = (atom for atom in atoms(index) if isinstance(atom, Apply) and atom.divides)
    return [atom for atom in dict.fromkeys(found) if _varies(atom.expr)]


def is_affine(index: Dim) -> bool:
    """Whether `index` is an offset plus a fixed stride for each loop."""
    return not divisions(index) and not any(isinstance(atom, Indirect) for atom in atoms(index))


def splits_to_affine(index: Dim) -> bool:
    """Whether `index` is affine once each loop that it divides evenly is split in two."""
    for atom in divisions(index):
        if isinstance(variable := as_atom(atom.left), Variable):
            # No real loop is inside an empty one, so these two are new.
            outer = Variable(Variable(variable, 0), variable.extent // atom.right)
            inner = Variable(outer, atom.right)
            if outer.extent * inner.extent == variable.extent:
                steps = {variable: outer.expr * inner.extent + inner.expr}
                return splits_to_affine(simplify(substitute(index, steps)))
    return is_affine(index)


@lru_cache(maxsize=1 << 14)
def stride(index: Dim, variable: Variable) -> Dim | None:
    """How much `index` grows with each step of `variable`, or None if that is not constant."""
    for atom in atoms(index):
        if atom != variable and variable in variables_in(atom.expr):
            return None
    return substitute(index, {variable: 1}) - substitute(index, {variable: 0})


@lru_cache(maxsize=1 << 14)
def simplify(index: Dim) -> Dim:
    if not divisions(index):
        return index
    simpler: dict[Atom, Dim] = {}
    for atom in divisions(index):  # inner ones come first
        simpler[atom] = _divide(atom.function, substitute(atom.left, simpler), atom.right)
    return _recombine(substitute(index, simpler))


def _divide(function: str, dividend: Dim, divisor: Dim) -> Dim:
    whole, rest = _long_division(dividend, divisor)
    if _is_below(rest, divisor):
        return whole if function == "//" else rest
    # With 0 <= low < g: (g*high + low) // (g*d) is high // d, and the remainder g*(high % d) + low.
    for common in _common_factors(rest, divisor):
        high, low = _long_division(rest, common)
        if _is_below(low, common):
            inner = _divide(function, high, _long_division(divisor, common)[0])
            return whole + inner if function == "//" else common * inner + low
    return whole + rest // divisor if function == "//" else rest % divisor


def _recombine(index: Dim) -> Dim:
    """n * (i // n) + i % n is i. Each modulo is written out, if that leaves fewer divisions."""
    for atom in reversed(divisions(index)):
        if atom.function == "%":
            written_out = atom.left - atom.right * _divide("//", atom.left, atom.right)
            candidate = substitute(index, {atom: written_out})
            if _count(candidate) < _count(index):
                return _recombine(candidate)
    return index


def _count(index: Dim) -> int:
    return sum(bool(divisions(atom.expr)) for monomial, _ in terms(index) for atom in monomial)


def _is_below(index: Dim, limit: Dim) -> bool:
    """Whether 0 <= index < limit at every step."""
    return all(dims.never_negative(-_largest(-slack)) for slack in (index, limit - 1 - index))


def _largest(index: Dim) -> Dim:
    """An upper bound: each term that grows with a loop is taken at the loop's last step."""
    total: Dim = 0
    for monomial, coefficient in terms(index):
        moving = [atom for atom in monomial if _varies(atom.expr)]
        term = polynomial([(monomial, coefficient)])
        if moving and all(dims.never_negative(atom.expr) for atom in monomial):
            term = substitute(
                term, {variable: _last(variable) if coefficient > 0 else 0 for variable in moving}
            )
        total = total + term
    return total


def _last(atom: Atom) -> Dim:
    if isinstance(atom, Variable):
        return atom.extent - 1
    if not isinstance(atom, Apply) or not atom.divides:
        return atom.expr
    if atom.function == "%":
        return atom.right - 1
    count, rest = _long_division(_largest(atom.left) + 1, atom.right)
    return count - 1 if rest == 0 else _largest(atom.left) // atom.right


def _varies(index: Dim) -> bool:
    return any(isinstance(atom, Variable | Indirect) for atom in atoms(index))


def _long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """(whole, rest), where whole holds all that `divisor` divides exactly."""
    # Like terms of one loop variable are divided together: i*(n - 2) is a multiple of n - 2.
    groups: dict[Monomial, Dim] = defaultdict(int)
    for monomial, coefficient in terms(dividend):
        moving = tuple(atom for atom in monomial if _varies(atom.expr))
        groups[moving] += polynomial([(monomial, coefficient)])
    quotients = (_exact_quotient(group, divisor) for group in groups.values())
    whole = sum(quotient for quotient in quotients if quotient is not None)
    return whole, dividend - whole * divisor


def _exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Polynomial division, by leading terms. None if it would leave a remainder."""
    if divisor == 0:
        return None
    quotient: Dim = 0
    factors, scale = _leading_term(divisor)
    while dividend != 0:
        monomial, coefficient = _leading_term(dividend)
        if coefficient % scale or not factors <= monomial:
            return None
        step = polynomial([(tuple(sorted((monomial - factors).elements())), coefficient // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _leading_term(index: Dim) -> tuple[Counter[Atom], int]:
    """By degree, and then by its atoms. Multiplying keeps that order."""
    monomial, coefficient = max(terms(index), key=lambda term: (len(term[0]), term[0]))
    return Counter(monomial), coefficient


def _common_factors(index: Dim, divisor: Dim) -> list[Dim]:
    """What `divisor` shares with the stride of each term, less 1 and itself."""
    shared = dict.fromkeys(_greatest_common([term, *terms(divisor)]) for term in terms(index))
    return [factor for factor in shared if factor not in (1, divisor, -divisor)]


def _greatest_common(summands: list[tuple[Monomial, int]]) -> Dim:
    monomial = reduce(operator.and_, (Counter(monomial) for monomial, _ in summands))
    scale = math.gcd(*(coefficient for _, coefficient in summands))
    return polynomial([(tuple(sorted(monomial.elements())), scale)])
