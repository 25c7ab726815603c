"""NumPy as people write it: loops over elements and slices, complex numbers, library calls."""

import math

import numpy as np
from scipy import ndimage, stats

from tests.benchmarks.programs.registry import RNG, normal, positive_definite, program

# ---- Loops over single elements


@program(lambda: (RNG.integers(0, 4, 400), RNG.integers(0, 4, 450)))
def edit_distance(a, b):
    cost = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    cost[:, 0], cost[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                cost[i, j] = cost[i - 1, j - 1]
            else:
                cost[i, j] = 1 + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[-1, -1]


@program(lambda: (normal(200_000), 0.1))
def moving_average(x, weight):
    out = np.empty_like(x)
    out[0] = x[0]
    for i in range(1, x.size):
        out[i] = weight * x[i] + (1 - weight) * out[i - 1]
    return out


@program(lambda: (RNG.integers(1, 10**6, 2000),))
def collatz_steps(starts):
    steps = np.zeros(len(starts), np.int64)
    for i, n in enumerate(starts):
        while n != 1:
            n = 3 * n + 1 if n & 1 else n >> 1
            steps[i] += 1
    return steps


@program(lambda: (normal(300, 3),))
def closest_pair(points):
    best = math.inf
    for i in range(points.shape[0]):
        for j in range(i):
            best = min(best, math.sqrt(((points[i] - points[j]) ** 2).sum()))
    return best


# ---- Loops over slices


@program(lambda: (np.triu(positive_definite(1000)), normal(1000)))
def back_substitution(upper, b):
    x = np.zeros(len(b))
    for i in range(len(b) - 1, -1, -1):
        x[i] = (b[i] - upper[i, i + 1 :] @ x[i + 1 :]) / upper[i, i]
    return x


@program(lambda: (positive_definite(300),))
def eliminate(a):
    for k in range(a.shape[0] - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@program(lambda: (normal(200_000), np.unique(RNG.integers(0, 200_000, 8000))))
def segment_ranges(values, edges):
    out = np.empty(edges.size - 1)
    for k in range(edges.size - 1):
        piece = values[edges[k] : edges[k + 1]]
        out[k] = piece.max() - piece.min()
    return out


@program(lambda: (normal(1000, 8, 64), normal(64, 64) / 16))
def recurrent_layer(x, w):
    h = np.zeros(x.shape[1:])
    for row in x:
        h = np.tanh(h @ w + row)
    return h


@program(lambda: (normal(256, 256), 200))
def wave(u, steps):
    before, energy = u.copy(), np.zeros(steps)
    for t in range(steps):
        after = 2 * u - before
        after[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        before, u = u, after
        energy[t] = (u**2).mean()
    return u, energy


@program(lambda: (positive_definite(300), normal(300)))
def conjugate_gradient(a, b, tolerance=1e-9):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    size = r @ r
    for _ in range(len(b)):
        ap = a @ p
        step = size / (p @ ap)
        x += step * p
        r -= step * ap
        before, size = size, r @ r
        if np.sqrt(size) < tolerance:
            break
        p = r + size / before * p
    return x


def lorenz(state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


@program(lambda: (normal(3), 0.001, 2000))
def runge_kutta(y, dt, steps):
    path = []
    for _ in range(steps):
        k1 = lorenz(y)
        k2 = lorenz(y + dt / 2 * k1)
        k3 = lorenz(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + lorenz(y + dt * k3))
        path.append(y)
    return np.array(path)


@program(lambda: (normal(20_000, 16), normal(8, 16)))
def kmeans_step(x, centres):
    labels = np.linalg.norm(x[:, None] - centres, axis=2).argmin(axis=1)
    return np.array([x[labels == k].mean(axis=0) for k in range(len(centres))]), labels


@program(lambda: (normal(2, 6, 512, 48), normal(3, 6, 48), 300))
def cached_attention(cache, qkv, position):  # a new position must not compile again
    cache[:, :, position] = qkv[1:]
    keys, values = cache[:, :, : position + 1]
    scores = np.einsum("hd,htd->ht", qkv[0], keys) / math.sqrt(qkv.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("ht,htd->hd", weights / weights.sum(-1, keepdims=True), values)


# ---- Complex numbers, and calls into libraries


@program(lambda: (np.linspace(-1.5, 1.5, 400), -0.4 + 0.6j))
def julia_set(axis, c):
    z = axis + 1j * axis[:, None]
    count = np.zeros(z.shape, int)
    for _ in range(20):
        alive = abs(z) < 2
        z[alive] = z[alive] ** 2 + c
        count += alive
    return count


@program(lambda: (normal(64, 4096), 0.1))
def low_pass(x, cutoff):
    spectrum = np.fft.rfft(x * np.hanning(x.shape[-1]))
    return np.fft.irfft(spectrum / (1 + (np.fft.rfftfreq(x.shape[-1]) / cutoff) ** 8))


@program(lambda: (normal(500, 2), np.eye(4) + np.eye(4, k=2), np.eye(2, 4)))
def kalman_filter(readings, move, see):
    x, p = np.zeros(4), np.eye(4)
    for z in readings:
        x, p = move @ x, move @ p @ move.T + 0.1 * np.eye(4)
        gain = p @ see.T @ np.linalg.inv(see @ p @ see.T + np.eye(2))
        x, p = x + gain @ (z - see @ x), p - gain @ see @ p
    return x, p


@program(lambda: (normal(20_000, 50),))
def explained_variance(x):
    x = np.asarray(x, dtype=float)
    spectrum = np.linalg.eigvalsh(np.cov((x - x.mean(0)) / x.std(0), rowvar=False))[::-1]
    return spectrum.cumsum() / spectrum.sum()


@program(lambda: (*RNG.uniform(50, 150, (2, 500_000)), RNG.uniform(0.1, 2, 500_000), 0.02, 0.3))
def option_price(spot, strike, years, rate, sigma):
    spread = sigma * np.sqrt(years)
    d = (np.log(spot / strike) + rate * years) / spread + spread / 2
    return spot * stats.norm.cdf(d) - strike * np.exp(-rate * years) * stats.norm.cdf(d - spread)


@program(lambda: (normal(512, 512), 2.0))
def sharpen(image, sigma):
    return np.clip(image + 1.5 * (image - ndimage.gaussian_filter(image, sigma)), 0, 1)


@program(lambda: (RNG.integers(0, 1000, 10**6), normal(10**6)))
def group_means(keys, values):
    groups, which = np.unique(keys, return_inverse=True)
    return groups, np.bincount(which, weights=values) / np.bincount(which)


@program(lambda: (np.full(20_000, 100.0), 0.3))
def monte_carlo(spot, sigma, steps=20):
    shocks = np.random.standard_normal((steps, len(spot)))
    paths = spot * np.exp(np.cumsum(sigma * shocks / np.sqrt(steps) - sigma**2 / 2 / steps, axis=0))
    return np.maximum(paths.mean(axis=0) - 100, 0).mean()


@program(lambda: (normal(5000, 32), RNG.integers(0, 10, 5000), normal(500, 32), 5))
def nearest_neighbours(known, labels, x, k):
    distances = (x**2).sum(1)[:, None] - 2 * x @ known.T + (known**2).sum(1)
    votes = labels[np.argpartition(distances, k, axis=1)[:, :k]]
    return (votes[..., None] == np.arange(10)).sum(1).argmax(1)
