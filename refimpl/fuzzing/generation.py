"""Random graphs that are valid, well conditioned, and hard on a compiler."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refimpl.archive import read_archive, write_archive
from refimpl.errors import InputError
from refimpl.fuzzing import control, layers  # noqa: F401 (they register their steps)
from refimpl.fuzzing.data import installed_dtypes
from refimpl.fuzzing.draft import Draft
from refimpl.fuzzing.primitives import random_step
from refimpl.ir.graph import Graph, Node
from refimpl.ir.types import Array, DType, as_dtype, is_narrow
from refimpl.ops.movement import Broadcast, Reshape
from refimpl.oracle.layouts import LAYOUTS, arguments_in
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor

#: A step that does not suit one operand gets others, or steps with strict needs would be rare.
_OPERANDS_TRIED = 3


@dataclass(frozen=True)
class Case:
    graph: Graph
    arrays: list[Array] = field(repr=False)
    #: How the arrays are to lie in memory when a backend gets them.
    layout: str = ""

    def arguments(self) -> list[Array]:
        return arguments_in(self.layout, self.graph, self.arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        """Between processes, the graph travels in the saved format."""
        saved = io.BytesIO()
        write_archive(self.graph, saved)
        return _restored, (saved.getvalue(), self.arrays, self.layout)


def _restored(saved: bytes, arrays: list[Array], layout: str) -> Case:
    return Case(read_archive(io.BytesIO(saved)), arrays, layout)


def random_case(
    seed: int, nodes: tuple[int, int] = (3, 15), dtypes: Sequence[DTypeLike] | None = None
) -> Case:
    """A graph and its arguments. Every node is live, and the outputs are a tuple.

    Its size is drawn from `nodes`, not counting constants, reshapes and broadcasts, and the last
    layer may go past that. It computes in a few of `dtypes`, which are by default all.
    """
    draft = Draft(seed, checked_options(nodes, dtypes))
    draft.pool.append(draft.operand(draft.dtypes[0], draft.shape()))
    wanted = draft.random.randint(*nodes)
    while sum(map(is_substantial, draft.builder.nodes)) < wanted:
        add = random_step(draft)
        for _ in range(_OPERANDS_TRIED):
            if draft.attempt(add, _next_operand(draft)):
                break

    outputs = _unread(draft) + [draft.pick(*draft.pool) for _ in range(draft.pick(0, 0, 0, 1, 2))]
    graph = draft.builder.finish(tuple(output.value for output in outputs), draft.updates)
    arrays = draft.arguments()
    layout = draft.pick(*LAYOUTS) if draft.chance(0.25) else ""
    return Case(remove_dead_code(graph), arrays, layout)


def checked_options(nodes: tuple[int, int], dtypes: Sequence[DTypeLike] | None) -> list[DType]:
    """The dtypes to compute in."""
    if np.shape(nodes) != (2,) or not 0 < nodes[0] <= nodes[1]:
        raise InputError(f"nodes must be the least and the most, both positive, not {nodes}")
    if dtypes is None:
        return installed_dtypes()
    chosen = [] if isinstance(dtypes, str) else list(map(as_dtype, dtypes))
    if not chosen or any(map(is_narrow, chosen)):
        raise InputError(f"dtypes must be a list of dtypes to compute in, not {dtypes!r}")
    return chosen


def is_substantial(node: Node) -> bool:
    """Whether it is more than a constant, or a view that lines one operand up with another."""
    return bool(node.inputs) and not isinstance(node.op, Broadcast | Reshape)


def _unread(draft: Draft) -> list[Tensor]:
    read = {value for node in draft.builder.nodes for value in node.inputs}
    return [x for x in draft.pool if x.value not in read]


def _next_operand(draft: Draft) -> Tensor:
    """Mostly an unread value, which makes chains to fuse. Otherwise one gets a second reader."""
    loose = [x for x in _unread(draft) if draft.elements_in(x.shape) > 3]
    return draft.pick(*loose) if loose and draft.chance(0.8) else draft.pick(*draft.pool[-12:])
