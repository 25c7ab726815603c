"""Ints that are sizes: what `x.shape` holds for a symbol, a loop's counter, a slice's bound."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from refimpl import tensor
from refimpl.frontends.numpy.numbers import ANY_INT, ARGUMENT_LIMIT, Number
from refimpl.frontends.numpy.recording import FROM_DATA, PrefersValueError, Recording, Unknowns
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.shared.data_sizes import bind_positions, bind_sizes
from refimpl.ir.dims import Dim, Expr, maximum, product, symbols_in, terms
from refimpl.ir.graph import Value
from refimpl.ir.op import Check
from refimpl.ir.ranges import UP, Ranges
from refimpl.ir.types import INT64, Shape
from refimpl.ops import sources
from refimpl.tensor import Tensor, source

#: A higher power of a size may not fit in an int64.
_MAX_POWER = 3
_SIZE_LIMIT = 2**40


def _arithmetic(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        recording, dim = self.recording, polynomial_of(other)
        if dim is None or (isinstance(dim, int) and abs(dim) > _SIZE_LIMIT):
            return getattr(Number, name)(self, other)
        if name.endswith(("div__", "mod__")):
            divisor = self if name.startswith("__r") else present(recording, dim)
            if isinstance(divisor, Size):
                divisor.require_nonzero()
            elif divisor == 0:
                raise ZeroDivisionError("division by zero")
        result = _computed(recording, getattr(self.dim, name)(dim), name)
        return getattr(Number, name)(self, other) if result is None else result

    return method


def _computed(recording: Recording, dim: Dim, name: str) -> Any:
    """A product of sizes is an int64 when the graph runs, where Python's int would not wrap.

    Inside a kernel not even its check could tell, so there this gives None unless the product fits.
    """
    if name.endswith(("mul__", "pow__")):
        if recording.scopes:
            if _magnitude(recording, dim) >= ANY_INT:
                return None
            for symbol in symbols_in(dim):
                require_at_most(
                    recording, symbol.expr, ARGUMENT_LIMIT, "a size is too large to multiply"
                )
        else:
            for side in dim, -dim:
                require_at_most(recording, side, 2**62, "a product of sizes is too large")
    return present(recording, dim)


def _magnitude(recording: Recording, dim: Dim) -> float:
    """A bound on `abs(dim)`, if no size is past `ARGUMENT_LIMIT`."""
    ranges = Ranges()
    for symbol in symbols_in(dim):
        largest = recording.ranges.bound(symbol.expr, UP)
        is_small = isinstance(largest, int) and largest < ARGUMENT_LIMIT
        ranges = ranges.with_limit(symbol, largest if is_small else ARGUMENT_LIMIT)
    ends = ranges.bound(dim, UP), ranges.bound(-dim, UP)
    return max(end if isinstance(end, int) else math.inf for end in ends)


def require_at_most(
    recording: Recording, low: Dim, high: Dim, message: str, error: str = ""
) -> None:
    """A check that `low <= high`, unless the ranges of the loops around it prove that."""
    if not recording.ranges.proves(high - low):
        recording.builder.emit_many(Check(low, "<=", high, message, error))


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
    if all(map(recording.ranges.proves, claim.slacks)):
        return True
    if any(recording.ranges.proves(-1 - slack) for slack in claim.slacks):
        return False
    if not recording.sizes.keys() >= set(claim.symbols()):
        return None
    if (verdict := claim.with_sizes(recording.sizes).verdict()) is not None:
        excess = left - right if relation == "<=" else maximum(left - right, right - left)
        recording.builder.emit_many(claim if verdict else Check(1, "<=", excess, claim.message))
    return verdict


class Size(Number):
    """A Python int that is a polynomial in the sizes, so it can be used in shapes and slices."""

    def __init__(self, recording: Recording, dim: Expr) -> None:
        origins = (recording.unknowns_of.get(symbol, [symbol]) for symbol in symbols_in(dim))
        is_linear = all(len(factors) < 2 and abs(scale) < 256 for factors, scale in terms(dim))
        limit = _SIZE_LIMIT if is_linear else min(_magnitude(recording, dim), ANY_INT)
        tensor = source(recording.builder, sources.Size(dim))
        super().__init__(recording, tensor, frozenset[Any]().union(*origins), int(limit))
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
        power = _computed(self.recording, product([self.dim] * exponent), "__pow__")
        return super().__pow__(exponent) if power is None else power

    __add__ = __iadd__ = _arithmetic("__add__")
    __sub__ = __isub__ = _arithmetic("__sub__")
    __mul__ = __imul__ = _arithmetic("__mul__")
    __floordiv__ = __ifloordiv__ = _arithmetic("__floordiv__")
    __mod__ = __imod__ = _arithmetic("__mod__")
    __radd__, __rsub__ = _arithmetic("__radd__"), _arithmetic("__rsub__")
    __rmul__, __rfloordiv__ = _arithmetic("__rmul__"), _arithmetic("__rfloordiv__")
    __rmod__ = _arithmetic("__rmod__")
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
    """An int argument is compiled in until it changes, since fixed sizes give better code."""
    if isinstance(size, Size):
        return size.dim
    if not is_traced_int(size):
        return operator.index(size)
    if isinstance(size, Number):
        prefer_value(size)
        if (dim := polynomial_of(size)) is not None:
            if size.recording.is_speculative and any(scale < 0 for key, scale in terms(dim) if key):
                size.needs_value("a size that may be negative")  # such as a reshape's -1
            return dim
        if (
            not size.unknowns >= FROM_DATA
            and size.recording.is_speculative
            and not size.recording.int_arguments
        ):
            return operator.index(size)
    return bind(size, "size", lambda x: x)


def prefer_value(number: Number) -> None:
    if number.unknowns and number.unknowns <= number.recording.steady:
        number.recording.refuse(PrefersValueError("its value is wanted", number.unknowns))


def is_traced_int(value: Any) -> bool:
    if not issubclass(type(value), Tracer) or len(value.parts) > 1 or value.type.rank:
        return False
    classes = value.form.classes if value.is_union else [value.type.dtype]
    return all(np.dtype(kind).kind in "iu" for kind in classes)


def as_int64(integer: Any) -> Tensor:
    x: Tensor = integer.payload if integer.is_union else integer.tensor
    # Or the largest would wrap, and count from the end.
    return (tensor.minimum(x, ANY_INT - 1) if x.dtype == np.uint64 else x).astype(INT64)


def bind(integer: Any, purpose: Hashable, prepare: Callable[[Tensor], Tensor]) -> Dim:
    """A size with the value of `prepare(integer)`. The same request gives the same size."""
    recording = integer.recording
    key = integer.view_of_memory.read().value, purpose
    tables = [recording.bound_sizes, *(scope.sizes for scope in recording.scopes)]
    if (known := next((table[key] for table in tables if key in table), None)) is not None:
        return known
    (size,) = bind_sizes([prepare(as_int64(integer))])
    note_unknowns(recording, size, integer.unknowns if isinstance(integer, Number) else FROM_DATA)
    if recording.builder.depth == len(recording.scopes):  # else it is in a region of `cond`'s kind
        tables[-1][key] = size
    return size


def note_unknowns(recording: Recording, size: Dim, unknowns: Unknowns) -> None:
    recording.unknowns_of |= dict.fromkeys(symbols_in(size), unknowns)


def polynomial_of(number: Any) -> Dim | None:
    """A Python int as a size, if it is made of sizes and arguments by sums and multiples."""
    if isinstance(number, Size) or type(number) is int:
        return as_size(number)
    if not isinstance(number, Number) or number.__class__ is not int or number.limit >= ANY_INT:
        return None
    recording = number.recording
    if number.unknowns >= FROM_DATA or recording.builder.depth != len(recording.scopes):
        return None

    def of(value: Value) -> Dim | None:
        if value.name:
            return _argument_as_size(recording, value)
        node = recording.builder.producers.get(value)
        if node is None or value.type.dtype != INT64:
            return None
        if isinstance(node.op, sources.Size | sources.Constant):
            return node.op.value if isinstance(node.op, sources.Size) else int(node.op.value)
        if node.op.name not in ("add", "sub", "mul", "neg"):
            return None
        operands = list(map(of, node.inputs))
        return None if None in operands else getattr(operator, node.op.name)(*operands)

    return of(number.tensor.value)


def _argument_as_size(recording: Recording, argument: Value) -> Dim | None:
    """It is bound before all regions. `jit` guards its sign, so that one size is enough."""
    if argument.type.dtype != INT64 or (
        recording.is_speculative and argument not in recording.int_arguments
    ):
        return None
    if argument not in recording.bound_sizes:
        with recording.outside(0):
            x = Tensor(recording.builder, argument)
            if argument in recording.int_arguments:
                sign = -1 if recording.int_arguments[argument] < 0 else 1
                size = sign * bind_sizes([-x if sign < 0 else x], "int")[0]
            else:
                (size,) = bind_positions([x])
        recording.bound_sizes[argument] = size
        note_unknowns(recording, size, frozenset([argument.name]))
    return recording.bound_sizes[argument]


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_size, shape if np.iterable(shape) else [shape]))
