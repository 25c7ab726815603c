"""Loop variables, and the index arithmetic that lowerings share.

A variable is identified by its extent and by the loop it is nested in, never by a fresh name. So
two reductions over the same row use the same variable, and what they compute alike is one
instruction. A value belongs in the deepest loop whose variable it uses, which is how a row's
maximum ends up outside the loop that subtracts it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from refimpl.ir.dims import Atom, Bounds, Dim, as_atom, atoms, bounds, product
from refimpl.ir.types import Shape

Index: TypeAlias = tuple[Dim, ...]


class Variable(Atom):
    """The counter of a loop from 0 to `extent`, directly inside the loop over `parent`."""

    def __init__(self, parent: Variable | None, extent: Dim) -> None:
        self.parent, self.extent = parent, extent
        #: The loops around this one, outermost first, and then this one.
        self.nest: tuple[Variable, ...] = (*(parent.nest if parent else ()), self)
        self.level = len(self.nest) - 1
        self.key = f"<{self.level:02}{parent.key if parent else ''}:{extent}>"

    def __repr__(self) -> str:
        return f"i{self.level}"

    def bounds(self) -> Bounds:
        return 0, max(bounds(self.extent)[1] - 1, 0)


class Indirect(Atom):
    """An index that was computed from data by instruction `number`, and is known to be valid."""

    def __init__(self, number: int, variables: frozenset[Variable] = frozenset()) -> None:
        self.number, self.variables = number, variables
        self.key = f"<tmp{number}{''.join(variable.key for variable in sorted(variables))}>"

    def __repr__(self) -> str:
        return f"tmp{self.number}"


def variables_in(*indices: Dim) -> frozenset[Variable]:
    """The loop variables that `indices` depend on."""
    found: set[Variable] = set()
    for atom in (atom for index in indices for atom in atoms(index)):
        if isinstance(atom, Variable):
            found.add(atom)
        elif isinstance(atom, Indirect):
            found |= atom.variables
    return frozenset(found)


def deepest(variables: Iterable[Variable]) -> Variable | None:
    return max(variables, key=lambda variable: variable.level, default=None)


def loops_over(shape: Shape, inside: Index = ()) -> tuple[Index, tuple[Variable, ...]]:
    """An index that runs over `shape` once `inside` is known, and its variables.

    An axis of size one needs no loop.
    """
    parent = deepest(variables_in(*inside))
    index: list[Dim] = []
    for extent in shape:
        if extent == 1:
            index.append(0)
        else:
            parent = Variable(parent, extent)
            index.append(parent.expr)
    return tuple(index), tuple(atom for atom in map(as_atom, index) if isinstance(atom, Variable))


def flatten_index(index: Index, shape: Shape) -> Dim:
    """The row-major position of `index`."""
    position: Dim = 0
    for component, size in zip(index, shape, strict=True):
        position = position * size + component
    return position


def steps_taken(variables: Sequence[Variable]) -> Dim:
    """How many steps a nest of loops has taken before the current one."""
    counters = tuple(loop.expr for loop in variables)
    return flatten_index(counters, tuple(loop.extent for loop in variables))


def unflatten_index(position: Dim, shape: Shape) -> Index:
    """The index whose row-major position is `position`."""
    index: list[Dim] = []
    for axis, size in enumerate(shape):
        steps = position // product(shape[axis + 1 :])
        is_outermost = all(outer == 1 for outer in shape[:axis])
        index.append(0 if size == 1 else steps if is_outermost else steps % size)
    return tuple(index)


def replace_axes(index: Index, axes: Sequence[int], components: Sequence[Dim]) -> Index:
    replacements = dict(zip(axes, components, strict=True))
    return tuple(replacements.get(axis, component) for axis, component in enumerate(index))
