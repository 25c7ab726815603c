"""Convolution against PyTorch's, on whole numbers, so that every order of summing is exact."""

import numpy as np
import pytest
import torch

import refimpl
from refimpl import TensorType
from tests.contract import EXECUTORS, assert_same_bits


def by_torch(x, w, stride, padding, dilation, groups):
    padded = torch.tensor(np.pad(x, [(0, 0), (0, 0), *padding]))
    convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    return convolve(padded, torch.tensor(w), None, stride, 0, dilation, groups).numpy() + 0


@pytest.mark.parametrize("seed", range(18))
def test_every_option_in_one_to_three_dimensions(seed):
    random, space = np.random.default_rng(seed), seed % 3 + 1
    groups, channels, filters = random.integers(1, 4, 3).tolist()
    stride, dilation, window = random.integers(1, 4, (3, space)).tolist()
    options = stride, random.integers(0, 3, (space, 2)).tolist(), dilation, groups
    x = random.integers(-3, 4, (2, groups * channels, *random.integers(7, 14, space))).astype("f4")
    w = random.integers(-3, 4, (groups * filters * 3, channels, *window)).astype("f4")
    expected = by_torch(x, w, *options)
    assert_same_bits(refimpl.conv(x, w, *options), expected)

    any_size = TensorType("f4", ["batch", x.shape[1], *"dhw"[:space]])
    graph = refimpl.trace(lambda x: refimpl.conv(x, w, *options), any_size if seed % 2 else x)
    for name, executor in EXECUTORS.items():
        assert_same_bits(executor(graph)(x), expected, name)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 3, 3), {}, "lacks the channels"),
        ((3, 1, 3), {"groups": 2}, "share the filters"),
        ((4, 2, 6), {}, "does not fit"),
        ((4, 2, 3), {"stride": 0}, "must be positive"),
        ((4, 2, 3), {"dilation": (1, 1)}, "not one number, or 1"),
        ((4, 2, 3), {"padding": -1}, "negative"),
    ],
)
def test_mistakes(shape, options, message):
    with pytest.raises(refimpl.GraphError, match=message):
        refimpl.conv(np.ones((1, 2, 5)), np.ones(shape), **options)
