"""The ops of `com.microsoft.nchwc`, which ONNX Runtime's highest optimisation level writes.

Between them, a tensor that is declared [n, c, h, w] holds [n, c / block, h, w, block]. Filters are
blocked too. The block is the vector width of the CPU that saved the model, and is not recorded.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from refimpl.errors import UnsupportedError
from refimpl.frontends.onnx import pools
from refimpl.frontends.onnx.converters import CONVERTERS, Context, array_from_onnx, converts
from refimpl.frontends.onnx.convolution import conv
from refimpl.frontends.onnx.microsoft import fused_conv, whole_window_mean, window_maximum
from refimpl.frontends.onnx.resampling import resize
from refimpl.frontends.onnx.schemas import all_nodes
from refimpl.frontends.onnx.signatures import passed_on
from refimpl.frontends.shared.shapes import take_slice
from refimpl.ir.op import require
from refimpl.ops.movement import Pad
from refimpl.tensor import Tensor, constant

_DOMAIN = "com.microsoft.nchwc"


def channel_block(model: onnx.ModelProto) -> int:
    """8 or 16, where the model's shapes fit only one of them. Otherwise 0."""
    nodes = list(all_nodes(model.graph.node))
    blocked = [node for node in nodes if node.domain == _DOMAIN and node.input and node.output]
    if not blocked:
        return 0
    graphs = [model.graph, *(attribute.g for node in nodes for attribute in node.attribute)]
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    filters = {
        node.output[0]: stored[name].dims[0]
        for node in blocked
        for name in node.input[1:2]
        if name in stored and stored[name].dims
    }
    # Channels are padded to the next whole block, and no further.
    found = {8 for count in filters.values() if count % 16}
    for node in blocked:
        kept = [it.i for it in node.attribute if it.name == "channels"]
        found |= {16 for count in kept if filters.get(node.input[0], 0) - count >= 8}
    # To broadcast, a blocked tensor is reshaped to its real layout.
    results = {node.output[0] for node in blocked if node.op_type != "ReorderOutput"}
    for node in nodes:
        if node.op_type == "Reshape" and results.intersection(node.input[:1]):
            shapes = (array_from_onnx(stored[name]) for name in node.input[1:] if name in stored)
            found |= {int(shape[4]) for shape in shapes if shape.shape == (5,)}
    if not found and not any(node.op_type == "Conv" for node in blocked):
        return 8  # pools give the same result with either
    return found.pop() if found in ({8}, {16}) else 0


def _block(context: Context) -> int:
    if not context.channel_block:
        raise UnsupportedError(
            "the model's filters are laid out for the CPU that optimised it, and its shapes do not "
            "show whether in blocks of 8 or 16. Use the original model, or save it with "
            "graph_optimization_level = ORT_ENABLE_EXTENDED"
        )
    return context.channel_block


def _planar(x: Tensor, block: int) -> Tensor:
    require(x.rank == 4, f"{x.type} is not a batch of images")
    batch, channels, *space = x.shape
    real = x.reshape((batch, channels // block, *space, block))
    return real.transpose([0, 1, 4, 2, 3]).reshape(x.shape)


def _blocked(x: Tensor, block: int) -> Tensor:
    batch, channels, *space = x.shape
    split = x.reshape((batch, channels // block, block, *space))
    return split.transpose([0, 1, 3, 4, 2]).reshape(x.shape)


@converts(f"{_DOMAIN}.ReorderInput")
def reorder_input(context: Context, x: Tensor, *, channels_last: int = 0) -> Tensor:
    require(x.rank == 4, f"{x.type} is not a batch of images")
    x, block = x.transpose([0, 3, 1, 2]) if channels_last else x, _block(context)
    return _blocked(x.then(Pad((0,) * 4, (0, -x.shape[1] % block, 0, 0)), x.scalar(0)), block)


@converts(f"{_DOMAIN}.ReorderOutput")
def reorder_output(context: Context, x: Tensor, *, channels: int, channels_last: int = 0) -> Tensor:
    y = take_slice(_planar(x, _block(context)), 1, 0, channels)
    require(y.shape[1] == channels or not isinstance(y.shape[1], int), "it lacks those channels")
    return y.transpose([0, 2, 3, 1]) if channels_last else y


@converts(f"{_DOMAIN}.Conv")
def blocked_conv(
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
    """With less than a block of input channels, as in a first layer, x is not blocked."""
    require(w.rank == 4, f"{w.type} does not hold filters for images")
    block, (outputs, inputs, *window) = _block(context), w.shape
    inner = block if context.fixed(inputs, "number of channels") >= block else 1
    is_depthwise = inputs == 1 and passed_on(conv, geometry).get("group", 1) == outputs
    real = w.reshape((outputs // block, inputs // inner, *window, inner, block))
    y = fused_conv(
        context,
        _planar(x, block) if inner > 1 or is_depthwise else x,
        real.transpose([0, 5, 1, 4, 2, 3]).reshape(w.shape),
        bias,
        skip and _planar(skip, block),
        activation=activation,
        activation_params=activation_params,
        **geometry,
    )
    return _blocked(y, block)


def _on_planes(context: Context, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    return _blocked(function(_planar(x, _block(context))), _block(context))


def _global_pool(pool: Callable[[Context, Tensor], Tensor], context: Context, x: Tensor) -> Tensor:
    return _on_planes(context, x, partial(pool, context))


CONVERTERS[f"{_DOMAIN}.GlobalAveragePool"] = partial(_global_pool, pools.global_average_pool)
CONVERTERS[f"{_DOMAIN}.GlobalMaxPool"] = partial(_global_pool, pools.global_max_pool)


@converts(f"{_DOMAIN}.MaxPool")
def blocked_max_pool(
    context: Context, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **rest: Any
) -> Tensor:
    return _on_planes(context, x, partial(window_maximum, kernel_shape, rest))


@converts(f"{_DOMAIN}.AveragePool")
def blocked_average_pool(
    context: Context,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    **rest: Any,
) -> Tensor:
    return _on_planes(context, x, partial(whole_window_mean, count_include_pad, kernel_shape, rest))


@converts(f"{_DOMAIN}.Upsample")
def blocked_upsample(
    context: Context,
    x: Tensor,
    *,
    scales: Sequence[int],
    coordinate_transformation_mode: str = "asymmetric",
    mode: str = "nearest",
) -> Tensor:
    upsample = partial(
        resize,
        replace(context, opset=13),
        scales=constant(x.builder, np.array(scales, np.float32)),
        coordinate_transformation_mode=coordinate_transformation_mode,
        mode=mode,
        nearest_mode="floor",
    )
    return _on_planes(context, x, upsample)
