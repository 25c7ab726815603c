"""The membrane of `jit`: which arrays and numbers become inputs, and which sizes become symbols.

A value from outside is compiled in until it is seen to change. From then on it is an input, if it
can be one. If the code needs to know it, each value compiles, and after a few it stays in Python.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refimpl.errors import TraceError, TruefoldError
from refimpl.frontends.numpy.complex_tracer import PART_DTYPES, Complex
from refimpl.frontends.numpy.dialects import dialect_of
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.numbers import ARGUMENT_LIMIT, Number
from refimpl.frontends.numpy.recording import Recording, Unknowns
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python import purity
from refimpl.frontends.python.calls import Reader
from refimpl.frontends.python.flow.attempts import Attempt
from refimpl.frontends.python.flow.forms import UNBOUND
from refimpl.frontends.python.guards import Source, exactly
from refimpl.frontends.python.layouts import layout_of, may_overlap_itself
from refimpl.frontends.python.target import Target
from refimpl.ir.dims import Dim, Symbol
from refimpl.ir.graph import Value
from refimpl.ir.types import FLOAT64, INT64, Array, DType, TensorType, as_dtype, read_only_copy
from refimpl.tensor import Tensor

#: A source's path, and for a size, the axis.
Place = tuple[str, int | None]

#: Facts with so few possible values that each can be compiled.
_FEW = {exactly(it) for it in (None, True, False, UNBOUND)}
_PARTS = "real", "imag"


@dataclass
class History:
    """What the traces of one piece of code have met so far."""

    #: How many values of one thing are compiled.
    patience: float
    seen: defaultdict[Place, set[object]] = field(default_factory=lambda: defaultdict(set))
    #: The numbers and sizes whose values the code has needed.
    needed: set[Place] = field(default_factory=set)
    #: Those that it would rather know, and that are compiled in until they change.
    preferred: set[Place] = field(default_factory=set)

    def count(self, place: Place, fact: object) -> int:
        self.seen[place].add(fact)
        return len(self.seen[place])

    def may_vary(self, place: Place, fact: object, at_once: bool) -> bool:
        count = self.count(place, fact)
        at_once &= place not in self.preferred
        return count > self.patience if _general(place) in self.needed else at_once or count > 1

    def need(self, places: set[Place]) -> bool:
        """Whether any was not known to be needed, so that another trace may get further."""
        before = len(self.needed)
        self.needed.update(map(_general, places))
        return len(self.needed) > before


def _general(place: Place) -> Place:
    """If `layers[0].heads` is needed, so is `layers[1].heads`, which saves a trace for each."""
    return re.sub(r"\[\d+\]\.", "[].", place[0]), place[1]


@dataclass(frozen=True)
class Input:
    """An array or a number that each call supplies."""

    variable: str
    value: Value
    kind: type
    #: What `layout_of` gives for it.
    layout: object = None


class Guarded(Reader):
    def __init__(
        self, history: History, target: Target, has_symbols: bool, attempt: Attempt
    ) -> None:
        super().__init__(Recording(is_speculative=True), attempt)
        self.history, self.target, self._has_symbols = history, target, has_symbols
        self.inputs: list[Input] = []
        #: Inputs of the graph that are to become constants.
        self.frozen: dict[Value, Array] = {}
        #: For each complex array: the input that a call supplies, and the two that stand for it.
        self.interleaved: dict[Value, list[Value]] = {}
        #: The arrays that the code may write, by their inputs.
        self.storages: dict[Value, Storage] = {}
        #: The real arrays of the inputs that are not row-major.
        self.strided: dict[Storage, Array] = {}
        #: By path: the name of each thing that this trace depends on, and what it is.
        self.facts: dict[str, tuple[str, str]] = {}
        self._places: defaultdict[object, set[Place]] = defaultdict(set)

    def note(self, source: Source, fact: object, text: str) -> bool:
        self.history.count((source.path, None), fact)
        is_kept = not self.keeps_changing(source) or fact in _FEW
        self.facts[source.path] = source.name, text if is_kept else "anything"
        return is_kept

    def keeps_changing(self, source: Source) -> bool:
        count = len(self.history.seen[source.path, None])
        return count > self.history.patience and not source.is_static and self.recording.has_python

    def release(self) -> None:
        super().release()
        self.strided.clear()

    def require_writable(self) -> None:
        """Guard that each array that the code wrote to is writable."""
        written = {value: storage for value, storage in self.storages.items() if storage.is_written}
        if not written.keys().isdisjoint(self.frozen):
            raise TraceError("the function writes to a read-only array")
        strided = (self.strided[storage] for storage in written.values() if storage in self.strided)
        if any(map(may_overlap_itself, strided)):
            raise TraceError("the function writes to an array whose elements overlap")
        for given in self.inputs:  # `x[...] = x` is no update, so the program would not check it
            parts = self.interleaved.get(given.value, [given.value])
            if issubclass(given.kind, np.ndarray) and any(
                part in written and written[part].contents.value is part for part in parts
            ):
                self.guards.require(f"{given.variable}.flags.writeable")

    def require_same_signs(self) -> None:
        """Of the int arguments that have become sizes."""
        for given in self.inputs:
            if given.value in self.recording.bound_sizes:
                is_negative = self.recording.int_arguments[given.value] < 0
                self.guards.require(f"{given.variable}.item() {'<' if is_negative else '>='} 0")

    def places_of(self, unknowns: Unknowns) -> set[Place]:
        return {place for unknown in unknowns for place in self._places[unknown]}

    def lift_numeric(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if kind is float or (kind is int and abs(value) < ARGUMENT_LIMIT):
            return self._number(value, source) if self._may_vary(value, source) else None
        if kind in (complex, np.complex64, np.complex128):
            return self._complex_number(value, source) if self._may_vary(value, source) else None
        if kind is np.ndarray and value.dtype in PART_DTYPES:
            return self._array(value, source)
        if issubclass(kind, np.generic):
            is_input = purity.is_immutable(value) and _is_supported(value.dtype)
            return (
                self._scalar(value, source) if is_input and self._may_vary(value, source) else None
            )
        if kind in (np.ndarray, np.memmap):
            return self._array(value, source) if _is_supported(value.dtype) else None
        if (outline := self.target.outline(source.name, value)) is not None:
            self.recording.has_python = False
            self.recording.dialect = self.recording.dialect or dialect_of(value)
            return self._input_array(value, outline, source)
        return None

    def _may_vary(self, number: Any, source: Source) -> bool:
        at_once = source.is_argument or source.is_part_of_argument
        place = source.path, None
        return not source.is_static and self.history.may_vary(place, exactly(number), at_once)

    def _number(self, value: float, source: Source) -> Number:
        variable, kind = source.variable, type(value)
        if kind is int:
            self.guards.require(f"type({variable}) is int and abs({variable}) < {ARGUMENT_LIMIT}")
            variable = self.guards.read(f"asarray({variable})")
        tensor = self._input(source.name, TensorType(INT64 if kind is int else FLOAT64, ()))
        self.inputs.append(Input(variable, tensor.value, np.ndarray if kind is int else kind))
        self.facts[source.path] = source.name, f"any {kind.__name__}"
        self._places[tensor.value.name].add((source.path, None))
        if kind is int and self._has_symbols:
            self.recording.int_arguments[tensor.value] = int(value)
        if len(self.history.seen[source.path, None]) == 1:
            self.recording.steady.add(tensor.value.name)
        number = Number(self.recording, tensor, frozenset([tensor.value.name]))
        self.origins[id(number)] = number, source
        return number

    def _scalar(self, value: np.generic, source: Source) -> Tracer:
        self.guards.require_type(source, type(value))
        tensor = self._input(source.name, TensorType(as_dtype(value.dtype), ()))
        variable = self.guards.read(f"asarray({source.variable})")
        self.inputs.append(Input(variable, tensor.value, np.ndarray))
        self.facts[source.path] = source.name, f"any {value.dtype}"
        scalar = Tracer.of(self.recording, tensor)
        self.origins[id(scalar)] = scalar, source
        return scalar

    def _complex_number(self, value: complex, source: Source) -> Complex:
        self.guards.require_type(source, type(value))
        lift: Any = self._number if type(value) is complex else self._scalar
        parts = [lift(getattr(value, it), self.guards.attribute(source, it)) for it in _PARTS]
        for part in parts:  # if the value of either is needed, that of the whole is fixed
            self._places[part.tensor.value.name] = {(source.path, None)}
        number = Complex(*parts)
        self.origins[id(number)] = number, source
        return number

    def _array(self, value: Array, source: Source) -> Any:
        if source.is_static and source.is_argument:
            self.guards.require_equal(source.variable, value)
            self.note(source, exactly(value), f"an array with hash {hash(value.tobytes()):x}")
            return self.register(value, source, read_only_copy(value))
        is_frozen = purity.is_frozen(value) and not source.is_argument
        if not is_frozen or self.history.count((source.path, None), id(value)) > 1:
            return self._input_array(value, value, source)
        self.guards.require_identity(source, value)
        self.guards.require(f"{self.guards.constant(purity.is_frozen)}({source.variable})")
        for name in ("shape", "dtype"):  # these can be assigned, even on a read-only array
            self.guards.require(
                f"{source.variable}.{name} == {self.guards.constant(getattr(value, name))}"
            )
        if value.dtype in PART_DTYPES:
            parts = self._complex_parts(value, source, value.shape)
            self.frozen |= {parts[0].tensor.value: value.real, parts[1].tensor.value: value.imag}
            self.facts[source.path] = source.name, f"a read-only {value.dtype}{list(value.shape)}"
            return self.register(value, source, Complex(*parts))
        tensor = self._input(source.name, TensorType(as_dtype(value.dtype), value.shape))
        self.frozen[tensor.value] = value
        self.facts[source.path] = source.name, f"a read-only {tensor.type}"
        return self.register(value, source, self._tracer(tensor, value))

    def _input_array(self, value: Any, outline: Array, source: Source) -> Any:
        shape = [self._size(source, axis, size) for axis, size in enumerate(outline.shape)]
        if outline is value and value.dtype in PART_DTYPES:
            return self._complex_array(value, source, shape)
        tensor = self._input(source.name, TensorType(as_dtype(outline.dtype), shape))
        self.recording.array_classes |= {type(value)} - {np.ndarray}
        is_row_major, is_on_device = outline.flags.c_contiguous, outline is not value
        self.inputs.append(
            Input(
                source.variable,
                tensor.value,
                type(value),
                layout_of(outline, is_exact=is_on_device),
            )
        )
        self.facts[source.path] = source.name, "strided " * (not is_row_major) + str(tensor.type)
        tracer = self._tracer(tensor, outline)
        # Python cannot take over there, so the trace must tell a reshape's view from its copy.
        if is_on_device and not is_row_major and shape == list(outline.shape):
            tracer.alias_root.strides = [stride // outline.itemsize for stride in outline.strides]
        return self.register(value, source, tracer)

    def _complex_array(self, value: Array, source: Source, shape: list[Dim]) -> Any:
        """A call supplies a real view of the array's own memory, with a last axis of two."""
        guards, parts = self.guards, self._complex_parts(value, source, shape)
        guards.require_type(source, np.ndarray)
        guards.require(f"{source.variable}.dtype == {guards.constant(value.dtype)}")
        narrow = parts[0].dtype
        view = guards.read(f"{source.variable}[..., None].view({guards.constant(narrow)})")
        whole = Value(TensorType(narrow, (*shape, 2)), parts[0].tensor.value.name)
        layout = layout_of(value[..., None].view(narrow), is_exact=False)
        self.inputs.append(Input(view, whole, np.ndarray, layout))
        self.interleaved[whole] = [part.tensor.value for part in parts]
        strided = "strided " * (not value.flags.c_contiguous)
        self.facts[source.path] = source.name, f"{strided}{value.dtype}{shape}"
        return self.register(value, source, Complex(*parts))

    def _complex_parts(self, value: Array, source: Source, shape: Sequence[Dim]) -> list[Tracer]:
        part_type = TensorType(PART_DTYPES[value.dtype], shape)
        return [self._tracer(self._input(source.name, part_type), value) for _ in _PARTS]

    def _tracer(self, tensor: Tensor, outline: Array) -> Tracer:
        storage = self.storages[tensor.value] = Storage(
            tensor, outline.flags.c_contiguous, is_argument=True
        )
        if not storage.row_major:
            self.strided[storage] = outline
        storage.depth = 0  # it may be met in a region, but it was there before
        return Tracer(self.recording, View(storage))

    def _size(self, source: Source, axis: int, size: int) -> Dim:
        """Equal sizes share a symbol. Sizes 0 and 1 have rules of their own, so they get none."""
        place, sizes = (source.path, axis), self.recording.sizes
        if not (self.history.may_vary(place, size, False) and size > 1 and self._has_symbols):
            return size
        symbol = next((it for it in sizes if sizes[it] == size), Symbol(f"n{len(sizes)}"))
        sizes[symbol] = size
        self._places[symbol].add(place)
        return symbol.expr

    def _input(self, name: str, tensor_type: TensorType) -> Tensor:
        builder = self.recording.builder
        name = name if name not in builder.inputs else f"{name}.{len(builder.inputs)}"
        return Tensor(builder, builder.input(name, tensor_type))


def _is_supported(dtype: DType) -> bool:
    try:
        return dtype.isnative and as_dtype(dtype) == dtype
    except TruefoldError:
        return False
