"""Choosing the constants to store, and writing the model with them."""

import math
from collections.abc import Container, Iterable, Mapping

import onnx

from refimpl.backends.onnx.folding.analysis import Analysis
from refimpl.backends.onnx.folding.propagation import Propagator
from refimpl.backends.onnx.folding.steps import Body, Fact, Step, all_graphs, is_op, subgraphs
from refimpl.backends.onnx.pieces import copied
from refimpl.errors import InputError
from refimpl.frontends.onnx.defaults import OVERRIDABLE_SINCE, defaults_of
from refimpl.frontends.onnx.interface import noted_updates
from refimpl.frontends.onnx.reader import declared_type, passed_inputs
from refimpl.frontends.onnx.schemas import op_name
from refimpl.frontends.onnx.sparse import initializers
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Op
from refimpl.ir.types import type_of
from refimpl.ops.sources import Constant
from refimpl.passes.constants import Budget, Constants
from refimpl.passes.report import Folded, FoldReport, Footprint, Kept


class ModelFolder:
    """`model` is the folded copy of the model, and `computed` the steps that it runs no more.

    `vetoes` says why a step must stay, by its key.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        budget: Budget,
        freeze_defaults: bool,
        vetoes: Mapping[str, str],
    ) -> None:
        overridable = noted_updates(model).state if freeze_defaults else defaults_of(model)
        propagator = Propagator(model, budget, vetoes)
        body = Analysis(model, propagator, overridable).body
        steps = list(body.walk())
        constant = [step for step in steps if step.is_constant]
        wanted = _liveness(body, set(constant))[1]
        self._stored, kept = _choose(constant, wanted, budget)
        self._live, self._needed = _liveness(body, self._stored)
        self.computed = [
            step
            for step in constant
            if (step not in self._live or step in self._stored)
            and step.operands
            and all(fact.is_constant for fact in step.operands)
        ]

        self.model = copied(model, "graph")
        self._write(body, self.model.graph)
        frozen = {fact.name for fact in body.initializers}
        del self.model.graph.input[:]
        self.model.graph.input.extend(it for it in model.graph.input if it.name not in frozen)
        # Before that version, every initializer had to be an input too.
        self.model.ir_version = max(model.ir_version, OVERRIDABLE_SINCE)

        kept |= propagator.kept
        live = [step for step in steps if step in self._live]
        self.report = FoldReport(
            _footprint(model),
            _footprint(self.model),
            [
                Folded(fact.name, type_of(fact.computed), step.node.op_type, step.source)
                for step in live
                for fact in step.results
                if step in self._stored and fact.computed is not None and step.operands
            ],
            [Kept(op_name(step.node), step.source, kept[step]) for step in live if step in kept],
        )

    def _write(self, body: Body, graph: onnx.GraphProto) -> None:
        source = body.proto
        graph.CopyFrom(copied(source, "node", "initializer", "sparse_initializer", "value_info"))
        constants = {fact.name for fact in body.initializers}
        inputs = {info.name for info in source.input} - constants
        graph.initializer.extend(it for it in initializers(source) if it.name in inputs)
        for fact in body.initializers:
            if fact in self._needed:
                _store(fact, graph.initializer.add())
        for step in body.steps:
            if step in self._live and step in self._stored:
                self._write_constants(step, body, graph)
            elif step in self._live:
                self._write_node(step, graph.node.add())
        defined = {name for node in graph.node for name in node.output}
        defined |= {it.name for it in (*graph.input, *graph.initializer)}
        graph.value_info.extend(info for info in source.value_info if info.name in defined)

    def _write_constants(self, step: Step, body: Body, graph: onnx.GraphProto) -> None:
        for fact in step.results:
            if fact in body.outputs and is_op(step.node, "Constant"):
                self._write_node(step, graph.node.add())
            elif fact in body.outputs:  # which not every runtime lets an initializer be
                node = graph.node.add(op_type="Constant", output=[fact.name])
                _store(fact, node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t)
            elif fact in self._needed:
                _store(fact, graph.initializer.add())

    def _write_node(self, step: Step, node: onnx.NodeProto) -> None:
        node.CopyFrom(step.node)
        node.input[:] = [fact.name if fact else "" for fact in step.inputs]
        node.output[:] = [fact.name if fact else "" for fact in step.outputs]
        for body, graph in zip(step.bodies, subgraphs(node), strict=True):
            self._write(body, graph)


def fix_sizes(model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
    """Make the model declare these sizes, under the names that the reader gives them."""
    known: dict[str, None] = {}
    for info in passed_inputs(model):
        if dims := info.type.tensor_type.shape.dim:
            for dim, size in zip(dims, declared_type(info).shape, strict=True):
                if not isinstance(size, int):
                    known[name := str(size)] = None
                    if name in sizes:
                        dim.dim_value = sizes[name]
    for name in sizes.keys() - known:
        raise InputError(f"there is no size named {name!r} among {list(known)}")
    for info in (*model.graph.output, *model.graph.value_info):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]


def _liveness(main: Body, stored: Container[Step]) -> tuple[set[Step], set[Fact]]:
    """The steps and the tensors that the outputs need, if these steps need no operands."""
    live: set[Step] = set()
    needed: set[Fact] = set()

    def visit(body: Body) -> None:
        needed.update(body.outputs)
        for step in reversed(body.steps):
            if not needed.isdisjoint(step.results) or _may_have_effect(step):
                live.add(step)
                needed.update(() if step in stored else step.operands)
                for inner in step.bodies:
                    visit(inner)

    visit(main)
    return live, needed


def _may_have_effect(step: Step) -> bool:
    inner = (inner for body in step.bodies for inner in body.walk())
    return not all(each.is_standard for each in (step, *inner))


class _Computed(Op, abstract=True):
    """Stands for a step whose results are known."""

    name = "computed"


def _choose(
    steps: Iterable[Step], wanted: set[Fact], budget: Budget
) -> tuple[set[Step], dict[Step, str]]:
    """The steps to store, by the rule that graphs are folded by, and why the others stay."""
    values: dict[Fact, Value] = {}
    origins: dict[Node, Step] = {}
    nodes: list[Node] = []

    def value_of(fact: Fact) -> Value:
        if fact not in values:
            assert fact.array is not None
            values[fact] = Value(type_of(fact.array))
            if fact.stored is not None:
                nodes.append(Node(Constant(fact.array), (), (values[fact],)))
        return values[fact]

    stored = set()
    for step in steps:
        if is_op(step.node, "Constant"):
            stored.add(step)
        if step.results[0].computed is not None:
            operands = tuple(value_of(fact) for fact in step.operands if fact.array is not None)
            nodes.append(Node(_Computed(), operands, tuple(map(value_of, step.results))))
            origins[nodes[-1]] = step
    outputs = tuple(value for fact, value in values.items() if fact in wanted)
    graph = Graph((), tuple(nodes), outputs, None, ("",) * len(outputs), {}, {}, {})
    spent = Budget(budget.max_growth, math.inf)  # the work is done
    constants = Constants(graph, (), spent, lambda _: "", lambda _: "")
    stored |= {origins[node] for node in constants.stored}
    kept = {origins[node]: reason for node, reason in constants.kept.items()}
    return stored, {step: reason for step, reason in kept.items() if step not in stored}


def _store(fact: Fact, tensor: onnx.TensorProto) -> None:
    if fact.stored is not None:
        tensor.CopyFrom(fact.stored)
    else:
        assert fact.computed is not None
        tensor.CopyFrom(onnx.numpy_helper.from_array(fact.computed))
    tensor.name = fact.name


def _footprint(model: onnx.ModelProto) -> Footprint:
    graphs = list(all_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    literals = [node for node in nodes if is_op(node, "Constant")]
    tensors = [stored for graph in graphs for stored in graph.initializer]
    tensors += [attribute.t for node in literals for attribute in node.attribute]
    itemsizes = {
        number: onnx.helper.tensor_dtype_to_np_dtype(number).itemsize
        for number in onnx.helper.get_all_tensor_dtypes()
    }
    size = sum(math.prod(tensor.dims) * itemsizes.get(tensor.data_type, 0) for tensor in tensors)
    return Footprint(len(nodes) - len(literals), size)
