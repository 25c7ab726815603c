"""Writing a function of the loop IR, with `with` blocks for its loops and branches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from fastpath.loopir.statements import (
    Assign,
    Block,
    For,
    Function,
    If,
    Kind,
    Let,
    Statement,
    Store,
    While,
)
from fastpath.loopir.values import Access, Buffer, Local, Space, Value, Var, all_of
from refimpl.ir.dims import Atom, Dim, as_atom, bounds, product
from refimpl.ir.types import DType
from refimpl.loops.indices import unflatten_index


class Builder:
    def __init__(self, allocated: Iterable[Buffer] = ()) -> None:
        self.statements: list[Statement] = []
        self.locals = {buffer.name: buffer for buffer in allocated}

    def finish(self, name: str, buffers: Iterable[Buffer], sizes: Iterable[Atom]) -> Function:
        own, body = tuple(self.locals.values()), tuple(self.statements)
        return Function(name, tuple(buffers), tuple(sizes), own, body)

    def add(self, *statements: Statement) -> None:
        self.statements += statements

    def allocate(self, name: str, dtype: DType, size: Dim, space: Space = Space.SCRATCH) -> Buffer:
        return self.locals.setdefault(name, Buffer(name, dtype, space, size))

    def store(self, buffer: Buffer, index: Dim, value: Value, lanes: int = 1) -> None:
        self.add(Store(Access(buffer, index, lanes), value))

    def assign(self, name: str, value: Value) -> Var:
        self.add(Assign(variable := Var(name, value.dtype, value.lanes), value))
        return variable

    def update(self, variable: Var, value: Value) -> None:
        self.add(Assign(variable, value.splat(variable.lanes)))

    def let(self, name: str, value: Dim | Value, below: Dim | None = None) -> Dim:
        """Names an index. `below` is a promise that 0 <= value < below."""
        if isinstance(value, int):
            return value
        if below is not None:
            local = Local(name, (0, max(bounds(below)[1] - 1, 0)))
        else:
            local = Local(name) if isinstance(value, Value) else Local(name, bounds(value))
        self.add(Let(local, value))
        return local.expr

    def mutable(self, name: str, value: Dim | Value) -> Dim:
        """An index that `set` may change, and that is never negative."""
        self.add(Let(local := Local(name), value))
        return local.expr

    def set(self, target: Dim, value: Dim | Value) -> None:
        atom = as_atom(target)
        assert atom is not None
        self.add(Let(atom, value))

    def unflatten(self, position: Dim, counters: Sequence[tuple[Atom, Dim]]) -> None:
        """Sets counters with these extents from a valid position. The last changes fastest."""
        extents = tuple(extent for _, extent in counters)
        if sum(extent != 1 for extent in extents) > 1 and as_atom(position) is None:
            position = self.let("position", position, below=product(extents))
        for (counter, _), step in zip(counters, unflatten_index(position, extents), strict=True):
            self.add(Let(counter, step))

    @contextmanager
    def nested(self, wrap: Callable[[Block], Iterable[Statement]]) -> Iterator[None]:
        """Adds what `wrap` makes of the statements that the block writes."""
        outer, self.statements = self.statements, []
        yield
        body, self.statements = tuple(self.statements), outer
        self.add(*wrap(body))

    @contextmanager
    def loop(
        self, counter: str | Atom, start: Dim, stop: Dim, step: int = 1, kind: Kind = Kind.SERIAL
    ) -> Iterator[Dim]:
        atom = counter_for(counter, start, stop) if isinstance(counter, str) else counter
        with self.nested(lambda body: [For(atom, start, stop, step, kind, body=body)]):
            yield atom.expr

    def repeat_while(self, condition: Value) -> AbstractContextManager[None]:
        return self.nested(lambda body: [While(condition, body=body)])

    def when(self, *conditions: Value | None) -> AbstractContextManager[None]:
        """A branch on those conditions that are not None, or no branch if all are."""
        condition = all_of(*conditions)
        return self.nested(lambda body: [If(condition, body=body)] if condition else body)

    def otherwise(self) -> AbstractContextManager[None]:
        """The other arm of the branch that has just been written."""
        branch = self.statements.pop()
        assert isinstance(branch, If)
        return self.nested(lambda body: [replace(branch, otherwise=body)])


def counter_for(name: str, start: Dim, stop: Dim) -> Local:
    lowest = bounds(start)[0]
    return Local(name, (lowest, max(bounds(stop)[1] - 1, lowest)))
