"""The stand-in for a Python number. It acts as one, or asks for its value."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.recording import NeedsValueError, Recording, Unknowns
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.types import INT64
from refimpl.tensor import Tensor

#: `jit` fixes an int argument that is this large, which leaves room for arithmetic on the others.
ARGUMENT_LIMIT = 2**31
#: The limit of an int of which nothing is known, and that up to which a float64 holds every int.
ANY_INT, EXACT_LIMIT = 2**63, 2**53
_ARRAY_ATTRIBUTES = frozenset(name for name in dir(np.ndarray) if not name.startswith("_"))


class Number(Tracer):
    """A Python bool, int or float whose value is not known yet. It is *weak*: beside an array, it
    takes the array's dtype."""

    def __init__(
        self, recording: Recording, tensor: Tensor, unknowns: Unknowns, limit: int = ARGUMENT_LIMIT
    ) -> None:
        super().__init__(recording, View(Storage(tensor)), is_scalar=True)
        #: What it was computed from.
        self.unknowns = unknowns
        #: If it is an int, a bound on its magnitude.
        self.limit = limit

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return {"b": bool, "i": int, "f": float}[self.type.dtype.kind]

    @property
    def description(self) -> str:
        return f"<traced {self.__class__.__name__}>"

    def __getattribute__(self, name: str) -> Any:
        if name in _ARRAY_ATTRIBUTES or name == "__array_namespace__":
            raise AttributeError(name)  # which hands over to __getattr__
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        self.needs_value(f".{name}")

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def require_nonzero(self) -> None:
        assert_all(~self.tensor.equals(0), "division by zero", "ZeroDivisionError")

    def _in_python(self, *_: Any) -> NoReturn:
        self.needs_value("a key, a string or a rounded number")

    __hash__ = __str__ = __format__ = _in_python
    __round__ = __trunc__ = __floor__ = __ceil__ = _in_python

    def needs_value(self, use: str, advice: str = "Return it instead") -> NoReturn:
        if names := sorted(unknown for unknown in self.unknowns if isinstance(unknown, str)):
            advice = f"To fix {' and '.join(names)} when tracing, use a lambda or functools.partial"
        super().needs_value(use, advice)

    def _error(self, message: str) -> TraceError:
        return NeedsValueError(message, self.unknowns)


def _stays_python(name: str) -> Any:
    """An operator of `Number`: with another Python number, the result is a Python number too."""
    operation = name.strip("_")
    is_reflected = operation.startswith("r") and operation[1:] in _BINARY
    operation = operation[is_reflected:]

    def method(self: Number, *others: Any) -> Any:
        for other in others:
            is_union = issubclass(type(other), Tracer) and other.is_union
            if other is None or isinstance(other, str) or is_union:
                return NotImplemented
        if any(isinstance(other, np.ndarray | np.generic | complex) for other in others):
            return getattr(Tracer, name)(self, *others)
        operands = (self, *others)[:: -1 if is_reflected else 1]
        if any(operand.__class__ not in (bool, int, float) for operand in operands):
            self.needs_value("Python's own arithmetic")  # it repeats lists
        with self.recording.step(operation):
            return _operate(self, operation, operands)

    return method


def _operate(number: Number, operation: str, operands: tuple[Any, ...]) -> Number:
    """Python adds bools as ints, and its ints never overflow or round."""
    recording = number.recording
    traced = [operand for operand in operands if isinstance(operand, Number)]
    unknowns = frozenset().union(*(operand.unknowns for operand in traced))
    if operation not in ("and", "or", "xor") or {x.__class__ for x in operands} != {bool}:
        operands = tuple(map(_as_number, operands))
    limits = [x.limit if isinstance(x, Number) else abs(x) for x in operands if isinstance(x, int)]
    are_ints = len(limits) == len(operands) and operation != "truediv"
    limit = _limit(operation, operands, limits) if are_ints else 0
    is_arguments = all(isinstance(unknown, str) for unknown in unknowns)
    if max(limits, default=0) > ANY_INT or (is_arguments and max(limit, 0, *limits) > EXACT_LIMIT):
        raise NeedsValueError("the value of an int is needed for Python's own arithmetic", unknowns)
    if not are_ints and (operation in _COMPARISONS or operation == "truediv"):
        for operand in (x for x in operands if isinstance(x, int)):
            if isinstance(operand, Number) and operand.limit > EXACT_LIMIT:
                require_exact(operand.tensor)
            elif not isinstance(operand, Number) and abs(operand) > EXACT_LIMIT:
                raise NeedsValueError("a float does not hold this int", unknowns)
    result = _UFUNCS[operation](*operands)
    _raise_as_python_does(operation, operands, result)
    if limit >= ANY_INT and operation in _MAY_OVERFLOW:
        assert_all(_fits(operation, operands, result).tensor, "a Python int needs over 64 bits")
    return Number(recording, result.tensor, unknowns, min(limit, ANY_INT))


