"""Naming the step at fault and its cause, and the ways in which a check is asked for and shown."""

import json
import pickle
from functools import partial

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import refimpl
from refimpl import Contract, check
from refimpl.cli.main import main
from refimpl.testing import assert_correct
from tests.benchmarks.oracle.faults import FAULTS, layer_norm
from tests.benchmarks.oracle.workloads import encoder
from tests.plain_numpy import PlainNumpy

X = np.random.default_rng(0).standard_normal((8, 64), np.float32)
#: Backends for the command line.
TF32 = PlainNumpy(fault=FAULTS["tf32 inputs"])
RAISING = PlainNumpy(fault={"matmul": lambda *_: 1 / 0})


def gram(x):
    return x @ x.T


def small_encoder(op_name, which):
    graph, arrays = encoder(np.random.default_rng(0), layers=2, width=32, tokens=8)
    return graph, arrays, [it.source for it in graph.nodes if it.op.name == op_name][which]


@pytest.mark.parametrize(
    ("fault", "op_name", "cause"),
    [
        ("tf32 inputs", "matmul", "consistent with tf32 operands"),
        ("bf16 inputs", "matmul", "consistent with bf16 operands"),
        ("tanh GELU", "gelu", "consistent with the tanh form of GELU"),
        (
            "epsilon 1e-3",
            "layer_norm",
            "consistent with another epsilon under a square root",
        ),
        (
            "unbiased variance",
            "layer_norm",
            "consistent with a mean or a variance that divides by n - 1",
        ),
        ("dropped term", "softmax", "consistent with a sum that drops its last term"),
    ],
)
def test_a_backend_and_even_bare_outputs_lead_to_the_node_and_the_cause(fault, op_name, cause):
    graph, arrays, site = small_encoder(op_name, 1)
    faults = FAULTS | {"epsilon 1e-3": {"layer_norm": partial(layer_norm, shrink=0.01)}}
    backend = PlainNumpy(fault=faults[fault], site=site)
    for candidate in backend, backend.compile(graph)(*arrays):
        report = check(graph, candidate, *arrays)
        assert report.failed
        assert (report.culprit.sources, report.cause) == ((site,), cause)


def test_node_by_node_finds_a_fault_too_small_to_reach_the_output():
    graph, arrays, site = small_encoder("matmul", 0)

    def nudged(_, a, b):
        return (a @ b) * np.where(np.arange(32) == 3, np.float32(1 + 4e-6), np.float32(1))

    backend = PlainNumpy(fault={"matmul": nudged}, site=site)
    assert check(graph, backend, *arrays).verdict == "pass"
    assert check(graph, backend, *arrays, by_kernel=True).culprit.sources == (site,)


def test_a_declared_narrow_product_hides_no_other_fault():
    graph, arrays, site = small_encoder("gelu", 0)
    faults = {"matmul": FAULTS["bf16 inputs"]["matmul"]}
    options = {"contract": Contract(operands="bf16"), "by_kernel": True}
    assert check(graph, PlainNumpy(fault=faults), *arrays, **options).verdict == "pass"
    report = check(graph, PlainNumpy(fault=faults | FAULTS["tanh GELU"]), *arrays, **options)
    assert report.culprit.sources == (site,)


def test_a_fault_that_takes_two_nodes_is_blamed_on_both():
    class BadFusion:
        def compile(self, graph, threads=None, progress=iter):
            fuses = {"sin", "cos"} <= {node.op.name for node in graph.nodes}
            return PlainNumpy(fault={"cos": lambda _, x: x} if fuses else None).compile(graph)

    graph = refimpl.trace(lambda x: np.tanh(np.exp(np.cos(np.sin(np.abs(np.arctan(x)))))), X)
    culprit = check(graph, BadFusion(), X).culprit
    assert [node.op.name for node in culprit.nodes] == ["sin", "cos"]


def test_a_chaotic_graph_is_decided_kernel_by_kernel():
    def logistic(x):
        return refimpl.scan(lambda y, _: (3.9 * y * (1 - y), ()), np.sin(x), np.ones(60))[0]

    x = np.linspace(0.1, 0.9, 5, dtype=np.float32)
    graph = refimpl.trace(logistic, x)
    assert check(graph, "reference", x).verdict == "undecided"
    report = check(graph, "reference", x, by_kernel=True)
    # The sine, and in each step three ops, and a reshape and a broadcast of two constants.
    assert (report.verdict, report.kernels) == ("pass", 1 + 60 * 7)


