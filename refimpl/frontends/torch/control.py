"""Branches and loops. The reader passes each subgraph as a function on tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from refimpl.errors import UnsupportedError
from refimpl.frontends.torch.converters import Call, converts
from refimpl.ir.graph import Value
from refimpl.ir.op import Op
from refimpl.ir.types import BOOL, TensorType
from refimpl.ops.control import If, Scan, While
from refimpl.passes.regions import OpenRegion, close_regions, record_region
from refimpl.tensor import Tensor

Subgraph = Callable[..., list[Any]]


def _values(tensors: Sequence[Any]) -> list[Value]:
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise UnsupportedError("a branch or a loop can carry and return only tensors")
    return [tensor.value for tensor in tensors]


def _region(call: Call, body: Subgraph, types: Sequence[TensorType], fixed: Any) -> OpenRegion:
    def on_values(*parameters: Value) -> list[Value]:
        return _values(body(*(Tensor(call.builder, value) for value in parameters), *fixed))

    line = call.builder.source
    region = record_region(call.builder, types, on_values)
    call.builder.source = line
    return region


def _emit(call: Call, op: Op, operands: Sequence[Value]) -> list[Tensor]:
    return [Tensor(call.builder, value) for value in call.builder.emit_many(op, operands)]


@converts("cond", "higher_order")
def cond(call: Call, truth: Any, then: Subgraph, otherwise: Subgraph, operands: Any) -> Any:
    regions, captured = close_regions(
        *(_region(call, it, (), operands) for it in (then, otherwise))
    )
    return _emit(call, If(*regions), [call.tensor(truth, BOOL).reshape(()).value, *captured])


@converts("while_loop", "higher_order")
def while_loop(call: Call, condition: Subgraph, body: Subgraph, carried: Any, fixed: Any) -> Any:
    def truth(*operands: Any) -> list[Tensor]:
        return [call.tensor(condition(*operands)[0], BOOL).reshape(())]

    types = [value.type for value in _values(carried)]
    regions, captured = close_regions(*(_region(call, it, types, fixed) for it in (truth, body)))
    return _emit(call, While(*regions), [*_values(carried), *captured])


@converts("scan", "higher_order")
def scan(call: Call, body: Subgraph, carried: Any, scanned: Any, fixed: Any) -> Any:
    types = [value.type for value in _values(carried)]
    types += [TensorType(it.dtype, it.shape[1:]) for it in scanned]
    (region,), captured = close_regions(_region(call, body, types, fixed))
    op = Scan(region, len(carried), len(scanned))
    return _emit(call, op, [*_values([*carried, *scanned]), *captured])
