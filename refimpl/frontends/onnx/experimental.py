"""Ops that ONNX dropped from its standard domain, and that ONNX Runtime still runs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from refimpl.frontends.onnx.activations import activated
from refimpl.frontends.onnx.converters import CONVERTERS, Context, converts
from refimpl.ir.op import Check, require
from refimpl.ops.movement import Slice
from refimpl.tensor import Tensor, constant


def _activation(name: str, _: Context, x: Tensor, *, alpha: float = 1, beta: float) -> Tensor:
    return activated(x.widened(), name, alpha, beta).astype(x.dtype)


CONVERTERS["Affine"] = partial(_activation, "Affine", beta=0)
CONVERTERS |= {name: partial(_activation, name) for name in ("ScaledTanh", "ParametricSoftplus")}


@converts("Scale")
def scaled(_: Context, x: Tensor, *, scale: float = 1) -> Tensor:
    return x * scale


@converts("ImageScaler")
def image_scaler(
    _: Context, x: Tensor, *, bias: Sequence[float] = (0,), scale: float = 1
) -> Tensor:
    require(x.rank == 4, f"{x.type} is not a batch of images")
    wide = x.widened()
    offsets = constant(x.builder, np.array(bias, wide.dtype).reshape(-1, 1, 1))
    return (wide * scale + offsets.broadcast_to(x.shape)).astype(x.dtype)


@converts("Crop")
def crop(_: Context, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is a height and a width to keep instead."""
    fits = x.rank == len(border) == 4 and len(scale) in (0, 2) and min([*border, *scale]) >= 0
    require(fits, f"{x.type} cannot be cropped by {list(border)} to {list(scale)}")
    left, top, right, bottom = border
    kept = tuple(scale) or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for size in kept:
        x.builder.emit_many(Check(0, "<=", size, f"{x.type} is smaller than its border"))
    return x.then(Slice((0, 0, top, left), (1,) * 4, (*x.shape[:2], *kept)))
