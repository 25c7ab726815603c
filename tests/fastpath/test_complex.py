"""Complex numbers under `jit` and `trace`, against NumPy and Python."""

import cmath
import dataclasses
import itertools

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.frontends.numpy.complex_numbers import REPLACEMENTS
from refimpl.frontends.numpy.complex_ufuncs import RULES
from refimpl.frontends.python.jitting import Jitted
from refimpl.frontends.python.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

#: z and w are complex [3, 4], m is complex [4, 4], x is real [3, 4], c is a Python complex, s is a
#: NumPy one, and r is a Python float. Statements before a `;` run first.
ROWS = """
z + w, z - x, x * 1j, z * w, z / w, x / z, z / 2, -z, +z, c * z, z * s, x + c, r * z, z + x[0, 0]
z**2, z**3, z**-2, z**0, z**0.5, z**1.7, z**c, z**w, 2**z, z**r, z ** x.round(), x**1j, z**120 != 0
abs(z), z.conj(), np.conj(z), np.angle(z), np.angle(z, True), np.angle(x), z == w, z != z, z == 1
c + 1, c * c, 1 / c, c / r, r - c, r * 1j, c**2, c**r, r**c, -c, abs(c), c == 1, c != c, c.real
c.conjugate(), c.imag, c * np.float64(2), np.float64(2) * c, c * s, np.exp(c), np.real(c)
s * s, s.real, s.imag, abs(s), s.conjugate(), z[0, 1], z[0, 1, ...], 1j * x[0, 0], x[0, 0] * 1j
c += r; s *= 2; r *= 1j; c, s, r
z.sum(), z.sum(0), z.mean(1, keepdims=True), z.cumsum(), z.cumsum(1), np.diff(z), np.trace(m)
z.prod(), z.prod(0), z.prod(1, keepdims=True), z.cumprod(1), z[:0].prod(0), np.add.reduce(z)
z.var(), z.std(0, ddof=1), np.linalg.norm(z), np.linalg.norm(z, 1, axis=0), z.any(), z.all(0)
z @ m, x @ m, z[0] @ w[0], z.dot(m), np.vdot(z, w), np.outer(z, x), np.inner(z, w), np.kron(z, w)
np.einsum("ij,jk,lk->il", z, m, x), np.einsum("ii", m), np.tensordot(z, w), np.vecdot(z, w)
np.linalg.matrix_power(m, 0), np.linalg.matrix_power(m, 1)
np.linalg.matrix_power(m, 3), np.convolve(z[0], w[0]), np.correlate(z[0], x[0], "same")
np.polyval(z[0], w), np.polyval([1, 2], z), np.multiply.outer(z[0], x[0]), np.round(z, 1)
np.where(x > 0, z, 0), np.where(x > 0, 1j, x), np.where(z, 1, 2), np.count_nonzero(z)
np.isclose(z, w), np.allclose(z, z + 1e-9), np.iscomplexobj(z), z.shape, z.size, len(z), z.nbytes
x.astype(complex), z.astype("complex64"), z.astype(bool), np.asarray(x, z.dtype), np.array([c, s])
np.zeros(3, complex), np.ones((2, 2), dtype=np.complex64), np.full(2, c), np.full(2, r, complex)
np.zeros_like(z), np.ones_like(x, complex), np.zeros_like(z, float), np.full_like(z, 2j)
z.T, z[::-1, 1], z.reshape(2, 6), z.ravel(), z.T.ravel(), z.flatten(), z.copy(), z[None], z.real
z.T * 2, z.T.copy(), np.copy(z.T), z.T.imag + 1, abs(z.T), z.T + x.T, z.T.astype("c8"), z.T.sum(0)
z[x > 0], z[[2, 0]], z[:, x[0].argsort()], np.take(z, [1, 5]), np.roll(z, 1), np.tril(m), *z
np.concatenate([z, x]), np.stack([z, w], 1), np.hstack([z[0], c]), np.append(x, 1j), np.pad(z, 1)
np.tile(z, 2), np.repeat(z, 2, 0), np.diag(z[0]), np.diag(m), np.split(z, 2, 1), np.flip(z)
z += w; w *= 1j; m[0] = x[0]; m[1, 1] = c; m[2:, ::2] /= 2; z
z.real = 0; w.imag *= 2; m.real[0] = m.imag[1]; z.real, w.imag
z[:] = z.imag + 1j * z.real; w[...] = w.real; m[:] = m.T; m.T
z[x > 0] = 1j; w[x < 0] **= 2; m[[0, 1], [1, 0]] = [1j, 2]; np.add.at(z, [0, 0], w[:2]); None
z.ravel()[0] = 5j; w.real.ravel()[0] = 5; m.real.reshape(-1)[1] = 7; None
np.multiply(z, w, out=z); np.add(x, x, out=w, where=x > 0); np.abs(z, out=x); m.fill(c); None
y = np.zeros((3, 4), complex); y[1] = z[0]; y.imag += x; y, y.imag, y[1:]
z.flat[5], z.flat[::5], x.T.flat[2:7], x.flat[[1, 2]], z.flat[x.ravel() > 0], sum(x.flat)
m.flat[::5] = 1; x.T.flat[1:4] = [1, 2, 3]; z.flat = c; w.flat[[0, 3]] += 1; None
np.r_[x[0], 1, r], np.r_[x, x], np.r_[0:3, x[0]], np.r_[z[0], 2], np.r_[0:1:3j, c], np.r_[1, 2]
np.c_[x[0], x[1]], np.c_[x, np.ones(3)], np.c_[z, x[:, 0]], np.c_[r, 1], np.c_[0:3, x]
""".strip().splitlines()


