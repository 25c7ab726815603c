"""Which nodes can be computed ahead of a call, and which of their results are worth storing.

All of it is judged from types. Nothing is evaluated, so it serves for weights that come later too,
and a result that would be huge is never made.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Real

from refimpl.composites.composite import Composite
from refimpl.errors import InputError
from refimpl.ir.dims import atoms, guess_size
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Pattern
from refimpl.ops.movement import Broadcast
from refimpl.ops.sources import Constant
from refimpl.passes.dead_code import live_nodes

#: Any budget allows this many operations for each byte of the weights that a node comes from.
_WORK_PER_BYTE = 4


@dataclass(frozen=True)
class Budget:
    #: The bytes that one new constant may add, beyond those that it frees.
    max_growth: float = 512
    #: The operations that one node may take, beyond a few passes over its weights.
    max_work: float = 1 << 26

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if not isinstance(limit, Real):
                raise InputError(f"{name} must be a number, not {limit!r}")

    def too_slow(self, node: Node, weight: int) -> str:
        """Why `node` takes too long, if it does. It comes from a weight of this many bytes."""
        is_past = (work := _work(node)) > self.max_work + _WORK_PER_BYTE * weight
        return f"it would take {work:,} operations, which is past max_work" if is_past else ""


class Constants:
    """`veto(node)` says why a node must run at each call, and `refuse(node)` why its result cannot
    be stored, though what follows from it may be. Each gives "" if there is no such reason."""

    def __init__(
        self,
        graph: Graph,
        lifted: Collection[Value],
        budget: Budget,
        veto: Callable[[Node], str],
        refuse: Callable[[Node], str],
    ) -> None:
        self.graph, self.lifted, self.budget = graph, lifted, budget
        #: For each node that has only constant operands and yet stays, the reason.
        self.kept: dict[Node, str] = {}
        self.computable = self._find_computable(veto)
        #: The nodes whose results are stored: the last of each chain that can be.
        self.stored: set[Node] = set()
        computable = set(self.computable)
        wanted = {value for node in graph.nodes if node not in computable for value in node.inputs}
        wanted.update(graph.results)
        # A value that has to stay frees nothing, which may leave others with too little to gain.
        while len(staying := self._choose(wanted, refuse)) > len(wanted):
            wanted = staying

    def needed(self) -> list[Node]:
        """The nodes that the stored results are computed from, in order."""
        return live_nodes(
            self.computable, (value for node in self.stored for value in node.outputs)
        )

    def remaining(self) -> list[Node]:
        """The nodes that a call still runs, once the stored results are given."""
        others = [node for node in self.graph.nodes if node not in self.stored]
        return live_nodes(others, self.graph.results)

    def _find_computable(self, veto: Callable[[Node], str]) -> list[Node]:
        known_sizes = {
            atom for value in self.lifted for dim in value.type.shape for atom in atoms(dim)
        }
        #: For each constant value, the bytes of the largest weight that it comes from.
        weights = {value: _bytes(value) for value in self.lifted}
        computable = []
        for node in self.graph.nodes:
            if not node.outputs or any(value not in weights for value in node.inputs):
                continue
            own = _bytes(node.outputs[0]) if isinstance(node.op, Constant) else 0
            weight = max([own, *(weights[value] for value in node.inputs)])
            if sizes := set(node.op.symbols()) - known_sizes:
                reason = f"it depends on the size {', '.join(sorted(map(str, sizes)))}"
            else:
                reason = self.budget.too_slow(node, weight) or veto(node)
            if not reason:
                computable.append(node)
                weights.update(dict.fromkeys(node.outputs, weight))
            elif not isinstance(node.op, Broadcast):
                self.kept[node] = reason
        return computable

    def _choose(self, wanted: set[Value], refuse: Callable[[Node], str]) -> set[Value]:
        """Walk back from what the rest of the graph reads. Gives the values that stay in it."""
        freed, wanted = self._bytes_freed(wanted), set(wanted)
        self.stored.clear()
        for node in reversed(self.computable):
            if isinstance(node.op, Constant) or wanted.isdisjoint(node.outputs):
                continue
            growth = round(sum(map(_bytes, node.outputs)) - freed[node])
            if isinstance(node.op, Broadcast):  # it costs nothing where it is
                wanted.update(node.inputs)
            elif reason := refuse(node) or self._too_large(growth):
                self.kept[node] = reason
                wanted.update(node.inputs)
            else:
                self.stored.add(node)
        return wanted

    def _too_large(self, growth: int) -> str:
        is_past = growth > self.budget.max_growth
        return f"storing it would add {growth:,} bytes, which is past max_growth" if is_past else ""

    def _bytes_freed(self, staying: set[Value]) -> dict[Node, float]:
        """The weights that each node would make needless. Readers share a weight by their sizes."""
        claims: dict[Node, int] = {}
        claimed: dict[Value, int] = defaultdict(int)
        for node in self.computable:
            repeats = isinstance(node.op, Broadcast)
            claims[node] = max(sum(map(_bytes, node.inputs if repeats else node.outputs)), 1)
            for value in set(node.inputs):
                claimed[value] += claims[node]
        worth: dict[Value, float] = {value: _bytes(value) for value in self.lifted}
        freed: dict[Node, float] = {}
        for node in self.computable:
            shares = (
                worth[value] * claims[node] / claimed[value] for value in set(node.inputs) - staying
            )
            freed[node] = claims[node] if isinstance(node.op, Constant) else sum(shares)
            worth.update(dict.fromkeys(node.outputs, freed[node] / len(node.outputs)))
        return freed


def _bytes(value: Value) -> int:
    return guess_size(value.type.size) * value.type.dtype.itemsize


def _work(node: Node) -> int:
    op = node.op
    if isinstance(op, Constant | Broadcast):
        return 0
    if node.regions:
        return max(sum(map(_work, region.nodes)) for region in node.regions.values())
    if isinstance(op, Composite):
        return sum(map(_work, op.as_graph([value.type for value in node.inputs]).nodes))
    if op.pattern is Pattern.CONTRACTION:
        return guess_size(node.outputs[0].type.size * node.inputs[0].type.shape[-1])
    return max((guess_size(value.type.size) for value in (*node.inputs, *node.outputs)), default=0)
