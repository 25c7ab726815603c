"""The transforms of `np.fft`, and their frequencies."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from refimpl.composites.pairs import Pair
from refimpl.frontends.numpy.complex_tracer import Complex, part_dtype, strong_dtype, to_pair
from refimpl.frontends.numpy.deferring import prefer_numpy_for_fft
from refimpl.frontends.numpy.promotion import new_array, to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import present
from refimpl.frontends.numpy.tracer import COMPLEX_FUNCTIONS, FUNCTIONS, Namespace, Tracer
from refimpl.frontends.shared import fourier
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.op import require
from refimpl.tensor import Tensor

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _along_one_axis(
    is_inverse: bool,
    is_real: bool,
    recording: Recording,
    a: Any,
    n: Any = None,
    axis: Any = -1,
    norm: Any = None,
) -> Tracer:
    """`is_real` is said of the signal: the operand of a transform, or the result of an inverse."""
    require(norm in _OPPOSITE, f"there is no norm {norm!r}")
    dtype = np.result_type(strong_dtype(a), 1j)
    x = to_pair(recording, a, dtype)
    axis = normal_axis(axis, x.real.rank)
    size = present(recording, x.real.shape[axis])
    # The factors of the length choose the algorithm, so a size that varies must have a value.
    length = operator.index(
        n if n is not None else 2 * (size - 1) if is_real and is_inverse else size
    )
    require(length > 0, f"a transform cannot have {length} points")
    is_halved = is_real and length % 2 == 0
    prefer_numpy_for_fft(recording, x.real.type, axis, length // 2 if is_halved else length)
    factor = 1 / math.sqrt(length) if norm == "ortho" else 1 / length
    is_scaled = norm == "ortho" or (norm == "forward") != is_inverse
    if is_real and is_inverse:
        # The samples are interleaved last, and a step after that would be a pass of its own.
        return new_array(
            recording, fourier.irfft(x.scaled(factor) if is_scaled else x, axis, length), a
        )
    if is_real:
        signal: Tensor = to_tensor(recording, a, part_dtype(dtype))
        result: Pair = fourier.rfft(fourier.resized(signal, axis, length), axis)
    else:
        result = fourier.fft(x.map(fourier.resized, axis, length), axis, is_inverse)
    return Complex.of_pair(recording, result.scaled(factor) if is_scaled else result, a)


def _along_axes(
    is_inverse: bool,
    is_real: bool,
    usual_axes: Any,
    recording: Recording,
    a: Any,
    s: Any = None,
    axes: Any = ...,
    norm: Any = None,
) -> Any:
    """Only the last of the axes is that of a real transform."""
    axes = usual_axes if axes is ... else axes
    require(s is None or axes is not None, "`s` needs `axes`")
    axes = list(range(np.ndim(a)) if axes is None else axes)
    require(axes and (s is None or len(s) == len(axes)), "it needs axes, and a length for each")
    require(s is None or all(n is not None for n in s), "a length is None")
    a = Namespace(recording).asarray(a)
    lengths = [None] * len(axes) if s is None else list(s)
    for at, axis in enumerate(axes):
        is_default = s is None and not (is_real and is_inverse and at == len(axes) - 1)
        lengths[at] = a.shape[axis] if is_default or lengths[at] == -1 else lengths[at]
    order = range(len(axes))
    for at in order if is_real and is_inverse else reversed(order):
        is_last = at == len(axes) - 1
        a = _along_one_axis(
            is_inverse, is_real and is_last, recording, a, lengths[at], axes[at], norm
        )
    return a


def _hfft(recording: Recording, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    spectrum = Namespace(recording).asarray(a).conj()
    return _along_one_axis(True, True, recording, spectrum, n, axis, _OPPOSITE.get(norm, norm))


def _ihfft(recording: Recording, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    return _along_one_axis(False, True, recording, a, n, axis, _OPPOSITE.get(norm, norm)).conj()


def _frequencies(is_real: bool, recording: Recording, n: Any, d: Any = 1.0) -> Any:
    require(is_real or not isinstance(n, int) or n >= 0, "the number of points is negative")
    steps = Namespace(recording).arange(n // 2 + 1 if is_real else n)
    return (steps if is_real else np.where(steps < (n + 1) // 2, steps, steps - n)) * (
        1.0 / (n * d)
    )


_TRANSFORMS: dict[Any, Any] = {np.fft.hfft: _hfft, np.fft.ihfft: _ihfft}
for _name in "fft", "ifft", "rfft", "irfft":
    _kind = "i" in _name, "r" in _name
    _TRANSFORMS[getattr(np.fft, _name)] = partial(_along_one_axis, *_kind)
    _TRANSFORMS[getattr(np.fft, f"{_name}2")] = partial(_along_axes, *_kind, (-2, -1))
    _TRANSFORMS[getattr(np.fft, f"{_name}n")] = partial(_along_axes, *_kind, None)
FUNCTIONS |= _TRANSFORMS
COMPLEX_FUNCTIONS |= _TRANSFORMS
FUNCTIONS[np.fft.fftfreq] = partial(_frequencies, False)
FUNCTIONS[np.fft.rfftfreq] = partial(_frequencies, True)
