"""Copies to and from arrays that are not row-major, which only other libraries have."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from fastpath.compile_scope import compile_scope
from fastpath.cuda.device import Device, Launcher, Memory
from fastpath.cuda.source import KernelSource
from fastpath.cuda.target import Target

_KERNEL = """\
def kernel(status, to, source, count, to_first, source_first{parameters}):
    for position in range(block_index()*{block} + thread_index(), count, block_count()*{block}):
        rest, here, there = position, to_first, source_first{axes}
        store_u{bits}(to, here, load_u{bits}(source, there))
"""
_AXIS = """
        step, rest = remainder64(rest, size{0}), quotient64(rest, size{0})
        here, there = here + step*to_step{0}, there + step*source_step{0}"""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    #: In elements.
    steps: tuple[int, ...]

    @classmethod
    def row_major(cls, shape: tuple[int, ...]) -> "Layout":
        return cls(shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def moves(self) -> list[tuple[int, int]]:
        """The step and the size of each axis along which there is somewhere to go."""
        pairs = zip(self.steps, self.shape, strict=True)
        return [(step, size) for step, size in pairs if size > 1] if all(self.shape) else []

    @property
    def is_row_major(self) -> bool:
        return self.moves == self.row_major(self.shape).moves

    @property
    def first(self) -> int:
        """How far the first element is from the one with the lowest address."""
        return sum(-step * (size - 1) for step, size in self.moves if step < 0)

    @property
    def span(self) -> int:
        """How many elements its memory has room for."""
        return all(self.shape) + sum(abs(step) * (size - 1) for step, size in self.moves)

    @property
    def may_repeat(self) -> bool:
        """Whether two elements may have one address, as in a broadcast."""
        reach = 0
        for step, size in sorted((abs(step), size) for step, size in self.moves):
            if step <= reach:
                return True
            reach += step * (size - 1)
        return False


def copy_strided(
    device: Device, itemsize: int, memories: Sequence[Memory], to: Layout, source: Layout
) -> None:
    """To the first of `memories` from the second. One kernel serves each width and rank."""
    count = prod(to.shape)
    axes = zip(to.shape, to.steps, source.steps, strict=True)
    numbers = [count, to.first, source.first, *(number for axis in axes for number in axis)]
    blocks = min(-(-count // device.target.block), device.target.blocks)
    _launcher(device, itemsize, len(to.shape))(blocks, [Memory(0, 0), *memories], numbers)


@lru_cache
@compile_scope()
def _launcher(device: Device, itemsize: int, rank: int) -> Launcher:
    return device.load(write_copy(itemsize, rank, device.target))


def write_copy(itemsize: int, rank: int, target: Target) -> KernelSource:
    text = _KERNEL.format(
        parameters="".join(f", size{at}, to_step{at}, source_step{at}" for at in range(rank)),
        axes="".join(map(_AXIS.format, reversed(range(rank)))),
        block=target.block,
        bits=8 * itemsize,
    )
    return KernelSource(text, (np.dtype(f"u{itemsize}"),) * 2, target.block, target.blocks, 0, ())
