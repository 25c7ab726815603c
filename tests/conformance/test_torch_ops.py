"""PyTorch's own samples for each op, through `from_torch`, against eager PyTorch.

By default a seeded few run. `pytest -m slow tests/conformance/test_torch_ops.py` runs them all.
"""

import random
from functools import cache

import pytest
import torch
from torch.utils import _pytree as pytree

import refimpl
from refimpl.frontends.torch.arrays import array_from_torch, array_to_torch

LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d avg_pool1d
    avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d elu
    embedding gelu glu grid_sample group_norm hardsigmoid hardswish hardtanh instance_norm
    interpolate.bicubic interpolate.bilinear interpolate.linear interpolate.nearest layer_norm
    leaky_relu linear max_pool2d mish normalize pad.circular pad.constant pad.reflect
    pad.replicate pixel_shuffle prelu relu rms_norm scaled_dot_product_attention silu softplus
"""
FUNCTIONS = """
    abs acos acosh add addmm all amax amin any arange argmax argmin as_strided asin asinh atan atan2
    atanh baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor bmm cat ceil chunk clamp clone constant_pad_nd copysign cos cosh cumprod cumsum
    diagonal div.floor_rounding div.no_rounding_mode div.trunc_rounding einsum eq erf erfc exp exp2
    expand expm1 flip floor floor_divide fmod full_like gather ge gt index_add index_put
    index_select isinf isnan le linalg.vector_norm log log10 log1p log2 log_softmax logical_and
    logical_not logical_or logical_xor logsumexp lt masked_fill masked_scatter masked_select matmul
    max.reduction_with_dim maximum mean min.reduction_with_dim minimum mm mul native_layer_norm ne
    neg nonzero permute pow prod reciprocal remainder repeat reshape roll round round.decimals_3
    round.decimals_neg_3 rsqrt scatter scatter_add scatter_reduce.amax scatter_reduce.amin
    scatter_reduce.mean scatter_reduce.prod scatter_reduce.sum select select_scatter sigmoid sign
    signbit sin sinh slice slice_scatter softmax sort split sqrt squeeze stack std sub sum tan tanh
    topk transpose tril triu trunc unfold unsqueeze var var_mean where
"""
CLAIMED = FUNCTIONS.split() + [f"nn.functional.{name}" for name in LAYERS.split()]
DTYPES = [torch.float32, torch.int64, torch.bool]


@cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def is_claimed(name, sample):
    is_integer_average = "avg_pool" in name and not sample.input.is_floating_point()
    is_random_or_renormed = sample.kwargs.get("dropout_p") or sample.kwargs.get("max_norm")
    # Export asserts that no more is chosen than the input holds, even if it is broadcast.
    is_misexported = name == "masked_select" and (
        torch.broadcast_tensors(sample.input, *sample.args)[0].shape != sample.input.shape
    )
    return not (is_integer_average or is_random_or_renormed or is_misexported)


def samples_of(name):
    info = op_infos()[name]
    dtypes = [dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")]
    samples = [it for dtype in dtypes for it in info.sample_inputs("cpu", dtype)]
    return [it for it in samples if is_claimed(name, it)]


class Calls(torch.nn.Module):
    """Many samples as one function of their tensors, since each export has a fixed cost."""

    def __init__(self, name, samples):
        super().__init__()
        self.op = op_infos()[name].op
        calls = [((it.input, *it.args), it.kwargs) for it in samples]
        self.leaves, self.tree = pytree.tree_flatten(calls)
        self.is_sort = name in ("sort", "topk")

    def tensors(self):
        return tuple(it.detach().clone() for it in self.leaves if torch.is_tensor(it))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(it) else it for it in self.leaves]
        calls = pytree.tree_unflatten(leaves, self.tree)
        outputs = []
        for arguments, named in calls:
            results = pytree.tree_leaves(self.op(*arguments, **named))
            # Unless a sort is stable, PyTorch leaves the order of ties open.
            outputs += results[:1] if self.is_sort and not named.get("stable") else results
        return outputs


def check(name, samples):
    calls = Calls(name, samples)
    graph = refimpl.from_torch(torch.export.export(calls, calls.tensors()))
    actual = map(array_to_torch, refimpl.run(graph, *map(array_from_torch, calls.tensors())))
    for ours, theirs in zip(actual, calls(*calls.tensors()), strict=True):
        # PyTorch sums in float32, so its own error grows with its largest terms.
        largest = float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        close = {"rtol": 1e-5, "atol": 1e-5 * max(largest, 1)}
        tolerance = close if theirs.is_floating_point() else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)


@pytest.mark.parametrize("name", random.Random(0).sample(CLAIMED, 20))
def test_a_seeded_sample(name):
    check(name, random.Random(name).choices(samples_of(name), k=4))


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMED)
def test_every_sample(name):
    samples = samples_of(name)
    for start in range(0, len(samples), 60):
        check(name, samples[start : start + 60])
