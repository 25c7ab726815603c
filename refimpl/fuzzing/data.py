"""The dtypes, sizes and numbers that random graphs are given."""

from __future__ import annotations

from importlib.util import find_spec

import numpy as np

from refimpl.ir.types import DTYPES, Array, DType, bfloat16, float_info, is_float

#: Mostly short, with many just before, at and just past the width of a vector.
SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 33, 64, 65)
#: Long enough for several tiles, several runs of a sum and several threads.
LONG_SIZES = (2, 3, 48, 63, 96, 127, 129, 200, 256, 257, 384, 513, 1025, 4099)


def has_extra_dtypes() -> bool:
    return find_spec("ml_dtypes") is not None


def installed_dtypes() -> list[DType]:
    return [*DTYPES.values(), *([bfloat16()] if has_extra_dtypes() else [])]


@np.errstate(over="ignore")
def special_values(dtype: DType) -> Array:
    """The ends of the dtype's range, ties, and the places where other dtypes' ranges end."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if is_float(dtype):
        info = float_info(dtype)
        sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 4]
        sizes += [1 + info.eps, 127.5, 300, 65519, 65520, 3e9, 2.0**63, 2.0**64, info.max, np.inf]
        return np.array([np.nan, *sizes, *(-float(size) for size in sizes)]).astype(dtype)
    limits = np.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, 2049, 2**24 + 1, 2**53 + 1, -1, -2, -7]
    numbers += [limits.min, limits.min + 1, limits.max, limits.max - 1]
    return np.array([number for number in numbers if limits.min <= number <= limits.max], dtype)


def random_array(
    numbers: np.random.Generator, dtype: DType, shape: tuple[int, ...], special: float
) -> Array:
    """Numbers of about unit size, among which a share of `special` are special values."""
    plain: Array
    if is_float(dtype):
        plain = np.asarray(numbers.standard_normal(shape) * numbers.choice([0.3, 1, 1, 3]))
        if numbers.random() < 0.1:  # ties and exact zeros
            plain = np.rint(plain * 2) / 2
    else:
        low, high = {"b": (0, 2), "u": (0, 12), "i": (-9, 10)}[dtype.kind]
        plain = numbers.integers(low, high, shape)
    result = np.array(plain).astype(dtype)
    chosen = numbers.random(shape) < special
    result[chosen] = numbers.choice(special_values(dtype), np.count_nonzero(chosen))
    return result
