"""A compiled program as plain data, which needs no plan to run."""

from dataclasses import dataclass, replace

from fastpath.cpu.code import ObjectCode
from fastpath.runtime import layout
from refimpl.ir.dims import Symbol
from refimpl.ir.graph import Graph, Node
from refimpl.ir.op import BindSize, Check
from refimpl.ir.types import Array


@dataclass(frozen=True, eq=False)
class Image:
    """What the cache stores and the exporter links. It holds no address and no thread count.

    The bytecode has two parts, each ending in a STOP. The prologue works out the sizes, and the
    addresses in the arena, that follow from the sizes of a call. Then come the steps of the plan.
    """

    #: The graph without its nodes: what a call takes, keeps and returns.
    interface: Graph
    #: The `repr` of the whole graph.
    summary: str
    bytecode: Array
    #: The slots that each launch takes its arguments from, one list after the other.
    argument_lists: Array
    #: The frame, with the numbers that the bytecode needs.
    frame: Array
    #: What these slots of the frame must point to.
    code: dict[int, ObjectCode]
    weights: dict[int, Array]
    #: The slot of each named size. One that depends on data is -1 until the run binds it.
    size_slots: dict[Symbol, int]
    #: The slots that hold the shape of each result.
    shape_slots: list[list[int]]
    #: By instruction, the `check` or `bind_size` that each EQUAL or AT_MOST stands for.
    checks: dict[int, Node]
    #: For each launch that can fail, each of its checks: a `check` or a `bind_size`, or else the op
    #: and the source of an index.
    blame: dict[int, list[Node | tuple[str, str]]]
    #: The launches of custom ops' kernels, which fail with a status and not with an index.
    external_calls: list[int]
    #: By position, the results that may be written straight into the inputs that they update.
    in_place: dict[int, int]

    @property
    def first_result(self) -> int:
        """The slot of the first result's address."""
        return layout.ARGUMENTS + len(self.interface.inputs)


def cause_of(node: Node) -> str:
    """Why a `check` or a `bind_size` has failed, where the values of its sizes are not known."""
    if isinstance(op := node.op, BindSize):
        return f"the data makes size {op.size} negative"
    assert isinstance(op, Check)
    return (
        op.message
        if op.error
        else f"{op.message}: {op.left} {op.relation} {op.right} does not hold"
    )


def interface_of(graph: Graph) -> Graph:
    return replace(graph, nodes=(), metadata={})
