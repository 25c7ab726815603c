"""Each pointwise op as an expression in intrinsics. A 16-bit float is computed in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastpath.cuda.intrinsics import INTRINSICS
from refimpl.errors import UnsupportedError
from refimpl.ir.op import OPS
from refimpl.ir.types import BOOL, FLOAT32, FLOAT64, INT64, UINT8, DType, is_float, is_half, name_of

_UINT16, _UINT32 = np.dtype("uint16"), np.dtype("uint32")
_COMPARISONS = ("eq", "lt", "le")


def call(op: str, dtype: DType, *operands: object) -> str:
    intrinsic = f"{op}_{name_of(_register_dtype(dtype))}"
    if op in OPS and intrinsic not in INTRINSICS:
        raise UnsupportedError(f"{op}: CUDA has no intrinsic for this op on {dtype}")
    return f"{intrinsic}({', '.join(map(str, operands))})"


def literal(value: Any, dtype: DType) -> str:
    if is_half(dtype):
        return f"u16({np.array(value, dtype).view(_UINT16)})"
    if is_float(dtype):
        return f"{name_of(dtype)}({float(value)!r})" if value == value else _nan(value, dtype)
    number = np.array(value, dtype).astype(INT64)
    return f"{'boolean' if dtype == BOOL else name_of(dtype)}({number})"


def _nan(value: Any, dtype: DType) -> str:
    """By its bits, since a program may look at its sign."""
    bits = np.array(value, dtype).view(f"u{dtype.itemsize}")
    return bitcast(literal(bits, bits.dtype), bits.dtype, dtype)


def _register_dtype(dtype: DType) -> DType:
    """A 16-bit float is held as its bits."""
    return _UINT16 if is_half(dtype) else dtype


def stored(dtype: DType) -> DType:
    """The dtype of the intrinsics that move an element to and from memory."""
    return UINT8 if dtype == BOOL else _register_dtype(dtype)


def working(dtype: DType) -> DType:
    """The dtype in which elements are combined, and passed between threads."""
    if dtype.itemsize >= 4:
        return dtype
    return FLOAT32 if is_float(dtype) else np.dtype("int32")


def load(memory: str, index: str, dtype: DType, space: str) -> str:
    element = call(f"load{space}", stored(dtype), memory, index)
    return cast(element, UINT8, BOOL) if dtype == BOOL else element


def store(memory: str, index: str, value: str, dtype: DType, space: str) -> str:
    value = cast(value, BOOL, UINT8) if dtype == BOOL else value
    return call(f"store{space}", stored(dtype), memory, index, value)


def pointwise(op: str, dtype: DType, operands: Sequence[str]) -> str:
    """`dtype` is that of the last operand."""
    if op == "select":
        return call(op, dtype, *operands)
    if op == "multiply_add" and is_float(dtype):
        return call("fma", dtype, *operands)
    if is_half(dtype):
        if op in ("neg", "abs"):  # which keep a NaN's other bits
            sign = ("xor", "u16(32768)") if op == "neg" else ("and", "u16(32767)")
            return call(sign[0], _UINT16, *operands, sign[1])
        result = pointwise(op, FLOAT32, [cast(operand, dtype, FLOAT32) for operand in operands])
        return result if op in _COMPARISONS else cast(result, FLOAT32, dtype)
    return (_on_floats if is_float(dtype) else _on_integers)(op, dtype, *operands)


def _on_floats(op: str, dtype: DType, *operands: str) -> str:
    plain, x, y = call(op, dtype, *operands), operands[0], operands[-1]
    if op == "pow":
        is_square = call("eq", dtype, y, literal(2, dtype))
        return call("select", dtype, is_square, call("mul", dtype, x, x), plain)
    if op in ("max", "min") and dtype == FLOAT64:  # whose instruction drops a NaN
        are_numbers = call("and", BOOL, _is_number(x, dtype), _is_number(y, dtype))
        return call("select", dtype, are_numbers, plain, literal(np.nan, dtype))
    return plain


def _on_integers(op: str, dtype: DType, *operands: str) -> str:
    def native(op: str, *operands: str) -> str:
        return call(op, dtype, *operands)

    x, y, is_signed = operands[0], operands[-1], dtype.kind == "i"
    zero = literal(0, dtype)
    match op:
        case "neg":
            return native("sub", zero, x)
        case "abs":
            if not is_signed:
                return x
            return native("select", native("lt", x, zero), native("sub", zero, x), x)
        case "max" | "min":
            return native("select", native("lt", x, y), *((y, x) if op == "max" else (x, y)))
        case "multiply_add":
            return native("add", native("mul", x, operands[1]), y)
    return native(op, *operands)


def _is_number(x: str, dtype: DType) -> str:
    return call("eq", dtype, x, x)


def cast(x: str, old: DType, new: DType) -> str:
    if old == new:
        return x
    if is_half(old):
        wide = f"f32_of_f16({x})"
        if name_of(old) == "bf16":
            wide = f"bits_f32_of_u32(shl_u32(u32_of_u16({x}), u32(16)))"
        return cast(wide, FLOAT32, new)
    if new == BOOL:
        return call("not", BOOL, call("eq", old, x, literal(0, old)))
    if is_half(new):
        return call(f"{name_of(new)}_of", FLOAT32, _rounded_to_odd(x, old))
    return call(f"{name_of(new)}_of", old, x)


def _rounded_to_odd(x: str, dtype: DType) -> str:
    """A float32 that rounds to a 16-bit float as x would: its last bit says if any were lost."""
    if dtype == FLOAT32 or dtype.itemsize < 4:
        return cast(x, dtype, FLOAT32)
    if dtype.itemsize == 4:
        x, dtype = cast(x, dtype, INT64), INT64
    short = call("truncated", dtype, x)
    widened = call(f"{name_of(dtype)}_of", FLOAT32, short)
    is_inexact = call("not", BOOL, call("eq", dtype, widened, x))
    bits = call("or", _UINT32, bitcast(short, FLOAT32, _UINT32), cast(is_inexact, BOOL, _UINT32))
    return bitcast(bits, _UINT32, FLOAT32)


def bitcast(x: str, old: DType, new: DType) -> str:
    old, new = _register_dtype(old), _register_dtype(new)
    is_cast = old == new or not (is_float(old) or is_float(new))
    return cast(x, old, new) if is_cast else call(f"bits_{name_of(new)}_of", old, x)
