"""Fits the polynomials of the math functions with mpmath, and rewrites the two coefficient files.

Run it from the repository's root: python tools/fit_coefficients.py
"""

import math
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
HEADER = '"""Coefficients, highest power first. Written by tools/fit_coefficients.py."""\n'


def fit(function, low, high, degree, dtype=np.float64):
    """The Chebyshev interpolant, which is within a small factor of the best polynomial."""
    nudged = lambda x: function(x or mp.mpf("1e-25"))  # noqa: E731  (most are 0/0 at zero)
    return tuple(float(dtype(c)) for c in mp.chebyfit(nudged, [low, high], degree + 1))


def erf_correction(square):
    """erf(x) / x - 1, as a function of x^2."""
    return mp.erf(mp.sqrt(square)) / mp.sqrt(square) - 1


def erfc_slow_part(x):
    return x * mp.exp(x * x) * mp.erfc(x)


def erfc_pieces():
    pieces = {}
    for low, high, degree in (0.25, 0.5, 12), (0.5, 1, 14), (1, 2, 16), (2, 4, 19):
        centre = (low + high) / 2
        shifted = lambda t, centre=centre: erfc_slow_part(t + centre)  # noqa: E731
        pieces[low, high, centre] = fit(shifted, low - centre, high - centre, degree)
    pieces[4, math.inf, 0] = fit(lambda t: erfc_slow_part(1 / mp.sqrt(t)), 1 / 1024, 1 / 16, 15)
    return pieces


def by_width(function, low, high, degree32, degree64):
    return {
        4: fit(function, low, high, degree32, np.float32),
        8: fit(function, low, high, degree64),
    }


def vector_math():
    half_ln2, quarter_pi = mp.log(2) / 2 * 1.001, mp.pi / 4 * 1.001
    largest_ratio = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1) * 1.001
    root, single = mp.sqrt, np.float32
    return {
        "EXPM1": by_width(lambda r: (mp.expm1(r) - r) / r**2, -half_ln2, half_ln2, 4, 10),
        "LOG": by_width(
            lambda z: (2 * mp.atanh(root(z)) / root(z) - 2) / z, 0, largest_ratio**2, 2, 6
        ),
        "ERF_NEAR_ZERO": fit(erf_correction, 0, 1, 6, single),
        "LOG_ERFC": fit(lambda t: mp.log(mp.erfc(t + 1)), 0, 3, 8, single),
        "SIN": fit(lambda z: (mp.sin(root(z)) / root(z) - 1) / z, 0, quarter_pi**2, 2, single),
        "COS": fit(lambda z: (mp.cos(root(z)) - 1) / z, 0, quarter_pi**2, 3, single),
    }


def spell(value, indent=""):
    inner = indent + "    "
    if isinstance(value, dict):
        lines = (f"{inner}{key}: {spell(item, inner)},\n" for key, item in value.items())
        return f"{{\n{''.join(lines)}{indent}}}".replace("inf", 'float("inf")')
    return "(\n" + "".join(f"{inner}{item!r},\n" for item in value) + f"{indent})"


def write(path, tables):
    body = "".join(f"\n{name} = {spell(table)}\n" for name, table in tables.items())
    Path(path).write_text(HEADER + body)


if __name__ == "__main__":
    write(
        "refimpl/ops/error_function_coefficients.py",
        {"ERF_NEAR_ZERO": fit(erf_correction, 0, 1, 12), "ERFC_PIECES": erfc_pieces()},
    )
    write("fastpath/cpu/simd/coefficients.py", vector_math())
