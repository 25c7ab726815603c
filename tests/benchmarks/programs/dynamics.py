"""N-body problems, and fluid solvers that iterate to a tolerance."""

import math

import numpy as np

from tests.benchmarks.programs.registry import RNG, normal, program

# ---- N-body


def accelerations(pos, mass, softening):
    n = len(mass)
    acc = np.zeros((n, 3))
    for i in range(n):
        ax = ay = az = 0.0
        for j in range(n):
            if i != j:
                dx = pos[j, 0] - pos[i, 0]
                dy = pos[j, 1] - pos[i, 1]
                dz = pos[j, 2] - pos[i, 2]
                inv_r3 = (dx**2 + dy**2 + dz**2 + softening**2) ** -1.5
                ax += mass[j] * dx * inv_r3
                ay += mass[j] * dy * inv_r3
                az += mass[j] * dz * inv_r3
        acc[i, 0] = ax
        acc[i, 1] = ay
        acc[i, 2] = az
    return acc


@program(lambda: (normal(100, 3), 0.3 * normal(100, 3), RNG.uniform(0.005, 0.015, 100), 0.01, 12))
def leapfrog_cluster(pos, vel, mass, dt, n_steps):
    acc = accelerations(pos, mass, 0.1)
    for _ in range(n_steps):
        vel += 0.5 * dt * acc
        pos += dt * vel
        acc = accelerations(pos, mass, 0.1)
        vel += 0.5 * dt * acc
    return 0.5 * np.sum(mass * np.sum(vel**2, axis=1))


def jittered_lattice(side, spacing):
    sites = np.indices((side, side, side)).reshape(3, -1).T
    return np.ascontiguousarray(spacing * (sites + 0.5) + 0.04 * normal(side**3, 3))


@program(lambda: (jittered_lattice(7, 1.15), 7 * 1.15, 2.5))
def lennard_jones(positions, box, cutoff):
    n = positions.shape[0]
    forces = np.zeros_like(positions)
    energy = 0
    for i in range(n - 1):
        for j in range(i + 1, n):
            rij = positions[i] - positions[j]
            rij -= box * np.rint(rij / box)
            r2 = np.dot(rij, rij)
            if r2 < cutoff * cutoff:
                sr6 = 1.0 / r2**3
                energy += 4 * (sr6 * sr6 - sr6)
                fij = 24 * (2 * sr6 * sr6 - sr6) / r2 * rij
                forces[i] += fij
                forces[j] -= fij
    return forces, energy


@program(lambda: (normal(400), normal(400), normal(400) / 40, 0.01, 10))
def point_vortices(x, y, gamma, dt, steps, core=0.2):
    def velocity(x, y):
        u = np.empty_like(x)
        v = np.empty_like(y)
        for i in range(x.size):
            dx = x[i] - x
            dy = y[i] - y
            w = gamma / (2 * np.pi * (dx * dx + dy * dy + core**2))
            u[i] = -np.sum(w * dy)
            v[i] = np.sum(w * dx)
        return u, v

    for _ in range(steps):
        u, v = velocity(x, y)
        u, v = velocity(x + 0.5 * dt * u, y + 0.5 * dt * v)
        x = x + dt * u
        y = y + dt * v
    return x, y


@program(lambda: (RNG.random((3000, 2)), 1 / 3000, 0.03))
def sph_density(pos, mass, h):
    n = len(pos)
    n_cells = int(1.0 / h)
    head = -np.ones((n_cells, n_cells), dtype=np.int64)
    link = np.empty(n, dtype=np.int64)
    for i in range(n):
        cx, cy = int(pos[i, 0] * n_cells), int(pos[i, 1] * n_cells)
        link[i] = head[cx, cy]
        head[cx, cy] = i
    rho = np.zeros(n)
    norm = 7 / (math.pi * h**2)
    for i in range(n):
        cx, cy = int(pos[i, 0] * n_cells), int(pos[i, 1] * n_cells)
        for a in range(max(cx - 1, 0), min(cx + 2, n_cells)):
            for b in range(max(cy - 1, 0), min(cy + 2, n_cells)):
                j = head[a, b]
                while j >= 0:
                    q = math.hypot(pos[i, 0] - pos[j, 0], pos[i, 1] - pos[j, 1]) / h
                    if q < 1:
                        rho[i] += mass * norm * (1 - q) ** 4 * (1 + 4 * q)
                    j = link[j]
    return rho


# ---- Fluids


def ddx(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)


def ddy(f, h):
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def neighbour_sum(f):
    return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]


