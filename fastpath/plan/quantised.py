"""Running a quantised model in integers, when its file spells each layer in floats.

Such a file (ONNX's QDQ form, or PyTorch's pt2e) dequantises both operands of each product, and
quantises the result. A scale that stays the same along a sum can be applied after it:

    ((a - za) * sa) @ ((b - zb) * sb) = ((a - za) @ (b - zb)) * (sa * sb)

The integer sum is exact, so this rounds less than a float sum in any order. A quantize then moves
up through pools, concats and views until it cancels a dequantize, so those work on bytes too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastpath.plan.bytewise import GROUP, SIGNED, UNSIGNED
from fastpath.plan.provenance import is_view, known, limits, made_by, one_per_line, only_element
from refimpl.composites.convolution import Conv
from refimpl.composites.pooling import MaxPool
from refimpl.composites.quantisation import INT32, Dequantize, Quantize
from refimpl.ir.dims import Dim, product
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import FLOAT32
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Broadcast, Concat, Window
from refimpl.ops.precision import narrows
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.decomposition import decompose
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor, constant

#: A shorter sum gains nothing, and a longer one could overflow an int32.
_DEPTHS = range(16, 2**31 // 255**2)
#: Between these, neither a product of two scales nor a result overflows or loses bits.
_SMALLEST, _LARGEST = 2.0**-60, 2.0**40
_BYTES = SIGNED, UNSIGNED


class _Factored(NamedTuple):
    """A float tensor as int32 steps times scales of the same shape."""

    steps: Tensor
    scales: Tensor


def keep_quantised(graph: Graph) -> Graph:
    if not any(map(_is_quantised, graph.walk())):
        return graph
    graph = decompose(graph, keep=(Conv, MaxPool, Quantize, Dequantize))
    return remove_dead_code(_InIntegers().rewrite(graph))


def _is_quantised(node: Node) -> bool:
    is_in_integers = isinstance(node.op, Conv) and node.inputs[0].type.dtype == INT32
    return is_in_integers or isinstance(node.op, Dequantize)


class _InIntegers(Rewriter):
    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        op, operands, result = node.op, [Tensor(self.builder, value) for value in inputs], None
        if isinstance(op, Quantize) and _is_monotonic(*operands[1:]):
            result = _quantised(op, *operands)
        elif isinstance(op, Conv) and not narrows(op.precision):
            result = _convolution(op, *operands)
        elif isinstance(op, Matmul):
            result = _product(*operands)
        if result:
            return [result.value]
        return self.builder.emit_many(map_regions(node, keep_quantised), inputs)


def _dequantised(x: Tensor) -> tuple[Dequantize, Tensor, Tensor, Tensor] | None:
    """The op and its operands, if `x` is made from bytes and constant, ordinary scales."""
    op, operands = made_by(x)
    if not isinstance(op, Dequantize) or operands[0].dtype not in _BYTES:
        return None
    q, scale, zero = operands
    return (op, q, scale, zero) if _is_ordinary(scale) else None


def _is_ordinary(scale: Tensor) -> bool:
    scales = known(scale) if scale.dtype == FLOAT32 else None
    return scales is not None and bool(np.all((scales >= _SMALLEST) & (scales <= _LARGEST)))


def _is_monotonic(scale: Tensor, zero: Tensor) -> bool:
    """Whether quantising by these gives bytes that are in the same order as the floats."""
    return scale.rank == 0 and zero.dtype in _BYTES and _is_ordinary(scale)


def _factored(x: Tensor) -> _Factored | None:
    if found := _dequantised(x):
        op, q, scale, zero = found
        return _Factored(q.astype(INT32) - op.spread(zero, q).astype(INT32), op.spread(scale, q))
    view, operands = made_by(x)
    if view and is_view(x) and (inner := _factored(operands[0])):
        return _Factored(inner.steps.then(view), inner.scales.then(view))
    return None


def _is_in_range(depth: Dim) -> bool:
    return isinstance(depth, int) and depth in _DEPTHS


def _product(a: Tensor, b: Tensor) -> Tensor | None:
    if not (_is_in_range(a.shape[-1]) and (left := _factored(a)) and (right := _factored(b))):
        return None
    of_rows = only_element(left.scales) or one_per_line(left.scales, a.rank - 1)
    of_columns = only_element(right.scales) or one_per_line(right.scales, b.rank - 2)
    if not (of_rows and of_columns):
        return None
    return left.steps.then(Matmul(), right.steps).astype(FLOAT32) * (of_rows * of_columns)


def _convolution(op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    if op.is_depthwise(w.type):
        return _depthwise(op, x, w)
    if op.groups > 1 and w.shape[1] % GROUP != 0:  # its bytes could not be read in place
        return None
    depth = product(w.shape[1:])
    if not (_is_in_range(depth) and (image := _factored(x)) and (filters := _factored(w))):
        return None
    of_image = only_element(image.scales)
    of_filters = one_per_line(filters.scales, *range(1, w.rank))
    if not (of_image and of_filters):
        return None
    in_integers = Conv(op.strides, op.before, op.after, op.dilations, op.groups)
    scales = of_image * of_filters.reshape(of_filters.shape[:-1])
    return image.steps.then(in_integers, filters.steps).astype(FLOAT32) * scales


def _depthwise(op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    """Its sums are too short for the instructions on bytes, and are faster in floats."""
    if not (_dequantised(w) or w.dtype == INT32) or (weights := known(w)) is None:
        return None
    if w.dtype == INT32:
        largest_sum = np.abs(weights.astype(float)).sum(tuple(range(1, w.rank))).max(initial=0)
        if not largest_sum * max(map(abs, limits(x))) < 2**24:  # below which floats are exact
            return None
    filters = constant(x.builder, weights.astype(FLOAT32))
    return x.astype(FLOAT32).then(op, filters).astype(x.dtype)


def _quantised(op: Quantize, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`x` quantised, as early as it can be. That keeps every bit, since `op` is monotonic."""
    maker, operands = made_by(x)
    if (found := _dequantised(x)) and _same(found[2], scale) and _same(found[3], zero):
        return found[1]
    if maker and not _dequantised(x) and _selects_from_bytes(x):
        first, *others = (_quantised(op, operand, scale, zero) for operand in operands)
        return first.then(maker, *others)
    return x.then(op, scale, zero)


def _selects_from_bytes(x: Tensor, depth: int = 8) -> bool:
    """Whether each element is a dequantised one, which is never NaN, and none is repeated."""
    op, operands = made_by(x)
    if _dequantised(x):
        return True
    is_plain_view = is_view(x) and not isinstance(op, Broadcast | Window)
    selects = is_plain_view or isinstance(op, MaxPool | Concat)
    return selects and depth > 0 and all(_selects_from_bytes(y, depth - 1) for y in operands)


def _same(x: Tensor, y: Tensor) -> bool:
    if x.type != y.type or (first := known(x)) is None or (second := known(y)) is None:
        return False
    return np.array_equal(first, second)
