"""Finding the first launch at which two saved runs part."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from refimpl.debugging.names import printable
from refimpl.debugging.storage import SavedArray, SavedLaunch, saved_calls, saved_launches
from refimpl.errors import InputError
from refimpl.ir.types import Array, is_float, type_of


def first_difference(first: Path, second: Path) -> list[str]:
    """A report on the first launch whose outputs differ in any bit, or no lines if none do."""
    calls = saved_calls(first), saved_calls(second)
    for folder, saved in zip((first, second), calls, strict=True):
        if not any(launch for call in saved for launch in saved_launches(call)):
            raise InputError(f"{folder}: no launch was saved. Did the filter match any kernel?")
    for number, (a, b) in enumerate(zip(*calls, strict=False)):
        for pair in zip_longest(saved_launches(a), saved_launches(b)):
            if details := _compare_launches(a, b, *pair):
                launch = pair[0] or pair[1]
                heading = f"the runs part at launch {launch.number} of call {number}"
                sources = [f"from {', '.join(launch.sources)}"] if launch.sources else []
                lines = [
                    f"{heading}: {launch.kernel}",
                    *(f"  {line}" for line in sources + details),
                ]
                return list(map(printable, lines))
    if len(calls[0]) != len(calls[1]):
        return [f"one run has {len(calls[0])} call(s) and the other {len(calls[1])}"]
    return []


def _compare_launches(
    call_a: Path, call_b: Path, a: SavedLaunch | None, b: SavedLaunch | None
) -> list[str]:
    if a is None or b is None:
        return [f"the {'first' if a is None else 'second'} run has ended"]
    if _structure(a) != _structure(b):
        return [f"the second run has another in its place, launch {b.number}: {b.kernel}"]
    if len(a.outputs) != len(b.outputs):
        return ["it ended in only one of the runs"]

    def differences(role: str, xs: Sequence[SavedArray], ys: Sequence[SavedArray]) -> Iterator[str]:
        for x, y in zip(xs, ys, strict=True):
            if difference := _difference(x.load(call_a), y.load(call_b)):
                yield f"{role} {x.name}: {difference}"

    # An input that differs matters only once it changes a result. Then it is shown as the cause.
    outputs = list(differences("output", a.outputs, b.outputs))
    return outputs and [*outputs, *differences("input", a.inputs, b.inputs)]


def _structure(launch: SavedLaunch) -> tuple[str, int]:
    """What must match for arrays to be paired. Sources need not, since an edit moves lines."""
    return launch.kernel.partition("@")[0], len(launch.inputs)


def _difference(a: Array, b: Array) -> str:
    if type_of(a) != type_of(b):
        return f"{type_of(a)} against {type_of(b)}"
    bits = f"u{a.itemsize}"
    with np.errstate(all="ignore"):
        differs = (a.view(bits) != b.view(bits)) & ~(np.isnan(a) & np.isnan(b))
        positions = np.flatnonzero(differs)
        if not positions.size:
            return ""
        gaps = _gaps(a[differs], b[differs])

    def at(position: int) -> str:
        index = tuple(map(int, np.unravel_index(position, a.shape)))
        return f"at {list(index)} ({a[index]!s} against {b[index]!s})"

    count = f"{positions.size:,} of {a.size:,} elements differ"
    most = f"most by {gaps.max():.3g} {at(positions[gaps.argmax()])}"
    return f"{count}, first {at(positions[0])}, {most}"


def _gaps(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return np.abs(a.astype(np.float64) - b.astype(np.float64))
    # The gap between any two integers fits 64 unsigned bits.
    return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
