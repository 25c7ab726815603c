"""Convolution by loops, recursive filters and complex spectra."""

import cmath
import math

import numpy as np

from tests.benchmarks.programs.registry import RNG, normal, program

# ---- Convolution


@program(lambda: (normal(40_000), np.hamming(63) * np.sinc(np.arange(-31, 32) / 4) / 4, 4))
def fir_decimate(x, taps, factor):
    y = np.zeros((len(x) + factor - 1) // factor)
    for m in range(len(y)):
        n = m * factor
        acc = 0
        for k in range(min(len(taps), n + 1)):
            acc += taps[k] * x[n - k]
        y[m] = acc
    return y


def clamp(value, low, high):
    return max(low, min(value, high))


@program(lambda: (RNG.integers(0, 256, (100, 120), np.uint8), np.outer(*[[1, 4, 6, 4, 1]] * 2)))
def blur_bytes(image, kernel):
    height, width = image.shape
    r = kernel.shape[0] // 2
    weight = kernel.sum()
    out = np.empty_like(image)
    for y in range(height):
        for x in range(width):
            total = 0
            for dy in range(-r, r + 1):
                for dx in range(-r, r + 1):
                    yy = clamp(y + dy, 0, height - 1)
                    xx = clamp(x + dx, 0, width - 1)
                    total += kernel[dy + r, dx + r] * image[yy, xx]
            out[y, x] = clamp((total + weight // 2) // weight, 0, 255)
    return out


@program(lambda: (RNG.random((4, 3, 48, 48), "f"), RNG.random((8, 3, 3, 3), "f"), 2, 1))
def conv_layer(x, weights, stride, pad):
    N, C, H, W = x.shape
    F, _, KH, KW = weights.shape
    padded = np.zeros((N, C, H + 2 * pad, W + 2 * pad), dtype=np.float32)
    padded[:, :, pad : pad + H, pad : pad + W] = x
    out_h = (H + 2 * pad - KH) // stride + 1
    out_w = (W + 2 * pad - KW) // stride + 1
    out = np.zeros((N, F, out_h, out_w), dtype=np.float32)
    for n in range(N):
        for f in range(F):
            for i in range(out_h):
                for j in range(out_w):
                    top, left = i * stride, j * stride
                    window = padded[n, :, top : top + KH, left : left + KW]
                    out[n, f, i, j] = np.sum(window * weights[f])
    return out


# ---- Recursive filters


def butterworth_sections(n_sections, cutoff):
    k = math.tan(math.pi * cutoff)
    rows = []
    for s in range(n_sections):
        d = 2 * math.sin(math.pi * (2 * s + 1) / (4 * n_sections))
        row = [k * k, 2 * k * k, k * k, 1 + d * k + k * k, 2 * (k * k - 1), 1 - d * k + k * k]
        rows.append(np.array(row) / row[3])
    return np.array(rows)


@program(lambda: (butterworth_sections(4, 0.1), normal(2, 12_000), np.zeros((2, 4, 2))))
def biquad_cascade(sos, x, state):
    y = np.empty_like(x)
    for ch in range(x.shape[0]):
        z = state[ch]
        for n in range(x.shape[1]):
            sample = x[ch, n]
            for s in range(len(sos)):
                b0, b1, b2, _, a1, a2 = sos[s]
                out = b0 * sample + z[s, 0]
                z[s, 0] = b1 * sample - a1 * out + z[s, 1]
                z[s, 1] = b2 * sample - a2 * out
                sample = out
            y[ch, n] = sample
    return y


@program(lambda: ((0.3 * normal(96_000)).astype(np.float32), 48_000, -12.0, 4.0))
def compressor(audio, sample_rate, threshold_db, ratio, attack=0.005, release=0.05):
    a_attack = math.exp(-1 / (attack * sample_rate))
    a_release = math.exp(-1 / (release * sample_rate))
    envelope = 0.0
    for i, sample in enumerate(audio):
        level = abs(float(sample))
        a = a_attack if level > envelope else a_release
        envelope = a * envelope + (1 - a) * level
        over = 20 * math.log10(max(envelope, 1e-9)) - threshold_db
        if over > 0:
            audio[i] *= 10 ** (-over * (1 - 1 / ratio) / 20)
    return envelope


def echo_recording(n):
    far = normal(n)
    return far, np.convolve(far, normal(24) * 0.8 ** np.arange(24))[:n] + 0.05 * normal(n)


@program(lambda: (*echo_recording(20_000), 32, 0.2))
def echo_canceller(far, near, order, mu):
    w = np.zeros(order)
    error = np.zeros(len(far))
    for n in range(order, len(far)):
        u = far[n - order + 1 : n + 1][::-1]
        error[n] = near[n] - np.dot(w, u)
        w += mu * error[n] * u / (np.dot(u, u) + 1e-6)
    return error, w


@program(lambda: (RNG.random((400, 500, 3), np.float32) + 1, 0.5, 3))
def recursive_blur(image, alpha, passes):
    out = image.copy()
    rows, cols = out.shape[:2]
    for _ in range(passes):
        for i in range(1, rows):
            out[i] += alpha * (out[i - 1] - out[i])
        for i in range(rows - 2, -1, -1):
            out[i] += alpha * (out[i + 1] - out[i])
        for j in range(1, cols):
            out[:, j] += alpha * (out[:, j - 1] - out[:, j])
        for j in range(cols - 2, -1, -1):
            out[:, j] += alpha * (out[:, j + 1] - out[:, j])
    return out


# ---- Complex spectra


@program(lambda: (normal(16_384) + 1j * normal(16_384),))
def radix2_fft(x):
    n = len(x)
    a = x.astype(np.complex128)
    j = 0
    for i in range(1, n):
        bit = n >> 1
        while j & bit:
            j ^= bit
            bit >>= 1
        j |= bit
        if i < j:
            a[i], a[j] = a[j], a[i]
    size = 2
    while size <= n:
        half = size // 2
        root = cmath.exp(-2j * math.pi / size)
        for start in range(0, n, size):
            w = 1.0 + 0.0j
            for k in range(start, start + half):
                t = w * a[k + half]
                a[k + half] = a[k] - t
                a[k] += t
                w *= root
        size *= 2
    return a


@program(lambda: (np.sort(RNG.uniform(0, 100, 1500)), normal(1500), np.linspace(0.01, 5, 1200)))
def uneven_spectrum(t, y, freqs):
    y = y - y.mean()
    power = np.zeros(len(freqs))
    phase = np.zeros(len(freqs))
    for k, f in enumerate(freqs):
        coefficient = np.sum(y * np.exp(-2j * np.pi * f * t)) / len(t)
        power[k] = coefficient.real**2 + coefficient.imag**2
        phase[k] = np.angle(coefficient)
    return power, phase, freqs[np.argmax(power)]


@program(lambda: (normal(6, 65_536), 256, 128))
def welch_coherence(x, nperseg, hop):
    n_channels, n_samples = x.shape
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(nperseg) / nperseg)
    csd = np.zeros((n_channels, n_channels, nperseg // 2 + 1), dtype=np.complex128)
    for start in range(0, n_samples - nperseg + 1, hop):
        spectra = np.fft.rfft(x[:, start : start + nperseg] * window)
        for i in range(n_channels):
            for j in range(n_channels):
                csd[i, j] += spectra[i] * np.conj(spectra[j])
    coherence = np.empty(csd.shape)
    for i in range(n_channels):
        for j in range(n_channels):
            coherence[i, j] = np.abs(csd[i, j]) ** 2 / (csd[i, i].real * csd[j, j].real)
    return csd, coherence