def _as_number(operand: Any) -> Any:
    if isinstance(operand, Number) and operand.__class__ is bool:
        return Number(operand.recording, operand.tensor.astype(INT64), operand.unknowns, 1)
    return int(operand) if type(operand) is bool else operand


def require_exact(x: Tensor) -> None:
    """Stops the run unless a float64 holds this integer."""
    if x.dtype.itemsize == 8:
        low = -EXACT_LIMIT if x.dtype.kind == "i" else 0
        assert_all((x >= low) & (x <= EXACT_LIMIT), "an int is too large to be a float exactly")


def _fits(operation: str, operands: tuple[Any, ...], result: Any) -> Any:
    """Whether an int64 holds the true result."""
    left, right = operands[0], operands[-1]
    if operation in ("add", "sub"):  # the result has wrapped if it has moved the wrong way
        moved_down = np.less(result, left)
        return moved_down == (np.less if operation == "add" else np.greater)(right, 0)
    if operation in ("neg", "abs", "floordiv"):
        return np.not_equal(result, -ANY_INT)
    left, right = np.multiply(left, 1.0), np.multiply(right, 1.0)
    if operation == "lshift":
        return (np.right_shift(result, operands[1]) == operands[0]) & (right < 63)
    return abs(left * right if operation == "mul" else left**right) < 0.99 * ANY_INT


def _raise_as_python_does(operation: str, operands: tuple[Any, ...], result: Any) -> None:
    """Where NumPy gives an infinity or a NaN, Python raises, or gives a complex number."""
    last = operands[-1]
    if operation.endswith(("div", "mod")):
        if isinstance(last, Number):
            last.require_nonzero()
        elif last == 0:
            raise ZeroDivisionError("division by zero")
    elif operation.endswith("shift"):
        if isinstance(last, Number):
            assert_all(last.tensor >= 0, "negative shift count", "ValueError")
        elif last < 0:
            raise ValueError("negative shift count")
    elif operation == "pow" and result.dtype.kind == "f":
        is_ordinary = np.isfinite(operands[0]) & np.isfinite(last)
        is_real = np.isfinite(result) | ~is_ordinary
        assert_all(is_real.tensor, "a power of Python numbers is not a float", "ValueError")


def _limit(operation: str, operands: tuple[Any, ...], limits: list[int]) -> int:
    """A bound on the magnitude of the result of an operator on ints."""
    first, last = limits[0], limits[-1]
    masks = [operand for operand in operands if type(operand) is int and operand >= 0]
    match operation:
        case "mul":
            return first * last
        case "pow":
            return min(first, ANY_INT) ** min(last, 64)
        case "lshift":
            return first << min(last, 64)
        case "floordiv" if type(operands[1]) is int and operands[1] > 0:
            return min(first, ANY_INT - 1)
        case "floordiv" | "rshift" | "neg" | "pos" | "abs":
            return first
        case "mod":
            return last
        case "and" if masks:
            return masks[0]
    return (
        1
        if operation in _COMPARISONS
        else first + last
        if operation in ("add", "sub")
        else 2 * max(limits) + 1
    )


_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY: dict[str, np.ufunc] = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_UFUNCS = _BINARY | _COMPARISONS | _UNARY
_MAY_OVERFLOW = {"add", "sub", "mul", "pow", "lshift", "floordiv", "neg", "abs"}

for _name in _UFUNCS:
    setattr(Number, f"__{_name}__", _stays_python(f"__{_name}__"))
for _name in _BINARY:
    setattr(Number, f"__r{_name}__", _stays_python(f"__r{_name}__"))
    setattr(Number, f"__i{_name}__", _stays_python(f"__{_name}__"))
