"""Symbolic sizes as ONNX arithmetic on the shapes of the inputs."""

import copy
from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby

from refimpl.backends.onnx.draft import Draft, Term
from refimpl.ir import dims
from refimpl.ir.dims import Apply, Atom, Dim
from refimpl.ir.types import INT64, TensorType

_ONE_SIZE = TensorType(INT64, (1,))


class SizeWriter:
    """Computes each size once, in the main graph, as a vector of one element."""

    def __init__(self, main: Draft) -> None:
        self._draft = main
        #: The sizes that depend on data.
        self.bound: dict[Dim, Term] = {}
        self._shapes = {term.type.shape: term for term in reversed(main.inputs)}
        self._axes: dict[Dim, tuple[Term, int]] = {
            size: (term, axis)
            for term in reversed(main.inputs)
            for axis, size in enumerate(term.type.shape)
        }

    def within(self, region: Draft) -> "SizeWriter":
        """For a region that binds sizes, which the main graph cannot see."""
        inner = copy.copy(self)
        inner._draft, inner.bound = region, dict(self.bound)
        return inner

    def vector(self, sizes: Sequence[Dim]) -> Term:
        pieces: list[Term] = []
        for is_fixed, group in groupby(sizes, lambda size: isinstance(size, int)):
            run = list(group)
            pieces += [self._draft.integers(run)] if is_fixed else map(self._size, run)
        if len(pieces) <= 1:
            return pieces[0] if pieces else self._draft.integers([])
        if tuple(sizes) in self._shapes:
            return self._shape_of(self._shapes[tuple(sizes)])
        return self._draft.emit("Concat", TensorType(INT64, (len(sizes),)), *pieces, axis=0)

    def scalar(self, size: Dim) -> Term:
        if isinstance(size, int):
            return self._draft.constant(INT64.type(size))
        return self._draft.emit_along("Squeeze", TensorType(INT64, ()), self._size(size), [0])

    def _shape_of(self, x: Term) -> Term:
        return self._draft.emit("Shape", TensorType(INT64, (x.type.rank,)), x)

    def _op(self, op_type: str, left: Term, right: Term) -> Term:
        return self._draft.emit(op_type, _ONE_SIZE, left, right)

    def _size(self, size: Dim) -> Term:
        if isinstance(size, int):
            return self._draft.integers([size])
        if size in self.bound:
            return self.bound[size]
        if size in self._axes:
            x, axis = self._axes[size]
            return self._op("Gather", self._shape_of(x), self._size(axis))
        return reduce(partial(self._op, "Add"), (self._product(*it) for it in dims.terms(size)))

    def _product(self, atoms: Sequence[Atom], coefficient: int) -> Term:
        factors = [self._atom(atom) for atom in atoms]
        if coefficient != 1 or not factors:
            factors.append(self._size(coefficient))
        return reduce(partial(self._op, "Mul"), factors)

    def _atom(self, atom: Atom) -> Term:
        if not isinstance(atom, Apply):
            return self._size(atom.expr)
        if not atom.divides:
            return self._op(atom.function.title(), self._size(atom.left), self._size(atom.right))
        if dims.never_negative(atom.right - 1):
            return self._divide(atom.function, atom.left, atom.right)
        # Division by zero gives zero: divide by one instead, and multiply by zero.
        is_nonzero = dims.minimum(dims.maximum(atom.right, -atom.right), 1)
        result = self._divide(atom.function, atom.left, atom.right + 1 - is_nonzero, atom.right)
        return self._op("Mul", result, self._size(is_nonzero))

    def _divide(self, function: str, left: Dim, right: Dim, sign: Dim = 1) -> Term:
        """`left // right` or `left % right`, where `right` is not zero and has the sign given."""
        dividend, divisor = self._size(left), self._size(right)
        if function == "%":
            return self._op("Mod", dividend, divisor)
        if not (dims.never_negative(left) and dims.never_negative(sign)):  # Div truncates
            dividend = self._op("Sub", dividend, self._op("Mod", dividend, divisor))
        return self._op("Div", dividend, divisor)
