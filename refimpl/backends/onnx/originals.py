"""Writing the ONNX node that some nodes came from, in their place.

A node's provenance is only a hint, since passes may have changed anything. The call is read again
on its own, as a pattern, and is written only for a value that is computed just as the pattern's.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from refimpl.backends.onnx.draft import Term
from refimpl.backends.onnx.guards import claim
from refimpl.backends.onnx.matching import (
    Producers,
    before_reshapes,
    match,
)
from refimpl.backends.onnx.views import View
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.errors import TruefoldError
from refimpl.frontends.onnx.provenance import Call, Operand, Provenance, Setting, provenance_of
from refimpl.frontends.onnx.randomness import RANDOM_OPS
from refimpl.frontends.onnx.scopes import Scope
from refimpl.frontends.shared.known import KnownValues
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, Symbol, as_atom, substitute
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Check, Op
from refimpl.ir.types import INT64, TensorType, read_only_copy
from refimpl.ops.movement import Broadcast, Reshape
from refimpl.ops.precision import narrows
from refimpl.ops.sources import Constant
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.folding import constant_fold
from refimpl.passes.rewriting import within_regions
from refimpl.tensor import Tensor, source

#: Ops that seldom cost an ONNX node.
_FREE = Constant | Reshape | Broadcast | Check
_READ_ONLY_A_TYPE = ("RandomNormalLike", "RandomUniformLike")


class Original(Op, abstract=True):
    """An ONNX node, on those of its operands that are not constants. Only the writer sees it."""

    call: Call
    #: The checks that only say which operands the node takes, and so are the runtime's business.
    requirements: tuple[Check, ...]
    #: The key of the random numbers that it stands for. Calls with other keys are not one.
    key: Value | None = None
    name = "original"


@emits(Original)
def original(w: Writer, node: Any, *operands: View) -> Sequence[Term]:
    call, passed = node.op.call, map(w.whole, operands)

    def term_for(operand: Operand) -> Term | None:
        if isinstance(operand, Constant):
            return w.draft.initializer(operand)
        return None if operand is None else next(passed)

    inputs = [term_for(it) for it in _checkable_operands(call)]
    attributes = {it.name: it for it in map(onnx.AttributeProto.FromString, call.attributes)}
    results = [value.type for value in node.outputs]
    return w.draft.add((call, node.op.key, *inputs), call.op_type, results, inputs, attributes)


def _checkable_operands(call: Call) -> Sequence[Operand]:
    """Pad takes int32 axes, but ONNX's shape inference, and so its full checker, does not."""
    match call.op_type, call.operands:
        case "Pad", (x, pads, fill, Constant() as axes) if axes.value.dtype != INT64:
            return x, pads, fill, Constant(read_only_copy(axes.value.astype(INT64)))
    return call.operands


def restore_originals(graph: Graph, opset: int, plain: Container[type[Op]]) -> Graph:
    """`graph` with ONNX nodes where they fit. An op that is `plain` is one ONNX node anyway."""
    return remove_dead_code(_Restorer(graph, opset, plain).restore(graph))


def restore_draws(graph: Graph, opset: int) -> Graph:
    """`graph` with ONNX's random ops again, and without the state that was their keys."""
    if not graph.state:
        return graph
    restored = _Restorer(graph, opset, (), keys=graph.state).restore(graph)
    keys = {node.op.key for node in restored.nodes if isinstance(node.op, Original)}
    stateless = remove_dead_code(
        replace(
            restored,
            inputs=tuple(value for value in graph.inputs if value not in keys),
            updates={value: new for value, new in graph.updates.items() if value not in keys},
            state={value: array for value, array in graph.state.items() if value not in keys},
        )
    )
    # Two results of one node must come from one draw, so all are restored or none.
    return graph if any(key and stateless.reads[key] for key in keys) else stateless


