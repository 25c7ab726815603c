"""Complex tensors inside a program, as in a spectrogram or rotary positions. Each is a `Pair`."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from refimpl.composites.pairs import Pair, select
from refimpl.errors import UnsupportedError
from refimpl.frontends.shared import complex_functions, fourier
from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.frontends.shared.shapes import concatenate, normal_axes
from refimpl.frontends.torch.converters import CONVERTERS, Call, Converter, converts
from refimpl.ir.dims import product
from refimpl.ops.pointwise import Sqrt
from refimpl.ops.transcendental import Cos, Sin
from refimpl.tensor import Tensor, where

#: Ops that are linear in their one operand, so they treat its two parts alike.
_LINEAR = """
    alias clone _to_copy lift_fresh_copy detach view _unsafe_view unsqueeze squeeze.dim squeeze.dims
    expand permute repeat flip slice.Tensor select.int split_with_sizes unfold index.Tensor
    index_select neg sum.dim_IntList mean mean.dim
"""
_ONLY_COMPLEX = "view_as_complex view_as_real complex polar _conj _fft_c2c _fft_r2c _fft_c2r"
_RULES: dict[str, Converter] = {}


def complex_converter(name: str) -> Converter:
    """The converter for a call of this op that takes or gives a complex tensor."""
    if name not in _RULES:
        raise UnsupportedError("it is not supported on complex tensors. Use torch.view_as_real")
    return _RULES[name]


def _rule(names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        _RULES.update({f"aten.{name}": converter for name in names.split()})
        return converter

    return register


def _pair(call: Call, operand: Any) -> Pair:
    """A tensor or a number, real or complex, in the precision that the call computes in."""
    if isinstance(operand, Pair | complex):
        return Pair(call.promoted(operand.real), call.promoted(operand.imag))
    return Pair.of(call.promoted(operand))


def _by_parts(name: str, call: Call, z: Any, *options: Any) -> Any:
    parts = (z if isinstance(z, Pair) else Pair.of(z)).parts
    real, imag = (CONVERTERS[name](call, part, *options) for part in parts)
    if isinstance(real, list):
        return list(map(Pair, real, imag))
    if not call.node.meta["val"].is_complex():
        raise UnsupportedError("a complex tensor cannot be cast to a real one. Take its .real")
    return Pair(real, imag)


for _name in _LINEAR.split():
    _rule(_name)(partial(_by_parts, f"aten.{_name}"))


@_rule("cat")
def join(call: Call, tensors: list[Any], dim: int) -> Pair:
    reals, imags = zip(*(_pair(call, z).parts for z in tensors), strict=True)
    return Pair(*(CONVERTERS["aten.cat"](call, parts, dim) for parts in (reals, imags)))


@_rule("constant_pad_nd")
def pad(call: Call, z: Pair, widths: list[Any], value: Any) -> Pair:
    fills = zip(z.parts, (value.real, value.imag), strict=True)
    return Pair(*(CONVERTERS["aten.constant_pad_nd"](call, x, widths, fill) for x, fill in fills))


@_rule("view_as_complex")
def from_last_axis(call: Call, x: Tensor) -> Pair:
    return Pair(*(x.part(x.rank - 1, at, 1).reshape(x.shape[:-1]) for at in (0, 1)))


@_rule("view_as_real")
def to_last_axis(call: Call, z: Pair) -> Tensor:
    return concatenate([part.reshape((*part.shape, 1)) for part in z.parts], -1)


@_rule("complex")
def from_parts(call: Call, real: Tensor, imag: Tensor) -> Pair:
    return Pair(real, imag).map(Tensor.broadcast_to, call.shape)


@_rule("polar")
def from_polar(call: Call, size: Tensor, angle: Tensor) -> Pair:
    return Pair(angle.then(Cos()), angle.then(Sin())).scaled(size)


@_rule("abs")
def absolute(call: Call, z: Pair) -> Tensor:
    """Zero is set apart so that its gradient is 0, as PyTorch's is, and not NaN."""
    z = _pair(call, z)
    is_zero = complex_functions.is_zero(z)
    return where(is_zero, 0, complex_functions.absolute(select(is_zero, z.constant(1), z)))


@converts("angle")
@_rule("angle")
def argument(call: Call, z: Any) -> Tensor:
    if isinstance(z, Pair):
        return complex_functions.angle(_pair(call, z))
    x = call.promoted(z)
    return where(is_nan(x), x, where(x < 0, x.scalar(math.pi), 0))


def _sum(combine: Callable[[Pair, Pair], Pair], call: Call, x: Any, y: Any, alpha: Any) -> Pair:
    y = _pair(call, y) if alpha == 1 else _pair(call, y) * _pair(call, alpha)
    return combine(_pair(call, x), y)


_rule("_assert_tensor_metadata")(lambda *_: None)
_rule("_conj")(lambda call, z: z.conjugate())
_rule("reciprocal")(lambda call, z: complex_functions.reciprocal(_pair(call, z)))
_rule("add.Tensor add.Scalar")(partial(_sum, operator.add))
_rule("sub.Tensor sub.Scalar")(partial(_sum, operator.sub))
_rule("mul.Tensor mul.Scalar")(lambda call, x, y: _pair(call, x) * _pair(call, y))
_rule("div.Tensor div.Scalar")(
    lambda call, x, y: complex_functions.divide(_pair(call, x), _pair(call, y))
)


def _normalised(call: Call, mode: int, axes: tuple[int, ...], x: Tensor) -> Tensor:
    """Modes 1 and 2 divide by the root of the number of samples, and by that number."""
    if mode == 0:
        return x
    signal = call.example(0) if call.node.meta["val"].is_complex() else call.node.meta["val"]
    count = call.promoted(product(call.symbols.size_of(signal.shape[axis]) for axis in axes))
    return x / (count.then(Sqrt()) if mode == 1 else count)


def _along(z: Pair, axes: tuple[int, ...], is_inverse: bool = False) -> Pair:
    for axis in axes:
        z = fourier.fft(z, axis, is_inverse)
    return z


@_rule("_fft_c2c")
def fft(call: Call, z: Any, dims: list[int], mode: int, is_forward: bool) -> Pair:
    axes = normal_axes(dims, len(call.shape))
    return _along(_pair(call, z), axes, not is_forward).map(partial(_normalised, call, mode, axes))


@_rule("_fft_r2c")
def rfft(call: Call, x: Tensor, dims: list[int], mode: int, is_one_sided: bool) -> Pair:
    if not is_one_sided:
        return fft(call, x, dims, mode, True)
    axes = normal_axes(dims, x.rank)
    spectrum = _along(fourier.rfft(call.promoted(x), axes[-1]), axes[:-1])
    return spectrum.map(partial(_normalised, call, mode, axes))


@_rule("_fft_c2r")
def irfft(call: Call, z: Pair, dims: list[int], mode: int, length: Any) -> Tensor:
    axes = normal_axes(dims, len(call.shape))
    signal = fourier.irfft(_along(_pair(call, z), axes[:-1], True), axes[-1], length)
    return _normalised(call, mode, axes, signal)


# These have no calls on real tensors alone, so their rules are their converters too.
for _name in _ONLY_COMPLEX.split():
    converts(_name)(_RULES[f"aten.{_name}"])
