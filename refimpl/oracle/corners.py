"""The elements of a pointwise result that a contract leaves open."""

from typing import Any

import numpy as np

from refimpl.ir.op import Primitive
from refimpl.ir.types import INTEGERS, Array, is_float, kind_of
from refimpl.ops import pointwise as ops
from refimpl.ops.transcendental import Atan2, Pow
from refimpl.oracle.estimates import Estimate
from refimpl.oracle.models import ErrorModel

#: The ops that can tell the two zeros apart, and which operand they look at.
_SIGN_READERS: dict[type, int] = {ops.Div: 1, ops.Bitcast: 0, Pow: 0, Atan2: 0}


def open_corners(model: ErrorModel, op: Primitive, *operands: Estimate) -> Any:
    """Where anything may come out."""
    x, y, is_open = operands[0], operands[-1], model.contract.open_corners
    match op:
        case ops.Quot() | ops.Rem() if is_open and not is_float(x.dtype):
            return (y.center == 0) | ((y.wide == -1) & (x.center == np.iinfo(x.dtype).min))
        case ops.Shl() | ops.Shr() if is_open:
            return (y.center < 0) | (y.center >= 8 * x.dtype.itemsize)
        case ops.Cast() if is_open and is_float(x.dtype) and kind_of(op.dtype) in INTEGERS:
            limits = np.iinfo(op.dtype)
            return ~((np.trunc(x.wide) >= limits.min) & (x.wide < limits.max + 1.0))
    # No contract fixes the sign or the payload of a NaN.
    is_free = isinstance(op, ops.Bitcast) and np.isnan(x.wide)
    if model.is_worst_case and (read := _operand_with_open_zeros(model, op, operands)) is not None:
        return is_free | (read.center == 0) & ((x.center != 0) | (read is x))
    return is_free


def with_other_zeros(
    model: ErrorModel, op: Primitive, operands: tuple[Estimate, ...]
) -> tuple[Estimate, ...]:
    """The operands, with the other sign on each zero whose sign matters here but is open."""
    x = _operand_with_open_zeros(model, op, operands)
    if x is None:
        return operands

    def flipped(array: Array) -> Array:
        return np.where(array == 0, -array, array)

    other = Estimate(
        x.dtype, flipped(x.center), x.samples, x.radius, tuple(map(flipped, x.choices))
    )
    return tuple(other if operand is x else operand for operand in operands)


def _operand_with_open_zeros(
    model: ErrorModel, op: Primitive, operands: tuple[Estimate, ...]
) -> Estimate | None:
    """The operand whose zeros may have either sign, if the op would notice."""
    if type(op) not in _SIGN_READERS or not is_float(operands[0].dtype):
        return None
    x = operands[_SIGN_READERS[type(op)]]
    return x if model.contract.open_corners or not x.is_exact else None
