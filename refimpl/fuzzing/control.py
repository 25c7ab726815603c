"""Steps that add branches, loops and state."""

from functools import partial

from refimpl.frontends.shared import shapes
from refimpl.fuzzing.draft import Draft, Step, step
from refimpl.fuzzing.primitives import random_step, results_of
from refimpl.ir.graph import Graph
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, INT64
from refimpl.ops.control import If, Scan, While
from refimpl.tensor import Tensor, maximum


def _steps_keeping_type(inner: Draft, x: Tensor) -> Tensor:
    """The result of a few random steps that keep the type of x."""
    for _ in range(inner.pick(3, 6)):
        if inner.attempt(partial(_keeping_type, random_step(inner)), x):
            x = inner.pool[-1]
    return x


def _keeping_type(add: Step, draft: Draft, x: Tensor) -> Tensor:
    result = add(draft, x)
    require(result.shape == x.shape, "the shape has changed")
    return result.astype(x.dtype)


def _finished(inner: Draft, *results: Tensor) -> Graph:
    return inner.builder.finish([result.value for result in results])


@step(1)
def branch(draft: Draft, x: Tensor) -> Tensor:
    y, regions = draft.partner(x), []
    for _ in "then", "otherwise":
        inner, (inner_x, _y) = draft.region(x, y)
        regions.append(_finished(inner, _steps_keeping_type(inner, inner_x)))
    if draft.chance(0.5):
        condition = draft.operand(BOOL, ())
    else:
        condition = x.reduce("max", range(x.rank)).reshape(()) > draft.operand(x.dtype, ())
    return results_of(If(*regions), [condition, x, y])[0]


@step(0.8)
def loop(draft: Draft, x: Tensor) -> Tensor:
    limit = draft.between(INT64, (), 0, 4)
    operands = [x, limit.scalar(0), limit, draft.partner(x)]
    inner, (_, turn, last, _) = draft.region(*operands)
    condition = _finished(inner, turn < last)
    inner, (carried, turn, _, _) = draft.region(*operands)
    body = _finished(inner, _steps_keeping_type(inner, carried), turn + 1)
    return results_of(While(condition, body), operands)[0]


@step(0.8)
def scan(draft: Draft, x: Tensor) -> Tensor:
    require(x.rank and 0 < draft.value_of(x.shape[0]) <= 17, "the loop would be empty, or slow")
    first = shapes.take_slice(x, 0, 0, 1).reshape(x.shape[1:])
    inner, (carried, row) = draft.region(first, first)
    carried = _steps_keeping_type(inner, draft.pick(Tensor.__add__, maximum)(carried, row))
    body = _finished(inner, carried, _steps_keeping_type(inner, carried))
    return draft.pick(*results_of(Scan(body, 1, 1), [first, x]))


@step(0.8)
def state(draft: Draft, x: Tensor) -> Tensor:
    require(not draft.is_region, "a region has no state")
    kept = draft.state(x)
    result = draft.pick(Tensor.__add__, Tensor.__mul__, maximum)(kept, x)
    draft.updates[kept.value] = draft.pick(result, x).value
    return result
