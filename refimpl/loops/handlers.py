"""Scoped slots. A lowering calls `ops.load` or `ops.add`, and a handler gives that meaning.

The ops are declared in `protocol.py`. The other slots, on `V`, hold what a handler may ask about.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from refimpl.ir.dims import KnowsSizes
from refimpl.ir.types import is_float
from refimpl.loops.text import MockHandler


class NullHandler:
    """What a slot holds when nothing is installed. It is false, and any use names the slot."""

    def __init__(self, slot: str) -> None:
        self._slot = slot

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        slot = vars(self).get("_slot")  # a copy is asked for attributes before it has any
        raise AttributeError(f"the {slot!r} slot is not set, so it has no {name!r}")


class Virtualized:
    """A named slot that forwards attributes to its handler. Each thread and task has its own."""

    def __init__(self, name: str, default: Callable[[], Any] | None = None) -> None:
        self._handler: ContextVar[Any] = ContextVar(name)
        self._null, self._default = NullHandler(name), default

    def get_handler(self) -> Any:
        handler = self._handler.get(self._null)
        return self._default() if handler is self._null and self._default else handler

    @contextmanager
    def set_handler(self, handler: Any) -> Iterator[None]:
        """Install `handler` for the length of a `with` block. Calling this alone does nothing."""
        token = self._handler.set(handler)
        try:
            yield
        finally:
            self._handler.reset(token)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.get_handler(), name)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: OpsValue, *others: Any) -> OpsValue:
        operands = [self, *map(self._as_operand, others)]
        return getattr(ops, name)(*(operands[::-1] if reflected else operands))

    return method


class OpsValue(KnowsSizes):
    """A handler's `value`, on which Python's operators call `ops`.

    There is no `//` or `%`, because `ops.quot` and `ops.rem` round as C does, not as Python does.
    """

    __slots__ = ("value",)
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the reflected operator

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return str(self.value)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth until it runs: use ops.select or ops.masked")

    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not_")
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("and_"), _operator("and_", reflected=True)
    __or__, __ror__ = _operator("or_"), _operator("or_", reflected=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", reflected=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __eq__ = _operator("eq")

    def __ne__(self, other: object) -> Any:
        return ~ops.eq(self, self._as_operand(other))

    def _as_operand(self, other: Any) -> Any:
        """A plain number takes this value's dtype, if the handler's values have one."""
        dtype = getattr(self.value, "dtype", None)
        if dtype is None or not isinstance(other, int | float | np.number):
            return other
        if isinstance(other, float | np.floating) and not is_float(dtype):
            raise TypeError(f"{other} cannot be an operand of dtype {dtype}: use ops.cast")
        return ops.constant(other, dtype)


class _Ops(Virtualized):
    """The slot of ops. Results get operators, which come off again before a handler sees them."""

    def __getattr__(self, name: str) -> Any:
        return partial(_call, name, getattr(self.get_handler(), name))

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> OpsValue:
        return _call("masked", self.get_handler().masked, mask, lambda: _unwrap(body()), other)


def _call(name: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = method(*map(_unwrap, arguments), **{k: _unwrap(v) for k, v in options.items()})
    return result if name in ("store", "indirect_indexing") else OpsValue(result)


def _unwrap(argument: Any) -> Any:
    return argument.value if isinstance(argument, OpsValue) else argument


ops = _Ops("ops", MockHandler)
_graph, _kernel = Virtualized("graph"), Virtualized("kernel")
_debug, _interpreter = Virtualized("debug"), Virtualized("interpreter")
#: The debug handler of the innermost scope, or None. It is quick enough to ask at every call.
installed_debug_handler: Callable[[], Any] = partial(_debug._handler.get, None)


class _Slots:
    """The compiler's slots: `V.kernel` reads one, and `with V.set_kernel_handler(k):` sets it."""

    __slots__ = ()

    get_ops_handler = staticmethod(ops.get_handler)
    set_ops_handler = staticmethod(ops.set_handler)
    set_graph_handler = staticmethod(_graph.set_handler)
    set_kernel_handler = staticmethod(_kernel.set_handler)
    set_debug_handler = staticmethod(_debug.set_handler)
    set_interpreter_handler = staticmethod(_interpreter.set_handler)

    @property
    def ops(self) -> Any:
        """The handler that gives kernel ops their meaning."""
        return ops.get_handler()

    @property
    def graph(self) -> Any:
        """The lowering in progress: its `group` of nodes, and the `current_node` among them."""
        return _graph.get_handler()

    @property
    def kernel(self) -> Any:
        """The kernel that is being replayed."""
        return _kernel.get_handler()

    @property
    def debug(self) -> Any:
        """The debug printer."""
        return _debug.get_handler()

    @property
    def interpreter(self) -> Any:
        """What is running a graph."""
        return _interpreter.get_handler()


V = _Slots()
