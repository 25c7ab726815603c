"""ONNX's pools, and the inverse of its max pool."""

from collections.abc import Callable, Sequence
from typing import Any

from refimpl.composites.pooling import AveragePool, MaxPool
from refimpl.composites.statistics import Mean
from refimpl.frontends.onnx.converters import Context, converts
from refimpl.frontends.onnx.convolution import sliding
from refimpl.frontends.shared import windows
from refimpl.ir.dims import product
from refimpl.ir.op import require
from refimpl.ir.types import Shape
from refimpl.ops.indexed import Scatter
from refimpl.ops.pointwise import Quot, Rem, Sqrt
from refimpl.ops.sources import Iota
from refimpl.ops.transcendental import Pow
from refimpl.tensor import Tensor, apply, source


def pool_of(
    kind: type[windows.SomePool],
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> windows.SomePool:
    window = tuple(kernel_shape)
    pool = kind(*sliding(x.shape[2:], window, strides, dilations, auto_pad, pads), window)
    return windows.rounding_up(pool, x) if ceil_mode and auto_pad == "NOTSET" else pool


@converts("MaxPool")
def max_pool(
    context: Context, x: Tensor, *, storage_order: int = 0, **options: Any
) -> list[Tensor]:
    pool, space = pool_of(MaxPool, x, **options), x.shape[2:]
    if context.output_count == 1:
        return [x.then(pool)]
    result, within = x.then(pool), windows.max_pool_indices(x, pool)
    # ONNX counts positions through the whole tensor, and not within a channel.
    channels = source(x.builder, Iota(product(x.shape[:2])))
    starts = channels.reshape(x.shape[:2] + (1,) * len(space)) * product(space)
    return [result, starts + (_column_major(within, space) if storage_order else within)]


def _column_major(position: Tensor, shape: Shape) -> Tensor:
    result = position.scalar(0)
    for size in reversed(shape):
        result = result * size + apply(Rem(), position, size)
        position = apply(Quot(), position, size)
    return result


@converts("AveragePool")
def average_pool(
    _: Context, x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any
) -> Tensor:
    rounds_up = bool(ceil_mode) and options.get("auto_pad", "NOTSET") == "NOTSET"
    pool = pool_of(AveragePool, x, **options)
    return windows.average_pool(x, pool, rounds_up, bool(count_include_pad))


def _norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    require(p > 0, f"p must be positive, not {p}")
    wide = x.widened()
    if p == 2:
        return total(wide * wide).then(Sqrt()).astype(x.dtype)
    return apply(Pow(), total(apply(Pow(), abs(wide), p)), 1 / p).astype(x.dtype)


@converts("LpPool")
def lp_pool(_: Context, x: Tensor, *, p: int = 2, **options: Any) -> Tensor:
    pool = pool_of(AveragePool, x, **options)
    return _norm(x, p, lambda powers: pool.combined("add", powers))


@converts("GlobalAveragePool")
def global_average_pool(_: Context, x: Tensor) -> Tensor:
    return x.then(Mean(tuple(range(2, x.rank))))


@converts("GlobalMaxPool")
def global_max_pool(_: Context, x: Tensor) -> Tensor:
    return x.reduce("max", range(2, x.rank))


@converts("GlobalLpPool")
def global_lp_pool(_: Context, x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(x, p, lambda powers: powers.reduce("add", range(2, x.rank)))


@converts("MaxUnpool")
def max_unpool(
    context: Context, x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **options: Any
) -> Tensor:
    pool = pool_of(MaxPool, x, **options)
    axes = zip(x.shape[2:], pool.strides, pool.window, pool.before, pool.after, strict=True)
    space = ((size - 1) * step + width - front - back for size, step, width, front, back in axes)
    shape = (*x.shape[:2], *space)
    if output_shape is not None:
        shape = tuple(context.sizes(output_shape, "output shape"))
    flat = (tensor.reshape([x.type.size]) for tensor in (x, indices))
    return x.scalar(0).broadcast_to([product(shape)]).then(Scatter(0, "set"), *flat).reshape(shape)
