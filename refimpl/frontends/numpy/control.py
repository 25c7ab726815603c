"""Branches and loops that stay in the graph. On real arrays, each is plain Python."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import InputError, TraceError
from refimpl.frontends.numpy.promotion import is_weak, to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.ir.graph import Value
from refimpl.ir.op import Op
from refimpl.ir.trees import flatten, map_leaves
from refimpl.ir.types import BOOL, TensorType
from refimpl.ops.control import If, Scan, While
from refimpl.passes.regions import OpenRegion, close_regions, record_region
from refimpl.tensor import Tensor

Function = Callable[..., Any]


def cond(condition: Any, then: Function, otherwise: Function, *operands: Any) -> Any:
    """`then(*operands) if condition else otherwise(*operands)`. Only the chosen one ever runs."""
    if not (callable(then) and callable(otherwise)):
        raise InputError("cond takes two functions. To choose between two arrays, use np.where")
    if not isinstance(condition, Tracer):
        return map_leaves(_own_copy, (then if condition else otherwise)(*operands))
    recording, structures = condition.recording, []

    def arm(function: Function) -> Any:
        structures.append(flatten(returned := function(*operands))[1])
        return _nested_as(structures[0], returned)

    with recording.step("cond"):
        truth = _truth(recording, condition).value
        arms = [_region(recording, [], partial(arm, it)) for it in (then, otherwise)]
        graphs, captured = close_regions(*arms)
        return _emit(recording, If(*graphs), [truth, *captured], structures[0])


def while_loop(condition: Function, body: Function, carried: Any) -> Any:
    """`while condition(carried): carried = body(carried)`, and then `carried`.

    It is an array, or tuples, lists and dicts of them, whose types must not change.
    """
    recording = Recording.active()
    if recording is None:
        carried = map_leaves(_own_copy, carried)
        while condition(carried):
            carried = body(carried)
        return carried
    with recording.step("while_loop"):
        start, structure = _values(recording, carried)

        def test(*leaves: Tracer) -> Tracer:
            holds = condition(map_leaves(leaves.__getitem__, structure))
            return Tracer.of(recording, _truth(recording, holds))

        def step(*leaves: Tracer) -> Any:
            return _next(
                recording, body(map_leaves(leaves.__getitem__, structure)), leaves, structure
            )

        types = [value.type for value in start]
        graphs, captured = close_regions(
            *(_region(recording, types, it, _arrays(carried)) for it in (test, step))
        )
        return _emit(recording, While(*graphs), start + captured, structure, _arrays(carried))


def scan(body: Function, carried: Any, scanned: Any) -> tuple[Any, Any]:
    """`for row in scanned: carried, result = body(carried, row)`.

    Gives the last `carried`, and the results stacked. Each of the three may be nested.
    """
    recording = Recording.active()
    if recording is None:
        return _scan_arrays(body, map_leaves(_own_copy, carried), scanned)
    with recording.step("scan"):
        (start, structure), (whole, row_structure) = (
            _values(recording, carried),
            _values(recording, scanned),
        )
        returned = []

        def step(*leaves: Tracer) -> Any:
            before, rows = leaves[: len(start)], leaves[len(start) :]
            row = map_leaves(rows.__getitem__, row_structure)
            after, result = _pair(body(map_leaves(before.__getitem__, structure), row))
            returned.append((_next(recording, after, before, structure), result))
            return returned[0]

        types = [value.type for value in start] + [
            TensorType(value.type.dtype, value.type.shape[1:]) for value in whole
        ]
        (graph,), captured = close_regions(_region(recording, types, step, _arrays(carried)))
        op = Scan(graph, len(start), len(whole))
        return _emit(
            recording, op, start + whole + captured, flatten(returned[0])[1], _arrays(carried)
        )


def _scan_arrays(body: Function, carried: Any, scanned: Any) -> tuple[Any, Any]:
    arrays, structure = flatten(scanned)
    if len({len(array) for array in arrays}) != 1 or not len(arrays[0]):
        raise InputError("scan: untraced, it needs arrays of one length, with at least one row")
    results = []
    for rows in zip(*arrays, strict=True):
        carried, result = _pair(body(carried, map_leaves(rows.__getitem__, structure)))
        results.append(flatten(result)[0])
    stacked = [np.stack(rows) for rows in zip(*results, strict=True)]
    return carried, map_leaves(stacked.__getitem__, flatten(result)[1])


def _pair(returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TraceError("the body of a scan returns a pair, (carried, result)")
    return returned[0], returned[1]


def _own_copy(leaf: Any) -> Any:
    """What passes through a region is a new array, or a scalar with a dtype, traced or not."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf if isinstance(leaf, Tracer) else np.asarray(leaf)[()]


