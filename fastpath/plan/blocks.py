"""Kernels that pass whole rows to each other, and what each does for one block of those rows.

The values that they pass are *links*. A row is a link's last axis. The rows come in runs of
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
    """One kernel of a chain, on whole links."""

    kernel: Kernel
    #: The loops that count the rows, from the slowest to the fastest.
    rows: tuple[Variable, ...]
    #: For each buffer, its number in the chain, where the links follow the chain's own buffers.
    arguments: tuple[int, ...]
    #: For each check of an index, its number in the chain.
    checks: tuple[int, ...]


@dataclass(frozen=True)
class Chain:
    """How to run a kernel with these `buffers`: as `parts`, on one block of rows at a time."""

    buffers: tuple[Buffer, ...]
    parts: tuple[Part, ...]
    links: tuple[TensorType, ...]
    length: Dim

    @property
    def runs(self) -> Dim:
        *outer, inner = self.parts[0].rows
        return product(it.extent for it in outer) * (inner.extent // self.length)

    def block_of(self, part: Part, height: Dim) -> Kernel:
        """`part` for `height` rows from FIRST of RUN, with links that hold only those rows."""
        *outer, inner = part.rows
        extents = (*(it.extent for it in outer), inner.extent // self.length)
        *steps, run = unflatten_index(RUN.expr, extents)
        numbered = zip(part.kernel.buffers, part.arguments, strict=True)
        links = {buffer for buffer, number in numbered if number >= len(self.buffers)}
        starts = dict(zip(part.rows, [*steps, run * self.length + FIRST.expr], strict=True))
        narrower = _Narrower(part.kernel, starts, height, links)
        part.kernel.replay(narrower)
        return narrower.inner.finish(narrower.rename(part.kernel.variables), part.kernel.buffers)


@dataclass(frozen=True, kw_only=True)
class ChainLaunch(Launch):
    """Its kernel says what it means, and its chain how to compute that."""

    chain: Chain


def row_loops(kernel: Kernel, links: Mapping[Buffer, TensorType]) -> tuple[Variable, ...] | None:
    """The loops that count the rows of `links`, if each of their steps touches just its own row."""
    accesses = [(it.index, links[it.buffer]) for it in kernel.all(Access) if it.buffer in links]
    if not accesses or kernel.ordered or any(link.rank < 2 for _, link in accesses):
        return None
    if any(load.buffer in links and load.mask for load in kernel.all(Load)):
        return None  # under a mask, every step could read a neighbour's row
    whole = {variable for instruction in kernel.instructions for variable in instruction.loops}
    index, link = accesses[0]
    by_stride = {stride(index, it): it for it in kernel.variables if it not in whole}
    rows, span = list[Variable](), link.shape[-1]
    while span in by_stride:
        rows.insert(0, by_stride.pop(span))
        span = span * rows[0].extent
    extents = tuple(it.extent for it in rows)
    row = flatten_index(tuple(it.expr for it in rows), extents)
    is_own = all(
        product(extents) == product(link.shape[:-1])
        and variables_in(index - row * link.shape[-1]).isdisjoint(rows)
        for index, link in accesses
    )
    return tuple(rows) if rows and is_own else None


class _Narrower(WrapperHandler):
    """A handler that records each call again, with the loops over the rows cut down to a block."""

    def __init__(
        self,
        kernel: Kernel,
        starts: dict[Variable, Dim],
        height: Dim,
        links: set[Buffer],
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
        self.steps_in_links, self.links = in_block, links

    def rename(self, argument: Any, in_link: bool = False) -> Any:
        match argument:
            case Expr():
                steps = self.steps_in_links if in_link else self.steps
                return simplify(substitute(argument, steps))
            case Variable():
                return self.loops[argument]
            case tuple():
                return tuple(self.loops[old] for old in argument if old in self.loops)
        return argument

    def default(self, name: str, *arguments: Any) -> Any:
        in_link = name in ("load", "store") and arguments[0] in self.links
        return super().default(name, *(self.rename(it, in_link) for it in arguments))
