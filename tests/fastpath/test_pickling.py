"""Graphs and programs as pickles and copies, in this process and in others."""

import copy
import multiprocessing
import pickle
import sys
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath import pickling
from refimpl import TensorType
from refimpl.ir.types import bfloat16
from refimpl.schemas.registry import DEFINITIONS
from tests.contract import assert_same_bits
from tests.custom_ops import own_registry, scale_op
from tests.executors import EXECUTORS, tiny_gpu
from tests.forking import in_forked_child, needs_fork
from tests.random_graphs import random_case

__all__ = ["own_registry", "tiny_gpu"]

random = np.random.default_rng(0)
WEIGHT = random.integers(-3, 4, (16, 24)).astype(np.float32)
X = random.integers(-3, 4, (2, 16)).astype(np.float32)
ROWS = TensorType("float32", ("n", 16))
Pair = namedtuple("Pair", "first second")


def through_pickle(item):
    return pickle.loads(pickle.dumps(item))


def out_of_band(item):
    """As Dask sends things: arrays travel apart, in read-only memory that is then used again."""
    buffers = []
    data = pickle.dumps(item, 5, buffer_callback=buffers.append)
    received = [bytearray(b"?") + buffer.raw() for buffer in buffers]
    loaded = pickle.loads(data, buffers=[memoryview(part)[1:].toreadonly() for part in received])
    for part in received:
        part[:] = bytes(len(part))
    return loaded


def accumulate(total, x):
    total += x[0] @ WEIGHT
    return total * 2


def with_state(function=accumulate):
    start = np.zeros(24, np.float32)
    return refimpl.freeze(refimpl.trace(function, start, ROWS), total=start)


def after(calls):
    return X[0] @ WEIGHT * 2 * calls


@pytest.mark.parametrize("copier", [through_pickle, out_of_band, copy.deepcopy])
def test_a_graph_keeps_its_text_its_structure_and_its_read_only_arrays(copier):
    def function(total, x):
        total += 1
        grown = refimpl.while_loop(lambda row: row[0] < 9, lambda row: row * 2, total)
        return {"pair": Pair(x @ WEIGHT, grown), "half": x.astype(bfloat16())}

    graph = with_state(function)
    expected = refimpl.run(graph, X)
    copied = copier(graph)
    assert str(copied) == str(graph)
    found = refimpl.run(copied, X)
    assert type(found["pair"]) is Pair
    assert_same_bits([*found["pair"], found["half"]], [*expected["pair"], expected["half"]])
    constants = [node.op.value for node in copied.walk() if node.op.name == "constant"]
    assert not any(array.flags.writeable for array in (*constants, *copied.state.values()))
    with pytest.raises(TypeError):
        copied.metadata["a"] = "b"


def test_random_graphs_keep_their_text():
    for seed in range(15):
        graph = random_case(seed).graph
        assert str(through_pickle(graph)) == str(graph)


def test_a_long_graph_needs_no_recursion():
    def function(x):
        for _ in range(sys.getrecursionlimit()):
            x = -x
        return x

    graph = refimpl.trace(function, X)
    assert len(through_pickle(graph).nodes) == len(copy.deepcopy(graph).nodes) == len(graph.nodes)


@pytest.mark.parametrize("copier", [out_of_band, copy.deepcopy])
@pytest.mark.parametrize("make", EXECUTORS)
def test_a_copy_goes_on_from_the_state_and_then_has_its_own(make, copier):
    program = make(with_state())
    unused = copy.copy(program)
    program(X)
    copied = copier(copier(program))
    assert_same_bits([copied(X), copied(X), program(X)], [after(2), after(3), after(2)])
    assert_same_bits(unused(X), after(1))
    assert repr(copied) == repr(program)


@pytest.mark.parametrize("make", EXECUTORS)
def test_a_size_that_depends_on_data(make):
    def function(total, x):
        total += 1
        return x[x > 0] * total[0]

    program = make(with_state(function))
    program(X)
    copied = through_pickle(program)
    assert_same_bits(copied(X), X[X > 0] * 2)
    assert copied.graph.bound_symbols == program.graph.bound_symbols


@pytest.mark.parametrize("make", EXECUTORS[1:])
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_program_keeps_the_precision_that_it_was_compiled_with(make, is_elsewhere, monkeypatch):
    x = np.full((2, 2), 1 + 2**-10, np.float32)
    graph = refimpl.trace(lambda x: x @ x, x)
    with refimpl.precision("bf16"):
        narrow = pickle.dumps(make(graph))
    exact = pickle.dumps(make(graph))
    if is_elsewhere:
        monkeypatch.setattr(pickling, "key_of", lambda _: "another CPU")
    assert pickle.loads(narrow)(x)[0, 0] == 2
    with refimpl.precision("bf16"):
        assert_same_bits(pickle.loads(exact)(x), x @ x)


def test_the_code_is_not_used_on_another_cpu(monkeypatch):
    program = fastpath.compile(with_state())
    program(X)
    data = pickle.dumps(program)
    for code in program._image.code.values():
        assert code.data in data
        data = data.replace(code.data, bytes(len(code.data)))
    monkeypatch.setattr(pickling, "key_of", lambda _: "another CPU")
    assert_same_bits(pickle.loads(data)(X), after(2))


def test_a_pickle_has_each_weight_once_and_can_show_its_kernels(capsys):
    weight = random.standard_normal((16, 2048), np.float32)
    program = fastpath.compile(refimpl.trace(lambda x: x @ weight, ROWS))
    assert weight.nbytes < len(pickle.dumps(program)) < 1.2 * weight.nbytes
    copied = through_pickle(program)
    assert copied.code == program.code
    with refimpl.debug("names"):
        assert_same_bits(copied(X), program(X))
    assert "before_launch" in capsys.readouterr().out


@pytest.mark.parametrize("function", [lambda x: x[0] @ WEIGHT, lambda x: x[x > 0] * 2])
def test_a_program_from_the_cache_no_longer_needs_its_file(function, tmp_path):
    refimpl.save(refimpl.trace(function, ROWS), path := tmp_path / "model.npz")
    fastpath.compile(path)
    data = pickle.dumps(fastpath.compile(path))
    path.unlink()
    assert_same_bits(pickle.loads(data)(X), function(X))
    assert pickle.loads(data).kernels


def test_a_custom_kernel_travels_as_machine_code():
    scale = scale_op()
    scale.lowering(lambda index, x, k: x[index] * k)
    graph = refimpl.trace(scale, X)
    compiled, interpreted = map(pickle.dumps, [fastpath.compile(graph), refimpl.Interpreter(graph)])
    DEFINITIONS.clear()
    assert_same_bits(through_pickle(pickle.loads(compiled))(X), X * 2)
    interpreter = pickle.loads(interpreted)  # a pool would hang if its worker failed here
    with pytest.raises(refimpl.TruefoldError, match="demo::scale is not registered"):
        interpreter(X)


def test_a_spawned_process_runs_programs_without_the_compiler():
    programs = [fastpath.compile(with_state()), refimpl.Interpreter(with_state())]
    for program in programs:
        program(X)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_bits([pool.submit(call, X).result() for call in programs], [after(2)] * 2)
        assert not pool.submit(eval, "'fastpath.compiler' in __import__('sys').modules").result()


@needs_fork
def test_a_program_comes_back_from_a_forked_child():
    compiled = in_forked_child(partial(fastpath.compile, with_state()))
    assert_same_bits(compiled(X), after(1))
