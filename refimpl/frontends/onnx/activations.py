"""The activations that recurrent layers and fused ops name in an attribute."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from refimpl.frontends.shared import arithmetic
from refimpl.ir.op import require
from refimpl.ops.transcendental import Expm1, Tanh
from refimpl.tensor import Tensor, maximum, minimum, where

Activation = Callable[[Tensor], Tensor]


def _softplus(x: Tensor) -> Tensor:
    return arithmetic.log_add_exp(x, x.scalar(0))


def _elu(alpha: float, x: Tensor) -> Tensor:
    return where(x < 0, alpha * x.then(Expm1()), x)


def _hard_sigmoid(alpha: float, beta: float, x: Tensor) -> Tensor:
    return minimum(maximum(alpha * x + beta, 0), 1)


#: Each function, with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: maximum(x, 0), ()),
    "tanh": (lambda x: x.then(Tanh()), ()),
    "sigmoid": (arithmetic.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (_softplus, ()),
    "hardswish": (lambda x: x * _hard_sigmoid(1 / 6, 0.5, x), ()),
    "leakyrelu": (lambda alpha, x: where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: where(x > alpha, x, 0), (1,)),
    "elu": (_elu, (1,)),
    "selu": (lambda alpha, gamma, x: gamma * _elu(alpha, x), (1.67326319, 1.05070102)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1, 0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * (beta * x).then(Tanh()), (1, 1)),
    "parametricsoftplus": (lambda alpha, beta, x: alpha * _softplus(beta * x), (1, 1)),
    "hardsigmoid": (_hard_sigmoid, (0.2, 0.5)),
    "clip": (lambda low, high, x: minimum(maximum(x, low), high), (-float("inf"), float("inf"))),
}


def _look_up(given: str | bytes) -> tuple[Callable[..., Tensor], tuple[float, ...]]:
    name = given.decode(errors="replace") if isinstance(given, bytes) else given
    require(name.lower() in _ACTIVATIONS, f"unknown activation {name!r}")
    return _ACTIVATIONS[name.lower()]


def activated(x: Tensor, name: str, *parameters: float | None) -> Tensor:
    """A parameter that is None, or left out, has its default."""
    function, defaults = _look_up(name)
    given = {at: value for at, value in enumerate(parameters) if value is not None}
    return function(*(given.get(at, default) for at, default in enumerate(defaults)), x)


def in_turn(names: Sequence[str | bytes], *parameters: Sequence[float]) -> Iterator[Activation]:
    """The alphas and the betas go, in order, to the functions that take one."""
    unused = [iter(parameter) for parameter in parameters]
    for function, defaults in map(_look_up, names):
        yield partial(function, *map(next, unused, defaults))
