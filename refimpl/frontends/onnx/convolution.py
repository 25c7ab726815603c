"""ONNX's convolutions, and Col2Im, which adds windows back into an image."""

from collections.abc import Sequence
from functools import reduce

from refimpl.composites.convolution import Conv
from refimpl.composites.normalisation import along_channels
from refimpl.composites.pooling import MaxPool
from refimpl.composites.sliding import spans
from refimpl.frontends.onnx.converters import Context, converts
from refimpl.frontends.shared.sampling import weighted_taps
from refimpl.frontends.shared.shapes import positions_along, take_slice
from refimpl.frontends.shared.windows import transposed_conv
from refimpl.ir import dims
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import require
from refimpl.ir.types import Shape
from refimpl.ops.indexed import Scatter
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, source

Steps = tuple[int, ...]


def sliding(
    space: Shape,
    window: Shape,
    strides: Sequence[int],
    dilations: Sequence[int],
    auto_pad: str,
    pads: Sequence[int] | None,
) -> tuple[Steps, Shape, Shape, Steps]:
    """The strides, the padding before and after, and the dilations, with their defaults."""
    count = len(space)
    strides, dilations = tuple(strides) or (1,) * count, tuple(dilations) or (1,) * count
    listed = tuple(pads or [0] * 2 * count)
    require(
        count == len(window) == len(strides) == len(dilations) == len(listed) / 2,
        "its lists need one entry for each spatial axis",
    )
    require(min(strides, default=1) > 0, "a stride is not positive")
    if auto_pad in ("NOTSET", "VALID"):
        return strides, listed[:count], listed[count:], dilations
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"unknown auto_pad {auto_pad!r}")
    totals = [
        dims.maximum((size - 1) // stride * stride + span - size, 0)
        for size, span, stride in zip(space, spans(window, dilations), strides, strict=True)
    ]
    return strides, *_halves(totals, auto_pad), dilations


def _halves(totals: Sequence[Dim], auto_pad: str) -> tuple[Shape, Shape]:
    less, more = (
        tuple(total // 2 for total in totals),
        tuple(total - total // 2 for total in totals),
    )
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + along_channels(bias.reshape(x.shape[1:2]), x)


@converts("Conv")
def conv(
    _: Context,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] | None = None,
    strides: Sequence[int] = (),
) -> Tensor:
    geometry = sliding(x.shape[2:], w.shape[2:], strides, dilations, auto_pad, pads)
    return _biased(x.then(Conv(*geometry, group), w), bias)


@converts("ConvTranspose")
def conv_transpose(
    _: Context,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    space, window = x.shape[2:], w.shape[2:]
    strides, before, after, dilations = sliding(space, window, strides, dilations, auto_pad, pads)
    extra = output_padding or [0] * len(space)
    fits = len(extra) == len(space) and len(output_shape) in (0, len(space), x.rank)
    require(fits, "its lists need one entry for each spatial axis")
    if output_shape or auto_pad.startswith("SAME"):
        scaled = [size * stride for size, stride in zip(space, strides, strict=True)]
        wanted: Sequence[Dim] = output_shape[-len(space) :] or scaled
        axes = zip(scaled, strides, spans(window, dilations), extra, wanted, strict=True)
        totals = [size - stride + span + more - goal for size, stride, span, more, goal in axes]
        before = _halves([dims.maximum(total, 0) for total in totals], auto_pad)[0]
        after = tuple(total - front for total, front in zip(totals, before, strict=True))
    after = tuple(cut - more for cut, more in zip(after, extra, strict=True))
    return _biased(transposed_conv(x, w, strides, before, after, dilations, group), bias)


def _tap_positions(x: Tensor, axis: int, op: Conv, window: Shape) -> Tensor:
    """Along a spatial axis, where each tap is at each place of the window: [*window, *places]."""
    grid = x.scalar(0).broadcast_to(window + op.places(x.type, window))
    taps, places = positions_along(grid, axis), positions_along(grid, len(window) + axis)
    positions = taps * op.dilations[axis] + places * op.strides[axis] - op.before[axis]
    return positions.broadcast_to(grid.shape)


@converts("DeformConv")
def deformable_conv(
    _: Context,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Each tap is read at its own offset. What remains is a convolution with a window of one."""
    op = Conv(*sliding(x.shape[2:], w.shape[2:], strides, dilations, "NOTSET", pads), group)
    require(offset_group > 0, "offset_group must be positive")
    batch, filters, *places = shape = op.infer(x.type, w.type).shape
    rows, taps, points = batch * offset_group, product(w.shape[2:]), product(places)
    offset = offset.widened()
    offset = offset.reshape((rows, taps, len(places), points))
    positions = [
        take_slice(offset, 2, axis, axis + 1).reshape((rows, taps, points))
        + _tap_positions(x, axis, op, w.shape[2:]).reshape((taps, points)).astype(offset.dtype)
        for axis in range(len(places))
    ]
    images = x.reshape((rows, x.shape[1] // offset_group, *x.shape[2:]))
    terms = weighted_taps(
        images, positions_along(offset, 0).without_axes([2]), positions, "linear", "zeros"
    )
    read = reduce(Tensor.__add__, terms).astype(x.dtype)
    if mask is not None:
        read = read * mask.reshape((rows, taps, points))
    columns = read.transpose([1, 0, 2, 3]).reshape((batch, x.shape[1] * taps, points))
    flat = w.reshape((filters, w.shape[1] * taps, 1))
    return _biased(columns.then(Conv((1,), (0,), (0,), (1,), group), flat).reshape(shape), bias)


@converts("Col2Im")
def columns_to_image(
    context: Context,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    space = tuple(context.sizes(image_shape, "image shape"))
    window = tuple(context.sizes(block_shape, "block shape"))
    require(x.rank == 3 and 0 not in window, f"{x.type} does not hold blocks of {list(window)}")
    pool = MaxPool(*sliding(space, window, strides, dilations, "NOTSET", pads), window)
    # The windows of an image of positions say where to add. Padding goes to one spare element.
    size, channels = product(space), x.shape[1] // product(window)
    targets = pool.windows(source(x.builder, Iota(size)).reshape((1, 1, *space)), window, -1)
    targets = targets.reshape((x.shape[2], product(window))).transpose([1, 0])
    updates = x.reshape((x.shape[0], channels, *targets.shape))
    image = x.scalar(0).broadcast_to((x.shape[0], channels, size + 1))
    image = take_slice(image.then(Scatter(2, "add"), updates, targets), 2, 0, size)
    return image.reshape((x.shape[0], channels, *space))
