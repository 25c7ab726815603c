"""The `ops` slot. A lowering calls `ops.load` or `ops.add`, and a handler gives that meaning.

A handler has a method for each pointwise primitive (operands first, then attributes), and these:

    constant(value, dtype)
    index_expr(index)                        the index as an int64 value
    load(buffer, index, mask)                zero, and no read, where `mask` is false
    store(buffer, index, value, combine)     `combine` is None, or how repeated stores merge
    indirect_indexing(value, size, mask)     a value as an index: negatives wrap, bad ones raise
    reduction(kind, variables, value)        `value` combined over whole loops
    dot(variables, left, right)              the sum of `left * right`, with no product rounded
    scan(kind, variable, value)              `value` combined up to the current step
    sort(variable, value)                    the step at which the current rank's value occurs

Lowerings may also call `masked(mask, body, other)`, which is recorded as masks on loads.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from refimpl.ir.op import OPS, Pattern, Primitive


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


ops = Virtualized("ops")
_graph, _kernel = Virtualized("graph"), Virtualized("kernel")
_debug, _interpreter = Virtualized("debug"), Virtualized("interpreter")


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
        """The graph that is being lowered."""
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


class PointwiseByRecord:
    """A base for handlers that treat all pointwise ops alike, in `pointwise(op, operands)`."""

    def pointwise(self, op: Primitive, operands: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        record: Any = OPS.get(name.removesuffix("_"))
        if getattr(record, "pattern", None) is not Pattern.POINTWISE:
            raise AttributeError(f"there is no kernel op named {name!r}")

        def call(*arguments: Any) -> Any:
            operand_count = len(arguments) - len(record.__match_args__)
            return self.pointwise(record(*arguments[operand_count:]), arguments[:operand_count])

        return call
