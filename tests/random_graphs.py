"""Random graphs of every primitive, over odd and empty shapes and special values.

Sums inside a graph add small whole numbers, so every order gives the same bits, and the whole graph
can be held to exactness. Inexact ops come last, where each is judged on exact operands.
"""

import random
from dataclasses import dataclass, field

import numpy as np

from refimpl.errors import GraphError
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.arithmetic import is_nan, sign
from refimpl.ir import dims
from refimpl.ir.builder import Builder
from refimpl.ir.dims import product, substitute, symbol
from refimpl.ir.graph import Graph
from refimpl.ir.op import OPS
from refimpl.ir.types import BOOL, FLOAT32, FLOAT64, INT64, TensorType, is_float
from refimpl.ops import along_axes, indexed, movement, pointwise
from refimpl.ops.transcendental import Transcendental
from refimpl.tensor import Tensor, apply, constant, maximum, minimum, where
from tests.contract import EVERY_DTYPE, special_values

SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 17, 33, 64, 70]
EXACT = [it for it in OPS.values() if issubclass(it, pointwise.Pointwise) and not it.__match_args__]
BOUNDED = [it for it in EXACT if issubclass(it, Transcendental)]
EXACT = [it for it in EXACT if it not in BOUNDED and it is not pointwise.Select]
MAX_ELEMENTS = 40_000


@dataclass
class Case:
    """The graph returns (exact results, transcendental results, a sum or nothing)."""

    graph: Graph
    arrays: list = field(repr=False)


def random_case(seed):
    return _Generator(seed).case()


