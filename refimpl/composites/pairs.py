"""Complex numbers as pairs of real tensors, so that the IR and the back ends stay real."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl import tensor
from refimpl.tensor import Tensor, constant


@dataclass(frozen=True, eq=False)
class Pair:
    """A complex tensor under construction. It broadcasts, and never promotes, as `Tensor` does."""

    real: Tensor
    imag: Tensor

    @classmethod
    def of(cls, real: Tensor) -> Pair:
        return cls(real, real.scalar(0).broadcast_to(real.shape))

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.real, self.imag

    def constant(self, numbers: Any) -> Pair:
        """Complex `numbers`, in this pair's precision."""
        parts = (np.asarray(part, self.real.dtype) for part in (np.real(numbers), np.imag(numbers)))
        return Pair(*(constant(self.real.builder, part) for part in parts))

    def map(self, function: Callable[..., Tensor], *args: Any) -> Pair:
        """`function(part, *args)` for each part."""
        return Pair(function(self.real, *args), function(self.imag, *args))

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Pair:
        return Pair(-self.real, -self.imag)

    def __mul__(self, other: Pair) -> Pair:
        return self.product(other, Tensor.__mul__)

    def product(self, other: Pair, times: Callable[[Tensor, Tensor], Tensor]) -> Pair:
        """Any bilinear function of real tensors, extended to complex ones."""
        (a, b), (c, d) = self.parts, other.parts
        return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))

    def scaled(self, factor: Tensor | float) -> Pair:
        return self.map(Tensor.__mul__, factor)

    def conjugate(self) -> Pair:
        return Pair(self.real, -self.imag)

    def times_i(self) -> Pair:
        return Pair(-self.imag, self.real)

    def over_i(self) -> Pair:
        return Pair(self.imag, -self.real)

    def swapped(self) -> Pair:
        return Pair(self.imag, self.real)

    def equals(self, other: Pair) -> Tensor:
        return self.real.equals(other.real) & self.imag.equals(other.imag)


def select(condition: Tensor, x: Pair, y: Pair) -> Pair:
    return Pair(tensor.where(condition, x.real, y.real), tensor.where(condition, x.imag, y.imag))
