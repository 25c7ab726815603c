"""ONNX's recurrent layers. Each direction is one scan, after one product for all of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from refimpl.frontends.onnx.activations import Activation, in_turn
from refimpl.frontends.onnx.converters import Context, converts
from refimpl.frontends.onnx.indexing import checked_lengths
from refimpl.frontends.onnx.qlinear import dynamic_quantize_matmul
from refimpl.frontends.onnx.signatures import passed_on
from refimpl.frontends.shared.shapes import concatenate, matmul, positions_along, take_slice
from refimpl.ir.op import Check, require
from refimpl.ir.types import INT64
from refimpl.ops.sources import Iota
from refimpl.passes.regions import scan
from refimpl.tensor import Tensor, maximum, minimum, source, where

#: Multiplies rows by one direction's weights, given that direction's number.
Product = Callable[[Tensor, Tensor, int], Tensor]
_LSTM_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]


def _float_product(x: Tensor, weights: Tensor, _: int) -> Tensor:
    return matmul(x, weights)


def _parts(x: Tensor, count: int, axis: int) -> list[Tensor]:
    size = x.shape[axis] // count
    return [take_slice(x, axis, at * size, (at + 1) * size) for at in range(count)]


def _row(x: Tensor, number: int) -> Tensor:
    return take_slice(x, 0, number, number + 1).without_axes([0])


@dataclass(frozen=True)
class _Cell:
    """What one direction applies to its hidden state."""

    direction: int
    weights: Tensor  #: [hidden, gates * hidden]
    bias: Tensor
    functions: Sequence[Activation]
    clip: float | None
    product: Product

    def recur(self, hidden: Tensor) -> Tensor:
        return self.product(hidden, self.weights, self.direction) + self.bias

    def activate(self, which: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else minimum(maximum(x, -self.clip), self.clip)
        return self.functions[which](clipped)


def _layer(
    step: Callable[..., list[Tensor]],
    gates: int,
    default_activations: list[str],
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    products: tuple[Product, Product] = (_float_product, _float_product),
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    """Every hidden state, then the last states. `step(cell, inputs, *states)` gives the next."""
    senses = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}.get(direction, [])
    require(senses, f"unknown direction {direction!r}")
    x, w, r, bias, lengths = operands
    require(x.rank == w.rank == r.rank == 3, "X, W and R need rank 3")
    swap, size, count = [1, 0, 2] if layout else [0, 1, 2], r.shape[2], len(default_activations)
    for weight in w, r:
        for found, wanted in zip(weight.shape, (len(senses), gates * size), strict=False):
            x.builder.emit_many(Check(found, "==", wanted, f"{weight.type} has the wrong shape"))
    names = activations or default_activations * len(senses)
    functions = list(in_turn(names, activation_alpha, activation_beta))
    require(len(functions) >= count * len(senses), f"each direction needs {count} activation(s)")
    wide = x.widened().transpose(swap)
    zero, shape = wide.scalar(0), (len(senses), wide.shape[1], size)
    biases = (bias.widened() if bias else zero).broadcast_to((len(senses), 2 * gates * size))
    require(
        all(tensor.rank == 3 for tensor in filter(None, initial)), "an initial state needs rank 3"
    )
    states = [
        (tensor.widened().transpose(swap) if tensor else zero).broadcast_to(shape)
        for tensor in initial
    ]
    lengths = lengths and checked_lengths(lengths, wide.shape[0])
    runs = []
    for at, sense in enumerate(senses):
        input_bias, hidden_bias = _parts(_row(biases, at), 2, 0)
        forward, recurrent = (_row(tensor.widened(), at).transpose([1, 0]) for tensor in (w, r))
        cell = _Cell(at, recurrent, hidden_bias, functions[at * count :], clip, products[1])
        inputs = products[0](wide, forward, at) + input_bias
        first = [_row(state, at) for state in states]
        runs.append(_run(partial(step, cell), inputs, first, lengths, sense))
    *last, every = (
        concatenate([result.reshape((1, *result.shape)) for result in results], 0).astype(x.dtype)
        for results in zip(*runs, strict=True)
    )
    every = every.transpose([2, 1, 0, 3] if layout else [1, 0, 2, 3])
    return [every, *(tensor.transpose(swap) for tensor in last)]


def _run(
    step: Callable[..., list[Tensor]],
    inputs: Tensor,
    initial: list[Tensor],
    lengths: Tensor | None,
    sense: int,
) -> list[Tensor]:
    """The last states, then every hidden state. Past its length, a sequence keeps its state."""

    def body(*operands: Tensor) -> list[Tensor]:
        *old, row, time = operands
        new = step(row, *old)
        if lengths is None:
            return [*new, new[0]]
        is_live = time < lengths.reshape((row.shape[0], 1))
        return [*map(partial(where, is_live), new, old), where(is_live, new[0], 0)]

    def in_order(x: Tensor) -> Tensor:
        return x if sense > 0 else take_slice(x, 0, None, None, -1)

    times = source(inputs.builder, Iota(inputs.shape[0]))
    *last, every = scan(body, initial, [in_order(inputs), in_order(times)])
    if lengths is not None:  # an empty sequence has no last state
        last = [where(lengths.reshape((inputs.shape[1], 1)) > 0, tensor, 0) for tensor in last]
    return [*last, in_order(every)]


@converts("RNN")
def rnn(
    _: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    **options: Any,
) -> list[Tensor]:
    def step(cell: _Cell, inputs: Tensor, hidden: Tensor) -> list[Tensor]:
        return [cell.activate(0, inputs + cell.recur(hidden))]

    return _layer(step, 1, ["Tanh"], (x, w, r, bias, lengths), [initial], **options)


@converts("GRU")
def gru(
    _: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Tensor]:
    def step(cell: _Cell, inputs: Tensor, hidden: Tensor) -> list[Tensor]:
        fed, recalled = _parts(inputs, 3, 1), _parts(cell.recur(hidden), 3, 1)
        update, reset = (cell.activate(0, fed[gate] + recalled[gate]) for gate in (0, 1))
        if linear_before_reset:
            memory = reset * recalled[2]
        else:
            memory = (
                matmul(reset * hidden, _parts(cell.weights, 3, 1)[2]) + _parts(cell.bias, 3, 0)[2]
            )
        return [(1 - update) * cell.activate(1, fed[2] + memory) + update * hidden]

    return _layer(step, 3, ["Sigmoid", "Tanh"], (x, w, r, bias, lengths), [initial], **options)


@converts("LSTM")
def lstm(
    _: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Tensor]:
    operands, initial = (x, w, r, bias, lengths), [initial_hidden, initial_memory]
    step = _lstm_step(peepholes, input_forget)
    return _layer(step, 4, _LSTM_ACTIVATIONS, operands, initial, **options)


def _lstm_step(peepholes: Tensor | None, input_forget: int) -> Callable[..., list[Tensor]]:
    require(peepholes is None or peepholes.rank == 2, "the peepholes must be a matrix")

    def step(cell: _Cell, inputs: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        sums = _parts(inputs + cell.recur(hidden), 4, 1)  # input, output, forget, candidate

        def gate(which: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return cell.activate(0, sums[which])
            weight = _parts(_row(peepholes.widened(), cell.direction), 3, 0)[which]
            return cell.activate(0, sums[which] + weight * seen)

        admit = gate(0, memory)
        keep = 1 - admit if input_forget else gate(2, memory)
        memory = keep * memory + admit * cell.activate(1, sums[3])
        return [gate(1, memory) * cell.functions[2](memory), memory]

    return step


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    context: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_hidden: Tensor | None,
    initial_memory: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Tensor]:
    """The weights are transposed. x is quantised as a whole, and the hidden state at each step."""
    require(x.rank == w.rank == r.rank == 3, "X, W and R need rank 3")
    require(
        all(it.rank for it in (w_scale, w_zero, r_scale, r_zero)), "each direction needs a scale"
    )
    if lengths is not None:  # steps that no sequence reaches have no say in the range
        longest = lengths.astype(INT64).reduce("max", range(lengths.rank))
        x = where(positions_along(x, 0) < longest, x, 0)

    def product(scale: Tensor, zero: Tensor, rows: Tensor, weights: Tensor, at: int) -> Tensor:
        return dynamic_quantize_matmul(context, rows, weights, _row(scale, at), _row(zero, at))

    return _layer(
        _lstm_step(peepholes, input_forget),
        4,
        _LSTM_ACTIVATIONS,
        (x, w.transpose([0, 2, 1]), r.transpose([0, 2, 1]), bias, lengths),
        [initial_hidden, initial_memory],
        (partial(product, w_scale, w_zero), partial(product, r_scale, r_zero)),
        **passed_on(_layer, options),
    )
