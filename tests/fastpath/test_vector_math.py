"""The compiled transcendentals: dense sweeps on CPUs with and without FMA, and their corners."""

import dataclasses

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.compiler import build, generate_all
from fastpath.cpu.compilation import compile_kernel
from fastpath.cpu.target import baseline, host
from fastpath.plan.planning import Plan
from refimpl.ir.op import OPS
from refimpl.tensor import apply
from tests import contract
from tests.contract import assert_same_bits, special_values
from tools import sweep_ulps as sweep

DTYPES = ["float32", "float64"]


def every_function(x, y):
    return [apply(OPS[name](), *(x, y)[: OPS[name].arity]) for name in sweep.NAMES]


def special_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype))]


def object_code(graph, target):
    sources = generate_all(Plan(graph), target)
    return b"".join(compile_kernel(it, "kernel", target) for it in sources)


def runnable(cpu):
    target = host() if cpu == "host" else baseline(cpu, host().triple)
    if not host().has(*target.extensions):
        pytest.skip(f"this CPU cannot run {cpu}")
    return target


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", sweep.NAMES)
@pytest.mark.parametrize(
    "cpu", ["host", "x86-64", pytest.param("x86-64-v3", marks=pytest.mark.slow)]
)
def test_the_bound_holds_on_a_dense_sweep(cpu, name, dtype):
    if dtype == "float64" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("long double is no wider than double here")
    by_mpmath = dtype == "float64" and not hasattr(np, name)
    chunks = [special_pairs(dtype)[: OPS[name].arity], *sweep.samples(name, dtype, 2**15)]
    if by_mpmath:  # which is slow, and has no NaN or -0.0
        chunks = [[chunks[1][0][:1000]]]
    if dtype == "float32" and OPS[name].arity == 1:
        chunks += sweep.every_float32(step=8191)
    error, operands = sweep.measure(name, dtype, runnable(cpu), chunks)
    assert error <= sweep.BOUND, operands


def test_large_angles_without_fma():
    """The rounding of x * 2 / pi pushes the remainder furthest just before the C library's turn."""
    chunks = [[np.arange(2**18, 2**20, 1 / 2, dtype=np.float32)]]
    error, operands = sweep.measure("tan", "float32", runnable("x86-64"), chunks)
    assert error <= sweep.BOUND, operands


@pytest.mark.parametrize(
    ("found", "exact", "error"),
    [
        (1 + 2**-22, 1 + 2**-24, 1.5),
        (3 * 2**-149, 2**-149, 2),
        (-0.0, 0.0, np.inf),
        (np.nan, 1, np.inf),
        (1, np.nan, np.inf),
        (np.inf, 3e38, np.inf),
        (2.0**127, 2.0**128, 2**23),
    ],
)
def test_the_sweep_sees_errors(found, exact, error):
    right = [np.nan, np.inf, 2]
    assert sweep.worst_error(np.float32([*right, found]), np.float64([*right, exact])) == (error, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_result_depends_on_neither_its_neighbours_nor_the_vector_width(dtype):
    x, y = next(sweep.samples("pow", dtype, 1))
    plan, order = Plan(contract.build(every_function, x, y)), np.argsort(np.abs(x))
    narrow = build(plan, dataclasses.replace(host(), vector_bytes=16), 1)
    expected = [it[order] for it in build(plan, host(), 1)(x, y)]
    assert_same_bits(narrow(x[order], y[order]), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_landmarks_are_exact_and_ranges_are_kept(dtype):
    def results(name, x):
        return sweep.compiled(name, dtype, host())(np.asarray(x, dtype))

    for name in "exp", "cos", "cosh", "erfc":
        assert results(name, [0]) == 1
    for name in "log", "acos", "acosh":
        assert results(name, [1]) == 0
    for name in "tanh", "erf":
        assert (results(name, np.geomspace(20, 1e30, 999)) == 1).all()
    for name in "tanh", "erf", "sin", "cos":
        assert np.abs(results(name, np.linspace(-20, 20, 200_001))).max() <= 1


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_literal_exponents(dtype):
    exponents = [-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 5, 1 / 3]
    x = np.concatenate([special_values(dtype), next(sweep.samples("log", dtype, 1))[0]])
    graph = refimpl.trace(lambda x: [x**it for it in exponents], x)
    for found, expected in zip(fastpath.compile(graph)(x), refimpl.run(graph, x), strict=True):
        contract.assert_within_ulps(found, expected, sweep.BOUND)


def test_a_literal_cube_leaves_the_general_power_out():
    def size(exponent):
        graph = refimpl.trace(lambda x: x**exponent, np.ones(64, np.float32))
        return len(object_code(graph, host()))

    assert size(3) < size(3.3) / 2


def test_only_huge_angles_need_the_c_library_on_arm():
    x = np.ones(64, np.float32)
    code = object_code(contract.build(every_function, x, x), baseline("aarch64"))
    names = [
        f"\0{name}{suffix}\0".encode() for name in (*sweep.NAMES, "fma") for suffix in ("", "f")
    ]
    assert {it.strip(b"\0") for it in names if it in code} == {b"sinf", b"cosf", b"tanf"}
