"""What folding did, and why it did no more."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from refimpl.debugging.names import printable
from refimpl.ir.graph import Graph
from refimpl.ir.types import TensorType
from refimpl.ops.sources import Constant

_MAX_LISTED = 12


class Footprint(NamedTuple):
    #: The nodes that compute something, and the bytes of those that only hold a constant.
    nodes: int
    bytes: int

    @classmethod
    def of(cls, graph: Graph) -> "Footprint":
        ops = [node.op for node in graph.walk()]
        sizes = [op.value.nbytes for op in ops if isinstance(op, Constant)]
        return cls(len(ops) - len(sizes), sum(sizes))


class Folded(NamedTuple):
    name: str
    type: TensorType
    op: str
    source: str


class Kept(NamedTuple):
    op: str
    source: str
    reason: str


@dataclass(repr=False)
class FoldReport:
    before: Footprint
    after: Footprint
    #: Each new constant, with the last op of the chain that it stands for.
    folded: list[Folded] = field(default_factory=list)
    #: Each node that has only constant operands and still runs at every call.
    kept: list[Kept] = field(default_factory=list)

    def __repr__(self) -> str:
        folded = [f"{entry.name}: {entry.type} = {_describe(entry)}" for entry in self.folded]
        lines = [
            f"nodes: {self.before.nodes:,} -> {self.after.nodes:,}",
            f"bytes: {self.before.bytes:,} -> {self.after.bytes:,}",
            f"folded: {len(self.folded):,}",
            *_listed(folded, "  "),
            f"kept: {len(self.kept):,}",
        ]
        by_reason = defaultdict(list)
        for kept in self.kept:
            by_reason[kept.reason].append(_describe(kept))
        for reason, nodes in by_reason.items():
            lines += [f"  because {reason}:", *_listed(nodes, "    ")]
        return "\n".join(lines)


def _describe(entry: Folded | Kept) -> str:
    source = printable(entry.source)
    return f"{entry.op} at {source}" if source else entry.op


def _listed(lines: list[str], indent: str) -> list[str]:
    more = [f"and {len(lines) - _MAX_LISTED:,} more"] * (len(lines) > _MAX_LISTED)
    return [indent + line for line in lines[:_MAX_LISTED] + more]
