"""Common subexpressions: a call that repeats an earlier one gets the earlier result."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.ir.dims import Atom, Dim, Expr
from refimpl.ir.types import DType
from refimpl.loops.instructions import Buffer
from refimpl.loops.protocol import DefaultHandler

_COMPARED_BY_VALUE = (int, str, tuple, Expr, Atom, Buffer, np.dtype)


class Deduplicator(DefaultHandler):
    """Passes each distinct call to `_first_call`. Masks go onto loads, and so into their keys."""

    def __init__(self) -> None:
        #: The condition of the enclosing `masked` calls.
        self._mask: Any = None
        #: Results, with their arguments: an id in a key is unique only while its object lives.
        self._seen: dict[Hashable, tuple[Any, tuple[Any, ...]]] = {}
        self._loads: dict[Hashable, list[Hashable]] = {}

    def _first_call(self, name: str, *arguments: Any) -> Any:
        raise NotImplementedError

    def default(self, name: str, *arguments: Any) -> Any:
        key = (name, *map(_key, arguments))
        if key not in self._seen:
            self._seen[key] = self._first_call(name, *arguments), arguments
            if name == "load":
                self._loads.setdefault(_key(arguments[0]), []).append(key)
        return self._seen[key][0]

    def constant(self, value: Any, dtype: DType) -> Any:
        return super().constant(np.array(value, dtype)[()], np.dtype(dtype))

    def load(self, buffer: Any, index: Dim, mask: Any = None) -> Any:
        return super().load(buffer, index, self._within(mask))

    def store(self, buffer: Any, index: Dim, value: Any, combine: str | None = None) -> None:
        if self._mask is not None:
            raise UnsupportedError("a store cannot be masked")
        for key in self._loads.pop(_key(buffer), ()):
            del self._seen[key]
        self._first_call("store", buffer, index, value, combine)

    def indirect_indexing(
        self, value: Any, size: Dim, mask: Any = None, check: bool = True, wrap_neg: bool = True
    ) -> Any:
        return super().indirect_indexing(value, size, self._within(mask), check, wrap_neg)

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        outer, self._mask = self._mask, self._within(mask)
        try:
            return self.select(mask, body(), other)
        finally:
            self._mask = outer

    def _within(self, mask: Any) -> Any:
        if mask is None or self._mask is None:
            return self._mask if mask is None else mask
        return self.and_(self._mask, mask)


class SimpleCSEHandler(Deduplicator):
    """Lets only the first of equal calls reach `inner`. A store forgets its buffer's loads."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def _first_call(self, name: str, *arguments: Any) -> Any:
        return getattr(self.inner, name)(*arguments)


def _key(argument: Any) -> Hashable:
    if isinstance(argument, _COMPARED_BY_VALUE):
        return argument
    if isinstance(argument, float | np.generic):  # by bits: 0.0 is not -0.0, and NaN is NaN
        return type(argument).__name__, np.array(argument).tobytes()
    return "id", id(argument)
