"""Writing instructions, each in the outermost loop that has all of its variables."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fastpath.cuda import scalars
from fastpath.cuda.source import AXIS_SIZE, BAD_INDEX, Writer
from refimpl.ir.dims import Dim, atoms, never_negative
from refimpl.loops.indices import Indirect, Variable
from refimpl.loops.instructions import Instruction, Temp
from refimpl.loops.kernel import Kernel


def name(temp: Temp) -> str:
    return f"tmp{temp.number}"


class Scope:
    """What can be named at the place that is being written."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.out = kernel, Writer(kernel)
        self.open: set[Variable] = set()
        self.ready: set[int] = set()
        self.checks, self.stores = kernel.find("indirect_indexing"), kernel.find("store")

    @contextmanager
    def inside(self, variables: Iterable[Variable]) -> Iterator[None]:
        """For a block of the source in which these variables are defined too."""
        outer = set(self.open), set(self.ready)
        self.open.update(variables)
        yield
        self.open, self.ready = outer

    def effects(self) -> list[Instruction]:
        """What the kernel's own loops must do though nothing uses it."""
        own = [it for it in self.checks if it.result.loop_level in (None, *self.kernel.variables)]
        return own + self.stores

    def inputs(self, instruction: Instruction) -> list[Instruction]:
        """Its operands and, if it has loops, the checks in them."""
        checks = (it.result for it in self.checks if it.result.loop_level in instruction.loops)
        earlier = (it.number for it in checks if it.number < instruction.result.number)
        return [self.kernel.instructions[number] for number in (*instruction.uses, *earlier)]

    def needed(self, goals: Iterable[Instruction]) -> list[Instruction]:
        """The goals and all that they wait for, in the kernel's order."""
        found, waiting = set[int](), list(goals)
        while waiting:
            number = (instruction := waiting.pop()).result.number
            if number not in found and number not in self.ready:
                found.add(number)
                waiting += self.inputs(instruction)
        return [self.kernel.instructions[number] for number in sorted(found)]

    def is_due(self, instruction: Instruction) -> bool:
        return (
            instruction.result.variables <= self.open
            and instruction.result.number not in self.ready
        )

    def compute(self, goals: Iterable[Instruction]) -> None:
        """Write all that the goals wait for and that needs no further loop, but no store."""
        for instruction in self.needed(goals):
            if instruction.op != "store" and self.is_due(instruction):
                self.write(instruction)

    def write(self, instruction: Instruction) -> None:
        if instruction.op == "indirect_indexing":
            self._write_index(instruction)
        else:
            self.give(instruction.result, self.expression(instruction))

    def give(self, result: Temp, expression: str) -> None:
        self.out.line(f"{name(result)} = {expression}")
        self.ready.add(result.number)

    def expression(self, instruction: Instruction) -> str:
        call: tuple[Any, ...] = (instruction.op, *instruction.arguments)
        match call:
            case "constant", bits, dtype:
                return scalars.literal(bits.value, dtype)
            case "index_expr", index:
                return f"i64({self.out.dim(index)})"
            case "load", buffer, index, mask:
                element = scalars.load(buffer, self.out.dim(index), buffer.dtype)
                tests = " and ".join([*map(name, filter(None, [mask])), *self._has_room(index)])
                zero = scalars.literal(0, buffer.dtype)
                return f"{element} if {tests} else {zero}" if tests else element
            case "cast", x, dtype:
                return scalars.cast(name(x), x.dtype, dtype)
            case "bitcast", x, dtype:
                return scalars.bitcast(name(x), x.dtype, dtype)
        op, operands = instruction.op.removesuffix("_"), instruction.arguments
        return scalars.pointwise(op, operands[-1].dtype, list(map(name, operands)))

    def write_stores(self) -> None:
        for store in self.stores:
            buffer, index, value, combine = store.arguments
            place, element = self.out.dim(index), name(value)
            with self.out.when(*self._has_room(index)):
                if combine not in (None, "set"):
                    self.out.line(f"old = {scalars.load(buffer, place, buffer.dtype)}")
                    element = scalars.pointwise(combine, buffer.dtype, ["old", element])
                self.out.line(scalars.store(buffer, place, element, buffer.dtype))

    def _write_index(self, instruction: Instruction) -> None:
        """A bad index is reported, and becomes 0: a thread that left would miss barriers."""
        value, size, mask, check, wrap_neg = instruction.arguments
        out, index, limit = self.out, f"index{instruction.result.number}", self.out.dim(size)
        out.line(f"{index} = as_index({name(value)})")
        if check:
            number = f"checks_before + {self.checks.index(instruction) + 1}"
            with out.block(f"if {index} < {out.dim(-size)} or {index} >= {limit}"):
                with out.when(mask and name(mask), f"claim(status, {number})"):
                    out.line(f"store_i64(status, {BAD_INDEX}, {name(value)})")
                    out.line(f"store_i64(status, {AXIS_SIZE}, i64({limit}))")
                out.line(f"{index} = 0")
        if wrap_neg:
            with out.block(f"if {index} < 0"):
                out.line(f"{index} += {limit}")
        self.ready.add(instruction.result.number)

    def _has_room(self, index: Dim) -> list[str]:
        """The tests that the axes which data indexes are not empty, so that 0 is inside them."""
        chosen = (it.number for it in atoms(index) if isinstance(it, Indirect))
        sizes = dict.fromkeys(self.kernel.instructions[it].arguments[1] for it in chosen)
        return [f"{self.out.dim(it)} > 0" for it in sizes if not never_negative(it - 1)]
