import math
import shutil
import subprocess

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpath
import refimpl
from fastpath.cpu.fingerprints import fingerprint
from refimpl import TensorType
from refimpl.errors import InputError, KernelError, MissingKernelError
from refimpl.handlers import kernels_of, loops_over, ops
from tests.custom_ops import X, bump_op, extremes_op, own_registry, scale_op, shift_op

__all__ = ["own_registry"]
ROWS = TensorType("float32", ["n", 4])
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def compiled(function, *examples):
    return fastpath.compile(refimpl.trace(function, *examples))


def scale_by_loops(x, k, result):
    for index in np.ndindex(x.shape):
        result[index] = x[index] * k


def build(op, body, path):
    path.with_suffix(".c").write_text(f"{op.c_declaration('kernel').rstrip()[:-1]} {{ {body} }}")
    command = ["cc", "-shared", "-fPIC", "-Werror", path.with_suffix(".c"), "-o", path]
    subprocess.run(command, check=True)
    return path


def test_a_picture_of_a_program_shows_the_arguments_of_the_call(tmp_path):
    scale = scale_op()
    scale.numba()(scale_by_loops)
    refimpl.draw(compiled(lambda x: scale(x, 0.5), X)).save(tmp_path / "program.dot")
    assert "k=0.5" in (picture := (tmp_path / "program.dot").read_text())
    assert "CustomCall" not in picture


def test_a_lowering_fuses_with_its_neighbours():
    scale = scale_op()
    scale.lowering(lambda index, x, k: x[index] * k)
    graph = refimpl.trace(lambda x: scale(x.T + 1, 0.5) - 3, ROWS)
    program = fastpath.compile(graph)
    assert len(program.kernels) == 1 < len(kernels_of(graph))
    assert_array_equal(program(X), (X.T + 1) * 0.5 - 3)


def test_lowerings_with_reductions_and_several_results():
    @refimpl.custom_op("demo::split(Tensor x) -> (Tensor, Tensor)")
    def split(x):
        return x - x.sum(1, keepdims=True), x @ x.T

    split.type_rule(lambda x: (x, TensorType(x.dtype, x.shape[:1] * 2)))

    @split.lowering
    def _(index, x, result):
        (step,), variables = loops_over(x.shape[1:], inside=index if result else index[:1])
        if result:
            return ops.dot(variables, x[index[0], step], x[index[1], step])
        return x[index] - ops.reduction("add", variables, x[index[0], step])

    def function(x):
        rest, products = split(x * 2)
        return rest + 1, rest.T * 2, products - 1

    for example, x in (ROWS, X), (X[:, :1], X[:, :1]):
        for found, expected in zip(compiled(function, example)(x), function(x), strict=True):
            assert_array_equal(found, expected)


def test_an_op_that_only_has_an_effect_still_runs():
    ensure = refimpl.custom_op("demo::ensure(Tensor is_fine) -> ()")

    @ensure.numba
    def _(is_fine):
        if not is_fine[()]:
            raise ValueError

    program = compiled(lambda x: (ensure(x.sum() > 0), x)[1], X)
    assert_array_equal(program(X), X)
    with pytest.raises(KernelError, match="demo::ensure"):
        program(-X)


def test_jit_writes_through_every_kind_of_kernel_and_in_loops():
    bump, shift = bump_op(), shift_op()
    shift.lowering(lambda index, x, k, *, out: x[index] + k)

    @bump.numba
    def _(x, by):
        for at in range(len(x)):
            x[at] += by

    @fastpath.jit
    def function(x, out):
        before = x[1] * 1
        bump(x[1], 10)
        shift(x, 2, out=out)
        return refimpl.while_loop(lambda v: v[0] < 20, lambda v: bump(v.copy(), 10), before)

    for rows in 3, 2:
        x, out = X[:rows].copy(), np.zeros_like(X[:rows])
        assert_array_equal(function(x, out), X[1] + 30)
        assert_array_equal(x, (X + np.float32([[0], [10], [0]]))[:rows])
        assert_array_equal(out, x + 2)


def test_a_numba_kernel_is_stepped_and_checked_as_any_launch_and_its_indices_are_guarded(capsys):
    extremes = extremes_op()

    @extremes.numba(dtypes="float32")
    def _(x, top, places):
        for row in range(x.shape[0]):
            top[row] = x[row].max()
        for column in range(x.shape[1]):
            places[column] = x[:, column].argmin()

    def function(x):
        top, places = extremes(-x)
        return top[:2][places]

    graph = refimpl.trace(function, ROWS)
    program = fastpath.compile(graph)
    with refimpl.debug("print", kernels="demo::extremes*"):
        assert_array_equal(program(X[:2]), function(X[:2]))
    assert "demo::extremes@test_custom_kernels.py" in "".join(capsys.readouterr())
    assert refimpl.check(graph, program, X[:2], by_kernel=True).verdict == "pass"
    with pytest.raises(refimpl.BadIndexError):
        program(X)


