"""Type promotion: bools and the rarer integers compute as int32 or int64, as all runtimes can."""

from typing import Any

import numpy as np

from refimpl.ir.types import BOOL, INT64
from refimpl.ops import along_axes, indexed, movement, pointwise
from refimpl.ops.combining import identity
from refimpl.passes.legalisation import Rules
from refimpl.tensor import Tensor, apply

_INT32, _UINT64 = np.dtype("int32"), np.dtype("uint64")


def _is_rare(x: Tensor) -> bool:
    return x.dtype.kind in "biu" and x.dtype not in (_INT32, INT64)


def _promoted(x: Tensor, keep_order: bool) -> Tensor:
    """`x` as int32 or int64. A uint64 wraps, so it is moved down if its order matters."""
    wide = x.astype(_INT32 if x.dtype.itemsize < 4 else INT64)
    return wide + -(2**63) if keep_order and x.dtype == _UINT64 else wide


def _demoted(wide: Tensor, like: Tensor, keep_order: bool) -> Tensor:
    return (wide + -(2**63) if keep_order and like.dtype == _UINT64 else wide).astype(like.dtype)


def _on_elements(op: Any, x: Tensor, *others: Tensor) -> Tensor | None:
    """An op whose result has the dtype of x. Its other operands have that too, or are indices."""
    if not _is_rare(x):
        return None
    kind = getattr(op, "kind", op.name)
    by_order = kind in ("max", "min")
    promoted = [_promoted(other, by_order) if other.dtype == x.dtype else other for other in others]
    wide = _promoted(x, by_order).then(op, *promoted)
    if by_order and isinstance(op, along_axes.Reduce) and x.dtype != _UINT64:
        # An empty reduction gives the wide dtype's identity, which x's dtype cannot hold.
        wide = apply(_EXTREMES[kind], wide, int(identity(kind, x.dtype)))
    return _demoted(wide, x, by_order)


def _on_order(op: Any, x: Tensor, *others: Tensor) -> Tensor | None:
    """An op whose result is positions or bools."""
    if not _is_rare(x) or (isinstance(op, pointwise.Comparison) and x.dtype != BOOL):
        return None
    return _promoted(x, True).then(op, *(_promoted(other, True) for other in others))


def _select(op: pointwise.Select, condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    if not _is_rare(x):
        return None
    return condition.then(op, _promoted(x, False), _promoted(y, False)).astype(x.dtype)


def _negate(_: pointwise.Neg, x: Tensor) -> Tensor | None:
    return 0 - x if x.dtype.kind == "u" else None


_EXTREMES = {"max": pointwise.Max(), "min": pointwise.Min()}

RULES: Rules = {
    pointwise.Max: _on_elements,
    pointwise.Min: _on_elements,
    movement.Pad: _on_elements,
    indexed.Scatter: _on_elements,
    along_axes.Reduce: _on_elements,
    along_axes.Cumulate: _on_elements,
    along_axes.Matmul: _on_elements,
    pointwise.Lt: _on_order,
    pointwise.Le: _on_order,
    along_axes.ArgReduce: _on_order,
    along_axes.Argsort: _on_order,
    pointwise.Select: _select,
    pointwise.Neg: _negate,
}
