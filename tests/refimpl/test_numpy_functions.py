"""Each NumPy function that traces, against NumPy: values, dtypes and shapes."""

import operator
import re

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.frontends.numpy import special
from refimpl.frontends.numpy.tracer import FUNCTIONS
from refimpl.ir.trees import flatten
from tests.refimpl.test_numpy_tracing import whole_numbers

#: x is [2, 3, 4], m is [4, 4] and v is [5]. h is like m with NaNs, one row of them if it is of
#: floats, and i holds five indices below 4. A row that ends in `; x` writes to it.
ROWS = """
xp.asarray(x, "f8"), xp.asanyarray(v), xp.array([v, v]), np.copy(x), x.copy(), x.flatten()
np.astype(x, "i2"), x.view(f"u{x.itemsize}"), np.real(x), np.imag(x), x.imag, x.conj(), x.nbytes
xp.zeros((2, v.size)), xp.ones(2, "i1"), xp.empty(0), xp.full(v.shape, v[0]), xp.arange(v.size)
np.zeros_like(x), np.ones_like(x, bool), np.empty_like(x[:0]), np.full_like(x, 3, shape=2)
np.shape(x), np.size(x, 1), np.ndim(x), np.iscomplexobj(x), np.can_cast(x, "f4")
xp.zeros(1, np.result_type(x, 1.0)), xp.eye(v.size, 3, -1), xp.identity(2, "i4"), xp.tri(3, k=1)
xp.linspace(0, 1, v.size), np.linspace(v, 9, 4, False, axis=1), np.linspace(v[0], 7, 1)
np.linspace(v[0], 40, 7, dtype=int), xp.logspace(0, 2, 4), xp.indices((2, v.size))
np.meshgrid(v, m[0], i), np.meshgrid(v, i, indexing="ij", sparse=True), np.meshgrid(v)
np.reshape(x, (4, -1)), np.reshape(x, -1, copy=True), np.ravel(x), np.squeeze(x[:1], 0)
np.expand_dims(x, 1), np.atleast_1d(v[0]), np.atleast_2d(v), np.atleast_3d(v), np.atleast_3d(m)
np.transpose(x), np.swapaxes(x, 0, 1), np.moveaxis(x, 0, 2), np.rot90(x), np.rot90(x, -1, (2, 1))
np.matrix_transpose(x), np.linalg.matrix_transpose(x), np.flip(x), np.flipud(x), np.fliplr(x)
np.broadcast_to(v, (2, v.size)), np.broadcast_arrays(x, m[0]), np.unstack(x[:, :, [0, 1]], axis=2)
np.split(m, 2), np.array_split(v, 3), np.hsplit(m, 2), np.vsplit(m, [1]), np.dsplit(x, 2)
np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 2)), np.tile(v, (2, 2)), np.repeat(m, 2, 0)
np.concatenate([v, i]), np.stack([v, v], 1), np.vstack([v, v]), np.hstack([m, m]), np.dstack([m, m])
np.column_stack([v, i]), np.append(m, 1), np.append(m, x[0], 0), np.tril(x), np.triu(m, 1)
abs(np.fft.fft(m)), np.fft.ifft(m).real, np.fft.rfft(m).imag, np.fft.irfft(m, 4), np.angle(x)
np.fft.fft2(m).real, np.fft.ifft2(m).imag, np.fft.rfft2(m).real, np.fft.irfft2(m, (4, 4))
np.fft.fftn(m).real, np.fft.ifftn(m).imag, np.fft.rfftn(m).real, np.fft.irfftn(m[:, :3])
np.fft.hfft(m, 4), np.fft.ihfft(m).imag, np.fft.fftfreq(5, v[0] + 99), np.fft.rfftfreq(4, v[0] + 99)
np.roll(x, (1, -5), (1, 2)), np.roll(x, (1, 2), 2), np.fft.fftshift(v), np.fft.ifftshift(x, 1)
np.diff(x, 2), np.diff(v, prepend=0), np.diff(m, axis=0, append=x[0]), np.diff(v, 0)
[np.pad(x, ((0, 1), (7, 0), (2, 9)), it) for it in ("edge", "wrap", "reflect", "symmetric")]
[np.pad(m, (1, 2), it) for it in ("maximum", "minimum", "mean", "median", "linear_ramp")]
np.pad(m, 2, constant_values=((1, 2), (3, 4))), np.pad(v, 2, "mean", stat_length=(2, 3))
np.pad(v, [3], "linear_ramp", end_values=(5, -4)), np.pad(x[:1], 2, "reflect")
np.where(x > 0, x, 0.5), np.clip(x, -1, 3), np.round(x / 7, 1), np.around(x, -1), np.nan_to_num(h)
np.isclose(x, x + 1e-4), np.isclose(h, h, equal_nan=True), np.isclose(3, v), np.allclose(v, v)
np.isclose(v / 0, np.inf), np.isposinf(v / 0), np.isneginf(v / 0), np.isin(m, v), np.isin(v, [1])
np.array_equal(v, v), np.array_equal(h, h), np.array_equal(h, h, True), np.array_equal(v, m)
np.select([x < 0, x < 5], [-x, 2], 7), np.choose(i, [v, 2, -v, v * 2]), np.choose(v > 0, [0, 1])
np.take(x, i, 2), np.take(v, i * 5 - 7, mode="wrap"), np.take(v, i * 5 - 7, mode="clip")
np.nonzero(x > 3), np.flatnonzero(m), np.argwhere(m > 2), x[:, :, m[0] > 3]
np.take_along_axis(v, i, 0), np.unravel_index(i * 5, x.shape), np.ravel_multi_index((i, 1), (4, 2))
np.put_along_axis(x, x.argmax(1, keepdims=True), -9, 1); np.put(x, i * 3, [7, 8]); x
np.putmask(x, x > 9, [1, 2, 3]); np.fill_diagonal(x[1], [5, 6]); x
x[1].fill(2); np.copyto(x[0], 4, where=m[0] > 3); x
d = np.diagonal(x, 1, 1, 2); x.sort(0); x[0].partition(1); x[0].sort(); x[1, i[0]] = 3; d
np.sum(x, 1), np.prod(v), np.max(x, 0), np.amax(x), np.min(x, (0, 2)), np.amin(h, 1), np.ptp(x, 1)
np.any(x > 9, 0), np.all(x, 1), np.count_nonzero(x), np.argmax(x, 1), np.argmin(h)
np.mean(x, 1), np.var(x, 0, ddof=1), np.std(x, (1, 2), where=x > 0), np.average(x, 1)
np.average(x, 2, m[0] + 9), np.average(m, weights=abs(m)), np.average(x, (2, 1), abs(x[0].T))
np.cumsum(x, 1), np.cumprod(v), np.cumulative_sum(x, axis=1, include_initial=True)
np.cumulative_prod(v), np.nancumsum(h, 0), np.nancumprod(h, 1), np.nansum(h), np.nanprod(h, 1)
np.nanmax(h, 1), np.nanmin(h), np.nanargmax(h, 0), np.nanargmin(h), np.nanmean(h, 1)
np.nanvar(h, 1), np.nanstd(h, 0, ddof=1, keepdims=True), np.nanmedian(h, 1), np.nanmedian(h)
np.median(x, (0, 2), keepdims=True), np.median(v), np.median(h, 1), np.median(x[:, 3:], 1)
np.quantile(x, 0.3), np.quantile(x, [0, 0.55, 1], 1, keepdims=True), np.quantile(h, i / 3, 1)
[np.percentile(x, [15, 50], 2, method=it) for it in ("lower", "higher", "nearest", "midpoint")]
np.nanquantile(h, [0.2, 0.9], 0), np.nanpercentile(h[:3], 40, 1), np.percentile(v, 90)
np.sort(h, 0), np.argsort(x, None), np.partition(v, 2)[2], np.argpartition(x, 1)[..., 1]
np.lexsort((v, i)), np.searchsorted(np.sort(v), x), np.searchsorted(np.sort(h[1]), h, "right")
np.searchsorted(v, 1, sorter=v.argsort()), np.searchsorted(v[:0], v), np.digitize(x, [0, 3, 9])
np.digitize(x, [9, 3, 0], True), np.bincount(i, minlength=4), np.bincount(i, v, 6)
np.unique(x), np.unique(h, True, True, True), np.unique(h, equal_nan=False), np.bincount(i, v)
np.histogram(x, 4), np.histogram(x, 3, (0, 9)), np.histogram(x, [0, 2, 15], weights=x)
np.cov(m), np.cov(v, i, ddof=0), np.cov(x[0], rowvar=False), np.cov(v), np.corrcoef(x[0])
np.add.reduce(x, 1), np.logaddexp.reduce(x / 9, (0, 2)), np.subtract.reduce(x, 2, keepdims=True)
np.fmax.accumulate(h, 1), np.bitwise_xor.accumulate(i), np.multiply.outer(v, i)
np.add.at(x, (0, i % 3, i), v); np.fmax.at(x, (1, i % 2), m[0]); x
np.gradient(x), np.gradient(v, 0.5), np.gradient(m, 2, 3), np.trapezoid(m), np.trapezoid(v, i)
np.interp(x / 3, np.sort(v), i), np.interp(h, [0, 4], [1, 3], -1, 9), np.interp(v, [1], [2])
[np.convolve(*it, mode) for it in [(v, m[0]), (m[0], v)] for mode in ("full", "same", "valid")]
[np.correlate(*it, mode) for it in [(v, m[0]), (m[0], v)] for mode in ("full", "same", "valid")]
np.convolve(v, h[1]), np.polyval([1, -2, 3], x), np.sinc(x / 64)
np.einsum("bij,jk->bik", x, m), np.einsum("ii", m), np.einsum("...j,j", x, m[0]), np.einsum("ji", m)
np.einsum("i,i,j->j", v, i, v, optimize=True), np.einsum("ii->i", m)
np.einsum("ij,jk", m > 5, m > 5)
np.dot(x, m), np.inner(x, m), np.vdot(m, m), np.outer(v, m), np.tensordot(x, m, 1), np.kron(x, m)
np.vecdot(x, m[0]), np.vecdot(m, m, axis=0), np.linalg.vecdot(x, x, axis=1), np.matmul(x, m)
np.linalg.matmul(x, m), np.linalg.outer(v, i), np.linalg.tensordot(m, m), np.kron(v, 2)
np.linalg.multi_dot([x[0], m, m[0]]), [np.linalg.matrix_power(m, n) for n in (0, 1, 3)]
np.cross(x[..., :3], v[:3]), np.linalg.cross(x, x[::-1], axis=1), np.diag(v, -1), np.diag(m, 2)
np.diagflat(m[:2]), np.diagonal(x, -1), np.linalg.diagonal(x, offset=1), np.diagonal(m, 9)
a = m + 40 * np.eye(4); np.linalg.inv(a), np.linalg.solve(a, x.mT), np.linalg.cholesky(a)
a = m[:2, :2] + 40 * np.eye(2); np.linalg.det(a), tuple(np.linalg.slogdet(a))
np.delete(v, 1), np.delete(x, [0, 2], 2), np.insert(v, 1, 9), np.insert(v, i, 7), np.trim_zeros(i)
np.block([[m, m], [m, m]]), m[np.ix_(i, i)], np.extract(v > 0, v), np.ascontiguousarray(m.T)
np.apply_along_axis(lambda row: row - row[0], 1, x), np.piecewise(v, [v < 0], [np.abs, 3])
np.rollaxis(x, 2), np.fix(v), np.ediff1d(v), np.unwrap(v), np.polyder(v), np.vander(v, 3)
np.triu_indices_from(m, 1), np.tril_indices_from(m), np.diag_indices_from(m), np.repeat(v, i)
np.place(x, x > 0, v); x
np.trace(x, 1, 1, 2), np.linalg.trace(x), np.linalg.norm(x), np.linalg.vector_norm(x, axis=(0, 2))
[np.linalg.norm(x, it, 1) for it in (0, 1, 2, 3, -1, np.inf, -np.inf)], np.linalg.matrix_norm(x)
[np.linalg.norm(x, it, (2, 1), True) for it in ("fro", 1, -1, np.inf, -np.inf)]
""".strip().splitlines()


