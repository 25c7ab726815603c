"""ONNX's convolution."""

from collections.abc import Sequence

from refimpl.composites.convolution import Conv
from refimpl.frontends.onnx.converters import Context, converts
from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.ir.op import require
from refimpl.ir.types import Shape
from refimpl.tensor import Tensor


def paddings(
    space: Shape,
    window: Shape,
    strides: Sequence[int],
    dilations: Sequence[int],
    auto_pad: str,
    pads: Sequence[int] | None,
) -> tuple[Shape, Shape]:
    """The padding before and after each spatial axis."""
    require(
        len(space) == len(window) == len(strides) == len(dilations),
        "its lists need one entry for each spatial axis",
    )
    require(min(strides, default=1) > 0, "a stride is not positive")
    if auto_pad in ("NOTSET", "VALID"):
        listed = tuple(pads or [0] * 2 * len(space))
        return listed[: len(space)], listed[len(space) :]
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"unknown auto_pad {auto_pad!r}")
    totals: list[Dim] = [
        dims.maximum((size - 1) // stride * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(space, window, strides, dilations, strict=True)
    ]
    less, more = tuple(it // 2 for it in totals), tuple(it - it // 2 for it in totals)
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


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
    ones = (1,) * (x.rank - 2)
    strides, dilations = tuple(strides) or ones, tuple(dilations) or ones
    before, after = paddings(x.shape[2:], w.shape[2:], strides, dilations, auto_pad, pads)
    result = x.then(Conv(strides, before, after, dilations, group), w)
    return result if bias is None else result + bias.reshape([result.shape[1], *ones])
