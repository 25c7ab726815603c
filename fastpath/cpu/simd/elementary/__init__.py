"""The transcendental ops, in all lanes at once.

Each function reduces its argument to a short interval, evaluates a polynomial there, and undoes
the reduction. Lanes cannot branch apart, so they compute every case and select one, and a lane's
result never depends on its neighbours. One text serves float32 and float64, with the polynomials
that tools/fit_coefficients.py fits for each. tools/sweep_ulps.py measures the errors.
"""

from collections.abc import Callable

from fastpath.cpu.simd.elementary.angles import acos, asin, atan, atan2
from fastpath.cpu.simd.elementary.error_function import erf, erfc
from fastpath.cpu.simd.elementary.exponentials import cosh, exp, expm1, sinh, tanh
from fastpath.cpu.simd.elementary.logarithms import acosh, asinh, atanh, log, log1p
from fastpath.cpu.simd.elementary.powers import power
from fastpath.cpu.simd.elementary.trigonometry import cos, sin, tan
from fastpath.cpu.simd.lanes import Lanes

#: By the name of its op. Each takes float32 or float64.
TRANSCENDENTALS: dict[str, Callable[..., Lanes]] = {
    **{function.__name__: function for function in (exp, expm1, sinh, cosh, tanh, erf, erfc)},
    **{function.__name__: function for function in (log, log1p, asinh, acosh, atanh)},
    **{function.__name__: function for function in (sin, cos, tan, asin, acos, atan, atan2)},
    "pow": power,
}
