"""Lowering convolutions to products, and choosing the order of each value's axes in memory.

A convolution gives its result with the channels last (NHWC). An op on such a value is done in that
order too: its operands are transposed, and its result is transposed back. Simplifying then cancels
all the transposes but those at the edges, so a network stays NHWC between its convolutions.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastpath.plan.bytewise import GROUP
from fastpath.plan.costs import size_hint
from refimpl.composites.convolution import Conv
from refimpl.composites.quantisation import INT32
from refimpl.ir.dims import Dim, product
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Op
from refimpl.ir.types import Shape
from refimpl.loops.indices import replace_axes
from refimpl.ops.along_axes import ArgReduce, Cumulate, Matmul, Reduce
from refimpl.ops.indexed import Gather, UpdateSlice
from refimpl.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose, Window
from refimpl.ops.pointwise import Pointwise
from refimpl.ops.precision import narrows
from refimpl.ops.rounding import RoundTo
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor

#: The axes of a value, from the outermost in memory to the innermost.
Order = tuple[int, ...]

#: With this many filters a vector is best filled with filters, and with fewer, with places.
_MANY_FILTERS = 8
#: Ops whose result has the axes of their operands, and whose tuples have an entry for each.
_AXIS_BY_AXIS = (Pointwise, Broadcast, Slice, UpdateSlice, Pad, Concat, Reduce, ArgReduce, Cumulate)


def choose_layouts(graph: Graph) -> Graph:
    """`graph`, which has no composites but convolutions, with primitives alone."""
    has_convolutions = any(isinstance(node.op, Conv) for node in graph.walk())
    return _Arranger().rewrite(graph) if has_convolutions else graph


class _Arranger(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.orders: dict[Value, Order] = {}

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        op, operands = node.op, [Tensor(self.builder, value) for value in inputs]
        if isinstance(op, Conv):
            self.builder.origin = node.origin or op.name
            return [self.convolution(op, *operands)]
        order = next((self.orders[value] for value in inputs if value in self.orders), None)
        if order and (found := _in_order(op, order, *operands)):
            return [self.restored(*found)]
        return self.builder.emit_many(map_regions(node, choose_layouts), inputs)

    def convolution(self, op: Conv, x: Tensor, w: Tensor) -> Value:
        as_given, channels_last = tuple(range(x.rank)), (0, *range(2, x.rank), 1)
        order, channels = self.orders.get(x.value, as_given), 0
        is_whole = w.shape[1] % GROUP == 0
        if x.dtype == INT32 and (op.groups == 1 or is_whole) and isinstance(x.shape[1], int):
            # These are usually bytes, which are read in place if they lie four by four.
            order, channels = channels_last, -x.shape[1] % GROUP
            more = replace_axes((0,) * w.rank, [1], [channels])
            w = w.then(Pad((0,) * w.rank, more), w.scalar(0)) if channels else w
        margins = any(width != 0 for width in (channels, *op.before, *op.after))
        if margins or order != self.orders.get(x.value, as_given):  # a pad is stored in this order
            pad = _permuted(Pad((0, 0, *op.before), (0, channels, *op.after)), order)
            x = x.transpose(order).then(pad, x.scalar(0)).transpose(_inverse(order))
            op = replace(op, before=(0,) * len(op.before), after=(0,) * len(op.after))
        result = _convolve(op, x, w, order)
        # Small groups fill a vector only together, so their input must have its channels last too.
        filters = w.shape[0] if order[-1] == 1 else w.shape[0] // op.groups
        if size_hint(filters) < _MANY_FILTERS:
            return result.transpose(_inverse(channels_last)).value
        return self.restored(result, channels_last)

    def restored(self, arranged: Tensor, order: Order) -> Value:
        """The value whose axes `arranged` holds in `order`."""
        value = arranged.transpose(_inverse(order)).value
        if list(order) != sorted(order):
            self.orders[value] = order
        return value


def _convolve(op: Conv, x: Tensor, w: Tensor, order: tuple[int, ...]) -> Tensor:
    """The result as [batch, *places, filters]. The sum takes the axes of x in `order`.

    This is an implicit GEMM. The composite's definition gathers the windows into a matrix, but here
    the places stay axes of their own, so the windows are only a view that the kernel sums over.
    """
    batch, filters, *places = op.infer(x.type, w.type).shape
    groups, depth, multiply = op.groups, product(w.shape[1:]), Matmul(op.precision)
    if narrows(op.precision):  # once for each element, and not for each window that it is in
        x, w, multiply = (
            x.then(RoundTo(op.precision)),
            w.then(RoundTo(op.precision)),
            Matmul("ieee"),
        )
    summed = [axis for axis in order if axis != 0]
    weights = w.transpose([*summed, 0])

    windows = op.windows(x, w.shape[2:], 0)
    windows = windows.reshape((batch, groups, w.shape[1], *windows.shape[2:]))
    inside = (2 if axis == 1 else x.rank + axis - 1 for axis in summed)
    windows = windows.transpose([0, *range(3, x.rank + 1), 1, *inside])
    if groups == 1:
        weights = weights.reshape((depth, filters)).broadcast_to(
            (batch, *places[:-1], depth, filters)
        )
        return windows.reshape((batch, *places, depth)).then(multiply, weights)
    # Repeated before it is transposed, a constant stays [depth, filters], which suits vectors.
    each = (depth, groups, filters // groups)
    weights = weights.reshape(each).broadcast_to((batch, *places, *each))
    weights = weights.transpose([*range(x.rank - 1), x.rank, x.rank - 1, x.rank + 1])
    result = windows.reshape((batch, *places, groups, 1, depth)).then(multiply, weights)
    return result.reshape((batch, *places, filters))


def _in_order(op: Op, order: Order, x: Tensor, *others: Tensor) -> tuple[Tensor, Order] | None:
    """The result of `op`, computed from operands in `order`, and the order that it has."""
    match op:
        case Transpose():
            return x.transpose(order), tuple(map(op.order.index, order))
        case Window():
            return x.transpose(order).then(_permuted(op, order)), (*order, x.rank)
        case Reshape() if 0 not in (*x.shape, *op.shape):
            before, after = _orders_of_reshape(x.shape, op.shape, order)
            return x.transpose(before).then(_permuted(op, after)), after
        case Gather() if len(others) == 1 and len(order) == x.rank:
            # The axes of the indices take the place of the one that they index.
            new = [[axis + (axis > op.axis) * (others[0].rank - 1)] for axis in range(x.rank)]
            new[op.axis] = list(range(op.axis, op.axis + others[0].rank))
            result = x.transpose(order).then(_permuted(op, order), *others)
            return result, tuple(moved for axis in order for moved in new[axis])
    if not isinstance(op, _AXIS_BY_AXIS):
        return None
    first, *rest = (
        operand.transpose(order) if operand.rank else operand for operand in (x, *others)
    )
    return first.then(_permuted(op, order), *rest), order


def _permuted(op: Op, order: Order) -> Op:
    def moved(name: str, attribute: Any) -> Any:
        if name == "axis":
            return order.index(attribute)
        if name == "axes":
            return tuple(sorted(map(order.index, attribute)))
        return (
            tuple(attribute[axis] for axis in order) if isinstance(attribute, tuple) else attribute
        )

    return type(op)(**{name: moved(name, attribute) for name, attribute in op.attributes.items()})


def _orders_of_reshape(old: Shape, new: Shape, order: Order) -> tuple[Order, Order]:
    """Orders between which a reshape moves nothing. Axes that it joins go to the innermost one."""
    places = {_runs(old, new)[axis]: at for at, axis in enumerate(order) if old[axis] != 1}

    def arranged(shape: Shape, runs: list[Dim]) -> Order:
        keys = [places.get(run, len(order)) for run in runs]
        if shape[:1] == (1,):  # a batch of one stays in front
            keys[0] = -1
        return tuple(sorted(range(len(shape)), key=keys.__getitem__))

    return arranged(old, _runs(old, new)), arranged(new, _runs(new, old))


def _runs(shape: Shape, other: Shape) -> list[Dim]:
    """Two shapes are cut into runs of equal size. For each axis, the size before its run."""
    cuts, runs = {product(other[:axis]) for axis in range(len(other) + 1)}, list[Dim]()
    for before in (product(shape[:axis]) for axis in range(len(shape))):
        runs.append(before if before in cuts else runs[-1])
    return runs


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))
