"""From a kernel to a nest of serial loops over scalars, which is where every schedule starts.

Each value is placed in the outermost loop that has all of its variables, just before the first loop
that needs it. A reduction is a loop of its own there, so a softmax is three passes over a row:

    for i in range(rows):
        reduce m = max:  for j in range(n): accumulate(m, x[i, j])
        reduce s = add:  for j in range(n): accumulate(s, exp(x[i, j] - m))
        for j in range(n): y[i, j] = exp(x[i, j] - m) / s

Placement is driven by demand. The *goals* of a loop nest are the instructions that it exists for,
and at each level `compute` writes those of their dependencies whose loop variables are defined.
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
    """A device's subclass provides sorting, and may share a loop's steps among threads."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.out = kernel, Builder()
        self.checks, self.stores = kernel.all(ins.IndirectIndexing), kernel.all(ins.Store)
        #: The loops around the place that is being written.
        self.open: set[Variable] = set()
        #: The numbers of the instructions whose results are in scope there.
        self.ready: set[int] = set()

    def serial(self) -> Function:
        self.nest(self.kernel.variables, self.effects(), self.write_stores)
        return self.finish()

    def finish(self) -> Function:
        return self.out.finish("kernel", map(buffer_of, self.kernel.buffers), self.kernel.symbols)

    def effects(self) -> list[Instruction]:
        """What the kernel's own loops must do though nothing uses it: checks, and stores."""
        levels = (None, *self.kernel.variables)
        checks = (check for check in self.checks if check.result.loop_level in levels)
        return [*checks, *self.stores]

    def nest(self, loops: Loops, goals: Sequence[Instruction], body: Callable[[], None]) -> None:
        """Writes these loops, and in them what `goals` need, and then `body`."""
        self.compute(goals)
        if not loops:
            return body()
        first = loops[0]
        with (
            self.sorts_and_scans(first, goals),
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
    def sorts_and_scans(self, variable: Variable, goals: Sequence[Instruction]) -> Iterator[bool]:
        """Goes around the loop over `variable`, and gives whether that loop has scans.

        Its rows are sorted before it, and its scans' accumulators are in scope throughout it.
        """
        along = [needed for needed in self.needed(goals) if needed.loops == (variable,)]
        for instruction in along:
            if isinstance(instruction, ins.Sort):
                self.sort(instruction)
        scans = tuple(scan for scan in along if isinstance(scan, ins.Scan))
        peers = self.peers((variable,))
        with self.out.nested(lambda body: [Reduce(scans, peers, body=body)] if scans else body):
            yield bool(scans)

    def inputs(self, instruction: Instruction) -> list[Instruction]:
        """Its operands and, if it has loops, the checks that come before it in them."""
        checks = (
            check.result for check in self.checks if check.result.loop_level in instruction.loops
        )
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
        """Whether all of its loops are open, and it has not been written yet."""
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
        if not self.is_due(other):
            return False
        return [needed for needed in self.needed([other]) if needed.loops] == [other]

    def reduce(self, reductions: Sequence[Instruction]) -> None:
        """Writes one loop nest that accumulates all of these reductions."""
        loops, peers = reductions[0].loops, self.peers(reductions[0].loops)
        goals = [goal for reduction in reductions for goal in self.inputs(reduction)]
        with self.out.nested(lambda body: [Reduce(tuple(reductions), peers, body=body)]):
            self.nest(loops, goals, lambda: self.out.add(*map(_step_of, reductions)))
        self.ready.update(reduction.result.number for reduction in reductions)

    def peers(self, loops: Loops) -> Peers:
        """The threads that would share a reduction over these loops, if it started here."""
        return Peers()

    def sort(self, instruction: ins.Sort) -> None:
        """Sorts the whole row, before the loop that reads the order with `sorted_position`."""
        raise NotImplementedError

    def sorted_position(self, instruction: ins.Sort) -> Value:
        raise NotImplementedError

    def epilogue(
        self, dot: Instruction, sums: Value, write: Callable[[Instruction], None] | None = None
    ) -> None:
        """Writes a product's finished `sums`, and all of the kernel that lies outside its loops."""
        for instruction in self.kernel.instructions:
            if instruction is dot:
                self.give(dot.result, sums.cast(dot.result.dtype))
            elif instruction.result.variables.isdisjoint(dot.loops):
                (write or self.write)(instruction)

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
        """Defines an instruction's result as `value`."""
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
