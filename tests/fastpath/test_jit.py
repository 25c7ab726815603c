import numpy as np
import pytest

import fastpath
import refimpl
from tests.contract import assert_same_bits

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_every_way_to_apply_it():
    @fastpath.jit
    def bare(x):
        """Its own words."""
        return x + 1

    @fastpath.jit(threads=1)
    def with_options(x):
        return bare(x) * 2

    assert bare.__doc__ == "Its own words."
    assert_same_bits(
        [bare(X), with_options(x=X), fastpath.jit(np.negative)(X)], [X + 1, (X + 1) * 2, -X]
    )


def test_strided_read_only_unaligned_and_swapped_arrays():
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 6)
    double = fastpath.jit(lambda x: x * 2)
    for x in (
        X[::-1, ::2],
        X.T,
        np.broadcast_to(X[0], (3, 6)),
        unaligned,
        X.astype(">f4"),
        X[0, 1],
        X[:0],
    ):
        assert_same_bits(double(x), x * 2)


def test_numbers_are_inputs_until_their_values_are_needed():
    compiled = fastpath.jit(
        lambda x, rate, axis, negate=False: (-x if negate else x).sum(axis) * rate, strict=True
    )
    compiled(X, 0.5, 0)
    assert_same_bits(compiled(X, 0.1, 0), X.sum(0) * 0.1)
    assert len(fastpath.explain(compiled).compiled) == 1
    assert_same_bits(compiled(X, 3, 1, negate=True), -X.sum(1) * 3)
    assert_same_bits(compiled(X, np.float64(0.1), (0, 1)), X.sum() * np.float64(0.1))


def test_fixed_numbers_that_compare_equal_are_told_apart():
    compiled = fastpath.jit(lambda x, pair: x * pair[0])
    for number in 0.0, -0.0, 0, False:
        assert_same_bits(compiled(np.int8([1]), (number,)), np.int8([1]) * number)


def test_python_ints_keep_pythons_arithmetic():
    def function(x, n):
        return x * float(2**n) + n * n * n

    compiled = fastpath.jit(function)
    for n in 3, 70:
        assert_same_bits(compiled(X, n), function(X, n))
    assert_same_bits(fastpath.jit(lambda x, n: x + n * n)(X, 2**40), X + 2**80)


def test_a_written_view_is_written_in_the_callers_array():
    x = X.copy()
    fastpath.jit(lambda part: part.__imul__(2))(x[:, ::2])
    assert_same_bits(x, X * np.float32([2, 1] * 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastpath.jit(np.exp, device="tpu"), "device 'tpu'"),
        (lambda: fastpath.jit(np.exp, threads=0), "threads must be"),
        (lambda: fastpath.jit(np.exp, X), "second argument is the device"),
        (lambda: fastpath.jit("cpu"), "expected a function"),
        (lambda: fastpath.compile(np.exp), "expected a graph"),
        (lambda: fastpath.jit(np.exp, strict=True)(X.astype("m8[s]")), "dtype timedelta64"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(refimpl.TruefoldError, match=message):
        call()


@pytest.mark.parametrize("function", [lambda x: np.exp(x), lambda x: np.exp(x[x > 3])])
def test_a_program_shows_its_kernels_and_their_code(function):
    program = fastpath.compile(refimpl.trace(function, X))
    assert "ops.exp(" in repr(program.kernels)
    assert "@test_jit.py" in program.code and "= exp(" in program.code
    assert program.code.count("# launch") == len(program.kernels)