class _Restorer:
    def __init__(
        self, main: Graph, opset: int, plain: Container[type[Op]], keys: Container[Value] = ()
    ) -> None:
        """With `keys`, it restores only the calls that draw from those, and otherwise the rest."""
        self._opset, self._plain, self._keys = opset, plain, keys
        self._shapes = {value.name: value.type.shape for value in main.inputs}
        self._pattern = cache(partial(_read_pattern, opset=opset))  # layers repeat

    def restore(self, graph: Graph) -> Graph:
        calls, producers = self._calls_worth_restoring(graph), graph.producers
        nodes: list[Node] = []
        for node in graph.nodes:
            nodes.append(within_regions(node, self.restore))
            call = calls.get(provenance_of(node))
            if call and not isinstance(node.op, Constant | Reshape):
                for value in node.outputs:
                    if restored := next(self._restorations(call, value, producers), None):
                        # The node stays for its other results, if any are still read.
                        others = (
                            Value(output.type) if output is value else output
                            for output in node.outputs
                        )
                        at = len(nodes) - 1
                        nodes[at:] = [*restored, replace(nodes[at], outputs=tuple(others))]
                        node = nodes[-1]
        return replace(graph, nodes=tuple(nodes))

    def _calls_worth_restoring(self, graph: Graph) -> dict[Provenance | None, Call]:
        groups: dict[Provenance, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if (provenance := provenance_of(node)) and not isinstance(node.op, _FREE):
                groups[provenance].append(node)
        return {
            read: self._with_current_sizes(read.call, read.setting)
            for read, (first, *others) in groups.items()
            if (others or type(first.op) not in self._plain)
            and (not self._keys or read.call.op_type in RANDOM_OPS)
            and _means_the_same(read.call.op_type, read.setting.opset, self._opset)
        }

    def _with_current_sizes(self, call: Call, setting: Setting) -> Call:
        """Some sizes may have been fixed since the model was read."""
        sizes: dict[Symbol, Dim] = {
            atom: now
            for name, value in setting.inputs.items()
            for then, now in zip(value.type.shape, self._shapes.get(name, ()), strict=False)
            if then != now and isinstance(atom := as_atom(then), Symbol)
        }
        operands = (
            TensorType(operand.dtype, (substitute(size, sizes) for size in operand.shape))
            if isinstance(operand, TensorType)
            else operand
            for operand in call.operands
        )
        return replace(call, operands=tuple(operands)) if sizes else call

    def _restorations(self, call: Call, value: Value, producers: Producers) -> Iterator[list[Node]]:
        """The ways to define `value` by the call. The graph may or may not have been folded."""
        for pattern in filter(None, (self._pattern(call, folded) for folded in (True, False))):
            for position, output in enumerate(pattern.outputs):
                root = before_reshapes(output, pattern.producers)
                found = match([(root, value)], pattern.producers, producers)
                needed = pattern.state if call.op_type in _READ_ONLY_A_TYPE else pattern.inputs
                if not found or root not in pattern.producers or not found.keys() >= {*needed}:
                    continue
                draws = [found[key] in self._keys for key in pattern.state]
                if draws == ([True] if self._keys else []):
                    name = producers[value].source
                    yield _call_nodes(call, pattern, found, position, value, name)


def _call_nodes(
    call: Call, pattern: Graph, found: dict[Value, Value], position: int, value: Value, name: str
) -> list[Node]:
    """The call between reshapes, which cost nothing where the shapes already agree."""

    def reshape(old: Value, new: Value) -> Node:
        return Node(Reshape(new.type.shape), (old,), (new,), name)

    before: list[Node] = []
    operands = tuple(Value(operand.type) for operand in pattern.parameters)
    for formal, operand in zip(pattern.parameters, operands, strict=True):
        if formal in found:
            before.append(reshape(found[formal], operand))
        else:  # any tensor of that type will do
            zero = Constant(np.zeros((1,) * operand.type.rank, operand.type.dtype))
            before.append(Node(zero, (), (Value(zero.infer()),), name))
            before.append(Node(Broadcast(operand.type.shape), before[-1].outputs, (operand,), name))
    results = tuple(Value(output.type) for output in pattern.outputs)
    key = next((found[key] for key in pattern.state), None)
    node = Node(Original(call, _requirements(pattern), key), operands, results, name)
    return [*before, node, reshape(results[position], value)]


def _requirements(pattern: Graph) -> tuple[Check, ...]:
    """All checks but those of broadcasts, where ONNX would also take a size of 1."""
    assumed = {
        claim(check)
        for node in pattern.nodes
        if isinstance(node.op, Broadcast)
        for check in node.op.conditions(node.inputs[0].type)
    }
    checks = (node.op for node in pattern.nodes if isinstance(node.op, Check))
    return tuple(check for check in checks if claim(check) not in assumed)


@cache
def _means_the_same(op_type: str, read_at: int, written_at: int) -> bool:
    if not onnx.defs.has(op_type, min(read_at, written_at)):
        return False
    return (
        len({onnx.defs.get_schema(op_type, it).since_version for it in (read_at, written_at)}) == 1
    )


def _read_pattern(call: Call, folded: bool, opset: int) -> Graph | None:
    try:
        graph = constant_fold(_read_call(call, opset)) if folded else _read_call(call, opset)
    except TruefoldError:  # it needs the elements of an operand that was computed from sizes
        return None
    # The ONNX node would not define sizes or round its operands.
    rounds = any(narrows(getattr(node.op, "precision", "ieee")) for node in graph.walk())
    if graph.bound_symbols or rounds or len(graph.outputs) != call.output_count:
        return None
    return graph


def _read_call(call: Call, opset: int) -> Graph:
    builder = Builder()
    arguments = {
        f"x{at}": source(builder, operand)
        if isinstance(operand, Constant)
        else Tensor(builder, builder.input(f"x{at}", operand))
        for at, operand in enumerate(call.operands)
        if operand is not None
    }
    node = onnx.NodeProto(
        op_type=call.op_type,
        input=["" if operand is None else f"x{at}" for at, operand in enumerate(call.operands)],
        output=[f"y{at}" for at in range(call.output_count)],
        attribute=map(onnx.AttributeProto.FromString, call.attributes),
    )
    alone = onnx.GraphProto(node=[node], output=[{"name": name} for name in node.output])
    results = Scope(builder, KnownValues(builder), {}, {"": opset}).read_graph(alone, arguments)
    return builder.finish([result.value for result in results if isinstance(result, Tensor)])
