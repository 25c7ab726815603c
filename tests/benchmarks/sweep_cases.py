"""The calls that `sweep.py` races, as expressions on the arrays that are named here."""

import numpy as np

from refimpl.frontends.numpy import special
from refimpl.frontends.numpy.ufuncs import RULES

_SIDE = 500
_LENGTH = _SIDE * _SIDE


def arrays():
    rng = np.random.default_rng(0)
    v, w = rng.standard_normal((2, _LENGTH))
    pairs = v + 1j * w
    return {
        "v": v,
        "w": w,
        "single": v.astype(np.float32),
        "unit": rng.uniform(0.01, 0.99, _LENGTH),
        "gaps": np.where(rng.random(_LENGTH) < 0.05, np.nan, v),
        "m": v.reshape(_SIDE, _SIDE),
        "n": w.reshape(_SIDE, _SIDE),
        "cube": v.reshape(50, 50, 100),
        "tall": v.reshape(-1, 50),
        "points": rng.standard_normal((_LENGTH // 3, 3)),
        "row": rng.standard_normal(_SIDE),
        "block": rng.standard_normal((22, 22)),
        "taps": rng.standard_normal(5),
        "window": rng.standard_normal(100),
        "grid": np.sort(rng.standard_normal(1000)),
        "ramp": np.sort(v),
        "labels": rng.integers(0, 1000, _LENGTH),
        "small": rng.integers(1, 8, _LENGTH),
        "ids": rng.integers(0, 2**40, _LENGTH),
        "places": rng.integers(0, _LENGTH, _LENGTH),
        "columns": rng.integers(0, _SIDE, (_SIDE, _SIDE)),
        "mask": v > 0,
        "rare": w > 2.3,
        "few": rng.integers(0, _LENGTH, 100),
        "z": pairs,
        "zs": w - 1j * v,
        "plane": pairs.reshape(_SIDE, _SIDE),
        "signal": rng.standard_normal(1 << 18),
        "frames": rng.standard_normal((64, 4096)),
        "short": rng.standard_normal((4096, 64)),
        "image": rng.standard_normal((512, 512)),
        "prime": rng.standard_normal(100_003),
        "systems": _positive_definite(rng, 15_000, 4),
        "larger": _positive_definite(rng, 4000, 8),
    }


def _positive_definite(rng, count, order):
    roots = rng.standard_normal((count, order, order))
    return roots @ roots.mT + np.eye(order)


def ufunc_cases():
    """A call of each ufunc, on floats if it takes them."""
    for ufunc in RULES:
        if not ufunc.signature:
            has_floats = any(types.startswith("d") for types in ufunc.types)
            operands = ["unit", "w"] if has_floats else ["labels", "small"]
            yield f"np.{ufunc.__name__}({', '.join(operands[: ufunc.nin])})"
    for name, rule in special.RULES.items():
        yield f"special.{name}({', '.join(['unit'] * rule.__code__.co_argcount)})"


#: One or more calls a line, with semicolons between them.
_TABLE = """
np.shape(m); np.size(m); np.ndim(m); np.real(m); m.conj(); np.iscomplexobj(m); np.imag(m)
np.can_cast(m.dtype, 'f4'); np.result_type(m, v); np.reshape(m, -1); np.ravel(m); np.ravel(m.T)
m.flatten(); np.expand_dims(m, 0); np.squeeze(m); np.atleast_1d(v); np.atleast_2d(v)
np.atleast_3d(m); np.transpose(m); np.swapaxes(m, 0, 1); np.matrix_transpose(m)
np.moveaxis(cube, 0, 2); np.broadcast_to(row, (500, 500)); np.broadcast_arrays(m, row)
np.flip(m); np.flipud(m); np.fliplr(m); np.array_split(v, 3); np.split(v, 2); np.vsplit(m, 2)
np.hsplit(m, 2); np.dsplit(cube, 2); np.unstack(points.T); np.rot90(m); np.diagonal(m)
np.lib.stride_tricks.sliding_window_view(v, 5); np.asarray(v); np.asanyarray(v); v.view('i8')
np.array(v); np.copy(m.T); m.T.copy(); np.astype(v, 'f4'); v.astype(int); labels.astype(float)
np.full(v.shape, v[0]); np.full_like(v, 2); np.zeros_like(v); np.ones_like(v); np.empty_like(v)
np.zeros(v.shape) + v; np.ones(v.shape) + v; np.empty(v.shape); np.arange(v.size) + v
np.linspace(v[0], v[1], v.size); np.logspace(v[0], v[1], v.size); np.eye(500) + m
np.tri(500) * m; np.identity(500) + m; np.meshgrid(row, row); np.indices(m.shape) + columns
np.copyto(v, w); np.copyto(v, w, where=mask); v.fill(1)
v[places]; m[columns[0]]; m[:, columns[0]]; m[columns, columns.T]; v[::2].copy(); v[::-1].copy()
v[mask]; v[rare]; v[v > 1]; tall[mask[:5000]]; m[m > 0]; np.nonzero(mask); np.nonzero(rare)
np.nonzero(m > 0); np.flatnonzero(mask); np.flatnonzero(rare); np.argwhere(m > 1)
np.take(v, places); np.take_along_axis(m, columns, 1); np.put_along_axis(m, columns, n, 1)
np.put(v, places, w); np.putmask(v, mask, w); np.fill_diagonal(m, 0); np.add.at(v, labels, w)
np.maximum.at(v, labels, w); np.where(mask, v, w); np.select([mask, rare], [v, w])
np.choose(small % 2, [v, w]); np.clip(v, 0, 1); np.round(v, 2); np.around(v); np.nan_to_num(gaps)
np.isclose(v, w); np.allclose(v, w); np.isposinf(v); np.isneginf(v); np.array_equal(v, w)
np.unravel_index(places, (500, 500)); np.ravel_multi_index((labels, small), (1000, 8))
np.concatenate([v, w]); np.stack([v, w]); np.stack([v, w], 1); np.vstack([m, n]); np.hstack([m, n])
np.dstack([m, n]); np.append(v, w); np.column_stack([v, w]); np.tile(row, 500); np.tile(v, 2)
np.repeat(v, 3); np.repeat(m, 2, 0); np.roll(v, 7); np.roll(m, 7, 1); np.diff(v); np.diff(m, axis=0)
np.fft.fftshift(m); np.fft.ifftshift(v); np.tril(m); np.triu(m)
np.pad(m, 3); np.pad(m, 3, 'edge'); np.pad(m, 3, 'reflect'); np.pad(m, 3, 'symmetric')
np.pad(m, 3, 'wrap'); np.pad(v, 50, 'reflect'); np.pad(m, 3, 'mean'); np.pad(m, 3, 'linear_ramp')
np.gradient(v); np.gradient(m); np.trapezoid(v); np.polyval(taps, v); np.sinc(v)
np.interp(v, grid, grid); np.interp(ramp, grid, grid); np.interp(v, ramp, w)
np.convolve(v, taps); np.convolve(v, window, 'same'); np.correlate(v, taps); np.correlate(v, grid)
np.convolve(grid, grid); np.convolve(single, single[:31])
np.einsum('ij,jk', m, n); np.einsum('ij,ij->i', m, n); np.einsum('ij->j', m); np.tensordot(m, n)
np.dot(v, w); np.dot(m, n); np.matmul(m, row); np.matmul(row, m); tall.T @ tall; np.inner(m, n)
np.outer(row, row); np.vdot(v, w); np.vecdot(m, n); np.linalg.multi_dot([m, n, row])
np.linalg.matrix_power(m, 3); np.kron(block, block); np.cross(points, points[::-1]); np.diag(row)
np.diagflat(row); np.trace(m); np.linalg.vector_norm(v); np.linalg.norm(v)
np.linalg.norm(points, axis=1); np.linalg.matrix_norm(m); np.subtract.outer(row, row)
np.sum(v); np.sum(m, 0); np.sum(m, 1); np.sum(points, 0); np.sum(labels); np.sum(mask); np.prod(v)
np.max(v); np.amax(m, 0); np.min(single); np.amin(m, 1); np.any(v > 9); np.any(rare)
np.all(mask); np.count_nonzero(mask); np.count_nonzero(v); np.mean(v); np.var(v); np.std(m, 0)
np.argmax(v); np.argmax(single); np.argmin(m, 0); np.argmin(m, 1); np.argmax(labels); np.ptp(v)
np.add.reduce(v); np.bitwise_xor.reduce(labels); np.logaddexp.reduce(m); np.maximum.accumulate(v)
np.cumsum(v); np.cumsum(m, 0); np.cumsum(labels); np.cumprod(m, 1); np.cumulative_sum(v)
np.cumulative_prod(m, axis=0); np.nansum(gaps); np.nancumsum(gaps); np.nanprod(gaps)
np.nancumprod(gaps); np.nanmean(gaps); np.nanvar(gaps); np.nanstd(gaps); np.nanmax(gaps)
np.nanargmax(gaps); np.nanmin(gaps); np.nanargmin(gaps); np.average(v, weights=unit)
np.cov(tall.T); np.cov(m); np.corrcoef(v, w)
np.sort(v); np.sort(single); np.sort(labels); np.sort(ids); np.sort(m); np.sort(m, 0)
np.sort(points); np.sort(tall); np.sort(v, kind='stable'); np.sort(ramp); np.argsort(v)
np.argsort(m); np.argsort(tall); np.argsort(labels, kind='stable'); np.lexsort((labels, small))
np.partition(v, 100); np.argpartition(v, 100); np.argpartition(m, 5)[:, :5]
np.searchsorted(grid, v); np.searchsorted(ramp, v); np.searchsorted(grid, ramp)
np.digitize(v, grid); np.isin(labels, small[:5]); np.isin(places, labels); np.isin(ids, ids[:1000])
np.isin(v, grid); np.median(v); np.median(m, 0); np.median(m, 1); np.median(points, 1)
np.nanmedian(gaps); np.quantile(v, 0.9); np.percentile(v, [25, 50, 75]); np.percentile(m, 90, 1)
np.nanquantile(gaps, 0.9); np.nanpercentile(gaps, 90); np.percentile(v, [1, 99])
np.bincount(labels); np.bincount(labels, v); np.bincount(labels, minlength=1000)
np.histogram(v); np.histogram(v, 100, (-3, 3)); np.histogram(v, grid); np.histogram(v, weights=w)
np.unique(labels); np.unique(v); np.unique(ids); np.unique(labels, return_counts=True)
np.unique(labels, return_inverse=True); np.unique(v, return_index=True, return_inverse=True)
v ** 2; v ** 3; unit ** 2.5; 2 ** v; single ** single; labels ** 2; labels ** small
labels // 7; labels % 7; labels // small; labels % small; v % 1.5; np.exp(single); np.sin(single)
np.log(single); np.tanh(single); mask & rare; ~mask; labels == small
np.delete(v, 7); np.delete(v, few[0]); np.delete(v, few); np.delete(v, places); np.delete(m, 7, 1)
np.delete(m, small[:5], 0); np.delete(v, [3, 70, 900]); np.delete(v, mask); np.insert(v, 7, 1)
np.insert(v, few[0], 1); np.insert(v, few, window); np.insert(v, places, w); np.insert(m, 7, row, 1)
np.extract(mask, v); np.extract(rare, v); np.extract(m > 0, m); np.place(v, mask, taps)
np.trim_zeros(v); np.block([[m, n], [n, m]]); m[np.ix_(columns[0], columns[1])]; np.fix(v)
np.piecewise(v, [v < 0, v > 1], [np.abs, np.sqrt, 0]); np.apply_along_axis(np.ptp, 1, m)
np.unwrap(v); np.ediff1d(v); np.polyder(v); np.vander(v[:50000], 5); np.rollaxis(cube, 2)
np.ascontiguousarray(m.T); m[np.diag_indices_from(m)]; m[np.tril_indices_from(m)]
m[np.triu_indices_from(m, 1)]
np.linalg.solve(systems, systems[..., :1]); np.linalg.inv(systems); np.linalg.inv(larger)
np.linalg.cholesky(systems); np.linalg.cholesky(larger); np.linalg.det(systems)
np.linalg.slogdet(larger)
z + zs; z * zs; z / zs; z * v; z ** 2; np.abs(z); np.angle(z); np.conj(z); np.exp(z); np.log(z)
np.sqrt(z); np.sum(z); np.vdot(z, zs); np.cumsum(z); z[places]; plane @ plane; v + 1j * w
np.fft.fft(z); np.fft.ifft(z); np.fft.fft(signal); np.fft.rfft(signal); np.fft.rfft(v)
np.fft.rfft(single); np.fft.irfft(z[:131073]); np.fft.fft(prime); np.fft.rfft(frames)
np.fft.fft(frames); np.fft.rfft(short); np.fft.fft(short); np.fft.fft(plane)
np.fft.fft(plane, axis=0); np.fft.fft(tall); np.fft.irfft(plane[:, :257])
np.fft.fft(plane[:, :499]); np.fft.hfft(z[:131073])
np.fft.rfft(m); np.fft.rfft(m[:, :375]); np.fft.fft(plane[:, :352]); np.fft.fft(z.reshape(-1, 10))
np.fft.ihfft(v); np.fft.fft2(image); np.fft.ifft2(plane); np.fft.rfft2(image); np.fft.fftn(cube)
np.fft.irfft2(plane[:, :251]); np.fft.ifftn(plane); np.fft.rfftn(cube)
np.fft.irfftn(cube[..., :51]); np.fft.fftfreq(v.size) * v; np.fft.rfftfreq(2 * v.size - 1) * v
"""
CASES = [case.strip() for line in _TABLE.strip().splitlines() for case in line.split(";")]
