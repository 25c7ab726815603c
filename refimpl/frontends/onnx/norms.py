"""ONNX's normalisations."""

from refimpl.composites.normalisation import BatchNorm, GroupNorm, LayerNorm, RmsNorm, inverse_root
from refimpl.composites.statistics import Mean, mean_and_variance
from refimpl.errors import UnsupportedError
from refimpl.frontends.onnx.converters import Context, converts, dtype_from_onnx
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.dims import product
from refimpl.ir.op import require, require_axis
from refimpl.ir.types import FLOAT64
from refimpl.ops.movement import Pad, Window
from refimpl.ops.pointwise import Sqrt
from refimpl.ops.transcendental import Pow
from refimpl.tensor import Tensor, apply, where


def wide_scalar(x: Tensor, number: float) -> Tensor:
    """A number in the dtype that `x` is computed in. An epsilon would vanish in float16."""
    return x.widened().scalar(number)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """The norms work in float32 or more by themselves, so only float64 needs a cast."""
    return x.astype(FLOAT64) if dtype_from_onnx(stash_type) == FLOAT64 else x


@converts("LayerNormalization")
def layer_normalization(
    _: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    wide, axis = _stashed(x, stash_type), normal_axis(axis, x.rank)
    small, stash = wide_scalar(wide, epsilon), dtype_from_onnx(stash_type)
    result = wide.then(LayerNorm(axis), small, *filter(None, [scale, bias])).astype(x.dtype)
    mean, variance = mean_and_variance(wide, tuple(range(axis, x.rank)))
    return [result, mean.astype(stash), inverse_root(variance, small).astype(stash)]


# ONNX Runtime had this op first, and put it in the standard domain.
@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    _: Context,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    wide, axis = _stashed(x, stash_type), normal_axis(axis, x.rank)
    small, square = wide_scalar(wide, epsilon), wide.widened() * wide.widened()
    inverse = inverse_root(square.then(Mean(tuple(range(axis, x.rank)))), small)
    result = wide.then(RmsNorm(axis), small, scale).astype(scale.dtype)
    return [result, inverse.astype(dtype_from_onnx(stash_type))]


@converts("BatchNormalization")
def batch_normalization(
    context: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    if context.opset < 14 and context.output_count > 1:
        raise UnsupportedError("its training outputs are not supported before opset 14")
    small, rows = wide_scalar(x, epsilon), x if x.rank > 1 else x.reshape((*x.shape, 1))
    if not training_mode:
        vectors = [mean, variance, scale, bias]
        if not spatial:  # every element of a row is a channel
            rows = rows.reshape((rows.shape[0], product(rows.shape[1:])))
            vectors = [vector.reshape([vector.type.size]) for vector in vectors]
        return [rows.then(BatchNorm(), small, *vectors).reshape(x.shape)]
    others = (0, *range(2, rows.rank))
    seen = [tensor.without_axes(others) for tensor in mean_and_variance(rows, others)]
    running = (
        (old.astype(new.dtype) * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), seen, strict=True)
    )
    return [rows.then(BatchNorm(), small, *seen, scale, bias).reshape(x.shape), *running]


@converts("InstanceNormalization")
def instance_normalization(
    context: Context, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    require_axis(x.type, 1)
    channels = context.fixed(scale.type.size, "number of channels")
    return x.then(GroupNorm(channels), wide_scalar(x, epsilon), scale, bias)


@converts("GroupNormalization")
def group_normalization(
    context: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    require(x.rank > 1 and num_groups > 0, f"{x.type} cannot have {num_groups} groups of channels")
    if context.opset < 21:  # the parameters had an entry for each group
        grouped = (num_groups, x.shape[1] // num_groups)
        scale, bias = (
            tensor.reshape((num_groups, 1)).broadcast_to(grouped).reshape(x.shape[1:2])
            for tensor in (scale, bias)
        )
    wide = _stashed(x, stash_type)
    return wide.then(GroupNorm(num_groups), wide_scalar(wide, epsilon), scale, bias).astype(x.dtype)


@converts("LpNormalization")
def lp_normalization(_: Context, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"p is 1 or 2, not {p}")
    wide, axes = x.widened(), [normal_axis(axis, x.rank)]
    norm = (
        abs(wide).reduce("add", axes) if p == 1 else (wide * wide).reduce("add", axes).then(Sqrt())
    )
    return where(norm.equals(0), 0, wide / norm).astype(x.dtype)


@converts("LRN")
def local_response_normalization(
    _: Context, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    require(x.rank > 1 and size > 0, f"{x.type} has no windows of {size} channels")
    wide, space = x.widened(), (0,) * (x.rank - 2)
    margins = Pad((0, (size - 1) // 2, *space), (0, size // 2, *space))
    squares = (wide * wide).then(margins, wide.scalar(0)).then(Window(1, size))
    total = squares.reduce("add", [x.rank]).reshape(x.shape)
    return (wide / apply(Pow(), bias + alpha / size * total, beta)).astype(x.dtype)
