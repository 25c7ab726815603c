"""The oracle on compiled programs, with faults planted in the code generator."""

import dataclasses

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath import compiler
from fastpath.loopir.statements import Assign, rewrite
from fastpath.loopir.values import Op

X = np.random.default_rng(0).standard_normal((24, 24), np.float32)


def network(x):
    def step(y, row):
        return np.sin(y @ x) + row, ()

    hidden = np.concatenate([np.tanh(x @ x), x])[::2]
    return refimpl.scan(step, hidden, x[:3])[0]


def miscompile(monkeypatch, right, wrong):
    def mistake(statement):
        match statement:
            case Assign(target, Op(name, operands)) if name == right:
                return [Assign(target, Op(wrong, operands))]

    def generate(*arguments, generate=compiler.generate):
        source = generate(*arguments)
        function = rewrite(source.function, mistake)
        return dataclasses.replace(source, function=function, text=str(function))

    monkeypatch.setattr(compiler, "generate", generate)


def test_a_checked_program_answers_as_any_other_and_steps_its_state_once():
    def accumulate(total, x):
        total += network(x)
        return total * 1

    graph = refimpl.freeze(refimpl.trace(accumulate, X.copy(), X), total=np.zeros_like(X))
    checked, plain = fastpath.compile(graph, check=True), fastpath.compile(graph)
    for _ in range(2):
        assert np.array_equal(checked(X), plain(X))
    assert checked.report.verdict == "pass"
    assert checked.report.kernels >= 5
    assert checked.threads == plain.threads


@pytest.mark.parametrize(("right", "wrong"), [("tanh", "erf"), ("sin", "tan")])
def test_the_first_bad_kernel_is_named_with_its_line(monkeypatch, right, wrong):
    miscompile(monkeypatch, right, wrong)
    checked = fastpath.jit(network, check=True)
    for _ in range(2):
        with pytest.raises(refimpl.CheckError) as caught:
            checked(X)
    culprit = caught.value.report.culprit
    assert right in [node.op.name for node in culprit.nodes]
    line = network.__code__.co_firstlineno + (4 if right == "tanh" else 2)
    assert any(source.endswith(f":{line}") for source in culprit.sources)


def test_a_program_whose_sizes_depend_on_data_is_checked_too(monkeypatch):
    miscompile(monkeypatch, "tanh", "erf")
    graph = refimpl.trace(lambda x: np.tanh(x[x > 0]), X)
    with pytest.raises(refimpl.CheckError):
        fastpath.compile(graph, check=True)(X)
    assert "tanh" in refimpl.check(graph, "fastpath", X).culprit.name
