"""For each of ONNX's test cases whose values differ here, evidence that it is at fault."""

import re

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import refimpl
from tests.conformance.onnx_nodes import EXPLANATIONS, WRONG_VALUES, all_cases, compare, listed
from tests.onnx_runtimes import in_onnx_runtime

DIFFERING = {name for name, reason in listed("reference").items() if WRONG_VALUES in reason}


class Softmax(OpRun):
    """Correctly rounded. In float16, onnx.reference rounds after each of its four steps."""

    op_domain = ""

    def _run(self, x, axis=-1):
        powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
        return ((powers / powers.sum(axis, keepdims=True)).astype(x.dtype),)


def by_onnx_reference(model, *inputs, new_ops=None):
    feeds = {info.name: x for info, x in zip(model.graph.input, inputs, strict=True)}
    return ReferenceEvaluator(model, new_ops=new_ops).run(None, feeds)


def with_an_exact_softmax(model, *inputs):
    return by_onnx_reference(model, *inputs, new_ops=[Softmax])


def inverse_dft_in_float64(_, x, axis=1):
    y = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=int(axis))
    return [np.stack([y.real, y.imag], -1).astype(x.dtype)]


#: Another implementation, which gives truefold's result and so fails the case too.
WITNESSES = {
    "averagepool": in_onnx_runtime,
    "dft_inverse": inverse_dft_in_float64,
    "logsoftmax": by_onnx_reference,
    "attention": with_an_exact_softmax,
}
RANDOM = "bernoulli|training_dropout"


def differing(pattern):
    cases = [it for it in all_cases() if it.name in DIFFERING and re.search(pattern, it.name)]
    assert cases
    for case in cases:
        ((inputs, expected),) = case.data_sets
        found = refimpl.onnx_backend.prepare(case.model).run(list(inputs))
        yield case, inputs, list(found), list(expected)


def test_every_difference_has_an_explanation_and_evidence():
    for patterns in EXPLANATIONS, [*WITNESSES, RANDOM]:
        assert not [name for name in DIFFERING if not re.search("|".join(patterns), name)]


@pytest.mark.parametrize("pattern", WITNESSES)
def test_another_implementation_agrees_with_truefold_and_not_with_the_case(pattern):
    for case, inputs, found, expected in differing(pattern):
        witness = WITNESSES[pattern](case.model, *inputs)
        compare(found, witness, case)
        with pytest.raises(AssertionError, match=WRONG_VALUES):
            compare(witness, expected, case)


def test_the_random_cases_differ_only_in_what_was_drawn():
    for case, (x, *others), found, _ in differing(RANDOM):
        if "bernoulli" in case.name:
            assert np.isin(found[0], [0, 1]).all()
            continue
        kept = found[1] if len(found) > 1 else found[0] != 0
        assert kept.any() and not kept.all()
        compare(found[0], np.where(kept, x / (1 - others[0]), 0).astype(x.dtype), case)
