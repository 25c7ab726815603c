"""Absorbing batch norms and constant scales into the weights of the product before them.

(x @ w + b) * s is x @ (w * s) + b * s, but not to the last bit, so folding does this only if asked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refimpl.composites.composite import Composite
from refimpl.composites.convolution import Conv
from refimpl.ir.graph import Graph, Node, Value, notes_of
from refimpl.ir.types import Array, is_float
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Broadcast, Reshape
from refimpl.ops.pointwise import Add, Div, Mul, Sub
from refimpl.ops.sources import Constant
from refimpl.passes.rewriting import Rewriter
from refimpl.tensor import Tensor, constant


def absorb_scales(graph: Graph, fold: Callable[[Graph], Graph]) -> Graph:
    """`fold` makes constants of the scales beforehand. The new weights are left to fold."""
    graph = fold(_Opener().rewrite(graph))
    return _Absorber(graph).rewrite(graph)


class _Opener(Rewriter):
    """Decomposes the composites that are only a product or a scale and a shift."""

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if isinstance(node.op, Composite) and node.op.name in ("linear", "batch_norm"):
            return node.op.expand(self.builder, inputs)
        return super().node(node, inputs)


@dataclass(frozen=True)
class _Affine:
    """A value that is `product * scale + shift`, with one scale and shift for each channel."""

    product: Node
    #: The axis of the channels in the value, and in the weight.
    axis: int
    weight_axis: int
    scale: Array
    shift: Array
    largest_weight: float


class _Absorber(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.producers = graph.producers
        self.reads = graph.reads
        self.affine: dict[Value, _Affine] = {}

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        affine = self.start(node) or self.extend(node)
        if affine:
            self.affine[node.outputs[0]] = affine
        if not affine or (affine.scale == 1).all():
            return super().node(node, inputs)
        # Each step of a chain is written afresh from the product. All but the last are dead code.
        x, w = (Tensor(self.builder, self.values[value]) for value in affine.product.inputs)
        notes = self.builder.notes = replace(self.builder.notes, veto="")
        wide = w.widened()
        w = (wide * _along(wide, affine.weight_axis, affine.scale)).astype(w.dtype)
        self.builder.notes = replace(notes, veto=notes_of(affine.product).veto)
        result = x.then(affine.product.op, w).reshape(node.outputs[0].type.shape)
        self.builder.notes = notes
        if affine.shift.any():
            result = result + _along(result, affine.axis, affine.shift)
        return [result.value]

    def start(self, node: Node) -> _Affine | None:
        if not isinstance(node.op, Conv | Matmul) or not is_float(node.outputs[0].type.dtype):
            return None
        weight = node.inputs[1]
        array = self.array(weight)
        if array is None or self.reads[weight] > 1:  # a shared weight would be copied
            return None
        axes = (1, 0) if isinstance(node.op, Conv) else (-1, -1)
        return _Affine(node, *axes, np.ones(1), np.zeros(1), float(np.abs(array).max(initial=0)))

    def extend(self, node: Node) -> _Affine | None:
        operands = [
            value for value in node.inputs if value in self.affine and self.reads[value] == 1
        ]
        if len(operands) != 1:
            return None
        (x,), op = operands, node.op
        affine = self.affine[x]
        if isinstance(op, Reshape):
            keeps_channels = affine.axis == -1 and op.shape[-1:] == x.type.shape[-1:]
            return affine if keeps_channels else None
        is_first = x is node.inputs[0]
        if not isinstance(op, Add | Mul) and not (isinstance(op, Sub | Div) and is_first):
            return None
        other = self.array(node.inputs[is_first])
        if other is None or other.size != other.shape[affine.axis]:
            return None
        with np.errstate(all="ignore"):
            numbers = other.reshape(-1).astype(np.float64)
            scale = (
                op.evaluate(affine.scale, numbers) if isinstance(op, Mul | Div) else affine.scale
            )
            shift = op.evaluate(affine.shift, numbers)
            fits = all(
                np.isfinite(factor.astype(x.type.dtype)).all()
                for factor in (scale * affine.largest_weight, scale, shift)
            )
        return replace(affine, scale=scale, shift=shift) if fits else None

    def array(self, value: Value) -> Array | None:
        """The constant that `value` is, or repeats."""
        node = self.producers.get(value)
        if node and isinstance(node.op, Broadcast):
            return self.array(node.inputs[0])
        return node.op.value if node and isinstance(node.op, Constant) else None


def _along(x: Tensor, axis: int, numbers: Array) -> Tensor:
    shape = [1] * x.rank
    shape[axis] = numbers.size
    return constant(x.builder, numbers.astype(x.dtype).reshape(shape))