def test_candidates_of_every_kind():
    graph = refimpl.trace(lambda a, b: {"sum": a + b, "product": a @ b.T}, X, X)
    right = {"product": gram(X), "sum": X + X}
    assert check(graph, right, X, X)
    assert check(graph, (X + X, gram(X)), X, b=X)
    assert check(graph, lambda *, b, a: {"product": a @ b.T, "sum": a + b}, a=X, b=X)
    assert check(graph, lambda p, q: [p + q, p @ q.T], inputs={"b": X, "a": X})
    assert check(graph, lambda a, b: (torch.add(a, b), torch.mm(a, b.T)), *[torch.tensor(X)] * 2)
    assert check(graph, lambda a, b: (a + b, a @ b.T), *[jnp.asarray(X)] * 2)
    for name in "reference", "onnxruntime", "onnx.reference", "torch":
        assert check(graph, name, X, X), name
    assert check(refimpl.trace(gram, X), gram(X).tolist(), X)
    assert check(graph, X + X, X, X).kind == "shape"
    assert check(graph, (X + X, gram(X)[1:]), X, X).kind == "shape"
    assert check(graph, (X + X, gram(X).astype(float)), X, X).kind == "dtype"


def test_bfloat16_arrives_by_torch_and_by_bare_dlpack():
    class Bare:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x = torch.tensor(X, dtype=torch.bfloat16, requires_grad=True)
    graph = refimpl.trace(np.exp, X.astype(ml_dtypes.bfloat16))
    assert check(graph, torch.exp, x)
    assert check(graph, Bare(x.detach().exp()), Bare(x.detach()))
    assert check(graph, torch.exp2, x).verdict == "wrong"


def test_writes_and_state_are_checked_and_the_callers_are_left_alone():
    def accumulate(total, x):
        total += x
        return x * 2

    total = np.ones_like(X)
    graph = refimpl.trace(accumulate, total, X)
    assert check(graph, accumulate, total, X)
    assert check(graph, lambda total, x: x * 2, total, X).worst.name == "total"
    assert (total == 1).all()
    stateful = refimpl.freeze(graph, total=total)
    program = refimpl.Interpreter(stateful)
    program(X)
    assert check(stateful, program, X, by_kernel=True)
    assert np.array_equal(program.state["total"], 1 + X)


def test_a_report_prints_and_keeps_names_as_text():
    graph = refimpl.parse(str(refimpl.trace(gram, X)).replace("test_blame.py", "<b>\\u001b"))
    report = check(graph, TF32, X)
    assert not report
    assert str(report).startswith("wrong")
    assert "tf32 operands" in str(report)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    fields = json.loads(report.to_json())
    assert abs(fields["worst"]["expected"] - gram(X.astype(float))[report.worst.index]) < 1e-12
    assert "matmul" in fields["culprit"]["nodes"]
    nan = check(graph, gram(X) * np.float32("nan"), X, blame=False)
    assert json.loads(nan.to_json(), parse_constant=pytest.fail)["worst"]["got"] == "nan"
    assert pickle.loads(pickle.dumps(refimpl.CheckError(nan))).report.verdict == "wrong"


def test_assert_correct_takes_a_function_or_a_module():
    assert_correct(gram, lambda x: torch.mm(x, x.T), torch.tensor(X))
    with pytest.raises(AssertionError, match="tf32"):
        assert_correct(gram, TF32, X)
    exact, approximate = torch.nn.GELU(), torch.nn.GELU("tanh")
    assert_correct(exact, exact, X)
    with pytest.raises(AssertionError, match="the tanh form of GELU"):
        assert_correct(exact, approximate, torch.tensor(X))


@pytest.mark.parametrize(
    "terms",
    [{"operands": "fp8"}, {"accumulator": "int8"}, {"ulps": -1}, {"ulps": {"add": 1}}, {"fma": 1}],
)
def test_a_bad_contract_is_refused(terms):
    with pytest.raises(refimpl.InputError, match="contract"):
        Contract(**terms)


def test_the_command_and_its_exit_codes(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refimpl.save(refimpl.trace(gram, X), "gram.npz")
    refimpl.save(refimpl.trace(lambda x: np.sin(np.exp(x) * 1e9), X), "chaos.npz")
    np.save("x.npy", X)
    np.save("y.npy", gram(X))
    tf32, raising = (f"tests.refimpl.test_blame:{name}" for name in ("TF32", "RAISING"))
    expected = {
        "gram.npz --against onnxruntime --by-kernel": 0,
        "gram.npz -i x.npy --outputs y.npy": 0,
        "gram.npz --outputs y.npy": 1,
        f"gram.npz --against {tf32} --allow operands=tf32": 0,
        f"gram.npz --against {raising}": 1,
        f"gram.npz --against {tf32} --shrink test_it.py": 1,
        "chaos.npz --against reference": 3,
        "gram.npz --against nothing": 2,
        "gram.npz --against reference --allow fmaa=1": 2,
        "missing.onnx --against reference": 2,
    }
    assert {line: main(["check", *line.split()]) for line in expected} == expected
    assert (tmp_path / "test_it.py").exists()
    capsys.readouterr()
    main(["check", "gram.npz", "--against", tf32, "--json"])
    assert json.loads(capsys.readouterr().out)["cause"] == "consistent with tf32 operands"
