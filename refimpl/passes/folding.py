"""Constant folding: the interpreter, run on the values that are known before any call.

A value is *known* if it follows from constants, *deferred* if it follows from those and from lifted
inputs, whose arrays come later, and otherwise *unknown*. State is an input, so it is unknown, and
no write can be lost.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.composites.overridable import Overridable
from refimpl.errors import InputError, TruefoldError
from refimpl.interpreter.evaluation import evaluate_node, without_repeats
from refimpl.interpreter.executor import require_graph
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, read_only_copy, type_of
from refimpl.ops.movement import Broadcast
from refimpl.ops.sources import Constant
from refimpl.passes.absorption import absorb_scales
from refimpl.passes.constants import Constants
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.hoisting import hoist
from refimpl.passes.policy import Policy, impurity
from refimpl.passes.report import Folded, FoldReport, Footprint, Kept
from refimpl.passes.rewriting import Rewriter, unused_names, within_regions
from refimpl.passes.simplification import simplify

NodeTest = Callable[[Node], bool]


def constant_fold(graph: Graph, constraint_fn: NodeTest | None = None, **options: Any) -> Graph:
    """A graph that gives the same bits, and no longer computes what is constant.

    The options are those of `ConstantFolder`, except that `skip_constructors` starts as true.
    """
    options = {"skip_constructors": True, **options}
    return ConstantFolder(graph, constraint_fn=constraint_fn, **options).run()


class ConstantFolder:
    """`run()` gives the folded graph, and fills `report` and `node_replacements`.

    A node runs at every call, and so does what reads it, if `constraint_fn` is false for it, or
    `skip_folding_node_fn` or `is_impure` is true. A result is not stored, though what follows from
    it may be, if `insertable_tensor_check` refuses it, if it would add more than `max_growth`
    bytes, or if it is a constructor's (such as iota's) and `skip_constructors` is set.

    `absorb_scales` adds the one rewrite that changes rounding: see `absorption.py`.
    `freeze_defaults` makes constants of the overridable inputs of an ONNX model.
    """

    def __init__(
        self,
        graph: Graph,
        skip_constructors: bool = False,
        *,
        constraint_fn: NodeTest | None = None,
        skip_folding_node_fn: NodeTest | None = None,
        lifted_constant_names: Iterable[str] = (),
        max_growth: int = 512,
        max_work: int = 1 << 26,
        absorb_scales: bool = False,
        freeze_defaults: bool = False,
    ) -> None:
        self.graph, self.skip_constructors = require_graph(graph), skip_constructors
        self.constraint_fn, self.skip_folding_node_fn = constraint_fn, skip_folding_node_fn
        self.max_growth, self.max_work, self.absorb_scales = max_growth, max_work, absorb_scales
        self.freeze_defaults = freeze_defaults
        self.lifted_constant_names = _input_names(graph, lifted_constant_names)
        self.node_replacements: dict[Node, Any] = {}
        footprint = Footprint.of(graph)
        self.report = FoldReport(footprint, footprint)

    def is_impure(self, node: Node) -> bool:
        """Whether `node` must run at every call, even on constants."""
        return bool(impurity(node))

    def insertable_tensor_check(self, array: Array) -> bool:
        """Whether `array` may be stored in the graph."""
        return True

    def add_node_replacement(self, node: Node, array: Any) -> None:
        """Store `array` in the place of `node`. One with several results gets a tuple."""
        self.node_replacements[node] = array

    def run(self) -> Graph:
        self.node_replacements.clear()
        self.report = FoldReport(self.report.before, self.report.before)
        self._names = _free_names(self.graph)
        self._policy = Policy(self)
        graph = self._policy.graph
        if self.freeze_defaults:
            graph = _DefaultFreezer().rewrite(graph)
        if self.absorb_scales:
            graph = absorb_scales(graph, self._fold)
            self.report.kept.clear()
        graph = self._fold(graph)
        labels = {node.op.label for node in graph.walk() if isinstance(node.op, Constant)}
        self.report.folded = [folded for folded in self.report.folded if folded.name in labels]
        self.report.after = Footprint.of(graph)
        del self._policy  # it refers back to the folder, and the cycle would keep the weights alive
        return graph

    def _fold(self, graph: Graph) -> Graph:
        """Fold until nothing changes, since a new constant may decide an `if` or be uniform."""
        while True:
            graph = simplify(hoist(graph, (), self._policy.veto), stays=self._policy.objection)
            constants, replacements = self._find_replacements(graph)
            if not replacements:
                break
            replacer = _Replacer(replacements, self._names)
            graph = replacer.rewrite(graph)
            self.report.folded += replacer.folded
        kept = constants.kept
        if self.lifted_constant_names:
            deferred = self._policy.known_or_deferred(graph).stored
            kept = dict.fromkeys(deferred, "its value comes later, from a lifted input") | kept
        nodes = []
        for node in graph.nodes:
            if node in kept:
                self.report.kept.append(Kept(node.op.name, node.source, kept[node]))
            nodes.append(within_regions(node, self._fold))
        return remove_dead_code(dataclasses.replace(graph, nodes=tuple(nodes)))

    def _find_replacements(self, graph: Graph) -> tuple[Constants, dict[Node, Any]]:
        """Evaluating may show that a node raises or is refused. The choice is then made again."""
        raising: dict[Node, str] = {}
        refused: dict[Node, str] = {}
        while True:
            constants = Constants(
                graph,
                (),
                self._policy.budget,
                lambda node: raising.get(node) or self._policy.veto(node),
                lambda node: refused.get(node) or self._policy.refusal(node),
            )
            results = {}
            for node, arrays in _evaluate(constants.needed(), raising):
                is_new = not isinstance(node.op, Constant)
                if is_new and not all(map(self.insertable_tensor_check, arrays)):
                    refused[node] = "insertable_tensor_check refused its result"
                elif node in constants.stored:
                    results[node] = arrays[0] if len(arrays) == 1 else tuple(arrays)
            if len(results) == len(constants.stored):
                break
        for node, result in results.items():
            self.add_node_replacement(node, result)
        accepted = self.node_replacements
        constants.kept |= {
            node: "add_node_replacement declined it" for node in results if node not in accepted
        }
        return constants, {node: accepted[node] for node in results if node in accepted}


def _evaluate(
    nodes: Sequence[Node], raising: dict[Node, str]
) -> Iterator[tuple[Node, list[Array]]]:
    """The results of `nodes`, each freed at its last use. What raises is left to raise in a run."""
    known: dict[Value, Array] = {}
    reads_left = Counter(value for node in nodes for value in node.inputs)
    for node in nodes:
        if all(value in known for value in node.inputs):
            try:
                arrays = evaluate_node(node, [known[value] for value in node.inputs], {})
            except TruefoldError as error:
                raising[node] = f"it raises: {error}"
            else:
                known.update(zip(node.outputs, arrays, strict=True))
                yield node, arrays
        reads_left.subtract(node.inputs)
        for value in (*node.inputs, *node.outputs):
            if not reads_left[value]:
                known.pop(value, None)


def replace_node_with_constant(
    graph: Graph, node: Node, constant: Any, name: str | None = None
) -> Graph:
    """`graph` with `constant` in the place of `node`, and without what only that node needed."""
    if node not in require_graph(graph).nodes:
        raise InputError(f"the node is not one of the graph's own, but {node!r:.80}")
    names = iter([name] * len(node.outputs)) if name else _free_names(graph)
    return remove_dead_code(_Replacer({node: constant}, names).rewrite(graph))


class _DefaultFreezer(Rewriter):
    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        return inputs if isinstance(node.op, Overridable) else super().node(node, inputs)


class _Replacer(Rewriter):
    def __init__(self, replacements: Mapping[Node, Any], names: Iterator[str]) -> None:
        super().__init__()
        self.replacements, self.names = replacements, names
        self.folded: list[Folded] = []

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node not in self.replacements:
            return super().node(node, inputs)
        given = self.replacements[node]
        arrays = [np.asarray(array) for array in (given if isinstance(given, tuple) else [given])]
        found, wanted = list(map(type_of, arrays)), [value.type for value in node.outputs]
        if found != wanted:
            raise InputError(f"a constant for {node.op.name} must be {wanted}, not {found}")
        return [self.store(node, array) for array in arrays]

    def store(self, node: Node, array: Array) -> Value:
        constant = Constant(read_only_copy(without_repeats(array)), next(self.names))
        self.folded.append(Folded(constant.label, type_of(array), node.op.name, node.source))
        value = self.builder.emit(constant)
        is_whole = value.type.shape == array.shape
        return value if is_whole else self.builder.emit(Broadcast(array.shape), value)


def _free_names(graph: Graph) -> Iterator[str]:
    taken = {node.op.label for node in graph.walk() if isinstance(node.op, Constant)}
    taken.update(graph.output_names, (value.name for value in graph.inputs))
    return unused_names("_frozen_param", taken)


def _input_names(graph: Graph, names: Iterable[str]) -> frozenset[str]:
    given = frozenset([names] if isinstance(names, str) else names)
    known = [value.name for value in graph.parameters]
    for name in given.difference(known):
        raise InputError(f"there is no input named {name!r} among {known}")
    return given
