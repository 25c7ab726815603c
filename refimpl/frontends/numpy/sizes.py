"""What `x.shape` holds for an axis whose size is a symbol."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Number
from refimpl.ir.dims import Dim, Expr
from refimpl.ir.op import Check
from refimpl.ir.types import Shape
from refimpl.ops import sources
from refimpl.tensor import source


def _arithmetic(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size) and type(other) is not int:
            return getattr(Number, name)(self, other)
        return present(self.recording, getattr(self.dim, name)(as_size(other)))

    return method


def _comparison(name: str, decide: Callable[[Dim, Dim], bool | None]) -> Any:
    def method(self: Size, other: Any) -> Any:
        comparable = isinstance(other, Size) or type(other) is int
        verdict = decide(self.dim, as_size(other)) if comparable else None
        if verdict is None:
            return getattr(Number, name)(self, other)
        return verdict != (name == "__ne__")

    return method


class Size(Number):
    """A Python int that is a polynomial in the sizes, so it can be used in shapes and slices."""

    def __init__(self, recording: Recording, dim: Expr) -> None:
        super().__init__(recording, source(recording.builder, sources.Size(dim)), frozenset())
        self.dim = dim

    def __repr__(self) -> str:
        return f"<size {self.dim}>"

    def __neg__(self) -> Any:
        return self * -1

    __add__ = __iadd__ = _arithmetic("__add__")
    __sub__ = __isub__ = _arithmetic("__sub__")
    __mul__ = __imul__ = _arithmetic("__mul__")
    __floordiv__ = __ifloordiv__ = _arithmetic("__floordiv__")
    __mod__ = __imod__ = _arithmetic("__mod__")
    __radd__, __rsub__ = _arithmetic("__radd__"), _arithmetic("__rsub__")
    __rmul__, __rfloordiv__ = _arithmetic("__rmul__"), _arithmetic("__rfloordiv__")
    __eq__ = _comparison("__eq__", lambda a, b: Check(a, "==", b, "").verdict())
    __ne__ = _comparison("__ne__", lambda a, b: Check(a, "==", b, "").verdict())
    __le__ = _comparison("__le__", lambda a, b: Check(a, "<=", b, "").verdict())
    __lt__ = _comparison("__lt__", lambda a, b: Check(a + 1, "<=", b, "").verdict())
    __ge__ = _comparison("__ge__", lambda a, b: Check(b, "<=", a, "").verdict())
    __gt__ = _comparison("__gt__", lambda a, b: Check(b + 1, "<=", a, "").verdict())


def present(recording: Recording, dim: Dim) -> Any:
    """A size as the user's code sees it."""
    return Size(recording, dim) if isinstance(dim, Expr) else dim


def as_size(size: Any) -> Dim:
    return size.dim if isinstance(size, Size) else operator.index(size)


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_size, shape if np.iterable(shape) else [shape]))
