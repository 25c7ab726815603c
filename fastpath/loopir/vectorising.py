"""The rewrite that runs the steps of a loop in SIMD lanes.

Before: `for i in range(n): y[i] = x[i] * c`.
After: `for i in range(0, n, 8): live = min(n - i, 8); y[i:i+live] = x[i:i+live] * c`.

Only what changes with `i` becomes a vector. The loop need not be the innermost. If it belongs to a
reduction, each lane gets an accumulator, and a horizontal reduction combines them after the loop.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import reduce

from fastpath.loopir.builder import Builder
from fastpath.loopir.reductions import Accumulate, Peers, Reduce
from fastpath.loopir.rewrites import at_loops
from fastpath.loopir.statements import (
    Assign,
    Block,
    BoundsCheck,
    For,
    Function,
    Kind,
    Let,
    Scatter,
    Statement,
    Store,
    rewrite,
)
from fastpath.loopir.values import (
    Access,
    Cast,
    Gather,
    LaneMask,
    Load,
    Op,
    Ramp,
    Space,
    Value,
    Var,
    all_of,
    apply,
    ceil_divide,
)
from refimpl.ir import dims
from refimpl.ir.dims import (
    Apply,
    Atom,
    Dim,
    Symbol,
    atoms,
    never_negative,
    polynomial,
    substitute,
    terms,
)
from refimpl.ir.types import INT64
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Scan

#: With such a step between its lanes, a load reads the gaps too and shuffles, which beats a gather.
SHORT_STEPS = (-1, 2, 3, 4)


def vectorise(
    function: Function, counter: Atom, lanes: int, has_masked_stores: bool = False
) -> Function:
    """`has_masked_stores` says that the device stores under a mask as fast as without."""

    def widened(loop: For) -> Block:
        out, live = Builder(), None
        if not (is_multiple(loop.start, lanes) and is_multiple(loop.stop, lanes)):
            live = out.let("live", dims.minimum(loop.stop - counter.expr, lanes))
        with in_lanes(out, counter, lanes, live, has_masked_stores):
            out.add(*loop.body)
        return (replace(loop, step=lanes, kind=Kind.VECTOR, body=tuple(out.statements)),)

    def with_peers(statement: Statement) -> Block | None:
        if isinstance(statement, Reduce) and counter in statement.instructions[0].loops:
            return (replace(statement, peers=_Lanes(counter, lanes)),)
        return None

    return rewrite(at_loops(function, [counter], widened), with_peers)


def in_lanes(
    out: Builder, counter: Atom, lanes: int, live: Dim | None, has_masked_stores: bool = False
) -> AbstractContextManager[None]:
    """What the block writes is done for `lanes` values of the counter, of which `live` exist.

    A schedule may write vectors of its own there too.
    """
    return out.nested(Widener(counter, lanes, live, has_masked_stores).block)


def is_multiple(index: Dim, size: int) -> bool:
    match dims.as_atom(index):
        case Apply(function="min" | "max", left=left, right=right):
            return is_multiple(left, size) and is_multiple(right, size)
    return index % size == 0


class Widener:
    def __init__(
        self, counter: Atom, lanes: int, live: Dim | None, has_masked_stores: bool
    ) -> None:
        self.counter, self.lanes, self.live = counter, lanes, live
        self.store_steps = (1, 2, 3, 4) if has_masked_stores else (1,)
        #: The variables that have become vectors, by name, and the indices that have.
        self.vectors: dict[str, Var] = {}
        self.indices: dict[Atom, Value] = {counter: Ramp(counter.expr, lanes)}

    def block(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self.statement(statement))

    def statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Assign(target, value):
                value = self.value(value)
                yield Assign(self.define(target.name, value), value)
            case Let(target, source):
                value = self.value(source if isinstance(source, Value) else Ramp(source))
                if value.lanes > 1:
                    self.indices[target] = variable = self.define(self.name_for(target), value)
                    yield Assign(variable, value)
                else:
                    self.indices.pop(target, None)
                    yield Let(target, value if isinstance(source, Value) else source)
            case Store(access, value):
                yield self.store(access, self.value(value))
            case BoundsCheck(number, index, size, mask):
                index, mask = self.value(index), mask and self.value(mask)
                is_vector = index.lanes > 1 or (mask and mask.lanes > 1)
                yield BoundsCheck(number, index, size, self.masked(mask) if is_vector else mask)
            case Accumulate(instruction, operands):
                operands, result = tuple(map(self.value, operands)), instruction.result
                if self.counter in instruction.loops:  # then only a scan has a result for each lane
                    live = self.live
                    lanes = self.lanes if isinstance(instruction, Scan) else 1
                else:
                    live, lanes = None, max(operand.lanes for operand in operands)
                self.define(name := f"tmp{result.number}", Var(name, result.dtype, lanes))
                yield Accumulate(instruction, operands, live)
            case _:
                yield statement.with_blocks(*map(self.block, statement.blocks))

    def name_for(self, index: Atom) -> str:
        """The name of a graph's size is the user's text, which stays out of code."""
        return f"at_size{len(self.vectors)}" if type(index) is Symbol else f"at_{index}"

    def define(self, name: str, value: Value) -> Var:
        self.vectors[name] = variable = Var(name, value.dtype, value.lanes)
        return variable

    def value(self, value: Value) -> Value:
        match value:
            case Var(name):
                return self.vectors.get(name, value)
            case Ramp(start, 1):
                return self.index(start)
            case Op(name, operands):
                return Op(name, tuple(map(self.value, operands)))
            case Cast(operand):
                return replace(value, operand=self.value(operand))
            case Load(access, mask):
                return self.load(access, mask and self.value(mask))
        return value

    def load(self, access: Access, mask: Value | None) -> Value:
        step = self.step_of(access.index)
        if step == 0 and (mask is None or mask.lanes == 1):
            return Load(access, mask)
        if isinstance(step, int) and (step == 1 or (step in SHORT_STEPS and mask is None)):
            return Load(self.widened(access, step), mask)
        return Gather(access.buffer, self.index(access.index), self.masked(mask))

    def store(self, access: Access, value: Value) -> Statement:
        step = self.step_of(access.index)
        if step == 0 and value.lanes <= access.lanes:
            return Store(access, value)
        if isinstance(step, int) and step in self.store_steps:
            return Store(self.widened(access, step), value)
        return Scatter(access.buffer, self.index(access.index), self.masked(None), value)

    def widened(self, access: Access, step: int) -> Access:
        """A function's own buffers have room for whole vectors, so they need no mask."""
        live = self.live if access.buffer.space is Space.PARAMETER else None
        return Access(access.buffer, access.index, self.lanes, live, step)

    def masked(self, mask: Value | None) -> Value:
        live = LaneMask(self.lanes if self.live is None else self.live, self.lanes)
        return all_of(live, mask) or live

    def varies(self, atom: Atom) -> bool:
        return any(inner in self.indices for inner in atoms(atom.expr))

    def step_of(self, index: Dim) -> Dim | None:
        """How much `index` grows from lane to lane, or None if that is not constant."""
        for monomial, _ in terms(index):
            if [atom for atom in monomial if self.varies(atom)] not in ([], [self.counter]):
                return None
        return substitute(index, {self.counter: 1}) - substitute(index, {self.counter: 0})

    def index(self, index: Dim) -> Value:
        """`index` in each lane. What is the same in all lanes is computed on scalars."""
        uniform = polynomial(term for term in terms(index) if not any(map(self.varies, term[0])))
        summands: list[Value] = [Ramp(uniform)] if uniform != 0 or uniform == index else []
        for monomial, coefficient in terms(index - uniform):
            same = tuple(atom for atom in monomial if not self.varies(atom))
            scale = polynomial([(same, coefficient)])
            factors = [self.atom(atom) for atom in monomial if self.varies(atom)]
            summands.append(reduce(Value.__mul__, factors + [Ramp(scale)] * (scale != 1)))
        return reduce(Value.__add__, summands)

    def atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Apply):
            return self.indices[atom]
        left = self.index(atom.left)
        if not atom.divides:
            return apply(atom.function, left, self.index(atom.right))
        right = self.index(dims.maximum(atom.right, 1))  # it is 0 only where no lane is live
        quotient = apply("quot", left, right)
        if not never_negative(atom.left):
            quotient = quotient - (apply("rem", left, right) < 0).cast(INT64)
        return quotient if atom.function == "//" else left - quotient * right


