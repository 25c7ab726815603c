"""Rules that decompose the fused ops of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

The modules call these in inference, and PyTorch has kernels for them but no rules.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

#: The `mask_type` of a mask with a row for each member of the batch.
_KEY_PADDING = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    query, key, value = (
        torch.unflatten(functional.linear(*operands), -1, (heads, width // heads)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = (query * (width // heads) ** -0.5) @ key.mT
    if mask is not None:
        # The kernel hides a key wherever the mask is not zero, even if that is a float to add.
        mask = mask[:, None, None] if mask_type == _KEY_PADDING and mask.ndim == 2 else mask
        scores = scores.masked_fill(mask.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = weight, bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        hidden = functional.gelu(hidden) if use_gelu else hidden.relu()
        return functional.linear(hidden, down_weight, down_bias)

    for block, *norm in (
        (attend, norm1_weight, norm1_bias),
        (feed_forward, norm2_weight, norm2_bias),
    ):
        if norm_first:
            x = x + block(torch.layer_norm(x, [width], norm[0], norm[1], eps))
        else:
            x = torch.layer_norm(x + block(x), [width], norm[0], norm[1], eps)
    return x


RULES: dict[Any, Any] = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
