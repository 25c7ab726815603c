"""Einstein summation, as a chain of matrix products."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from refimpl.frontends.shared import shapes
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import Check, require
from refimpl.ir.types import BOOL, INT64
from refimpl.ops.movement import Slice
from refimpl.tensor import Tensor, broadcast_shapes

#: A letter, or for an axis of the ellipsis, its distance from the ellipsis's end.
Label = str | int


@dataclass(frozen=True)
class _Term:
    """A tensor with a different label on each axis."""

    tensor: Tensor
    labels: Sequence[Label]

    def sizes(self, labels: Iterable[Label]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Iterable[Label]) -> Tensor:
        return self.tensor.transpose(map(self.labels.index, labels))

    def summed_to(self, needed: set[Label]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        total = self.tensor.reduce("add", axes).without_axes(axes) if axes else self.tensor
        return _Term(total, [label for label in self.labels if label in needed])


def einsum(equation: str, *tensors: Tensor) -> Tensor:
    """NumPy's `einsum`, on tensors of one dtype. Axes of size one broadcast."""
    if tensors and tensors[0].dtype == BOOL:
        return einsum(equation, *(tensor.astype(INT64) for tensor in tensors)).astype(BOOL)
    inputs, output = _parse(equation, [tensor.rank for tensor in tensors])
    terms = _broadcast([_diagonal(*pair) for pair in zip(tensors, inputs, strict=True)])
    result = terms.pop(0)
    while terms:
        # The term that shares most labels goes next, which puts off outer products.
        shared = [len({*result.labels} & {*term.labels}) for term in terms]
        other = terms.pop(shared.index(max(shared)))
        result = _contract(result, other, {*output, *(at for term in terms for at in term.labels)})
    return result.summed_to({*output}).ordered(output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == len(ranks), f"{equation!r} is not for {len(ranks)} operand(s)")
    inputs = [_labels(text, rank) for text, rank in zip(texts, ranks, strict=True)]
    counts = Counter(label for labels in inputs for label in labels)
    unnamed = sum(isinstance(label, int) for label in counts)
    if not arrow:
        once = (it for it, count in counts.items() if isinstance(it, str) and count == 1)
        right = "..." + "".join(sorted(once))
    output = _labels(right, len(right) + (unnamed - 3 if "..." in right else 0))
    is_subset = len({*output} & {*counts}) == len(output)
    require(is_subset, f"the result of {equation!r} repeats a label, or has a new one")
    return inputs, output


def _labels(text: str, rank: int) -> list[Label]:
    require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text), f"{text!r} is not a subscript")
    before, ellipsis, after = text.partition("...")
    unnamed = rank - len(before + after)
    require(unnamed >= 0 if ellipsis else unnamed == 0, f"{text!r} does not label {rank} axes")
    return [*before, *range(unnamed, 0, -1), *after]


def _diagonal(x: Tensor, labels: Sequence[Label]) -> _Term:
    """The elements whose positions agree wherever the labels do."""
    repeated = [label for label, count in Counter(labels).items() if count > 1]
    if not repeated:
        return _Term(x, labels)
    pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
    others = [axis for axis in range(x.rank) if axis not in pair]
    *rest, size, partner = (x := x.transpose(others + pair)).shape
    x.builder.emit_many(Check(size, "==", partner, f"the axes labelled {repeated[0]} differ"))
    flat = x.reshape((*rest, size * partner))
    if isinstance(size, int):
        diagonal = flat.then(Slice((0,) * flat.rank, (1,) * len(rest) + (size + 1,), (*rest, size)))
    else:  # a slice's step cannot be a symbol
        steps = shapes.positions_along(x, x.rank - 1).reshape((1,) * len(rest) + (size,))
        diagonal = shapes.take_along_axis(flat, steps * (size + 1), len(rest))
    return _diagonal(diagonal, [*(labels[axis] for axis in others), repeated[0]])


def _broadcast(terms: Sequence[_Term]) -> list[_Term]:
    """The terms with one size for each label."""
    sizes: dict[Label, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
    return [_Term(it.tensor.broadcast_to(sizes[at] for at in it.labels), it.labels) for it in terms]


def _contract(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    """The product of two terms, summed over the labels that are not `needed`."""
    a, b = a.summed_to(needed | {*b.labels}), b.summed_to(needed | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.ordered(batch + rows + inner), b.ordered(batch + inner + columns)
    left = left.reshape((*a.sizes(batch), product(a.sizes(rows)), product(a.sizes(inner))))
    right = right.reshape((*b.sizes(batch), product(b.sizes(inner)), product(b.sizes(columns))))
    result = shapes.matmul(left, right) if inner else left * right
    return _Term(result.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)
