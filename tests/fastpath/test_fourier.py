"""Fourier transforms, against NumPy's."""

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.frontends.python.jitting import Jitted
from refimpl.frontends.python.target import Target
from refimpl.passes.decomposition import decompose
from refimpl.testing import assert_correct


def signal(*shape, dtype="c16"):
    z = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]
    return (z if np.dtype(dtype).kind == "c" else 4 * z.real).astype(dtype)


def assert_same(function, *args, jit=lambda f: Jitted(f, Target(), strict=True)):
    """To within a few roundings of the strongest element, in the same dtype and layout."""
    for found, expected in zip(jit(function)(*args), function(*args), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.flags.f_contiguous == expected.flags.f_contiguous
        tolerance = 16 * np.finfo(found.dtype).eps * abs(expected).max(initial=0)
        np.testing.assert_allclose(found, expected, 0, tolerance)


def all_four(z):
    n = z.shape[-1]
    return np.fft.fft(z), np.fft.ifft(z), np.fft.rfft(z.real), np.fft.irfft(z, n)


@pytest.mark.parametrize("length", [*range(1, 13), 30, 49, 127, 131, 143, 262, 512, 1000, 10007])
def test_every_kind_of_length(length):
    assert_same(all_four, signal(2, length))


@pytest.mark.parametrize("dtype", ["c8", "f4", "f8", "i2", "?"])
def test_dtypes(dtype):
    assert_same(all_four, signal(3, 12, dtype=dtype))


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_options(norm):
    def function(z):
        fft, x = np.fft, z.real
        return [
            *(f(z, n, 1, norm) for f in (fft.fft, fft.irfft, fft.hfft) for n in (None, 3, 16)),
            *(f(x, n, 0, norm) for f in (fft.ifft, fft.rfft, fft.ihfft) for n in (None, 6)),
            *(f(z, norm=norm) for f in (fft.fft2, fft.ifftn, fft.irfft2)),
            *(f(x, (4, -1), (2, 0), norm) for f in (fft.fftn, fft.rfftn, fft.irfftn)),
            fft.fftshift(fft.ifft2(z.T)),
            fft.fft(z[:0]),
        ]

    assert_same(function, signal(3, 6, 5))


def test_compiled():
    def function(x, cutoff):
        spectrum = np.fft.rfft(x) / (1 + (np.fft.rfftfreq(x.shape[1]) / cutoff) ** 2)
        return np.fft.irfft(spectrum), np.fft.fft(x, axis=0)

    jit = fastpath.jit(strict=True)
    assert_same(function, signal(11, 96, dtype="f8"), 0.1, jit=jit)
    assert_same(lambda z: [np.fft.fft(z)], signal(131, dtype="c8"), jit=jit)


def test_a_batch_may_vary_and_each_length_compiles():
    def function(z, spacing):
        rows = z.shape[0]
        return np.fft.fft(z), np.fft.fftfreq(rows, spacing), np.fft.rfftfreq(rows, spacing)

    jitted = Jitted(function, Target(), strict=True)
    for shape in (2, 8), (3, 8), (5, 8), (6, 8), (6, 9):
        assert_same(function, signal(*shape), 0.5, jit=lambda _: jitted)
    assert len(fastpath.explain(jitted).compiled) == 3


@pytest.mark.parametrize("length", [2**14, 16381])
def test_no_value_grows_with_the_square_of_the_length(length):
    graph = decompose(refimpl.trace(lambda x: abs(np.fft.fft(x)), np.ones(length)))
    assert max(value.type.size for node in graph.nodes for value in node.outputs) < 10 * length


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [64, 131, 1000])
def test_the_oracle_allows_any_fast_algorithm_and_no_fault(length, dtype):
    def spectrum(x):
        z = np.fft.fft(x)
        return z.real.copy(), z.imag.copy()

    def faulty(x):
        real, imag = spectrum(x)
        real[0, 5] += 1000 * np.finfo(dtype).eps * np.hypot(real, imag)[0].max()
        return real, imag

    tone = np.cos(np.arange(length) * (6 * np.pi / length))
    x = np.stack([signal(length, dtype="f8"), tone, np.ones(length), 0 * tone]).astype(dtype)
    graph = refimpl.trace(spectrum, x)
    assert_correct(graph, spectrum, x)
    assert_correct(graph, refimpl.Interpreter(graph), x)
    with pytest.raises(AssertionError):
        assert_correct(graph, faulty, x)
