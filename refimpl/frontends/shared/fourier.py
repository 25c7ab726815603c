"""Fourier transforms along an axis, of complex and of real signals. None of them normalises."""

import numpy as np

from refimpl.composites.fourier import Fft, roots_of_unity
from refimpl.composites.pairs import Pair
from refimpl.frontends.shared.shapes import concatenate, positions_along, take_slice
from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.ops.movement import Pad
from refimpl.ops.pointwise import Rem
from refimpl.tensor import Tensor, apply, broadcast, where


def resized(x: Tensor, axis: int, length: Dim) -> Tensor:
    """x cut, or padded with zeros, to `length` along `axis`."""
    if x.shape[axis] == length:
        return x
    x = take_slice(x, axis, 0, dims.minimum(length, x.shape[axis]))
    after = tuple(length - size if at == axis else 0 for at, size in enumerate(x.shape))
    if all(width == 0 for width in after):
        return x
    shape = (length if at == axis else size for at, size in enumerate(x.shape))
    return x.then(Pad((0,) * x.rank, after), x.scalar(0)).reshape(shape)


def fft(x: Pair, axis: int, is_inverse: bool = False) -> Pair:
    if is_inverse:
        return fft(x.swapped(), axis).swapped()
    builder = x.real.builder
    results = builder.emit_many(Fft(axis), [part.value for part in broadcast(*x.parts)])
    return Pair(*(Tensor(builder, value) for value in results))


def rfft(x: Tensor, axis: int) -> Pair:
    """The first n // 2 + 1 frequencies of a real signal. The others mirror them.

    The even and the odd samples go through one transform of half the length, as its two parts.
    """
    length = x.shape[axis]
    if not isinstance(length, int) or length % 2:
        spectrum = fft(Pair.of(x), axis).map(take_slice, axis, 0, length // 2 + 1)
        return Pair(spectrum.real, _zero_at_the_ends(spectrum.imag, axis, length))
    packed = fft(Pair(take_slice(x, axis, 0, None, 2), take_slice(x, axis, 1, None, 2)), axis)
    even, odd = packed.map(take_slice, axis, 0, 1).parts
    inner = _untangled(packed.map(take_slice, axis, 1, None), axis, length, -1).scaled(0.5)
    return _joined([Pair.of(even + odd), inner, Pair.of(even - odd)], axis)


def irfft(x: Pair, axis: int, length: Dim) -> Tensor:
    """The real signal of `length` samples whose first length // 2 + 1 frequencies are x."""
    x = x.map(resized, axis, length // 2 + 1)
    if not isinstance(length, int) or length % 2:
        # A frequency also stands for its mirror image, unless that is itself.
        x = Pair(x.real, _zero_at_the_ends(x.imag, axis, length))
        doubled = x.scaled(where(_is_own_mirror(x.real, axis, length), x.real.scalar(1), 2))
        return fft(doubled.map(resized, axis, length), axis, is_inverse=True).real
    first, last = take_slice(x.real, axis, 0, 1), take_slice(x.real, axis, -1, None)
    inner = _untangled(x.map(take_slice, axis, 1, -1), axis, length, 1)
    packed = fft(_joined([Pair(first + last, first - last), inner], axis), axis, is_inverse=True)
    before, after = x.real.shape[:axis], x.real.shape[axis + 1 :]
    samples = packed.map(Tensor.reshape, (*before, length // 2, 1, *after))
    return concatenate(samples.parts, axis + 1).reshape((*before, length, *after))


def _untangled(x: Pair, axis: int, length: int, sign: int) -> Pair:
    """The radix-2 step between a real signal's spectrum and that of its samples packed in pairs.

    x holds frequencies 1 to length / 2 - 1 of one of them. `sign` is that of the exponent.
    """
    mirrored = x.map(take_slice, axis, None, None, -1).conjugate()
    twiddles = sign * 1j * roots_of_unity(-sign * np.arange(1, length // 2), length)
    along_axis = twiddles.reshape(len(twiddles), *[1] * (x.real.rank - 1 - axis))
    return (x + mirrored) + (x - mirrored) * x.constant(along_axis)


def _joined(pieces: list[Pair], axis: int) -> Pair:
    """Both parts go into one array, so that one kernel computes them from the same loads."""
    both = concatenate([x.real for x in pieces] + [x.imag for x in pieces], axis)
    half = both.shape[axis] // 2
    return Pair(take_slice(both, axis, 0, half), take_slice(both, axis, half, None))


def _is_own_mirror(x: Tensor, axis: int, length: Dim) -> Tensor:
    return apply(Rem(), positions_along(x, axis) * 2, length).equals(0)


def _zero_at_the_ends(imag: Tensor, axis: int, length: Dim) -> Tensor:
    """A frequency of a real signal that is its own mirror image is real."""
    return where(_is_own_mirror(imag, axis, length), 0, imag)
