"""ONNX's ops that select elements, so that the size of the result depends on data."""

from collections.abc import Sequence

from refimpl.frontends.onnx.converters import Context, converts
from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.frontends.shared.data_sizes import flat_nonzero, nonzero
from refimpl.frontends.shared.shapes import (
    concatenate,
    normal_axis,
    positions_along,
    take_along_axis,
    take_slice,
)
from refimpl.ir.dims import product
from refimpl.ir.graph import Value
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, TensorType
from refimpl.ops.along_axes import Argsort, Cumulate
from refimpl.ops.control import Scan, While
from refimpl.ops.indexed import Gather, Scatter
from refimpl.ops.movement import Pad
from refimpl.passes.regions import close_regions, record_region
from refimpl.tensor import Tensor, constant, maximum, minimum, where


def _stack(vectors: Sequence[Tensor]) -> Tensor:
    return concatenate([vector.reshape((1, *vector.shape)) for vector in vectors], 0)


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, an op works on the flattened tensor."""
    return (x.reshape([x.type.size]), 0) if axis is None else (x, normal_axis(axis, x.rank))


@converts("NonZero")
def non_zero(_: Context, x: Tensor) -> Tensor:
    if x.rank == 0:
        positions = flat_nonzero(x)
        return positions.broadcast_to((0, *positions.shape))
    return _stack(nonzero(x))


@converts("Compress")
def compress(_: Context, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require(condition.rank == 1, f"the condition must be a vector, not {condition.type}")
    x, axis = _along(x, axis)
    return x.then(Gather(axis), flat_nonzero(condition))


@converts("Unique")
def unique(_: Context, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    """Sorting puts equal slices side by side. NaN counts as equal to NaN."""
    x, axis = _along(x, axis)
    others, length = [at for at in range(x.rank) if at != axis], x.shape[axis]
    columns = x.transpose([*others, axis]).reshape([product(x.shape[at] for at in others), length])
    order = _lexical_order(columns)
    places = positions_along(order, 0)
    current = columns.then(Gather(1), order)
    previous = current.then(Gather(1), places - 1)
    differs = ~(current.equals(previous) | (is_nan(current) & is_nan(previous)))
    is_first = differs.reduce("max", [0]).reshape([length]) | places.equals(0)
    groups = is_first.astype(order.dtype).then(Cumulate("add", 0)) - 1
    inverse = places.then(Scatter(0, "set"), groups, order)

    starts = flat_nonzero(is_first)
    ends = take_slice(starts.then(Pad((0,), (1,)), starts.scalar(length)), 0, 1, None)
    firsts, counts = order.then(Gather(0), starts), ends - starts
    if not sorted:
        as_met = firsts.then(Argsort(0))
        firsts, counts = firsts.then(Gather(0), as_met), counts.then(Gather(0), as_met)
        inverse = as_met.then(Argsort(0)).then(Gather(0), inverse)
    return [x.then(Gather(axis), firsts), firsts, inverse, counts]


def _lexical_order(keys: Tensor) -> Tensor:
    """The order of the columns of a matrix: a stable sort by each row, the last one first."""
    builder, length = keys.builder, keys.shape[1]
    if keys.shape[0] == 1:
        return keys.reshape([length]).then(Argsort(0))

    def refine(*values: Value) -> list[Value]:
        order, key = (Tensor(builder, value) for value in values)
        return [order.then(Gather(0), key.then(Gather(0), order).then(Argsort(0))).value]

    order = positions_along(keys, 1).reshape([length])
    region = record_region(builder, [order.type, TensorType(keys.dtype, [length])], refine)
    (body,), _ = close_regions(region)
    return order.then(Scan(body, 1, 1), take_slice(keys, 0, None, None, -1))


@converts("NonMaxSuppression")
def non_max_suppression(
    context: Context,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require(boxes.rank == scores.rank == 3, f"{boxes.type} and {scores.type} need rank 3")
    order = (-scores).then(Argsort(2))
    batch, _, length = scores.shape
    boxes = boxes.broadcast_to((batch, length, 4)).reshape((batch, 1, length, 4))
    coordinates = [take_slice(boxes, 3, at, at + 1).without_axes([3]) for at in range(4)]
    edges = [
        take_along_axis(edge, order, 2) for edge in _edges(coordinates, bool(center_point_box))
    ]
    candidates = constant(context.builder, True).broadcast_to(scores.shape)
    if score_threshold is not None:
        candidates = take_along_axis(scores, order, 2) > score_threshold.reshape(())
    limit, iou_threshold = limit or order.scalar(0), iou_threshold or scores.scalar(0)
    kept = _keep_greedily(edges, candidates, limit.reshape(()), iou_threshold.reshape(()))
    image, category, rank = nonzero(kept)
    return _stack([image, category, order.then(Gather(0), image, category, rank)]).transpose([1, 0])


def _edges(coordinates: Sequence[Tensor], is_centred: bool) -> list[Tensor]:
    """The low and the high edge along one axis, and then along the other."""
    edges = []
    for first, second in zip(coordinates[:2], coordinates[2:], strict=True):
        if is_centred:
            edges += [first - second / 2, first + second / 2]
        else:
            edges += [minimum(first, second), maximum(first, second)]
    return edges


def _area(edges: Sequence[Tensor]) -> Tensor:
    return maximum(edges[1] - edges[0], 0) * maximum(edges[3] - edges[2], 0)


def _intersection_over_union(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    shared = _area([inner(x, y) for inner, x, y in zip([maximum, minimum] * 2, a, b, strict=True)])
    return shared / (_area(a) + _area(b) - shared)


def _keep_greedily(
    edges: Sequence[Tensor], candidates: Tensor, limit: Tensor, threshold: Tensor
) -> Tensor:
    """Each step keeps the first candidate of every row, and strikes out those that overlap it."""
    builder = candidates.builder

    def goes_on(*values: Value) -> list[Value]:
        steps_left, candidates, _ = (Tensor(builder, value) for value in values)
        return [((steps_left > 0) & candidates.reduce("max", range(3)).reshape(())).value]

    def step(*values: Value) -> list[Value]:
        steps_left, candidates, kept = (Tensor(builder, value) for value in values)
        ranks = positions_along(candidates, 2)
        first = where(candidates, ranks, candidates.shape[2] - 1).reduce("min", [2])
        best, is_best = [take_along_axis(edge, first, 2) for edge in edges], ranks.equals(first)
        is_out = is_best | (_intersection_over_union(best, edges) > threshold)
        results = steps_left - 1, candidates & ~is_out, kept | (candidates & is_best)
        return [result.value for result in results]

    nothing = limit.scalar(0).astype(BOOL).broadcast_to(candidates.shape)
    carried = [limit.value, candidates.value, nothing.value]
    regions = (record_region(builder, [it.type for it in carried], it) for it in (goes_on, step))
    graphs, captured = close_regions(*regions)
    return Tensor(builder, builder.emit_many(While(*graphs), [*carried, *captured])[2])
