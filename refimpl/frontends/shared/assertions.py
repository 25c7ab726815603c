"""Checks on data."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from refimpl.ir.builder import Builder
from refimpl.ir.op import Check
from refimpl.ir.types import BOOL
from refimpl.ops.control import If
from refimpl.tensor import Tensor

_premises: ContextVar[tuple[Tensor, ...]] = ContextVar("premises", default=())


@contextmanager
def only_if(premise: Tensor) -> Iterator[None]:
    """For work whose result is selected only if this scalar holds. Otherwise its checks pass."""
    token = _premises.set((*_premises.get(), premise))
    try:
        yield
    finally:
        _premises.reset(token)


def assert_all(truths: Tensor, message: str, error: str = "RuntimeError") -> None:
    """Stop the run unless every element is true. `error` is a key of `DATA_ERRORS`.

    It is an `if` whose second arm raises. That is an effect, so every pass keeps it, unless the
    condition folds to true.
    """
    builder, passing, failing = truths.builder, Builder(), Builder()
    failing.source = builder.source
    failing.emit_many(Check(1, "<=", 0, message, error))
    holds = truths.astype(BOOL)
    holds = holds.reduce("min", range(holds.rank)).reshape(()) if holds.rank else holds
    for premise in _premises.get():
        holds = holds | ~premise
    builder.emit_many(If(passing.finish(()), failing.finish(())), [holds.value])
