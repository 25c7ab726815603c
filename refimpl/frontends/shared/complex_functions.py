"""Functions of complex tensors, with C99's branch cuts and signed zeros.

Those past division expect float64 parts.
"""

import math
from collections.abc import Callable

import numpy as np

from refimpl.composites.pairs import Pair, select
from refimpl.frontends.shared.arithmetic import copy_sign, is_finite, is_infinite
from refimpl.ir.types import BOOL, INT64
from refimpl.ops.pointwise import Sqrt, Trunc
from refimpl.ops.transcendental import Atan2, Cos, Cosh, Exp, Expm1, Log, Log1p, Sin, Sinh, Tan
from refimpl.tensor import Tensor, apply, maximum, minimum, where

#: NumPy takes a whole power below this by multiplying, which is exact for small whole numbers.
MAX_MULTIPLIED = 100


def divide(
    x: Pair, y: Pair, over: Callable[[Tensor, Tensor], Tensor] = lambda a, b: a * (1 / b)
) -> Pair:
    """Smith's method, which squares nothing. NumPy ends it by multiplying with a reciprocal."""
    is_wide = abs(y.real) >= abs(y.imag)
    (a, b), (large, small) = (
        select(is_wide, x, x.over_i()).parts,
        select(is_wide, y, y.over_i()).parts,
    )
    ratio = small / large
    quotient = Pair(a + b * ratio, b - a * ratio).map(over, large + small * ratio)
    return select(is_zero(y), x.scaled(np.inf), quotient)


def reciprocal(z: Pair) -> Pair:
    quotient = divide(z.constant(1), z, Tensor.__truediv__)
    return select(is_zero(z), z.constant(complex(np.nan, np.nan)), quotient)


def is_zero(z: Pair) -> Tensor:
    return z.real.equals(0) & z.imag.equals(0)


def is_finite_number(z: Pair) -> Tensor:
    return is_finite(z.real) & is_finite(z.imag)


def has_infinity(z: Pair) -> Tensor:
    return is_infinite(z.real) | is_infinite(z.imag)


def _rescaled(z: Pair) -> tuple[Pair, Callable[[Callable[[float], float]], Tensor]]:
    """z over a power of two that keeps its squares in range, and any function of that power."""
    large = maximum(abs(z.real), abs(z.imag))
    is_huge, is_tiny = large > 2.0**500, large < 2.0**-500

    def of_scale(function: Callable[[float], float]) -> Tensor:
        usual = large.scalar(function(1.0))
        return where(is_huge, function(2.0**600), where(is_tiny, function(2.0**-600), usual))

    return z.scaled(of_scale(lambda scale: 1 / scale)), of_scale


def _norm(z: Pair) -> Tensor:
    return z.real * z.real + z.imag * z.imag


def absolute(z: Pair) -> Tensor:
    """NumPy's own formula for a hypotenuse, which squares only a ratio."""
    x, y = abs(z.real), abs(z.imag)
    large = maximum(x, y)
    ratio = where(large.equals(0), 0, minimum(x, y) / large)
    size = large * (ratio * ratio + 1).then(Sqrt())
    return where(x.equals(np.inf) | y.equals(np.inf), np.inf, size)


def angle(z: Pair) -> Tensor:
    return apply(Atan2(), z.imag, z.real)


def sign(z: Pair) -> Pair:
    """z / |z|. If only one part is infinite, it gives the direction."""
    is_far = z.map(is_infinite)
    axis = z.map(lambda part: where(is_infinite(part), copy_sign(part.scalar(1), part), 0))
    direction = select(is_far.real ^ is_far.imag, axis, z.map(Tensor.__truediv__, absolute(z)))
    return select(is_zero(z), z.constant(0), direction)


def sqrt(z: Pair) -> Pair:
    """The larger part of the root has no cancellation, and the smaller one follows from it."""
    scaled, of_scale = _rescaled(z)
    mean = (abs(scaled.real) + _norm(scaled).then(Sqrt())) * 0.5
    large = where(is_infinite(z.real), np.inf, mean.then(Sqrt()) * of_scale(math.sqrt))
    small = where(is_zero(z), 0, abs(z.imag) / (2 * large))
    root = select(z.real >= 0, Pair(large, small), Pair(small, large))
    root = select(is_infinite(z.imag), z.constant(complex(np.inf, np.inf)), root)
    return Pair(root.real, copy_sign(root.imag, z.imag))


def log(z: Pair) -> Pair:
    """Near the unit circle, |z|^2 - 1 is found without rounding |z|^2."""
    scaled, of_scale = _rescaled(z)
    large, small = (extreme(abs(z.real), abs(z.imag)) for extreme in (maximum, minimum))
    excess = (large - 1) * (large + 1) + small * small
    far = _norm(scaled).then(Log()) * 0.5 + of_scale(math.log)
    size = where(abs(excess) < 0.5, excess.then(Log1p()) * 0.5, far)
    return Pair(where(has_infinity(z), np.inf, size), angle(z))


