"""What is known of a variable where paths meet: after a branch, and at the top of a loop.

The *forms* are a lattice. A value starts as `Fixed`, and `join` generalises only as far as it must.
A form says which tensors stand for a value, and so become a region's parameters and results.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.complex_tracer import Complex
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.mixed import Mixed, ScalarForm, is_scalar
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python import purity
from refimpl.frontends.python.guards import exactly
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.types import BOOL, TensorType
from refimpl.tensor import Tensor

#: What a variable without a value passes as. It is immutable, so it is its own stand-in.
UNBOUND = b"\0unbound"


class RealArrayError(TraceError):
    """An array that was computed from constants has to be traced after all."""


class ResizedError(TraceError):
    """A region has changed the size of one of Python's containers."""


@dataclass(frozen=True, eq=False)
class MaybeBound:
    """The value of a variable that only some paths have assigned. Reading the variable checks."""

    value: Any
    is_bound: Tensor
    recording: Recording

    def checked(self) -> Any:
        assert_all(self.is_bound, "a variable is read before it has a value")
        return self.value


class Form:
    @property
    def types(self) -> list[TensorType]:
        return []

    def pack(self, recording: Recording, value: Any) -> list[Tensor]:
        return []

    def unpack(self, recording: Recording, tensors: Iterator[Tensor]) -> Any:
        raise NotImplementedError

    def arrays(self, value: Any) -> list[Tracer | None]:
        """The traced arrays in `value`, with None for each that it lacks."""
        return []


@dataclass(frozen=True, eq=False)
class Fixed(Form):
    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fixed):
            return False
        pair = self.value, other.value
        return pair[0] is pair[1] or (
            all(map(purity.is_immutable, pair)) and exactly(pair[0]) == exactly(pair[1])
        )

    def unpack(self, recording: Recording, tensors: Iterator[Tensor]) -> Any:
        return self.value


@dataclass(frozen=True)
class Scalar(Form):
    known: ScalarForm

    @property
    def types(self) -> list[TensorType]:
        return self.known.types

    def pack(self, recording: Recording, value: Any) -> list[Tensor]:
        return self.known.pack(recording, value)

    def unpack(self, recording: Recording, tensors: Iterator[Tensor]) -> Any:
        return self.known.unpack(recording, *(next(tensors) for _ in self.types))


@dataclass(frozen=True)
class Array(Form):
    type: TensorType
    row_major: bool
    is_contiguous: bool
    is_read_only: bool

    @property
    def types(self) -> list[TensorType]:
        return [self.type]

    def pack(self, recording: Recording, value: Any) -> list[Tensor]:
        return [value.tensor.broadcast_to(self.type.shape)]  # which checks sizes that may differ

    def unpack(self, recording: Recording, tensors: Iterator[Tensor]) -> Any:
        storage = Storage(next(tensors), self.row_major)
        storage.has_gaps = not self.is_contiguous
        return Tracer(recording, View(storage, is_read_only=self.is_read_only))

    def arrays(self, value: Any) -> list[Tracer | None]:
        return [value]


@dataclass(frozen=True)
class Parts(Form):
    """A tuple, or a complex number's two parts."""

    kind: Any
    parts: tuple[Form, ...]

    @property
    def types(self) -> list[TensorType]:
        return [tensor_type for part in self.parts for tensor_type in part.types]

    def pack(self, recording: Recording, value: Any) -> list[Tensor]:
        return [x for part, own in self._pairs(value) for x in part.pack(recording, own)]

    def unpack(self, recording: Recording, tensors: Iterator[Tensor]) -> Any:
        parts = [part.unpack(recording, tensors) for part in self.parts]
        return (
            tuple.__new__(self.kind, parts) if issubclass(self.kind, tuple) else self.kind(*parts)
        )

    def arrays(self, value: Any) -> list[Tracer | None]:
        return [array for part, own in self._pairs(value) for array in part.arrays(own)]

    def _pairs(self, value: Any) -> Iterator[tuple[Form, Any]]:
        parts = [None] * len(self.parts) if value is None else _parts_of(value)
        return zip(self.parts, parts, strict=True)


@dataclass(frozen=True)
class Optional(Form):
    """A variable that may be unbound. Zeros then stand for its value."""

    inner: Form

    @property
    def types(self) -> list[TensorType]:
        return [*self.inner.types, TensorType(BOOL, ())]

    def pack(self, recording: Recording, value: Any) -> list[Tensor]:
        if type(value) is MaybeBound:
            return [*self.inner.pack(recording, value.value), value.is_bound]
        if value is UNBOUND:
            return [zeros(recording, tensor_type) for tensor_type in self.types]
        return [*self.inner.pack(recording, value), recording.constant(np.True_)]

    def unpack(self, recording: Recording, tensors: Iterator[Tensor]) -> Any:
        return MaybeBound(self.inner.unpack(recording, tensors), next(tensors), recording)

    def arrays(self, value: Any) -> list[Tracer | None]:
        value = value.value if type(value) is MaybeBound else value
        return self.inner.arrays(None if value is UNBOUND else value)


