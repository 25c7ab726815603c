"""The stand-in for a Python number. It acts as one, or asks for its value."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.recording import NeedsValueError, Recording, Unknowns
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.shared.assertions import assert_all
from refimpl.tensor import Tensor

#: `jit` fixes an int argument that is this large, which leaves room for arithmetic on the others.
ARGUMENT_LIMIT = 2**31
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

    def method(self: Number, *others: Any) -> Any:
        operands = (self, *others)
        if any(other is None or isinstance(other, str) for other in others):
            return NotImplemented
        if any(isinstance(other, np.ndarray | np.generic | complex) for other in others):
            return getattr(Tracer, name)(*operands)
        # Python repeats lists and adds bools as ints, and its ints never overflow or round.
        is_plain = all(operand.__class__ in (int, float) for operand in operands)
        if not is_plain or (limit := _limit(name, operands)) > 2**53:
            self.needs_value("Python's own arithmetic")
        unknowns = frozenset().union(
            *(operand.unknowns for operand in operands if isinstance(operand, Number))
        )
        result = getattr(Tracer, name)(*operands)
        with self.recording.step(name.strip("_")):
            _raise_as_python_does(name, operands[:: -1 if name.startswith("__r") else 1], result)
        return Number(self.recording, result.tensor, unknowns, limit)

    return method


def _raise_as_python_does(name: str, operands: tuple[Any, ...], result: Any) -> None:
    """Where NumPy gives an infinity or a NaN, Python raises, or gives a complex number."""
    if name.endswith(("div__", "mod__")):
        if isinstance(divisor := operands[1], Number):
            divisor.require_nonzero()
        elif divisor == 0:
            raise ZeroDivisionError("division by zero")
    elif name.endswith("pow__"):
        is_ordinary = np.isfinite(operands[0]) & np.isfinite(operands[1])
        is_real = np.isfinite(result) | ~is_ordinary
        assert_all(is_real.tensor, "a power of Python numbers is not a float", "ValueError")


def _limit(name: str, operands: tuple[Any, ...]) -> int:
    """A bound on the magnitude of the result of an operator, if its operands are ints."""
    if any(isinstance(operand, float) for operand in operands):
        return 0
    limits = [
        operand.limit if isinstance(operand, Number) else abs(operand) for operand in operands
    ]
    if name.endswith(("pow__", "shift__")):
        return 2**64
    return math.prod(limits) if name.endswith("mul__") else sum(limits)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Number, f"__{_name}__", _stays_python(f"__{_name}__"))
    setattr(Number, f"__r{_name}__", _stays_python(f"__r{_name}__"))
    setattr(Number, f"__i{_name}__", _stays_python(f"__{_name}__"))
for _name in ["neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(Number, f"__{_name}__", _stays_python(f"__{_name}__"))