class _Generator:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.builder, self.arrays, self.sizes, self.pool = Builder(), [], {}, []

    def case(self):
        choice = self.random.choice
        dtype = choice([FLOAT32, FLOAT32, FLOAT32, FLOAT64, *EVERY_DTYPE.values()])
        self.pool.append(self.new_input(dtype, self.shape()))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_pointwise] * 5 + [self.step_reduce, self.step_matmul] * 2
        for _ in range(self.random.randint(2, 12)):
            try:
                result = choice(steps)(choice(self.pool[-2:] * 3 + self.pool))
            except GraphError:  # the op does not take this type
                continue
            if self.at(product(at_least_one(it) for it in result.shape)) <= MAX_ELEMENTS:
                self.pool.append(result)
        exact = [
            self.pool[-1],
            *self.random.sample(self.pool, min(len(self.pool), choice([0, 0, 2]))),
        ]
        last, bounded, sums = self.pool[-1], [], []
        last = last if is_float(last.dtype) else last.astype(FLOAT32)
        if self.random.random() < 0.3:
            record = choice(BOUNDED)
            bounded = [apply(record(), last, *[self.partner(last)] * (record.arity - 1))]
        elif self.random.random() < 0.3 and last.rank:
            terms, axes = where(abs(last) < 10, last, 0.3), self.axes(last)
            sums = [terms.reduce("add", axes), abs(terms).astype(FLOAT64).reduce("add", axes)]
        outputs = tuple([it.value for it in group] for group in (exact, bounded, sums))
        return Case(self.builder.finish(outputs), self.arrays)

    def at(self, dim):
        return substitute(dim, self.sizes)

    def shape(self):
        sizes = self.random.choices(SIZES, k=self.random.choice([0, 1, 2, 2, 2, 3, 3, 4]))
        if product(map(at_least_one, sizes)) > 6000:
            return self.shape()
        return [self.maybe_symbolic(size) for size in sizes]

    def maybe_symbolic(self, size):
        if self.random.random() < 0.75:
            return size
        dim = symbol(f"n{len(self.sizes)}")
        self.sizes[dim.terms[0][0][0]] = size
        self.new_input(BOOL, [dim])  # binds it
        return dim

    def array(self, dtype, shape):
        shape = tuple(map(self.at, shape))
        plain = (
            self.numbers.standard_normal(shape) * 3
            if is_float(dtype)
            else self.numbers.integers(-5, 6, shape)
        )
        special = self.numbers.choice(special_values(dtype), shape)
        rate = self.random.choice([0, 0.01, 0.4])
        return np.array(
            np.where(self.numbers.random(shape) < rate, special, np.array(plain).astype(dtype)),
            dtype,
        )

    def new_input(self, dtype, shape, array=None):
        array = self.array(dtype, shape) if array is None else array
        if all(isinstance(it, int) for it in shape) and self.pool and self.random.random() < 0.4:
            return constant(self.builder, array)
        self.arrays.append(array)
        return Tensor(
            self.builder, self.builder.input(f"x{len(self.arrays)}", TensorType(dtype, shape))
        )

    def partner(self, x):
        alike = [
            it
            for it in self.pool
            if it.rank == x.rank
            and all(a in (1, b) for a, b in zip(it.shape, x.shape, strict=True))
        ]
        if alike and self.random.random() < 0.6:
            return self.random.choice(alike).astype(x.dtype)
        return self.new_input(x.dtype, [self.random.choice([1, size, size]) for size in x.shape])

    def axis(self, x):
        return shapes.normal_axis(self.random.randrange(max(x.rank, 1)), x.rank)

    def axes(self, x):
        return {self.axis(x) for _ in range(self.random.choice([1, 1, 2, 3]))}

    def summable(self, x, kind="add"):
        if not is_float(x.dtype) or kind in ("max", "min", "set"):
            return x
        return sign(x) if kind == "mul" else minimum(maximum(x, -4), 4).then(pointwise.Rint())

    def kind(self):
        return self.random.choice(["add", "add", "mul", "max", "min"])

    def indices(self, size, shape):
        length = self.at(size)
        if not length:
            raise GraphError("nothing to index")
        return self.new_input(
            INT64,
            shape,
            np.array(self.numbers.integers(-length, length, list(map(self.at, shape)))),
        )

    def slices(self, x):
        bounds = [None, None, 0, 1, 2, -1, -3, 9]
        choice = self.random.choice
        return shapes.slice_op(
            x.shape,
            {
                at: slice(choice(bounds), choice(bounds), choice([1, 1, 1, 2, 3, 5, -1, -2]))
                for at in self.axes(x)
            },
        )

    def step_pointwise(self, x):
        record = self.random.choice(EXACT + [pointwise.Add, pointwise.Mul, pointwise.Sub] * 4)
        return apply(record(), x, *[self.partner(x)] * (record.arity - 1))

    def step_select(self, x):
        return where((x < self.partner(x)) | is_nan(x), self.partner(x), x)

    def step_cast(self, x):
        return x.astype(self.random.choice([FLOAT32] * 4 + list(EVERY_DTYPE.values())))

    def step_positions(self, x):
        return x + shapes.positions_along(x, self.axis(x)).astype(x.dtype)

    def step_transpose(self, x):
        return x.transpose(self.random.sample(range(x.rank), x.rank))

    def step_reshape(self, x):
        factors = []
        for size in x.shape:
            part = self.random.choice([it for it in (1, 2, 3, 4) if size % it == 0])
            factors += [size // part, part]
        self.random.choice([self.random.shuffle, len, len])(factors)
        cuts = sorted(self.random.choices(range(len(factors) + 1), k=self.random.randint(0, 3)))
        return x.reshape(
            product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)
        )

    def step_broadcast(self, x):
        shape = shapes.with_unit_axes(x.shape, self.random.randint(0, x.rank))
        return x.reshape(shape).broadcast_to(
            self.random.choice([2, 3, 9]) if it == 1 else it for it in shape
        )

    def step_slice(self, x):
        return x.then(self.slices(x))

    def step_update_slice(self, x):
        part = self.slices(x)
        update = self.step_pointwise(x.then(part)).astype(x.dtype)
        return x.then(indexed.UpdateSlice(part.starts, part.steps), update)

    def step_pad(self, x):
        before, after = (tuple(self.random.choices([0, 0, 1, 3], k=x.rank)) for _ in range(2))
        return x.then(movement.Pad(before, after), self.new_input(x.dtype, []))

    def step_concat(self, x):
        axis = self.axis(x)
        others = [self.partner(x).broadcast_to(x.shape), shapes.take_slice(x, axis, 1, None)]
        return shapes.concatenate([x, *others[: self.random.randint(1, 2)]], axis)

    def step_window(self, x):
        axis = self.axis(x)
        if self.at(x.shape[axis]) < 3:
            return x
        return x.then(movement.Window(axis, self.random.randint(1, 3)))

    def step_gather(self, x):
        axis, shape = self.axis(x), self.random.choice([[], [5], [2, 19]])
        count = self.random.randint(1, min(x.rank - axis, 2))
        return x.then(
            indexed.Gather(axis),
            *(self.indices(size, shape) for size in x.shape[axis : axis + count]),
        )

    def step_scatter(self, x):
        axis, kind = self.axis(x), self.random.choice(["set", self.kind()])
        indices = self.indices(x.shape[axis], [self.random.choice([1, 6])]).broadcast_to([6])
        shape = (*x.shape[:axis], 6, *x.shape[axis + 1 :])
        updates = self.new_input(
            x.dtype, [self.random.choice([1, it]) for it in shape]
        ).broadcast_to(shape)
        return x.then(indexed.Scatter(axis, kind), updates, indices)

    def step_reduce(self, x):
        kind = self.kind()
        result = self.summable(x, kind).reduce(kind, self.axes(x))
        return result if self.random.random() < 0.5 else maximum(x, result) - x

    def step_arg_reduce(self, x):
        axis = self.axis(x)
        return (
            x.then(along_axes.ArgReduce(self.random.choice(["max", "min"]), axis))
            if self.at(x.shape[axis])
            else x
        )

    def step_cumulate(self, x):
        kind = self.kind()
        return self.summable(x, kind).then(along_axes.Cumulate(kind, self.axis(x)))

    def step_argsort(self, x):
        return x.then(along_axes.Argsort(self.axis(x)))

    def step_matmul(self, x):
        depth, width = (
            x.shape[shapes.normal_axis(-1, x.rank)],
            self.maybe_symbolic(self.random.choice(SIZES)),
        )
        batch = list(x.shape[:-2]) if self.random.random() < 0.5 else []
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        if self.random.random() < 0.5:
            other = self.summable(self.new_input(x.dtype, [*batch, depth, width]))
        else:
            other = self.summable(self.new_input(x.dtype, [*batch, width, depth])).transpose(order)
        if self.at(product(map(at_least_one, (*x.shape, width)))) > 20 * MAX_ELEMENTS:
            return x
        return shapes.matmul(self.summable(x), other)


def at_least_one(size):
    """A size that counts an empty axis as one, so that its neighbours cannot grow without bound."""
    return dims.maximum(size, 1)
