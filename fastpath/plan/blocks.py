"""What each kernel of a tile-level fusion does for one block of rows.

The kernels pass *intermediates* to each other, whose last axis is a row. The rows come in runs of
`length`, such as the queries of one head, and a block is a part of one run.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastpath.plan.indices import simplify, stride
from refimpl.ir.dims import Dim, Expr, Symbol, product, substitute
from refimpl.ir.types import TensorType
from refimpl.loops.indices import Variable, flatten_index, unflatten_index, variables_in
from refimpl.loops.instructions import Access, Buffer, Load
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.protocol import WrapperHandler
from refimpl.loops.recorder import Recorder


class _BlockSize(Symbol):
    def __init__(self, name: str) -> None:
        self.name, self.key = name, f"<block {name}>"  # no size of a graph is spelt so


#: A block's kernel takes these as sizes: its run, its first row there, and how many rows it has.
RUN, FIRST, HEIGHT = map(_BlockSize, ("run", "first", "height"))


@dataclass(frozen=True)
class Part:
    """One of the fused kernels, on whole intermediates."""

    kernel: Kernel
    #: The loops that count the rows, from the slowest to the fastest.
    rows: tuple[Variable, ...]
    #: For each buffer, its number among the fusion's buffers and then its intermediates.
    arguments: tuple[int, ...]
    #: For each check of an index, its number in the whole fusion.
    checks: tuple[int, ...]


@dataclass(frozen=True)
class TileFusion:
    """How to run a kernel with these `buffers`: as `parts`, on one block of rows at a time."""

    buffers: tuple[Buffer, ...]
    parts: tuple[Part, ...]
    intermediates: tuple[TensorType, ...]
    length: Dim

    @property
    def runs(self) -> Dim:
        *outer, inner = self.parts[0].rows
        return product(variable.extent for variable in outer) * (inner.extent // self.length)

    def block_of(self, part: Part, height: Dim) -> Kernel:
        """`part` for `height` rows from FIRST of RUN, with intermediates of only those rows."""
        *outer, inner = part.rows
        extents = (*(variable.extent for variable in outer), inner.extent // self.length)
        *steps, run = unflatten_index(RUN.expr, extents)
        numbered = zip(part.kernel.buffers, part.arguments, strict=True)
        intermediates = {buffer for buffer, number in numbered if number >= len(self.buffers)}
        starts = dict(zip(part.rows, [*steps, run * self.length + FIRST.expr], strict=True))
        narrower = _Narrower(part.kernel, starts, height, intermediates)
        part.kernel.replay(narrower)
        return narrower.inner.finish(narrower.rename(part.kernel.variables), part.kernel.buffers)


@dataclass(frozen=True, kw_only=True)
class TileFusedLaunch(Launch):
    """Its kernel says what it means, and its fusion how to compute that."""

    fusion: TileFusion


def row_loops(
    kernel: Kernel, intermediates: Mapping[Buffer, TensorType]
) -> tuple[Variable, ...] | None:
    """The loops that count the rows of `intermediates`, if each step touches only its own row."""
    accesses = [
        (access.index, intermediates[access.buffer])
        for access in kernel.all(Access)
        if access.buffer in intermediates
    ]
    if not accesses or kernel.ordered or any(tensor.rank < 2 for _, tensor in accesses):
        return None
    if any(load.buffer in intermediates and load.mask for load in kernel.all(Load)):
        return None  # under a mask, every step could read a neighbour's row
    whole = {variable for instruction in kernel.instructions for variable in instruction.loops}
    index, tensor = accesses[0]
    by_stride = {
        stride(index, variable): variable for variable in kernel.variables if variable not in whole
    }
    rows, span = list[Variable](), tensor.shape[-1]
    while span in by_stride:
        rows.insert(0, by_stride.pop(span))
        span = span * rows[0].extent
    extents = tuple(variable.extent for variable in rows)
    row = flatten_index(tuple(variable.expr for variable in rows), extents)
    is_own = all(
        product(extents) == product(tensor.shape[:-1])
        and variables_in(index - row * tensor.shape[-1]).isdisjoint(rows)
        for index, tensor in accesses
    )
    return tuple(rows) if rows and is_own else None


class _Narrower(WrapperHandler):
    """A handler that records each call again, with the loops over the rows cut down to a block."""

    def __init__(
        self,
        kernel: Kernel,
        starts: dict[Variable, Dim],
        height: Dim,
        intermediates: set[Buffer],
    ) -> None:
        super().__init__(Recorder())
        *outer, inner = starts
        self.loops: dict[Variable, Variable] = {}
        nearest: dict[Variable | None, Variable | None] = {None: None}
        for old in kernel.all_variables:
            if old not in outer:
                extent = height if old == inner else old.extent
                self.loops[old] = Variable(nearest[old.parent], extent)
            nearest[old] = self.loops.get(old, nearest[old.parent])
        in_block = {old: self.loops[old].expr if old in self.loops else 0 for old in nearest if old}
        self.steps = {old: starts.get(old, 0) + step for old, step in in_block.items()}
        self.steps_in_block, self.intermediates = in_block, intermediates

    def rename(self, argument: Any, is_intermediate: bool = False) -> Any:
        match argument:
            case Expr():
                steps = self.steps_in_block if is_intermediate else self.steps
                return simplify(substitute(argument, steps))
            case Variable():
                return self.loops[argument]
            case tuple():
                return tuple(self.loops[old] for old in argument if old in self.loops)
        return argument

    def default(self, name: str, *arguments: Any) -> Any:
        is_intermediate = name in ("load", "store") and arguments[0] in self.intermediates
        return super().default(
            name, *(self.rename(argument, is_intermediate) for argument in arguments)
        )