def function_of(row):
    *statements, expression = row.split("; ")

    def function(x, m, v, h, i):
        scope = {"np": np, "xp": x.__array_namespace__(), "x": x, "m": m, "v": v, "h": h, "i": i}
        exec("\n".join(statements), scope)
        return eval(expression, scope)

    return function


def operands(dtype):
    x, m, v, h = (whole_numbers(*it, dtype=dtype) for it in [(2, 3, 4), (4, 4), (5,), (4, 4)])
    if h.dtype.kind == "f":
        h[1, 2] = h[2, 0] = h[3] = np.nan
    return x, m, v, h, np.array([2, 0, 3, 0, 1])


def assert_agree(found, expected):
    """Within a few roundings of the result, or of the numbers near one that it was made from."""
    for at, (a, b) in enumerate(zip(flatten(found)[0], flatten(expected)[0], strict=True)):
        a, b = np.asarray(a), np.asarray(b)
        assert (at, a.dtype, a.shape) == (at, b.dtype, b.shape)
        tolerance = 8 * np.finfo(a.dtype).eps if a.dtype.kind == "f" else 0
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"result {at}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("row", ROWS)
def test_on_the_interpreter(row, dtype):
    function = function_of(row)
    found = refimpl.run(refimpl.trace(function, *operands(dtype)), *operands(dtype))
    assert_agree(found, function(*operands(dtype)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", ROWS)
def test_compiled(row):
    function = function_of(row)
    assert_agree(fastpath.jit(function)(*operands("float64")), function(*operands("float64")))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", ROWS)
def test_after_the_sizes_change(row, monkeypatch):
    monkeypatch.setattr("fastpath.tracing.compile", lambda graph, **_: refimpl.Interpreter(graph))
    function = function_of(row)
    jitted = fastpath.jit(function)
    for count in 1, 2, 3:

        def grown(count=count):
            x, m, v, h, i = operands("float64")
            more = [np.concatenate([it + 32 * k for k in range(count)]) for it in (x, v, h)]
            return more[0], m, *more[1:], np.tile(i, count)

        assert_agree(jitted(*grown()), function(*grown()))


def test_every_function_has_a_row():
    names = set(re.findall(r"\b[nx]p\.([\w.]+)\(", "\n".join(ROWS)))
    covered = {operator.attrgetter(name)(np) for name in names}
    covered |= {getattr(np.ndarray, it, None) for it in re.findall(r"\.(\w+)\(", "\n".join(ROWS))}
    covered |= {(np.ufunc, name.split(".")[-1]) for name in names}
    covered |= {(np.ufunc, "__call__"), operator.getitem, operator.setitem, operator.pow}
    assert [it for it in FUNCTIONS if it not in covered] == []


def test_a_write_through_an_einsum_is_not_lost():
    with pytest.raises(refimpl.TraceError, match="view or a copy"):
        refimpl.trace(lambda m: np.einsum("ii->i", m).fill(0), np.eye(2))


def test_the_array_api_namespace():
    def function(x):
        xp = x.__array_namespace__(api_version="2023.12")
        assert xp.__array_api_version__ == np.__array_api_version__
        assert xp.isdtype(x.dtype, "real floating")
        y = xp.zeros_like(x, device=x.device).to_device(x.device) + xp.finfo(x.dtype).eps
        return xp.concat([xp.permute_dims(x, (1, 0)), xp.pow(x.mT, 2)]), xp.linalg.vecdot(x, y)

    x = whole_numbers(2, 3)
    assert_agree(refimpl.run(refimpl.trace(function, x), x), function(x))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("name", special.RULES)
def test_scipys_special_functions(name, dtype):
    ufunc = getattr(pytest.importorskip("scipy.special"), name)
    points = np.concatenate([np.arange(-48, 49) / 8, [1e-30, 0.4999, 12.5, 171, -20.25, 800, -800]])
    points = np.append(points, [] if dtype == "int64" else [np.nan, np.inf, -np.inf]).astype(dtype)
    grids = [grid.ravel() for grid in np.meshgrid(*[points] * ufunc.nin)]
    found = refimpl.run(refimpl.trace(lambda *it: ufunc(*it), *grids), *grids)
    expected = ufunc(*(grid.astype("f8") for grid in grids)).astype(ufunc(*grids).dtype)
    if name == "gammaln":  # for a negative number it is a difference, as SciPy's is
        found, expected = (np.where(points < 0, y / 16, y) for y in (found, expected))
    assert_agree(found, expected)
