"""Steps that add primitives."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.frontends.shared.data_sizes import flat_nonzero
from refimpl.fuzzing.draft import STEPS, Draft, Step, step
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import OPS, Op, require
from refimpl.ir.types import BOOL, DTYPES, FLOAT32, is_float, kind_of
from refimpl.ops import along_axes, indexed, movement, pointwise
from refimpl.ops.randomness import RandomBits
from refimpl.ops.rounding import RoundTo
from refimpl.ops.sources import Size
from refimpl.ops.transcendental import Pow
from refimpl.tensor import Tensor, apply, maximum, minimum, source, where

_COMBINERS = ("add", "add", "add", "mul", "max", "min")
_COMMONEST = (pointwise.Add, pointwise.Sub, pointwise.Mul, pointwise.Div, pointwise.Max)
_FORMATS = ("tf32", "bf16", "tf32/away", "bf16/truncate", "tf32/even/flush")


def random_step(draft: Draft) -> Step:
    steps = STEPS | _pointwise_steps()
    return draft.random.choices(list(steps), list(steps.values()))[0]


def _pointwise_steps() -> dict[Step, float]:
    """A step for each pointwise record that needs no attribute."""
    return {
        partial(_pointwise, record): 3 if record in _COMMONEST else 0.55
        for record in OPS.values()
        if issubclass(record, pointwise.Pointwise)
        and not record.__match_args__
        and record is not pointwise.Select
    }


def _pointwise(record: type[pointwise.Pointwise], draft: Draft, x: Tensor) -> Tensor:
    if kind_of(x.dtype) not in record.kinds:
        suitable = [dtype for dtype in draft.dtypes if kind_of(dtype) in record.kinds]
        require(suitable, "this graph has no dtype for the op")
        x = x.astype(suitable[0])
    operands = [x, *(draft.partner(x) for _ in range(record.arity - 1))]
    draft.random.shuffle(operands)
    return apply(record(), *(_in_some_domain(draft, operand) for operand in operands))


def _in_some_domain(draft: Draft, x: Tensor) -> Tensor:
    """Most often x. Every function is tame either inside (-1, 1) or above 1."""
    if not is_float(x.dtype) or draft.chance(0.75):
        return x
    return abs(x) + 1.25 if draft.chance(0.5) else minimum(maximum(x, -0.875), 0.875)


@step(2)
def select(draft: Draft, x: Tensor) -> Tensor:
    condition = x if x.dtype == BOOL else x < draft.partner(x)
    condition = condition | is_nan(x) if draft.chance(0.2) else condition
    return where(condition, draft.partner(x), x)


@step(3)
def cast(draft: Draft, x: Tensor) -> Tensor:
    there = x.astype(draft.pick(*draft.dtypes * 3, BOOL, DTYPES["i32"]))
    return there.astype(x.dtype) if draft.chance(0.3) else there


@step(0.5)
def bitcast(draft: Draft, x: Tensor) -> Tensor:
    require(not np.isnan(draft.array_of(x)).any(), "the bits of a NaN are not defined")
    return x.then(pointwise.Bitcast(DTYPES[f"{draft.pick('i', 'u')}{8 * x.dtype.itemsize}"]))


@step(0.3)
def round_to(draft: Draft, x: Tensor) -> Tensor:
    return x.then(RoundTo(draft.pick(*_FORMATS)))


@step(3)
def nearly_an_identity(draft: Draft, x: Tensor) -> Tensor:
    """What a simplifier looks for. Many of these are wrong to simplify at NaN, or at a zero."""
    require(x.dtype != BOOL, "there is no arithmetic on bool")
    y = draft.partner(x)
    return draft.one_of(
        lambda: x * 1 + y,
        lambda: x + 0 - y,
        lambda: x * 0 + y,
        lambda: x - x + y,
        lambda: (x + y) - y,
        lambda: y - (-x),
        lambda: (x + 3) * 2 + 5 + y,
        lambda: x / draft.pick(2, 3, 0.1) + y,
        lambda: y * (1 / x),
        lambda: apply(Pow(), x, draft.pick(2, 3, 0.5, -1, 1)) + y,
        lambda: maximum(x + y, 0),
        lambda: minimum(maximum(x + y, 0), 6),
        lambda: where(x > 0, x, x * y),
        lambda: where(~(x < y), x, y),
    )


@step(1.5)
def constants_to_fold(draft: Draft, x: Tensor) -> Tensor:
    axis = draft.axis(x)
    positions = shapes.positions_along(x, axis).astype(x.dtype)
    length = source(x.builder, Size(x.shape[axis])).astype(x.dtype)
    folded = draft.one_of(lambda: positions * 2, lambda: length - positions, lambda: length + 1)
    return x + folded if draft.chance(0.6) else x * folded


@step(1)
def repeated_expression(draft: Draft, x: Tensor) -> Tensor:
    node = x.builder.producers.get(x.value)
    if node is None or len(node.outputs) > 1:
        return x
    again = Tensor(x.builder, x.builder.emit(node.op, *node.inputs))
    return maximum(x, draft.partner(x)) + again


@step(0.3)
def random_bits(draft: Draft, x: Tensor) -> Tensor:
    bits = draft.operand(DTYPES["u64"], ()).then(RandomBits(x.shape))
    return where((bits >> draft.pick(0, 31, 63) & 1).astype(BOOL), x, draft.partner(x))


@step(3)
def transpose(draft: Draft, x: Tensor) -> Tensor:
    return x.transpose(draft.random.sample(range(x.rank), x.rank))


@step(3)
def reshape(draft: Draft, x: Tensor) -> Tensor:
    factors: list[Dim] = []
    for size in x.shape:
        part = draft.pick(*(it for it in (1, 2, 3, 4) if size % it == 0))
        factors += [size // part, part]
    if draft.chance(0.3):
        draft.random.shuffle(factors)
    cuts = sorted(draft.random.choices(range(len(factors) + 1), k=draft.random.randint(0, 3)))
    return x.reshape(product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))


@step(1)
def broadcast(draft: Draft, x: Tensor) -> Tensor:
    require(x.rank < 5, "there are axes enough")
    shape = shapes.with_unit_axes(x.shape, draft.random.randint(0, x.rank))
    return x.reshape(shape).broadcast_to(
        draft.pick(2, 3, 9) if size == 1 else size for size in shape
    )


def _some_slice(draft: Draft, x: Tensor) -> movement.Slice:
    bounds, strides = (None, None, None, 0, 1, 2, -1, -3, 9), (1, 1, 1, 2, 3, 5, -1, -2)
    chosen = {
        axis: slice(draft.pick(*bounds), draft.pick(*bounds), draft.pick(*strides))
        for axis in draft.axes(x)
    }
    return shapes.slice_op(x.shape, chosen)


@step(3)
def take_slice(draft: Draft, x: Tensor) -> Tensor:
    return x.then(_some_slice(draft, x))


@step(1)
def update_slice(draft: Draft, x: Tensor) -> Tensor:
    where_to = _some_slice(draft, x)
    part = x.then(where_to)
    update = maximum(part, draft.partner(part))
    return x.then(indexed.UpdateSlice(where_to.starts, where_to.steps), update)


@step(1.5)
def pad(draft: Draft, x: Tensor) -> Tensor:
    before, after = (tuple(draft.pick(0, 0, 1, 3) for _ in x.shape) for _ in range(2))
    fill = x.scalar(0) if draft.chance(0.5) else draft.operand(x.dtype, ())
    return x.then(movement.Pad(before, after), fill)


@step(2)
def concatenate(draft: Draft, x: Tensor) -> Tensor:
    axis = draft.axis(x)
    parts = [x, draft.partner(x).broadcast_to(x.shape)]
    parts += [shapes.take_slice(x, axis, 1, None)] if draft.chance(0.4) else []
    draft.random.shuffle(parts)
    return shapes.concatenate(parts, axis)


@step(0.7)
def window(draft: Draft, x: Tensor) -> Tensor:
    require(x.rank < 5, "there are axes enough")
    return x.then(movement.Window(draft.axis(x), draft.pick(1, 2, 3)))


@step(2)
def gather(draft: Draft, x: Tensor) -> Tensor:
    axis = draft.axis(x)
    if draft.chance(0.25):
        return shapes.take_along_axis(x, draft.indices(x.shape[axis], x.shape), axis)
    shape = draft.pick([], [5], [draft.size()], [2, 19])
    sizes = x.shape[axis : axis + draft.pick(1, 1, 2)]
    return x.then(indexed.Gather(axis), *(draft.indices(size, shape) for size in sizes))


@step(1.5)
def scatter(draft: Draft, x: Tensor) -> Tensor:
    axis, count = draft.axis(x), draft.pick(1, 3, 6, 17)
    updates = draft.operand(x.dtype, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    op = indexed.Scatter(axis, draft.pick("set", draft.pick(*_COMBINERS)))
    return x.then(op, updates, draft.indices(x.shape[axis], [count]))


@step(0.4)
def masked_selection(draft: Draft, x: Tensor) -> Tensor:
    """x[x > y], whose size depends on data."""
    require(not draft.is_region, "its size could not leave the region")
    chosen = flat_nonzero(x > draft.partner(x))
    return x.reshape([x.type.size]).then(indexed.Gather(0), chosen)


def _terms(x: Tensor, kind: str) -> Tensor:
    """Factors are kept near 1, so that no order of multiplying them overflows."""
    if kind != "mul" or not is_float(x.dtype):
        return x
    return minimum(maximum(x * 0.125, -0.125), 0.125) + 1


@step(6)
def reduce(draft: Draft, x: Tensor) -> Tensor:
    kind, axes = draft.pick(*_COMBINERS), draft.axes(x)
    result = _terms(x, kind).reduce(kind, axes)
    return draft.one_of(lambda: result, lambda: result.without_axes(axes), lambda: x - result)


@step(1)
def arg_reduce(draft: Draft, x: Tensor) -> Tensor:
    return x.then(along_axes.ArgReduce(draft.pick("max", "min"), draft.axis(x)))


@step(1.5)
def cumulate(draft: Draft, x: Tensor) -> Tensor:
    kind = draft.pick(*_COMBINERS)
    return _terms(x, kind).then(along_axes.Cumulate(kind, draft.axis(x)))


@step(1)
def sort(draft: Draft, x: Tensor) -> Tensor:
    axis = draft.axis(x)
    order = x.then(along_axes.Argsort(axis))
    return order if draft.chance(0.4) else shapes.take_along_axis(x, order, axis)


def results_of(op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    builder = operands[0].builder
    return [Tensor(builder, it) for it in builder.emit_many(op, [it.value for it in operands])]


def weights(draft: Draft, x: Tensor, shape: list[Dim], depth: Dim) -> Tensor:
    """Weights for sums of `depth` products with x, which leave its size as it was."""
    return draft.operand(x.dtype, shape, scale=draft.elements_in([depth]) ** -0.5)


def some_precision(draft: Draft, x: Tensor) -> str:
    return draft.pick(*_FORMATS) if x.dtype == FLOAT32 and draft.chance(0.05) else ""


def matrix_transpose(x: Tensor) -> Tensor:
    return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@step(6)
def matmul(draft: Draft, x: Tensor) -> Tensor:
    require(x.rank, "a scalar has no product")
    if x.rank > 1 and draft.chance(0.15):
        return shapes.matmul(x, matrix_transpose(x))
    depth, width = x.shape[-1], draft.maybe_named(draft.size())
    batch = x.shape[:-2] if draft.chance(0.5) else ()
    if draft.chance(0.6):
        other = weights(draft, x, [*batch, depth, width], depth)
    else:
        other = matrix_transpose(weights(draft, x, [*batch, width, depth], depth))
    if x.rank > 1 and draft.chance(0.2):
        x, other = matrix_transpose(other), matrix_transpose(x)
    left, right, shape = shapes.as_matrices(x, other)
    result = left.then(along_axes.Matmul(some_precision(draft, x)), right).reshape(shape)
    return result + draft.partner(result) if draft.chance(0.4) else result
