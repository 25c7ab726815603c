"""Bounded pointwise primitives: computed in float64 and rounded once."""

import numpy as np

from refimpl.ir.op import Accuracy
from refimpl.ir.types import FLOATS, Array
from refimpl.ops import error_function
from refimpl.ops.pointwise import Pointwise


class Transcendental(Pointwise, abstract=True):
    accuracy, kinds = Accuracy.BOUNDED, FLOATS

    def evaluate(self, *operands: Array) -> Array:
        # Contiguous, because NumPy may pick another routine for strided data.
        wide = [x.astype(np.float64, order="C").reshape(-1) for x in operands]
        result = type(self).function(*wide)
        return result.astype(operands[0].dtype, copy=False).reshape(operands[0].shape)


class Exp(Transcendental):
    """e to the power x."""

    function = np.exp


class Expm1(Transcendental):
    """exp(x) - 1, accurate near zero."""

    function = np.expm1


class Log(Transcendental):
    """The natural logarithm."""

    function = np.log


class Log1p(Transcendental):
    """log(1 + x), accurate near zero."""

    function = np.log1p


def _power(x: Array, y: Array) -> Array:
    result = x * x
    others = y != 2
    result[others] = np.power(x[others], y[others])
    return result


class Pow(Transcendental):
    """x to the power y, with the special cases of C's pow. A square is exactly x * x."""

    function, arity = _power, 2


class Sin(Transcendental):
    """The sine of x radians."""

    function = np.sin


class Cos(Transcendental):
    """The cosine of x radians."""

    function = np.cos


class Tan(Transcendental):
    """The tangent of x radians."""

    function = np.tan


class Asin(Transcendental):
    """The inverse sine."""

    function = np.arcsin


class Acos(Transcendental):
    """The inverse cosine."""

    function = np.arccos


class Atan(Transcendental):
    """The inverse tangent."""

    function = np.arctan


class Atan2(Transcendental):
    """The angle, from -pi to pi, of the point whose ordinate is x and whose abscissa is y."""

    function, arity = np.arctan2, 2


class Sinh(Transcendental):
    """The hyperbolic sine."""

    function = np.sinh


class Cosh(Transcendental):
    """The hyperbolic cosine."""

    function = np.cosh


class Tanh(Transcendental):
    """The hyperbolic tangent."""

    function = np.tanh


class Asinh(Transcendental):
    """The inverse hyperbolic sine."""

    function = np.arcsinh


class Acosh(Transcendental):
    """The inverse hyperbolic cosine."""

    function = np.arccosh


class Atanh(Transcendental):
    """The inverse hyperbolic tangent."""

    function = np.arctanh


class Erf(Transcendental):
    """The error function."""

    function = error_function.erf


class Erfc(Transcendental):
    """1 - erf(x), accurate for large x."""

    function = error_function.erfc
