"""Proxies: what traced code holds in place of a module, a function, a class or an instance.

A proxy follows Python's own rules for attributes and operators, guards each thing that they read,
and runs any Python code that they reach behind the membrane too.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from refimpl.frontends.python.guards import Source
from refimpl.frontends.python.purity import is_mutable_class

if TYPE_CHECKING:
    from refimpl.frontends.python.calls import Reader

MISSING: Any = object()

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()  # noqa: SIM905
_OPERATORS = {f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")} - {"__idivmod__"}
_OPERATORS |= {f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_PROTOCOLS = """
    neg pos abs invert bool int float complex index round trunc floor ceil hash repr str format
    bytes len iter next reversed contains getitem setitem delitem delattr enter exit fspath dir
""".split()  # noqa: SIM905
#: What a subclass of a container inherits that only reads its items.
_READERS = {"__len__", "__iter__", "__reversed__", "__contains__", "__getitem__"}
_READERS |= {"keys", "values", "items", "get"}


class Proxy:
    """Its `__dict__` holds the attributes of an instance that the traced code made."""

    __slots__ = ("__dict__", "handle")

    def __init__(self, handle: Handle) -> None:
        object.__setattr__(self, "handle", handle)
        handle.proxy = self

    def __getattribute__(self, name: str) -> Any:
        return handle_of(self).attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        handle_of(self).set_attribute(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (handle := handle_of(self)).reader.call(handle, args, kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return handle_of(self).reader.is_instance(instance, self)


def handle_of(proxy: Any) -> Handle:
    handle: Handle = object.__getattribute__(proxy, "handle")
    return handle


def attributes_of(proxy: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(proxy, "__dict__")
    return attributes


def unwrapped(value: Any) -> Any:
    """The real object behind a proxy, and any other value as it is."""
    if type(value) is MethodType:
        return MethodType(unwrapped(value.__func__), unwrapped(value.__self__))
    return handle_of(value).value if type(value) is Proxy else value


def _special(name: str) -> Any:
    return lambda self, *args: handle_of(self).special(name, args)


for _name in (*_OPERATORS, *(f"__{name}__" for name in _PROTOCOLS)):
    setattr(Proxy, _name, _special(_name))


def find(kind: type, name: str, after: type | None = None) -> tuple[Any, type]:
    """The attribute of a class as it is stored, or `MISSING`, and the class that has it."""
    bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    return next(
        ((vars(base)[name], base) for base in bases if name in vars(base)), (MISSING, object)
    )


def _runs_python(attribute: Any) -> bool:
    """Whether it is a descriptor that runs Python code when it is read."""
    return issubclass(type(attribute), property) or _is_python(type(attribute), "__get__")


def _is_python(kind: type, method: str) -> bool:
    return type(find(kind, method)[0]) is FunctionType


def _lacks(value: Any, name: str) -> bool:
    return inspect.getattr_static(value, name, MISSING) is MISSING


@dataclass(eq=False)
class Handle:
    """What a proxy stands for. One with no source is an instance that the traced code made."""

    reader: Reader
    value: Any
    source: Source | None

    def __post_init__(self) -> None:
        self.kind: Any = type(self.value)
        self.proxy: Any = None
        self.name = self.source.name if self.source else f"a {self.kind.__name__}"

    def attribute(self, name: str) -> Any:
        if name == "__class__":
            return self.reader.lift_class(self.kind)
        if name.startswith("__array") and self.kind is not ModuleType:
            return self._unguarded(name)
        if _is_python(self.kind, "__getattribute__"):
            return self._unguarded(name)
        stored, owner = find(self.kind, name)
        if type(stored) is property:
            return self.bound(name)
        if name in _READERS and type(stored) is not FunctionType and self._holds_items(owner):
            return self._reader_of_items(name)
        if self.source is not None:
            return self._outer_attribute(self.source, name, stored)
        if name in attributes_of(self.proxy) or name == "__dict__":
            return (
                object.__getattribute__(self.proxy, name)
                if name == "__dict__"
                else attributes_of(self.proxy)[name]
            )
        if stored is MISSING or type(stored) is MemberDescriptorType:
            self._require_same_in_class(name)
            return self._missing(name)
        return self.bound(name)

    def _outer_attribute(self, source: Source, name: str, stored: Any) -> Any:
        reader, guards, value = self.reader, self.reader.guards, self.value
        if issubclass(self.kind, type) and (own := find(value, name)[0]) is not MISSING:
            stored = MISSING if type(own) is property else own
        if type(stored) is cached_property and name in vars(value):
            cached = guards.item(guards.attribute(source, "__dict__"), name)
            return reader.lift(vars(value)[name], cached)
        if _runs_python(stored):
            return self._unguarded(name)
        if not _is_python(self.kind, "__getattr__"):
            found = getattr(value, name, MISSING)
            if found is not MISSING:
                return reader.lift(found, guards.attribute(source, name))
        elif not _lacks(value, name):  # a guard must not run the user's `__getattr__`
            get = self.kind.__getattribute__
            form = f"{guards.constant(get)}({{}}, {guards.constant(name)})"
            return reader.lift(get(value, name), guards.part(source, form, f".{name}"))
        guards.require(f"{guards.constant(_lacks)}({source.variable}, {guards.constant(name)})")
        return self._missing(name)

    def _missing(self, name: str) -> Any:
        if _is_python(self.kind, "__getattr__"):
            return self.bound("__getattr__")(name)
        raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")

    def bound(self, name: str, after: type | None = None) -> Any:
        """An attribute of the class, as an instance sees it. `after` is the class of a `super`."""
        reader, (stored, owner) = self.reader, find(self.kind, name, after)
        if stored is MISSING or (_runs_python(stored) and type(stored) is not property):
            self.refuse(f"{name} of {self.name} cannot be traced")
        holder = owner if after else self.kind
        source = reader.guards.attribute(reader.guards.fixed(holder, holder.__name__), name)
        if type(stored) is property:
            return reader.lift_attribute(stored, source, "fget")(self.proxy)
        found = reader.lift(getattr(holder, name), source)
        if type(stored) is classmethod:
            return MethodType(found.__func__, reader.lift_class(self.kind))
        if type(stored) is FunctionType:
            return MethodType(found, self.proxy)
        if owner is object and name in ("__init__", "__setattr__"):
            return MethodType(stored, self.proxy)
        if type(stored) is not staticmethod and hasattr(type(stored), "__get__"):
            self.refuse(f"{name} of {self.name} cannot be traced")
        return found

    def set_attribute(self, name: str, value: Any) -> None:
        stored, _ = find(self.kind, name)
        if _is_python(self.kind, "__setattr__") and self.source is None:
            self.bound("__setattr__")(name, value)
        elif _runs_python(stored) or _is_python(self.kind, "__setattr__"):
            self._refuse_change(f"{self.name}.{name}")
        elif self.source is None:
            self._require_same_in_class(name)
            object.__setattr__(self.value, name, None)  # which raises if there is no such slot
            attributes_of(self.proxy)[name] = value
        # `self.w -= step` writes into the array, and then stores the same array again.
        elif not self._holds(name, value):
            self._refuse_change(f"{self.name}.{name}")

    def _holds(self, name: str, value: Any) -> bool:
        is_slot = type(find(self.kind, name)[0]) is MemberDescriptorType
        is_own = is_slot or name in getattr(self.value, "__dict__", ())
        if not is_own or self.source is None or self.attribute(name) is not value:
            return False
        if not is_slot:  # or the store would give the instance what was its class's
            key = self.reader.guards.constant(name)
            self.reader.guards.require(f"{key} in {self.source.variable}.__dict__")
        return True

    def special(self, name: str, args: tuple[Any, ...]) -> Any:
        """What an operator or a built-in does, by the method of the class that has this name."""
        stored, owner = find(self.kind, name)
        if name == "__exit__" and args[0] is not None:
            self.reader.at_handler()
        if type(stored) is FunctionType:
            return self.bound(name)(*args)
        self._require_same_in_class(name)
        if name in _READERS and self._holds_items(owner):
            return self._reader_of_items(name)(*args)
        if owner is object and stored is not None:
            if name == "__ne__":
                is_equal = self.special("__eq__", args)
                return is_equal if is_equal is NotImplemented else not is_equal
            if name in _OPERATORS:
                return True if name == "__eq__" and args[0] is self.proxy else NotImplemented
            if name == "__bool__":
                return find(self.kind, "__len__")[0] is MISSING or len(self.proxy) > 0
            if name == "__hash__":
                return id(self.value)
            if name == "__str__" or (name, args) == ("__format__", ("",)):
                return repr(self.proxy) if name == "__str__" else str(self.proxy)
        if name == "__delattr__" and self.source is None:
            return object.__delattr__(self.proxy, *args)
        if name in ("__setitem__", "__delitem__", "__delattr__"):
            if name != "__setitem__" or self.special("__getitem__", args[:1]) is not args[1]:
                self._refuse_change(self.name)
            if self._holds_items(owner):
                return None
        return self.reader.unguarded(self._cannot_trace, _operate, name, self.value, *args)

    def _holds_items(self, owner: type) -> bool:
        return owner in (tuple, list, dict, OrderedDict) or (
            issubclass(owner, dict) and owner.__module__ == "collections"
        )

    def _reader_of_items(self, name: str) -> Any:
        # The guards use these methods too, so they must not be the user's.
        if (
            not any(_is_python(self.kind, reader) for reader in _READERS)
            and self._items is not None
        ):
            if name != "__getitem__" or find(self.kind, "__missing__")[0] is MISSING:
                return getattr(self._items, name)
            return lambda key: (
                self._items[key] if key in self._items else self._unguarded(name)(key)
            )
        return self._unguarded(name)

    @cached_property
    def _items(self) -> Any:
        base = next(it for it in (tuple, list, dict) if issubclass(self.kind, it))
        return self.source and self.reader.lift_contents(self.value, self.source, base)

    def _require_same_in_class(self, name: str) -> None:
        """A class can gain a method later."""
        if is_mutable_class(self.kind):
            constant, stored = self.reader.guards.constant, find(self.kind, name)[0]
            lookup = f"{constant(find)}({constant(self.kind)}, {constant(name)})[0]"
            self.reader.guards.require(f"{lookup} is {constant(stored)}")

    def _unguarded(self, name: str) -> Any:
        return self.reader.unguarded(self._cannot_trace, getattr, self.value, name)

    @property
    def _cannot_trace(self) -> str:
        if self.source and self.reader.keeps_changing(self.source):
            return f"{self.name} keeps changing"
        if self.kind is np.ndarray or issubclass(self.kind, np.generic):
            return f"{self.name} has dtype {self.value.dtype}, which is not compiled"
        if self.kind in (list, tuple, dict, set):
            return f"{self.name} is too large to guard, or has keys that can change"
        if hasattr(self.kind, "__array__"):
            own = f"{self.name} is a {self.kind.__name__}, which has its own meaning"
            return f"{own} (for its elements alone, pass np.asarray of it)"
        return f"this use of {self.name}, a {self.kind.__name__}, cannot be traced"

    def _refuse_change(self, what: str) -> NoReturn:
        self.refuse(
            f"the function changes {what}, which a graph cannot do for its caller",
            "Write into an array, with [...] =, or return a new object",
        )

    def refuse(self, cause: str, advice: str = "") -> NoReturn:
        self.reader.recording.refuse(cause, advice)


def _operate(name: str, value: Any, *args: Any) -> Any:
    if name == "__iter__":  # which also works by `__getitem__`
        return iter(value)
    if (method := getattr(type(value), name, None)) is None:
        raise TypeError(f"a {type(value).__name__} has no {name}")
    return method(value, *args)
