"""Every pointwise record and every cast on special values, and the traps."""

import mpmath
import numpy as np
import pytest

import refimpl
from fastpath.cuda.program import compile_for
from refimpl.ir.op import Accuracy
from refimpl.ir.types import BOOL, FLOAT16, bfloat16, kind_of
from refimpl.ops.pointwise import Bitcast
from refimpl.ops.transcendental import Erfc
from refimpl.tensor import apply
from tests.conformance.test_pointwise_ops import RECORDS, cast_by_the_contract
from tests.contract import EVERY_DTYPE, assert_same_bits, assert_within_ulps, build, special_values
from tests.cuda.devices import needs_the_extra, on, sample
from tests.traps import TRAPS

pytestmark = needs_the_extra


def records_for(dtype):
    return [record for record in RECORDS if kind_of(dtype) in record.kinds]


def every_op(x, y):
    operands = {1: [x], 2: [x, y], 3: [x < y, x, y]}
    return [apply(record(), *operands[record.arity]) for record in records_for(x.dtype)]


def same_width(dtype):
    return [
        it
        for it in EVERY_DTYPE.values()
        if it.itemsize == dtype.itemsize and BOOL not in (it, dtype)
    ]


def every_cast(x):
    casts = [x.astype(it) for it in EVERY_DTYPE.values()]
    return casts + [x.then(Bitcast(it)) for it in same_width(x.dtype)]


@on("tiny")
@pytest.mark.parametrize("name", sample(EVERY_DTYPE, "bool", "i8", "u64", "f32"))
def test_pointwise_ops(name, device):
    values = special_values(EVERY_DTYPE[name])
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    graph = build(every_op, x, y)
    results = compile_for(device, graph)(x, y), refimpl.run(graph, x, y)
    for record, found, expected in zip(records_for(x.dtype), *results, strict=True):
        if record.accuracy is Accuracy.EXACT:
            assert_same_bits(found, expected, record.name)
        else:
            assert_within_ulps(found, expected, 4, record.name)


@on("tiny")
def test_erfc_in_float64(device):
    random, edges = np.random.default_rng(0), [0.25, 0.5, 1, 2, 4, 27.2, 30, np.inf, -np.inf, -0.0]
    x = np.concatenate([random.uniform(-3, 5, 120), random.uniform(5, 27, 20), edges])
    program = compile_for(device, build(lambda x: apply(Erfc(), x), x))
    with mpmath.workprec(100):
        assert_within_ulps(program(x), np.array([float(mpmath.erfc(it)) for it in x]), 3)
    assert np.isnan(program(x * np.nan)).all()


@on("tiny")
@pytest.mark.parametrize("name", EVERY_DTYPE)
def test_casts(name, device):
    x = special_values(EVERY_DTYPE[name])
    expected = [np.array([cast_by_the_contract(it, to) for it in x]) for to in EVERY_DTYPE.values()]
    expected += [x.view(it) for it in same_width(x.dtype)]
    assert_same_bits(compile_for(device, build(every_cast, x))(x), expected)


@on("tiny")
def test_a_cast_to_16_bits_rounds_once(device):
    """Each is just past a tie, onto which a float32 would fall."""
    doubles, integers = (
        np.array([1 + 2**-11 + 2**-40, -1 - 2**-8 - 2**-40]),
        np.array([2**40 + 2**32 + 1]),
    )
    graph = build(
        lambda x, i: [x.astype(FLOAT16), x.astype(bfloat16()), i.astype(bfloat16())],
        doubles,
        integers,
    )
    half, brain, large = (it.astype(float) for it in compile_for(device, graph)(doubles, integers))
    assert (half[0], brain[1], large[0]) == (1 + 2**-10, -1 - 2**-7, 2**40 + 2**33)


@on("tiny")
@pytest.mark.parametrize("trap", TRAPS)
def test_traps(trap, device):
    function, examples = TRAPS[trap]
    ours, numpys = ([example.copy() for example in examples] for _ in range(2))
    program = compile_for(device, refimpl.trace(function, *examples))
    assert_same_bits([program(*ours), ours], [function(*numpys), numpys])
