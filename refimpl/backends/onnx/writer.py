"""The walk over a graph, and the table of the emitter for each op.

An emitter is `function(writer, node, *operands)`. The operands are views, and so are the results,
though a term will do for a result that has the shape the node says.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from refimpl.backends.onnx.draft import Draft, Term
from refimpl.backends.onnx.guards import guards
from refimpl.backends.onnx.sizes import SizeWriter
from refimpl.backends.onnx.views import View, ViewWriter
from refimpl.errors import TruefoldError, UnsupportedError, locate
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Op

Emitter = Callable[..., Any]
EMITTERS: dict[type[Op], Emitter] = {}


def emits(*records: type[Op]) -> Callable[[Emitter], Emitter]:
    def register(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(records, emitter))
        return emitter

    return register


class Writer(ViewWriter):
    """Writes the nodes of one graph or region into a draft."""

    def __init__(
        self, graph: Graph, draft: Draft, sizes: SizeWriter, reached: Term | None = None
    ) -> None:
        super().__init__(draft, sizes)
        self.graph = graph
        #: For a region, a computed bool that is true whenever the region runs.
        self.reached = reached
        #: Scalars that are zero, and fail to be computed if a check does. See `guards.py`.
        self.zeros: list[Term] = []
        self.views: dict[Value, View] = {}
        self.producers = graph.producers
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self._readers[value].append(node)

    def write(self, operands: Sequence[View | Term]) -> list[Term]:
        """The results of the graph on these operands."""
        self._define(self.graph.inputs, operands)
        for node in self.graph.nodes:
            self.draft.source = node.source
            try:
                self._define(node.outputs, self._emit(node))
            except TruefoldError as error:
                locate(error, node.op.name, node.source)
                raise
        self.draft.source = ""
        results = [self.whole(self.views[value]) for value in self.graph.results]
        self.zeros += guards(self.graph, self.draft, self.sizes, self.reached)
        return results

    def write_region(
        self, region: Graph, draft: Draft, operands: Sequence[View | Term], reached: Term | None
    ) -> tuple[list[Term], list[Term]]:
        """The results of a region, and the zeros of its guards."""
        sizes = self.sizes.within(draft) if region.bound_symbols else self.sizes
        writer = Writer(region, draft, sizes, reached)
        return writer.write(operands), writer.zeros

    def only_reader(self, node: Node, record: type[Op]) -> Any:
        """The op that reads the result of `node`, if there is just one and it is a `record`."""
        readers = self._readers[node.outputs[0]]
        return readers[0].op if len(readers) == 1 and isinstance(readers[0].op, record) else None

    def _emit(self, node: Node) -> Sequence[View | Term]:
        if type(node.op) not in EMITTERS:
            raise UnsupportedError("cannot be written, since ONNX has no op with its results")
        results = EMITTERS[type(node.op)](self, node, *(self.views[value] for value in node.inputs))
        return [results] if isinstance(results, View | Term) else results

    def _define(self, values: Sequence[Value], results: Sequence[View | Term]) -> None:
        for value, result in zip(values, results, strict=True):
            self.views[value] = View.of(result) if isinstance(result, Term) else result
