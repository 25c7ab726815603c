"""Sizes that pass through floats, as in `int(ceil(float(n) / 2))`, followed as fractions.

Only steps that do not round are followed, and one division. That they do not round is true of
sizes below a limit, which the caller checks when the graph runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from refimpl.ir import dims
from refimpl.ir.dims import Dim, Expr
from refimpl.ops import pointwise

#: A float such as 0.3 is a ratio of huge integers, so its products round for all but tiny sizes.
_MAX_DENOMINATOR = 256


@dataclass(frozen=True)
class Fraction:
    numerator: Dim
    denominator: int = 1

    @property
    def is_rounded(self) -> bool:
        """A rounded quotient is still between the same two integers as the true one."""
        return self.denominator.bit_count() > 1


def as_fraction(element: Any) -> Fraction | None:
    if isinstance(element, Fraction):
        return element
    if isinstance(element, int | Expr):
        return Fraction(element)
    if not abs(element) < 2**24:
        return None
    numerator, denominator = float(element).as_integer_ratio()
    return Fraction(numerator, denominator) if denominator <= _MAX_DENOMINATOR else None


def _add(x: Fraction, y: Fraction) -> Fraction:
    common = max(x.denominator, y.denominator)
    scaled = [fraction.numerator * (common // fraction.denominator) for fraction in (x, y)]
    return Fraction(scaled[0] + scaled[1], common)


def _divide(x: Fraction, y: Fraction) -> Fraction | None:
    if isinstance(y.numerator, Expr) or y.numerator <= 0:
        return None
    return Fraction(x.numerator * y.denominator, x.denominator * y.numerator)


def truncated(x: Fraction) -> Dim:
    above, below = dims.maximum(x.numerator, 0), dims.maximum(-x.numerator, 0)
    return above // x.denominator - below // x.denominator


_ARITHMETIC: dict[type, Callable[..., Fraction | None]] = {
    pointwise.Add: _add,
    pointwise.Sub: lambda x, y: _add(x, Fraction(-y.numerator, y.denominator)),
    pointwise.Mul: lambda x, y: Fraction(x.numerator * y.numerator, x.denominator * y.denominator),
    pointwise.Div: _divide,
}
_ROUNDINGS: dict[type, Callable[..., Fraction]] = {
    pointwise.Floor: lambda x: Fraction(x.numerator // x.denominator),
    pointwise.Ceil: lambda x: Fraction((x.numerator + x.denominator - 1) // x.denominator),
}


def on_fractions(record: type, *elements: Any) -> Fraction | None:
    operands = [it for element in elements if (it := as_fraction(element))]
    if len(operands) < len(elements):
        return None
    if record in _ROUNDINGS:
        return _ROUNDINGS[record](*operands)
    if record not in _ARITHMETIC or any(operand.is_rounded for operand in operands):
        return None
    result = _ARITHMETIC[record](*operands)
    return result if result and result.denominator < 2**24 else None
