"""Backends with one planted fault each, as functions from a graph to a callable."""

import os
import time

from numpy.lib.stride_tricks import as_strided

import refimpl
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import is_float
from refimpl.ops import along_axes, movement, pointwise
from refimpl.passes.decomposition import decompose
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor


class _Planting(Rewriter):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def node(self, node, inputs):
        if wrong := self.fault(node.op, *(Tensor(self.builder, it) for it in inputs)):
            return [wrong.value]
        op = map_regions(node, lambda region: _Planting(self.fault).rewrite(region))
        return self.builder.emit_many(op, inputs)


def planted(fault):
    """`fault(op, *operands)` gives a wrong result, or None."""
    return lambda graph: refimpl.Interpreter(_Planting(fault).rewrite(decompose(graph)))


def _maker(x):
    return getattr(x.builder.producers.get(x.value), "op", None)


@planted
def swaps_a_subtraction(op, *xs):
    return isinstance(op, pointwise.Sub) and xs[1] - xs[0]


@planted
def misfuses_mul_into_add(op, *xs):
    if isinstance(op, pointwise.Add) and isinstance(_maker(xs[0]), pointwise.Mul):
        return xs[0] - xs[1]
    return None


@planted
def drops_an_odd_tail(op, *xs):
    if not isinstance(op, along_axes.Reduce) or not op.axes:
        return None
    (x,), axis = xs, op.axes[-1]
    if not isinstance(size := x.shape[axis], int) or size % 2 == 0 or size == 1:
        return None
    sizes = (*x.shape[:axis], size - 1, *x.shape[axis + 1 :])
    return x.then(movement.Slice((0,) * x.rank, (1,) * x.rank, sizes)).then(op)


@planted
def loses_nan(op, *xs):
    if isinstance(op, pointwise.Max) and is_float(xs[0].dtype):
        return (xs[0] > xs[1]).then(pointwise.Select(), *xs)
    return None


def _on_a_subtraction(action):
    def backend(graph):
        if any(isinstance(node.op, pointwise.Sub) for node in graph.walk()):
            action(graph)
        return refimpl.Interpreter(graph)

    return backend


def _raise(graph):
    raise KeyError(f"no rule for node {len(graph.nodes)}")


raises = _on_a_subtraction(_raise)
crashes = _on_a_subtraction(lambda graph: os._exit(3))
hangs = _on_a_subtraction(lambda graph: time.sleep(600))


def forgets_an_axis(graph):
    program = refimpl.Interpreter(graph)
    if not any(isinstance(node.op, along_axes.Reduce) for node in graph.nodes):
        return program
    return lambda *arrays: map_leaves(lambda it: it[0], program(*arrays))


def _around(call):
    """`call(program, *arrays)` runs a correct program wrongly."""

    class Program(refimpl.Interpreter):
        def __call__(self, *arrays):
            return call(super().__call__, *arrays)

    return lambda graph: Program(graph)


@_around
def ignores_strides(program, *arrays):
    return program(*(as_strided(x, x.shape, x.copy().strides) for x in arrays))


@_around
def reads_past_the_end(program, *arrays):
    return program(*(x + 0 * as_strided(x, (x.size + 1,), (x.itemsize,))[-1] for x in arrays))


@_around
def reuses_an_input(program, *arrays):
    results = program(*arrays)
    for x in arrays[:1]:
        x[...] = x == 0
    return results


@_around
def overruns(program, *arrays):
    results = program(*arrays)
    for x in arrays[:1]:
        as_strided(x, (x.size + 1,), (x.itemsize,))[-1] = 0
    return results
