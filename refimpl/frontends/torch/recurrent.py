"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, which PyTorch would unroll into one cell for each step.

Each direction of each layer is one scan, after one product for all of its inputs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from refimpl.composites.dense import Linear
from refimpl.errors import UnsupportedError
from refimpl.frontends.shared.shapes import concatenate
from refimpl.frontends.torch.checks import require_nonzero
from refimpl.frontends.torch.converters import CONVERTERS, Call, converts, op_name
from refimpl.passes.regions import scan
from refimpl.tensor import Tensor

#: From a step's projected input, its projected hidden state and its states, to the next states.
Cell = Callable[..., list[Tensor]]

_AS_LOOPS = {
    "aten.lstm.input": "register_lstm_while_loop_decomposition",
    "aten.gru.input": "register_gru_while_loop_decomposition",
}


def keeping_lengths(graph: torch.fx.Graph) -> ExitStack:
    """A scope for tracing `graph` again. Outside it, PyTorch fixes a dynamic number of steps."""
    from torch.export import _patches

    scope = ExitStack()
    for node in graph.nodes:
        if node.op == "call_function" and (as_loop := _AS_LOOPS.get(op_name(node.target))):
            is_batch_first = node.args[-1]
            shape = node.all_input_nodes[0].meta["val"].shape
            if not isinstance(shape[1 if is_batch_first else 0], int):
                scope.enter_context(getattr(_patches, as_loop)())
    return scope


def _activate(name: str, call: Call, x: Tensor) -> Tensor:
    return CONVERTERS[f"aten.{name}"](call, x)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[1] // count
    return [x.part(1, at * size, size) for at in range(count)]


def _elman(activation: str, call: Call, fed: Tensor, recalled: Tensor, _: Tensor) -> list[Tensor]:
    return [_activate(activation, call, fed + recalled)]


def _gru(call: Call, fed: Tensor, recalled: Tensor, hidden: Tensor) -> list[Tensor]:
    reset, update, _ = (_activate("sigmoid", call, gate) for gate in _gates(fed + recalled, 3))
    candidate = _activate("tanh", call, _gates(fed, 3)[2] + reset * _gates(recalled, 3)[2])
    return [(hidden - candidate) * update + candidate]


def _lstm(call: Call, fed: Tensor, recalled: Tensor, _: Tensor, memory: Tensor) -> list[Tensor]:
    names = "sigmoid", "sigmoid", "tanh", "sigmoid"
    admit, keep, candidate, show = (
        _activate(name, call, gate)
        for name, gate in zip(names, _gates(fed + recalled, 4), strict=True)
    )
    memory = keep * memory + admit * candidate
    return [show * _activate("tanh", call, memory), memory]


def _direction(
    cell: Cell, x: Tensor, states: list[Tensor], weights: list[Tensor], has_biases: bool
) -> list[Tensor]:
    """The last states, then every hidden state."""
    forward, recurrent, *rest = weights
    biases, projections = (rest[:2], rest[2:]) if has_biases else ([], rest)

    def step(*operands: Tensor) -> list[Tensor]:
        *old, fed = operands
        hidden, *others = cell(fed, old[0].then(Linear(), recurrent, *biases[1:]), *old)
        hidden = hidden.then(Linear(), *projections) if projections else hidden
        return [hidden, *others, hidden]

    return scan(step, states, [x.then(Linear(), forward, *biases[:1])])


def _layers(
    cell: Cell, call: Call, x: Tensor, initial: Any, weights: list[Tensor], *options: Any
) -> list[Tensor]:
    """The last layer's hidden states, then the last states of every layer and direction."""
    has_biases, depth, dropout, is_training, is_bidirectional, is_batch_first = options
    if dropout and is_training and depth > 1:
        raise UnsupportedError("dropout is random. Call model.eval() first")
    swap, directions = [1, 0, 2] if is_batch_first else [0, 1, 2], 1 + is_bidirectional
    x, share = x.widened().transpose(swap), len(weights) // (depth * directions)
    require_nonzero(call, x.shape[0], "a recurrent layer needs at least one step")
    initial = initial if isinstance(initial, list) else [initial]
    finals: list[list[Tensor]] = []
    for _ in range(depth):
        outputs = []
        for is_reversed in range(directions):
            at = len(finals)
            states = [state.widened().part(0, at, 1).without_axes([0]) for state in initial]
            own = [weight.widened() for weight in weights[at * share : (at + 1) * share]]
            steps = x.flipped(0) if is_reversed else x
            *last, every = _direction(partial(cell, call), steps, states, own, has_biases)
            finals.append([state.reshape((1, *state.shape)) for state in last])
            outputs.append(every.flipped(0) if is_reversed else every)
        x = concatenate(outputs, 2)
    return [x.transpose(swap), *(concatenate(states, 0) for states in zip(*finals, strict=True))]


converts("rnn_tanh.input")(partial(_layers, partial(_elman, "tanh")))
converts("rnn_relu.input")(partial(_layers, partial(_elman, "relu")))
converts("gru.input")(partial(_layers, _gru))
converts("lstm.input")(partial(_layers, _lstm))
