"""Padding with copies of a tensor's own elements."""

from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.ir.op import Check
from refimpl.ops.indexed import Gather
from refimpl.ops.pointwise import Rem
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, apply, maximum, minimum, source


def extended(x: Tensor, mode: str, axis: int, before: Dim, after: Dim) -> Tensor:
    """x padded along `axis` in NumPy's mode "edge", "reflect", "symmetric" or "wrap"."""
    return x.then(Gather(axis), _sources(x, mode, axis, before, after))


def _sources(x: Tensor, mode: str, axis: int, before: Dim, after: Dim) -> Tensor:
    """For each position along the padded axis, the position that it is a copy of."""
    size = x.shape[axis]
    x.builder.emit_many(Check(1, "<=", size, "an empty axis cannot be extended"))
    positions = source(x.builder, Iota(before + size + after))
    if mode == "edge":
        return minimum(maximum(positions - before, 0), size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": dims.maximum(2 * size - 2, 1)}[mode]
    phase = apply(Rem(), positions + -before % period, period)
    return phase if mode == "wrap" else minimum(phase, -phase + (period - int(mode == "symmetric")))
