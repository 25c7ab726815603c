"""What a backend may do differently from the reference, and still be right."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from refimpl.errors import GraphError, InputError, TruefoldError
from refimpl.ir.op import OPS, Accuracy
from refimpl.ir.types import as_dtype, is_float
from refimpl.ops.rounding import Format

_CONVOLUTIONS = ("direct", "winograd", "fft")


@dataclass(frozen=True, kw_only=True)
class Contract:
    """The liberties of a candidate. The defaults allow what correct libraries do."""

    #: The format that float32 products may round their operands to, such as "tf32/truncate".
    operands: str = "ieee"
    #: The dtype that sums may accumulate in, if narrower than their own and than float32.
    accumulator: Any = None
    #: The error of a function in ulps of its result: one number, or some functions' by name.
    #: Those that are left out get 8, or 2 in a 16-bit float.
    ulps: float | Mapping[str, float] = field(default_factory=dict, hash=False)
    #: A further error, by name, in ulps of 1. Fused GELUs behave as if erf and tanh had some.
    absolute_ulps: Mapping[str, float] = field(
        default_factory=lambda: {"erf": 10, "erfc": 10, "tanh": 4}, hash=False
    )
    #: Subnormal operands and results may be zero.
    flush_to_zero: bool = True
    #: A product may go into a sum without being rounded.
    fma: bool = True
    #: A division may be a multiplication by the reciprocal.
    reciprocal: bool = True
    #: A sum of computed values may be rearranged, as by multiplying out a bracket.
    reassociation: bool = True
    #: A value may stay in a wider float than its dtype until it is stored.
    excess_precision: bool = True
    #: What C or IEEE 754 leave open may give anything: a cast out of range, an integer division by
    #: zero, a shift past the width, the sign of a zero, and the order of ties in a sort.
    open_corners: bool = True
    #: Where the graph widens 16-bit tensors, computes in float32 and rounds back, as a composite
    #: does, each step's result and each constant may be rounded to those 16 bits.
    stepwise_rounding: bool = True
    #: A sum with a 16-bit result may be added up, in 16 bits, from this many partial sums.
    split_k: int = 1
    #: How a convolution may be computed: "direct", "winograd" or "fft".
    convolution: str = "direct"

    def __post_init__(self) -> None:
        try:
            if self.operands != "ieee":
                Format.parse(str(self.operands))
            if self.accumulator is not None and not is_float(as_dtype(self.accumulator)):
                raise GraphError(f"the accumulator must be a float, not {self.accumulator}")
        except TruefoldError as error:
            raise InputError(f"contract: {error}") from None
        if type(self.split_k) is not int or self.split_k < 1:
            raise InputError(f"contract: split_k is a count from 1 up, not {self.split_k!r}")
        if self.convolution not in _CONVOLUTIONS:
            known = ", ".join(_CONVOLUTIONS)
            raise InputError(f"contract: convolution is one of {known}, not {self.convolution!r}")
        _require_budgets(
            "ulps", self.ulps if isinstance(self.ulps, Mapping) else {"exp": self.ulps}
        )
        _require_budgets("absolute_ulps", self.absolute_ulps)
        for name in (option.name for option in fields(self) if option.type == "bool"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"contract: {name} is true or false, not {getattr(self, name)!r}")

    @classmethod
    def strict(cls) -> Contract:
        """truefold's own numeric contract, which takes none of the liberties."""
        return cls(
            ulps=4,
            absolute_ulps={},
            flush_to_zero=False,
            fma=False,
            reciprocal=False,
            reassociation=False,
            excess_precision=False,
            open_corners=False,
            stepwise_rounding=False,
        )


def _require_budgets(name: str, budgets: Any) -> None:
    if not isinstance(budgets, Mapping):
        raise InputError(f"contract: {name} maps functions to numbers, as in {{'erf': 2}}")
    for function, ulps in budgets.items():
        if function not in OPS or OPS[function].accuracy is not Accuracy.BOUNDED:
            raise InputError(f"contract: {name} names {function!r}, which is no transcendental op")
        if not isinstance(ulps, Real) or not 0 <= float(ulps) < math.inf:
            raise InputError(f"contract: {name} must be numbers from 0 up, not {ulps!r}")
