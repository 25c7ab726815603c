"""ONNX's If, Loop and Scan.

A region has one type for each value. Where a branch or a step changes a shape or a sequence, the
condition is decided, and the loop unrolled, while the model is read.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from refimpl.errors import TruefoldError, UnsupportedError
from refimpl.frontends.onnx.converters import (
    LOOP_VARIABLE,
    Context,
    Item,
    NotKnownError,
    converts,
    scalar,
)
from refimpl.frontends.onnx.defaults import KnownByDefault
from refimpl.frontends.onnx.scopes import Subgraph
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir import dims
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Value
from refimpl.ir.op import Check, Op, require
from refimpl.ir.types import BOOL, INT64, TensorType
from refimpl.ops.control import If, Scan, While
from refimpl.ops.sources import Iota
from refimpl.passes.regions import OpenRegion, close_regions, record_region
from refimpl.tensor import Tensor, constant, source

_MAX_UNROLLED_STEPS = 10_000


class _NoRegionError(UnsupportedError):
    """A subgraph does something that a region cannot."""

    def __init__(self, problem: str = "a subgraph gives a sequence or an optional") -> None:
        super().__init__(problem)


def _values(items: Sequence[Item]) -> list[Value]:
    values = [item.value for item in items if isinstance(item, Tensor)]
    if len(values) < len(items):
        raise _NoRegionError
    return values


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _record(
    builder: Builder, types: Sequence[TensorType], body: Callable[..., Sequence[Item]]
) -> OpenRegion:
    return record_region(
        builder, types, lambda *values: _values(body(*(Tensor(builder, value) for value in values)))
    )


def _emit(
    builder: Builder, op: Callable[..., Op], regions: list[OpenRegion], operands: Sequence[Tensor]
) -> list[Tensor]:
    graphs, captured = close_regions(*regions)
    results = builder.emit_many(op(*graphs), [*_values(operands), *captured])
    return [Tensor(builder, value) for value in results]


def _truth(item: Item) -> Tensor:
    require(isinstance(item, Tensor) and item.dtype == BOOL, "a condition must be a bool tensor")
    assert isinstance(item, Tensor)
    return scalar(item)


def _verdict(context: Context, condition: Tensor) -> bool | None:
    known = context.known[condition.value]
    return None if known is None or known.dtype == object else bool(known)


@converts("If")
def if_(
    context: Context, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Item]:
    condition = _truth(condition)
    known = context.known
    is_default = isinstance(known, KnownByDefault) and known.defaults_behind(condition.value)
    if is_default or _verdict(context, condition) is None:
        # A default decides only if the branches cannot both stay.
        with suppress(TruefoldError if is_default else _NoRegionError):
            regions = [
                _record(context.builder, [], subgraph) for subgraph in (then_branch, else_branch)
            ]
            if _types(regions[0].results) == _types(regions[1].results):
                return _emit(context.builder, If, regions, [condition])
    holds = context.constant(condition, "branches differ in shape, so its condition")
    return then_branch() if holds else else_branch()


@converts("Loop")
def loop(
    context: Context, limit: Any = None, condition: Any = None, *carried: Item, body: Subgraph
) -> Sequence[Item]:
    require(limit or condition, "with no trip count and no condition, it never ends")
    require(len(body.proto.output) > len(carried), "its body gives too few outputs")
    limit, condition = limit and scalar(limit), condition and _truth(condition)
    try:
        return _rolled_loop(context, limit, condition, carried, body)
    except _NoRegionError:
        pass
    except NotKnownError as error:
        if LOOP_VARIABLE not in error.values:
            raise
    return _unrolled_loop(context, limit, condition, list(carried), body)


def _rolled_loop(
    context: Context, limit: Tensor | None, condition: Tensor | None, carried: Any, body: Subgraph
) -> list[Tensor]:
    builder, true = context.builder, constant(context.builder, True)
    stops_early = False

    def step(number: Tensor, _: Tensor, *state: Tensor) -> list[Item]:
        nonlocal stops_early
        go_on, *results = body(number, true, *state, repeats=True)
        go_on = true if condition is None else _truth(go_on)
        stops_early = not _verdict(context, go_on)
        return [number + 1, go_on, *results]

    def test(number: Tensor, go_on: Tensor, *_: Tensor) -> list[Tensor]:
        return [go_on if limit is None else go_on & (number < limit)]

    state = [constant(builder, INT64.type(0)), condition or true, *carried]
    types = _types(_values(state))
    region = _record(builder, types, step)
    if _types(region.results[: len(state)]) != types:
        raise _NoRegionError
    if len(region.results) == len(state):
        return _emit(builder, While, [_record(builder, types, test), region], state)[2:]
    # A row from each step is stacked, so the number of steps is a size.
    if stops_early or limit is None:
        raise _NoRegionError
    starts = condition is None or bool(context.constant(condition, "first condition"))
    (length,) = context.sizes(limit, "trip count") if starts else [0]
    number, _, *parameters = region.parameters
    return _emit(
        builder,
        lambda graph: Scan(graph, len(carried), 1),
        [OpenRegion([*parameters, number], region.nodes, region.results[2:])],
        [*carried, source(builder, Iota(dims.maximum(length, 0)))],
    )


def _unrolled_loop(
    context: Context, limit: Tensor | None, condition: Any, carried: list[Item], body: Subgraph
) -> list[Item]:
    builder, true = context.builder, constant(context.builder, True)
    reason = "steps differ in shape or are stacked, so its"
    last = None if limit is None else context.integer(limit, f"{reason} trip count")
    rows = []
    for number in count():
        if last is not None and number >= last:
            break
        if condition and not context.constant(condition, f"{reason} condition"):
            break
        if number == _MAX_UNROLLED_STEPS:
            raise UnsupportedError(f"it cannot be unrolled past {_MAX_UNROLLED_STEPS:,} steps")
        go_on, *results = body(constant(builder, INT64.type(number)), true, *carried)
        carried, condition = results[: len(carried)], condition and _truth(go_on)
        rows.append([Tensor(builder, value) for value in _values(results[len(carried) :])])
    if rows or len(body.proto.output) == len(carried) + 1:
        return [*carried, *(stack(column, 0) for column in zip(*rows, strict=True))]
    first = constant(builder, INT64.type(0))
    never_run = _record(builder, [], lambda: body(first, true, *carried)[len(carried) + 1 :])
    types = _types(never_run.results)
    return [
        *carried,
        *(
            first.astype(tensor_type.dtype).broadcast_to((0, *tensor_type.shape))
            for tensor_type in types
        ),
    ]


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    expanded = [tensor.reshape(shapes.with_unit_axes(tensor.shape, axis)) for tensor in tensors]
    return shapes.concatenate(expanded, axis)


@converts("Scan")
def scan(
    context: Context,
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    def run(*tensors: Tensor) -> list[Tensor]:
        carried = len(tensors) - num_scan_inputs
        require(0 <= carried < len(tensors), f"it has no {num_scan_inputs} inputs to scan")
        ways = _ways(tensors[carried:], scan_input_axes, scan_input_directions or directions)
        rows = [_reversed(_move_axis(x, axis, 0), backwards) for x, axis, backwards in ways]
        results = _scan(lambda *it: body(*it, repeats=True), tensors[:carried], rows)
        ways = _ways(results[carried:], scan_output_axes, scan_output_directions)
        stacked = [_move_axis(_reversed(x, backwards), 0, axis) for x, axis, backwards in ways]
        return results[:carried] + stacked

    if context.opset >= 9:
        return run(*inputs)
    if inputs[0] is not None:
        raise UnsupportedError("sequence_lens is not supported")
    return _scan(run, [], inputs[1:])  # in opset 8, everything has a batch axis


def _scan(
    step: Callable[..., Sequence[Item]], carried: Sequence[Tensor], scanned: Sequence[Tensor]
) -> list[Tensor]:
    require(all(x.rank for x in scanned), "a scalar cannot be scanned")
    builder, length = scanned[0].builder, scanned[0].shape[0]
    for x in scanned:
        builder.emit_many(Check(x.shape[0], "==", length, "the scanned inputs need one length"))
    types = [*(x.type for x in carried), *(TensorType(x.dtype, x.shape[1:]) for x in scanned)]
    return _emit(
        builder,
        lambda graph: Scan(graph, len(carried), len(scanned)),
        [_record(builder, types, step)],
        [*carried, *(x.reshape((length, *x.shape[1:])) for x in scanned)],
    )


def _ways(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    """Each tensor, with the axis and the direction in which it is scanned."""
    axes, directions = axes or [0] * len(tensors), directions or [0] * len(tensors)
    require(len(axes) == len(directions) == len(tensors), "it needs one axis and direction each")
    return list(zip(tensors, axes, directions, strict=True))


def _move_axis(x: Tensor, origin: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(origin, x.rank)))
    return x.transpose(order)


def _reversed(x: Tensor, backwards: int) -> Tensor:
    return shapes.take_slice(x, 0, None, None, -1) if backwards else x
