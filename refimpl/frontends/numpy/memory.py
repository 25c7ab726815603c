"""NumPy's mutable memory, in a graph that has none.

An array is a *storage* seen through a *path* of movement ops. Reading applies the path to its
current value. Writing runs the path backwards, and gives the storage a new value.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.recording import Location, NeedsPeelingError, Recording, Scope
from refimpl.ir.dims import Expr, Symbol, substitute
from refimpl.ir.graph import Value
from refimpl.ir.types import Array, Shape
from refimpl.ops.indexed import Gather, Scatter, UpdateSlice
from refimpl.ops.movement import Broadcast, Movement, Reshape, Slice, Transpose, Window, concrete
from refimpl.ops.pointwise import Bitcast
from refimpl.tensor import Tensor

_AMBIGUOUS = (
    "a reshape or an einsum may have given a view or a copy here, and it was written to. "
    "Add .copy() after it"
)
PATH_DEPENDENT = (
    "only a run can tell whether two arrays are the same one, and one of them is written. "
    "Assign a .copy() in the branch or the loop"
)
_CAPTURED = "this is a view of a real array. Pass that array as an argument, or write to a copy"


class Storage:
    def __init__(
        self,
        contents: Tensor,
        row_major: bool = True,
        is_argument: bool = False,
        is_captured: bool = False,
    ) -> None:
        #: Whether NumPy is sure to have laid this memory out in row-major order.
        self.row_major = row_major
        #: NumPy would use the memory of an argument, or of a real array that no graph can write.
        self.is_argument, self.is_captured = is_argument, is_captured
        self._name = contents.value.name
        #: Storages that NumPy may or may not have put in the same memory.
        self.may_alias: list[Storage] = []
        #: Those that are the same memory on some paths through a branch or a loop.
        self.overlaps: set[Storage] = set()
        #: If an argument is among them: which one this is, and the loop or branch that joined them.
        self.identity: Tensor | None = None
        self.joined_at: Location = ()
        #: It is stale once something that it may share memory with has been written.
        self.stale = self.is_written = False
        #: In elements, if it is not row-major and they are known.
        self.strides: list[int] | None = None
        #: Whether it may stand for a slice of something larger, though its axes are in order.
        self.has_gaps = False
        #: That of a scalar is not. An array of rank 0 says so when it is made.
        self.is_mutable = bool(contents.rank) or is_argument
        self._contents, scopes = contents, _open_scopes()
        #: How many of `cond`'s and its kin's regions were open. Only in that one can it be written.
        self.depth = contents.builder.depth - len(scopes)
        #: How many scopes were open when it was made, and how many have met it since.
        self.birth = self._level = 0 if is_argument else len(scopes)

    @property
    def contents(self) -> Tensor:
        """A loop may yet write it, so there it starts as a value that can become a parameter."""
        for scope in _open_scopes()[self._level :]:
            outer = self._contents
            if scope.is_loop and self.is_mutable:
                self._contents = Tensor(outer.builder, Value(outer.type))
            scope.storages[self], self._level = (outer, self._contents), self._level + 1
        return self._contents

    def leave(self, scope: Scope) -> Tensor:
        """Goes back to its contents from before the scope, and gives those that it had there."""
        last, self._contents = self._contents, scope.storages[self][0]
        self._level -= 1
        return last

    @property
    def aliases(self) -> set[Storage]:
        """What NumPy may have made a view of a storage also overlaps all that the storage does."""
        joined = {other for own in (self, *self.may_alias) for other in (own, *own.overlaps)}
        return {other for own in joined for other in (own, *own.may_alias)}

    @property
    def uncertain_write(self) -> str:
        """The cause, if this is an argument that a write reaches on only some paths."""
        return (
            f"only a run can tell whether a write reaches the caller's {self._name}. If it should "
            f"not, work on a copy from the start, as with `{self._name} = {self._name}.copy()`"
        )

    def overlap(self, others: Iterable[Storage]) -> None:
        for other in set(others) - {self}:
            self.overlaps.add(other)
            other.overlaps.add(self)

    def write(self, contents: Tensor) -> None:
        scopes = _open_scopes()
        if self.is_captured:
            raise TraceError(_CAPTURED)
        is_in_loop = any(scope.is_loop for scope in scopes[self.birth :])
        if self.depth != contents.builder.depth - len(scopes) or (
            is_in_loop and not self.is_mutable
        ):
            raise TraceError(
                "a branch or a loop can only write to arrays that it made. Write to a copy, "
                "and return that"
            )
        for alias in self.aliases - {self}:
            if alias in self.may_alias and (alias.is_argument or alias.is_captured):
                raise TraceError(_AMBIGUOUS)
            # A loop that only swaps its arrays can tell at its end what became of an argument.
            if alias.is_argument and not any(scope.is_loop for scope in scopes):
                raise NeedsPeelingError(alias.uncertain_write, self.joined_at)
            if alias.is_captured:
                raise NeedsPeelingError(PATH_DEPENDENT, self.joined_at)
            if not alias.stale and (recording := Recording.active()):
                recording.spoilt.append(alias)
            alias.stale = True
        self.replace(contents)

    def replace(self, contents: Tensor) -> None:
        """A write whose effect on other storages has been seen to."""
        _ = self.contents  # so that the open scopes know what it held
        self._contents, self.is_written = contents, True


def _open_scopes() -> list[Scope]:
    recording = Recording.active()
    return recording.scopes if recording else []


@dataclass(eq=False)
class Pick:
    """A gather that NumPy does as a view: a traced integer index, or a diagonal."""

    axis: int
    positions: tuple[Tensor, ...]

    def layout(self, whole: Array) -> Array:
        start, end, kept = self.axis, self.axis + len(self.positions), self.positions[0].shape
        shape = (*whole.shape[:start], *_hinted(kept), *whole.shape[end:])
        step = [sum(whole.strides[start:end])] * len(kept)
        strides = (*whole.strides[:start], *step, *whole.strides[end:])
        return np.lib.stride_tricks.as_strided(whole, shape, strides)


@dataclass(eq=False)
class View:
    storage: Storage
    parent: View | None = None
    op: Movement | Bitcast | Pick | None = None
    is_read_only: bool = False
    #: The contents of the storage when this view was last read, and what it read.
    _cached: tuple[Tensor, Tensor] | None = None

    def read(self) -> Tensor:
        if self.storage.stale:
            raise TraceError(_AMBIGUOUS if self.storage.may_alias else PATH_DEPENDENT)
        tensor = self.storage.contents
        for view in self._path():
            contents, seen = view._cached or (None, tensor)
            if contents is not self.storage.contents or seen.value not in seen.builder.producers:
                seen = view._from_parent(tensor)
                view._cached = self.storage.contents, seen
            tensor = seen
        return tensor

    def _from_parent(self, tensor: Tensor) -> Tensor:
        if isinstance(self.op, Pick):
            return tensor.then(Gather(self.op.axis), *self.op.positions)
        return tensor.then(self.op) if self.op else tensor

    def write(self, new: Tensor) -> None:
        if self.is_read_only:
            raise TraceError("the destination is a read-only view")
        view = self
        while view.parent:
            old = view.parent.read()
            match view.op:
                case Reshape():
                    new = new.reshape(old.shape)
                case Transpose(order):
                    new = new.transpose(np.argsort(order).tolist())
                case Slice(starts, steps, sizes) if sizes != old.shape or set(steps) - {1}:
                    new = old.then(UpdateSlice(starts, steps), new)
                case Pick(axis, positions):
                    new = old.then(Scatter(axis, "set"), new, *positions)
                case Bitcast():
                    new = new.then(Bitcast(old.dtype))
            view = view.parent
        self.storage.write(new)

    def then(self, op: Movement | Bitcast | Pick | None, read_only: bool = False) -> View:
        read_only = read_only or self.is_read_only or isinstance(op, Broadcast | Window)
        return View(self.storage, self, op, read_only)

    def sliced(self, op: Slice) -> View:
        """`then(op)`, with the slice taken as near to the storage as can be.

        A write to `a[i][j]` then replaces one element of `a`, and not a whole row.
        """
        if self.parent is None or self.is_read_only:
            return self.then(op)
        axes = list(zip(op.starts, op.steps, op.sizes, strict=True))
        old, new = self.parent.read().shape, self.read().shape
        match self.op:
            case Slice(_, steps, _) as first:
                strides = tuple(a * b for a, b in zip(steps, op.steps, strict=True))
                return self.parent.sliced(Slice(first.position(op.starts), strides, op.sizes))
            case Transpose(order) if order:
                earlier = Slice(*zip(*(axes[axis] for axis in np.argsort(order)), strict=True))
                return self.parent.sliced(earlier).then(self.op)
            case Reshape() if old and _without_ones(old) == _without_ones(new):
                pairs = list(zip(axes, new, strict=True))
                if all(axis[2] == 1 for axis, size in pairs if size == 1):
                    kept = (axis for axis, size in pairs if size != 1)
                    axes = [(0, 1, 1) if size == 1 else next(kept) for size in old]
                    return self.parent.sliced(Slice(*zip(*axes, strict=True))).then(
                        Reshape(op.sizes)
                    )
        return self.then(op)

    def reshaped(self, shape: Shape) -> View:
        """A view if NumPy would give one, and otherwise a copy."""
        old = self.read()
        if _without_ones(old.shape) == _without_ones(shape):
            return self.then(Reshape(shape))
        copy = Storage(old.reshape(shape))
        if self._is_dense and old.type.size == copy.contents.type.size:
            return self.then(Reshape(shape))
        try:
            if self._has_known_strides:
                layout = self._layout()
                if layout.size == np.prod(wanted := _hinted(shape)):
                    np.reshape(layout, wanted, copy=False)
                    return self.then(Reshape(shape))
        except ValueError:
            return View(copy)
        return self.view_or_copy(copy.contents)

    def raveled(self) -> View:
        """Unlike a reshape, NumPy's `ravel` copies whatever has gaps."""
        old = self.read()
        shape = (old.type.size,)
        if self.is_contiguous:
            return self.then(Reshape(shape))
        if self._has_known_strides:
            return View(Storage(old.reshape(shape)))
        return self.view_or_copy(old.reshape(shape), row_major=True)

    def view_or_copy(self, contents: Tensor, row_major: bool = False) -> View:
        """An array that may share this one's memory. A write to one makes the other unreadable."""
        copy = Storage(contents, row_major)
        copy.may_alias = self.storage.may_alias = self.storage.may_alias or [self.storage]
        copy.may_alias.append(copy)
        return View(copy, is_read_only=self.is_read_only)

    @property
    def in_row_major_order(self) -> bool:
        """Whether NumPy would lay out a copy of this view, or an elementwise result of it, in
        row-major order."""
        in_order, shape = self.storage.row_major, self.storage.contents.shape
        for view in self._path():
            if isinstance(view.op, Transpose):
                order = [axis for axis in view.op.order if shape[axis] != 1]
                in_order = in_order and order == sorted(order)
            in_order = in_order and not isinstance(view.op, Broadcast | Window)
            shape = view._shape
        return in_order or has_one_order(shape)

    @property
    def _shape(self) -> Shape:
        return (self._cached[1] if self._cached else self.read()).shape

    @property
    def is_contiguous(self) -> bool:
        """Whether NumPy's array is sure to be C-contiguous."""
        return self._is_dense or (self._has_known_strides and self._layout().flags.c_contiguous)

    @property
    def _is_whole(self) -> bool:
        return all(isinstance(view.op, Reshape | Bitcast | None) for view in self._path())

    @property
    def _is_dense(self) -> bool:
        """Contiguous at any size. `_layout` cannot tell: the hint for `n - i` may be below 0."""
        storage = self.storage
        return storage.row_major and not (storage.strides or storage.has_gaps) and self._is_whole

    @property
    def _has_known_strides(self) -> bool:
        """A slice may leave gaps, and a transpose may matter, for some sizes and not for others."""
        slices = (view.op.sizes for view in self._path() if isinstance(view.op, Slice))
        picks = (view.op.positions[0].shape for view in self._path() if isinstance(view.op, Pick))
        shapes = self.storage.contents.shape, *slices, *picks
        is_symbolic = any(isinstance(size, Expr) for shape in shapes for size in shape)
        is_known = self.storage.row_major or self.storage.strides is not None
        return is_known and not self.storage.has_gaps and (self._is_whole or not is_symbolic)

    def _layout(self) -> Array:
        """An array with this view's strides, over memory that does not exist and is never read."""
        shape = _hinted(self.storage.contents.shape)
        strides = self.storage.strides or [
            int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))
        ]
        layout = np.lib.stride_tricks.as_strided(np.empty(0, bool), shape, strides)
        for view in self._path():
            if isinstance(view.op, Pick):
                layout = view.op.layout(layout)
                continue
            op: Any = view.op and view.op.with_sizes(_SizeHints())
            if isinstance(op, Reshape):
                layout = np.reshape(layout, concrete(op.shape), copy=False)
            elif isinstance(op, Slice):  # its start may be a counter, whose hint is out of range
                steps = [a * b for a, b in zip(layout.strides, op.steps, strict=True)]
                layout = np.lib.stride_tricks.as_strided(layout, concrete(op.sizes), steps)
            elif isinstance(op, Movement):
                layout = op.evaluate(layout)
        return layout

    def _path(self) -> list[View]:
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]


class _SizeHints(dict[Symbol, int]):
    """Gives every symbol a value that most small numbers divide."""

    def __contains__(self, atom: object) -> bool:
        return isinstance(atom, Symbol)

    def __missing__(self, atom: Symbol) -> int:
        return 240


def _hinted(shape: Shape) -> tuple[int, ...]:
    return tuple(abs(substitute(dim, _SizeHints())) for dim in shape)


def has_one_order(shape: Shape) -> bool:
    """Whether every order of the axes is the same order of the elements."""
    return len(_without_ones(shape)) <= 1


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
