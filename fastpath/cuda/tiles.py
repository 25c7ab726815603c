"""Tiles of two loops, which the threads of a block go through together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fastpath.cuda.lowering import GpuLowering
from fastpath.loopir.statements import Kind
from fastpath.loopir.values import Compare, Local, ceil_divide
from fastpath.plan.indices import stride
from refimpl.ir.dims import Atom, Dim, bounds, product
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Access


@dataclass(frozen=True)
class Side:
    """Some loops, taken as one, of which a tile has `length` steps."""

    name: str
    loops: tuple[Variable, ...]
    length: int

    @property
    def extent(self) -> Dim:
        return product(loop.extent for loop in self.loops)

    @property
    def tiles(self) -> Dim:
        return ceil_divide(self.extent, self.length)

    @property
    def step(self) -> Local:
        """It counts the steps within a tile."""
        return Local(self.name, (0, self.length - 1))

    @property
    def tile(self) -> Local:
        return Local(f"{self.name}_tile", (0, max(bounds(self.tiles)[1] - 1, 0)))

    @property
    def position(self) -> Dim:
        return self.tile.expr * self.length + self.step.expr

    def is_contiguous_in(self, accesses: Sequence[Access]) -> bool:
        steps = (stride(access.index, last) for access in accesses for last in self.loops[-1:])
        return any(step in (1, -1) for step in steps)


@contextmanager
def each_tile(scope: GpuLowering, others: Sequence[Variable], *sides: Side) -> Iterator[None]:
    """A loop over the tiles that this block takes, for every step of the other loops."""
    counters: list[tuple[Atom, Dim]] = [(loop, loop.extent) for loop in others]
    counters += [(side.tile, side.tiles) for side in sides]
    count = product(extent for _, extent in counters)
    with scope.out.loop("turn", 0, count, kind=Kind.BLOCK) as turn, scope.inside(others):
        scope.out.unflatten(turn, counters)
        yield


@contextmanager
def each_place(scope: GpuLowering, block: int, slow: Side, fast: Side) -> Iterator[None]:
    """A loop over a thread's places in a tile. Neighbouring threads are neighbours along `fast`."""
    count = slow.length * fast.length
    assert count % block == 0
    with scope.out.loop("step", 0, count // block) as step:
        counters = [(side.step, side.length) for side in (slow, fast)]
        scope.out.unflatten(step * block + scope.thread, counters)
        yield


@contextmanager
def if_inside(scope: GpuLowering, *sides: Side) -> Iterator[None]:
    """For the places of a tile that are steps of the loops, whose variables it defines."""
    ragged = (side for side in sides if side.extent % side.length != 0)
    tests = (Compare(side.position, "<", side.extent) for side in ragged)
    with scope.out.when(*tests), scope.inside(loop for side in sides for loop in side.loops):
        for side in sides:
            scope.out.unflatten(side.position, [(loop, loop.extent) for loop in side.loops])
        yield
