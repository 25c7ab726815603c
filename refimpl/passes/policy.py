"""What a folder's options and hooks allow. Folding and the split both ask here.

Each answer is a reason, for the report, or "" if there is none.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from refimpl.ir.graph import Graph, Node, Value, notes_of, with_veto
from refimpl.ir.types import is_bfloat16
from refimpl.ops.control import If
from refimpl.ops.movement import Reshape
from refimpl.ops.pointwise import Cast
from refimpl.ops.precision import stamp_node
from refimpl.ops.sources import Constant, Source
from refimpl.passes.constants import Budget, Constants
from refimpl.passes.rewriting import within_regions

if TYPE_CHECKING:
    from refimpl.passes.folding import ConstantFolder


class Policy:
    """The hooks must see the caller's own nodes, but every rewrite makes new ones.

    So the hooks are asked first. `graph` has the nodes of the folder's graph in their order, each
    with its veto in its notes, which rewrites carry along.
    """

    def __init__(self, folder: ConstantFolder) -> None:
        self._folder, self.budget = folder, Budget(folder.max_growth, folder.max_work)
        self.graph = self._marked(folder.graph)

    def veto(self, node: Node) -> str:
        """Why a node of `graph`, or of a rewrite of it, must run at every call."""
        if isinstance(node.op, If):  # on constants, it is as foldable as its arms are
            is_foldable = all(map(self._is_foldable, node.regions.values()))
            return self.objection(node) or ("" if is_foldable else impurity(node))
        return notes_of(node).veto

    def objection(self, node: Node) -> str:
        """What the caller's hooks have against folding `node`."""
        folder = self._folder
        if isinstance(node.op, Constant):
            return ""
        if folder.is_impure(node) and not impurity(node):
            return "is_impure is true of it"
        if folder.constraint_fn and not folder.constraint_fn(node):
            return "constraint_fn is false of it"
        if folder.skip_folding_node_fn and folder.skip_folding_node_fn(node):
            return "skip_folding_node_fn is true of it"
        return ""

    def refusal(self, node: Node) -> str:
        """Why the result of `node` is not stored, though what follows from it may be."""
        is_skipped = self._folder.skip_constructors and isinstance(node.op, Source)
        return "it is a constructor, and skip_constructors is set" if is_skipped else ""

    def lifted_inputs(self, graph: Graph) -> list[Value]:
        """An input that is written is no weight."""
        names = self._folder.lifted_constant_names
        return [
            value
            for value in graph.parameters
            if value.name in names and value not in graph.updates
        ]

    def known_or_deferred(self, graph: Graph) -> Constants:
        """What follows from the constants and the lifted inputs."""

        def refuse(node: Node) -> str:
            return "a reshape moves nothing" if isinstance(node.op, Reshape) else self.refusal(node)

        return Constants(graph, self.lifted_inputs(graph), self.budget, self.veto, refuse)

    def _ask(self, node: Node) -> str:
        return self.objection(node) or (impurity(node) if self._folder.is_impure(node) else "")

    def _is_foldable(self, arm: Graph) -> bool:
        return not any(
            node.has_effect or any(node.op.symbols()) or self.veto(node) for node in arm.nodes
        )

    def _marked(self, graph: Graph) -> Graph:
        return dataclasses.replace(graph, nodes=tuple(map(self._marked_node, graph.nodes)))

    def _marked_node(self, node: Node) -> Node:
        """A product gets the current precision too, so that those folded and those left agree."""
        marked = within_regions(node, self._marked) if node.regions else stamp_node(node)
        return with_veto(marked, self._ask(node))


def impurity(node: Node) -> str:
    """Why `node` is never folded, unless a subclass of the folder says otherwise."""
    op = node.op
    if isinstance(op, Cast) and is_bfloat16(op.dtype) and node.inputs[0].type.dtype.itemsize == 1:
        return "its operand is an 8-bit weight, which stays small"
    return op.never_folded
