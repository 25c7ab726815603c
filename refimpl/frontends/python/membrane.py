"""The border of a trace. Whatever comes in from outside is *lifted*: guarded, and given a stand-in.

Traced code then holds only values that cannot change, objects that it made, tracers and proxies.
"""

from __future__ import annotations

import dataclasses
import functools
import reprlib
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.flat import Concatenator
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python import purity
from refimpl.frontends.python.containers import READ_ONLY
from refimpl.frontends.python.guards import Guards, Source, exactly
from refimpl.frontends.python.proxies import Proxy, attributes_of, handle_of

#: Containers are read whole. Past this many items in all, or this deep, they stay in Python.
_MAX_ITEMS, _MAX_DEPTH = 20_000, 32


class Membrane:
    """A subclass says what becomes of arrays and numbers, and of what cannot be guarded."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.guards = recording, Guards()
        #: By the id of each stand-in: the stand-in, and where what it stands for comes from.
        self.origins: dict[int, tuple[Any, Source]] = {}
        #: The objects with an identity that have been met, by id, and their stand-ins.
        self._objects: dict[int, tuple[Any, Source, Any]] = {}
        self._lifted: dict[str, Any] = {}
        self._copies: list[tuple[Any, list[int], Source]] = []
        self._items = self._depth = 0

    def lift(self, value: Any, source: Source) -> Any:
        """What traced code gets in place of `value`. It never refuses: a proxy does, when used."""
        if source.variable not in self._lifted:
            if id(value) in self._objects:  # so that `is` holds, and a write is seen by both
                _, first, stand_in = self._objects[id(value)]
                self.guards.require(f"{source.variable} is {first.variable}")
            else:
                stand_in = self._stand_in(value, source)
            self._lifted[source.variable] = stand_in
        return self._lifted[source.variable]

    def lift_attribute(self, owner: Any, source: Source, name: str) -> Any:
        return self.lift(getattr(owner, name), self.guards.attribute(source, name))

    def lift_class(self, kind: type) -> Any:
        return self.lift(kind, self.guards.fixed(kind, kind.__name__))

    def _stand_in(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if issubclass(kind, Tracer | Proxy):
            return value
        if (stand_in := self.lift_numeric(value, source)) is not None:
            return stand_in
        if value is np.r_ or value is np.c_:
            self.guards.require_identity(source, value)
            return self._remember(Concatenator(self.recording, value), source)
        if purity.is_immutable(value) and kind is not tuple:
            return self.lift_constant(value, source)
        if (is_pure := purity.is_pure(value)) or purity.is_singleton(value):
            self.guards.require_identity(source, value)
            self.note(source, id(value), getattr(value, "__name__", kind.__name__))
            return value if is_pure else self._singleton(value, source)
        self.guards.require_type(source, kind)
        if kind is MethodType:
            function = self.guards.part(source, "{}.__func__", "")
            owner = self._owner(value, source)
            return self._remember(MethodType(self.lift(value.__func__, function), owner), source)
        if kind is BuiltinFunctionType and type(value.__self__) in (np.ndarray, str, *READ_ONLY):
            return self._built_in_method(value, source)
        if kind in READ_ONLY or kind is tuple or (issubclass(kind, tuple) and purity.is_pure(kind)):
            contents = self.lift_contents(value, source, kind)
            if contents is not None:
                return contents
        self.note(source, kind, f"a {kind.__name__}")
        return self.register(value, source, self.proxy(value, source))

    def lift_constant(self, value: Any, source: Source) -> Any:
        if not self.note(source, exactly(value), _brief(value)):
            self.guards.require_type(source, type(value))
            return self._remember(self.proxy(value, source), source)
        if value is None or type(value) is bool:
            self.guards.require_identity(source, value)
        else:
            self.guards.require_equal(source.variable, value)
        return value

    def _singleton(self, value: Any, source: Source) -> Any:
        fixed = self.guards.fixed(value, source.name)
        if fixed.variable not in self._lifted or self._lifted[fixed.variable] is value:
            self._lifted[fixed.variable] = self._remember(self.proxy(value, fixed), fixed)
        return self._lifted[fixed.variable]

    def _owner(self, method: Any, source: Source) -> Any:
        inner = self.guards.attribute(source, "__self__")
        name = source.name.rpartition(".")[0] or "self"
        return self.lift(method.__self__, dataclasses.replace(inner, name=name))

    def _built_in_method(self, method: Any, source: Source) -> Any:
        owner = self._owner(method, source)
        self.guards.require_equal(f"{source.variable}.__name__", method.__name__)
        later = functools.partial(_call_method, owner, method.__name__)
        return self._remember(later, source)

    def lift_contents(self, value: Any, source: Source, kind: type[Any]) -> Any:
        """A read-only `kind` that holds the lifted items of `value`, or None if it is too much."""
        keys = tuple(value) if kind in (dict, set) and len(value) <= _MAX_ITEMS else ()
        is_too_much = self._items + len(value) > _MAX_ITEMS or self._depth > _MAX_DEPTH
        if (is_too_much and self.recording.has_python) or not purity.is_immutable(keys):
            return None
        text = f"a {kind.__name__} of {_brief(keys) if keys else len(value)}"
        if not self.note(source, (kind, len(value), exactly(keys)), text):
            return None
        self._items, self._depth = self._items + len(value), self._depth + 1
        try:
            return self._contents(value, source, kind, keys)
        finally:
            self._depth -= 1

    def _contents(self, value: Any, source: Source, kind: Any, keys: tuple[Any, ...]) -> Any:
        guards = self.guards
        if kind not in (dict, set):
            guards.require(f"len({source.variable}) == {len(value)}")
            # A list of numbers is usually a shape or some axes, so it is compiled in at first.
            if all(type(item) in (int, float) for item in value):
                source = source.named(source.name)
        elif all(type(key) is str for key in keys):
            guards.require(f"tuple({source.variable}) == {guards.constant(keys)}")
        else:
            guards.require_equal(guards.read(f"tuple({source.variable})"), keys)
        places = keys if kind in (dict, set) else range(len(value))
        items = (self.lift(value[place], guards.item(source, place)) for place in places)
        if issubclass(kind, tuple):
            return self._remember(tuple.__new__(kind, items), source)
        copy = READ_ONLY[kind](self.recording, source.name)
        if type(value) is kind:
            self.register(value, source, copy)  # before its items, which may lead back to it
        kind.__init__(
            copy, keys if kind is set else zip(keys, items, strict=True) if keys else items
        )
        self._copies.append((copy, _identities(copy), source))
        return copy

    def register(self, value: Any, source: Source, stand_in: Any) -> Any:
        """`stand_in`, which stands for this very object from now on."""
        self._objects[id(value)] = value, source, stand_in
        return self._remember(stand_in, source)

    def _remember(self, stand_in: Any, source: Source) -> Any:
        self.origins[id(stand_in)] = stand_in, source
        return stand_in

    def require_unchanged(self) -> None:
        """`list.append(items, x)` and `object.__setattr__` get past a stand-in's own methods."""
        changed = [source for copy, before, source in self._copies if _identities(copy) != before]
        for stand_in, source in self.origins.values():
            changed += [source] if type(stand_in) is Proxy and attributes_of(stand_in) else []
        if changed:
            raise TraceError(f"the function changes {changed[0].name}")
        if any(array.tobytes() != before for array, before in self.recording.viewed):
            raise TraceError("the function writes to a real array that a traced one is a view of")

    def require_distinct(self, left_out: set[str]) -> None:
        """Objects that were distinct in the trace must stay so. Those of two types always are."""
        groups: dict[type, list[str]] = {}
        for value, source, _ in self._objects.values():
            groups.setdefault(type(value), []).append(source.variable)
        for group in groups.values():
            if len(group) > 1 and not left_out.issuperset(group):
                identities = ", ".join(f"id({variable})" for variable in group)
                self.guards.require(f"len({{{identities}}}) == {len(group)}")

    def release(self) -> None:
        """Lets go of the caller's objects. A trace is full of cycles, and would keep them alive.

        That shows where code counts on a finaliser, as `open(path, "w").write(text)` does.
        """
        for stand_in, _ in self.origins.values():
            if type(stand_in) is Proxy:
                handle_of(stand_in).value = None
        self._objects.clear()

    def lift_numeric(self, value: Any, source: Source) -> Any:
        """The stand-in for an array or a number, or None to treat it as any other object."""
        raise NotImplementedError

    def note(self, source: Source, fact: object, text: str) -> bool:
        """The trace is about to depend on a fact. False if that changes too often."""
        raise NotImplementedError

    def proxy(self, value: Any, source: Source) -> Any:
        raise NotImplementedError


def _identities(container: Any) -> list[int]:
    return list(
        map(id, [*container, *container.values()] if isinstance(container, dict) else container)
    )


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _brief(value: Any) -> str:
    return reprlib.repr(value) if type(value) is not int or abs(value) < 10**30 else "a large int"