def log1p(z: Pair) -> Pair:
    return log(Pair(z.real + 1, z.imag))


def _times(x: Tensor, y: Tensor) -> Tensor:
    """x * y, where an exact zero wins over an infinity or a NaN."""

    def tamed(factor: Tensor, other: Tensor) -> Tensor:
        return where(other.equals(0), copy_sign(factor.scalar(0), factor), factor)

    return tamed(x, y) * tamed(y, x)


def _polar(real: Tensor, imag: Tensor, z: Pair) -> Pair:
    """`real` cos(y) + i `imag` sin(y), where z = x + iy and both factors grow with |x|."""
    has_no_angle = is_infinite(z.real) & ~is_finite(z.imag)
    cosine = where(has_no_angle, 1, z.imag.then(Cos()))
    return Pair(_times(real, cosine), _times(imag, z.imag.then(Sin())))


def _in_two_factors(z: Pair, is_large: Tensor) -> tuple[Tensor, Tensor]:
    """exp(x) may overflow where exp(x) cos(y) does not. Gives a smaller x, and what makes it up."""
    smaller = where(is_large, z.real - copy_sign(z.real.scalar(32), z.real), z.real)
    return smaller, where(is_large, math.exp(32), smaller.scalar(1))


def exp(z: Pair) -> Pair:
    x, rest = _in_two_factors(z, z.real > 700)
    has_no_angle = is_finite(z.real) & ~is_finite(z.imag)
    size = where(has_no_angle, np.nan, x.then(Exp()))
    return _polar(size, size, z).scaled(rest)


def expm1(z: Pair) -> Pair:
    (x, y), half_sine = z.parts, (z.imag * 0.5).then(Sin())
    real = x.then(Expm1()) * y.then(Cos()) - 2 * half_sine * half_sine
    return Pair(real, x.then(Exp()) * y.then(Sin()))


def sinh(z: Pair) -> Pair:
    x, rest = _in_two_factors(z, abs(z.real) > 700)
    return _polar(x.then(Sinh()), x.then(Cosh()), z).scaled(rest)


def cosh(z: Pair) -> Pair:
    x, rest = _in_two_factors(z, abs(z.real) > 700)
    return _polar(x.then(Cosh()), x.then(Sinh()), z).scaled(rest)


def tanh(z: Pair) -> Pair:
    """Kahan's formula. Far from the imaginary axis, where that overflows, its limit."""
    tangent, sine = z.imag.then(Tan()), z.real.then(Sinh())
    secant_squared = 1 + tangent * tangent
    below = 1 + secant_squared * sine * sine
    near = Pair(secant_squared * (1 + sine * sine).then(Sqrt()) * sine / below, tangent / below)
    near = Pair(
        where(z.real.equals(0), z.real, near.real), where(z.imag.equals(0), z.imag, near.imag)
    )
    rest = _times(4 * tangent / secant_squared, (-2 * abs(z.real)).then(Exp()))
    is_far = (abs(z.real) > 22) & (is_finite(z.imag) | is_infinite(z.real))
    return select(is_far, Pair(copy_sign(sine.scalar(1), z.real), rest), near)


def sin(z: Pair) -> Pair:
    return sinh(z.times_i()).over_i()


def cos(z: Pair) -> Pair:
    return cosh(z.times_i())


def tan(z: Pair) -> Pair:
    return tanh(z.times_i()).over_i()


def whole_power(z: Pair, exponent: int) -> Pair:
    """By repeated squaring."""
    if exponent <= 0:
        return reciprocal(whole_power(z, -exponent)) if exponent else _ones_like(z)
    if exponent == 1:
        return z
    rest = whole_power(z * z, exponent // 2)
    return z * rest if exponent % 2 else rest


def _ones_like(z: Pair) -> Pair:
    return z.constant(1).map(Tensor.broadcast_to, z.real.shape)


def general_power(z: Pair, exponent: Pair) -> Pair:
    of_zero = select(exponent.real > 0, z.constant(0), z.constant(complex(np.nan, np.nan)))
    return select(is_zero(z), of_zero, exp(exponent * log(z)))


def power(z: Pair, exponent: Pair) -> Pair:
    """For an exponent that only the run knows."""
    count = abs(exponent.real)
    is_whole = exponent.imag.equals(0) & count.then(Trunc()).equals(count)
    product, square = z.constant(1), z
    for bit in range(MAX_MULTIPLIED.bit_length()):
        has_bit = ((count.astype(INT64) >> bit) & 1).astype(BOOL)
        product, square = select(has_bit, product * square, product), square * square
    product = select(exponent.real < 0, reciprocal(product), product)
    return select(is_whole & (count < MAX_MULTIPLIED), product, general_power(z, exponent))
