"""What the debug printer says about one array."""

import math
import sys

import numpy as np

from refimpl.ir.types import Array, is_float

MAX_PRINTED_ELEMENTS = 64


def describe(array: Array) -> list[str]:
    """The elements if they are few, and statistics of the finite ones."""
    facts: dict[str, object] = {
        "Number of elements": array.size,
        "Size": list(array.shape),
        "Dtype": array.dtype.name,
    }
    finite = array[np.isfinite(array)]
    if finite.size:
        mean, deviation = _moments(finite)
        # The extremes keep their dtype, since not every integer is a float64.
        facts |= {"Mean": f"{mean:.10g}", "Min": finite.min(), "Max": finite.max()}
        facts["Std"] = f"{deviation:.10g}"
    if is_float(array.dtype):
        facts["NaN"] = count_nans(array)
        facts["+Inf"] = np.count_nonzero(array == np.inf)
        facts["-Inf"] = np.count_nonzero(array == -np.inf)
    values = [_elements(array)] if array.size <= MAX_PRINTED_ELEMENTS else []
    return [*values, *(f"{label}:  {fact!s}" for label, fact in facts.items())]


def count_nans(array: Array) -> int:
    return int(np.count_nonzero(np.isnan(array))) if is_float(array.dtype) else 0


def _elements(array: Array) -> str:
    """With all their digits, whatever NumPy's print options are."""
    return np.array2string(array, threshold=sys.maxsize, formatter={"all": str})


def _moments(finite: Array) -> tuple[float, float]:
    """The mean and the sample deviation. A power of two scales them, so no square overflows."""
    wide = finite.astype(np.float64)
    exponent = math.frexp(np.abs(wide).max())[1]
    scaled = np.ldexp(wide, -exponent)
    deviation = scaled.std(ddof=1) if scaled.size > 1 else 0.0
    return np.ldexp(scaled.mean(), exponent), np.ldexp(deviation, exponent)
