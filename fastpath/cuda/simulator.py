"""A device that runs the generated kernels on Numba's simulator, with stand-ins for intrinsics.

Numba's simulator would pass a kernel that lacks a barrier. So memory here remembers who touched
each element since the last barrier, and a race is an error. So are a step outside an array,
and a barrier or a shuffle that only some threads of a block reach.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastpath.cuda import dlpack
from fastpath.cuda.device import Launcher, Memory
from fastpath.cuda.intrinsics import INTRINSICS
from fastpath.cuda.scalars import stored
from fastpath.cuda.source import FAILED_CHECK, KernelSource
from fastpath.cuda.target import Target
from fastpath.cuda.toolchain import python_function, simulate
from refimpl.float_mode import default_float_mode
from refimpl.ir.types import INT64, Array, DType
from refimpl.locks import delaying_forks

#: Every thread is one of Python's, so the device is tiny, though it has warps and several blocks.
SMALL = Target(block=16, warp=4, blocks=2)
#: Python's switch interval, for each thread of a block. At a barrier, Numba's simulator polls for a
#: whole interval, while every waiting thread wakes once in each.
_SWITCH_SECONDS = 2.5e-5

#: Who makes an access: a block, the number of barriers that it has passed, and a thread.
Visitor = tuple[int, int, int]
_SEVERAL = -1
_running = threading.local()
_one_launch = threading.Lock()


class RaceError(AssertionError):
    """Two threads touched one element with no barrier between them, and one of them wrote."""


class Simulator:
    place = dlpack.CPU, 0

    def __init__(self, target: Target = SMALL) -> None:
        self.target = target

    def allocate(self, size: int) -> Memory:
        memory = np.full(size + 1, 0xCD, np.uint8)  # fresh memory holds nothing useful
        return Memory(memory.ctypes.data, size, memory)

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def wait_for(self, stream: int | None) -> None:
        pass

    def load(self, source: KernelSource) -> Launcher:
        return partial(self._launch, source, python_function(source.text, _stand_in))

    def _launch(
        self,
        source: KernelSource,
        kernel: Callable[..., None],
        blocks: int,
        arrays: Sequence[Memory],
        numbers: Sequence[int],
    ) -> None:
        dtypes = [INT64, *source.dtypes, *(dtype for dtype, _ in source.scratch)]
        watched = [_Watched(_elements(*pair)) for pair in zip(arrays, dtypes, strict=True)]
        shared: dict[Any, Any] = {}

        def run(block: int, thread: int, wait: Callable[[], None]) -> None:
            vars(_running).update(visitor=(block, 0, thread), wait=wait, shared=shared, meetings=0)
            _running.blocks, _running.warp = blocks, self.target.warp
            _running.has_whole_warps = source.block % self.target.warp == 0
            with np.errstate(all="ignore"), default_float_mode():
                kernel(*watched, *numbers)
            _arrive("the end")

        with delaying_forks(), _one_launch:
            interval = sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS * source.block)
            try:
                simulate(run, blocks, source.block)
            finally:
                sys.setswitchinterval(interval)


def _elements(memory: Memory, dtype: DType) -> Array:
    if not memory.size:
        return np.empty(0, stored(dtype))
    data = (ctypes.c_uint8 * memory.size).from_address(memory.address)
    return np.ctypeslib.as_array(data).view(stored(dtype))


class _Watched:
    """An array, with the last to write and to read each of its elements."""

    def __init__(self, elements: Any, length: int | None = None) -> None:
        self.elements, self.length = elements, len(elements) if length is None else length
        self.writers: dict[int, Visitor] = {}
        self.readers: dict[int, Visitor] = {}

    def load(self, index: int) -> Any:
        visitor = _running.visitor
        if not 0 <= index < self.length:
            raise IndexError(f"element {index} of {self.length} is read")
        last = self.readers.get(index, visitor)
        is_alone = last is visitor or not _may_overlap(last, visitor)
        self.readers[index] = visitor if is_alone else (visitor[0], visitor[1], _SEVERAL)
        if index in self.writers:
            _require_order(self.writers[index], visitor, index)
        return self.elements[index]

    def store(self, index: int, value: Any) -> None:
        visitor = _running.visitor
        if not 0 <= index < self.length:
            raise IndexError(f"element {index} of {self.length} is written")
        last, self.writers[index] = self.writers.get(index, visitor), visitor
        _require_order(last, visitor, index)
        _require_order(self.readers.get(index, visitor), visitor, index)
        self.elements[index] = value


class _Unwritten(dict[int, Any]):
    def __missing__(self, index: int) -> Any:
        raise RaceError(f"element {index} of shared memory is read before it is written")


def _may_overlap(first: Visitor, second: Visitor) -> bool:
    return first[0] != second[0] or (first[1] == second[1] and first[2] != second[2])


def _require_order(first: Visitor, second: Visitor, index: int) -> None:
    if first is not second and _may_overlap(first, second):
        raise RaceError(f"(block, barriers, thread) {first} and {second} race for element {index}")


def _arrive(place: str) -> None:
    """Numba's simulator lets any barrier pair with any other, where a GPU might hang."""
    _running.meetings += 1
    first = _running.shared.setdefault(("meeting", _running.visitor[0], _running.meetings), place)
    if first != place:
        raise RaceError(f"one thread waits at {first}, and another of its block at {place}")


def _barrier() -> None:
    block, barriers, thread = _running.visitor
    _arrive(f"line {sys._getframe(1).f_lineno}")
    _running.wait()
    _running.visitor = block, barriers + 1, thread


def _shared_array(offset: int, count: int) -> _Watched:
    return _running.shared.setdefault((_running.visitor[0], offset), _Watched(_Unwritten(), count))


def _shuffle(value: Any, distance: int) -> Any:
    """It stops the whole block, which a GPU would not, so that does not count as a barrier."""
    assert distance < _running.warp and _running.has_whole_warps
    _arrive(f"line {sys._getframe(1).f_lineno}")
    thread, parity = _running.visitor[2], _running.meetings % 2
    _running.shared["lane", parity, thread] = value
    _running.wait()
    return _running.shared["lane", parity, thread ^ distance]


def _claim(status: _Watched, number: int) -> bool:
    is_first = _running.shared.setdefault("claimant", token := object()) is token
    if is_claimed := is_first and not status.elements[FAILED_CHECK]:
        status.elements[FAILED_CHECK] = number
    return is_claimed


_STAND_INS: dict[str, Callable[..., Any]] = {
    "load": _Watched.load,
    "store": _Watched.store,
    "shuffle": _shuffle,
    "shared_array": _shared_array,
    "barrier": _barrier,
    "claim": _claim,
    "thread_index": lambda: _running.visitor[2],
    "block_index": lambda: _running.visitor[0],
    "block_count": lambda: _running.blocks,
}


def _stand_in(name: str) -> Callable[..., Any]:
    return INTRINSICS[name].stand_in or _STAND_INS.get(name) or _STAND_INS[name.partition("_")[0]]