def function_of(row):
    *statements, expression = row.split("; ")
    scope = {"np": np, "cmath": cmath}
    body = "".join(f"    {line}\n" for line in [*statements, f"return ({expression})"])
    exec(f"def function(z, w, m, x, c, s, r):\n{body}", scope)
    return scope["function"]


def operands(dtype="c16", rows=3):
    random = np.random.default_rng(0)
    z, w, m = (random.normal(size=(n, 4, 2)) @ [1, 1j] for n in (rows, rows, 4))
    z, w, m = (array.astype(dtype) for array in (z, w, m))
    x = random.normal(size=(rows, 4)).astype(z.real.dtype)
    return z, w, m, x, 0.5 - 1.5j, z.dtype.type(2 + 1j), 0.75


def interpreted(function):
    return Jitted(function, Target(), strict=True)


def assert_agree(found, expected, where=""):
    """The same kinds of things, and values within a few roundings of the largest among them."""
    assert type(found) is type(expected), where
    if isinstance(expected, list | tuple):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_agree(*pair, f"{where}[{at}]")
    elif expected is not None:
        a, b = np.asarray(found), np.asarray(expected)
        assert (a.dtype, a.shape, a.flags.f_contiguous) == (
            b.dtype,
            b.shape,
            b.flags.f_contiguous,
        ), where
        tolerance = 16 * np.finfo(a.dtype).eps if a.dtype.kind in "fc" else 0
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, 0, tolerance * scale, err_msg=where)


def check(jitted, function, make=operands):
    ours, theirs = make(), make()
    found, expected = jitted(*ours), function(*theirs)
    assert_agree([found, ours], [expected, theirs])
    for results in zip(
        *([*it] if type(it) is tuple else [it] for it in (found, expected)), strict=True
    ):
        shared = [
            [np.shares_memory(result, argument) for argument in arguments[:4]]
            for result, arguments in zip(results, (ours, theirs), strict=True)
            if isinstance(result, np.ndarray)
        ]
        assert shared[:1] == shared[1:]


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("row", ROWS)
def test_as_numpy(row, dtype):
    function = function_of(row)
    check(interpreted(function), function, lambda: operands(dtype))


@pytest.mark.parametrize("row", [ROWS[0], ROWS[3], ROWS[25]])
def test_compiled(row):
    function = function_of(row)
    check(fastpath.jit(function, strict=True), function)


def test_new_numbers_and_sizes_compile_once():
    function = function_of("z *= c; (z * s + w.conj()).sum(0), z[1:], z.flat[::2], np.r_[z, w]")
    jitted = interpreted(function)
    for rows in 3, 5, 6, 7:
        check(jitted, function, lambda n=rows: (*operands(rows=n)[:4], n * 1j, np.complex128(n), 0))
    assert len(fastpath.explain(jitted).compiled) == 2


def test_strided_empty_and_shared_arguments():
    def function(a, b):
        a *= 1j
        return a + b

    jitted = fastpath.jit(function)
    for view in (lambda z: z.T, lambda z: z[::-1, ::2], lambda z: z[:0], lambda z: z[1, 1, ...]):
        for is_shared in False, True:

            def run(f, view=view, is_shared=is_shared):
                z, w, *_ = operands()
                return f(view(z), view(z if is_shared else w)), z

            assert_agree(run(jitted), run(function))


