"""From the loop IR to Python for Numba's CUDA compiler, and what its launch must know.

No name from a graph reaches the source: buffers, sizes and values are all numbered.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastpath.cuda import scalars
from fastpath.loopir.statements import (
    Assign,
    Barrier,
    Block,
    For,
    Function,
    If,
    Kind,
    Let,
    Statement,
    Store,
    While,
)
from fastpath.loopir.values import (
    Buffer,
    Cast,
    Compare,
    Constant,
    Intrinsic,
    Load,
    Local,
    Op,
    Ramp,
    Space,
    Value,
    Var,
)
from refimpl.ir.dims import Apply, Dim, Expr, atoms, bounds, format_dim, never_negative, substitute
from refimpl.ir.types import INT64, DType

#: The fields of a run's status: the number (from 1) of the check that failed, and what it met.
FAILED_CHECK, BAD_INDEX, AXIS_SIZE = range(3)
STATUS = Buffer("status", INT64)
#: The shared memory that a block may have on every device.
SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class KernelSource:
    """`kernel(status, *buffers, *scratch, checks_before, *sizes)`, whose parameters are int64.

    It is right on a grid of any size, and has work for `blocks` blocks.
    """

    text: str
    dtypes: tuple[DType, ...]
    #: The threads of a block.
    block: int
    blocks: Dim
    shared_bytes: int
    #: For each scratch array in device memory, its dtype and its elements for each block.
    scratch: tuple[tuple[DType, Dim], ...]


def emit(function: Function) -> KernelSource:
    """The first of its buffers is STATUS."""
    scratch = [buffer for buffer in function.locals if buffer.space is Space.SCRATCH]
    parameters = [buffer.name for buffer in (*function.buffers, *scratch)]
    lines = [f"def kernel({', '.join([*parameters, *map(function.name_of, function.sizes)])}):"]
    used: Any = 0
    for buffer in (buffer for buffer in function.locals if buffer.space is Space.SHARED):
        lines.append(f"    {buffer.name} = shared_array({used}, {buffer.size})")
        used += (buffer.size * buffer.dtype.itemsize + 7) // 8 * 8
    threads = function.trip_count(Kind.THREAD)
    assert isinstance(threads, int) and used <= SHARED_BYTES
    return KernelSource(
        text="\n".join([*lines, *_Emitter(function).block(function.body), ""]),
        dtypes=tuple(buffer.dtype for buffer in function.buffers[1:]),
        block=threads,
        blocks=function.trip_count(Kind.BLOCK),
        shared_bytes=used,
        scratch=tuple((buffer.dtype, buffer.size) for buffer in scratch),
    )


class _Emitter:
    def __init__(self, function: Function) -> None:
        self.name_of = function.name_of

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            if isinstance(statement, For) and statement.kind is Kind.THREAD:
                yield f"    {statement.counter} = thread_index()"
                yield from self.block(statement.body)
                continue
            yield f"    {self.statement(statement)}"
            for number, inner in enumerate(statement.blocks):
                if number and inner:
                    yield "    else:"
                if not (number or inner):
                    yield "        pass"
                yield from (f"    {line}" for line in self.block(inner))

    def statement(self, statement: Statement) -> str:
        index, value = self.index, self.value
        match statement:
            case Assign(target, source):
                return f"{target.name} = {value(source)}"
            case Let(target, Value() as source):
                return f"{self.name_of(target)} = as_index({value(source)})"
            case Let(target, int() | Expr() as number):
                return f"{self.name_of(target)} = {index(number)}"
            case Store(access, source):
                buffer, place = access.buffer, index(access.index)
                element = value(source)
                return scalars.store(buffer.name, place, element, buffer.dtype, _suffix(buffer))
            case For(counter, _, stop, _, Kind.BLOCK):
                return f"for {counter} in range(block_index(), {index(stop)}, block_count()):"
            case For(counter, start, stop, step):
                limits = (start, stop, step) if step != 1 else (start, stop)[start == 0 :]
                return f"for {counter} in range({', '.join(map(index, limits))}):"
            case While(condition):
                return f"while {value(condition)}:"
            case If(condition):
                return f"if {value(condition)}:"
            case Barrier():
                return "barrier()"
        raise AssertionError(f"CUDA has no {statement}")

    def value(self, value: Value) -> str:
        match value:
            case Var(name):
                return name
            case Constant(bits):
                return scalars.literal(bits.value, bits.dtype)
            case Ramp(start, 1):
                return f"i64({self.index(start)})"
            case Compare(left, relation, right):
                return f"({self.index(left)} {relation} {self.index(right)})"
            case Load(access, mask):
                buffer, zero = access.buffer, scalars.literal(0, value.dtype)
                place = self.index(access.index)
                element = scalars.load(buffer.name, place, buffer.dtype, _suffix(buffer))
                return f"({element} if {self.value(mask)} else {zero})" if mask else element
            case Op(name, operands):
                return scalars.pointwise(name, operands[-1].dtype, list(map(self.value, operands)))
            case Cast(operand, dtype, keeps_bits):
                convert = scalars.bitcast if keeps_bits else scalars.cast
                return convert(self.value(operand), operand.dtype, dtype)
            case Intrinsic("block_index"):
                return "i64(block_index())"
            case Intrinsic(name, arguments):
                return f"{name}({', '.join(map(self.argument, arguments))})"
        raise AssertionError(f"CUDA has no {value}")

    def argument(self, argument: Value | Buffer | Dim) -> str:
        if isinstance(argument, Buffer):
            return argument.name
        return self.value(argument) if isinstance(argument, Value) else self.index(argument)

    def index(self, index: Dim) -> str:
        """Where no operand is negative, unsigned division replaces Python's slow floor division."""
        natural = {
            atom: Local(self.division(atom), atom.bounds()).expr
            for atom in atoms(index)
            if isinstance(atom, Apply) and atom.divides
            if never_negative(atom.left) and never_negative(atom.right)
        }
        return format_dim(substitute(index, natural), self.name_of)

    def division(self, atom: Apply) -> str:
        bits = 32 if max(bounds(atom.left)[1], bounds(atom.right)[1]) < 2**32 else 64
        name, right = "quotient" if atom.function == "//" else "remainder", self.index(atom.right)
        call = f"{name}{bits}({self.index(atom.left)}, {right})"
        return call if never_negative(atom.right - 1) else f"({call} if {right} else 0)"


def _suffix(buffer: Buffer) -> str:
    return "_shared" if buffer.space is Space.SHARED else ""
