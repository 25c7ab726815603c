"""A stable merge sort of a row by its team, in scratch memory.

To merge two runs, each element finds by bisection how many of the other run come before it. So
every element moves on its own, and a row may have any length.
"""

from fastpath.cuda import scalars
from fastpath.cuda.source import Writer, local
from fastpath.cuda.statements import name
from fastpath.cuda.teams import Team
from refimpl.ir.types import INT64
from refimpl.loops.instructions import Instruction


class Sort:
    def __init__(self, out: Writer, instruction: Instruction, team: Team) -> None:
        self.out, self.team, number = out, team, instruction.result.number
        self.variable, self.element = instruction.arguments
        self.dtype, length = scalars.working(self.element.dtype), self.variable.extent
        self.keys = out.scratch(f"keys{number}", self.dtype, team.per_block * length)
        #: For each team, two rows of positions, of which one is merged into the other.
        self.order = out.scratch(f"order{number}", INT64, 2 * team.per_block * length)
        self.start, self.merged = f"start{number}", f"merged{number}"
        place = local("block_index()") * team.per_block + local("team")
        out.line(f"{self.start} = {out.dim(place * length)}")
        out.line(f"{self.merged} = 2*{self.start}")

    def add(self) -> None:
        key, at = scalars.cast(name(self.element), self.element.dtype, self.dtype), self.variable
        self.out.line(scalars.store(self.keys, f"{self.start} + {at}", key, self.dtype))
        self.out.line(f"store_i64({self.order}, {self.merged} + {at}, i64({at}))")

    def finish(self) -> None:
        out, length = self.out, self.out.dim(self.variable.extent)
        out.line(f"spare = {self.merged} + {length}")
        out.line("width = 1")
        self.wait()
        with out.block(f"while width < {length}"):
            with out.block(f"for place in range(member, {length}, {self.team.size})"):
                self.move(length)
            self.wait()
            out.line(f"{self.merged}, spare = spare, {self.merged}")
            out.line("width *= 2")

    def move(self, length: str) -> None:
        out = self.out
        out.line(f"item = {self.item('place')}")
        out.line(f"key = {self.key_of('item')}")
        out.line("own_run = place & -width")
        out.line("other_run = own_run ^ width")
        out.line(f"low = least = min(other_run, {length})")
        out.line(f"high = min(other_run + width, {length})")
        with out.block("while low < high"):
            out.line("middle = (low + high) >> 1")
            out.line(f"rival = {self.key_of(self.item('middle'))}")
            is_above = scalars.beats("max", self.dtype, "key", "rival")
            is_below = scalars.beats("max", self.dtype, "rival", "key")
            with out.block(f"if {is_above} or (other_run < own_run and not {is_below})"):
                out.line("low = middle + 1")
            with out.block("else"):
                out.line("high = middle")
        out.line(f"store_i64({self.order}, spare + (place & ~width) + low - least, item)")

    def wait(self) -> None:
        if self.team.size > 1:
            self.out.line("barrier()")

    def item(self, place: object) -> str:
        return f"load_i64({self.order}, {self.merged} + {place})"

    def key_of(self, item: str) -> str:
        return scalars.load(self.keys, f"{self.start} + as_index({item})", self.dtype)

    def step(self) -> str:
        return self.item(self.variable)
