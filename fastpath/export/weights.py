"""The file of weights: a title, a hash of the rest, and the arrays, ready to be mapped."""

import hashlib
from pathlib import Path

import numpy as np

from fastpath.plan.memory import ALIGNMENT
from fastpath.runtime.storing import Heap
from refimpl.ir.types import Array

_TITLE = b"truefold weights".ljust(ALIGNMENT - hashlib.sha256().digest_size)
_BLOCK_WORDS = 1 << 20


class WeightsFile:
    def __init__(self) -> None:
        self._heap = Heap()

    def add(self, array: Array) -> int:
        """Where in the file it will start."""
        return ALIGNMENT + self._heap.add(array)

    def write(self, path: Path) -> tuple[int, int]:
        """Gives the size and the checksum, by which the library knows the file.

        The hash is summed with the rest. So other weights get another sum, however alike they are.
        """
        digest = hashlib.sha256()
        for part in self._heap.parts:
            digest.update(part)
        with path.open("wb") as file:
            file.writelines([_TITLE, digest.digest(), *self._heap.parts])
        return path.stat().st_size, _checksum(np.memmap(path, "<u4", "r"))


def is_weights_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_TITLE)) == _TITLE


def _checksum(words: Array) -> int:
    """As in `c/weights.c`: the sum of each word times its position from the end."""
    total = 0
    for start in range(0, words.size, _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        total += int(block @ (words.size - start - np.arange(block.size, dtype=np.uint64)))
    return total % 2**64