def solve_pressure(p, b, h, tol):
    error = 1.0
    count = 0
    while error > tol and count < 500:
        pn = p.copy()
        p[1:-1, 1:-1] = 0.25 * (neighbour_sum(pn) - h * h * b)
        p[:, -1] = p[:, -2]
        p[:, 0] = p[:, 1]
        p[0, :] = p[1, :]
        p[-1, :] = 0
        error = np.max(np.abs(p - pn))
        count += 1
    return count


@program(lambda: (41, 60, 0.002, 0.1))
def cavity_projection(n, nt, dt, nu):
    h = 2 / (n - 1)
    u = np.zeros((n, n))
    v = np.zeros((n, n))
    p = np.zeros((n, n))
    u[-1, :] = 1.0
    iterations = 0
    for _ in range(nt):
        uc, vc = u[1:-1, 1:-1], v[1:-1, 1:-1]
        du = nu * (neighbour_sum(u) - 4 * uc) / h**2 - uc * ddx(u, h) - vc * ddy(u, h)
        dv = nu * (neighbour_sum(v) - 4 * vc) / h**2 - uc * ddx(v, h) - vc * ddy(v, h)
        uc += dt * du
        vc += dt * dv
        iterations += solve_pressure(p, (ddx(u, h) + ddy(v, h)) / dt, h, 1e-4)
        uc -= dt * ddx(p, h)
        vc -= dt * ddy(p, h)
    return u, v, p, iterations


@program(lambda: (21, 20.0, 1e-4))
def stream_vorticity(n, reynolds, tol):
    h = 1.0 / (n - 1)
    psi = np.zeros((n, n))
    w = np.zeros((n, n))
    residuals = []
    while True:
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                around = psi[i + 1, j] + psi[i - 1, j] + psi[i, j + 1] + psi[i, j - 1]
                psi[i, j] = 0.25 * (around + h * h * w[i, j])
        w[0, :] = -2 * psi[1, :] / h**2
        w[-1, :] = -2 * psi[-2, :] / h**2
        w[:, 0] = -2 * psi[:, 1] / h**2
        w[:, -1] = -2 * psi[:, -2] / h**2 - 2 / h
        total = 0
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                advection = (psi[i, j + 1] - psi[i, j - 1]) * (w[i + 1, j] - w[i - 1, j])
                advection -= (psi[i + 1, j] - psi[i - 1, j]) * (w[i, j + 1] - w[i, j - 1])
                around = w[i + 1, j] + w[i - 1, j] + w[i, j + 1] + w[i, j - 1]
                change = 0.25 * (around - 0.25 * reynolds * advection) - w[i, j]
                w[i, j] += 0.8 * change
                total += change**2
        residuals.append(math.sqrt(total) / n)
        if residuals[-1] < tol or len(residuals) >= 2000:
            break
    return psi, w, np.array(residuals)


CX = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
CY = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])
WEIGHTS = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)


def channel_with_block(nx, ny):
    solid = np.zeros((nx, ny), dtype=bool)
    solid[:, 0] = solid[:, -1] = True
    solid[3:6, 4:7] = True
    return solid


@program(lambda: (channel_with_block(16, 12), 1.0, 1e-4, 1e-3))
def lattice_boltzmann(solid, tau, force, tol):
    nx, ny = solid.shape
    f = np.ones((nx, ny, 9)) * WEIGHTS
    f_new = f.copy()
    speed = np.zeros((nx, ny))
    flux_old = 0.0
    for step in range(5000):
        for x in range(nx):
            for y in range(ny):
                if solid[x, y]:
                    continue
                rho = ux = uy = 0.0
                for q in range(9):
                    rho += f[x, y, q]
                    ux += CX[q] * f[x, y, q]
                    uy += CY[q] * f[x, y, q]
                ux = (ux + tau * force) / rho
                uy /= rho
                speed[x, y] = ux
                for q in range(9):
                    cu = 3 * (CX[q] * ux + CY[q] * uy)
                    feq = WEIGHTS[q] * rho * (1 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))
                    post = f[x, y, q] - (f[x, y, q] - feq) / tau
                    xn, yn = (x + CX[q]) % nx, (y + CY[q]) % ny
                    if solid[xn, yn]:
                        f_new[x, y, OPPOSITE[q]] = post
                    else:
                        f_new[xn, yn, q] = post
        f, f_new = f_new, f
        if step % 10 == 0:
            flux = speed.sum()
            if abs(flux - flux_old) < tol * abs(flux):
                return speed, step
            flux_old = flux
    return speed, -1
