"""How error passes through a Fourier transform, whichever fast algorithm computes it."""

import math

import numpy as np

from refimpl.composites.fourier import Fft
from refimpl.ir.types import Array, float_info
from refimpl.oracle.estimates import Estimate, errors_by_run, radii, sample_dtype
from refimpl.oracle.models import ROUNDING, ErrorModel

#: For each halving of the length: those of a twiddle factor, of a product with it, and of a sum.
_ROUNDINGS_PER_LEVEL = 6


def transformed(model: ErrorModel, op: Fft, real: Estimate, imag: Estimate) -> list[Estimate]:
    """The transform is linear, so the operands' noise goes through it as they do.

    Its own error is bounded in norm, and not for each element: a rounding next to a strong
    frequency may land on a weak one, and on which depends on the algorithm.
    """
    dtype, length = real.dtype, real.shape[op.axis]
    if length == 1 or not real.center.size:
        return [real, imag]

    def transform(x: Array, y: Array) -> Array:
        return np.fft.fft(x + 1j * y, axis=op.axis)

    def total(x: Array) -> Array:
        return np.broadcast_to(x.sum(op.axis, keepdims=True), real.shape)

    center = transform(real.wide, imag.wide)
    noise = [transform(*errors) for errors in errors_by_run([real, imag])]
    radius = total(np.hypot(*radii([real, imag])))
    magnitude = total(np.hypot(real.wide, imag.wide)) + radius
    roundings = _ROUNDINGS_PER_LEVEL * math.log2(length)
    if model.is_worst_case:
        limit = model.unit(dtype) * roundings * magnitude
    else:
        strongest = np.abs(center).max(op.axis, keepdims=True)
        limit = model.unit(dtype) * math.sqrt(roundings) * strongest
    lost = float(float_info(dtype).tiny) if model.may_flush(dtype) else model.underflow(dtype)
    limit = np.where(magnitude == 0, 0, limit + length * lost)
    # Which elements an infinity or a NaN reaches, and as which, depends on the algorithm too.
    may_overflow = ~(2 * magnitude < float(float_info(dtype).max))

    def estimate(part: str) -> Estimate:
        samples = tuple(getattr(it, part).astype(sample_dtype(dtype)) for it in noise)
        carried = Estimate(dtype, getattr(center, part), samples).loosened(radius)
        return model.perturbed(carried, limit, ROUNDING).unknown_where(may_overflow)

    return [estimate("real"), estimate("imag")]
