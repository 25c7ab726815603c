"""Stencils that update in place, and implicit sweeps."""

import math

import numpy as np

from tests.benchmarks.programs.registry import RNG, normal, program

# ---- In place


@program(lambda: (np.zeros((48, 48)), 100 * normal(48, 48), 1 / 47, 1.85, 1e-6))
def sor_poisson(phi, rho, h, omega, tol):
    nx, ny = phi.shape
    sweeps = 0
    while sweeps < 1000:
        largest = 0.0
        for i in range(1, nx - 1):
            for j in range(1, ny - 1):
                around = phi[i + 1, j] + phi[i - 1, j] + phi[i, j + 1] + phi[i, j - 1]
                delta = omega * (0.25 * (around + h**2 * rho[i, j]) - phi[i, j])
                phi[i, j] += delta
                largest = max(largest, abs(delta))
        sweeps += 1
        if largest < tol:
            break
    return sweeps


@program(lambda: (*RNG.uniform(1, 2, (2, 34, 34, 34)).astype(np.float32), 0.001, 6))
def red_black_smoother(u, f, h2, n_sweeps):
    nz, ny, nx = u.shape
    for _ in range(n_sweeps):
        for colour in range(2):
            for k in range(1, nz - 1):
                for j in range(1, ny - 1):
                    for i in range(1 + (j + k + colour) % 2, nx - 1, 2):
                        u[k, j, i] = (
                            u[k - 1, j, i]
                            + u[k + 1, j, i]
                            + u[k, j - 1, i]
                            + u[k, j + 1, i]
                            + u[k, j, i - 1]
                            + u[k, j, i + 1]
                            - h2 * f[k, j, i]
                        ) / 6


@program(lambda: (RNG.uniform(1, 2, (180, 200)), 400))
def fdtd_maxwell(eps, n_steps, courant=0.5):
    nx, ny = eps.shape
    Ez = np.zeros((nx, ny))
    Hx = np.zeros((nx, ny - 1))
    Hy = np.zeros((nx - 1, ny))
    probe = np.zeros(n_steps)
    for n in range(n_steps):
        Hx -= courant * (Ez[:, 1:] - Ez[:, :-1])
        Hy += courant * (Ez[1:, :] - Ez[:-1, :])
        curl = (Hy[1:, 1:-1] - Hy[:-1, 1:-1]) - (Hx[1:-1, 1:] - Hx[1:-1, :-1])
        Ez[1:-1, 1:-1] += courant / eps[1:-1, 1:-1] * curl
        Ez[nx // 2, ny // 2] += math.exp(-(((n - 40) / 12) ** 2))
        probe[n] = Ez[nx // 4, ny // 2]
    return Ez, probe


@program(lambda: (RNG.uniform(0.8, 1.2, (90, 110)), 30, 40, 0.1))
def eikonal_sweeps(slowness, src_i, src_j, h):
    n, m = slowness.shape
    T = np.full((n, m), 1e10)
    T[src_i, src_j] = 0.0

    def update(i, j):
        a = min(T[max(i - 1, 0), j], T[min(i + 1, n - 1), j])
        b = min(T[i, max(j - 1, 0)], T[i, min(j + 1, m - 1)])
        f = slowness[i, j] * h
        if abs(a - b) >= f:
            return min(a, b) + f
        return (a + b + math.sqrt(2 * f * f - (a - b) ** 2)) / 2

    for _ in range(2):
        for di, dj in ((1, 1), (-1, 1), (-1, -1), (1, -1)):
            i0, i1 = (0, n) if di > 0 else (n - 1, -1)
            j0, j1 = (0, m) if dj > 0 else (m - 1, -1)
            for i in range(i0, i1, di):
                for j in range(j0, j1, dj):
                    T[i, j] = min(T[i, j], update(i, j))
    return T


# ---- Implicit sweeps


def thomas(a, b, c, d):
    n = len(d)
    cp = np.empty(n)
    dp = np.empty(n)
    cp[0] = c[0] / b[0]
    dp[0] = d[0] / b[0]
    for i in range(1, n):
        denom = b[i] - a[i] * cp[i - 1]
        cp[i] = c[i] / denom
        dp[i] = (d[i] - a[i] * dp[i - 1]) / denom
    x = np.empty(n)
    x[-1] = dp[-1]
    for i in range(n - 2, -1, -1):
        x[i] = dp[i] - cp[i] * x[i + 1]
    return x


@program(lambda: (500, 300, 1e-4, 0.7))
def crank_nicolson(nx, nt, dt, kappa):
    x = np.linspace(0.0, 1.0, nx)
    r = kappa * dt / (2 * (x[1] - x[0]) ** 2)
    u = np.exp(-100 * (x - 0.4) ** 2)
    u[0] = u[-1] = 0.0
    off = -r * np.ones(nx - 2)
    diag = (1 + 2 * r) * np.ones(nx - 2)
    for _ in range(nt):
        rhs = r * u[:-2] + (1 - 2 * r) * u[1:-1] + r * u[2:]
        u[1:-1] = thomas(off, diag, off, rhs)
    return x, u


@program(lambda: (RNG.random((128, 128)), 0.8, 30))
def adi_heat(u, r, steps):
    def half_step(old, new):
        """Implicit along the first axis, explicit along the second."""
        n = old.shape[0]
        p = np.zeros(n)
        q = np.zeros(old.shape)
        q[0] = old[0]
        for i in range(1, n - 1):
            rhs = r * old[i, :-2] + (1 - 2 * r) * old[i, 1:-1] + r * old[i, 2:]
            beta = 1 + 2 * r - r * p[i - 1]
            p[i] = r / beta
            q[i, 1:-1] = (rhs + r * q[i - 1, 1:-1]) / beta
        for i in range(n - 2, 0, -1):
            new[i, 1:-1] = p[i] * new[i + 1, 1:-1] + q[i, 1:-1]

    half = u.copy()
    for _ in range(steps):
        half_step(u, half)
        half_step(half.T, u.T)


def ocean_columns(nz, ny, nx):
    temperature = np.linspace(20, 4, nz)[:, None, None] + normal(nz, ny, nx)
    diffusivity = RNG.uniform(1e-4, 1e-2, (nz, ny, nx))
    wet_levels = RNG.integers(0, nz + 1, (ny, nx), dtype=np.int32)
    return temperature, diffusivity, np.geomspace(2, 100, nz), wet_levels


@program(lambda: (*ocean_columns(40, 50, 60), 3600.0))
def vertical_mixing(temp, kappa, dz, wet_levels, dt):
    nz, ny, nx = temp.shape
    gamma = np.zeros(nz)
    for j in range(ny):
        for i in range(nx):
            depth = wet_levels[j, i]
            if depth < 2:
                continue
            column = temp[:, j, i]
            above = 0.0
            for k in range(depth):
                below = 0.0
                if k < depth - 1:
                    below = 2 * dt * kappa[k, j, i] / (dz[k] + dz[k + 1])
                beta = dz[k] + above + below
                column[k] *= dz[k]
                if k > 0:
                    beta -= above * gamma[k - 1]
                    column[k] += above * column[k - 1]
                column[k] /= beta
                gamma[k] = below / beta
                above = below
            for k in range(depth - 2, -1, -1):
                column[k] += gamma[k] * column[k + 1]
