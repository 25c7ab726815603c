"""Casts, literals and float16, which is done in software since not every CPU has it."""

from typing import Any

import numpy as np
from llvmlite import ir

from fastpath.cpu.simd.binding import Vector, word
from fastpath.cpu.simd.lanes import Lanes, call, mangled
from refimpl.ir.types import BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, INT64, DType

_UINT16, _UINT32, _UINT64 = np.dtype("uint16"), np.dtype("uint32"), np.dtype("uint64")
#: The difference between the exponent biases of float32 and float16, as a factor.
_REBIAS = 2.0**112


def cast(x: Lanes, dtype: DType) -> Lanes:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return ~x.equals(0)
    if dtype == FLOAT16:
        return round_to_half(x if x.dtype.kind == "f" else cast(x, FLOAT64))
    if x.dtype.kind == "f":
        return _resize(x, dtype) if dtype.kind == "f" else _resize(_saturate(x, dtype), dtype)
    if dtype.kind == "f":
        return x.convert("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    return _resize(x, dtype)


def _resize(x: Lanes, dtype: DType) -> Lanes:
    old, new = 1 if x.dtype == BOOL else x.width, 8 * dtype.itemsize
    if old == new:
        return x.holding(x.value, dtype)
    if x.dtype.kind == "f":
        return x.convert("fpext" if new > old else "fptrunc", dtype)
    return x.convert("trunc" if new < old else "sext" if x.dtype.kind == "i" else "zext", dtype)


def _saturate(x: Lanes, dtype: DType) -> Lanes:
    def truncate(name: str) -> Lanes:
        wide = x.type_with(INT64)
        full_name = f"llvm.{name}.sat.{mangled(wide)}.{mangled(x.value.type)}"
        return x.holding(call(x.builder, full_name, wide, x.value), INT64)

    signed = truncate("fptosi")
    return (x >= 2.0**63).select(truncate("fptoui"), signed) if dtype == _UINT64 else signed


def round_to_half(x: Lanes) -> Lanes:
    """The nearest float16. Adding a large power of two makes the hardware drop the extra bits."""
    x = x.holding(x.value, FLOAT64 if x.width == 64 else FLOAT32)
    size, extra_bits = abs(x), np.finfo(x.dtype).nmant - 10
    power = (size.bits() & x.number(np.inf).bits()).bits("f")
    power = (power < 2.0**-14).select(2.0**-14, (power > 2.0**16).select(2.0**16, power))
    rounded = (size + power * 2.0**extra_bits) - power * 2.0**extra_bits
    result = _resize((rounded > 65504).select(np.inf, rounded).llvm("copysign", x), FLOAT32)
    return result.holding(result.value, FLOAT16)


def rounded(x: Lanes) -> Lanes:
    """The result of one operation, in its dtype. Only a float16 is held in more than that."""
    return round_to_half(x) if x.dtype == FLOAT16 else x


def to_stored(x: Lanes) -> Any:
    """The LLVM vector that memory holds for `x`."""
    if x.dtype == BOOL:
        return cast(x, np.dtype("uint8")).value
    if x.dtype != FLOAT16:
        return x.value
    finite = (abs(x) * (1 / _REBIAS)).bits("u") >> 13
    size = x.is_nan().select(0x7E00, (abs(x) < np.inf).select(finite, 0x7C00))
    return _resize(size | ((x.bits("u") >> 16) & 0x8000), _UINT16).value


def from_stored(builder: Any, value: Any, dtype: DType) -> Lanes:
    if dtype == BOOL:
        return cast(Lanes(builder, value, np.dtype("uint8")), BOOL)
    if dtype != FLOAT16:
        return Lanes(builder, value, dtype)
    half = _resize(Lanes(builder, value, _UINT16), _UINT32)
    shifted = (half & 0x7FFF) << 13
    finite = (shifted.bits("f") * _REBIAS).bits("u")
    size = ((half & 0x7C00).equals(0x7C00)).select(shifted | 0x7F800000, finite)
    return Lanes(builder, (size | ((half & 0x8000) << 16)).bits("f").value, FLOAT16)


def _add_words(name: str, dtype: DType) -> None:
    """`f32(x)` casts a vector, or makes one lane of a number. `bits_as_f32(x)` keeps the bits."""

    def rule(x: Any) -> Vector:
        return Vector(dtype, getattr(x, "lanes", 1))

    @word(rule, "boolean" if dtype == BOOL else name)
    def convert(builder: Any, x: Any) -> Lanes:
        if not isinstance(x, Lanes):
            x = Lanes.of(builder, x, FLOAT64 if isinstance(x.type, ir.DoubleType) else INT64)
        return cast(x, dtype)

    @word(rule, f"bits_as_{name}")
    def reinterpret(x: Lanes) -> Lanes:
        target = x.type_with(_UINT16 if dtype == FLOAT16 else dtype)
        return from_stored(x.builder, x.builder.bitcast(to_stored(x), target), dtype)


for _name, _dtype in DTYPES.items():
    _add_words(_name, _dtype)
