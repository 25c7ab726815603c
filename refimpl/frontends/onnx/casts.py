"""ONNX's casts."""

import numpy as np

from refimpl.composites.narrow import convert
from refimpl.frontends.onnx.converters import Context, converts, dtype_from_onnx
from refimpl.frontends.shared.arithmetic import is_infinite
from refimpl.ir.op import require
from refimpl.ir.types import DType, is_float
from refimpl.tensor import Tensor, where

#: Only float8e8m0 has a choice. It has no fraction bits, so ties to even go up, as ONNX wants.
_ROUNDINGS = {"up": "away", "down": "truncate", "nearest": "even"}


def _cast(context: Context, x: Tensor, dtype: DType, saturate: int, round_mode: str) -> Tensor:
    require(round_mode in _ROUNDINGS, f"unknown round_mode {round_mode!r}")
    rounding = _ROUNDINGS[round_mode] if dtype.name == "float8_e8m0fnu" else "even"
    if context.opset < 24 and dtype.name.endswith("fnuz") and is_float(x.dtype):
        x = where(is_infinite(x), np.nan, x)  # until then, infinities did not saturate
    return convert(x, dtype, "saturate" if saturate else "special", rounding)


@converts("Cast")
def cast(
    context: Context, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return _cast(context, x, dtype_from_onnx(to), saturate, round_mode)


@converts("CastLike")
def cast_like(
    context: Context, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return _cast(context, x, like.dtype, saturate, round_mode)
