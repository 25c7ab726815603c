"""Steps that add the layers of networks: as composites, or decomposed for a fuser to recognise."""

import math

from refimpl.composites import dense, normalisation, pooling, quantisation
from refimpl.composites.composite import Composite
from refimpl.composites.convolution import Conv
from refimpl.composites.narrow import convert
from refimpl.composites.pairs import Pair
from refimpl.composites.statistics import Mean, Softmax
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.fourier import fft
from refimpl.fuzzing.data import has_extra_dtypes
from refimpl.fuzzing.draft import Draft, step
from refimpl.fuzzing.primitives import matrix_transpose, results_of, some_precision, weights
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, DTYPES, NARROW_NAMES, DType, as_dtype, integer_info
from refimpl.ops.transcendental import Exp, Log
from refimpl.tensor import Tensor, maximum

_BYTES = (DTYPES["i8"], DTYPES["u8"])


def _layer(draft: Draft, op: Composite, x: Tensor, *others: Tensor) -> Tensor:
    """Most often the composite itself, and otherwise the ops that define it."""
    whole = op.infer(x.type, *(other.type for other in others))
    if isinstance(whole, tuple) or draft.chance(0.7):
        return x.then(op, *others)
    (result,) = op.expand(x.builder, [tensor.value for tensor in (x, *others)])
    return Tensor(x.builder, result)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x.reshape((1,) * (rank - x.rank) + x.shape)


def _divisor(draft: Draft, size: Dim) -> int:
    return draft.pick(*(it for it in range(1, 18) if size % it == 0))


def _epsilon(draft: Draft, x: Tensor) -> Tensor:
    return x.widened().scalar(draft.pick(1e-5, 1e-5, 1e-6, 1e-12, 1e-3))


def _scale_and_bias(draft: Draft, x: Tensor, shape: tuple[Dim, ...]) -> list[Tensor]:
    return [draft.operand(x.dtype, shape) for _ in range(draft.pick(0, 1, 2, 2))]


@step(1.5)
def mean(draft: Draft, x: Tensor) -> Tensor:
    return _layer(draft, Mean(draft.axes(x)), draft.as_float(x))


@step(0.2)
def fourier_transform(draft: Draft, x: Tensor) -> Tensor:
    x = draft.as_float(x).widened()
    spectrum = fft(Pair(x, draft.operand(x.dtype, x.shape)), draft.axis(x), draft.chance(0.3))
    return draft.pick(*spectrum.parts)


@step(2.5)
def softmax(draft: Draft, x: Tensor) -> Tensor:
    x, axis = draft.as_float(x), draft.axis(x)
    if draft.chance(0.8):
        return _layer(draft, Softmax(axis), x)
    shifted = x - x.reduce("max", [axis])
    return shifted - shifted.then(Exp()).reduce("add", [axis]).then(Log())


@step(2)
def activation(draft: Draft, x: Tensor) -> Tensor:
    x = draft.as_float(x)
    if draft.chance(0.7):
        return _layer(draft, dense.Gelu(draft.chance(0.4)), x)
    return x * (1 / (1 + (-x).then(Exp())))


@step(2)
def linear(draft: Draft, x: Tensor) -> Tensor:
    require(x.rank, "a scalar has no product")
    w = weights(draft, x, [draft.size(), x.shape[-1]], x.shape[-1])
    bias = [draft.operand(x.dtype, w.shape[:1])] if draft.chance(0.7) else []
    return _layer(draft, dense.Linear(some_precision(draft, x)), x, w, *bias)


@step(3)
def row_norm(draft: Draft, x: Tensor) -> Tensor:
    x, axis = draft.as_float(x), draft.axis(x)
    x = x + draft.partner(x) if draft.chance(0.3) else x
    op = draft.pick(normalisation.LayerNorm(axis), normalisation.RmsNorm(axis))
    return _layer(draft, op, x, _epsilon(draft, x), *_scale_and_bias(draft, x, x.shape[axis:]))


@step(1)
def batch_norm(draft: Draft, x: Tensor) -> Tensor:
    x = _with_rank(draft.as_float(x), 2)
    channels = x.shape[1:2]
    moments = draft.operand(x.dtype, channels), draft.between(x.dtype, channels, 0.2, 3)
    others = _epsilon(draft, x), *moments, *_scale_and_bias(draft, x, channels)
    return _layer(draft, normalisation.BatchNorm(), x, *others)


@step(1)
def group_norm(draft: Draft, x: Tensor) -> Tensor:
    x = _with_rank(draft.as_float(x), 3)
    op = normalisation.GroupNorm(_divisor(draft, x.shape[1]))
    return _layer(draft, op, x, _epsilon(draft, x), *_scale_and_bias(draft, x, x.shape[1:2]))


