"""Dense factorisations and solvers by rows and columns, and sparse products."""

import math

import numpy as np

from tests.benchmarks.programs.registry import RNG, normal, positive_definite, program

# ---- Dense


@program(lambda: (positive_definite(140),))
def cholesky_by_rows(A):
    n = A.shape[0]
    L = np.zeros_like(A)
    for i in range(n):
        for j in range(i + 1):
            s = 0
            for k in range(j):
                s += L[i, k] * L[j, k]
            if i == j:
                if A[i, i] <= s:
                    raise ValueError("matrix is not positive definite")
                L[i, j] = math.sqrt(A[i, i] - s)
            else:
                L[i, j] = (A[i, j] - s) / L[j, j]
    return L


@program(lambda: (RNG.permutation(positive_definite(220)), normal(220)))
def solve_with_pivoting(A, b):
    A = A.copy()
    x = b.copy()
    n = len(b)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(A[k:, k]))
        if p != k:
            row = A[k].copy()
            A[k] = A[p]
            A[p] = row
            x[k], x[p] = x[p], x[k]
        for i in range(k + 1, n):
            factor = A[i, k] / A[k, k]
            A[i, k:] -= factor * A[k, k:]
            x[i] -= factor * x[k]
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            x[i] -= A[i, j] * x[j]
        x[i] /= A[i, i]
    return x


def reflector(x):
    v = x.copy()
    v[0] += math.copysign(np.linalg.norm(x), x[0])
    return v / np.linalg.norm(v)


@program(lambda: (normal(400, 160),))
def householder_qr(A):
    m, n = A.shape
    R = A.copy()
    Q = np.eye(m)
    for k in range(n):
        v = reflector(R[k:, k])
        R[k:, k:] -= 2.0 * np.outer(v, v @ R[k:, k:])
        Q[:, k:] -= 2.0 * np.outer(Q[:, k:] @ v, v)
    return Q[:, :n], np.triu(R[:n])


@program(lambda: (normal(500, 150),))
def modified_gram_schmidt(A):
    n = A.shape[1]
    Q = A.copy()
    R = np.zeros((n, n))
    for j in range(n):
        R[j, j] = np.sqrt(np.sum(Q[:, j] ** 2))
        Q[:, j] /= R[j, j]
        for k in range(j + 1, n):
            R[j, k] = np.dot(Q[:, j], Q[:, k])
            Q[:, k] -= R[j, k] * Q[:, j]
    return Q, R


@program(lambda: (positive_definite(36),))
def jacobi_eigenvalues(matrix, tol=1e-10, max_sweeps=50):
    a = matrix.copy()
    n = len(a)
    for _ in range(max_sweeps):
        off = 0.0
        for p in range(n):
            for q in range(p + 1, n):
                off += a[p, q] ** 2
        if math.sqrt(off) < tol:
            break
        for p in range(n - 1):
            for q in range(p + 1, n):
                if abs(a[p, q]) < 1e-15:
                    continue
                theta = (a[q, q] - a[p, p]) / (2 * a[p, q])
                t = 1 / (abs(theta) + math.hypot(theta, 1.0))
                if theta < 0:
                    t = -t
                c = 1 / math.sqrt(t * t + 1)
                s = t * c
                for k in range(n):
                    akp, akq = a[k, p], a[k, q]
                    a[k, p] = c * akp - s * akq
                    a[k, q] = s * akp + c * akq
                for k in range(n):
                    a[p, k], a[q, k] = c * a[p, k] - s * a[q, k], s * a[p, k] + c * a[q, k]
    return np.sort(np.diag(a))


# ---- Sparse


def random_csr(n, density):
    """A matrix with a dominant diagonal, as (data, indices, indptr) in SciPy's dtypes."""
    dense = np.where(RNG.random((n, n)) < density, RNG.uniform(-1, 1, (n, n)), 0.0)
    np.fill_diagonal(dense, np.abs(dense).sum(axis=1) + 1)
    rows, columns = np.nonzero(dense)
    indptr = np.searchsorted(rows, np.arange(n + 1))
    return dense[rows, columns], columns.astype(np.int32), indptr.astype(np.int32)


def csr_matvec(data, indices, indptr, x):
    y = np.zeros(len(indptr) - 1)
    for i in range(len(y)):
        for k in range(indptr[i], indptr[i + 1]):
            y[i] += data[k] * x[indices[k]]
    return y


@program(lambda: (*random_csr(1500, 0.008), normal(1500), 1e-8))
def sparse_bicgstab(data, indices, indptr, b, tol):
    x = np.zeros_like(b)
    r = b.copy()
    r0 = r.copy()
    p = r.copy()
    rho = np.dot(r0, r)
    for _ in range(200):
        v = csr_matvec(data, indices, indptr, p)
        alpha = rho / np.dot(r0, v)
        s = r - alpha * v
        t = csr_matvec(data, indices, indptr, s)
        omega = np.dot(t, s) / np.dot(t, t)
        x += alpha * p + omega * s
        r = s - omega * t
        if np.linalg.norm(r) < tol:
            return x, True
        rho_new = np.dot(r0, r)
        p = r + (rho_new / rho) * (alpha / omega) * (p - omega * v)
        rho = rho_new
    return x, False


@program(lambda: (*random_csr(2000, 0.008), normal(2000, 32)))
def csr_times_dense(data, indices, indptr, X):
    n_rows = indptr.size - 1
    out = np.zeros((n_rows, X.shape[1]), dtype=X.dtype)
    for row in range(n_rows):
        start, stop = indptr[row], indptr[row + 1]
        for value, col in zip(data[start:stop], indices[start:stop]):  # noqa: B905
            out[row, :] += value * X[col, :]
    return out


@program(lambda: (*random_csr(1000, 0.01), *random_csr(1000, 0.01), 1000))
def csr_times_csr(Ax, Aj, Ap, Bx, Bj, Bp, n_col):
    n_row = len(Ap) - 1
    bound = 0
    for j in Aj:
        bound += Bp[j + 1] - Bp[j]
    Cp = np.zeros(n_row + 1, dtype=np.int32)
    Cj = np.empty(bound, dtype=np.int32)
    Cx = np.empty(bound)
    slot = np.full(n_col, -1)
    nnz = 0
    for i in range(n_row):
        for jj in range(Ap[i], Ap[i + 1]):
            j = Aj[jj]
            for kk in range(Bp[j], Bp[j + 1]):
                k = Bj[kk]
                if slot[k] < Cp[i]:
                    slot[k] = nnz
                    Cj[nnz] = k
                    Cx[nnz] = Ax[jj] * Bx[kk]
                    nnz += 1
                else:
                    Cx[slot[k]] += Ax[jj] * Bx[kk]
        Cp[i + 1] = nnz
    return Cx[:nnz], Cj[:nnz], Cp


@program(lambda: (RNG.integers(0, 4000, (20_000, 2)), 4000))
def pagerank(edges, n_nodes, damping=0.85, tol=1e-6):
    degree = np.zeros(n_nodes, dtype=np.int64)
    for e in range(len(edges)):
        degree[edges[e, 0]] += 1
    rank = np.ones(n_nodes) / n_nodes
    change = np.inf
    while change > tol:
        dangling = rank[degree == 0].sum()
        new = np.full(n_nodes, (1 - damping + damping * dangling) / n_nodes)
        for e in range(len(edges)):
            src, dst = edges[e]
            new[dst] += damping * rank[src] / degree[src]
        change = np.abs(new - rank).sum()
        rank = new
    return rank
