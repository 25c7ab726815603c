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

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from refimpl.ir.op import OPS, Pattern, Primitive


class Virtualized:
    """A named slot that forwards attributes to its handler. Each thread and task has its own."""

    def __init__(self, name: str) -> None:
        self._handler: ContextVar[Any] = ContextVar(name, default=None)

    @contextmanager
    def set_handler(self, handler: Any) -> Iterator[None]:
        """Install `handler` for the length of a `with` block."""
        token = self._handler.set(handler)
        try:
            yield
        finally:
            self._handler.reset(token)

    def __getattr__(self, name: str) -> Any:
        handler = self._handler.get()
        if handler is None:
            raise AttributeError(f"{self._handler.name}.{name}: no handler is installed")
        return getattr(handler, name)


ops = Virtualized("ops")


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
