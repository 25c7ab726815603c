"""Whether what was folded gives the original's results, and if not, how it differs."""

from collections.abc import Sequence

import numpy as np

from refimpl.cli.timing import relative_difference
from refimpl.errors import TruefoldError
from refimpl.ir.types import Array, float_info, is_float

#: Absorbed scales round differently, as do the formulas that ONNX is given for ops such as log1p,
#: and a constant that another runtime would have computed. Results may then differ by this many
#: units in the last place of the largest element.
_ULPS = 64


class Disagreement(TruefoldError):
    """A check of a fold has failed."""


def compare(
    what: str,
    names: Sequence[str],
    found: Sequence[Array],
    expected: Sequence[Array],
    may_round: bool,
) -> str:
    """How well the results agree, unless it is not well enough."""
    if len(found) != len(expected):
        problem = f"it gives {len(found)} tensors, not {len(expected)}"
        raise Disagreement(f"{what} differs from the original: {problem}")
    inexact = [it for it in zip(names, found, expected, strict=True) if not same_bits(*it[1:])]
    for name, ours, theirs in inexact:
        if problem := difference(ours, theirs, may_round):
            raise Disagreement(f"{what} differs from the original: {name!r} {problem}")
    if not inexact:
        return f"{what} gives the same bits"
    return f"{what} agrees to {max(relative_difference(*it[1:]) for it in inexact):.1e}"


def same_bits(found: Array, expected: Array) -> bool:
    """NaN payloads aside."""

    def bits(x: Array) -> tuple[object, ...]:
        elements = x.tolist() if x.dtype == object else x[x == x].tobytes()
        return x.dtype, x.shape, np.asarray(x != x).tobytes(), elements

    return bits(found) == bits(expected)


def difference(found: Array, expected: Array, may_round: bool) -> str:
    """What is wrong with `found`, which has other bits, or "" if that is only rounding."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    if not is_float(expected.dtype):
        return f"has other values in {np.sum(found != expected):,} of {found.size:,} elements"
    gap, limit = relative_difference(found, expected), _ULPS * float(float_info(expected.dtype).eps)
    return "" if may_round and gap <= limit else f"is off by {gap:.1e} of its largest element"
