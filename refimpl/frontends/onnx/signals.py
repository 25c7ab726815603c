"""ONNX's signal ops. A complex number is a last axis of two.

A Fourier transform is computed in float64, and rounded once.
"""

from refimpl.composites.pairs import Pair
from refimpl.frontends.onnx.converters import Context, converts, dtype_from_onnx, scalar
from refimpl.frontends.shared.fourier import fft, irfft, resized, rfft
from refimpl.frontends.shared.shapes import concatenate, normal_axis, take_slice
from refimpl.ir.dims import Dim
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT64
from refimpl.ops.movement import Window
from refimpl.ops.pointwise import Floor
from refimpl.ops.sources import Iota
from refimpl.ops.transcendental import Expm1, Log1p
from refimpl.tensor import Tensor, maximum, source, where


def _size(context: Context, operand: Tensor, role: str) -> Dim:
    size: Dim = context.sizes(scalar(operand), role)[0]
    return size


def _column(like: Tensor, length: Dim) -> Tensor:
    return source(like.builder, Iota(length)).reshape((length, 1))


def _numbers(x: Tensor) -> Pair:
    """The complex numbers in x, each with a last axis of one."""
    require(x.shape[-1] in (1, 2), f"the last axis of {x.type} must be 1, or 2 if it is complex")
    parts = [take_slice(x, x.rank - 1, at, at + 1).astype(FLOAT64) for at in (0, 1)]
    return Pair(*parts) if x.shape[-1] == 2 else Pair.of(parts[0])


def _spectrum(x: Tensor, axis: int, onesided: int, inverse: int = 0) -> Tensor:
    numbers = _numbers(x)
    if onesided and x.shape[-1] == 1:
        return concatenate(rfft(numbers.real, axis).parts, -1)
    spectrum = concatenate(fft(numbers, axis, bool(inverse)).parts, -1)
    return take_slice(spectrum, axis, 0, x.shape[axis] // 2 + 1) if onesided else spectrum


@converts("DFT")
def dft(
    context: Context,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    default = -2 if context.opset >= 20 else 1
    along = normal_axis(default if axis is None else context.integer(axis, "axis"), x.rank)
    require(along < x.rank - 1, "the last axis holds the parts of a number, and not a signal")
    length = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    length = length if dft_length is None else _size(context, dft_length, "length")
    if inverse and onesided:
        result = irfft(_numbers(x), along, length)
    else:
        result = _spectrum(resized(x, along, length), along, onesided, inverse)
    return (result / length if inverse else result).astype(x.dtype)


@converts("STFT")
def stft(
    context: Context,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x.reshape((*x.shape, 1)) if x.rank == 2 else x  # as PyTorch exports a real signal
    step = context.integer(frame_step, "frame step")
    require(x.rank == 3 and step > 0, f"{x.type} cannot be cut into frames {step} apart")
    length = x.shape[1] if window is None else window.type.size
    length = length if frame_length is None else _size(context, frame_length, "frame length")
    frames = take_slice(x.then(Window(1, length)), 1, None, None, step).transpose([0, 1, 3, 2])
    if window is not None:
        frames = frames.astype(FLOAT64) * window.astype(FLOAT64).reshape((length, 1))
    return _spectrum(frames, 2, onesided).astype(x.dtype)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    context: Context,
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge: Tensor,
    upper_edge: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles with corners evenly spaced in log(1 + hertz / 700), and moved down to a bin."""
    bands, length = _size(context, num_mel_bins, "bands"), _size(context, dft_length, "length")
    low, high = ((scalar(x).astype(FLOAT64) / 700).then(Log1p()) for x in (lower_edge, upper_edge))
    steps = source(context.builder, Iota(bands + 2)).astype(FLOAT64)
    hertz = (low + steps * (high - low) / (bands + 2)).then(Expm1()) * 700
    corners = (hertz * (length + 1) / scalar(sample_rate).astype(FLOAT64)).then(Floor())
    left, peak, right = (take_slice(corners, 0, at, at + bands) for at in range(3))
    bins = _column(steps, length // 2 + 1).astype(FLOAT64)
    slope = where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return where(bins.equals(peak), 1, maximum(slope, 0)).astype(dtype_from_onnx(output_datatype))
