"""Dynamic programming and checksums."""

import math

import numpy as np

from tests.benchmarks.programs.registry import RNG, normal, program

# ---- Dynamic programming


@program(lambda: (RNG.integers(5, 100, 120), RNG.integers(1, 500, 120), 2000))
def knapsack(weights, values, capacity):
    n = len(weights)
    best = np.zeros(capacity + 1, dtype=np.int64)
    take = np.zeros((n, capacity + 1), dtype=np.bool_)
    for i in range(n):
        for w in range(capacity, weights[i] - 1, -1):
            candidate = best[w - weights[i]] + values[i]
            if candidate > best[w]:
                best[w] = candidate
                take[i, w] = True
    chosen = []
    w = capacity
    for i in range(n - 1, -1, -1):
        if take[i, w]:
            chosen.append(i)
            w -= weights[i]
    return best[capacity], np.array(chosen[::-1])


@program(lambda: (RNG.integers(0, 4, 300, np.uint8), RNG.integers(0, 4, 400, np.uint8)))
def smith_waterman(query, target, match=2, mismatch=-3, gap_open=5, gap_extend=2):
    rows, cols = len(query) + 1, len(target) + 1
    H = np.zeros((rows, cols), dtype=np.int32)
    E = np.zeros((rows, cols), dtype=np.int32)
    F = np.zeros((rows, cols), dtype=np.int32)
    best = 0
    end = (0, 0)
    for i in range(1, rows):
        for j in range(1, cols):
            score = match if query[i - 1] == target[j - 1] else mismatch
            E[i, j] = max(E[i, j - 1] - gap_extend, H[i, j - 1] - gap_open)
            F[i, j] = max(F[i - 1, j] - gap_extend, H[i - 1, j] - gap_open)
            H[i, j] = max(0, H[i - 1, j - 1] + score, E[i, j], F[i, j])
            if H[i, j] > best:
                best = H[i, j]
                end = (i, j)
    return best, end[0], end[1]


@program(lambda: (normal(3000), RNG.dirichlet(np.ones(12), 12), np.linspace(-2, 2, 12), 0.5))
def viterbi(obs, transition, means, sigma):
    T, K = len(obs), len(means)
    log_A = np.log(transition)
    delta = np.empty((T, K))
    back = np.zeros((T, K), dtype=np.int32)
    delta[0] = -math.log(K) - 0.5 * ((obs[0] - means) / sigma) ** 2
    for t in range(1, T):
        for k in range(K):
            scores = delta[t - 1] + log_A[:, k]
            back[t, k] = np.argmax(scores)
            delta[t, k] = scores[back[t, k]] - 0.5 * ((obs[t] - means[k]) / sigma) ** 2
    path = np.empty(T, dtype=np.int32)
    path[-1] = delta[-1].argmax()
    for t in range(T - 2, -1, -1):
        path[t] = back[t + 1, path[t + 1]]
    return path, delta[-1].max()


@program(lambda: (normal(1500).cumsum(), normal(1450).cumsum(), 80, 1e6))
def time_warping(x, y, window, cutoff):
    n, m = len(x), len(y)
    window = max(window, abs(n - m))
    prev = np.full(m + 1, np.inf)
    curr = np.full(m + 1, np.inf)
    prev[0] = 0
    for i in range(1, n + 1):
        curr[:] = np.inf
        lo, hi = max(1, i - window), min(m, i + window)
        for j in range(lo, hi + 1):
            curr[j] = (x[i - 1] - y[j - 1]) ** 2 + min(prev[j], curr[j - 1], prev[j - 1])
        if curr[lo : hi + 1].min() > cutoff**2:
            return np.inf
        prev, curr = curr, prev
    return math.sqrt(prev[m])


# ---- Checksums


def make_crc_table():
    table = np.zeros(256, dtype=np.uint32)
    for n in range(256):
        c = n
        for _ in range(8):
            if c & 1:
                c = 0xEDB88320 ^ (c >> 1)
            else:
                c >>= 1
        table[n] = c
    return table


CRC_TABLE = make_crc_table()
MOD_ADLER = 65521


@program(lambda: (RNG.integers(0, 256, 200_000, np.uint8),))
def crc32(data):
    crc = np.uint32(0xFFFFFFFF)
    for byte in data:
        crc = CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


@program(lambda: (RNG.integers(0, 256, 500_000, np.uint8),))
def adler32(data):
    a, b = 1, 0
    pos = 0
    while pos < len(data):
        for byte in data[pos : pos + 5552]:
            a += int(byte)
            b += a
        a %= MOD_ADLER
        b %= MOD_ADLER
        pos += 5552
    return (b << 16) | a


@program(lambda: (RNG.integers(0, 256, (1500, 64), np.uint8), RNG.integers(16, 65, 1500)))
def frame_checksums(frames, lengths, poly=0x1021):
    out = np.empty(len(frames), dtype=np.uint16)
    for n, frame in enumerate(frames):
        crc = 0xFFFF
        for i in range(lengths[n]):
            crc ^= int(frame[i]) << 8
            for _ in range(8):
                crc = (crc << 1) ^ poly if crc & 0x8000 else crc << 1
                crc &= 0xFFFF
        out[n] = crc
    return out
