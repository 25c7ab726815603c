"""ONNX's random ops. Each node has a key of its own, which is state, and changes after every run.

The specification names no generator, so other runtimes draw other numbers from the same seed.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from refimpl.frontends.onnx.converters import (
    CONVERTERS,
    LOOP_VARIABLE,
    Context,
    NotKnownError,
    converts,
    dtype_from_onnx,
    scalar,
)
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Value
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT64, INT64, DType, Shape, accumulator_dtype, float_info, is_float
from refimpl.ops.along_axes import Cumulate
from refimpl.ops.pointwise import Sqrt
from refimpl.ops.randomness import RandomBits
from refimpl.ops.transcendental import Cos, Exp, Log
from refimpl.tensor import Tensor, constant, where

#: Odd, so that a key takes every value before it repeats, and far from any difference of seeds.
_KEY_STEP = 0x9E3779B97F4A7C15
#: The ops that may give other results for the same operands.
RANDOM_OPS = frozenset(
    ["Bernoulli", "Dropout", "Multinomial"]
    + [f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")]
)


def next_keys(builder: Builder, keys: Iterable[Value]) -> dict[Value, Value]:
    return {key: (Tensor(builder, key) + _KEY_STEP).value for key in keys}


def _new_key(context: Context, seed: float | None) -> Tensor:
    if context.repeats:
        problem = "random numbers in a loop need a constant number of steps"
        raise NotKnownError(problem, values=[LOOP_VARIABLE])
    builder, number = context.builder, len(context.builder.state)
    bits = np.array(~number, INT64) if seed is None else np.array(seed, FLOAT64)
    return Tensor(builder, builder.state_input(f"random key {number}", bits.view(np.uint64)))


def _unit(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Floats from 0 up to 1, in a dtype fit for arithmetic, that `dtype` holds exactly."""
    digits = float_info(dtype).nmant + 1
    steps = (key.then(RandomBits(shape)) >> 64 - digits).astype(INT64)
    return steps.astype(accumulator_dtype(dtype)) * 2.0**-digits


def _uniform(key: Tensor, shape: Shape, dtype: DType, low: float = 0, high: float = 1) -> Tensor:
    return _unit(key, shape, dtype) * (high - low) + low


def _normal(key: Tensor, shape: Shape, dtype: DType, mean: float = 0, scale: float = 1) -> Tensor:
    """By the Box-Muller transform."""
    first, second = (_unit(x, shape, accumulator_dtype(dtype)) for x in (key, ~key))
    radius = (-2 * (1 - first).then(Log())).then(Sqrt())
    return radius * (2 * math.pi * second).then(Cos()) * scale + mean


def _draw(
    distribution: Callable[..., Tensor],
    context: Context,
    like: Any = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    seed: float | None = None,
    **parameters: float,
) -> Tensor:
    chosen = like.dtype if like and dtype is None else dtype_from_onnx(dtype or 1)
    require(is_float(chosen), f"it gives floats, not {chosen}")
    sizes = like.shape if shape is None else tuple(shape)
    return distribution(_new_key(context, seed), sizes, chosen, **parameters).astype(chosen)


for _name, _distribution in ("RandomUniform", _uniform), ("RandomNormal", _normal):
    CONVERTERS[_name] = CONVERTERS[f"{_name}Like"] = partial(_draw, _distribution)


@converts("Bernoulli")
def bernoulli(
    context: Context, chance: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    drawn = _unit(_new_key(context, seed), chance.shape, FLOAT64) < chance.astype(FLOAT64)
    return drawn.astype(chance.dtype if dtype is None else dtype_from_onnx(dtype))


@converts("Multinomial")
def multinomial(
    context: Context, x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """The class drawn is the number of running totals that a uniform number reaches."""
    require(x.rank == 2, f"it needs a row of log-probabilities for each batch, not {x.type}")
    logits = x.astype(FLOAT64).reshape((x.shape[0], 1, x.shape[1]))
    totals = (logits - logits.reduce("max", [2])).then(Exp()).then(Cumulate("add", 2))
    drawn = _unit(_new_key(context, seed), (x.shape[0], sample_size, 1), FLOAT64)
    reached = totals <= drawn * totals.reduce("max", [2])
    return reached.astype(dtype_from_onnx(dtype)).reduce("add", [2]).without_axes([2])


@converts("Dropout")
def dropout(
    context: Context,
    x: Tensor,
    ratio: Any = 0.5,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    known = False if training_mode is None else context.known[scalar(training_mode).value]
    if training_mode is None or (known is not None and not known):
        everything = constant(context.builder, True).broadcast_to(x.shape)
        return [x, everything if context.opset >= 10 else everything.astype(x.dtype)]
    require(is_float(x.dtype), f"it needs floats, not {x.type}")
    wide = x.widened()
    ratio = 0.5 if ratio is None else scalar(ratio).astype(wide.dtype)
    ratio = where(scalar(training_mode), ratio, wide.scalar(0))
    kept = _unit(_new_key(context, seed), x.shape, wide.dtype) >= ratio
    return [(wide * kept.astype(wide.dtype) / (1 - ratio)).astype(x.dtype), kept]
