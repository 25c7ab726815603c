"""erfc in float64, since libdevice's may be 5 ulp off. It has the interpreter's polynomials.

`word(name, *operands)` applies a word to values and Python floats. So the same function gives both
the code and its stand-in.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from refimpl.ops.error_function_coefficients import ERFC_PIECES

Apply = Callable[..., Any]


def erfc(word: Apply, x: Any) -> Any:
    near_or_negative = word("sub_f64", 1.0, word("erf_f64", x))
    return word("select_f64", word("le_f64", 0.25, x), _tail(word, x), near_or_negative)


def _tail(word: Apply, x: Any) -> Any:
    """From 0.25 up: exp(-x^2) / x times a function that barely changes."""
    x = word("min_f64", x, 30.0)  # erfc is zero from 27.3 on
    slow_part: Any = 0.0
    for (low, high, centre), coefficients in ERFC_PIECES.items():
        argument = x if high < math.inf else word("div_f64", 1.0, word("mul_f64", x, x))
        piece = _polynomial(word, coefficients, word("sub_f64", argument, float(centre)))
        slow_part = word("select_f64", word("le_f64", float(low), x), piece, slow_part)
    # Rounding x^2 would cost hundreds of ulp, so square a short head of x, which is exact.
    head = word("f64_of_f32", word("f32_of_f64", x))
    rest = word("mul_f64", word("sub_f64", head, x), word("add_f64", head, x))
    decay = word("exp_f64", word("mul_f64", word("neg_f64", head), head))
    # What the quotient lost and what the head left out are added in the last rounding.
    scaled = word("div_f64", slow_part, x)
    lost = word("div_f64", word("fma_f64", word("neg_f64", scaled), x, slow_part), x)
    correction = word("fma_f64", word("add_f64", scaled, lost), word("expm1_f64", rest), lost)
    return word("fma_f64", scaled, decay, word("mul_f64", correction, decay))


def _polynomial(word: Apply, coefficients: Sequence[float], x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = word("fma_f64", total, x, coefficient)
    return total
