"""The ufuncs of `scipy.special`, on float64 tensors. SciPy is never imported."""

import math
import sys
from collections.abc import Callable

import numpy as np

from refimpl.frontends.shared.arithmetic import is_infinite, is_nan, sigmoid
from refimpl.ops.pointwise import Rint
from refimpl.ops.transcendental import Erf, Erfc, Exp, Expm1, Log, Log1p, Sin
from refimpl.tensor import Tensor, minimum, where

#: Stirling's series has B(2k) / (2k (2k - 1)) over x ** (2k - 1), for the Bernoulli numbers B.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
#: From here on, those terms give every bit.
_STIRLING_START = 10
#: Within a half of 2, each term of Taylor's series is under a quarter of the last.
_TAYLOR_TERMS = 26


def _times(x: Tensor, logarithm: Tensor, y: Tensor) -> Tensor:
    """A product in which a zero `x` wins over an infinite logarithm of `y`."""
    return where(x.equals(0) & ~is_nan(y), 0, x * logarithm)


def _logit(p: Tensor) -> Tensor:
    # Near a half the ratio is near one, and its logarithm would lose digits.
    return where(p < 0.25, (p / (1 - p)).then(Log()), ((2 * p - 1) / (1 - p)).then(Log1p()))


def _zeta_less_one(power: int, terms: int = 40) -> float:
    """The sum of n ** -power from n = 2. Euler and Maclaurin's formula gives its tail."""
    parts = [float(n) ** -power for n in range(2, terms)]
    parts += [terms ** (1.0 - power) / (power - 1), terms ** -float(power) / 2]
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        rising = math.perm(power + 2 * k - 2, 2 * k - 1)
        parts.append(bernoulli / math.factorial(2 * k) * rising * terms ** (1.0 - power - 2 * k))
    return math.fsum(parts)


def _log_gamma_of_small(x: Tensor) -> Tensor:
    """Taylor's series about 2, which keeps its relative accuracy at the zeros, 1 and 2."""
    nearest = x.then(Rint())
    offset, series = x - nearest, x.scalar(0)
    for k in range(_TAYLOR_TERMS, 1, -1):
        series = (series + _zeta_less_one(k) / k) * -offset
    near_two = (1 - np.euler_gamma - series) * offset
    # gamma(x + 1) is x gamma(x), which leads from there to x, upward or downward.
    product = x.scalar(1)
    for whole in range(2, _STIRLING_START):
        product = where(nearest > whole, product * (offset + whole), product)
    below = where(nearest < 2, offset.then(Log1p()), 0)
    logarithm = where(nearest < 1, x, product).then(Log())
    return near_two - below + where(nearest < 1, -logarithm, logarithm)


def _log_gamma_of_positive(x: Tensor) -> Tensor:
    series, inverse = x.scalar(0), 1 / x
    for k, bernoulli in reversed(list(enumerate(_BERNOULLI, 1))):
        series = series * inverse * inverse + bernoulli / (2 * k * (2 * k - 1))
    leading = (x - 0.5) * (x.then(Log()) - 1) + (math.log(2 * math.pi) - 1) / 2
    return where(x < _STIRLING_START, _log_gamma_of_small(x), leading + series * inverse)


def _log_gamma(x: Tensor) -> Tensor:
    direct = _log_gamma_of_positive(where(x < 0, 1 - x, x))
    sine = abs((math.pi * (x - x.then(Rint()))).then(Sin()))
    result = where(x < 0, math.log(math.pi) - sine.then(Log()) - direct, direct)
    return where(is_infinite(x), x, result)


RULES: dict[str, Callable[..., Tensor]] = {
    "erf": lambda x: x.then(Erf()),
    "erfc": lambda x: x.then(Erfc()),
    "expm1": lambda x: x.then(Expm1()),
    "log1p": lambda x: x.then(Log1p()),
    "ndtr": lambda x: (x * -math.sqrt(0.5)).then(Erfc()) / 2,
    "expit": sigmoid,
    "log_expit": lambda x: minimum(x, 0) - (-abs(x)).then(Exp()).then(Log1p()),
    "logit": _logit,
    "xlogy": lambda x, y: _times(x, y.then(Log()), y),
    "xlog1py": lambda x, y: _times(x, y.then(Log1p()), y),
    "entr": lambda x: where(x < 0, -np.inf, _times(-x, x.then(Log()), x)),
    "gammaln": _log_gamma,
}


def rule_for(ufunc: np.ufunc) -> Callable[..., Tensor] | None:
    is_scipys = getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc
    return RULES.get(ufunc.__name__) if is_scipys else None
