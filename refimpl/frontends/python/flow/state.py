"""The Python state that a block can change: the variables and containers that it can reach.

A region's code runs a few times while it is traced, and not once for each step. So each change
that it makes must be found, to be undone and then carried by the region, or else refused.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python import purity
from refimpl.frontends.python.flow.forms import UNBOUND, MaybeBound, RealArrayError, ResizedError
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.python.proxies import Proxy, attributes_of, handle_of

Function = Callable[..., Any]


def cells_of(*functions: Any) -> dict[str, CellType]:
    pairs = (zip(own.__code__.co_freevars, own.__closure__ or (), strict=True) for own in functions)
    return {name: cell for pair in pairs for name, cell in pair}


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


class Machinery:
    """An object of the tracer's own. A block may reach it, but it has no state of the user's."""


class State:
    """A *place* is a variable's cell, or an item of a container that the traced code made."""

    def __init__(
        self, roots: Iterable[Any], dead: Iterable[CellType], from_outside: Collection[int]
    ) -> None:
        """`dead` cells are not read again. Stand-ins `from_outside` refuse changes themselves."""
        self.places: list[tuple[Any, Any]] = []
        self._names: dict[int, str] = {}
        #: Whether any array is within reach, and an object whose changes could not be seen.
        self.has_arrays, self.opaque = False, ""
        self._dead = [(cell, contents(cell)) for cell in dead]
        #: What must not change: the keys of each container, and the bytes of each real array.
        self._fixed: list[tuple[Any, object]] = []
        seen, pending = {id(cell) for cell, _ in self._dead}, list(roots)
        while pending:
            self.has_arrays |= issubclass(type(value := pending.pop()), Tracer | np.ndarray | Stack)
            if id(value) not in seen and id(value) not in from_outside:
                seen.add(id(value))
                pending += self._visit(value)
        self.initial = self.values()

    @property
    def names(self) -> list[str]:
        """What an error calls each place."""
        return [
            self._names.get(id(owner), "a variable") if type(owner) is CellType else f"item {key!r}"
            for owner, key in self.places
        ]

    def _visit(self, value: Any) -> Iterable[Any]:
        """Notes the places in `value`, and gives what it leads to."""
        kind = type(value)
        if kind is CellType:
            self.places.append((value, None))
            return [contents(value)]
        if kind in (list, dict, OrderedDict):
            self._fixed.append((value, keys := _keys(value)))
            self.places += [(value, key) for key in keys]
            return [value[key] for key in keys]
        if kind is set or (kind is np.ndarray and not value.dtype.hasobject):
            self._fixed += [(value, _keys(value))] if kind is set or value.flags.writeable else []
            return ()
        if issubclass(kind, tuple):
            return value
        if kind is Proxy:
            return [attributes_of(value)] if handle_of(value).source is None else ()
        if kind is MaybeBound:
            return [value.value]
        if kind is Stack or purity.is_immutable(value) or purity.is_pure(value):
            return ()
        if issubclass(kind, Machinery):
            return ()
        if kind is FunctionType:
            self._names |= {id(cell): name for name, cell in cells_of(value).items()}
            return *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)
        if kind is SimpleNamespace:
            return [vars(value)]
        if kind not in _HOLDERS:
            self.opaque = kind.__name__
        return [getattr(value, name) for name in _HOLDERS.get(kind, ())]

    def values(self) -> list[Any]:
        """What each place holds now."""
        for container, keys in self._fixed:
            if _keys(container) != keys:
                if type(container) is np.ndarray:
                    raise RealArrayError("a branch or a loop writes to a real array")
                raise ResizedError(
                    f"a branch or a loop changes the size of a {type(container).__name__}"
                )
        return [
            contents(owner) if type(owner) is CellType else owner[key] for owner, key in self.places
        ]

    def assign(self, values: Sequence[Any]) -> None:
        pairs = [*zip(self.places, values, strict=True), *(((c, None), v) for c, v in self._dead)]
        for (owner, key), value in pairs:
            if type(owner) is not CellType:
                owner[key] = value
            elif value is not UNBOUND:
                owner.cell_contents = value
            else:
                del owner.cell_contents


#: Objects that cannot change, and the attributes by which they may lead to some that can.
_HOLDERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    np.finfo: (),
    np.iinfo: (),
}


def _keys(container: Any) -> Any:
    if type(container) is np.ndarray:
        return container.shape, container.tobytes()
    return range(len(container)) if type(container) is list else list(container)
