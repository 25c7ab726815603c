"""Writing bytecode and its frame. Sizes become instructions of arithmetic.

Each runs as early as it can: in the prologue, or else straight after the last size from data that
it needs has been bound. So a loop works out again only the sizes that change.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import partial, reduce
from typing import NamedTuple

from fastpath.runtime import layout
from refimpl.ir.dims import Apply, Atom, Dim, terms
from refimpl.loops.steps import Step

_OPCODES = {"//": layout.DIVIDE, "%": layout.MODULO, "min": layout.MIN, "max": layout.MAX}
_LARGEST = 2**63 - 1


class Instruction(NamedTuple):
    opcode: int
    operands: tuple[int, ...] = ()
    #: The step that is to blame if it fails.
    step: Step | None = None

    def encoded(self) -> tuple[int, ...]:
        padding = (0,) * (layout.INSTRUCTION_WORDS - 1 - len(self.operands))
        return self.opcode, *self.operands, *padding


class Assembly:
    """Slots are named by keys. Equal keys share a slot, so equal sizes are worked out once."""

    def __init__(self) -> None:
        self.frame = [0] * layout.ARGUMENTS
        self.slots: dict[Hashable, int] = {}
        #: The instructions that run as each scope opens. Those of scope 0 are the prologue.
        self.prologues: dict[int, list[Instruction]] = defaultdict(list)
        self._scopes: dict[int, int] = {}

    def slot(self, key: Hashable, initial: int = 0, scope: int = 0) -> int:
        """One that gets its value in a later scope than 0 holds -1 until then."""
        if key not in self.slots:
            self.slots[key], self._scopes[len(self.frame)] = len(self.frame), scope
            self.frame.append(-1 if scope else initial)
        return self.slots[key]

    def scope_of(self, *slots: int) -> int:
        return max(self._scopes.get(slot, 0) for slot in slots)

    def emit(
        self, opcode: int, target: int, left: int, right: int, step: Step | None = None
    ) -> None:
        """Add an instruction to the first prologue that has both of its operands."""
        instruction = Instruction(opcode, (target, left, right), step)
        self.prologues[self.scope_of(left, right)].append(instruction)

    def apply(self, opcode: int, left: int, right: int) -> int:
        """The slot that will hold the result of arithmetic on two slots."""
        if (key := ("apply", opcode, left, right)) not in self.slots:
            self.emit(opcode, self.slot(key, scope=self.scope_of(left, right)), left, right)
        return self.slots[key]

    def combine(self, opcode: int, slots: Iterable[int]) -> int:
        return reduce(partial(self.apply, opcode), slots)

    def largest(self, slots: Iterable[int]) -> int:
        """At least 0. A size may be less in a branch whose checks fail, and so cannot run."""
        return self.combine(layout.MAX, dict.fromkeys([self.size(0), *slots]))

    def size(self, dim: Dim) -> int:
        """The slot that will hold a size."""
        if isinstance(dim, int):
            return self.slot(("number", dim), max(-_LARGEST, min(dim, _LARGEST)))
        if dim not in self.slots:
            products = [
                [*map(self._atom, atoms), *([self.size(scale)] if scale != 1 or not atoms else [])]
                for atoms, scale in terms(dim)
            ]
            summands = [self.combine(layout.MULTIPLY, factors) for factors in products]
            self.slots[dim] = self.combine(layout.ADD, summands)
        return self.slots[dim]

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Apply):
            return self.apply(_OPCODES[atom.function], self.size(atom.left), self.size(atom.right))
        return self.slots[atom]
