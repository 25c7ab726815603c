"""A random graph under construction, which knows the value of each of its tensors."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from refimpl.errors import GraphError, InputError
from refimpl.fuzzing import data
from refimpl.fuzzing.conditioning import Shaker, is_informative, leaves_the_range
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, Symbol, atoms, substitute, symbol
from refimpl.ir.graph import Node, Value
from refimpl.ir.op import BindSize, require
from refimpl.ir.types import INT64, Array, DType, TensorType, is_float
from refimpl.tensor import Tensor, constant

Item = TypeVar("Item")
#: Adds a few nodes that read a tensor, or raises GraphError if the tensor does not suit it.
Step = Callable[["Draft", Tensor], Tensor]
#: Every step, with its weight in the draw.
STEPS: dict[Step, float] = {}

_SHAKEN_RUNS = 2
_DTYPE_WEIGHTS = {"float32": 16, "float64": 3, "float16": 3, "bfloat16": 2}


def step(weight: float) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS[function] = weight
        return function

    return register


class Draft:
    def __init__(self, seed: int, dtypes: Sequence[DType]) -> None:
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self._shaker = Shaker(self.numbers)
        # Each graph uses a few features, so that most avoid any one thing that a backend lacks.
        weights = [_DTYPE_WEIGHTS.get(dtype.name, 0.7) for dtype in dtypes]
        self.dtypes = self.random.choices(dtypes, weights, k=3)
        self.is_large = self.chance(0.1)
        self.most_elements = 150_000 if self.is_large else 6000
        self.special_share = self.pick(0, 0, 0, 0.02, 0.2)
        self.symbol_chance = self.pick(0, 0, 0.5)
        self.empty_chance = self.pick(*[0] * 15, 0.3)
        self._begin()
        self.sizes: dict[Symbol, int] = {}
        self.is_region = False

    def _begin(self) -> None:
        self.builder = Builder()
        #: The results of the steps that were kept.
        self.pool: list[Tensor] = []
        self.updates: dict[Value, Value] = {}
        #: The true array of each value, and then its array in each shaken run.
        self._runs: dict[Value, list[Array]] = {}
        self._evaluated = 0

    def region(self, *operands: Tensor) -> tuple[Draft, list[Tensor]]:
        """A draft for a region, and its inputs, which start from the values of `operands`."""
        inner = copy.copy(self)
        inner._begin()
        inner.is_region = True
        inner.pool = [inner._input(operand.type, self.array_of(operand)) for operand in operands]
        return inner, list(inner.pool)

    # Trying a step

    @np.errstate(all="ignore")
    def attempt(self, add: Step, x: Tensor) -> bool:
        """Add a step and keep its result, or leave the draft as it was."""
        built = {name: copy.copy(it) for name, it in vars(self.builder).items()}
        before = self._evaluated, dict(self.sizes), dict(self.updates)
        try:
            result = add(self, x)
            require(result.value is not x.value, "the step did nothing")
            value = self.array_of(result)
            may_say_nothing = self.empty_chance or self.chance(0.03)
            require(is_informative(value) or may_say_nothing, "the result says nothing")
        except (GraphError, InputError, OverflowError):  # the last: -1 beside an unsigned x
            vars(self.builder).update(built)
            self._evaluated, self.sizes, self.updates = before
            return False
        self.pool.append(result)
        return True

    def array_of(self, x: Tensor) -> Array:
        """Its true value. This evaluates the new nodes, and raises if one is not worth testing."""
        for node in self.builder.nodes[self._evaluated :]:
            self._evaluate(node)
            self._evaluated += 1
        return self._runs[x.value][0]

    def _evaluate(self, node: Node) -> None:
        for output in node.outputs:
            require(
                self.elements_in(output.type.shape) <= 4 * self.most_elements, "it is too large"
            )
        true, *shaken = (
            [self._runs[operand][run] for operand in node.inputs] for run in range(1 + _SHAKEN_RUNS)
        )
        if not self.special_share:
            require(not leaves_the_range(node.op, true), "most targets give anything for this")
        results = [evaluate_node(node, true, self.sizes)]
        results += [self._shaker.evaluate(node, it, self.sizes) for it in shaken]
        for value, (array, *others) in zip(node.outputs, zip(*results, strict=True), strict=True):
            is_steady = all(self._shaker.is_steady(array, other) for other in others)
            require(is_steady, "rounding decides the result")
            self._runs[value] = [array, *others]
        if isinstance(node.op, BindSize):
            self.sizes[node.op.symbol] = int(true[0])

    def arguments(self) -> list[Array]:
        inputs = self.builder.inputs.values()
        return [self._runs[value][0] for value in inputs if value not in self.builder.state]

    # Choices

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *options: Item) -> Item:
        return self.random.choice(options)

    def one_of(self, *options: Callable[[], Tensor]) -> Tensor:
        """Only the chosen option adds its nodes."""
        return self.pick(*options)()

    def axis(self, x: Tensor) -> int:
        require(x.rank, "a scalar has no axis")
        return self.pick(x.rank - 1, *range(x.rank))

    def axes(self, x: Tensor) -> tuple[int, ...]:
        return tuple(sorted({self.axis(x) for _ in range(self.pick(1, 1, 1, 2, 3))}))

    def size(self) -> int:
        if self.chance(self.empty_chance):
            return 0
        return self.pick(*data.LONG_SIZES if self.is_large else data.SIZES)

    def shape(self) -> list[Dim]:
        """The shape of a new input, which must be made next: it binds the new symbols."""
        sizes = [self.size() for _ in range(self.pick(0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4))]
        if self.elements_in(sizes) > self.most_elements:
            return self.shape()
        return list(map(self.maybe_named, sizes))

    def maybe_named(self, size: int) -> Dim:
        if self.is_region or not self.chance(self.symbol_chance):
            return size
        dim = symbol(f"n{len(self.sizes)}")
        self.sizes |= {it: size for it in atoms(dim) if isinstance(it, Symbol)}
        return dim

    def value_of(self, dim: Dim) -> int:
        return substitute(dim, self.sizes)

    def elements_in(self, shape: Sequence[Dim]) -> int:
        """An empty axis counts as one, so that its neighbours cannot grow without bound."""
        return math.prod(max(self.value_of(size), 1) for size in shape)

    # Operands

    def operand(self, dtype: DType, shape: Sequence[Dim], scale: float = 1) -> Tensor:
        """A new tensor of random numbers."""
        special = self.pick(0, self.special_share)
        return self.filled(
            dtype,
            shape,
            lambda it: _scaled(data.random_array(self.numbers, dtype, it, special), scale),
        )

    def between(self, dtype: DType, shape: Sequence[Dim], low: float, high: float) -> Tensor:
        draw: Any = self.numbers.uniform if is_float(dtype) else self.numbers.integers
        return self.filled(dtype, shape, lambda it: draw(low, high, it))

    def indices(self, size: Dim, shape: Sequence[Dim]) -> Tensor:
        require(length := self.value_of(size), "there is nothing to index")
        return self.between(INT64, shape, self.pick(0, -length), length)

    def filled(
        self, dtype: DType, shape: Sequence[Dim], fill: Callable[[tuple[int, ...]], Any]
    ) -> Tensor:
        """A new input or constant. It repeats along any axis whose size no input can declare."""
        found = {node.op.size for node in self.builder.nodes if isinstance(node.op, BindSize)}

        def is_declarable(dim: Dim) -> bool:
            return not any(self.is_region or atom.expr in found for atom in atoms(dim))

        require(self.elements_in(shape) <= 4 * self.most_elements, "it is too large")
        stored = TensorType(dtype, [size if is_declarable(size) else 1 for size in shape])
        array = np.array(fill(stored.shape_at(self.sizes))).astype(dtype)
        is_fixed = all(isinstance(size, int) for size in stored.shape)
        if is_fixed and self.pool and (self.is_region or self.chance(0.45)):
            return constant(self.builder, array).broadcast_to(shape)
        return self._input(stored, array).broadcast_to(shape)

    def _input(self, tensor_type: TensorType, array: Array) -> Tensor:
        value = self.builder.input(f"x{len(self.builder.inputs)}", tensor_type)
        self._runs[value] = [array] * (1 + _SHAKEN_RUNS)
        return Tensor(self.builder, value)

    def state(self, like: Tensor) -> Tensor:
        require(all(isinstance(size, int) for size in like.shape), "state has a fixed shape")
        array = data.random_array(self.numbers, like.dtype, like.type.shape_at({}), 0)
        value = self.builder.state_input(f"state{len(self.builder.state)}", array)
        self._runs[value] = [array] * (1 + _SHAKEN_RUNS)
        return Tensor(self.builder, value)

    def partner(self, x: Tensor) -> Tensor:
        """A tensor of x's dtype that broadcasts to it: an earlier result, or a new one."""
        earlier = [
            tensor
            for tensor in self.pool
            if tensor is not x
            and tensor.rank == x.rank
            and all(ours in (1, theirs) for ours, theirs in zip(tensor.shape, x.shape, strict=True))
        ]
        if earlier and self.chance(0.55):
            return self.pick(*earlier).astype(x.dtype)
        thinned = [self.pick(1, size, size) for size in x.shape]
        return self.operand(x.dtype, self.pick(x.shape, thinned, thinned, x.shape[-1:], ()))

    def as_float(self, x: Tensor) -> Tensor:
        floats = [dtype for dtype in (x.dtype, *self.dtypes) if is_float(dtype)]
        require(floats, "this graph has no floats")
        return x.astype(floats[0])


def _scaled(array: Array, scale: float) -> Array:
    return array.astype(np.float64) * scale if is_float(array.dtype) and scale != 1 else array
