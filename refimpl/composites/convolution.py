"""Convolution, as a matrix product with every window of the input."""

from collections.abc import Iterator

from refimpl.composites.composite import Composite
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import Check, require, require_kind
from refimpl.ir.types import NUMBERS, Shape, TensorType
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Pad, Slice, Window
from refimpl.ops.precision import require_precision
from refimpl.tensor import Tensor


class Conv(Composite):
    """x [batch, channels, *space] correlated with w [filters, channels / groups, *window].

    x is padded with zeros `before` and `after` each spatial axis. The filters of each of the
    `groups` see only that group's channels. `precision` is as for matmul.
    """

    strides: tuple[int, ...]
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    dilations: tuple[int, ...]
    groups: int
    precision: str = ""

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        require_kind(x, NUMBERS)
        require(x.dtype == w.dtype, f"operands differ in dtype, {x} and {w}")
        require(x.rank == w.rank >= 3, f"operands need one rank, at least 3, not {x} and {w}")
        for name in "strides", "before", "after", "dilations":
            count = x.rank - 2
            require(len(self.attributes[name]) == count, f"{name} needs {count} entries, for {x}")
        require(
            min(*self.strides, *self.dilations, self.groups) > 0,
            "strides, dilations and groups must be positive",
        )
        require_precision(self.precision, x)
        slacks = self._slacks(x.shape, w.shape)
        require(
            all(not isinstance(it, int) or it >= 0 for it in slacks), f"{w} does not fit in {x}"
        )
        places = (slack // stride + 1 for slack, stride in zip(slacks, self.strides, strict=True))
        return TensorType(x.dtype, (x.shape[0], w.shape[0], *places))

    def conditions(self, x: TensorType, w: TensorType) -> Iterator[Check]:
        channels = f"{x} lacks the channels for {self.groups} group(s) of {w}"
        yield Check(x.shape[1], "==", w.shape[1] * self.groups, channels)
        yield Check(
            w.shape[0] % self.groups, "==", 0, "the groups do not share the filters equally"
        )
        yield from (Check(0, "<=", it, "a padding is negative") for it in self.before + self.after)
        yield from (Check(1, "<=", it, "the window is empty") for it in w.shape[2:])
        for slack in self._slacks(x.shape, w.shape):
            yield Check(0, "<=", slack, f"{w} does not fit in {x}")

    def _spans(self, w: Shape) -> list[Dim]:
        return [(size - 1) * step + 1 for size, step in zip(w[2:], self.dilations, strict=True)]

    def _slacks(self, x: Shape, w: Shape) -> list[Dim]:
        """How far the window can move along each axis."""
        axes = zip(self.before, x[2:], self.after, self._spans(w), strict=True)
        return [before + size + after - span for before, size, after, span in axes]

    def decompose(self, x: Tensor, w: Tensor) -> Tensor:
        batch, filters, *places = shape = self.infer(x.type, w.type).shape
        space, depth = len(places), product(w.shape[1:])
        if any(it != 0 for it in self.before + self.after):
            x = x.then(Pad((0, 0, *self.before), (0, 0, *self.after)), x.scalar(0))
        for axis, span in enumerate(self._spans(w.shape), 2):
            x = x.then(Window(axis, span))
        steps = (1, 1, *self.strides, *self.dilations)
        windows = x.then(Slice((0,) * x.rank, steps, (*x.shape[:2], *places, *w.shape[2:])))
        columns = windows.transpose([0, 1, *range(2 + space, x.rank), *range(2, 2 + space)])
        columns = columns.reshape([batch, self.groups, depth, product(places)])
        rows = w.reshape([self.groups, filters // self.groups, depth])
        rows = rows.broadcast_to([batch, *rows.shape])
        return rows.then(Matmul(self.precision), columns).reshape(shape)
