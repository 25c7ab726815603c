"""The two factors of a dot product, and the source that copies part of one into scratch memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fastpath.cpu.source import Local, Writer
from fastpath.cpu.statements import Simd, converter, name, write_statement
from fastpath.plan.indices import is_affine, stride
from refimpl.ir.dims import Dim, product, substitute
from refimpl.ir.types import DType
from refimpl.loops.indices import Variable, flatten_index, unflatten_index
from refimpl.loops.instructions import Instruction


@dataclass(frozen=True)
class Axis:
    """Nested loops, whose steps are counted as those of one."""

    loops: tuple[Variable, ...]

    @property
    def extents(self) -> tuple[Dim, ...]:
        return tuple(it.extent for it in self.loops)

    @property
    def extent(self) -> Dim:
        return product(self.extents)

    @property
    def position(self) -> Dim:
        return flatten_index(tuple(it.expr for it in self.loops), self.extents)

    def within(self, variables: frozenset[Variable]) -> "Axis":
        return Axis(tuple(it for it in self.loops if it in variables))

    def offset(self, index: Dim) -> Dim:
        """What these loops add to an affine index."""
        return index - substitute(index, dict.fromkeys(self.loops, 0))

    def stride(self, index: Dim) -> Dim | None:
        """How much an affine index grows with each step, or None if that is not constant."""
        step = (stride(index, self.loops[-1]) or 0) if self.loops else 0
        return step if self.offset(index) == self.position * step else None

    def go_to(self, out: Writer, position: Dim) -> None:
        """Give the loops' variables their values at this step."""
        for variable, step in zip(self.loops, unflatten_index(position, self.extents), strict=True):
            out.line(f"{variable} = {out.dim(step)}")

    @contextmanager
    def steps(self, out: Writer, counter: str, first: Dim, count: str) -> Iterator[Dim]:
        """A loop over `count` steps from the `first`. Gives its counter, which starts from 0."""
        with out.block(f"for {counter} in range({count})"):
            self.go_to(out, first + Local(counter).expr)
            yield Local(counter).expr

    @contextmanager
    def vectors(
        self, out: Writer, first: Dim, count: str, lanes: int
    ) -> Iterator[tuple[Dim, Simd]]:
        """As `steps`, but with the innermost loop in the lanes of a vector."""
        done, last = Local("done").expr, self.loops[-1]
        out.line("done = 0")
        with out.block(f"while done < {count}"):
            self.go_to(out, first + done)
            out.line(f"taken = min({count} - done, {out.dim(last.extent - last.expr)}, {lanes})")
            yield done, Simd(last, lanes, "taken")
            out.line("done += taken")


@dataclass(frozen=True)
class Factor:
    """The instructions that give an operand of a dot product, such as a load and a cast."""

    instructions: Sequence[Instruction]

    @property
    def variables(self) -> frozenset[Variable]:
        return self.instructions[-1].result.variables

    @property
    def loads(self) -> list[Instruction]:
        """Its loads with a fixed stride for each loop. The one with the most loops is first."""
        loads = (it for it in self.instructions if it.op == "load" and not it.arguments[2])
        strided = (it for it in loads if is_affine(it.indices[0]))
        return sorted(strided, key=lambda it: -len(it.result.variables))

    @property
    def dtype(self) -> DType:
        return self.instructions[-1].result.dtype

    @property
    def before_cast(self) -> "Factor":
        return Factor(self.instructions[:-1]) if self.instructions[-1].op == "cast" else self

    def is_in_memory(self, dtype: DType) -> bool:
        return self.loads == self.instructions and self.dtype == dtype

    def is_contiguous(self, axis: Axis) -> bool:
        pairs = zip(self.loads, axis.loops[-1:], strict=False)
        return any(stride(load.indices[0], loop) == 1 for load, loop in pairs)

    def reading(self, indices: dict[Instruction, Dim]) -> "Factor":
        """This factor, with other indices for some of its loads."""
        return Factor(
            [
                replace(it, index=indices[it])  # type: ignore[call-arg]
                if it in indices
                else it
                for it in self.instructions
            ]
        )

    def compute(self, out: Writer, simd: Simd, dtype: DType) -> str:
        for instruction in self.instructions:
            write_statement(out, instruction, simd)
        return f"{converter(dtype)}({name(self.instructions[-1].result)})"

    def write(self, out: Writer, simd: Simd, target: str, index: Dim, dtype: DType) -> None:
        """Compute one vector, and store all of its lanes."""
        value = self.compute(out, simd, dtype)
        out.line(f"store({target}, {out.dim(index)}, {simd.lanes}, {simd.lanes}, {value})")
