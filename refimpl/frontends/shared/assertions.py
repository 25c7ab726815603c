"""Checks on data."""

from refimpl.ir.builder import Builder
from refimpl.ir.op import Check
from refimpl.ir.types import BOOL
from refimpl.ops.control import If
from refimpl.tensor import Tensor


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
    builder.emit_many(If(passing.finish(()), failing.finish(())), [holds.value])
