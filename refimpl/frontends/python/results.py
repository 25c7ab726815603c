"""Code that builds what traced code returned, from the results of a program and the real inputs."""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.flat import FlatIterator
from refimpl.frontends.numpy.recording import NeedsValueError
from refimpl.frontends.numpy.tracer import Tracer, has_layout
from refimpl.frontends.python import purity
from refimpl.frontends.python.flow.returning import recipe_for
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.python.inputs import Guarded
from refimpl.frontends.python.layouts import UNKNOWN_LAYOUT, Layouts
from refimpl.frontends.python.proxies import Proxy, attributes_of, handle_of
from refimpl.frontends.shared.interleaving import interleaved
from refimpl.ir.graph import Value

_CONSTANT_VIEW = "a view of a constant array cannot come out of compiled code"


class NotDataError(TraceError):
    """Only Python can make such a thing as a closure or an iterator."""


@dataclass
class Variable:
    """The value that a stretch leaves in a variable, and the statement that put it there."""

    value: Any
    position: int


class Results:
    def __init__(self, reader: Guarded, returned: Any) -> None:
        self._reader, self._constant = reader, reader.guards.constant
        self.outputs: list[Value] = []
        #: They read `results`, and leave the value in `self.variable`.
        self.lines: list[str] = []
        self._variables: dict[int, tuple[Any, str]] = {}
        self._real_arrays: list[Any] = []
        self._layouts = Layouts(reader.strided)
        #: Whether Python code will go on with what is being built, and so may see its layout.
        self._is_variable = False
        self._sharers = Counter(array.alias_root for array in _arrays_in(returned, reader, set()))
        if any(
            not storage.overlaps.isdisjoint(self._sharers)
            for storage in self._sharers
            if not storage.is_argument
            and not all(other.is_argument for other in storage.overlaps & self._sharers.keys())
        ):
            places = frozenset(storage.joined_at for storage in self._sharers)
            raise NeedsValueError("only a run can tell whether two results are one array", places)
        self.variable = self._build(returned)

    def _build(self, value: Any) -> str:
        """Each object is built once, so that `is` holds between results as it did in the trace."""
        if id(value) in self._reader.origins:
            return self._reader.origins[id(value)][1].variable
        if id(value) not in self._variables:
            expression = self._expression(value)
            self._variables[id(value)] = value, f"r{len(self._variables)}"
            self.lines.append(f"{self._variables[id(value)][1]} = {expression}")
        return self._variables[id(value)][1]

    def _expression(self, value: Any) -> str:
        kind = type(value)
        if kind is Variable:
            self._reader.position, self._is_variable = value.position, True
            return self._build(value.value)
        if kind is Stack:
            value.is_returned_with(self._sharers.keys())
        if recipe := recipe_for(value, self._arguments):
            return f"{self._constant(recipe[0])}(*{self._build(recipe[1:])})"
        if issubclass(kind, Tracer):
            return self._traced(value)
        if kind is FlatIterator:
            raise NotDataError("an iterator cannot come out of compiled code")
        if kind is str and self._reader.has_called_numpy:  # it may show a real array
            options = self._constant(np.get_printoptions())
            self._reader.guards.require(f"{self._constant(np.get_printoptions)}() == {options}")
        if purity.is_immutable(value) or (kind is not Proxy and purity.is_pure(value)):
            return self._constant(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return self._real(value)
        if (parts := _parts(value)) is None:
            raise NotDataError(f"a {kind.__name__} cannot come out of compiled code")
        items = "".join(f"{self._build(part)}, " for part in parts)
        if kind in (tuple, list):
            return f"({items})" if kind is tuple else f"[{items}]"
        real_kind = handle_of(value).kind if kind is Proxy else kind
        return f"{self._constant(_assemble)}({self._constant(real_kind)}, ({items}))"

    def _arguments(self) -> list[Any]:
        lifted = (stand_in for stand_in, _ in self._reader.origins.values())
        by_storage = {
            part.view_of_memory.storage: x for x in lifted if has_layout(x) for part in x.parts
        }
        return [by_storage[storage] for storage in self._reader.recording.arguments]

    def _traced(self, tracer: Any) -> str:
        recording = self._reader.recording
        if tracer.recording is not recording:
            raise TraceError("this traced array belongs to another trace")
        tensors = [part.tensor for part in tracer.parts]
        if not tracer.is_scalar and (view := self._as_view(tracer)):
            return view
        result = f"results[{len(self.outputs)}]"
        if len(tensors) == 2:
            if not recording.has_python:
                raise TraceError("a result on a GPU cannot be complex. Return .real and .imag")
            dtype = self._constant(np.result_type(tensors[0].dtype, 1j))
            result += f".view({dtype})[..., 0]"
        order = self._layouts.axis_order(tracer) if recording.has_python else ()
        if list(order) != sorted(order):  # a program's results are row-major
            tensors = [tensor.transpose(order) for tensor in tensors]
            result += f".transpose({np.argsort(order).tolist()})"
        self.outputs.append((interleaved(tensors) if len(tensors) == 2 else tensors[0]).value)
        if tracer.is_python_number:
            return f"asarray({result}).item()"
        return f"{result}[()]" if tracer.is_scalar and recording.has_python else result

    def _as_view(self, array: Tracer) -> str | None:
        """If anyone could tell a copy from a view, NumPy makes the view, by the user's own call."""
        memory, call = array.parts[0].view_of_memory, array.made_by
        sharers = max(self._sharers[part.alias_root] for part in array.parts)
        is_shared = array.alias_root.is_argument or sharers > 1
        is_shared |= memory.storage.identity is not None
        is_seen = is_shared or self._is_variable or memory.is_read_only
        if array.alias_root.is_captured and array.recording.has_python:
            raise TraceError(_CONSTANT_VIEW)
        if (
            call
            and call.base is not None
            and not any(part.view_of_memory.storage.stale for part in call.base.parts)
            and is_seen
        ):
            args, kwargs = self._build(call.args), self._build(call.kwargs)
            made = f"{self._constant(call.function)}(*{args}, **{kwargs})"
            return made if call.position is None else f"{made}[{call.position}]"
        if self._is_variable and array.ndim > 1 and not memory.in_row_major_order:
            raise TraceError(f"{UNKNOWN_LAYOUT}, which Python goes on with")
        return None

    def _real(self, array: Any) -> str:
        """An array that was computed from constants alone. Each call gets its own."""
        is_shared = any(np.may_share_memory(array, other) for other in self._real_arrays)
        if is_shared or not (array.flags.writeable and array.flags.forc):
            raise TraceError(_CONSTANT_VIEW)
        self._real_arrays.append(array)
        return f"{self._constant(array)}.copy('K')"


def _parts(value: Any) -> list[Any] | None:
    """What a container that the traced code made holds: keys and values in turn, if it has keys."""
    kind = type(value)
    if kind in (list, set) or (issubclass(kind, tuple) and (kind is tuple or purity.is_pure(kind))):
        return list(value)
    if kind is slice:
        return [value.start, value.stop, value.step]
    if kind is Variable:
        return [value.value]
    if kind is Proxy and handle_of(value).source is None:
        value = attributes_of(value)
    elif kind is SimpleNamespace:
        value = vars(value)
    elif kind not in (dict, OrderedDict):
        return None
    return [part for pair in value.items() for part in pair]


def _assemble(kind: Any, parts: tuple[Any, ...]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    if kind in (set, slice):
        return set(parts) if kind is set else slice(*parts)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    if kind in (dict, OrderedDict):
        return kind(pairs)
    instance = kind.__new__(kind)
    for name, attribute in pairs:
        object.__setattr__(instance, name, attribute)
    return instance


def _arrays_in(value: Any, reader: Guarded, seen: set[int]) -> list[Tracer]:
    if id(value) in seen or id(value) in reader.origins:
        return []
    seen.add(id(value))
    if has_layout(value):
        return list(value.parts)
    if type(value) is Stack:
        return _arrays_in(value.head, reader, seen)
    return [array for part in _parts(value) or () for array in _arrays_in(part, reader, seen)]
