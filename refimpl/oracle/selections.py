"""How error passes through ops that move elements, or that choose among them."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from refimpl.errors import BadIndexError
from refimpl.ir.types import INT64, Array, is_float
from refimpl.ops.along_axes import ArgReduce, Argsort, Reduce
from refimpl.ops.indexed import Gather
from refimpl.oracle.estimates import Estimate, errors_by_run, farthest, radii, widen
from refimpl.oracle.models import ErrorModel

#: With more admissible positions than this, only the range that they span is kept.
_MAX_CHOICES = 32


def moved(move: Callable[..., Array], *operands: Estimate) -> Estimate:
    """Each error goes where its element goes."""
    dtype, is_mixed = operands[0].dtype, len({operand.center.dtype for operand in operands}) > 1
    center = move(*(operand.wide if is_mixed else operand.center for operand in operands))
    has_radius = any(operand.radius is not None for operand in operands)
    choices = []
    if all(operand.is_exact or operand.choices for operand in operands):
        for number in range(max(len(operand.choices) for operand in operands)):
            choices.append(
                move(*((*operand.choices[number:], operand.center)[0] for operand in operands))
            )
    samples = tuple(move(*errors) for errors in errors_by_run(operands))
    return Estimate(
        dtype, center, samples, move(*radii(operands)) if has_radius else None, tuple(choices)
    )


def monotonic(combine: Callable[..., Array], *operands: Estimate) -> Estimate:
    """An op that never falls when an operand rises, such as a running maximum."""
    dtype = operands[0].dtype
    ends = [combine(*it) for it in zip(*(it.ends for it in operands), strict=True)]
    if is_float(dtype):
        center = combine(*(operand.wide for operand in operands))
        result = Estimate(dtype, center, radius=farthest(center, ends))
    else:
        center = combine(*(operand.center for operand in operands))
        is_loose = ends[0] != ends[1]
        result = Estimate.between(
            dtype, center, *(np.where(is_loose, end.astype(dtype), center) for end in ends)
        )
    return result.unknown_where(_touches_unknown(combine, operands))


def _touches_unknown(combine: Callable[..., Array], operands: Sequence[Estimate]) -> Array:
    """Where an unknown element, which may be NaN, has a say."""
    marks = (
        np.broadcast_to(np.where(operand.is_unknown, np.nan, 0), operand.shape)
        for operand in operands
    )
    return np.isnan(combine(*marks))


def _rows(x: Estimate, axes: Sequence[int]) -> Estimate:
    """x as a matrix, with `axes` along its rows."""
    length = math.prod(x.shape[axis] for axis in axes)
    return x.map(lambda array: np.moveaxis(array, axes, range(-len(axes), 0)).reshape(-1, length))


def _contenders(rows: Estimate, kind: str) -> Array:
    """The elements whose ranges reach that of the best in their row."""
    low, high = rows.ends if kind == "max" else (-rows.ends[1], -rows.ends[0])
    return np.where(
        np.isnan(low).any(1, keepdims=True), np.isnan(low), high >= low.max(1, keepdims=True)
    )


def extreme(model: ErrorModel, op: Reduce, x: Estimate) -> Estimate:
    """A maximum or minimum has the error of the noisiest element that may be it."""
    if not x.samples or not x.center.size:
        return monotonic(op.evaluate, x)
    center, rows = op.evaluate(x.center), _rows(x, op.axes)
    contenders = _contenders(rows, op.kind)
    winner = np.arange(len(contenders)), np.where(contenders, rows.noise, -1).argmax(1)
    result = Estimate(
        x.dtype, center, tuple(sample[winner].reshape(center.shape) for sample in rows.samples)
    )
    result = model.contested(result, (contenders.sum(1) > 1).reshape(center.shape))
    if rows.radius is None:
        return result
    radius = np.where(contenders | rows.is_unknown, rows.radius, 0).max(1)
    return result.loosened(radius.reshape(center.shape))


def position_of_extreme(op: ArgReduce, x: Estimate) -> Estimate:
    """Any element that may be the best is an admissible answer."""
    center = op.evaluate(x.center)
    if not center.size:
        return Estimate.exact(center)
    rows = _rows(x, [op.axis])
    contenders, first = _contenders(rows, op.kind), center.reshape(-1, 1)
    is_loose = (contenders & (rows.bound > 0)).any(1, keepdims=True)
    positions = np.where(contenders & is_loose, np.arange(contenders.shape[1]), first)
    count = int((positions != first).sum(1).max())
    order = np.argsort(positions == first, 1, kind="stable")[:, :count]
    others = np.take_along_axis(positions, order, 1).T.reshape(count, *center.shape)
    result = Estimate.one_of(center, [center, *others])
    if count >= _MAX_CHOICES:
        result = Estimate(INT64, center, radius=result.radius)
    return result.unknown_where(_touches_unknown(Reduce("max", (op.axis,)).evaluate, [x]))


def sorting_positions(op: Argsort, x: Estimate, may_swap_ties: bool) -> Estimate:
    """Elements whose ranges overlap form a group, within which any order is admissible."""
    center, axis = op.evaluate(x.center), op.axis
    if x.is_exact and not may_swap_ties:
        return Estimate.exact(center)
    order = np.moveaxis(center, axis, -1)
    low, high, bound = (
        np.take_along_axis(np.moveaxis(array, axis, -1), order, -1) for array in (*x.ends, x.bound)
    )
    reach = np.maximum.accumulate(high, -1)[..., :-1]
    reach_back = np.fmin.accumulate(low[..., ::-1], -1)[..., ::-1][..., 1:]
    starts = np.ones(order.shape, bool)
    starts[..., 1:] = ~(reach >= reach_back)
    firsts, group = np.flatnonzero(starts), starts.cumsum() - 1
    if not firsts.size:
        return Estimate.exact(center)
    sizes = np.diff(firsts, append=starts.size)[group]
    if not may_swap_ties:
        sizes = np.where(np.maximum.reduceat(bound.ravel(), firsts)[group] > 0, sizes, 1)

    def member(number: int) -> Array:
        places = np.where(sizes > 1, firsts[group] + number % sizes, np.arange(order.size))
        return np.moveaxis(order.ravel()[places].reshape(order.shape), -1, axis)

    if sizes.max() <= _MAX_CHOICES:
        result = Estimate.one_of(center, list(map(member, range(sizes.max()))))
    else:
        radius = np.moveaxis((sizes > 1).reshape(order.shape), -1, axis) * float(x.shape[axis])
        result = Estimate(INT64, center, radius=radius)
    return result.unknown_where(_touches_unknown(Reduce("max", (axis,)).evaluate, [x]))


def gathered(op: Gather, x: Estimate, *indices: Estimate) -> Estimate:
    """Where an index is in doubt, the result is as far off as the other elements it may name."""

    def at(*chosen: Array) -> Estimate:
        return moved(lambda it: op.evaluate(it, *chosen), x)

    result = at(*(index.center for index in indices))
    if all(index.is_exact for index in indices) or not result.center.size:
        return result
    lists = [
        index.choices or (index.center,) for index in indices if index.is_exact or index.choices
    ]
    later_axes = range(op.axis + len(indices) - len(x.shape), 0)
    doubt = np.expand_dims(sum(radii(indices)), tuple(later_axes))
    try:
        if len(lists) == len(indices) and math.prod(map(len, lists)) <= 2 * _MAX_CHOICES:
            others = [at(*it) for it in product(*lists)]
            reach = np.max(
                [farthest(result.center, [other.center]) + other.bound for other in others], 0
            )
        else:
            reach = farthest(result.center, [widen(x.ends[0].min()), widen(x.ends[1].max())])
    except BadIndexError:
        reach = np.array(np.inf)
    return result.loosened(np.where(doubt > 0, reach, 0)).unknown_where(doubt == np.inf)
