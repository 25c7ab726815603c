"""Cutting a long reduction that has few results into parts, which threads can share.

The parts depend on the sizes alone, so a result is the same on any number of threads.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from refimpl.ir.dims import Dim, product
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import BOOL, TensorType, is_float
from refimpl.loops.indices import replace_axes
from refimpl.ops.along_axes import ArgReduce, Reduce
from refimpl.ops.combining import COMBINERS
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Concat, Slice
from refimpl.ops.pointwise import Cast
from refimpl.ops.sources import Iota
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor, source

#: A reduction is cut if there would be this many parts for each vector of its results.
_FEWEST_PARTS = 16
_FEWEST_ELEMENTS = 1 << 17
#: Neighbouring results are computed together, about this many at a time.
_RESULTS_AT_ONCE = 128
#: A good cut has runs of this many elements in memory, and leaves at most this share over.
_SHORTEST_RUN, _MOST_LEFT_OVER = 128, 1 / 16


def split_long_reductions(graph: Graph, parts: int) -> Graph:
    is_needed = any(_axis_to_cut(node, parts) is not None for node in graph.walk())
    return _Splitter(parts).rewrite(graph) if is_needed else graph


def _axis_to_cut(node: Node, parts: int) -> int | None:
    match node.op:
        case Reduce(kind=kind, axes=axes) if axes and kind != "mul":  # a part could overflow
            x = node.inputs[0].type
        case ArgReduce(axis=axis) if node.outputs[0].type.size == 1:
            x, axes = node.inputs[0].type, (axis,)
            if not isinstance(x.size, int):  # a part could be empty
                return None
        case _:
            return None
    if not _has_few_results(x, axes, parts) or not _may_reach(x.size, _FEWEST_ELEMENTS):
        return None
    if sum(not isinstance(x.shape[axis], int) for axis in axes) > 1:
        return None  # the one that is cut, such as a batch, might be too short to give any part
    long_enough = [axis for axis in axes if _may_reach(x.shape[axis], parts)]
    good = [axis for axis in long_enough if _cuts_well(x, axis, parts)]
    return next(iter(good or long_enough), None)


def _cuts_well(x: TensorType, axis: int, parts: int) -> bool:
    """Whether parts have long runs of memory, and little is left over for one thread to do."""
    size, others = x.shape[axis], product(replace_axes(x.shape, [axis], [1]))
    if not isinstance(size, int):
        return isinstance(others, int) and others * parts <= _FEWEST_ELEMENTS
    has_long_runs = _may_reach(product(x.shape[axis:]), parts * _SHORTEST_RUN)
    return has_long_runs and size % _part_count(size, parts) <= size * _MOST_LEFT_OVER


def _part_count(size: Dim, parts: int) -> int:
    """Somewhat fewer parts are better, if that leaves nothing over."""
    return next((count for count in range(parts, parts // 2, -1) if size % count == 0), parts)


def _has_few_results(x: TensorType, axes: Sequence[int], parts: int) -> bool:
    rows = product(size for axis, size in enumerate(x.shape[: axes[-1]]) if axis not in axes)
    vectors = (product(x.shape[axes[-1] + 1 :]) + _RESULTS_AT_ONCE - 1) // _RESULTS_AT_ONCE
    return rows * vectors in range(1, parts // _FEWEST_PARTS + 1)


def _may_reach(size: Dim, least: int) -> bool:
    return not isinstance(size, int) or size >= least


class _Splitter(Rewriter):
    def __init__(self, parts: int) -> None:
        super().__init__()
        self.parts = parts
        #: Reductions of one value read the same views of it, and so can share a pass.
        self.pieces: dict[tuple[Value, int], tuple[Tensor, Tensor]] = {}

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        op, axis = node.op, _axis_to_cut(node, self.parts)
        if axis is None:
            split = partial(split_long_reductions, parts=self.parts)
            return self.builder.emit_many(map_regions(node, split), inputs)
        x = Tensor(self.builder, inputs[0])
        if isinstance(op, ArgReduce):
            result = self.find(op.kind, x.reshape([x.type.size]))
        else:
            assert isinstance(op, Reduce)
            result = self.reduce(op, x.widened() if op.kind == "add" else x, axis).astype(x.dtype)
        return [result.reshape(node.outputs[0].type.shape).value]

    def reduce(self, op: Reduce, x: Tensor, axis: int) -> Tensor:
        parts, rest = self.cut(x, axis)
        axes = [old + (old >= axis) for old in op.axes]
        if op.kind == "add" and self.is_from_mask(x):  # narrow counts take fewer registers
            most = product(parts.shape[at] for at in axes)
            parts = parts.astype(np.min_scalar_type(most) if isinstance(most, int) else x.dtype)
        partials = _reduced(parts, op.kind, axes).astype(x.dtype)
        total = partials.reduce(op.kind, [axis]).without_axes([axis])
        return total.then(COMBINERS[op.kind](), rest.then(op)) if rest.shape[axis] != 0 else total

    def is_from_mask(self, x: Tensor) -> bool:
        node = self.builder.producers.get(x.value)
        return bool(node and isinstance(node.op, Cast) and node.inputs[0].type.dtype == BOOL)

    def find(self, kind: str, x: Tensor) -> Tensor:
        """Only the part that holds the extreme is searched, since to track positions is slower."""
        parts, rest = self.cut(x, 0)
        count, length = parts.shape
        best = _reduced(parts, kind, [1]).reshape([count]).then(ArgReduce(kind, 0))
        winners = parts.then(Gather(0), best).then(ArgReduce(kind, 1)).reshape([1]) + best * length
        if rest.shape[0] == 0:
            return winners
        left_over = source(self.builder, Iota(rest.shape[0])) + count * length
        winners = winners.then(Concat(0), left_over)
        return winners.then(Gather(0), x.then(Gather(0), winners).then(ArgReduce(kind, 0)))

    def cut(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Equal parts, along a new axis before `axis`, and the little that is left over."""
        if (x.value, axis) not in self.pieces:
            size = x.shape[axis]
            count = _part_count(size, self.parts)
            length = size // count
            parts = _piece(x, axis, 0, count * length)
            parts = parts.reshape((*x.shape[:axis], count, length, *x.shape[axis + 1 :]))
            self.pieces[x.value, axis] = (
                parts,
                _piece(x, axis, count * length, size - count * length),
            )
        return self.pieces[x.value, axis]


def _reduced(x: Tensor, kind: str, axes: Sequence[int]) -> Tensor:
    """On x86, a minimum that keeps NaN and the sign of zero costs half of such a maximum."""
    if kind == "max" and is_float(x.dtype):
        return -(-x).reduce("min", axes)
    return x.reduce(kind, axes)


def _piece(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    starts, sizes = (
        replace_axes((0,) * x.rank, [axis], [start]),
        replace_axes(x.shape, [axis], [size]),
    )
    return x if sizes == x.shape else x.then(Slice(starts, (1,) * x.rank, sizes))
