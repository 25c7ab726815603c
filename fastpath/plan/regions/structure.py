"""A plan's steps as a tree of loops and branches, and the counter of a loop that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from refimpl.ir.dims import Dim, Symbol
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize
from refimpl.ir.ranges import Ranges
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Bind, Guard, Jump, Step, Swap
from refimpl.ops.control import While
from refimpl.ops.pointwise import Add, And, Lt
from refimpl.ops.sources import Constant, Size

Item: TypeAlias = "Launch | Guard | Bind | Swap | Loop | Branch"
Block: TypeAlias = Sequence[Item]


@dataclass(frozen=True)
class Counter:
    """An induction variable: the loop's first operand, which is the size `symbol` in its body."""

    symbol: Symbol
    count: Dim
    #: Whether the loop takes all of those steps, or may stop before.
    is_exact: bool


def counter_of(node: Node) -> Counter | None:
    """Its counter, if it goes up by one while it is below a size. It may start anywhere."""
    if not isinstance(op := node.op, While) or not op.body.outputs:
        return None
    counter = op.body.inputs[0]
    binds = [
        own.op for own in op.body.nodes if own.inputs == (counter,) and isinstance(own.op, BindSize)
    ]
    following = op.body.producers.get(op.body.outputs[0])
    if not binds or not following or not isinstance(following.op, Add):
        return None
    if following.inputs[0] is not counter or _size_of(op.body, following.inputs[1]) != 1:
        return None
    test, is_exact = op.condition.producers.get(op.condition.outputs[0]), True
    if test and isinstance(test.op, And):
        test, is_exact = op.condition.producers.get(test.inputs[0]), False
    if not test or not isinstance(test.op, Lt) or test.inputs[0] is not op.condition.inputs[0]:
        return None
    count = _size_of(op.condition, test.inputs[1])
    if count is None or op.condition.has_effect:
        return None
    return Counter(binds[0].symbol, count, is_exact)


def _size_of(graph: Graph, value: Value) -> Dim | None:
    match (node := graph.producers.get(value)) and node.op:
        case Size(size):
            return size
        case Constant(array):
            return int(array)
    return None


@dataclass(frozen=True)
class Loop:
    """`while (test, truth): body`. The jump that enters it names the values that it keeps."""

    entry: Jump
    test: Block
    truth: Value
    body: Block
    #: Only if it counts from 0.
    counter: Counter | None

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.test, self.body

    def with_blocks(self, *blocks: Block) -> Self:
        return replace(self, test=blocks[0], body=blocks[1])

    @property
    def values(self) -> tuple[Value, ...]:
        return self.truth, *self.entry.values

    def ranges_inside(self, ranges: Ranges) -> Ranges:
        return ranges.in_loop(self.counter.symbol, self.counter.count) if self.counter else ranges


@dataclass(frozen=True)
class Branch:
    truth: Value
    then: Block
    otherwise: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.then, self.otherwise

    def with_blocks(self, *blocks: Block) -> Self:
        return replace(self, then=blocks[0], otherwise=blocks[1])

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.truth,)


def nested(steps: Sequence[Step], start: int = 0, stop: int | None = None) -> list[Item]:
    """The jumps of control ops nest properly, so each says where its construct ends."""
    items: list[Item] = []
    position, stop = start, len(steps) if stop is None else stop
    while position < stop:
        step, position = steps[position], position + 1
        if not isinstance(step, Jump):
            items.append(step)
        elif step.unless is not None:
            skip = steps[step.target - 1]
            assert isinstance(skip, Jump)
            arms = nested(steps, position, step.target - 1), nested(steps, step.target, skip.target)
            items.append(Branch(step.unless, *arms))
            position = skip.target
        else:
            jumps = (
                (at, own) for at in range(position, stop) if isinstance(own := steps[at], Jump)
            )
            at, exit = next(
                pair for pair in jumps if _goes_back(steps[pair[1].target - 1], position)
            )
            assert exit.unless is not None
            counter = counter_of(step.loop) if step.loop and step.starts_at_zero else None
            test, body = nested(steps, position, at), nested(steps, at + 1, exit.target - 1)
            items.append(Loop(step, test, exit.unless, body, counter))
            position = exit.target
    return items


def _goes_back(step: Step, start: int) -> bool:
    return isinstance(step, Jump) and step.target == start and step.loop is None


def flat(block: Block) -> list[Step]:
    steps: list[Step] = []

    def jump(unless: Value | None = None) -> Jump:
        steps.append(made := Jump(unless, values=(unless,) if unless else ()))
        return made

    def add(items: Block) -> None:
        for item in items:
            if isinstance(item, Branch):
                to_otherwise = jump(item.truth)
                add(item.then)
                to_end, to_otherwise.target = jump(), len(steps)
                add(item.otherwise)
                to_end.target = len(steps)
            elif isinstance(item, Loop):
                steps.append(replace(item.entry, target=(start := len(steps) + 1)))
                add(item.test)
                exit = jump(item.truth)
                add(item.body)
                steps.append(Jump(None, start, item.entry.values))
                exit.target = len(steps)
            else:
                steps.append(item)

    add(block)
    return steps


def walk(block: Block) -> Iterator[Item]:
    for item in block:
        yield item
        if isinstance(item, Loop | Branch):
            for inner in item.blocks:
                yield from walk(inner)


def mapped(block: Block, change: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """With each item replaced by what `change` gives, inner ones first."""
    result: list[Item] = []
    for item in block:
        if isinstance(item, Loop | Branch):
            item = item.with_blocks(*(mapped(inner, change) for inner in item.blocks))
        result += change(item)
    return result


def renamed(item: Item, names: Mapping[Value, Value]) -> Item:
    """With other values in its own fields. Those of its blocks stay."""

    def each(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(names.get(value, value) for value in values)

    if isinstance(item, Loop):
        entry = replace(item.entry, values=each(item.entry.values))
        return replace(item, entry=entry, truth=each([item.truth])[0])
    if isinstance(item, Branch):
        return replace(item, truth=each([item.truth])[0])
    return replace(item, values=each(item.values))
