"""Broadcasting a size that is 1 only when the graph runs.

A graph stretches only a literal 1, and checks that other sizes are equal. That is the common case,
and the fast one. Two kinds of size are stretched here, before the op's own converter sees them:
that of a slice of one row, and, once a check has failed, one that depends on data.
"""

from collections.abc import Sequence

from refimpl.frontends.onnx.converters import Context, Item
from refimpl.ir import dims
from refimpl.ir.dims import Dim, Expr
from refimpl.ir.op import Check
from refimpl.ir.types import Shape
from refimpl.loops.indices import replace_axes
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Pad
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, minimum, source

_ELEMENTWISE = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual
    Less LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor"""
#: The ops whose inputs broadcast together, each with how many last axes take no part in that.
_KEPT_AXES = dict.fromkeys(_ELEMENTWISE.split(), 0) | {"MatMul": 2}


def stretched_inputs(context: Context, op: str, inputs: list[Item]) -> list[Item]:
    tensors = [item for item in inputs if isinstance(item, Tensor)]
    if op not in _KEPT_AXES or len(tensors) < len(inputs):
        return inputs
    shapes = [x.shape for x in tensors]
    return [stretched(context, x, shapes, _KEPT_AXES[op]) for x in tensors]


def stretched(context: Context, x: Tensor, shapes: Sequence[Shape], kept: int = 0) -> Tensor:
    """`x`, ready to be broadcast with `shapes`, which include its own."""
    for back in range(kept + 1, x.rank + 1):
        axis, own = x.rank - back, x.shape[-back]
        sizes = [shape[-back] for shape in shapes if len(shape) >= back and shape[-back] != 1]
        if not isinstance(own, Expr) or set(sizes) == {own}:
            continue
        if context.cautious and context.builder.bound_symbols.intersection(dims.symbols_in(*sizes)):
            x = _repeated(x, axis, _broadcast_size(sizes))
        elif _is_one_row(own) and (others := [size for size in sizes if not _is_one_row(size)]):
            x = _as_one_row(x, axis, others[0])
    return x


def _is_one_row(size: Dim) -> bool:
    """Whether `size` is 1 once the axes are long, as that of `x[-1:]`. It is still checked."""
    symbols = dims.symbols_in(size)
    long_sizes = [2**30 + 1009 * position for position in range(len(symbols))]
    samples = long_sizes, [3 * it + 2 for it in reversed(long_sizes)]
    return all(dims.substitute(size, dict(zip(symbols, it, strict=True))) == 1 for it in samples)


def _as_one_row(x: Tensor, axis: int, partner: Dim) -> Tensor:
    """A slice of an empty axis has no row. It is padded with one, which nothing will read."""
    size, zeros = x.shape[axis], (0,) * x.rank
    problem = f"axis {axis} of {x.type} does not broadcast to {[partner]}"
    for low, high in (dims.minimum(partner, 1), size), (size, 1):
        x.builder.emit_many(Check(low, "<=", high, problem))
    return x.then(Pad(zeros, replace_axes(zeros, [axis], [1 - size])), x.scalar(0))


def _distance(a: Dim, b: Dim) -> Dim:
    return dims.maximum(a - b, b - a)


def _broadcast_size(sizes: Sequence[Dim]) -> Dim:
    """The first of `sizes` that is not 1."""
    if fixed := [size for size in sizes if isinstance(size, int)]:
        return fixed[0]
    *earlier, common = dict.fromkeys(sizes)
    for size in reversed(earlier):
        common += dims.minimum(_distance(size, 1), 1) * (size - common)
    return dims.maximum(common, 0)


def _repeated(x: Tensor, axis: int, length: Dim) -> Tensor:
    """`x` with `length` rows along `axis`, where it has that many, or one."""
    size = x.shape[axis]
    misfit = dims.minimum(_distance(size, 1), _distance(size, length))
    problem = f"axis {axis} of {x.type} does not broadcast to {[length]}"
    x.builder.emit_many(Check(misfit, "<=", 0, problem))
    return x.then(Gather(axis), minimum(source(x.builder, Iota(length)), size - 1))
