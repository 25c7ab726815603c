"""Reshaping a kernel's loops: split where an index divides by a size, merge where none can tell.

`ordered_loops` tells the schedules which loops they must leave serial.
"""

from collections.abc import Iterator
from typing import Any

from fastpath.plan.indices import divisions, simplify, stride
from refimpl.ir.dims import Dim, Expr, as_atom, product, substitute
from refimpl.loops.indices import Variable, steps_taken
from refimpl.loops.instructions import Scan, Sort, Store
from refimpl.loops.kernel import Kernel
from refimpl.loops.protocol import WrapperHandler
from refimpl.loops.recorder import Recorder


def tidy_loops(kernel: Kernel) -> Kernel:
    """A kernel that does the same with the fewest divisions, and then with the fewest loops."""
    for find in _splits, _merges:
        while extents := next(find(kernel), None):
            kernel = _with_extents(kernel, extents)
    return kernel


def indices_of(kernel: Kernel) -> list[Dim]:
    return [index for instruction in kernel.instructions for index in instruction.indices]


def _splits(kernel: Kernel) -> Iterator[dict[Variable, tuple[Dim, ...]]]:
    in_one_piece = {instruction.loops[0] for instruction in kernel.all(Scan, Sort)}
    for atom in (atom for index in indices_of(kernel) for atom in divisions(index)):
        variable = as_atom(atom.left)
        if isinstance(variable, Variable) and variable not in in_one_piece:
            outer = variable.extent // atom.right
            if outer * atom.right == variable.extent and outer != 1:
                yield {variable: (outer, atom.right)}


def _merges(kernel: Kernel) -> Iterator[dict[Variable, tuple[Dim, ...]]]:
    nests = [kernel.variables, *(instruction.loops for instruction in kernel.instructions)]
    for inner in kernel.all_variables:
        outer = inner.parent
        if outer is None or any((outer in nest) != (inner in nest) for nest in nests):
            continue
        as_one = {outer: 0, inner: outer.expr * inner.extent + inner.expr}
        alone = sum(variable.parent == outer for variable in kernel.all_variables) == 1
        if alone and all(substitute(index, as_one) == index for index in indices_of(kernel)):
            yield {outer: (), inner: (product([outer.extent, inner.extent]),)}


def _with_extents(kernel: Kernel, extents: dict[Variable, tuple[Dim, ...]]) -> Kernel:
    """`kernel` with each variable in `extents` replaced by a nest of loops, which may be empty."""
    loops: dict[Variable, tuple[Variable, ...]] = {}
    innermost: dict[Variable | None, Variable | None] = {None: None}
    for old in kernel.all_variables:
        parent, loops[old] = innermost[old.parent], ()
        for extent in extents.get(old, [old.extent]):
            parent = Variable(parent, extent)
            loops[old] += (parent,)
        innermost[old] = parent
    recorder = _Renamer(loops)
    kernel.replay(recorder)
    return recorder.inner.finish(recorder.rename(kernel.variables), kernel.buffers)


class _Renamer(WrapperHandler):
    """A handler that records each call again, in terms of the new loops."""

    def __init__(self, loops: dict[Variable, tuple[Variable, ...]]) -> None:
        super().__init__(Recorder())
        self.loops = loops
        self.steps = {old: steps_taken(new) for old, new in loops.items()}

    def rename(self, argument: Any) -> Any:
        match argument:
            case Expr():
                return simplify(substitute(argument, self.steps))
            case Variable():
                return self.loops[argument][0]
            case tuple():
                return tuple(new for old in argument for new in self.loops[old])
        return argument

    def default(self, name: str, *arguments: Any) -> Any:
        return super().default(name, *map(self.rename, arguments))


def ordered_loops(kernel: Kernel) -> set[Variable]:
    """The loops in which two steps may store to one element, as those over a scatter's indices."""
    combining = [store.index for store in kernel.all(Store) if store.combine]
    return {
        loop for loop in kernel.variables if not all(stride(index, loop) for index in combining)
    }
