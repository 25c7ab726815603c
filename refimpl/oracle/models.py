"""The two accounts of rounding error: as random noise, and at its worst.

The rules for ops say how large each error can be, and a model decides what becomes of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from refimpl.interpreter.contract import Contract
from refimpl.ir.types import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    accumulator_dtype,
    as_dtype,
    float_info,
    is_float,
    is_half,
)
from refimpl.oracle.estimates import SIGMAS, Estimate, sample_dtype

#: The standard deviation of an error, over its limit. A rounding is uniform, but a function is
#: seldom near its stated worst.
ROUNDING, APPROXIMATION = 1 / math.sqrt(3), 1 / 5
#: How much of the noise is common to a whole tensor in the correlated-error model.
_COMMON = 0.3
#: The same where the samples hold bias, which must cover a function that is always at its worst.
_BIASED = 1.2
#: There, of a 16-bit rounding, the share that equal values have in common, and the rest.
_SHARED, _OWN = 0.6, 0.8
#: One ulp, in fixed point.
_TURN = 2**14


class Noise:
    """Uniform numbers of variance 1. Slices of one pool cost far less than fresh draws."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._pool: Array = np.empty(0, FLOAT32)
        self._own: Array = np.empty(0, np.int16)

    def draw(self, shape: tuple[int, ...]) -> Array:
        self._fill(math.prod(shape))
        return self._slice(self._pool, shape)

    def sign(self) -> float:
        return 1.0 if self.random.random() < 0.5 else -1.0

    def roundings(self, ulps: Array, deviation: Array, runs: int) -> Iterator[Array]:
        """For each run, the errors of rounding values that measure `ulps`, of size `deviation`.

        A share of each is the error of rounding to whole numbers that are shifted at random. As
        with real rounding, equal values get equal errors, values that crowd within one step get
        like errors, and scattered values independent ones. It is all done in 16-bit integers.
        """
        turns = np.abs(ulps)
        phase = np.asarray((turns - np.floor(turns)) * (_TURN - 1)).astype(np.int16)
        scale = np.copysign(deviation * np.float32(_SHARED * 12**0.5 / _TURN), ulps)
        shifts = (self.random.permutation(runs) + self.random.random()) / runs
        self._fill(ulps.size)
        if self._own.size != self._pool.size:  # less half a turn, which centres the sum
            own = np.rint(self._pool * (_OWN / _SHARED * _TURN / 12**0.5))
            self._own = (own - _TURN // 2).astype(np.int16)
        for shift in (shifts + 0.5) % 1:
            error = phase + np.int16(shift * (_TURN - 1))
            error &= _TURN - 1
            error += self._slice(self._own, ulps.shape)
            sample = error.astype(scale.dtype)
            sample *= scale
            yield sample

    def _fill(self, size: int) -> None:
        if self._pool.size < size + 4096:
            self._pool = (self.random.random(size + size // 4 + 8192, FLOAT32) - 0.5) * 12**0.5

    def _slice(self, pool: Array, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape)
        start = int(self.random.random() * (pool.size - size))
        return pool[start : start + size].reshape(shape)


@dataclass(frozen=True)
class ErrorModel:
    contract: Contract
    #: How many runs to simulate. With none, every error is taken at its worst.
    runs: int
    #: Whether to give up on the elements that the contract leaves open, such as a cast out of
    #: range. If not, they are expected to be as in the reference.
    is_lenient: bool
    #: Whether to allow for errors that do not average out, and for overflow on the way.
    is_correlated: bool
    #: Whether a zero whose sign is open has the one that it lacks in the reference.
    flips_zeros: bool = False
    #: A factor on the size of each rounding, which leaves room for another algorithm.
    safety_factor: float = 1.0
    #: A factor on the noise, which is taken out again at the end. With less, poles and curves
    #: are felt only nearer to each value, and so the bound is tighter.
    reach: float = 1.0
    #: Whether the samples hold the errors that many elements share, which tests of many need.
    has_bias: bool = False
    #: Whether a product takes the steps that may go either way in its operands for noise. That is
    #: too bold for one element, since a rare step is larger than its noise.
    steps_are_noise: bool = False
    #: Whether a rounding to 16 bits follows, beside which one to float32 is not worth simulating.
    is_rounded_next: bool = False
    #: In how many parts a sum may be taken, and the dtype in which those are then added.
    partial_sums: tuple[int, DType] = (1, FLOAT64)
    noise: Noise = field(default_factory=lambda: Noise(0), compare=False)

    @classmethod
    def quick(cls, contract: Contract) -> ErrorModel:
        return cls(contract, runs=8, is_lenient=False, is_correlated=False)

    @classmethod
    def lenient(cls, contract: Contract, flips_zeros: bool = False) -> ErrorModel:
        return cls(contract, runs=8, is_lenient=True, is_correlated=False, flips_zeros=flips_zeros)

    @classmethod
    def correlated(cls, contract: Contract) -> ErrorModel:
        return cls(contract, runs=32, is_lenient=True, is_correlated=True, noise=Noise(1))

    @classmethod
    def worst_case(cls, contract: Contract) -> ErrorModel:
        return cls(contract, runs=0, is_lenient=True, is_correlated=True)

    @property
    def is_worst_case(self) -> bool:
        return self.runs == 0

    def unit(self, dtype: DType) -> float:
        """The greatest relative error of one rounding."""
        # A float64 center was rounded as often as the candidate. A half may be rounded twice.
        factor = 2 if dtype == FLOAT64 else 1.001
        return float(float_info(dtype).eps) / 2 * factor * self.safety_factor

    def underflow(self, dtype: DType) -> float:
        """The error of a result too small for relative errors. Samples avoid slow subnormals."""
        least = float(float_info(dtype).smallest_subnormal) * self.safety_factor
        return (
            least if self.is_worst_case else max(least, float(np.finfo(sample_dtype(dtype)).tiny))
        )

    def accumulator(self, dtype: DType) -> DType:
        """The coarsest dtype in which a sum may be taken."""
        declared = self.contract.accumulator
        allowed = [accumulator_dtype(dtype), *([] if declared is None else [as_dtype(declared)])]
        return max(allowed, key=self.unit)

    def budget(self, function: str, dtype: DType) -> tuple[float, float]:
        """The relative and the absolute error that a transcendental may have."""
        ulps = self.contract.ulps
        if isinstance(ulps, Mapping):
            ulps = ulps.get(function, 2 if is_half(dtype) else 8)
        absolute = self.contract.absolute_ulps.get(function, 0)
        # In float64 the reference's own functions are off by up to 3 ulp.
        ulps = (ulps + 3) / 2 if dtype == FLOAT64 else max(ulps, 0.5)
        return 2 * ulps * self.unit(dtype), 2 * absolute * self.unit(accumulator_dtype(dtype))

    def perturbed(
        self, x: Estimate, limit: Array, spread: float, ulps: Array | None = None
    ) -> Estimate:
        """x with a new error of at most `limit`, whose standard deviation is `spread` of that.

        If it is a rounding, `ulps` is what decides it, measured in units in the last place.
        """
        if not x.is_finite:
            limit = np.where(np.isfinite(x.center), limit, 0)
        if self.is_worst_case:
            return x.loosened(limit)
        deviation = np.multiply(limit, spread * self.reach, dtype=sample_dtype(x.dtype))
        return _with_errors(x, self._errors(x, deviation, ulps))

    def _errors(self, x: Estimate, deviation: Array, ulps: Array | None) -> Iterator[Array]:
        draw = partial(self.noise.draw, x.shape)
        if ulps is not None:
            yield from self.noise.roundings(np.broadcast_to(ulps, x.shape), deviation, self.runs)
        elif self.has_bias:  # upwards in one run, and away from zero in the next
            deviations = deviation, np.copysign(deviation, x.as_factor)
            for run in range(self.runs):
                yield deviations[run % 2] * (draw() + _BIASED * self.noise.sign())
        else:
            for run in range(self.runs):
                noise = draw()
                if self.is_correlated:
                    direction = np.sign(x.as_factor) if run % 2 else 1
                    noise = noise + _COMMON * self.noise.draw(()) * direction
                yield deviation * noise

    def shifted(self, x: Estimate, error: Array) -> Estimate:
        """x, which may be off by just this much, so a few standard deviations are enough."""
        if self.is_worst_case:
            return x.loosened(error)
        deviation = (error * (self.reach / 3)).astype(sample_dtype(x.dtype))
        return _with_errors(x, (deviation * self.noise.sign() for _ in range(self.runs)))

    def rounded(
        self, x: Estimate, unit: float, spread: float = ROUNDING, term: Array | None = None
    ) -> Estimate:
        """x with a new relative error of at most `unit`. If x is a sum, `term` is its smaller term.

        The larger term is often a whole number of ulps, so all that add the same bias round alike.
        """
        if self.is_rounded_next and x.samples:
            return x
        size = np.asarray(np.abs(x.wide if self.is_worst_case else x.as_factor))
        if x.radius is not None:
            size = size + np.where(x.is_unknown, 0, x.radius)
        floor = self.underflow(x.dtype) * max(1, unit / self.unit(x.dtype) / 2)
        limit = np.maximum(size * unit, floor)
        ulps = None
        if spread == ROUNDING and self.runs:
            ulps = self._in_ulps(x.as_factor if term is None else term, x, x.dtype)
        if not size.all():
            limit = limit * ((x.center != 0) | (size != 0))
        return self.perturbed(x, limit, spread, ulps)

    def rounded_in_parts(self, x: Estimate, limit: Array, dtype: DType) -> Estimate:
        """x with the error of several roundings to `dtype`, of the parts that add up to it."""
        return self.perturbed(x, limit, ROUNDING, self._in_ulps(x.as_factor, x, dtype))

    def _in_ulps(self, amount: Array, x: Estimate, dtype: DType) -> Array | None:
        """`amount` over the gaps between the floats near x, if this model has a use for that."""
        if not (self.has_bias and self.runs and is_half(dtype)):
            return None
        limits = float_info(dtype)
        bits = np.asarray(x.as_factor).view(np.uint32) & np.uint32(0x7F800000)  # the exponent's
        least = max(float(limits.tiny), 2.0**-100)  # float32's subnormals are slow
        return np.asarray(amount / (np.maximum(bits.view(FLOAT32), least) * float(limits.eps)))

    def as_noise(self, x: Estimate) -> Estimate:
        """x with noise in place of its radius, if this model takes steps for noise."""
        if not self.steps_are_noise or x.radius is None:
            return x
        known = Estimate(x.dtype, x.center, x.samples)
        noisy = self.perturbed(known, np.where(x.is_unknown, 0, x.radius), 1 / 4)
        return noisy.unknown_where(x.is_unknown)

    def contested(self, x: Estimate, is_near_tie: Array) -> Estimate:
        """x, an extreme. Near a tie its noise may be another element's, so it must not cancel."""
        if not (self.is_correlated and x.samples):
            return x
        return self.perturbed(x, np.where(is_near_tie, x.noise, 0), 1 / SIGMAS)

    def flushed(self, x: Estimate) -> Estimate:
        """x, whose subnormals may be zero if the contract allows it."""
        return self.may_vanish(x, x.center != 0) if self.may_flush(x.dtype) else x

    def may_flush(self, dtype: DType) -> bool:
        """Hardware that flushes subnormals leaves those of float16 alone."""
        is_allowed = self.is_lenient and self.contract.flush_to_zero
        return is_allowed and is_float(dtype) and dtype != FLOAT16

    def may_vanish(self, x: Estimate, where: Array) -> Estimate:
        """x, which may be zero or a little more where it is near the least normal number."""
        tiny = 4 * float(float_info(x.dtype).tiny)
        is_tiny = (np.abs(x.wide) < tiny) & where
        if not is_tiny.any():
            return x
        return self.perturbed(
            Estimate(x.dtype, x.wide, x.samples, x.radius), is_tiny * tiny, ROUNDING
        )


def _with_errors(x: Estimate, errors: Iterator[Array]) -> Estimate:
    """x with one of these new arrays added to each sample."""
    samples = [np.asarray(error) for error in errors]
    for sample, earlier in zip(samples, x.samples, strict=False):
        sample += earlier
    return x.with_samples(samples)
