"""The fused float ops that ONNX Runtime's optimiser leaves in a model."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

from refimpl.composites.dense import Gelu
from refimpl.composites.normalisation import LayerNorm, RmsNorm
from refimpl.composites.pooling import AveragePool, MaxPool
from refimpl.frontends.onnx.activations import activated
from refimpl.frontends.onnx.converters import CONVERTERS, Context, converts
from refimpl.frontends.onnx.convolution import conv
from refimpl.frontends.onnx.layers import gemm
from refimpl.frontends.onnx.norms import wide_scalar
from refimpl.frontends.onnx.pools import pool_of
from refimpl.frontends.onnx.resampling import grid_sample
from refimpl.frontends.onnx.signatures import passed_on
from refimpl.frontends.onnx.structure import trilu
from refimpl.frontends.shared.arithmetic import sigmoid
from refimpl.frontends.shared.shapes import matmul, positions_along
from refimpl.frontends.shared.windows import average_pool
from refimpl.ir.op import require
from refimpl.ir.types import INT64
from refimpl.ops.indexed import Gather
from refimpl.tensor import Tensor


def _gelu(approximate: bool, _: Context, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return (x if bias is None else x + bias).then(Gelu(approximate))


CONVERTERS["com.microsoft.Gelu"] = CONVERTERS["com.microsoft.BiasGelu"] = partial(_gelu, False)
CONVERTERS["com.microsoft.FastGelu"] = partial(_gelu, True)
# These two became standard as they were.
CONVERTERS["com.microsoft.GridSample"] = grid_sample
CONVERTERS["com.microsoft.Trilu"] = trilu


@converts("com.microsoft.QuickGelu")
def quick_gelu(_: Context, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return (x.widened() * sigmoid(x.widened() * alpha)).astype(x.dtype)


def _normalised_sum(
    kind: type[LayerNorm | RmsNorm],
    terms: list[Tensor | None],
    parameters: list[Tensor | None],
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """The norm of the last axis of a sum, and the sum."""
    given = list(filter(None, terms))
    total = reduce(Tensor.__add__, map(Tensor.widened, given))
    result = total.then(
        kind(total.rank - 1), wide_scalar(total, epsilon), *filter(None, parameters)
    )
    return result.astype(given[0].dtype), total.astype(given[0].dtype)


# Both skip norms have two outputs for training, between the others. They are left empty.
@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    _: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    result, total = _normalised_sum(LayerNorm, [x, skip, bias], [gamma, beta], epsilon)
    return [result, None, None, total]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    _: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    result, total = _normalised_sum(RmsNorm, [x, skip, bias], [gamma], epsilon)
    return [result, None, None, total]


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    _: Context,
    words: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    require(words.rank == 2, f"its ids must be [batch, length], not {words.type}")
    positions = positions or positions_along(words, 1)
    lookups = (word_table, words), (position_table, positions), (segment_table, segments)
    terms = [table and ids and table.then(Gather(0), ids.astype(INT64)) for table, ids in lookups]
    result, total = _normalised_sum(LayerNorm, terms, [gamma, beta], epsilon)
    attended = (mask or words.scalar(0).broadcast_to(words.shape)).equals(1).astype(words.dtype)
    return [result, attended.reduce("add", [1]).without_axes([1]), total]


@converts("com.microsoft.FusedConv")
def fused_conv(
    context: Context,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    y = conv(context, x, w, bias, **passed_on(conv, geometry))
    y = y if skip is None else y + skip.broadcast_to(y.shape)
    return activated(y, activation, *activation_params) if activation else y


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    context: Context,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Tensor:
    y = gemm(context, a, b, c, **passed_on(gemm, options))
    second = activation_gamma if activation == "Selu" else activation_beta
    return activated(y, activation, activation_alpha, second) if activation else y


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    _: Context,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    return matmul(_transposed(a, transBatchA, transA), _transposed(b, transBatchB, transB)) * alpha


def _transposed(x: Tensor, batch: int, matrix: int) -> Tensor:
    """`batch` moves the first axis to just before the last, and `matrix` then swaps those two."""
    order = [*range(1, x.rank - 1), 0, x.rank - 1] if batch and x.rank > 1 else [*range(x.rank)]
    return x.transpose(order[:-2] + order[-2:][:: -1 if matrix else 1])


def window_maximum(window: Sequence[int], attributes: Mapping[str, Any], x: Tensor) -> Tensor:
    return x.then(pool_of(MaxPool, x, kernel_shape=window, **passed_on(pool_of, attributes)))


def whole_window_mean(
    counts_padding: int, window: Sequence[int], attributes: Mapping[str, Any], x: Tensor
) -> Tensor:
    """Unlike ONNX's own pool, one that counts padding also counts what ceil mode adds to it."""
    pool = pool_of(AveragePool, x, kernel_shape=window, **passed_on(pool_of, attributes))
    return average_pool(x, pool, False, bool(counts_padding))
