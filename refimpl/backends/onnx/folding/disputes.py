"""The nodes whose results depend on the runtime. Folding one would change what the file does.

For each of them the specification and ONNX Runtime disagree, or the specification is silent.
Loops are not listed, since none is ever folded: without a condition input, the specification
ignores the body's condition, and ONNX Runtime obeys it.
"""

from collections.abc import Callable

import numpy as np

from refimpl.backends.onnx.folding.steps import Step, attribute_of
from refimpl.frontends.onnx.converters import dtype_from_onnx
from refimpl.ir.types import Array, is_float

_OPEN_ENDS = [2**31 - 1, 2**63 - 1]


def disputes_shape(step: Step) -> bool:
    """Whether runtimes may differ even in the sizes of the results."""
    test = _SHAPES.get(step.node.op_type)
    return test is not None and test(step)


def disputes_elements(step: Step) -> bool:
    test = _ELEMENTS.get(step.node.op_type)
    return disputes_shape(step) or (test is not None and test(step))


def _operand(step: Step, position: int) -> Array | None:
    fact = step.inputs[position] if position < len(step.inputs) else None
    return fact.array if fact else None


def _runs_back_to_an_open_end(step: Step) -> bool:
    """The specification clamps such an end, and takes nothing. ONNX Runtime runs to the start."""
    ends, steps = _operand(step, 2), _operand(step, 4)
    if ends is None or steps is None or ends.shape != steps.shape:
        return False
    return bool((np.isin(ends, _OPEN_ENDS) & (steps < 0)).any())


def _has_implied_padding(step: Step) -> bool:
    """Runtimes differ on a last window that starts in the padding, and on dilated windows."""
    node = step.node
    is_automatic = attribute_of(node, "auto_pad", b"NOTSET") != b"NOTSET"
    return is_automatic or bool(attribute_of(node, "ceil_mode"))


def _counts_in_fractions(step: Step, first: int) -> bool:
    """A size that follows from fractions depends on the precision in which it is worked out."""
    arrays = (_operand(step, position) for position in range(first, len(step.inputs)))
    return any(
        array is not None and is_float(array.dtype) and bool((array != np.floor(array)).any())
        for array in arrays
    )


def _divides_an_integer_by_zero(step: Step) -> bool:
    divisor = _operand(step, 1)
    return divisor is not None and not is_float(divisor.dtype) and not divisor.all()


def _casts_out_of_range(step: Step) -> bool:
    x, like, to = _operand(step, 0), _operand(step, 1), attribute_of(step.node, "to")
    dtype = dtype_from_onnx(to) if isinstance(to, int) else None if like is None else like.dtype
    if x is None or dtype is None or not is_float(x.dtype) or dtype.kind not in "iu":
        return False
    wide, limits = np.trunc(x.astype(np.float64)), np.iinfo(dtype)
    return not ((wide >= limits.min) & (wide < float(limits.max + 1))).all()


def _shifts_too_far(step: Step) -> bool:
    count = _operand(step, 1)
    return count is not None and bool((count >= 8 * count.itemsize).any())


_SHAPES: dict[str, Callable[[Step], bool]] = {
    "Slice": _runs_back_to_an_open_end,
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool", "ConvTranspose"], _has_implied_padding),
    **dict.fromkeys(["Resize", "Upsample"], lambda step: _counts_in_fractions(step, 1)),
    "Range": lambda step: _counts_in_fractions(step, 0),
}
_ELEMENTS: dict[str, Callable[[Step], bool]] = {
    **dict.fromkeys(["Div", "Mod"], _divides_an_integer_by_zero),
    **dict.fromkeys(["Cast", "CastLike"], _casts_out_of_range),
    "BitShift": _shifts_too_far,
}
