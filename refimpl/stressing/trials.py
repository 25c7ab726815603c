"""The arguments that a kernel is tried on, family by family."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.ir.types import Array, float_info, integer_info, is_float, is_narrow_float
from refimpl.oracle.layouts import LAYOUTS
from refimpl.stressing import replay
from refimpl.stressing.sizes import Shapes, Size, resized, shapes_of
from refimpl.stressing.subject import Arrays, Subject, Trial

#: Just before, at and just past the usual tiles, and the limits of a block.
_EDGES = (
    1,
    2,
    3,
    *(2**power + off for power in range(3, 9) for off in (-1, 0, 1)),
    513,
    1025,
    4097,
)
#: Whole numbers of small tiles but not of large ones, for kernels that refuse all the odd sizes.
_MULTIPLES = (48, 80, 96, 192, 320, 384, 1152)
_RANDOM_SIZES = 2
#: Sizes change together in one trial while their product grows by no more than this.
_MAX_JOINT_GROWTH = 8
#: The sizes that a kernel may round its scratch memory up to.
_TILES = (64, 16, 256)

Change = Callable[[Array], Any]


@dataclass
class Trials:
    subject: Subject
    sizes: Sequence[Size]
    random: np.random.Generator

    @property
    def _shapes(self) -> Shapes:
        return shapes_of(self.subject.examples)

    @property
    def _floats(self) -> list[str]:
        return [name for name, it in self.subject.examples.items() if is_real(it)]

    def _at(self, shapes: Shapes) -> Arrays:
        return resized(self.subject.examples, shapes, self.random)

    def other_values(self, arrays: Arrays) -> Arrays:
        """Integers stay, since they may have to be in order. What is positive stays positive."""

        def other(array: Array) -> Array:
            return (self.random.permuted(array.astype(float)) * 1.5 + 0.25).astype(array.dtype)

        return {name: other(it) if is_real(it) else it for name, it in arrays.items()}

    def same_sizes(self) -> Iterator[Trial]:
        """Calls that follow one another, which show what a kernel keeps between them."""
        if self.subject.graph.state:
            return  # then the specification keeps something too
        arrays = self.subject.examples
        others = self.other_values(arrays)
        yield Trial("repeats", "the same call twice", arrays, {}, replay.after_a_call, arrays)
        yield Trial("repeats", "a call after another", arrays, {}, replay.after_a_call, others)
        if all(slot.has_strides for slot in self.subject.slots.values()):
            label = "new values in the storage of an earlier call"
            yield Trial("repeats", label, arrays, {}, replay.on_used_storage, others)
        label = "results that are read after the next call"
        yield Trial("repeats", label, arrays, {}, replay.before_a_call, others)

    def after_larger(self) -> Iterator[Trial]:
        """A ragged call after one of whole tiles, whose elements may still lie in its tail."""
        for size in self.sizes if not self.subject.graph.state else ():
            n = size.value_in(self._shapes)
            ragged = size.set_to(n - size.step if n > size.step else n, self._shapes)
            yield from self.after_covers(self._at(ragged), [size])

    def after_covers(self, arrays: Arrays, sizes: Sequence[Size]) -> Iterator[Trial]:
        """`arrays`, after calls in which one of the sizes is rounded up to a tile."""
        shapes = shapes_of(arrays)
        for size in sizes:
            n = size.value_in(shapes)
            for whole in dict.fromkeys(size.rounded_up(n + -n % tile) for tile in _TILES):
                if whole > n and self.subject.could_fit(larger := size.set_to(whole, shapes)):
                    others = self.other_values(self._at(larger))
                    label = "a call after a larger one"
                    yield Trial("repeats", label, arrays, {}, replay.after_a_call, others)

    def lengths(self, size: Size) -> list[int]:
        """The values that a size is tried at, less those too large to check."""
        n = size.value_in(self._shapes)
        drawn = self.random.integers(4, max(300, n), _RANDOM_SIZES).tolist()
        wanted = [*_EDGES, *_MULTIPLES, *drawn, max(n - size.step, 1), n + 1, max(2 * n, 1)]
        values = sorted({*map(size.rounded_up, wanted)} - {n})
        while values and values[-1] > 2 * n and not self._fits(size, values[-1]):
            values.pop()
        return values

    def _fits(self, size: Size, n: int) -> bool:
        could_fit = self.subject.could_fit(size.set_to(n, self._shapes))
        return could_fit and self.subject.fits(self.with_sizes({size: n}))

    def with_sizes(self, values: dict[Size, int]) -> Trial:
        shapes = self._shapes
        for size, n in values.items():
            shapes = size.set_to(n, shapes)
        label = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items())
        return Trial("sizes", label, self._at(shapes))

    def combinations(self, values: dict[Size, list[int]]) -> Iterator[dict[Size, int]]:
        """Few settings of the sizes that hold each of their `values` once, the small ones first."""
        left = {size: self.random.permutation(it).tolist() for size, it in values.items()}
        settings = []
        while any(left.values()):
            setting: dict[Size, int] = {}
            for size in sorted(left, key=lambda it: -len(left[it])):
                fitting = (
                    n
                    for n in left[size]
                    if not setting or self._growth({**setting, size: n}) <= _MAX_JOINT_GROWTH
                )
                if (n := next(fitting, None)) is not None:
                    setting[size] = n
                    left[size].remove(n)
            settings.append(setting)
        yield from sorted(settings, key=self._growth)

    def _growth(self, setting: dict[Size, int]) -> float:
        return math.prod(n / max(size.value_in(self._shapes), 1) for size, n in setting.items())

    def layouts(self) -> Iterator[Trial]:
        subject, written = self.subject, [value.name for value in self.subject.graph.written]
        for layout in LAYOUTS:
            names = [name for name, slot in subject.slots.items() if slot.has_strides]
            if layout == "reversed":  # PyTorch has no negative strides
                names = [name for name in names if subject.slots[name].library == "numpy"]
            if layout == "transposed":
                names = [name for name in names if subject.examples[name].ndim > 1]
            if layout == "broadcast":
                names = [name for name in names if name not in written]
            for group in _each_and_all(names):
                arrays = self._changed(group, _first_repeated if layout == "broadcast" else np.copy)
                label = f"{', '.join(group)}: {layout} in memory"
                yield Trial("layouts", label, arrays, dict.fromkeys(group, layout))
        if subject.uses_autograd and not subject.graph.state:
            label = "cotangents: with steps in memory"
            yield Trial("layouts", label, subject.examples, strided_cotangents=True)

    def empty(self) -> Iterator[Trial]:
        """Each size at 0, as for an expert that gets no token. A sum of nothing must be zero."""
        for size in self.sizes:
            yield replace(self.with_sizes({size: 0}), family="empty")

    def scales(self) -> Iterator[Trial]:
        """Large enough for `exp` to overflow, and small enough for an epsilon to matter."""
        changes: dict[str, Change] = {
            **{f"times 2**{it}": partial(np.multiply, 2.0**it) for it in (4, 7, 14, -8, -20)},
            **{f"plus {it}": partial(np.add, it) for it in (100, -100, 10000, -10000)},
        }
        return self._each_change("scales", changes, self._floats)

    def values(self) -> Iterator[Trial]:
        def at_random(share: float, value: float) -> Change:
            return lambda x: np.where(self.random.random(x.shape) < share, value, x)

        changes: dict[str, Change] = {
            "normal": lambda x: self.random.standard_normal(x.shape),
            "zeros": np.zeros_like,
            "a row of zeros": lambda x: _with(x, (0,) * (x.ndim - 1), 0),
            "half zeros": at_random(0.5, -0.0),
            "positive": np.abs,
            "negative": lambda x: -np.abs(x),
            "ties": lambda x: np.rint(x * 2) / 2,
        }
        yield from self._each_change("values", changes, self._floats)
        for name, array in self.subject.examples.items():
            if array.dtype.kind == "b":
                ends = [False, True]
            elif array.dtype.kind in "iu" and array.size:  # quantised values, or else indices
                limits = integer_info(array.dtype)
                ends = [limits.min, limits.max] if array.itemsize == 1 else [array.max()]
            else:
                continue
            for end in ends:
                arrays = {**self.subject.examples, name: np.full_like(array, end)}
                yield Trial("values", f"{name}: all {end}", arrays)

    def non_finite(self) -> Iterator[Trial]:
        def anywhere(value: float) -> Change:
            return lambda x: _with(x, tuple(map(self.random.integers, x.shape)), value)

        def masked(front: bool) -> Change:
            def change(x: Array) -> Array:
                half = x.shape[-1] // 2
                return _with(x, (..., slice(half) if front else slice(half, None)), -np.inf)

            return change

        changes: dict[str, Change] = {
            "one NaN": anywhere(np.nan),
            "a NaN at the end": lambda x: _with(x, (-1,) * x.ndim, np.nan),
            "one infinity": anywhere(np.inf),
            "one -inf": anywhere(-np.inf),
            "-inf in the first half of each row": masked(front=True),
            "-inf in the second half of each row": masked(front=False),
        }
        names = [name for name in self._floats if self.subject.examples[name].size]
        for label, change in changes.items():
            for name in names:
                yield Trial("non-finite", f"{name}: {label}", self._changed([name], change))

    def _each_change(
        self, family: str, changes: dict[str, Change], names: Sequence[str]
    ) -> Iterator[Trial]:
        for label, change in changes.items():
            for group in _each_and_all(names):
                arrays = self._changed(group, change)
                if all(_keeps_its_range(self.subject.examples[it], arrays[it]) for it in group):
                    yield Trial(family, f"{', '.join(group)}: {label}", arrays)

    def _changed(self, names: Sequence[str], change: Change) -> Arrays:
        def changed(array: Array) -> Array:
            return change(array.astype(float) if is_real(array) else array).astype(array.dtype)

        return {it: changed(x) if it in names else x for it, x in self.subject.examples.items()}


def is_real(array: Array) -> bool:
    return is_float(array.dtype) or is_narrow_float(array.dtype)


def _keeps_its_range(old: Array, new: Array) -> bool:
    """Whether no number has overflowed its dtype, and they are not all too small for it."""
    magnitudes = np.abs(new.astype(float))
    is_tiny = 0 < magnitudes.max(initial=0) < float(float_info(new.dtype).smallest_normal)
    return not is_tiny and np.isfinite(magnitudes).sum() >= np.isfinite(old.astype(float)).sum()


def _with(array: Array, key: Any, value: float) -> Array:
    array = array.copy()
    array[key] = value
    return array


def _first_repeated(array: Array) -> Array:
    """The first axis that is longer than 1 repeats its first part, so its stride can be 0."""
    axis = next((axis for axis, size in enumerate(array.shape) if size > 1), 0)
    return np.broadcast_to(array[(slice(None),) * axis + (slice(1),)], array.shape)


def _each_and_all(names: Sequence[str]) -> list[Sequence[str]]:
    return [*([name] for name in names), *([names] if len(names) > 1 else [])]
