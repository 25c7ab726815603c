"""May-alias analysis for the arrays that come out of a branch, or go round a loop.

After `b = a if c else x + 1`, `b` gets a storage of its own, which *overlaps* that of `a`. A write
to either makes the other unreadable. If `a` is an argument, `b` also has an *identity*: a number
that says at run time whether it is that argument, so that `jit` can return the very array.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from refimpl.frontends.numpy.memory import Storage
from refimpl.frontends.numpy.recording import Location, NeedsPeelingError, Recording
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python.flow.forms import Form
from refimpl.frontends.shared.assertions import assert_all
from refimpl.tensor import Tensor, where

#: The identities other than an argument's position in `Recording.arguments`.
NEW_ARRAY, PART_OF_ARGUMENT = -1, -2


class Aliases:
    """A *slot* is the position of an array among those that the forms hold."""

    def __init__(
        self, recording: Recording, at: Location, forms: Sequence[Form], only_outer: bool = False
    ) -> None:
        self._recording, self._at, self._forms = recording, at, forms
        self._level = len(recording.scopes) if only_outer else np.inf
        #: Each is a slot, and another slot or a storage that it may share memory with.
        self._links: set[tuple[int, int | Storage]] = set()

    def _arrays(self, values: Sequence[Any]) -> list[Tracer | None]:
        pairs = zip(self._forms, values, strict=True)
        return [array for form, value in pairs for array in form.arrays(value)]

    def _storages(self, values: Sequence[Any]) -> dict[int, Storage]:
        arrays = enumerate(self._arrays(values))
        return {slot: array.view_of_memory.storage for slot, array in arrays if array is not None}

    def learn(self, values: Sequence[Any]) -> bool:
        """Takes in one path. Gives whether that showed anything new."""
        storages, before = self._storages(values), len(self._links)
        for slot, storage in storages.items():
            self._links |= {
                (slot, other) for other in storage.aliases if other.birth <= self._level
            }
        pairs = combinations(storages, 2)
        self._links |= {(a, b) for a, b in pairs if storages[b] in storages[a].aliases}
        return len(self._links) > before

    @property
    def tagged(self) -> list[int]:
        """The slots that need an identity."""
        links = self._links
        return sorted(
            {slot for slot, other in links if isinstance(other, Storage) and other.is_argument}
        )

    def identities(self, values: Sequence[Any]) -> list[Tensor]:
        arrays = self._arrays(values)
        return [identity_of(self._recording, arrays[slot]) for slot in self.tagged]

    def apply(self, values: Sequence[Any], identities: Iterator[Tensor]) -> None:
        """Gives the new storages of these values what has been learnt."""
        storages = self._storages(values)
        for slot, other in self._links:
            storages[slot].overlap([storages[other] if isinstance(other, int) else other])
            storages[slot].joined_at = self._at
        for slot in self.tagged:
            storages[slot].identity = next(identities)

    def is_permutation(self, before: Sequence[Any], after: Sequence[Any]) -> bool:
        """Whether a step only swaps those arrays that may be arguments."""
        old, new = self._arrays(before), self._arrays(after)
        are_distinct = not any(isinstance(other, int) for _, other in self._links)
        ids = ({id(arrays[slot]) for slot in self.tagged} for arrays in (old, new))
        return are_distinct and next(ids) == next(ids)

    def contents_of(self, argument: Storage, values: Sequence[Any]) -> Tensor:
        """What an argument holds after a loop that has swapped it about."""
        storages, arguments = self._storages(values), self._recording.arguments
        holders = [storages[slot] for slot in self.tagged if (slot, argument) in self._links]
        if not holders or argument not in arguments:  # none of its variables holds the whole of it
            raise NeedsPeelingError(argument.uncertain_write, self._at)
        number = arguments.index(argument)
        result, is_held = argument.contents, self._recording.constant(np.False_)
        for holder in holders:
            assert holder.identity is not None
            is_this, is_held = (
                holder.identity.equals(number),
                is_held | holder.identity.equals(number),
            )
            result = where(is_this, holder.contents, result)
        assert_all(is_held, argument.uncertain_write)
        return result


def identity_of(recording: Recording, array: Tracer | None) -> Tensor:
    number = NEW_ARRAY
    if array is not None:
        view = array.view_of_memory
        storage, is_whole = view.storage, view.parent is None
        if storage.identity is not None:
            known = storage.identity
            return known if is_whole else where(known.equals(NEW_ARRAY), known, PART_OF_ARGUMENT)
        if storage.is_argument and is_whole:
            recording.arguments += [storage] * (storage not in recording.arguments)
            number = recording.arguments.index(storage)
        elif any(alias.is_argument for alias in storage.aliases):
            number = PART_OF_ARGUMENT
    return recording.constant(np.int64(number))