def test_a_numba_kernel_takes_every_type_of_argument_and_may_raise():
    op = refimpl.custom_op(
        "demo::mix(Tensor[] xs, Tensor? bias, SymInt n, int[] taps, str mode) -> Tensor",
        type_rule=lambda xs, *_: TensorType("float64", ()),
    )

    @op.numba
    def _(xs, bias, n, taps, mode, result):
        if xs[0][0, 0] > 0:
            raise ValueError
        result[()] = math.exp(xs[1][0, 1]) + n * taps[1] + len(mode) + (bias is None)

    program = compiled(lambda x: op([x, -x], None, x.shape[0] * 2, [1, 10], "abc"), ROWS)
    assert_allclose(program(X), math.e + 64, rtol=1e-6)
    with pytest.raises(KernelError, match=r"demo::mix.*status 1.*test_custom_kernels.py"):
        program(-X)


def test_a_numba_kernel_may_use_arrays_and_lists_of_its_own():
    scale = scale_op()

    @scale.numba
    def _(x, k, result):
        rows = [row * k for row in x.reshape(-1, 2)]
        for at in range(len(rows)):
            result.reshape(-1, 2)[at] = rows[at]

    x = np.arange(400, dtype=np.float32).reshape(-1, 4)
    assert_array_equal(compiled(lambda x: scale(x), ROWS)(x), 2 * x)


@needs_cc
def test_a_c_kernel_takes_every_type_of_argument_and_may_fail(tmp_path):
    op = refimpl.custom_op(
        "demo::mix(Tensor[] xs, Tensor? bias, Tensor(a!) count, SymInt n, float k, float[] fs, "
        "int? default, int? limit, bool flag, str mode, ScalarType to) -> Tensor",
        type_rule=lambda *_: TensorType("float64", [13]),
    )
    body = """
        const float *x = xs[1].data;
        double found[] = {xs_count, xs[1].shape[0], xs[1].rank, xs[1].dtype, x[1], !bias, n, k,
                          fs[fs_count - 1], !default_ + *limit, flag, mode[8] + mode[9], to};
        for (int at = 0; at < 13; at++) ((double *)result0->data)[at] = found[at];
        *(int64_t *)count->data += 1;
        return x[0] < 0 ? -7 : 0;"""
    op.c_function(build(op, body, tmp_path / "mix.so"), "kernel")

    def function(x, count):
        size = x.shape[0] * 2
        return op(
            [x[0], -x], None, count, size, -np.inf, [1, 0.1], None, 5, True, "abcdefghi", "int32"
        )

    program, count = compiled(function, ROWS, np.array(0)), np.array(41)
    assert program(X, count).tolist() == [2, 3, 2, 6, 1, 1, 6, -np.inf, 0.1, 6, 1, ord("i"), 3]
    assert count == 42
    with pytest.raises(KernelError, match=r"demo::mix.*status -7"):
        program(-X, count)


@needs_cc
def test_a_library_that_is_rebuilt_or_wrong_is_noticed(tmp_path):
    op = refimpl.custom_op("demo::f() -> Tensor", type_rule=lambda: TensorType("int32", ()))
    op.c_function(tmp_path / "f.so", "kernel")
    with pytest.raises(KernelError, match=r"f\.so cannot be read"):
        compiled(lambda: op())
    refimpl.save(refimpl.trace(lambda: op()), tmp_path / "model.npz")
    for number in 1, 2:
        build(op, f"*(int *)result0->data = {number}; return 0;", tmp_path / "f.so")
        assert fastpath.compile(tmp_path / "model.npz")() == number
    other = refimpl.custom_op("demo::g() -> Tensor", type_rule=lambda: TensorType("int32", ()))
    other.c_function(tmp_path / "f.so", "absent")
    with pytest.raises(KernelError, match="absent cannot be loaded"):
        compiled(lambda: other())


def test_the_cache_notices_a_change_in_a_numba_kernel_or_in_what_it_calls():
    template = """
@numba.njit
def helper():
    return TABLE[0] + {}
def kernel(result):
    result[()] = helper() + {}"""
    for table, inner, outer in (1, 10, 100), (2, 10, 100), (2, 20, 100), (2, 20, 200):
        exec(template.format(inner, outer), module := {"numba": numba, "TABLE": np.array([table])})
        op = refimpl.custom_op("demo::f() -> Tensor", replace=True)
        op.type_rule(lambda: TensorType("int64", ()))
        op.numba(module["kernel"])
        assert compiled(lambda op=op: op())() == table + inner + outer


@pytest.mark.parametrize(
    ("decorator", "call"),
    [
        ("overload(helper)", "helper(result)"),
        ("overload_method(types.Array, 'one')", "result.one()"),
    ],
)
def test_the_cache_notices_a_change_in_an_overload(decorator, call, monkeypatch):
    template = f"""
def helper(x): ...
@numba.extending.{decorator}
def typed(x):
    return lambda x: %d
def kernel(result):
    result[()] = {call}"""

    def of(number):
        with monkeypatch.context() as patch:  # as in a new process
            for part in "functions", "attributes", "globals":
                patch.setattr(numba.core.typing.templates.builtin_registry, part, [])
            exec(template % number, module := {"numba": numba, "types": numba.types})
            return fingerprint(module["kernel"])

    assert of(1) == of(1) != of(2)


