"""Graphs: immutable, typed and pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from refimpl.ir.dims import Symbol, as_atom
from refimpl.ir.op import BindSize, Control, Op
from refimpl.ir.types import Array, Shape, TensorType, read_only_copy
from refimpl.locks import cached_property

MAX_NODES = 1_000_000
MAX_REGION_DEPTH = 64


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor that is defined once. Inputs have names."""

    type: TensorType
    name: str = ""


@dataclass(frozen=True, slots=True)
class Notes:
    """Metadata that builders carry to the nodes that replace a node. Files do not keep it."""

    #: What a front end remembers of the op that it read, for a writer of the same format.
    provenance: object = None
    #: Why folding must leave the node to run at every call.
    veto: str = ""
    #: Its indices were made to be in range, so no check of them need be kept.
    has_valid_indices: bool = False
    #: It lists where a mask of this shape is true, along this axis. Only tracing leaves it so.
    positions_in: tuple[Shape, int] | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An op applied to values. `source` is the user's line, or the ONNX node, it came from."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source: str = ""
    #: The composite that this node is a part of, once that is decomposed. It names kernels.
    origin: str = ""
    _notes: Notes = field(default=Notes(), repr=False)

    @property
    def has_effect(self) -> bool:
        return self.op.has_effect or any(region.has_effect for region in self.regions.values())

    @property
    def regions(self) -> dict[str, Graph]:
        if not isinstance(self.op, Control):
            return {}
        return {
            name: attribute
            for name, attribute in self.op.attributes.items()
            if isinstance(attribute, Graph)
        }


def notes_of(node: Node) -> Notes:
    """A function, since a node's members are public and its notes are not."""
    return node._notes


def with_veto(node: Node, veto: str) -> Node:
    notes = node._notes
    return node if notes.veto == veto else replace(node, _notes=replace(notes, veto=veto))


#: Each gives forms in which a notebook can show a graph, by MIME type. `pictures` adds one.
DISPLAYS: list[Callable[[Graph], dict[str, str]]] = []


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A function from arrays to arrays, as a list of nodes in an order that can run.

    No node writes. A write is an *update*: an input paired with its next value, which is
    committed after the run. If the input is *state*, the executor keeps it between calls;
    otherwise the update goes to the caller's array.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    #: What a call returns: tuples, lists and dicts whose leaves are positions in `outputs`.
    structure: Any
    output_names: tuple[str, ...]
    updates: Mapping[Value, Value]
    #: The inputs that are state, with their initial arrays.
    state: Mapping[Value, Array]
    #: Text that came with the model. Passes keep it, and it has no bearing on any result.
    metadata: Mapping[str, str]

    def __str__(self) -> str:
        from refimpl.ir.printer import format_graph

        return format_graph(self)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.parameters)
        outputs = ", ".join(str(value.type) for value in self.outputs)
        return f"<Graph ({inputs}) -> ({outputs}), {len(self.nodes)} nodes>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Read-only mappings do not pickle, and what is cached need not."""
        plain = self.inputs, self.nodes, self.outputs, self.structure, self.output_names
        return _restore_graph, (plain, dict(self.updates), dict(self.state), dict(self.metadata))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {kind: text for display in DISPLAYS for kind, text in display(self).items()}

    @cached_property
    def parameters(self) -> tuple[Value, ...]:
        """The inputs that a caller passes."""
        return tuple(value for value in self.inputs if value not in self.state)

    @cached_property
    def written(self) -> Mapping[Value, int]:
        """The parameters that are updated, with their positions among all the parameters."""
        return {value: at for at, value in enumerate(self.parameters) if value in self.updates}

    @cached_property
    def results(self) -> tuple[Value, ...]:
        """All that a run must compute: the outputs, then the updates."""
        return (*self.outputs, *self.updates.values())

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that a call fixes through the shapes of its arguments."""
        found = (as_atom(dim) for value in self.inputs for dim in value.type.shape)
        return tuple(dict.fromkeys(atom for atom in found if isinstance(atom, Symbol)))

    @cached_property
    def bound_symbols(self) -> tuple[Symbol, ...]:
        """The sizes that depend on data, those of regions too, in the order of their nodes."""
        return tuple(node.op.symbol for node in self.walk() if isinstance(node.op, BindSize))

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        """The node that makes each value, inputs aside."""
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def reads(self) -> Counter[Value]:
        """How often each value is an operand or a result."""
        return Counter([*self.results, *(value for node in self.nodes for value in node.inputs)])

    @cached_property
    def last_uses(self) -> tuple[tuple[Value, ...], ...]:
        """For each node, the values that nothing needs once it has run."""
        needed = set(self.results)
        dying = []
        for node in reversed(self.nodes):
            dying.append(tuple({*node.inputs, *node.outputs} - needed))
            needed.update(node.inputs)
        return tuple(reversed(dying))

    @cached_property
    def depth(self) -> int:
        """How deep regions nest inside this graph."""
        regions = (region for node in self.nodes for region in node.regions.values())
        return max((region.depth + 1 for region in regions), default=0)

    @cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    def walk(self) -> Iterator[Node]:
        """Every node, those of regions too."""
        for node in self.nodes:
            yield node
            for region in node.regions.values():
                yield from region.walk()


def _restore_graph(
    plain: tuple[Any, Any, Any, Any, Any],
    updates: dict[Value, Value],
    state: dict[Value, Array],
    metadata: dict[str, str],
) -> Graph:
    state = {value: read_only_copy(array) for value, array in state.items()}
    return Graph(
        *plain, MappingProxyType(updates), MappingProxyType(state), MappingProxyType(metadata)
    )
