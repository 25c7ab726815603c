"""ONNX's attention, with its cache of keys and values and its many masks."""

import math
from collections.abc import Iterator
from functools import reduce

from refimpl.composites.dense import Attention, attention_weights, masked
from refimpl.frontends.onnx.converters import Context, converts, dtype_from_onnx
from refimpl.frontends.onnx.norms import wide_scalar
from refimpl.frontends.shared.shapes import concatenate, positions_along
from refimpl.ir.dims import Dim
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, FLOAT64, is_float
from refimpl.ops.movement import Pad
from refimpl.ops.pointwise import Sqrt
from refimpl.ops.transcendental import Tanh
from refimpl.tensor import Tensor, where


def with_heads(x: Tensor, heads: Dim) -> Tensor:
    """x as [batch, heads, length, width]."""
    if x.rank == 4:
        return x
    has_heads = not isinstance(heads, int) or heads > 0
    require(x.rank == 3 and has_heads, f"{x.type} needs rank 4, or rank 3 and a number of heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).transpose([0, 2, 1, 3])


def without_heads(x: Tensor) -> Tensor:
    """[batch, heads, length, width] as [batch, length, heads * width]."""
    batch, heads, length, width = x.shape
    return x.transpose([0, 2, 1, 3]).reshape((batch, length, heads * width))


def scale_factor(q: Tensor, scale: float | None) -> Tensor:
    one = wide_scalar(q, 1)
    return one / one.scalar(q.shape[3]).then(Sqrt()) if scale is None else one.scalar(scale)


def _lengthened(mask: Tensor, length: Dim) -> Tensor:
    """A mask that is too short hides the keys after its end."""
    if mask.dtype != BOOL and not is_float(mask.dtype):
        mask = mask.astype(FLOAT64)
    if mask.rank == 0 or mask.shape[-1] == length:
        return mask
    nothing, fill = (0,) * mask.rank, mask.scalar(0 if mask.dtype == BOOL else -math.inf)
    return mask.then(Pad(nothing, (*nothing[1:], length - mask.shape[-1])), fill)


def _limits(
    scores: Tensor, past: Dim, lengths: Tensor | None, left: int, right: int
) -> Iterator[Tensor]:
    """The conditions on which keys a query sees. A negative `left` or `right` is no limit."""
    queries, keys = positions_along(scores, 2) + past, positions_along(scores, 3)
    if lengths is not None:
        lengths = lengths.reshape((lengths.type.size, 1, 1, 1))
        queries = queries + lengths - scores.shape[2]
        yield keys < lengths
    if left >= 0:
        yield queries - keys <= left
    if right >= 0:
        yield keys - queries <= right


@converts("Attention")
def attention(
    _: Context,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
) -> list[Tensor]:
    require(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode is 0, 1, 2 or 3")
    require((past_keys is None) == (past_values is None), "it needs both past keys and values")
    require(past_keys is None or lengths is None, "it takes a past or lengths, and not both")
    q, k, v = map(with_heads, (queries, keys, values), (q_num_heads, kv_num_heads, kv_num_heads))
    past = -k.shape[2]
    if past_keys is not None and past_values is not None:
        k, v = concatenate([past_keys, k], 2), concatenate([past_values, v], 2)
    past, present = past + k.shape[2], [k, v]
    dtype = q.dtype if q.dtype == v.dtype else wide_scalar(q, 0).dtype
    if FLOAT64 in (v.dtype, dtype_from_onnx(softmax_precision)):
        dtype = FLOAT64
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    factor = scale_factor(q, scale)

    op, right = Attention(), 0 if is_causal else right_window_size
    raw = op.scores(q, k, factor)
    mask = None if mask is None else _lengthened(mask, k.shape[2])
    if limits := list(_limits(raw, past, lengths, left_window_size, right)):
        seen = reduce(Tensor.__and__, limits)
        mask = seen if mask is None else _restricted(mask, seen)
    # These stages are dead code unless there is a cap, or the node asks for one of them.
    capped = (raw / softcap).then(Tanh()) * softcap if softcap > 0 else raw
    biased = capped if mask is None else masked(capped, mask)
    stages = [raw, capped, biased, attention_weights(biased)]
    y = op.mixed(stages[3], v) if softcap > 0 else q.then(op, k, v, factor, *filter(None, [mask]))
    if queries.rank == 3:
        y = without_heads(y)
    return [y.astype(queries.dtype), *present, stages[qk_matmul_output_mode].astype(queries.dtype)]


def _restricted(mask: Tensor, seen: Tensor) -> Tensor:
    return mask & seen if mask.dtype == BOOL else where(seen, mask, -math.inf)