def test_code_that_numba_made_before_a_global_changed_is_not_cached_for_its_new_value():
    text = "@numba.njit\ndef helper(): return STEP\ndef kernel(x): x[...] = helper()"
    exec(text, stale := {"numba": numba, "STEP": 1})
    stale["helper"]()
    stale["STEP"] = 2
    exec(text, fresh := {"numba": numba, "STEP": 2})
    assert fingerprint(stale["kernel"]) != fingerprint(fresh["kernel"])


def test_a_fingerprint_repeats_only_if_all_that_a_function_uses_is_the_same():
    def of(helper):
        exec(f"{helper}\ndef kernel(x): x[...] = np.exp(helper(x))", module := dict(globals()))
        return fingerprint(module["kernel"])

    plain = "@numba.njit\ndef helper(x): return x + 1"
    assert of(plain) == of(plain) != of(plain.replace("njit", "njit(fastmath=True)"))
    for text in plain.replace("njit", "vectorize"), "class helper: step = 1":
        assert of(text) != of(text.replace("1", "2"))


def test_kernels_are_chosen_by_backend_and_dtype_and_duplicates_are_refused():
    scale = scale_op()
    for mark, options in enumerate(
        [
            {},
            {"dtypes": ["float64", "int8"]},
            {"dtypes": {"x": "int8"}, "backend": "fastpath"},
            {"dtypes": "float32", "backend": "fastpath-cuda"},
        ]
    ):
        scale.lowering(lambda index, x, k, mark=mark: ops.constant(mark, x.dtype), **options)
    arrays = [X[0].astype(it) for it in ("float32", "float64", "int8")]
    results = compiled(lambda *xs: [scale(x) for x in xs], *arrays)(*arrays)
    assert [it[0] for it in results] == [0, 1, 2]
    for options in {"backend": None}, {"dtypes": ["int16", "int8"]}:
        with pytest.raises(InputError, match="demo::scale already has a kernel for"):
            scale.numba(scale_by_loops, **options)
    scale.numba(scale_by_loops, dtypes="int16")  # what was refused left nothing behind


def test_all_missing_kernels_are_listed_and_the_reference_never_stands_in():
    scale, extremes = scale_op(), extremes_op()
    scale.numba(scale_by_loops, dtypes="float64")

    def function(x):
        return scale(x), refimpl.cond(x[0, 0] > 0, lambda: extremes(x)[0], lambda: x[:, 0])

    listed = r"scale has no kernel for fastpath \(x: float32\).*extremes has no kernel"
    with pytest.raises(MissingKernelError, match=listed):
        compiled(function, X)
    with pytest.raises(MissingKernelError, match=listed):  # on both sides of a size from data
        compiled(lambda x: extremes(x[scale(x)[:, 0] > 0]), X)
    assert_array_equal(compiled(lambda x: x + scale(X), X)(X), 3 * X)  # which is folded


def test_check_runs_every_kernel_that_fits():
    def off_by_a_little(x, k, result):
        for index in np.ndindex(x.shape):
            result[index] = x[index] * k + 1e-3

    scale = scale_op()
    scale.numba(scale_by_loops, dtypes="float32")
    scale.lowering(lambda index, x, k: x[index] * k)
    scale.numba(off_by_a_little, dtypes="float64")
    report = scale.check(X, 0.3)
    assert report.verdict == "pass" and len(report.problems) == 3
    scale.numba(scale_by_loops, backend="nowhere")
    assert scale.check(X, 0.3).verdict == "undecided"
    scale.numba(off_by_a_little)  # which no call would reach
    (wrong,) = (part for part, found in scale.check(X, 0.3).problems.items() if found)
    assert wrong == "the Numba function for fastpath (every dtype)"


def writes_its_operand(x, k, result):
    x[0, 0] = 1


def prints(x, k, result):
    print(k)


@pytest.mark.parametrize(
    ("kind", "function", "problem"),
    [
        ("numba", writes_its_operand, "readonly"),
        ("numba", prints, "may need only the C library"),
        ("numba", lambda x, k, result: k, "return nothing"),
        (
            "lowering",
            lambda index, x, k: ops.cast(x[index], np.dtype("f8")),
            "float64, not float32",
        ),
        ("lowering", lambda index, x, k: x[index], "from the reference: output0["),
        ("lowering", lambda index, x: x[index], "the lowering of demo::scale raised TypeError"),
    ],
)
def test_check_names_a_kernel_that_breaks_the_schema(kind, function, problem):
    scale = scale_op()
    getattr(scale, kind)(function)
    report = scale.check(X)
    assert not report and problem in str(report)


@needs_cc
def test_check_sees_a_c_kernel_write_its_operand(tmp_path):
    scale, x = scale_op(), X.copy()
    body = """float *in = x->data, *out = result0->data;
        for (int at = 0; at < 12; at++) out[at] = in[at] *= k;
        return 0;"""
    scale.c_function(build(scale, body, tmp_path / "scale.so"), "kernel")
    assert list(scale.check(x).problems.values()) == [
        [],
        ["it writes to 'x', which the schema does not declare"],
    ]
    assert_array_equal(x, X)
