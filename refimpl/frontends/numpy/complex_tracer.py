"""The stand-in for a complex array or number: two real stand-ins, each with its own storage."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from refimpl.composites.pairs import Pair
from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import dtype_of, new_array, require_plain, to_tensor
from refimpl.frontends.numpy.recording import Recording, Unknowns
from refimpl.frontends.numpy.tracer import Tracer, dispatch, is_complex
from refimpl.frontends.shared.shapes import concatenate
from refimpl.ir.types import FLOAT32, FLOAT64, DType
from refimpl.tensor import Tensor, broadcast

#: The complex dtypes that are traced, and those of their parts.
PART_DTYPES: dict[DType, DType] = {np.dtype("c8"): FLOAT32, np.dtype("c16"): FLOAT64}
_ARRAY_ATTRIBUTES = {name for name in dir(np.ndarray) if name[0] != "_"} - set(dir(complex))


def _part(function: Any) -> Any:
    def get(self: Complex) -> Any:
        return dispatch(self.recording, function, (self,), {})

    def assign(self: Complex, value: Any) -> None:
        get(self)[...] = value

    return property(get, assign)


class Complex(Tracer):
    """Its two parts are arrays, NumPy scalars or Python floats, and it is the same kind of thing.

    It has no tensor of its own, so a rule that knows only real numbers refuses it.
    """

    def __init__(self, real: Any, imag: Any) -> None:
        traced = [part for part in (real, imag) if isinstance(part, Tracer)]
        recording = traced[0].recording if traced else Recording.active()
        assert recording is not None
        self._parts = tuple(
            part if isinstance(part, Tracer) else _python_float(recording, part)
            for part in (real, imag)
        )
        self.recording, self.is_scalar, self.made_by = recording, self._parts[0].is_scalar, None
        self._is_python = isinstance(self._parts[0], Number)

    @classmethod
    def of_pair(cls, recording: Recording, pair: Pair, *made_from: Any) -> Complex:
        """As `new_array`."""
        return cls(*(new_array(recording, part, *made_from) for part in broadcast(*pair.parts)))

    @property
    def parts(self) -> tuple[Tracer, ...]:
        return self._parts

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return complex if self._is_python else self.dtype.type if self.is_scalar else np.ndarray

    def __getattribute__(self, name: str) -> Any:
        if name in _ARRAY_ATTRIBUTES and self._is_python:
            raise AttributeError(name)  # which hands over to __getattr__
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._is_python:
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return super().__getattr__(name)

    def _only_real(self) -> NoReturn:
        self.recording.refuse("this cannot be traced for complex numbers", "Use .real and .imag")

    tensor = view_of_memory = type = property(_only_real)

    @property
    def alias_root(self) -> Storage:
        return self.parts[0].alias_root

    @property
    def description(self) -> str:
        shape = list(self.parts[0].type.shape)
        return "<traced complex>" if self._is_python else f"<traced {self.dtype}{shape}>"

    @property
    def dtype(self) -> DType:
        return np.result_type(self.parts[0].type.dtype, 1j)

    @property
    def ndim(self) -> int:
        return self.parts[0].type.rank

    real, imag = _part(np.real), _part(np.imag)

    def __len__(self) -> int:
        return len(self.parts[0])

    def _error(self, message: str) -> TraceError:
        if not self._is_python:
            return TraceError(message)
        return Number(self.recording, self.parts[0].tensor, unknowns_of(self))._error(message)


def _python_float(recording: Recording, value: float) -> Number:
    return Number(recording, recording.constant(np.float64(value)), frozenset())


def unknowns_of(*operands: Any) -> Unknowns:
    """What the Python numbers among `operands` were computed from."""
    parts = (part for operand in operands if isinstance(operand, Tracer) for part in operand.parts)
    return frozenset().union(*(part.unknowns for part in parts if isinstance(part, Number)))


def part_dtype(dtype: Any) -> DType:
    if np.dtype(dtype) not in PART_DTYPES:
        raise UnsupportedError(f"complex numbers cannot be traced as {np.dtype(dtype)}")
    return PART_DTYPES[np.dtype(dtype)]


def strong_dtype(operand: Any) -> DType:
    """The dtype that `np.asarray` would give, complex or not."""
    if isinstance(operand, list | tuple) and is_complex(operand):
        return np.result_type(*map(strong_dtype, operand))
    if isinstance(operand, Complex):
        return np.result_type(operand.parts[0].type.dtype, 1j)
    return np.asarray(operand).dtype if is_complex(operand) else dtype_of(operand)


def common_dtype(*operands: Any) -> DType:
    """As `np.result_type`, in which a Python number is weak."""
    kinds = (operand.__class__ for operand in operands)
    return np.result_type(
        *(
            kind(0) if kind in (int, float, complex) else strong_dtype(operand)
            for kind, operand in zip(kinds, operands, strict=True)
        )
    )


def to_pair(recording: Recording, operand: Any, dtype: Any) -> Pair:
    """As `to_tensor`, for a complex `dtype`."""
    narrow = part_dtype(dtype)
    if not is_complex(operand):
        return Pair.of(to_tensor(recording, operand, narrow))
    if isinstance(operand, Complex):
        return Pair(*(to_tensor(recording, part, narrow) for part in operand.parts))
    if isinstance(operand, list | tuple) and _holds_tracers(operand):
        items = (to_pair(recording, item, dtype).map(_as_row).parts for item in operand)
        return Pair(*(concatenate(rows, 0) for rows in zip(*items, strict=True)))
    require_plain(operand)
    with np.errstate(over="ignore"):
        array = np.asarray(operand, dtype)
    return Pair(recording.constant(array.real), recording.constant(array.imag))


def _holds_tracers(operand: Any) -> bool:
    is_list = isinstance(operand, list | tuple)
    return any(map(_holds_tracers, operand)) if is_list else isinstance(operand, Tracer)


def _as_row(x: Tensor) -> Tensor:
    return x.reshape((1, *x.shape))


def copied(recording: Recording, operand: Any, dtype: Any = None) -> Complex:
    """A new complex array, or a NumPy scalar for any scalar."""
    pair = to_pair(recording, operand, strong_dtype(operand) if dtype is None else dtype)
    result = Complex.of_pair(recording, pair, operand)
    if result.is_scalar and isinstance(operand, np.ndarray):
        return Complex(*(Tracer(recording, part.view_of_memory) for part in result.parts))
    return result


def as_complex(recording: Recording, operand: Any, dtype: Any = None) -> Complex:
    """`operand` itself if it is traced and has this complex dtype, and otherwise a traced copy."""
    dtype = strong_dtype(operand) if dtype is None else np.dtype(dtype)
    if not isinstance(operand, np.ndarray | np.generic) or operand.dtype != dtype:
        return copied(recording, operand, dtype)
    if isinstance(operand, Complex) and operand.recording is recording:
        return operand
    result = copied(recording, operand, dtype)
    for part in result.parts:
        part.view_of_memory.storage.is_captured = isinstance(operand, np.ndarray)
    return result


class PartView(View):
    """The real or the imaginary parts of an array. They have gaps, so `ravel` copies them."""

    def then(self, op: Any, read_only: bool = False) -> View:
        return PartView(self.storage, self, op, super().then(op, read_only).is_read_only)

    @property
    def is_contiguous(self) -> bool:
        return self.read().type.size in (0, 1)
