"""ONNX's ops that read an image between its pixels."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce

from refimpl.frontends.onnx import data_shapes
from refimpl.frontends.onnx.converters import Context, converts
from refimpl.frontends.shared import sampling
from refimpl.frontends.shared.data_sizes import bind_sizes
from refimpl.frontends.shared.sampling import Resampling, as_ratio
from refimpl.frontends.shared.shapes import normal_axes, take_slice
from refimpl.ir.dims import Dim
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT32, FLOAT64, INT64, is_float
from refimpl.ops.pointwise import Ceil
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, maximum, minimum, source, where

#: The new size of an axis, and its scale if that is not the ratio of the sizes.
Target = tuple[Dim, float | None]


def _scaled(old: Sequence[Dim], scales: Sequence[float]) -> list[Target]:
    require(len(scales) == len(old), f"it needs {len(old)} scales, not {len(scales)}")
    pairs = zip(old, map(as_ratio, scales), strict=True)
    return [(size * ratio.numerator // ratio.denominator, float(ratio)) for size, ratio in pairs]


def _sized(context: Context, old: Sequence[Dim], wanted: Tensor, policy: str) -> list[Target]:
    if policy == "stretch":
        new = data_shapes.sizes(context, wanted, "sizes")
    else:
        new = context.sizes(wanted, "sizes")
    require(len(new) == len(old), f"it needs {len(old)} sizes, not {len(new)}")
    if policy == "stretch":
        return [(size, None) for size in new]
    require(policy in ("not_larger", "not_smaller"), f"unknown aspect ratio policy {policy!r}")
    before, after = ([context.fixed(size, "sizes") for size in sizes] for sizes in (old, new))
    require(0 not in before, "an empty image has no aspect ratio")
    ratio = (min if policy == "not_larger" else max)(map(Fraction, after, before))
    return [(int(ratio * size + Fraction(1, 2)), float(ratio)) for size in before]


@converts("Upsample")
def upsample(
    context: Context, x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest"
) -> Tensor:
    listed = (
        scales if isinstance(scales, list) else context.constant(scales, "scales").ravel().tolist()
    )
    result = x if mode == "nearest" else _as_float(x)
    for axis, (size, scale) in enumerate(_scaled(x.shape, listed)):
        method = Resampling(mode.removeprefix("bi"), "ceil" if listed[axis] < 1 else "floor")
        result = method.resize(result, axis, size, "asymmetric", scale)
    return result.astype(x.dtype)


def _as_float(x: Tensor, is_linear: bool = True) -> Tensor:
    """ONNX does not say how integers round. ONNX Runtime truncates what float32 gives."""
    require(is_float(x.dtype) or is_linear, f"{x.dtype} can only be interpolated linearly")
    return x.widened() if is_float(x.dtype) else x.astype(FLOAT32)


@converts("Resize")
def resize(
    context: Context,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if context.opset < 11 and roi is not None:  # then the scales came second
        return upsample(context, x, roi, mode=mode)
    chosen = normal_axes(axes, x.rank)
    old = [x.shape[axis] for axis in chosen]
    if sizes is not None and sizes.type.size != 0:
        targets = _sized(context, old, sizes, keep_aspect_ratio_policy)
    else:
        listed = [] if scales is None else context.constant(scales, "scales").ravel().tolist()
        targets = _scaled(old, listed)
    method = Resampling(mode, nearest_mode, cubic_coeff_a, bool(exclude_outside), bool(antialias))
    result = x if mode == "nearest" else _as_float(x, mode == "linear" and not antialias)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        box = dict(zip(chosen, targets, strict=True))
        return _cropped(result, roi, box, method, extrapolation_value).astype(x.dtype)
    for axis, (size, scale) in zip(chosen, targets, strict=True):
        result = method.resize(result, axis, size, coordinate_transformation_mode, scale)
    return result.astype(x.dtype)


def _cropped(
    x: Tensor, roi: Tensor | None, targets: dict[int, Target], method: Resampling, fill: float
) -> Tensor:
    """The part of x between two corners, which are fractions of each axis, at a new size."""
    corners = x.scalar(0) if roi is None else roi.astype(FLOAT64)
    require(corners.shape == (2 * len(targets),), "roi needs a start and an end for each axis")
    inside = corners.scalar(0).equals(0)
    for number, (axis, (size, scale)) in enumerate(targets.items()):
        start, end = (take_slice(corners, 0, at, at + 1) for at in (number, number + len(targets)))
        last, steps = corners.scalar(x.shape[axis] - 1), source(x.builder, Iota(size))
        spread = start * last + steps.astype(FLOAT64) * (end - start) * last / (size - 1)
        positions = where(last.scalar(size) > 1, spread, (start + end) / 2 * last)
        within = (positions >= 0) & (positions <= last)
        inside = inside & within.reshape((size,) + (1,) * (x.rank - axis - 1))
        x = method.at(x, axis, positions, scale)
    return where(inside, x, fill)


@converts("GridSample")
def grid_sample(
    _: Context,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    return sampling.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


@converts("RoiAlign")
def roi_align(
    context: Context,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Tensor:
    """Samples are laid out as [channel, box, bin row, bin column, sample row, sample column]."""
    require(x.rank == 4 and rois.shape[1:] == (4,), f"{rois.type} are not boxes in {x.type}")
    require(mode in ("avg", "max"), f"unknown mode {mode!r}")
    is_centred = context.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    column = (rois.shape[0], 1, 1, 1, 1)
    corners = rois.widened() * spatial_scale - 0.5 * is_centred
    left, top, right, bottom = (
        take_slice(corners, 1, at, at + 1).reshape(column) for at in range(4)
    )
    positions, taken, inside = [], [], []
    for axis, start, end, bins in (1, top, bottom, output_height), (2, left, right, output_width):
        extent, size = end - start if is_centred else maximum(end - start, 1), x.shape[axis + 1]
        at, is_taken = _samples(start, extent / bins, axis, bins, sampling_ratio)
        positions.append(minimum(maximum(at, 0), size - 1))
        taken.append(is_taken)
        inside.append((at >= -1) & (at <= size))
    terms = sampling.weighted_taps(x, batch_indices.reshape(column), positions, "linear", "border")
    # The specification's tests take the largest weighted tap, and not the largest sample.
    samples = reduce(Tensor.__add__ if mode == "avg" else maximum, terms)
    samples, counted = where(inside[0] & inside[1], samples, 0), taken[0] & taken[1]
    count = counted.astype(samples.dtype).reduce("add", [3, 4])
    if mode == "avg":
        pooled = where(counted, samples, 0).reduce("add", [4, 5]) / count
    else:
        pooled = where(counted, samples, float("-inf")).reduce("max", [4, 5])
    return where(count > 0, pooled, 0).without_axes([4, 5]).transpose([1, 0, 2, 3]).astype(x.dtype)


def _samples(
    start: Tensor, step: Tensor, axis: int, bins: int, ratio: int
) -> tuple[Tensor, Tensor]:
    """Evenly spaced positions in bins of length `step`, and which of them each box takes."""

    def counting(length: Dim, along: int) -> Tensor:
        shape = (length if at == along else 1 for at in range(start.rank))
        return source(start.builder, Iota(length)).astype(start.dtype).reshape(shape)

    most: Dim = ratio
    count = start.scalar(ratio).broadcast_to(start.shape)
    if ratio <= 0:  # one sample for each pixel, so the largest box sets a size
        count = step.then(Ceil())
        (most,) = bind_sizes([maximum(count.astype(INT64).reduce("max", [0]), 1).reshape(())])
    sample = counting(most, axis + 2)
    return start + counting(bins, axis) * step + (sample + 0.5) * step / count, sample < count
