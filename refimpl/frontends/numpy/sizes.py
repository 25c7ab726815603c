"""What `x.shape` holds for an axis whose size is a symbol."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import Recording
from refimpl.ir.dims import Dim, Expr, maximum, product, symbols_in
from refimpl.ir.op import Check
from refimpl.ir.types import Shape
from refimpl.ops import sources
from refimpl.tensor import source

#: A higher power of a size may not fit in an int64.
_MAX_POWER = 3
_SIZE_LIMIT = 2**40


def _arithmetic(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size) and (type(other) is not int or abs(other) > _SIZE_LIMIT):
            return getattr(Number, name)(self, other)
        return _computed(self.recording, getattr(self.dim, name)(as_size(other)), name)

    return method


def _computed(recording: Recording, dim: Dim, name: str) -> Any:
    """A product of sizes is an int64 when the graph runs, where Python's int would not wrap."""
    if name.endswith(("mul__", "pow__")):
        for side in dim, -dim:
            recording.builder.emit_many(Check(side, "<=", 2**62, "a product of sizes is too large"))
    return present(recording, dim)


def _comparison(name: str, claim: Callable[[Dim, Dim], tuple[Dim, str, Dim]]) -> Any:
    def method(self: Size, other: Any) -> Any:
        comparable = isinstance(other, Size) or type(other) is int
        verdict = _decide(self.recording, *claim(self.dim, as_size(other))) if comparable else None
        if verdict is None:
            return getattr(Number, name)(self, other)
        return verdict != (name == "__ne__")

    return method


def _decide(recording: Recording, left: Dim, relation: str, right: Dim) -> bool | None:
    """Whether a claim holds for all sizes, or else for this call's, which a check then guards."""
    claim = Check(left, relation, right, "the function compared sizes")
    if (verdict := claim.verdict()) is not None or not recording.sizes:
        return verdict
    if (verdict := claim.with_sizes(recording.sizes).verdict()) is not None:
        excess = left - right if relation == "<=" else maximum(left - right, right - left)
        recording.builder.emit_many(claim if verdict else Check(1, "<=", excess, claim.message))
    return verdict


class Size(Number):
    """A Python int that is a polynomial in the sizes, so it can be used in shapes and slices."""

    def __init__(self, recording: Recording, dim: Expr) -> None:
        symbols = frozenset(symbols_in(dim))
        super().__init__(
            recording, source(recording.builder, sources.Size(dim)), symbols, _SIZE_LIMIT
        )
        self.dim = dim

    @property
    def description(self) -> str:
        return f"<size {self.dim}>"

    def require_nonzero(self) -> None:
        if (verdict := _decide(self.recording, self.dim, "==", 0)) is None:
            super().require_nonzero()
        elif verdict:
            raise ZeroDivisionError("division by zero")

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> Any:
        return bool(self != 0)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is not int or exponent > _MAX_POWER:
            return super().__pow__(exponent)
        if exponent < 0:
            return super().__pow__(float(exponent))
        return _computed(self.recording, product([self.dim] * exponent), "__pow__")

    __add__ = __iadd__ = _arithmetic("__add__")
    __sub__ = __isub__ = _arithmetic("__sub__")
    __mul__ = __imul__ = _arithmetic("__mul__")
    __floordiv__ = __ifloordiv__ = _arithmetic("__floordiv__")
    __mod__ = __imod__ = _arithmetic("__mod__")
    __radd__, __rsub__ = _arithmetic("__radd__"), _arithmetic("__rsub__")
    __rmul__, __rfloordiv__ = _arithmetic("__rmul__"), _arithmetic("__rfloordiv__")
    __eq__ = _comparison("__eq__", lambda a, b: (a, "==", b))
    __ne__ = _comparison("__ne__", lambda a, b: (a, "==", b))
    __le__ = _comparison("__le__", lambda a, b: (a, "<=", b))
    __lt__ = _comparison("__lt__", lambda a, b: (a + 1, "<=", b))
    __ge__ = _comparison("__ge__", lambda a, b: (b, "<=", a))
    __gt__ = _comparison("__gt__", lambda a, b: (b + 1, "<=", a))
    __hash__ = Number._in_python


def present(recording: Recording, dim: Dim) -> Any:
    """A size as the user's code sees it."""
    return Size(recording, dim) if isinstance(dim, Expr) else dim


def as_size(size: Any) -> Dim:
    return size.dim if isinstance(size, Size) else operator.index(size)


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_size, shape if np.iterable(shape) else [shape]))
