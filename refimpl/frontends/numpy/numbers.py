"""The stand-in for a Python number. It acts as one, or asks for its value."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.memory import Cell, View
from refimpl.frontends.numpy.recording import NeedsValueError, Recording, Unknowns
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.tensor import Tensor

_ARRAY_ATTRIBUTES = frozenset(name for name in dir(np.ndarray) if not name.startswith("_"))


class Number(Tracer):
    """A Python bool, int or float whose value is not known yet. It is *weak*: beside an array, it
    takes the array's dtype."""

    def __init__(self, recording: Recording, tensor: Tensor, unknowns: Unknowns) -> None:
        super().__init__(recording, View(Cell(tensor)), is_scalar=True)
        #: What it was computed from.
        self.unknowns = unknowns

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return {"b": bool, "i": int, "f": float}[self.type.dtype.kind]

    def __repr__(self) -> str:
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

    def _in_python(self, *_: Any) -> NoReturn:
        self.needs_value("a key, a string or a rounded number")

    __hash__ = __str__ = __format__ = _in_python
    __round__ = __trunc__ = __floor__ = __ceil__ = _in_python

    def _error(self, message: str) -> TraceError:
        return NeedsValueError(message, self.unknowns)


def _stays_python(name: str) -> Any:
    """An operator of `Number`: with another Python number, the result is a Python number too."""

    def method(self: Number, *others: Any) -> Any:
        operands = (self, *others)
        if any(it is None or isinstance(it, str) for it in others):
            return NotImplemented
        if any(isinstance(it, np.ndarray | np.generic) for it in others):
            return getattr(Tracer, name)(*operands)
        if _may_differ_from_python(name, operands):
            self.needs_value("Python's own arithmetic")
        unknowns = frozenset().union(*(it.unknowns for it in operands if isinstance(it, Number)))
        return Number(self.recording, getattr(Tracer, name)(*operands).tensor, unknowns)

    return method


def _may_differ_from_python(name: str, operands: tuple[Any, ...]) -> bool:
    """Python repeats lists and adds bools as ints, and its ints never overflow."""
    if any(it.__class__ not in (int, float) for it in operands):
        return True
    if any(isinstance(it, float) for it in operands):
        return False
    constants = [abs(it) for it in operands if type(it) is int]
    if name.endswith("mul__"):
        return not constants or constants[0] >= 2**10
    return name.endswith(("pow__", "shift__")) or any(it >= 2**53 for it in constants)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Number, f"__{_name}__", _stays_python(f"__{_name}__"))
    setattr(Number, f"__r{_name}__", _stays_python(f"__r{_name}__"))
    setattr(Number, f"__i{_name}__", _stays_python(f"__{_name}__"))
for _name in ["neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(Number, f"__{_name}__", _stays_python(f"__{_name}__"))
