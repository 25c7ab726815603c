"""The handler that defines what a kernel means.

Each loop variable is a NumPy grid along the axis of its nesting level, so a value is an array over
the loops it depends on, and a reduction is a reduction along axes. Arithmetic is that of the op
records, which the interpreter uses too.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refimpl.errors import BadIndexError
from refimpl.ir.dims import Atom, Dim, substitute
from refimpl.ir.op import OPS
from refimpl.ir.types import INT64, Array, DType, Sizes, is_float
from refimpl.loops.handlers import V
from refimpl.loops.indices import Indirect, Variable
from refimpl.loops.instructions import Buffer
from refimpl.loops.kernel import Kernel
from refimpl.loops.protocol import DefaultHandler, split_call

_TILE_ELEMENTS = 1 << 20


def evaluate_kernel(kernel: Kernel, buffers: Sequence[Array], sizes: Sizes) -> None:
    """Run `kernel` on flat arrays, a tile of its outer loops at a time."""
    steps = {loop: range(substitute(loop.extent, sizes)) for loop in kernel.all_variables}
    if not all(steps[variable] for variable in kernel.variables):
        return
    whole = {variable for instruction in kernel.instructions for variable in instruction.loops}
    tiles = [steps]
    while tiles:
        tile = tiles.pop()
        volumes = (math.prod(len(tile[loop]) for loop in leaf.nest) for leaf in tile)
        largest = max(volumes, default=1)
        divisible = [loop for loop in kernel.variables if loop not in whole and len(tile[loop]) > 1]
        if largest > _TILE_ELEMENTS and divisible:
            outer, half = divisible[0], len(tile[divisible[0]]) // 2
            tiles += [{**tile, outer: tile[outer][half:]}, {**tile, outer: tile[outer][:half]}]
        else:
            with np.errstate(all="ignore"):
                kernel.replay(EvaluatingHandler(buffers, sizes, tile))


class EvaluatingHandler(DefaultHandler):
    """Computes every step of one tile at once."""

    def __init__(self, buffers: Sequence[Array], sizes: Sizes, tile: dict[Variable, range]) -> None:
        self.buffers = buffers
        self.rank = 1 + max((variable.level for variable in tile), default=0)
        self.grids: dict[Atom, Any] = {**sizes}  # type: ignore[dict-item]
        for variable, steps in tile.items():
            shape = [len(steps) if axis == variable.level else 1 for axis in range(self.rank)]
            self.grids[variable] = np.arange(steps.start, steps.stop).reshape(shape)

    def constant(self, value: Any, dtype: DType) -> Array:
        return np.full((1,) * self.rank, value, dtype)

    def index_expr(self, index: Dim) -> Array:
        return self.constant(0, INT64) + substitute(index, self.grids)

    def load(self, buffer: Buffer, index: Dim, mask: Array | None = None) -> Array:
        positions, wanted = np.broadcast_arrays(self.index_expr(index), _or_true(mask))
        values = np.zeros(positions.shape, buffer.dtype)
        values[wanted] = self.buffers[buffer.number][self._inside(buffer, positions[wanted])]
        return values

    def store(self, buffer: Buffer, index: Dim, value: Array, combine: str | None = None) -> None:
        positions = self._spread(self._inside(buffer, self.index_expr(index)), *V.kernel.variables)
        positions, values = np.broadcast_arrays(positions, value)
        target = self.buffers[buffer.number]
        if combine is None:
            target[positions] = values
        else:
            target[:] = _op("scatter", 0, combine).evaluate(target, values, positions)

    def indirect_indexing(
        self, value: Array, size: Dim, mask: Any = None, check: bool = True, wrap_neg: bool = True
    ) -> Dim:
        extent = substitute(size, self.grids)
        value = np.where(_or_true(mask), value, 0)
        bad = ((value < -extent) | (value >= extent)) & _or_true(mask)
        assert check or not bad.any(), "an index that is not checked is out of range"
        assert wrap_neg or (value >= 0).all(), "an index that is not wrapped is negative"
        if bad.any():
            raise BadIndexError.of(value[bad][0], extent)
        atom = Indirect(len(self.grids))
        self.grids[atom] = np.where(value < 0, value + extent, value)
        return atom.expr

    def reduction(self, kind: str, variables: tuple[Variable, ...], value: Array) -> Array:
        axes = tuple(variable.level for variable in variables)
        return _op("reduce", kind, axes).evaluate(self._spread(value, *variables))

    def arg_reduction(self, kind: str, variables: tuple[Variable, ...], value: Array) -> Array:
        first, count, value = variables[0].level, len(variables), self._spread(value, *variables)
        before, after = value.shape[:first], value.shape[first + count :]
        rows = value.reshape(*before, -1, *[1] * (count - 1), *after)
        return _op("arg_reduce", kind, first).evaluate(rows)

    def dot(self, variables: tuple[Variable, ...], left: Array, right: Array) -> Array:
        wide = np.float64 if is_float(left.dtype) else left.dtype
        products = left.astype(wide) * right.astype(wide)
        return self.reduction("add", variables, products).astype(left.dtype)

    def scan(self, kind: str, variable: Variable, value: Array) -> Array:
        return _op("cumulate", kind, variable.level).evaluate(self._spread(value, variable))

    def sort(self, variable: Variable, value: Array) -> Array:
        return _op("argsort", variable.level).evaluate(self._spread(value, variable))

    def default(self, name: str, *arguments: Any) -> Array:
        op, operands = split_call(name, arguments)
        return op.evaluate(*np.broadcast_arrays(*operands))

    def _spread(self, value: Array, *variables: Variable) -> Array:
        """`value` with a full axis for each variable, even those it does not depend on."""
        return np.broadcast_arrays(value, *(self.grids[variable] for variable in variables))[0]

    def _inside(self, buffer: Buffer, positions: Array) -> Array:
        inside = (positions >= 0) & (positions < self.buffers[buffer.number].size)
        assert inside.all(), f"the kernel reaches outside {buffer}"
        return positions


def _op(name: str, *attributes: Any) -> Any:
    return OPS[name](*attributes)


def _or_true(mask: Array | None) -> Any:
    return True if mask is None else mask
