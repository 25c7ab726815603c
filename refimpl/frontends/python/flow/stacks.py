"""A list that a loop appends to: a preallocated array of rows, and a count of those in use."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.memory import PATH_DEPENDENT, Storage, View
from refimpl.frontends.numpy.mixed import PYTHON_CLASSES, ScalarForm, is_scalar, settled
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import to_tensor
from refimpl.frontends.numpy.recording import FROM_DATA, Location, NeedsValueError, Recording
from refimpl.frontends.numpy.sizes import present, require_at_most
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python.flow.forms import zeros
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.dims import Dim
from refimpl.ir.types import TensorType


class Stack:
    """It takes the place of a list that only one variable refers to, just before the loop."""

    def __init__(self, recording: Recording, at: Location, items: list[Any], room: Dim) -> None:
        """`room` is the most that the loop can append."""
        self.recording, self._at, self._level = recording, at, len(recording.scopes)
        self._capacity = len(items) + room
        self._rows: Any = None
        self._length: Any = Tracer.of(recording, recording.constant(np.zeros(1, np.int64)))
        #: The class of the items, and their number if no run can change it.
        self.item_class: type = np.float64
        self.known_length: Dim | None = None
        #: It overlaps the items, whose rows are copies, and so is stale once one is written.
        self.originals = Storage(self._length.tensor)
        #: Whether every append was made straight from the loop's body, and so at each step.
        self.is_regular = True
        for item in items:
            self.append(item)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return list

    def append(self, item: Any) -> None:
        recording, item = self.recording, settled(item)
        if not (is_scalar(item) or type(item) in (Tracer, np.ndarray)):
            self._refuse(f"it holds a {item.__class__.__name__}")
        row = to_tensor(recording, item)
        if self._rows is None:
            with recording.outside(self._level):
                whole = TensorType(row.dtype, (self._capacity, *row.shape))
                self._rows, self.item_class = (
                    Tracer.of(recording, zeros(recording, whole)),
                    item.__class__,
                )
        if (item.__class__, row.type) != (self.item_class, self._row_type):
            self._refuse("its items are not all of one type")
        self.is_regular &= len(recording.scopes) <= self._level + 1
        _ = self.originals.contents  # so that the loop checks that it does not go stale
        if type(item) is Tracer and not item.is_scalar:
            self.originals.overlap(item.view_of_memory.storage.aliases)
        self._rows[self._length[0]] = Tracer.of(recording, row)
        self._length += 1

    def extend_by(self, room: Dim) -> None:
        """Makes room for another loop, or for one more item."""
        if len(self.recording.scopes) != self._level:
            self._refuse("it grows in two loops, one inside the other")
        self._capacity, self.known_length, self.is_regular = self._capacity + room, None, False
        if self._rows is not None:
            more = TensorType(self._rows.dtype, (room, *self._row_type.shape))
            self._rows = np.concatenate(
                [self._rows, Tracer.of(self.recording, zeros(self.recording, more))]
            )

    def close(self, has_run_every_step: bool) -> None:
        self.known_length = self._capacity if has_run_every_step and self.is_regular else None

    @property
    def _row_type(self) -> TensorType:
        return TensorType(self._rows.dtype, self._rows.type.shape[1:])

    @property
    def length(self) -> Any:
        if self.known_length is not None:
            return present(self.recording, self.known_length)
        return Number(self.recording, self._length[0].tensor, FROM_DATA | {self._at}, 2**48)

    def rows(self) -> Tracer:
        """The items, as one new array."""
        if self.originals.stale:
            raise TraceError(PATH_DEPENDENT)
        if self._rows is None:
            self._refuse("it is read before anything is appended")
        rows: Tracer = self._rows[: self.length].copy()
        return rows

    def as_array(self, needs_items: bool = False) -> Tracer:
        """What NumPy makes of the list. An empty one would be a vector of float64."""
        rows = self.rows()
        if needs_items or (rows.dtype, rows.ndim) != (np.float64, 1):
            require_at_most(self.recording, 1, rows.type.shape[0], "a list is empty", "ValueError")
        return rows

    def __getitem__(self, index: Any) -> Any:
        if not is_scalar(index) or self._rows is None:
            self._refuse("it is sliced")
        length = self.length
        assert_all(
            to_tensor(self.recording, np.less(index, length) & np.greater_equal(index, -length)),
            "list index out of range",
            "IndexError",
        )
        item = self._rows[np.where(np.less(index, 0), np.add(index, length), index)[()]]
        if self.item_class in PYTHON_CLASSES:
            return ScalarForm((self.item_class,), False, FROM_DATA).unpack(
                self.recording, item.tensor
            )
        if item.is_scalar:
            return item
        copy = Storage(item.tensor)
        copy.overlap(self.originals.aliases)
        return Tracer(self.recording, View(copy, is_read_only=True))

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

    __iter__ = __eq__ = __repr__ = __add__ = __radd__ = __iadd__ = __mul__ = _unsupported  # type: ignore[assignment]
    __setitem__ = __delitem__ = __array__ = __lt__ = __gt__ = __le__ = __ge__ = _unsupported

    def _refuse(self, cause: str) -> NoReturn:
        message = f"a list that grows in a loop cannot be compiled, because {cause}"
        self.recording.refuse(NeedsValueError(message, frozenset([self._at])))