def narrowed(value: Any, last: Any) -> Any:
    """A loop's result, once it is sure to have taken a step, which left `last` in that variable."""
    if type(value) is MaybeBound and type(last) is not MaybeBound and last is not UNBOUND:
        value = value.value
    if type(value) is Mixed and type(last) is not Mixed and is_scalar(last):
        return value.as_class(last.__class__)
    return value


def zeros(recording: Recording, tensor_type: TensorType) -> Tensor:
    return recording.constant(np.zeros((), tensor_type.dtype)).broadcast_to(tensor_type.shape)


def join(first: Form, second: Form, name: str) -> Form:
    """The least form that holds both, which are those of the variable `name`."""
    if first == second:
        return first
    match generalised(first, name), generalised(second, name):
        case (Fixed(value), other) | (other, Fixed(value)) if value is UNBOUND:
            return other if isinstance(other, Optional) else Optional(other)
        case (other, Fixed(value)) if value is UNBOUND:  # a guard is not tried on both patterns
            return Optional(other)
        case (Optional(inner), other) | (other, Optional(inner)):
            return Optional(
                join(inner, other.inner if isinstance(other, Optional) else other, name)
            )
        case Scalar(a), Scalar(b):
            return Scalar(a.join(b))
        case Array() as a, Array() as b if _may_match(a.type, b.type):
            in_order, is_whole = a.row_major and b.row_major, a.is_contiguous and b.is_contiguous
            return Array(a.type, in_order, is_whole, a.is_read_only or b.is_read_only)
        case Parts(kind, ours), Parts(other, theirs) if (kind, len(ours)) == (other, len(theirs)):
            parts = tuple(
                join(a, b, f"a part of {name}") for a, b in zip(ours, theirs, strict=True)
            )
            if kind is not Complex or all(len(part.types) == 1 for part in parts):  # not unions
                return Parts(kind, parts)
        case Fixed() as a, Fixed() as b if a == b:
            return a
    raise TraceError(
        f"{name} is {_described(first)} on one path, and {_described(second)} on another"
    )


def _may_match(first: TensorType, second: TensorType) -> bool:
    """Sizes that are spelt differently may yet be equal."""
    if (first.dtype, first.rank) != (second.dtype, second.rank):
        return False
    pairs = zip(first.shape, second.shape, strict=True)
    return all(a == b or not (isinstance(a - b, int) or 1 in (a, b)) for a, b in pairs)


def generalised(form: Form, name: str = "a variable") -> Form:
    """The form of all values that are like a fixed one."""
    if not isinstance(form, Fixed):
        return form
    value = form.value
    if is_scalar(value):
        return Scalar(ScalarForm.of(value))
    if type(value) is Tracer and not value.is_scalar:
        memory = value.view_of_memory
        return Array(
            value.type, memory.in_row_major_order, memory.is_contiguous, memory.is_read_only
        )
    if type(value) is np.ndarray:
        raise RealArrayError("a variable that changes in a branch or a loop holds a real array")
    if type(value) is MaybeBound:
        return Optional(generalised(Fixed(value.value), name))
    if (parts := _parts_of(value)) is not None:
        return Parts(
            type(value) if isinstance(value, tuple) else Complex,
            tuple(generalised(Fixed(part), name) for part in parts),
        )
    if not purity.is_immutable(value):
        raise TraceError(f"{name} changes in a branch or a loop, and is {_described(form)}")
    return form


def _parts_of(value: Any) -> Any:
    kind = type(value)
    if kind is tuple or (issubclass(kind, tuple) and purity.is_pure(kind)):
        return value
    if kind is Complex:
        return value.parts
    return (value.real, value.imag) if kind in (complex, np.complex64, np.complex128) else None


def _described(form: Form) -> str:
    match form:
        case Fixed(value) if type(value) is Tracer:
            return str(value.type)
        case Fixed(value):
            name = value.__class__.__name__
            return "None" if value is None else f"{'an' if name[0] in 'aeio' else 'a'} {name}"
        case Array(tensor_type):
            return str(tensor_type)
        case Parts(kind):
            return f"a {kind.__name__.lower()}"
    return "a scalar"
