"""The ops of a kernel, declared once, and the bases that handlers are built on."""

from collections.abc import Callable
from functools import partial
from typing import Any

from refimpl.ir.dims import Dim
from refimpl.ir.op import OPS, Primitive, python_name
from refimpl.ir.types import DType
from refimpl.loops.indices import Variable

Variables = tuple[Variable, ...]


class DefaultHandler:
    """Sends every op that a subclass does not define to `default`, with all of its arguments.

    Besides the ops below, there is one for each pointwise primitive: operands, then attributes.
    """

    def default(self, name: str, *arguments: Any) -> Any:
        """What an op does unless it has a method of its own. Here, nothing."""

    def constant(self, value: Any, dtype: DType) -> Any:
        return self.default("constant", value, dtype)

    def index_expr(self, index: Dim) -> Any:
        """The index as an int64 value."""
        return self.default("index_expr", index)

    def load(self, buffer: Any, index: Dim, mask: Any = None) -> Any:
        """An element. Where `mask` is false it is zero, and nothing is read."""
        return self.default("load", buffer, index, mask)

    def store(self, buffer: Any, index: Dim, value: Any, combine: str | None = None) -> Any:
        """`combine` is how stores to one element merge, if there can be several."""
        return self.default("store", buffer, index, value, combine)

    def indirect_indexing(
        self, value: Any, size: Dim, mask: Any = None, check: bool = True, wrap_neg: bool = True
    ) -> Any:
        """A value as an index: negatives wrap and bad ones raise, unless there can be none."""
        return self.default("indirect_indexing", value, size, mask, check, wrap_neg)

    def reduction(self, kind: str, variables: Variables, value: Any) -> Any:
        """`value` combined over whole loops."""
        return self.default("reduction", kind, variables, value)

    def arg_reduction(self, kind: str, variables: Variables, value: Any) -> Any:
        """The number of steps before the first NaN, or else the first "max" or "min" `value`."""
        return self.default("arg_reduction", kind, variables, value)

    def dot(self, variables: Variables, left: Any, right: Any) -> Any:
        """The sum of `left * right`, with no product rounded."""
        return self.default("dot", variables, left, right)

    def scan(self, kind: str, variable: Variable, value: Any) -> Any:
        """`value` combined up to the current step."""
        return self.default("scan", kind, variable, value)

    def sort(self, variable: Variable, value: Any) -> Any:
        """The step at which the current rank's value occurs."""
        return self.default("sort", variable, value)

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        """`body()` where `mask` is true, else `other`. A kernel records it as masks on loads."""
        return self.select(mask, body(), other)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if pointwise_record(name) is None:
            known = ", ".join(sorted(map(python_name, filter(pointwise_record, OPS))))
            raise AttributeError(f"there is no kernel op named {name!r}. Pointwise ops: {known}")
        return partial(self._call_pointwise, name)

    def _call_pointwise(self, name: str, *arguments: Any, **attributes: Any) -> Any:
        if attributes:
            arguments += tuple(pointwise_record(name)(**attributes).attributes.values())
        return self.default(name, *arguments)


class WrapperHandler(DefaultHandler):
    """Forwards every op to `inner`. A subclass overrides the few that it cares about."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def default(self, name: str, *arguments: Any) -> Any:
        return getattr(self.inner, name)(*arguments)

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        return self.inner.masked(mask, body, other)


def pointwise_record(name: str) -> Any:
    """The record of the pointwise op whose method has this name, or None."""
    record = OPS.get(name.removesuffix("_"))
    return record if hasattr(record, "arity") else None


def split_call(name: str, arguments: tuple[Any, ...]) -> tuple[Primitive, tuple[Any, ...]]:
    """A pointwise call as the op with its attributes, and the operands."""
    record = pointwise_record(name)
    return record(*arguments[record.arity :]), arguments[: record.arity]