def _truth(recording: Recording, condition: Any) -> Tensor:
    truth = to_tensor(recording, condition, BOOL)
    if isinstance(truth.type.size, int) and truth.type.size != 1:
        raise TraceError(f"a condition has one element, but this is {truth.type}: use any or all")
    return truth.reshape(())


def _values(recording: Recording, tree: Any) -> tuple[list[Value], Any]:
    leaves, structure = flatten(tree)
    return [to_tensor(recording, leaf).value for leaf in leaves], structure


def _arrays(tree: Any) -> set[int]:
    """The leaves that are arrays, even if their rank is 0, and not scalars."""
    return {at for at, leaf in enumerate(flatten(tree)[0]) if isinstance(leaf, np.ndarray)}


def _next(recording: Recording, after: Any, before: Sequence[Tracer], structure: Any) -> Any:
    """What a step gave, where a Python number takes the dtype of what it replaces."""
    leaves = flatten(_nested_as(structure, after))[0]
    leaves = [
        Tracer.of(recording, to_tensor(recording, new, old.dtype)) if is_weak(new) else new
        for new, old in zip(leaves, before, strict=True)
    ]
    return map_leaves(leaves.__getitem__, structure)


def _nested_as(structure: Any, tree: Any) -> Any:
    """`tree`, with the keys of its dicts in the order of those of `structure`."""
    if isinstance(structure, dict) and isinstance(tree, dict) and structure.keys() == tree.keys():
        return {key: _nested_as(structure[key], tree[key]) for key in structure}
    if isinstance(structure, tuple | list) and isinstance(tree, tuple | list):
        if len(structure) == len(tree):
            return list(map(_nested_as, structure, tree))
    elif flatten(tree)[1] == (None if structure is None else 0) and not isinstance(
        structure, dict | tuple | list
    ):
        return tree
    raise TraceError(f"its results must be nested alike, not as {structure} and {flatten(tree)[1]}")


def _region(
    recording: Recording,
    types: Sequence[TensorType],
    function: Function,
    arrays: Collection[int] = (),
) -> OpenRegion:
    def body(*parameters: Value) -> list[Value]:
        tracers = _tracers(recording, parameters, arrays)
        for tracer in tracers:
            tracer.view_of_memory.storage.depth = -1  # untraced, it would be the caller's own array
        recording.is_in_step = False  # what the function does are steps of their own
        returned, recording.is_in_step = function(*tracers), True
        return _values(recording, returned)[0]

    source = recording.builder.source
    region = record_region(recording.builder, types, body)
    recording.builder.source = source
    return region


def _emit(
    recording: Recording,
    op: Op,
    operands: Sequence[Value],
    structure: Any,
    arrays: Collection[int] = (),
) -> Any:
    outputs = recording.builder.emit_many(op, operands)
    return map_leaves(_tracers(recording, outputs, arrays).__getitem__, structure)


def _tracers(
    recording: Recording, values: Sequence[Value], arrays: Collection[int]
) -> list[Tracer]:
    tracers = [Tracer.of(recording, Tensor(recording.builder, value)) for value in values]
    for position in arrays:
        tracers[position].is_scalar = False
    return tracers
