"""What the compiler makes of one launch, and what the linker must know to run it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastpath.loopir.statements import Function
from fastpath.plan.memory import ALIGNMENT, aligned
from refimpl.ir.dims import Atom, Bounds, Dim, Symbol
from refimpl.ir.types import DType


class _ThreadCount(Symbol):
    def __init__(self) -> None:
        self.name, self.key = "threads", "<threads>"  # no size of a graph is spelt so

    def bounds(self) -> Bounds:
        return 1, math.inf


#: A kernel takes this as one more size, so that the same code serves any number of threads.
THREADS = _ThreadCount()


@dataclass(frozen=True)
class Packing:
    """A constant buffer that a kernel wants as panels: a view of it, cut along the last axis."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int
    #: How many axes before the last are a panel's rows.
    depth_axes: int = 1
    #: So many rows are interleaved, element by element.
    group: int = 1


@dataclass(frozen=True)
class Schedule:
    """A kernel's loops, as the CPU is to run them."""

    function: Function
    #: An estimate of the whole cost, in vector additions.
    work: Dim
    packings: dict[int, Packing] = field(default_factory=dict)


@dataclass(frozen=True)
class KernelSource:
    """Its code does the units of work from `start` to `stop`, on buffers and `sizes`.

    That returns 0, or the number (from 1) of the bounds check that failed. The bad index and the
    size of its axis then start the thread's scratch memory. A custom op that fails returns 1, with
    its own status there.
    """

    text: str
    #: None for a custom op's function, whose `text` is Python for Numba.
    function: Function | None
    dtypes: tuple[DType, ...]
    sizes: tuple[Atom, ...]
    units: Dim
    scratch_bytes: Dim
    work: Dim
    packings: dict[int, Packing] = field(default_factory=dict)
    #: For a custom op: what gives the globals of its text, and the library of its C symbol.
    names: Callable[[], dict[str, Any]] = dict
    imports: dict[str, Path] = field(default_factory=dict)


def scratch_offsets(function: Function) -> Iterator[Dim]:
    """Where each of its own buffers starts, in bytes, and then where the last one ends."""
    offset: Dim = ALIGNMENT  # what a failure reports comes first
    yield offset
    for buffer in function.locals:
        yield (offset := offset + aligned(buffer.size * buffer.dtype.itemsize))
