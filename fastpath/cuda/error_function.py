"""erfc in float64, since libdevice's may be 5 ulp off. It has the interpreter's polynomials.

`intrinsic(name, *operands)` applies one to values and Python floats. So the same function gives
both the code and its stand-in.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from refimpl.ops.error_function_coefficients import ERFC_PIECES

Apply = Callable[..., Any]


def erfc(intrinsic: Apply, x: Any) -> Any:
    near_or_negative = intrinsic("sub_f64", 1.0, intrinsic("erf_f64", x))
    return intrinsic(
        "select_f64", intrinsic("le_f64", 0.25, x), _tail(intrinsic, x), near_or_negative
    )


def _tail(intrinsic: Apply, x: Any) -> Any:
    """From 0.25 up: exp(-x^2) / x times a function that barely changes."""
    x = intrinsic("min_f64", x, 30.0)  # erfc is zero from 27.3 on
    slow_part: Any = 0.0
    for (low, high, centre), coefficients in ERFC_PIECES.items():
        argument = x if high < math.inf else intrinsic("div_f64", 1.0, intrinsic("mul_f64", x, x))
        piece = _polynomial(intrinsic, coefficients, intrinsic("sub_f64", argument, float(centre)))
        slow_part = intrinsic("select_f64", intrinsic("le_f64", float(low), x), piece, slow_part)
    # Rounding x^2 would cost hundreds of ulp, so square a short head of x, which is exact.
    head = intrinsic("f64_of_f32", intrinsic("f32_of_f64", x))
    rest = intrinsic("mul_f64", intrinsic("sub_f64", head, x), intrinsic("add_f64", head, x))
    decay = intrinsic("exp_f64", intrinsic("mul_f64", intrinsic("neg_f64", head), head))
    # What the quotient lost and what the head left out are added in the last rounding.
    scaled = intrinsic("div_f64", slow_part, x)
    lost = intrinsic("div_f64", intrinsic("fma_f64", intrinsic("neg_f64", scaled), x, slow_part), x)
    correction = intrinsic(
        "fma_f64", intrinsic("add_f64", scaled, lost), intrinsic("expm1_f64", rest), lost
    )
    return intrinsic("fma_f64", scaled, decay, intrinsic("mul_f64", correction, decay))


def _polynomial(intrinsic: Apply, coefficients: Sequence[float], x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = intrinsic("fma_f64", total, x, coefficient)
    return total
