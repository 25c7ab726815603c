"""The search for a small case that still fails.

An edit is kept if its case is smaller, the reference can run it, and it still fails. Only the last
may be slow, so it is asked last, never twice, and of large edits before small ones.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from refimpl.composites.composite import Composite
from refimpl.errors import TruefoldError
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.printer import format_graph
from refimpl.ir.types import Array
from refimpl.ir.verify import verify
from refimpl.oracle.shrinking import nodes, shapes, values
from refimpl.oracle.shrinking.case import Case

T = TypeVar("T")
StillFails = Callable[[Graph, Sequence[Array]], bool]

DEFAULT_ATTEMPTS = 300
#: Larger arrays are made plainer only as a whole.
_MAX_ELEMENTS_ONE_BY_ONE = 32


def shrink(
    graph: Graph, arrays: Sequence[Array], still_fails: StillFails, attempts: int = DEFAULT_ATTEMPTS
) -> tuple[Graph, list[Array]]:
    """The smallest failing graph and arguments found in `attempts` calls of `still_fails`.

    The given case is taken to fail, and is returned if nothing smaller does.
    """
    search = _Search(Case(graph, [np.asarray(array) for array in arrays]), still_fails, attempts)
    with suppress(_OutOfAttempts):
        before = None
        while search.case is not before:
            before = search.case
            search.simplify_interface()
            search.remove_nodes()
            search.open_nodes()
            search.shorten_axes()
            search.round_numbers()
    return search.best.graph, list(search.best.arrays)


class _OutOfAttempts(Exception):
    pass


class _Search:
    def __init__(self, case: Case, still_fails: StillFails, attempts: int) -> None:
        self.case = self.best = case
        self.run = case.run(math.inf)
        self.still_fails, self.attempts = still_fails, attempts
        self.answers: dict[bytes, bool] = {}

    def attempt(self, edit: Callable[..., Case], *arguments: Any, may_grow: bool = False) -> bool:
        """Go on from `edit(*arguments)` if that is a smaller case which still fails."""
        try:
            case = edit(*arguments)
            if not case.graph.results or not (may_grow or _is_smaller(case, self.case)):
                return False
            verify(case.graph)
            run = case.run(limit=2 * self.run.steps + 16)
        except TruefoldError:
            return False
        if (key := _fingerprint(case)) not in self.answers:
            if len(self.answers) >= self.attempts:
                raise _OutOfAttempts
            self.answers[key] = self.still_fails(
                case.graph, [np.array(array) for array in case.arrays]
            )
        if self.answers[key]:
            self.case, self.run = case, run
            self.best = case if _is_smaller(case, self.best) else self.best
        return self.answers[key]

    def in_chunks(
        self, items: Callable[[], Sequence[T]], edit: Callable[[Collection[T]], Case]
    ) -> None:
        """Delta debugging: edit all the items at once, then halves, and so on down to single ones.

        It goes from the back, so that an edit leaves the items before it where they were.
        """
        length = len(items())
        while length:
            end = len(items())
            while end > 0:
                self.attempt(edit, dict.fromkeys(items()[max(end - length, 0) : end]))
                end = min(end - length, len(items()))
            length = (min(length, len(items())) + 1) // 2 if length > 1 else 0

    def simplify_interface(self) -> None:
        self.attempt(nodes.with_fixed_sizes, self.case.graph, self.run)
        self.attempt(nodes.without_writes, self.case.graph, self.run)

    def remove_nodes(self) -> None:
        def without_results(dropped: Collection[Value]) -> Case:
            kept = (value for value in self.case.graph.results if value not in dropped)
            return nodes.with_results(self.case.graph, self.run, kept)

        def with_operands(among: Callable[[Graph], Any]) -> Callable[[], list[Node]]:
            return lambda: [node for node in among(self.case.graph) if node.inputs and node.outputs]

        self.in_chunks(
            lambda: self.case.graph.nodes,
            lambda chunk: nodes.without_nodes(self.case.graph, self.run, chunk),
        )
        self.in_chunks(lambda: self.case.graph.results, without_results)
        self.in_chunks(
            with_operands(Graph.walk), lambda it: nodes.Bypassing.edit(self.case, self.run, it)
        )
        self.in_chunks(
            with_operands(lambda graph: graph.nodes),
            lambda it: nodes.Folding.edit(self.case, self.run, it),
        )

    def open_nodes(self) -> None:
        """Look inside regions and composites. What is opened must end up smaller."""
        run = self.run
        for region, visits in run.visits.items():
            if any(self.attempt(nodes.region_alone, region, visit, run) for visit in visits):
                self.remove_nodes()
                break
        closed = self.case, self.run
        composites = {node for node in self.case.graph.walk() if isinstance(node.op, Composite)}
        if composites and self.attempt(nodes.Decomposing.edit, *closed, composites, may_grow=True):
            self.remove_nodes()
            if not _is_smaller(self.case, closed[0]):
                self.case, self.run = closed

    def shorten_axes(self) -> None:
        while any(
            self.attempt(shapes.resized, self.case, group, old, new, start)
            for old, sites in shapes.sites_by_size(self.case).items()
            for group in shapes.groups_of(sites)
            for new, start in shapes.shorter_sizes(old)
        ):
            pass

    def round_numbers(self) -> None:
        def rounded(level: int, leaves: Collection[Value]) -> Case:
            changed = {value: values.plainer(self.case.leaves[value], level) for value in leaves}
            return values.with_leaves(self.case, changed)

        def rounded_at(level: int, leaf: Value, places: Collection[int]) -> Case:
            array = self.case.leaves[leaf]
            where = np.isin(np.arange(array.size), list(places)).reshape(array.shape)
            return values.with_leaves(self.case, {leaf: values.plainer(array, level, where)})

        for level in values.LEVELS:
            self.in_chunks(lambda: list(self.case.leaves), partial(rounded, level))
        for leaf, array in self.case.leaves.items():
            if array.size <= _MAX_ELEMENTS_ONE_BY_ONE:
                self.in_chunks(partial(range, array.size), partial(rounded_at, 0, leaf))


def _is_smaller(case: Case, than: Case) -> bool:
    ours, theirs = _size(case), _size(than)
    return ours < theirs if ours != theirs else _total_level(case) < _total_level(than)


def _size(case: Case) -> tuple[int, ...]:
    """What the search makes smaller, with the most important first."""
    graph, all_nodes = case.graph, list(case.graph.walk())
    made = (value.type.size for node in all_nodes for value in node.outputs)
    return (
        len(all_nodes),
        sum(isinstance(node.op, Composite) for node in all_nodes),
        len(graph.symbols) + len(graph.updates) + len(graph.state),
        len(graph.results) + len(graph.inputs),
        sum(leaf.size for leaf in case.leaves.values())
        + sum(size for size in made if isinstance(size, int)),
        sum(sum(leaf.shape) for leaf in case.leaves.values()),  # an empty array has long axes too
    )


def _total_level(case: Case) -> int:
    """How far the numbers are from plain, which decides between cases of one size."""
    return sum(int(values.levels_of(array).sum()) for array in case.leaves.values())


def _fingerprint(case: Case) -> bytes:
    digest = hashlib.sha256(format_graph(case.graph, weights=False).encode())
    for array in case.leaves.values():
        digest.update(str(array.shape).encode() + array.tobytes())
    return digest.digest()
