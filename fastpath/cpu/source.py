"""What the compiler makes of one launch, and what the linker must know to run it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastpath.plan.memory import ALIGNMENT, aligned, aligned_bytes
from refimpl.ir.dims import Atom, Bounds, Dim, Symbol
from refimpl.ir.interning import intern
from refimpl.ir.types import Array, DType

if TYPE_CHECKING:  # a program from the cache does without the compiler
    from fastpath.loopir.statements import Function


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


def pack(array: Array, packing: Packing) -> Array:
    """Panels of `width` columns, each with its rows one after the other.

    Programs that pack equal weights in the same way share the result.
    """
    strides = [step * array.itemsize for step in packing.strides]
    elements = array.reshape(-1)[packing.offset :]
    view = np.lib.stride_tricks.as_strided(elements, packing.shape, strides)
    batch, columns = view.shape[: -1 - packing.depth_axes], view.shape[-1]
    groups = int(np.prod(view.shape[len(batch) : -1])) // packing.group
    view = view.reshape(*batch, groups, packing.group, columns).swapaxes(-1, -2)
    shape = (*batch, -(-columns // packing.width), groups, packing.width, packing.group)
    panels = aligned_bytes(int(np.prod(shape)) * array.itemsize).view(array.dtype).reshape(shape)
    for number, first in enumerate(range(0, columns, packing.width)):
        panels[..., number, :, : columns - first, :] = view[..., first : first + packing.width, :]
    return intern(panels)


@dataclass(frozen=True)
class Schedule:
    """A kernel's loops, as the CPU is to run them."""

    function: Function
    #: An estimate of the whole cost, in vector additions.
    work: Dim
    packings: dict[int, Packing] = field(default_factory=dict)


@dataclass(frozen=True)
class KernelSource:
    """A kernel that is ready to compile. A call runs steps `start` to `stop` of its parallel loop.

    The call returns 0, or the number (from 1) of the bounds check that failed. It then leaves the
    bad index and the size of its axis at the start of the thread's scratch memory. A custom op that
    fails returns 1, with its own status there.
    """

    text: str
    #: None for a custom op's function, whose `text` is Python for Numba.
    function: Function | None
    dtypes: tuple[DType, ...]
    sizes: tuple[Atom, ...]
    #: The trip count of its parallel loop.
    units: Dim
    scratch_bytes: Dim
    work: Dim
    packings: dict[int, Packing] = field(default_factory=dict)
    #: The functions that it calls. Their addresses follow its sizes.
    callees: tuple[KernelSource, ...] = ()
    #: For a custom op: what gives the globals of its text, and the library of its C symbol.
    names: Callable[[], dict[str, Any]] = dict
    imports: dict[str, Path] = field(default_factory=dict)


def scratch_offsets(function: Function) -> Iterator[Dim]:
    """Where each of its own buffers starts, in bytes, and then where the last one ends."""
    offset: Dim = ALIGNMENT  # what a failure reports comes first
    yield offset
    for buffer in function.locals:
        yield (offset := offset + aligned(buffer.size * buffer.dtype.itemsize))
