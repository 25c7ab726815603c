"""From a graph, and perhaps the launches that compute it, to a diagram."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase

from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Check, Pattern
from refimpl.ir.printer import Printer, stated_attributes
from refimpl.loops.lowering import Launch
from refimpl.ops.custom import CustomCall
from refimpl.ops.movement import Broadcast, Reshape
from refimpl.ops.sources import Constant
from refimpl.passes.folding import ConstantFolder
from refimpl.passes.policy import Policy
from refimpl.pictures.diagram import Arrow, Diagram, Frame, Kind, Shape

#: The order of these ops' operands needs no letters on their arrows.
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne", "maximum", "minimum"})
_MAX_LISTED_ELEMENTS = 4


def sketch(graph: Graph, launches: Mapping[str, Launch]) -> Diagram:
    """`launches` are by title. With none, the diagram has no boxes."""
    diagram = Diagram()
    names = [value.name for value in graph.inputs]
    _Sketch(diagram, graph, launches, ()).draw(names, graph.output_names)
    return diagram


@dataclass
class _Box:
    """The launches that end in one node. There are several if it is written in stages."""

    titles: list[str]
    nodes: set[Node]
    buffers: set[Value]


class _Sketch:
    """Adds one graph or region to a diagram."""

    def __init__(
        self,
        diagram: Diagram,
        graph: Graph,
        launches: Mapping[str, Launch],
        frames: tuple[Frame, ...],
    ) -> None:
        self.diagram, self.graph, self.launches, self.frames = diagram, graph, launches, frames
        self.order = {node: number for number, node in enumerate(graph.nodes)}
        self.producers = graph.producers
        self.literals = _literals(graph)
        self.foldable = set() if launches else _foldable(graph)
        #: For each value, the shape that readers outside its box point to.
        self.homes: dict[Value, Shape] = {}
        #: Arrows are added last, since a value may be drawn only in a box that comes later.
        self.reads: list[tuple[Shape | Value, Shape, str]] = []

    def draw(self, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        for value, name in zip(self.graph.inputs, input_names, strict=True):
            is_state = value in self.graph.state
            details = (f"state, {value.type}" if is_state else str(value.type),)
            kind = Kind.STATE if is_state else Kind.PORT
            self.homes[value] = self.add(Shape(kind, name, details, frames=self.frames))
        boxes = self.boxes()
        loose = self.loose_nodes(boxes)
        for node in self.graph.nodes:
            if node in boxes:
                self.box(boxes[node], node)
            elif node in loose:
                self.homes |= dict.fromkeys(node.outputs, self.node(node, self.frames, {}))
        for value, name in zip(self.graph.outputs, output_names, strict=True):
            self.result(Kind.PORT, name, value)
        for target, value in self.graph.updates.items():
            self.result(Kind.STATE, f"next {target.name}", value)
        for read, head, label in self.reads:
            tail = self.homes[read] if isinstance(read, Value) else read
            self.diagram.arrows.append(Arrow(tail, head, label))

    def boxes(self) -> dict[Node, _Box]:
        boxes: dict[Node, _Box] = {}
        for title, launch in self.launches.items():
            if launch.nodes[0] in self.order:
                root = max(launch.nodes, key=self.order.__getitem__)
                box = boxes.setdefault(root, _Box([], set(), set()))
                box.titles.append(title)
                box.nodes.update(launch.nodes)
                box.buffers.update(launch.values)
        for root, box in boxes.items():
            if not root.regions:
                self.take_in_views(box, boxes)
        return boxes

    def take_in_views(self, box: _Box, roots: Mapping[Node, _Box]) -> None:
        """A fused view may only change an index, and then its launch does not list it."""
        unread = [value for node in box.nodes for value in node.inputs]
        while unread:
            value = unread.pop()
            node = self.producers.get(value)
            if node is None or node in box.nodes or node in roots or value in box.buffers:
                continue
            if node.inputs and node.op.pattern is Pattern.VIEW:
                box.nodes.add(node)
                unread += node.inputs

    def loose_nodes(self, boxes: Mapping[Node, _Box]) -> set[Node]:
        """The nodes that get a shape outside every box."""
        boxed = {node for box in boxes.values() for node in box.nodes}
        return {
            node
            for node in self.graph.nodes
            if not self.is_literal(node) and (node not in boxed or isinstance(node.op, Constant))
        }

    def is_literal(self, node: Node) -> bool:
        return any(value in self.literals for value in node.outputs)

    def box(self, box: _Box, root: Node) -> None:
        frames = (*self.frames, Frame(Kind.KERNEL, tuple(box.titles)))
        inside: dict[Value, Shape] = {}
        for node in sorted(box.nodes, key=self.order.__getitem__):
            if node is root or not (self.is_literal(node) or isinstance(node.op, Constant)):
                inside |= dict.fromkeys(node.outputs, self.node(node, frames, inside))
        # A cheap node is computed again in each box that reads it. One of them may store it.
        for value, shape in inside.items():
            if value not in self.homes or value in box.buffers or value in root.outputs:
                self.homes[value] = shape

    def node(self, node: Node, frames: tuple[Frame, ...], inside: Mapping[Value, Shape]) -> Shape:
        if isinstance(node.op, Constant):
            return self.add(_constant(node.op, node.source, frames))
        letters = self.letters(node)
        kind = Kind.FOLDABLE if node in self.foldable else Kind.OP
        details = (*_attributes(node), *(str(value.type) for value in node.outputs))
        shape = self.add(Shape(kind, self.call(node, letters), details, node.source, frames))
        labels: dict[Value, list[str]] = {}
        for value, letter in zip(node.inputs, letters, strict=True):
            if value not in self.literals:
                labels.setdefault(value, []).extend(filter(None, [letter]))
        for value, label in labels.items():
            self.reads.append((inside.get(value, value), shape, ", ".join(label)))
        for name, region in node.regions.items():
            self.region(shape, name, region, letters)
        return shape

    def letters(self, node: Node) -> list[str]:
        """A name for each operand, or "" where the reader need not tell the arrows apart."""
        wired = set(node.inputs).difference(self.literals)
        if not node.regions and (len(wired) < 2 or node.op.name in _COMMUTATIVE):
            return [""] * len(node.inputs)
        alphabet = ascii_uppercase if node.regions else ascii_lowercase
        return [alphabet[it % 26] + str(it // 26 or "") for it in range(len(node.inputs))]

    def call(self, node: Node, letters: Sequence[str]) -> str:
        """Such as `exp`, `mul(•, 0.5)`, `sub(a, b)` or `scan(A=0.0, B)`."""
        operands = []
        for value, letter in zip(node.inputs, letters, strict=True):
            literal = self.literals.get(value)
            is_named = literal and node.regions
            operands.append(f"{letter}={literal}" if is_named else literal or letter or "•")
        arrows_say_all = operands.count("•") == len(operands) == len(set(node.inputs))
        return node.op.title if arrows_say_all else f"{node.op.title}({', '.join(operands)})"

    def region(self, owner: Shape, name: str, region: Graph, letters: Sequence[str]) -> None:
        """A region takes the last operands of its op, and its inputs have their letters."""
        frame, first = Frame(Kind.REGION, (name,)), len(self.diagram.shapes)
        inputs = letters[len(letters) - len(region.inputs) :]
        outputs = [f"result {number}" for number in range(len(region.outputs))]
        _Sketch(self.diagram, region, self.launches, (*self.frames, frame)).draw(inputs, outputs)
        for shape in self.diagram.shapes[first : first + max(len(inputs), 1)]:
            self.diagram.arrows.append(Arrow(owner, shape, region=frame))

    def result(self, kind: Kind, name: str, value: Value) -> None:
        is_inline = value in self.literals
        details = (f"= {self.literals[value]}",) if is_inline else ()
        shape = self.add(Shape(kind, name, (*details, str(value.type)), frames=self.frames))
        if not is_inline:
            self.reads.append((value, shape, ""))

    def add(self, shape: Shape) -> Shape:
        self.diagram.shapes.append(shape)
        return shape


def _literals(graph: Graph) -> dict[Value, str]:
    """Single numbers and their broadcasts, which are written where they are read."""
    literals: dict[Value, str] = {}
    for node in graph.nodes:
        if isinstance(node.op, Constant) and node.op.value.size == 1:
            literals[node.outputs[0]] = str(node.op.value.flat[0])
        elif isinstance(node.op, Broadcast | Reshape) and node.inputs[0] in literals:
            literals[node.outputs[0]] = literals[node.inputs[0]]
    return literals


def _foldable(graph: Graph) -> set[Node]:
    """What `constant_fold` would compute ahead. It is judged from types, so nothing runs."""
    policy = Policy(ConstantFolder(graph, skip_constructors=True))
    ahead = set(policy.known_or_deferred(policy.graph).needed())
    pairs = zip(graph.nodes, policy.graph.nodes, strict=True)
    return {node for node, marked in pairs if marked in ahead}


def _constant(op: Constant, source: str, frames: tuple[Frame, ...]) -> Shape:
    kind = Kind.FOLDED if op.label.startswith("_frozen_param") else Kind.CONSTANT
    is_short = 0 < op.value.size <= _MAX_LISTED_ELEMENTS
    elements = [", ".join(map(str, op.value.flat))] if is_short else []
    details = (*elements, str(op.infer()))
    return Shape(kind, op.label or "constant", details, source * (source != op.label), frames)


def _attributes(node: Node) -> list[str]:
    """A line of those that neither the result's type nor a region's frame shows, if any."""
    if isinstance(node.op, Check):
        return [f"{node.op.left} {node.op.relation} {node.op.right}"]
    # In a compiled program, a custom op has become a kernel that holds the call.
    if isinstance(call := getattr(node.op, "call", node.op), CustomCall):
        return [call.arguments] if call.arguments else []
    words = [
        f"{name}={Printer().attribute(attribute)}"
        for name, attribute in stated_attributes(node.op)
        if name not in ("shape", "dtype", *node.regions)
    ]
    return [", ".join(words)] if words else []
