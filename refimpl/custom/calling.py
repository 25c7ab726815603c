"""Calling a custom op from Python: on real arrays, or on traced ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.errors import InputError, TruefoldError, locate
from refimpl.frontends.numpy.promotion import store, to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import Size
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.interpreter.executor import run
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, type_of
from refimpl.ops.custom import CustomCall, emit_call
from refimpl.schemas.schema import Schema
from refimpl.schemas.values import bind, items_of
from refimpl.tensor import Tensor


@dataclass(frozen=True)
class OneCall:
    """A graph that makes one call and returns the node's results, and the arrays for its inputs."""

    graph: Graph
    arrays: list[Array]

    @classmethod
    def of(cls, schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "OneCall":
        builder, arrays = Builder(), list[Array]()

        def as_input(given: Any) -> Value:
            arrays.append(given if isinstance(given, np.ndarray) else _copy(given))
            return builder.input(f"x{len(arrays)}", type_of(arrays[-1]))

        node = emit_call(builder, schema, bind(schema, args, kwargs, {"Tensor": as_input}))
        return cls(builder.finish(node.outputs), arrays)

    @property
    def node(self) -> Node:
        return self.graph.nodes[-1]

    @property
    def call(self) -> CustomCall:
        assert isinstance(self.node.op, CustomCall)
        return self.node.op


def call_op(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if recording := Recording.active():
        with recording.step(schema.name):
            return _trace(recording, schema, args, kwargs)
    try:
        return _run(OneCall.of(schema, args, kwargs))
    except TruefoldError as error:
        locate(error, schema.name, "")
        raise


def _run(one: OneCall) -> Any:
    call, targets = one.call, [one.arrays[at] for at in one.call.written]
    if not all(target.flags.writeable for target in targets):
        raise InputError("an argument that is written must be a writable array")
    results = run(one.graph, *one.arrays)
    for target, contents in zip(targets, results[len(call.dtypes) :], strict=True):
        target[...] = contents
    return _returned(call, results[: len(call.dtypes)], one.arrays)


def _trace(
    recording: Recording, schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    given: list[Any] = []

    def as_operand(array: Any) -> Value:
        given.append(array)
        return to_tensor(recording, array).value

    def as_size(number: Any) -> Any:
        return number.dim if isinstance(number, Size) else number

    values = bind(schema, args, kwargs, {"Tensor": as_operand, "SymInt": as_size})
    node = emit_call(recording.builder, schema, values)
    call = node.op
    assert isinstance(call, CustomCall)
    results = [Tensor(recording.builder, value) for value in node.outputs]
    for at, contents in zip(call.written, results[len(call.dtypes) :], strict=True):
        store(given[at], contents)
    fresh = [Tracer.of(recording, result) for result in results[: len(call.dtypes)]]
    for tracer in fresh:
        tracer.is_scalar = False  # even of rank 0, a result is an array
    return _returned(call, fresh, given)


def _copy(given: Any) -> Array:
    """A write to it would be lost, so it is read-only."""
    array = np.array(given)
    array.flags.writeable = False
    return array


def _returned(call: CustomCall, fresh: Sequence[Any], operands: Sequence[Any]) -> Any:
    """What the schema says: new tensors, and the caller's own arrays for those that it wrote."""
    schema, remaining = call.signature, iter(fresh)
    if any(parameter.type.is_list for parameter in schema.returns):
        return list(fresh)
    values = dict(zip(schema.arguments, call.values(operands), strict=True))
    results = [
        next(
            items_of(values[schema.argument_behind(parameter)])
            if parameter.is_written
            else remaining
        )
        for parameter in schema.returns
    ]
    return results[0] if len(results) == 1 else tuple(results) or None
