"""Tests of many elements at once. Rounding errors have no common direction, and most bugs do.

The errors of a block (the whole tensor, a row, a column, a tile) are regressed on the expected
values, and on a constant, and their size is measured. Each statistic is also taken of the samples
of noise, which shows how much of it the errors that elements share can explain.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from refimpl.ir.types import FLOAT32, FLOAT64, Array
from refimpl.oracle.boxes import Box, Shape, slices_of
from refimpl.oracle.estimates import SIGMAS, Estimate, widen

#: The bound on a sum of many errors, in its standard deviations. Its tails are lighter than one's.
_SIGMAS_OF_A_SUM = 6
#: The bias that any element may have, in its standard deviations. Where the samples hold no bias,
#: this must cover a function that is always off by its whole budget.
_BIAS_BEYOND_SAMPLES, _BIAS = 0.15, 5
#: The root mean square of many errors, over that of their noise, which another algorithm may have.
_SPREAD = 2
_TILE, FEWEST_ELEMENTS = 16, 8


@dataclass(frozen=True)
class Pattern:
    box: Box
    #: What its errors have in common, in words.
    description: str
    #: The statistic over its bound.
    ratio: float


class Residuals:
    """A result's errors, each in its own standard deviations, so that a wide bound hides none."""

    def __init__(self, got: Array, estimate: Estimate, has_bias: bool) -> None:
        self._estimate, self.shape = estimate, got.shape
        scale, errors = SIGMAS / estimate.bound, widen(got) - estimate.wide
        self._counts = np.asarray(np.isfinite(errors * scale) & (scale > 0))
        self._scale, self._unscaled = self._kept(scale), self._kept(errors)
        self._errors = np.clip(self._unscaled * self._scale, -SIGMAS, SIGMAS)
        self._signal = np.clip(self._kept(estimate.wide) * self._scale, -1e17, 1e17)
        #: How far each error may lean in any direction.
        self._bias = self._counts * (_BIAS_BEYOND_SAMPLES if has_bias else _BIAS)
        if estimate.radius is not None:
            self._bias = self._bias + self._kept(estimate.radius) * self._scale

    def _kept(self, array: Array) -> Array:
        """With zeros for the elements that are exact, unknown or not finite."""
        return np.asarray(array) if self._counts.all() else np.where(self._counts, array, 0)

    def pattern(self) -> Pattern | None:
        """The first that rounding cannot explain, in the largest blocks that show one."""
        if (np.abs(self._errors) <= self._bias).all():
            return None
        regressions = {
            "scale": _Regression(self, self._signal),
            "offset": _Regression(self, widen(self._counts)),
        }
        excess = np.maximum(np.abs(self._errors) - self._bias, 0) ** 2
        for block in _blocks(self.shape):
            counts = _sums(self._counts, block)
            ratios = {kind: regression.ratios(block) for kind, regression in regressions.items()}
            ratios["spread"] = self._spread(excess, counts, block)
            for kind, ratio in ratios.items():
                ratio = np.where(counts >= FEWEST_ELEMENTS, np.nan_to_num(ratio), 0)
                if ratio.max() > 1:
                    index = np.unravel_index(ratio.argmax(), ratio.shape)
                    axes = zip(self.shape, index, block, strict=True)
                    box = tuple(range(size)[at * step :][:step] for size, at, step in axes)
                    return Pattern(box, self._described(kind, box), float(ratio.max()))
        return None

    def power(self) -> float:
        """The least e for which these results, times 1 + e or 1 - e, would have a pattern."""
        regression = _Regression(self, self._signal)
        reach = regression.limits(self.shape) + np.abs(_sums(regression.terms, self.shape))
        norm = _sums(regression.squares, self.shape).item()
        return reach.item() / norm if norm else math.inf

    @cached_property
    def samples(self) -> list[Array]:
        """Scaled as the errors are."""
        scale = self._scale.astype(self._estimate.samples[0].dtype)
        scale = scale if np.isfinite(scale).all() else self._scale
        return [np.asarray(self._kept(it) * scale, FLOAT32) for it in self._estimate.samples]

    def _spread(self, squares: Array, counts: Array, block: Shape) -> Array:
        size = np.sqrt(_sums(squares, block) / counts)
        scatter = 1 / np.sqrt(counts)
        if (size > _SPREAD + SIGMAS * scatter).any():
            # Two runs are as alike as a few independent errors would leave them.
            products = (_sums(a * b, block) / counts for a, b in pairwise(self.samples[:9]))
            scatter = np.maximum(scatter, np.sqrt(np.mean(np.square(list(products)), 0)))
        return np.asarray(size / (_SPREAD + SIGMAS * scatter))

    def _described(self, kind: str, box: Box) -> str:
        key = slices_of(box)
        scale, signal = self._scale[key], self._signal[key]
        errors = self._unscaled[key] * scale
        if kind == "scale":
            slope = np.sum(errors * signal) / np.sum(signal**2)
            return f"is too {'large' if slope > 0 else 'small'} by {abs(slope):.2g} of its size"
        if kind == "offset":
            offset = errors.sum() / scale.sum()
            return f"is too {'high' if offset > 0 else 'low'} by about {abs(offset):.2g}"
        size = math.sqrt(np.sum(errors**2) / self._counts[key].sum())
        return f"has errors of {size:.2g} times the size of rounding's"


class _Regression:
    """The sum of the errors times `weights`, in each block."""

    def __init__(self, residuals: Residuals, weights: Array) -> None:
        self._residuals, self._weights = residuals, weights
        self.terms, self.squares = weights * residuals._errors, weights * weights
        self._bias = np.abs(weights) * residuals._bias

    def ratios(self, block: Shape) -> Array:
        """Each sum over its limit, or some number up to 1 if all are within theirs."""
        sums = np.abs(_sums(self.terms, block))
        least = _SIGMAS_OF_A_SUM * np.sqrt(_sums(self.squares, block)) + _sums(self._bias, block)
        return np.asarray(sums / (self.limits(block) if (sums > least).any() else least))

    def limits(self, block: Shape) -> Array:
        weights, samples = self._weights.astype(FLOAT32), self._residuals.samples
        variance = np.mean([_sums(weights * sample, block) ** 2 for sample in samples], 0)
        independent = _sums(self.squares, block)
        # A few samples may be small by luck, but not those of every block.
        inflation = np.mean(variance / np.where(independent > 0, independent, 1))
        variance = np.maximum(variance, independent * max(inflation, 1))
        return np.asarray(_SIGMAS_OF_A_SUM * np.sqrt(variance) + _sums(self._bias, block))


def _blocks(shape: Shape) -> Iterator[Shape]:
    """The whole, the slices across each axis, the matrices, the rows, and square tiles."""
    rank = len(shape)
    blocks = [shape, *((*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(rank))]
    for last in shape[-2:], shape[-1:], tuple(min(size, _TILE) for size in shape[-2:]):
        blocks.append((1,) * (rank - len(last)) + last)
    return (block for block in dict.fromkeys(blocks) if math.prod(block) >= FEWEST_ELEMENTS)


def _sums(array: Array, block: Shape) -> Array:
    """Of each block. The last along an axis may be short."""
    axes = tuple(axis for axis, size in enumerate(array.shape) if block[axis] == size)
    array = array.sum(axes, FLOAT64, keepdims=True) if axes else array
    for axis, size in enumerate(array.shape):
        if 1 < block[axis] < size:
            array = np.add.reduceat(array, range(0, size, block[axis]), axis, FLOAT64)
    return widen(array)
