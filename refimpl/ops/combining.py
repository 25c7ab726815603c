"""The four ways to combine many elements into one, which reduce, cumulate and scatter share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.ir.op import require, require_kind
from refimpl.ir.types import Array, DType, TensorType, is_float
from refimpl.ops.pointwise import Add, Max, Min, Mul, Pointwise, with_ordered_zeros

COMBINERS: dict[str, type[Pointwise]] = {op.name: op for op in (Add, Mul, Max, Min)}


def require_combiner(kind: str, x: TensorType) -> None:
    require(kind in COMBINERS, f"the kind is one of {', '.join(COMBINERS)}, not {kind!r}")
    require_kind(x, COMBINERS[kind].kinds)


def identity(kind: str, dtype: DType) -> Any:
    """The result of combining no elements."""
    if kind in ("add", "mul"):
        return dtype.type(kind == "mul")
    if dtype.kind == "b":
        return np.bool_(kind == "min")
    if is_float(dtype):
        return dtype.type(np.inf if kind == "min" else -np.inf)
    return dtype.type(np.iinfo(dtype).max if kind == "min" else np.iinfo(dtype).min)


def combine(kind: str, apply: Callable[..., Array], *operands: Array) -> Array:
    """`apply(ufunc, *operands)` with the ufunc of `kind`, and zeros ordered for max and min."""
    ufunc = COMBINERS[kind].function
    if kind in ("max", "min"):
        return with_ordered_zeros(lambda *arrays: apply(ufunc, *arrays), *operands)
    return apply(ufunc, *operands)