def _sliding(draft: Draft, x: Tensor) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """A window, and then its strides, its padding before and after, and its dilations."""
    window = tuple(draft.pick(1, 2, 3, 3, 3, 5) for _ in x.shape[2:])
    strides = tuple(draft.pick(1, 1, 1, 2, 3) for _ in window)
    before, after = (
        tuple(draft.pick(0, size // 2, size // 2) for size in window) for _ in range(2)
    )
    dilations = tuple(draft.pick(1, 1, 1, 1, 2) for _ in window)
    return window, [strides, before, draft.pick(before, after), dilations]


@step(3.5)
def convolution(draft: Draft, x: Tensor) -> Tensor:
    x = _with_rank(x, draft.pick(3, 4, 4))
    window, (strides, before, after, dilations) = _sliding(draft, x)
    groups = draft.pick(1, _divisor(draft, x.shape[1]))
    each = [x.shape[1] // groups, *window]
    w = weights(draft, x, [groups * draft.pick(1, 1, 2, 3, 8, 17), *each], product(each))
    op = Conv(strides, before, after, dilations, groups, some_precision(draft, x))
    result = _layer(draft, op, x, w)
    if draft.chance(0.5):
        bias = draft.operand(x.dtype, w.shape[:1])
        result = result + normalisation.along_channels(bias, result)
    return maximum(result, 0) if draft.chance(0.3) else result


@step(2)
def pool(draft: Draft, x: Tensor) -> Tensor:
    x = _with_rank(x, draft.pick(3, 4, 4))
    window, (strides, before, after, dilations) = _sliding(draft, x)
    record = pooling.MaxPool if draft.chance(0.5) else pooling.AveragePool
    return _layer(draft, record(strides, before, after, dilations, window), x)


@step(3)
def attention(draft: Draft, x: Tensor) -> Tensor:
    q = _with_rank(draft.as_float(x), draft.pick(2, 3, 4, 4))
    k = v = q
    if draft.chance(0.75):
        batch = list(q.shape[:-2])
        batch[-1:] = [size // draft.pick(1, _divisor(draft, size)) for size in batch[-1:]]
        length = draft.pick(q.shape[-2], draft.size())
        k = draft.operand(q.dtype, [*batch, length, q.shape[-1]])
        v = draft.operand(q.dtype, [*batch, length, draft.pick(q.shape[-1], draft.size())])
    scale = 1 / math.sqrt(draft.elements_in(q.shape[-1:]))
    shape = draft.pick(q.shape[-2], 1), k.shape[-2]
    mask = [draft.operand(draft.pick(BOOL, q.dtype), shape)] if draft.chance(0.4) else []
    if draft.chance(0.7):
        op = dense.Attention(draft.chance(0.3), some_precision(draft, q))
        return _layer(draft, op, q, k, v, q.widened().scalar(scale), *mask)
    scores = shapes.matmul(q, matrix_transpose(k)) * scale
    scores = dense.masked(scores, *mask) if mask else scores
    return shapes.matmul(_layer(draft, Softmax(scores.rank - 1), scores), v)


def _zero_point(draft: Draft, dtype: DType, shape: tuple[Dim, ...]) -> Tensor:
    middle = (integer_info(dtype).min + integer_info(dtype).max + 1) // 2
    return draft.between(dtype, shape, middle - 4, middle + 5)


def _quantiser(draft: Draft, x: Tensor) -> tuple[int, int, Tensor, Tensor]:
    """An axis, a block, a scale and a zero point for x."""
    axis, block = draft.axis(x), draft.pick(0, 0, 0, 2, 16)
    size = x.shape[axis]
    shape = draft.pick((), (size,))
    if block:
        shape = (*x.shape[:axis], (size + block - 1) // block, *x.shape[axis + 1 :])
    zero_point = _zero_point(draft, draft.pick(*_BYTES * 3, DTYPES["i16"]), shape)
    return axis, block, draft.between(x.dtype, shape, 0.02, 0.2), zero_point


@step(1.2)
def quantise(draft: Draft, x: Tensor) -> Tensor:
    x = draft.as_float(x)
    axis, block, scale, zero = _quantiser(draft, x)
    q = x.then(quantisation.Quantize(axis, block), scale, zero)
    return q if draft.chance(0.2) else q.then(quantisation.Dequantize(axis, block), scale, zero)


@step(0.6)
def quantised_weight(draft: Draft, x: Tensor) -> Tensor:
    x = _with_rank(draft.as_float(x), 1)
    shape = x.shape[-1], draft.size()
    axis, block, scale, zero = _quantiser(draft, x.scalar(0).broadcast_to(shape))
    limits = integer_info(zero.dtype)
    q = draft.between(zero.dtype, shape, max(limits.min, -128), min(limits.max, 255) + 1)
    return shapes.matmul(x, q.then(quantisation.Dequantize(axis, block), scale, zero)) * 0.0625


@step(0.8)
def dynamically_quantised_product(draft: Draft, x: Tensor) -> Tensor:
    x = _with_rank(x, 2)
    q, scale, zero = results_of(quantisation.DynamicQuantize(), [x])
    dtype = draft.pick(*_BYTES)
    shape = (*x.shape[:-2], x.shape[-1], draft.size())
    w = draft.between(dtype, shape, integer_info(dtype).min, integer_info(dtype).max + 1)
    total = q.then(quantisation.IntegerMatmul(), w, zero, _zero_point(draft, dtype, ()))
    return total.astype(x.dtype) * (scale * 0.005)


@step(0.5)
def through_a_narrow_dtype(draft: Draft, x: Tensor) -> Tensor:
    require(has_extra_dtypes(), "the narrow dtypes are not installed")
    narrow = convert(x, as_dtype(draft.pick(*NARROW_NAMES)), draft.pick("special", "saturate"))
    return convert(narrow, x.dtype)
