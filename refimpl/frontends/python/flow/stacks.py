"""A list that a loop appends to: a preallocated array of rows, and a count of those in use."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.memory import PATH_DEPENDENT, Storage, View
from refimpl.frontends.numpy.mixed import PYTHON_CLASSES, Mixed, ScalarForm, is_scalar, settled
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import to_tensor
from refimpl.frontends.numpy.recording import (
    FROM_DATA,
    Location,
    NeedsPeelingError,
    NeedsValueError,
    Recording,
)
from refimpl.frontends.numpy.sizes import present, require_at_most
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python.flow.forms import zeros
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.dims import Dim, maximum
from refimpl.ir.types import TensorType

#: A guess at room is for so many elements, but for no fewer rows than if each had this many.
_LONG_ROW = 4096


class Stack:
    """It takes the place of a list that only one variable refers to, just before the loop."""

    def __init__(self, recording: Recording, at: Location, items: list[Any]) -> None:
        self.recording, self._at, self._level = recording, at, len(recording.scopes)
        #: It has room for so many rows, and then for about so many more elements.
        self._capacity: Dim = 0
        self._spare = 0
        self._rows: Any = None
        self._length: Any = Tracer.of(recording, recording.constant(np.zeros(1, np.int64)))
        #: The class of the items, and their number if no run can change it.
        self.item_class: type = np.float64
        self.known_length: Dim | None = 0
        #: If the items are tuples of numbers, the class of each field.
        self.fields: tuple[type, ...] = ()
        #: It overlaps the items, whose rows are copies, and so is stale once one is written.
        self.originals = Storage(self._length.tensor)
        #: Whether a loop is filling it, and whether each step appends as many as that expects.
        self.is_open, self._is_regular = False, True
        #: How many appends the last trace of a loop's body reached.
        self.appended = 0
        #: Whether a `for` is going through it, with a count that was fixed at its start.
        self.is_iterated = False
        #: The list's first items themselves, and whether a copy would do for each of the others.
        self.head, self._has_own_arrays = list(items), True
        #: Whether it holds both Python's numbers and NumPy's, which only an array of it may.
        self._is_mixed = False
        self.open(len(items))
        for item in items:
            self.append(item)
        self.close(is_full=True)
        self._has_own_arrays = True

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return list

    def open(self, rows: Dim, spare: int = 0) -> None:
        """Makes room for what a loop appends: so many rows, or else `spare` elements."""
        if len(self.recording.scopes) != self._level:
            self._refuse("it grows in a branch")
        self._is_regular = self.known_length == self._capacity and not spare
        self._capacity, self._spare = self._capacity + rows, max(self._spare, spare)
        self.is_open, self.known_length = True, None
        if self._rows is not None:
            old, self._rows = self._rows, self._new_rows(self._row_type)
            self._rows[: old.shape[0]] = old

    def close(self, is_full: bool) -> None:
        self.is_open = False
        self.known_length = self._capacity if is_full and self._is_regular else None

    def _new_rows(self, row: TensorType) -> Tracer:
        guess = maximum(self._spare // maximum(row.size, 1), self._spare // _LONG_ROW)
        whole = TensorType(row.dtype, (self._capacity + guess, *row.shape))
        with self.recording.outside(self._level):
            return Tracer.of(self.recording, zeros(self.recording, whole))

    def _require_resizable(self) -> None:
        if self.is_iterated:
            self._refuse("its length changes in a `for` over it")

    def append(self, item: Any) -> None:
        self._require_resizable()
        if not self.is_open:
            self.open(1)
            self.append(item)
            self.close(is_full=True)
            return
        if type(item) is Mixed and len(set(map(np.dtype, item.form.classes))) == 1:
            item, self._is_mixed = item.as_class(item.__class__), True
        recording, item = self.recording, settled(item)
        fields = _classes_of_fields(item)
        if fields:
            item = tuple(map(settled, item))
        elif not (is_scalar(item) or type(item) in (Tracer, np.ndarray)):
            self._refuse(f"it holds a {item.__class__.__name__}")
        row = to_tensor(recording, item)
        if self._rows is None:
            self._rows, self.item_class = self._new_rows(row.type), item.__class__
            self.fields = fields
        if (fields, row.type) != (self.fields, self._row_type):
            self._refuse("its items are not all of one type")
        self._is_mixed |= item.__class__ is not self.item_class
        if item.__class__ is np.ndarray:
            self._has_own_arrays &= self._is_new(item)
        self._is_regular &= len(recording.scopes) <= self._level + 1
        _ = self.originals.contents  # so that the loop checks that it does not go stale
        if type(item) is Tracer and not item.is_scalar:
            aliases = item.view_of_memory.storage.aliases
            if any(map(self._is_rewritten, aliases)):
                self._refuse("each step writes to an array that it holds. Append a .copy()")
            self.originals.overlap(aliases)
        has_room = self._length[0].tensor < self._rows.type.shape[0]
        assert_all(has_room, "a list has outgrown the room that it was traced with", "MemoryError")
        self._rows[self._length[0]] = Tracer.of(recording, row)
        self._length += 1
        self.appended += 1

    def _is_new(self, array: Any) -> bool:
        """Whether this step has made it, and nothing else is known to share its memory."""
        if type(array) is not Tracer:
            return False
        memory, scopes = array.view_of_memory, self.recording.scopes
        is_of_this_step = not any(scope.is_loop for scope in scopes[memory.storage.birth :])
        is_alone = len(memory.storage.aliases) == 1 and not memory.storage.is_captured
        is_inside = memory.storage.birth > self._level
        return is_inside and is_of_this_step and is_alone and memory.in_row_major_order

    def _is_rewritten(self, storage: Storage) -> bool:
        """Whether it outlives a step that has written it, so that the next step will do so again.

        A write that comes after the append is found by `originals`.
        """
        loops = self.recording.scopes[max(self._level, storage.birth) :]
        return any(
            scope.is_loop and storage.contents is not scope.storages[storage][1]
            for scope in loops
            if storage in scope.storages
        )

    def pop(self, *index: Any) -> Any:
        self._require_resizable()
        is_in_region = len(self.recording.scopes) > self._level
        is_first = len(index) == 1 and type(index[0]) is int and index[0] == 0
        if (index and not is_first) or (is_in_region and self.known_length is not None):
            self._refuse("an item is taken out")
        if self._rows is not None and self._rows.ndim > 1 and not self.fields:
            self._refuse("an array is taken out")
        item, self._is_regular, self.known_length = self[0 if is_first else -1], False, None
        self._length -= 1
        self.head = []
        if is_first:  # the others move up, as in Python
            self._rows[: self.length] = self._rows[1:][: self.length]
        return item

    def reverse(self) -> None:
        self.head, self._has_own_arrays = [], False
        self._rows[: self.length] = self.rows()[::-1]

    def _sliced(self, key: slice) -> Stack:
        rows, part = self.rows()[key].copy(), Stack(self.recording, self._at, [])
        part.item_class, part.originals = self.item_class, self.originals
        part.fields, part._is_mixed, part._has_own_arrays = self.fields, self._is_mixed, False
        part._rows, part._capacity = rows, rows.type.shape[0]
        part._length += rows.shape[0]
        part.known_length = part._capacity
        return part

    @property
    def _row_type(self) -> TensorType:
        return TensorType(self._rows.dtype, self._rows.type.shape[1:])

    @property
    def length(self) -> Any:
        if self.known_length is not None:
            return present(self.recording, self.known_length)
        return Number(self.recording, self._length[0].tensor, FROM_DATA | {self._at}, 2**48)

    def _require_current(self) -> None:
        _ = self.originals.contents  # so that an open loop checks that it does not go stale later
        if self.originals.stale:
            raise TraceError(PATH_DEPENDENT)

    def rows(self) -> Tracer:
        """The items, as one new array."""
        self._require_current()
        if self._rows is None:
            self._refuse("it is read before anything is appended")
        rows: Tracer = self._rows[: self.length].copy()
        return rows

    def is_returned_with(self, storages: Iterable[Storage]) -> None:
        first = {item.alias_root for item in self.head if type(item) is Tracer}
        self._has_own_arrays &= self.originals.overlaps.isdisjoint(set(storages) - first)

    def as_list(self) -> tuple[list[Any], Tracer]:
        """Its first items, and the rows of all, if they can stand for the list itself."""
        self._require_one_class()
        if self.item_class is np.ndarray and not self._has_own_arrays:
            self._refuse("it is returned, and its arrays may share memory. Append a .copy()")
        return self.head, self.rows()

    def _require_one_class(self) -> None:
        if self._is_mixed:
            self._refuse("it holds both Python's numbers and NumPy's")

    def as_array(self, needs_items: bool = False) -> Tracer:
        """What NumPy makes of the list. An empty one would be a vector of float64."""
        rows = self.rows()
        if needs_items or rows.dtype != np.float64 or rows.ndim != 1:
            require_at_most(self.recording, 1, rows.type.shape[0], "a list is empty", "ValueError")
        return rows

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return self._sliced(index)
        if not is_scalar(index):
            self._unsupported()
        if self._rows is None:  # once the first step is peeled, the type of its items may be known
            cause = "a list is read before anything is appended"
            self.recording.refuse(NeedsPeelingError(cause, self._at))
        self._require_one_class()
        length = self.length
        is_inside = np.less(index, length) & np.greater_equal(index, -length)
        assert_all(to_tensor(self.recording, is_inside), "list index out of range", "IndexError")
        item = self._rows[np.where(np.less(index, 0), np.add(index, length), index)[()]]
        if self.fields:
            return tuple(map(self._as_class, self.fields, item))
        if item.is_scalar:
            return self._as_class(self.item_class, item)
        self._require_current()
        copy = Storage(item.tensor)
        copy.overlap(self.originals.aliases)
        return Tracer(self.recording, View(copy, is_read_only=True))

    def _as_class(self, kind: type, element: Tracer) -> Any:
        if kind not in PYTHON_CLASSES:
            return element
        return ScalarForm((kind,), False, FROM_DATA).unpack(self.recording, element.tensor)

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __len__(self) -> int:
        return operator.index(self.length)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(f"of its {name}")

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("it is used as more than an array")

    __iter__ = __eq__ = __repr__ = __add__ = __radd__ = __iadd__ = __mul__ = _unsupported
    __setitem__ = __delitem__ = __array__ = __lt__ = __gt__ = __le__ = __ge__ = _unsupported

    def _refuse(self, cause: str) -> NoReturn:
        message = f"a list that grows in a loop cannot be compiled, because {cause}"
        self.recording.refuse(NeedsValueError(message, frozenset([self._at])))


def _classes_of_fields(item: Any) -> tuple[type, ...]:
    """Those of a tuple of numbers of one dtype, which a row can hold. Any other item has none."""
    if type(item) is not tuple or not all(map(is_scalar, item)):
        return ()
    classes = tuple(field.__class__ for field in item)
    return classes if len(set(map(np.dtype, classes))) == 1 else ()


@contextmanager
def iterating(sources: Iterable[Any]) -> Iterator[None]:
    """Python's `for` sees a list grow or shrink, which a counted loop would not."""
    stacks = [stack for stack in _stacks_among(sources) if not stack.is_iterated]
    for stack in stacks:
        stack.is_iterated = True
    try:
        yield
    finally:
        for stack in stacks:
            stack.is_iterated = False


def _stacks_among(sources: Iterable[Any]) -> Iterator[Stack]:
    for source in sources:
        if type(source) is tuple:
            yield from _stacks_among(source)
        elif type(source) is Stack:
            yield source
