"""Constant folding: the interpreter, run on the values that are known before any call."""

from collections import Counter
from collections.abc import Sequence

from refimpl.errors import TruefoldError
from refimpl.interpreter.evaluation import evaluate_node, without_repeats
from refimpl.interpreter.executor import require_graph
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, TensorType, read_only_copy
from refimpl.ops.movement import Broadcast
from refimpl.ops.sources import Constant
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.passes.simplification import simplify

#: A result may be this many bytes larger than its operands, and still be stored.
_ALLOWED_GROWTH = 4096


def constant_fold(graph: Graph) -> Graph:
    """A graph with the same results, bit for bit, that no longer computes what is constant."""
    graph = simplify(require_graph(graph))
    return simplify(_Folder(graph).rewrite(graph))


class _Folder(Rewriter):
    """Copies every node, and puts a constant in place of each known value that others read.

    The copies of the folded nodes are then dead code.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.foldable = _foldable_nodes(graph)
        reads = Counter(value for node in self.foldable for value in node.inputs)
        others = (node for node in graph.nodes if node not in self.foldable)
        self.stored = {value for node in others for value in node.inputs} | set(graph.results)
        self.reads_left = reads
        self.known: dict[Value, Array] = {}

    def rewrite(self, graph: Graph) -> Graph:
        return remove_dead_code(super().rewrite(graph))

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = list(self.builder.emit_many(map_regions(node, constant_fold), inputs))
        if node not in self.foldable:
            return outputs
        for position, array in enumerate(self._evaluate(node)):
            value = node.outputs[position]
            if self.reads_left[value]:
                self.known[value] = array
            if value in self.stored and not isinstance(node.op, Constant):
                outputs[position] = self._store(array)
        for value in node.inputs:
            self.reads_left[value] -= 1
            if not self.reads_left[value]:
                self.known.pop(value, None)
        return outputs

    def _evaluate(self, node: Node) -> list[Array]:
        """The results, or nothing if the node raises: it must raise when the graph runs."""
        if any(value not in self.known for value in node.inputs):
            return []
        try:
            return evaluate_node(node, [self.known[value] for value in node.inputs], {})
        except TruefoldError:
            return []

    def _store(self, array: Array) -> Value:
        stored = self.builder.emit(Constant(read_only_copy(without_repeats(array))))
        return self.builder.emit(Broadcast(array.shape), stored)


def _foldable_nodes(graph: Graph) -> set[Node]:
    """The nodes whose operands are constant and whose results are no larger, judged from types."""
    footprints: dict[Value, int] = {}
    foldable = set()
    for node in graph.nodes:
        fixed = all(isinstance(value.type.size, int) for value in node.outputs)
        known = all(value in footprints for value in node.inputs)
        if node.op.has_effect or not known or not fixed or any(node.op.symbols()):
            continue
        operands = sum(footprints[value] for value in set(node.inputs))
        results = [
            operands if isinstance(node.op, Broadcast) else _bytes(it.type) for it in node.outputs
        ]
        if isinstance(node.op, Constant) or sum(results) <= operands + _ALLOWED_GROWTH:
            foldable.add(node)
            footprints.update(zip(node.outputs, results, strict=True))
    return foldable


def _bytes(tensor_type: TensorType) -> int:
    assert isinstance(tensor_type.size, int)
    return tensor_type.size * tensor_type.dtype.itemsize
