"""Tiles of two loops, which the threads of a block go through together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fastpath.cpu.source import ceil_divide
from fastpath.cuda.source import local
from fastpath.cuda.statements import Scope
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim, product
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Instruction


@dataclass(frozen=True)
class Side:
    """Some loops, taken as one, of which a tile has `length` steps.

    In the source, `name` counts the steps within the tile, and `name_tile` the tiles.
    """

    name: str
    loops: tuple[Variable, ...]
    length: int

    @property
    def extent(self) -> Dim:
        return product(it.extent for it in self.loops)

    @property
    def tiles(self) -> Dim:
        return ceil_divide(self.extent, self.length)

    @property
    def position(self) -> Dim:
        return local(f"{self.name}_tile") * self.length + local(self.name)

    def is_contiguous_in(self, accesses: Sequence[Instruction]) -> bool:
        return any(
            stride(it.indices[0], last) in (1, -1) for it in accesses for last in self.loops[-1:]
        )


@contextmanager
def each_tile(scope: Scope, others: Sequence[Variable], *sides: Side) -> Iterator[None]:
    """A loop over the tiles that this block takes, for every step of the other loops."""
    counters = [
        *((it, it.extent) for it in others),
        *((f"{it.name}_tile", it.tiles) for it in sides),
    ]
    with scope.out.across_grid("turn", count_tiles(others, *sides)), scope.inside(others):
        scope.out.split(local("turn"), counters)
        yield


def count_tiles(others: Sequence[Variable], *sides: Side) -> Dim:
    return product([*(it.extent for it in others), *(it.tiles for it in sides)])


@contextmanager
def each_place(scope: Scope, block: int, slow: Side, fast: Side) -> Iterator[None]:
    """A loop over a thread's places in a tile. Neighbouring threads are neighbours along `fast`."""
    count = slow.length * fast.length
    assert count % block == 0
    with scope.out.block(f"for step in range({count // block})"):
        place = local("step") * block + local("thread")
        scope.out.split(place, [(slow.name, slow.length), (fast.name, fast.length)])
        yield


@contextmanager
def if_inside(scope: Scope, *sides: Side) -> Iterator[None]:
    """For the places of a tile that are steps of the loops, whose variables it defines."""
    out, ragged = scope.out, [it for it in sides if it.extent % it.length != 0]
    tests = (f"{out.dim(it.position)} < {out.dim(it.extent)}" for it in ragged)
    with out.when(*tests), scope.inside(variable for it in sides for variable in it.loops):
        for side in sides:
            out.split(side.position, [(it, it.extent) for it in side.loops])
        yield
