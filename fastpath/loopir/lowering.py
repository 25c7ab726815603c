"""From a kernel to a nest of serial loops over scalars, which is where every schedule starts.

Each value is placed in the outermost loop that has all of its variables, just before the first loop
that needs it. A reduction is a loop of its own there, so a softmax is three passes over a row.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from fastpath.loopir.builder import Builder
from fastpath.loopir.reductions import Accumulate, Peers, Reduce
from fastpath.loopir.statements import BoundsCheck, Function, Let
from fastpath.loopir.values import Access, Buffer, Constant, Load, Op, Ramp, Value, Var, apply
from refimpl.loops import instructions as ins
from refimpl.loops.indices import Indirect, Variable
from refimpl.loops.instructions import REDUCTIONS, Instruction, Temp
from refimpl.loops.kernel import Kernel

Loops = tuple[Variable, ...]


def variable_of(temp: Temp) -> Var:
    return Var(f"tmp{temp.number}", temp.dtype)


def mask_of(temp: Temp | None) -> Var | None:
    return variable_of(temp) if temp else None


def buffer_of(buffer: ins.Buffer) -> Buffer:
    return Buffer(repr(buffer), buffer.dtype)


def index_of(instruction: ins.IndirectIndexing) -> Indirect:
    """What stands for its result in later indices."""
    return Indirect(instruction.result.number, instruction.result.variables)


class Lowering:
    """A device's subclass says how it sorts, and may say who takes the steps of a loop."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.out = kernel, Builder()
        self.checks, self.stores = kernel.all(ins.IndirectIndexing), kernel.all(ins.Store)
        #: The loops around the place that is being written, and the results that are in scope.
        self.open: set[Variable] = set()
        self.ready: set[int] = set()

    def serial(self) -> Function:
        self.nest(self.kernel.variables, self.effects(), self.write_stores)
        return self.finish()

    def finish(self) -> Function:
        return self.out.finish("kernel", map(buffer_of, self.kernel.buffers), self.kernel.symbols)

    def effects(self) -> list[Instruction]:
        """What the kernel's own loops must do though nothing uses it: checks, and stores."""
        levels = (None, *self.kernel.variables)
        return [*(it for it in self.checks if it.result.loop_level in levels), *self.stores]

    def nest(self, loops: Loops, goals: Sequence[Instruction], body: Callable[[], None]) -> None:
        """Writes these loops, and in them what `goals` need, and then `body`."""
        self.compute(goals)
        if not loops:
            return body()
        first = loops[0]
        with (
            self.running(first, goals),
            self.out.loop(first, 0, first.extent),
            self.inside([first]),
        ):
            return self.nest(loops[1:], goals, body)

    @contextmanager
    def inside(self, variables: Iterable[Variable]) -> Iterator[None]:
        """For a block in which these variables are defined too."""
        outer = set(self.open), set(self.ready)
        self.open.update(variables)
        yield
        self.open, self.ready = outer

    @contextmanager
    def running(self, variable: Variable, goals: Sequence[Instruction]) -> Iterator[bool]:
        """Around a loop, for the sorts and scans along it. It gives whether there are scans."""
        along = [each for each in self.needed(goals) if each.loops == (variable,)]
        for sort in (each for each in along if isinstance(each, ins.Sort)):
            self.sort(sort)
        scans = tuple(each for each in along if isinstance(each, ins.Scan))
        peers = self.peers((variable,))
        with self.out.nested(lambda body: [Reduce(scans, peers, body=body)] if scans else body):
            yield bool(scans)

    def inputs(self, instruction: Instruction) -> list[Instruction]:
        """Its operands and, if it has loops, the checks that come before it in them."""
        checks = (it.result for it in self.checks if it.result.loop_level in instruction.loops)
        earlier = (check.number for check in checks if check.number < instruction.result.number)
        return [self.kernel.instructions[number] for number in (*instruction.uses, *earlier)]

    def needed(self, goals: Iterable[Instruction]) -> list[Instruction]:
        """The goals and all that they still wait for, in the kernel's order."""
        found, waiting = set[int](), list(goals)
        while waiting:
            number = (instruction := waiting.pop()).result.number
            if number not in found and number not in self.ready:
                found.add(number)
                waiting += self.inputs(instruction)
        return [self.kernel.instructions[number] for number in sorted(found)]

    def is_due(self, instruction: Instruction) -> bool:
        result = instruction.result
        return result.variables <= self.open and result.number not in self.ready

    def compute(self, goals: Iterable[Instruction]) -> None:
        """Writes all that the goals wait for and that needs no further loop, but no store."""
        needed = self.needed(goals)
        for instruction in needed:
            if isinstance(instruction, ins.Store) or not self.is_due(instruction):
                continue
            if isinstance(instruction, REDUCTIONS):
                self.reduce([other for other in needed if self.share_a_pass(instruction, other)])
            else:
                self.write(instruction)

    def share_a_pass(self, reduction: Instruction, other: Instruction) -> bool:
        """Whether `other` is a reduction over the same loops, which waits for no other pass."""
        if other is reduction:
            return True
        if not isinstance(other, REDUCTIONS) or other.loops != reduction.loops:
            return False
        return self.is_due(other) and [it for it in self.needed([other]) if it.loops] == [other]

    def reduce(self, reductions: Sequence[Instruction]) -> None:
        """One pass for them all."""
        loops, peers = reductions[0].loops, self.peers(reductions[0].loops)
        goals = [goal for reduction in reductions for goal in self.inputs(reduction)]
        with self.out.nested(lambda body: [Reduce(tuple(reductions), peers, body=body)]):
            self.nest(loops, goals, lambda: self.out.add(*map(_step_of, reductions)))
        self.ready.update(reduction.result.number for reduction in reductions)

    def peers(self, loops: Loops) -> Peers:
        """Who shares a pass over these loops that starts here."""
        return Peers()

    def sort(self, instruction: ins.Sort) -> None:
        """Sorts the whole row, before the loop that reads the order with `sorted_position`."""
        raise NotImplementedError

    def sorted_position(self, instruction: ins.Sort) -> Value:
        raise NotImplementedError

    def write_stores(self) -> None:
        for store in self.stores:
            self.write(store)

    def write(self, instruction: Instruction) -> None:
        """The statements of one instruction that has no loop of its own."""
        match instruction:
            case ins.Store():
                self.write_store(instruction)
            case ins.IndirectIndexing():
                self.write_index(instruction, self.checks.index(instruction) + 1)
                self.ready.add(instruction.result.number)
            case ins.Scan():
                self.out.add(_step_of(instruction))
                self.ready.add(instruction.result.number)
            case _:
                self.give(instruction.result, self.expression(instruction))

    def give(self, result: Temp, value: Value) -> None:
        self.out.assign(variable_of(result).name, value)
        self.ready.add(result.number)

    def expression(self, instruction: Instruction) -> Value:
        match instruction:
            case ins.Constant(bits=bits):
                return Constant(bits)
            case ins.IndexExpr(index=index):
                return Ramp(index)
            case ins.Load(buffer=buffer, index=index, mask=mask):
                return Load(Access(buffer_of(buffer), index), mask_of(mask))
            case ins.Sort():
                return self.sorted_position(instruction)
            case ins.Pointwise(name="cast", operands=[x]):
                return variable_of(x).cast(instruction.result.dtype)
            case ins.Pointwise(name="bitcast", operands=[x]):
                return variable_of(x).bitcast(instruction.result.dtype)
        assert isinstance(instruction, ins.Pointwise)
        return Op(instruction.name.removesuffix("_"), tuple(map(variable_of, instruction.operands)))

    def write_store(self, store: ins.Store) -> None:
        buffer = buffer_of(store.buffer)
        value: Value = variable_of(store.value)
        if store.combine and store.combine != "set":
            value = apply(store.combine, Load(Access(buffer, store.index)), value)
        self.out.store(buffer, store.index, value)

    def write_index(self, instruction: ins.IndirectIndexing, number: int) -> None:
        index, mask = variable_of(instruction.value), instruction.mask
        if instruction.check:
            self.out.add(BoundsCheck(number, index, instruction.size, mask_of(mask)))
        self.out.add(Let(index_of(instruction), wrapped(instruction, index)))


def wrapped(instruction: ins.IndirectIndexing, index: Value) -> Value:
    """A negative index counts from the end."""
    from_the_end = index + Ramp(instruction.size)
    return (index < 0).select(from_the_end, index) if instruction.wrap_neg else index


def _step_of(instruction: Instruction) -> Accumulate:
    operands = (temp for temp in instruction.arguments if isinstance(temp, Temp))
    return Accumulate(instruction, tuple(map(variable_of, operands)))