def test_what_is_read_from_outside():
    changing, frozen, phase = operands()[0], operands()[1].copy(), 1j
    frozen.flags.writeable = False

    def function(x):
        return x * changing * phase + frozen

    jitted, x = interpreted(function), operands()[3]
    for phase in 1j, 2j, 3j:
        changing += phase
        assert_agree(jitted(x), function(x))
    real = refimpl.trace(lambda x: abs(function(x)), x)
    assert_agree(refimpl.run(real, x), abs(function(x)))
    with pytest.raises(refimpl.TraceError, match="results are real"):
        refimpl.trace(function, x)


def test_a_number_whose_value_is_needed():
    jitted = interpreted(lambda x, c: x * {1j: 2, 2j: 3}[c])
    assert [jitted(np.ones(1), c)[0] for c in (1j, 2j, 1j)] == [2, 3, 2]


@pytest.mark.parametrize(
    "row",
    [
        "np.sort(z), None",
        "z.max(), z < w",
        "np.arcsin(z), None",
        "z.view(float), None",
        "z.astype(float), None",
        "z.sum(initial=1), np.diff(z, prepend=1), np.pad(z, 1, constant_values=1)",
        "z.sum(0, None, None, False, 1), None",
        "np.diff(z, 1, 0, 1), None",
        "x.flat == 0, np.r_['0,2', x[0], x[1]]",
        "x.flat[:5] = [1, 2]; None",
        "np.array(x.flat), None",
    ],
)
def test_the_rest_stays_in_python(row):
    function = function_of(row)
    with pytest.raises(refimpl.TruefoldError):
        interpreted(function)(*operands())
    check(Jitted(function, Target()), function)


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ("1 / (c - c)", ZeroDivisionError),
        ("(c - c) ** -1", ZeroDivisionError),
        ("(c * 1e200) ** 2.5", OverflowError),
        ("c < 1", TypeError),
        ("c - [1, 2]", TypeError),
        ("c.shape", AttributeError),
        ("x += z; x", TypeError),
        ("x[0, 0] = c; x", TypeError),
    ],
)
def test_errors_are_pythons(row, error):
    with pytest.raises(error):
        Jitted(function_of(row), Target())(*operands())


SPECIAL = [0.0, -0.0, 0.5, -1.0, 3.0, 1e-310, 1e-200, -709.9, 709.9, 1e300, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    "ufunc", [it for it in RULES if not it.signature and it is not np.power], ids=str
)
def test_special_values(ufunc):
    """C99 leaves open the sign of an infinity or a zero that comes with a NaN."""
    points = np.array([complex(*it) for it in itertools.product(SPECIAL, repeat=2)])
    if ufunc in (np.exp2, np.expm1, np.log1p, np.multiply, np.square):
        points = points[~(abs(points) > 10)]  # what overflows in these depends on the platform
    grids = [grid.ravel() for grid in np.meshgrid(*[points] * ufunc.nin)]
    found, expected = interpreted(lambda *it: ufunc(*it))(*grids), ufunc(*grids)
    is_open = np.isnan(expected) | ~np.isfinite(grids[0].imag)
    scale = np.nan_to_num(abs(expected) * 1.0, nan=1, posinf=1)
    for part in np.real, np.imag:
        a, b = (np.where(is_open, abs(part(it)), part(it)) * 1.0 for it in (found, expected))
        is_close = np.isclose(a, b, 1e-15, 1e-15 * scale + 1e-300, equal_nan=True)
        assert is_close.all(), [it[~is_close][:6] for it in (*grids, found, expected)]


@pytest.mark.parametrize("function", REPLACEMENTS, ids=lambda it: it.__name__)
def test_complex_and_cmath(function):
    replacement = REPLACEMENTS[function]
    calls = [(1.5, 2.0)] * (function in (cmath.rect, complex, cmath.log))
    calls += [(0.5 - 2j,), (np.float32(3),), (-2,)] * (function is not cmath.rect)
    for args in calls:
        assert replacement(*args) == function(*args)
        assert_agree(interpreted(replacement)(*args), function(*args))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_dataclass_results(frozen, slots):
    @dataclasses.dataclass(frozen=frozen, slots=slots)
    class Fit:
        value: np.ndarray
        norm: float = 0.0
        notes: list = dataclasses.field(default_factory=list)
        twice: np.ndarray = dataclasses.field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "twice", 2 * self.value)

    def function(z):
        first = Fit(z + 1, norm=abs(z).sum())
        return [first, Fit(first.twice), dataclasses.replace(first, norm=1.0)]

    z, jitted = operands()[0], interpreted(function)
    for found, expected in zip(jitted(z), function(z), strict=True):
        assert type(found) is Fit
        assert_agree(dataclasses.astuple(found), dataclasses.astuple(expected))
    assert jitted(z)[0].notes is not jitted(z)[0].notes
