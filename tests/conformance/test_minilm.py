"""A real model, against ONNX Runtime."""

import onnxruntime
import pytest

import fastpath
import refimpl
from refimpl.cli.timing import relative_difference
from tests.conformance.onnx_models import downloaded
from tests.contract import assert_same_bits
from tests.minilm import MINILM, sentences

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def session():
    return onnxruntime.InferenceSession(downloaded(MINILM))


def test_one_compile_serves_every_size(session):
    program = fastpath.compile(MINILM, threads=2)
    for batch, length in (1, 1), (3, 37), (1, 128), (1, 512):
        inputs = sentences(batch, length)
        assert relative_difference(program(**inputs), session.run(None, inputs)) < 1e-5
    assert program.arena_bytes(batch_size=1, sequence_length=128) <= 4_000_000
    with pytest.raises(refimpl.InputError, match="sequence_length = 513"):
        program(**sentences(1, 513))
    with pytest.raises(refimpl.BadIndexError, match=r"30522 is out of range .*word_embeddings"):
        program(**sentences(1, 1) | {"input_ids": [[30522]]})


def test_the_interpreter_agrees_and_folding_keeps_its_bits(session):
    graph, inputs = refimpl.load(MINILM), sentences(3, 37)
    found = refimpl.run(graph, **inputs)
    assert relative_difference(found, session.run(None, inputs)) < 1e-5
    assert_same_bits(refimpl.run(refimpl.constant_fold(graph), **inputs), found)
