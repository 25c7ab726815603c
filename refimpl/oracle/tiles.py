"""Cutting a large check into tiles, each of which is a small graph of its own.

A tile is a box of one result. Bounds inference, as in Halide, goes back through the graph to the
box of each value that it needs: some rows of a product, say, or some queries of one head.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Check, Op
from refimpl.ir.types import Array, Sizes, type_of
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Slice
from refimpl.oracle.algorithm_tolerance import WITH_OWN_RULES
from refimpl.oracle.boxes import Box, Demand, demand, shape_of, slices_of, whole
from refimpl.oracle.comparing import Results
from refimpl.oracle.pieces import is_view
from refimpl.passes.decomposition import decompose
from refimpl.passes.freezing import sized_op

#: In elements. With no value past the first, not even the inside of a composite is looked at.
#: A graph is tiled if it has one past the second, until none is past the third, which fits a cache.
_SMALL_VALUE, _LARGE_VALUE, _TILE_VALUE = 2**13, 2**20, 2**18
#: Where there would be more tiles than this, they are twice as large, since each repeats the work
#: on what they share, such as the keys of a head.
_MANY_TILES = 16
#: About how many bytes a tile's estimates take, for each element of its largest value.
_BYTES_PER_ELEMENT = 252
#: The largest block from which glibc learns how much to keep.
_LARGEST_BLOCK = 63 * 2**19
#: Work is counted in computed elements. Reading one costs less, and a multiply-add far less.
_READ, _MULTIPLY_ADD = 1 / 8, 1 / 512
#: How much more work the tiles may take than the whole, since they repeat what they share.
_MAX_OVERHEAD = 2
#: A replay does each multiply-add in a dozen orders. A check whose replay is more work than the
#: second number is looked into through boxes of about the third.
_REPLAYED, _MUCH_WORK, _LITTLE_WORK = 1 / 32, 2**18, 2**17


@dataclass(frozen=True)
class Evidence:
    """What a candidate gave for a graph on some inputs."""

    graph: Graph
    arrays: Sequence[Array]
    sizes: Sizes
    got: Results
    #: If this is a tile, the position of the result that it is cut from, and where it lies in that.
    output: int | None = None
    box: Box = ()

    def tiles(self) -> Iterator["Evidence"]:
        """Parts that cover every result. It is its own only tile if it is small, or inseparable."""
        if not (self._tiler and (shapes := self._tiler.tile_shapes())):
            yield self
            return
        for at, shape in shapes.items():
            cuts = (_runs(*pair) for pair in zip(self.got[at].shape, shape, strict=True))
            yield from (_with_memory_kept(self._tiler.cut(at, box)) for box in product(*cuts))

    def around(self, at: int, index: Sequence[int]) -> "Evidence":
        """A tile with this element that is cheap to check again and again, or else the whole."""
        box = self._tiler and self._tiler.box_around(at, index)
        return self._tiler.cut(at, box) if self._tiler and box else self

    @cached_property
    def _tiler(self) -> "_Tiler | None":
        graph = self.graph
        if any(node.has_effect and not isinstance(node.op, Check) for node in graph.nodes):
            return None
        values = (*graph.inputs, *graph.producers)
        if all(math.prod(value.type.shape_at(self.sizes)) <= _SMALL_VALUE for value in values):
            return None
        for at, array in self.got.items():  # a mismatch is reported of the whole
            wanted = graph.results[at].type
            if (array.dtype, array.shape) != (wanted.dtype, wanted.shape_at(self.sizes)):
                return None
        return _Tiler(self)


def _runs(size: int, length: int) -> list[range]:
    return [range(start, min(start + length, size)) for start in range(0, size, max(length, 1))]


@dataclass
class _Plan:
    """What must be computed for some boxes of the results."""

    #: The box of each value that is needed, and what each node then needs, from the last node back.
    boxes: dict[Value, Box]
    demands: dict[Node, Demand]
    work: float = 0
    multiply_adds: int = 0
    #: The most elements of one value. Those of an input count for less, since it has no samples.
    largest: float = 0

    @property
    def replay(self) -> float:
        return self.work + self.multiply_adds * _REPLAYED


class _Tiler:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.sizes = evidence, evidence.sizes
        self.graph = decompose(evidence.graph, keep=WITH_OWN_RULES)
        self.ops: dict[Node, Op] = {}
        for node in self.graph.nodes:
            if isinstance(node.op, Check):
                node.op.enforce(self.sizes)
            else:
                self.ops[node] = sized_op(node, self.sizes)
        values = (*self.graph.inputs, *self.graph.producers)
        self.shapes = {value: value.type.shape_at(self.sizes) for value in values}
        results = (self.graph.results[at] for at in evidence.got)
        self.everything = self._plan({value: whole(self.shapes[value]) for value in results})

    def tile_shapes(self) -> dict[int, tuple[int, ...]]:
        """For each result, or for none if tiles would not pay."""
        if self.everything.largest <= _LARGE_VALUE:
            return {}
        shapes, work, largest = {}, 0.0, 0.0
        most = _TILE_VALUE * (2 if self.everything.largest > _MANY_TILES * _TILE_VALUE else 1)
        for at, array in self.evidence.got.items():
            steps = self._halvings(at, (0,) * array.ndim)
            box, plan = next(steps)
            allowed = _MAX_OVERHEAD * plan.work
            for smaller, its_plan in steps:
                is_wasteful = _count(array.shape, smaller) * its_plan.work > allowed
                is_idle = plan.largest <= min(its_plan.largest, _LARGE_VALUE / 2)
                if plan.largest <= most or is_wasteful or is_idle:
                    break
                box, plan = smaller, its_plan
            shapes[at], largest = shape_of(box), max(largest, plan.largest)
            work += _count(array.shape, box) * plan.work
        pays = work <= 2 * _MAX_OVERHEAD * self.everything.work
        return shapes if pays and largest < self.everything.largest else {}

    def box_around(self, at: int, index: Sequence[int]) -> Box | None:
        best, work = None, self.everything.replay
        if work > _MUCH_WORK:
            for number, (box, plan) in enumerate(self._halvings(at, index)):
                if plan.replay < 0.8 * work:
                    best, work = box, plan.replay
                elif number:
                    break
                if work <= _LITTLE_WORK:
                    break
        return best

    def _halvings(self, at: int, index: Sequence[int]) -> Iterator[tuple[Box, _Plan]]:
        """Ever smaller boxes with this element. Each is halved where that saves the most work."""
        result = self.graph.results[at]
        boxes = [whole(self.shapes[result])]
        while boxes:
            plans = ((box, self._plan({result: box})) for box in boxes)
            box, plan = min(plans, key=lambda pair: pair[1].work)
            yield box, plan
            boxes = []
            for axis, run in enumerate(box):
                if len(run) > 1:
                    first, second = run[: (len(run) + 1) // 2], run[(len(run) + 1) // 2 :]
                    half = first if index[axis] in first else second
                    boxes.append((*box[:axis], half, *box[axis + 1 :]))

    def _plan(self, wanted: dict[Value, Box]) -> _Plan:
        plan = _Plan(wanted, {})
        for node, op in reversed(self.ops.items()):
            if not any(value in wanted for value in node.outputs):
                continue
            shapes = [self.shapes[value] for value in (*node.inputs, *node.outputs[:1])]
            box = wanted[node.outputs[0]] if len(node.outputs) == 1 else whole(shapes[-1])
            plan.demands[node] = need = demand(op, box, shapes[-1], shapes[:-1])
            for value, part in zip(node.inputs, need.operands, strict=True):
                wanted[value] = tuple(map(_hull, wanted.get(value, part), part))
            size = math.prod(shape_of(need.result))
            if not is_view(node):
                depth = shapes[0][-1] if isinstance(op, Matmul) else 0
                plan.work += size * (1 + depth * _MULTIPLY_ADD)
                plan.multiply_adds += size * depth
                plan.largest = max(plan.largest, size)
            elif not node.inputs:
                plan.work += size * _READ
        for value in wanted.keys() & self.graph.inputs:
            read = math.prod(shape_of(wanted[value])) * _READ
            plan.work, plan.largest = plan.work + read, max(plan.largest, read)
        return plan

    def cut(self, at: int, box: Box) -> Evidence:
        result, builder, arrays = self.graph.results[at], Builder(), []
        plan = self._plan({result: box})
        #: For each value, the box of it that is made, and what stands for that and for its parts.
        made: dict[Value, Box] = {}
        parts: dict[tuple[Value, Box], Value] = {}

        def part(value: Value, wanted: Box) -> Value:
            if (value, wanted) not in parts:
                starts = (a.start - b.start for a, b in zip(wanted, made[value], strict=True))
                op = Slice(tuple(starts), (1,) * len(wanted), shape_of(wanted))
                parts[value, wanted] = builder.emit(op, parts[value, made[value]])
            return parts[value, wanted]

        for value, array in zip(self.graph.inputs, self.evidence.arrays, strict=True):
            if value in plan.boxes:
                made[value] = plan.boxes[value]
                arrays.append(array[slices_of(made[value])])
                parts[value, made[value]] = builder.input(value.name, type_of(arrays[-1]))
        for node, need in reversed(plan.demands.items()):
            builder.inherit(node)
            outputs = builder.emit_many(need.op, list(map(part, node.inputs, need.operands)))
            for value, output in zip(node.outputs, outputs, strict=True):
                made[value] = need.result if len(outputs) == 1 else whole(self.shapes[value])
                parts[value, made[value]] = output
        graph = builder.finish(part(result, box), output_names=[names_of(self.graph)[at]])
        got = np.asarray(self.evidence.got[at][slices_of(box)])
        return Evidence(graph, arrays, {}, {0: got}, at, box)


def names_of(graph: Graph) -> list[str]:
    """Those of its results."""
    return [*graph.output_names, *(value.name for value in graph.updates)]


def _hull(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop))


def _count(shape: Sequence[int], box: Box) -> int:
    """How many such boxes cover the shape."""
    return math.prod(-(-size // max(len(run), 1)) for size, run in zip(shape, box, strict=True))


def _with_memory_kept(tile: Evidence) -> Evidence:
    """Once glibc has freed a large block, it keeps twice as much for reuse.

    Otherwise each tile's memory goes back to the system, and page faults take half of the time.
    """
    sizes = (math.prod(value.type.shape_at(tile.sizes)) for value in tile.graph.producers)
    np.empty(min(max(sizes, default=0) * _BYTES_PER_ELEMENT // 2, _LARGEST_BLOCK), np.uint8)
    return tile