@dataclass(frozen=True)
class _Lanes(Peers):
    """The lanes of a vector, which take consecutive steps of the loop over `counter`."""

    counter: Atom
    lanes: int

    def steps(self, loops: tuple[Variable, ...]) -> Dim:
        return dims.product(
            ceil_divide(loop.extent, self.lanes if loop == self.counter else 1) for loop in loops
        )

    def combine(self, out: Builder, kind: str, x: Value) -> Value:
        return horizontal(out, kind, x)

    def prefix(self, out: Builder, kind: str, x: Value, start: Value) -> tuple[Value, Value]:
        """A Hillis-Steele scan: combine with the lane 1 back, then 2 back, then 4, and so on."""
        x, count = out.assign("prefix", x), self.lanes
        for shift in (1 << power for power in range(count.bit_length() - 1)):
            picks = [lane - shift if lane >= shift else count for lane in range(count)]
            x = out.assign("prefix", apply(kind, x.shuffle(picks, start), x))
        return x, x.shuffle([count - 1] * count)

    def own_position(self, position: Value, index: Dim) -> Value:
        step = substitute(index, {self.counter: 1}) - substitute(index, {self.counter: 0})
        return position + (Ramp(0, self.lanes) * Ramp(step)).cast(position.dtype)

    def __str__(self) -> str:
        return f"{self.lanes} lanes of {self.counter}"


def horizontal(out: Builder, kind: str, x: Value) -> Value:
    """The lanes of `x` combined, one half with the other until one lane is left."""
    while (count := x.lanes) > 1:
        x = out.assign("halves", x)
        x = apply(kind, x.shuffle(range(count // 2)), x.shuffle(range(count // 2, count)))
    return out.assign(f"across_{kind}", x)
