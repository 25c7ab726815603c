"""What else eager PyTorch does besides computing values: rounding, raising and laying out memory.

Each expected result is eager PyTorch's. Tracing has a fixed cost, so one program holds many cases.
PYTEST_DONT_REWRITE, since Dynamo must see a plain `assert`.
"""

import pytest
import torch
from torch.nn import functional

import refimpl
from refimpl.frontends.torch.arrays import array_from_torch
from tests.refimpl.test_torch import fresh_torch as fresh_torch
from tests.refimpl.test_torch import interpreted, read, run

tensor = torch.tensor


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


def assert_same(found, expected, **options):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_op_rounds_as_eager_does(dtype):
    def function(x, w, tenth, rows):
        # Sums of these are exact in float32, whatever their order, but not in 16 bits.
        sums = [
            torch.addmm(x, x, w, alpha=2**-9),
            functional.linear(x / 64, w, x[0] / 8),
            functional.linear(x / 64, w, x / 8),
            functional.conv1d(x[None] / 64, w[..., None], x[0] / 8),
            (x * 128).mean(0),
            (x.float() + 2**-4).mean(0, dtype=dtype),
            x.sum(0),
            x.cumsum(0),
            x.index_add(0, rows, w * 7),
        ]
        kept = [x * 0.1, x * tenth, x / tenth, x.div(0.1, rounding_mode="trunc")]
        rounded = [tenth * x, x / 512 + 0.1, x % 0.1, x.fmod(0.1)]
        return *sums, *kept, *rounded

    x, w = torch.randint(-255, 256, (2, 16, 16)).to(dtype)
    tensors = x, w, tensor(0.1), torch.arange(16) % 3
    assert_same(run(read(function, *tensors), *tensors), function(*tensors))


def _asserts(x):
    torch._assert_async(x.min() > 0)
    return x


def _checks(x):
    torch._check(x.sum().item() > 0)
    return x


def _drops_a_loss(classes):
    functional.cross_entropy(ramp(2, 3), classes)
    return classes


#: A function, an argument that it takes, and one that it refuses.
CHECKS = {
    "assert_async": (_asserts, [1, 2], [1, 0]),
    "check": (_checks, [1, 2], [1, -2]),
    "one_hot": (lambda k: functional.one_hot(k, 3), [0, 2], [0, 3]),
    "embedding": (lambda k: functional.embedding(k, ramp(3, 2))[0], [0, 2], [0, 3]),
    "class": (lambda k: functional.nll_loss(ramp(2, 3), k), [0, -100], [0, -1]),
    "unused class": (_drops_a_loss, [0, 2], [0, 3]),
    "index_add": (lambda k: ramp(3).index_add(0, k, ramp(2)), [0, 2], [0, -1]),
    "index_copy": (lambda k: ramp(3).index_copy(0, k, ramp(2)), [0, 2], [0, -1]),
    "unpool": (lambda k: functional.max_unpool1d(ramp(2, 1), k, 2), [[0], [1]], [[2], [1]]),
    "floor_divide": (lambda k: 7 // k, [1, -2], [1, 0]),
    "truncate": (lambda k: k.div(k, rounding_mode="trunc"), [1, -2], [1, 0]),
    "remainder": (lambda k: 7 % k, [1, -2], [1, 0]),
    "fmod": (lambda k: k.fmod(k), [1, -2], [1, 0]),
    "Python's division": (lambda x: x * (1 / x[0].item()), [2.0, 0], [0.0, 2]),
    "probability": (lambda p: functional.binary_cross_entropy(p, p), [0.0, 1], [0.0, 2]),
    "fill": (lambda x: ramp(2).half().masked_fill(ramp(2) > 0, x), -torch.inf, -1e9),
}


def test_checks_on_data_raise_where_eager_does():
    functions, good, bad = (list(column) for column in zip(*CHECKS.values(), strict=True))
    good, bad = list(map(tensor, good)), list(map(tensor, bad))

    def all_of(*arguments):
        return tuple(function(x) for function, x in zip(functions, arguments, strict=True))

    graph = refimpl.constant_fold(read(all_of, *good))
    torch.testing.assert_close(run(graph, *good), all_of(*good))
    for position, name in enumerate(CHECKS):
        arguments = [*good[:position], bad[position], *good[position + 1 :]]
        with pytest.raises((RuntimeError, IndexError, ZeroDivisionError)) as eager:
            all_of(*arguments)
        with pytest.raises(refimpl.InputError) as ours:
            run(graph, *arguments)
        assert isinstance(ours.value, eager.type), name


def test_a_python_assert_raises_in_compiled_code():
    def root(x):
        assert (x > 0).all(), "no root"
        return x.abs().sqrt()

    compiled = interpreted(root, fullgraph=True)
    assert compiled(tensor([4.0, 9])).tolist() == [2, 3]
    with pytest.raises(AssertionError, match="no root, at test_torch_meaning"):
        compiled(tensor([4.0, -9]))


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda x: x.half().masked_fill(x > 0, -1e9), [()]),
        (lambda x, k: x.long() ** k, [(2,), (-3,)]),
        (lambda x, k: x * (7 // k), [(2,), (0,)]),
    ],
)
def test_numbers_that_eager_refuses(function, calls):
    compiled, x = interpreted(function, dynamic=len(calls) > 1), ramp(3)
    for numbers in calls[:-1]:
        assert_same(compiled(x, *numbers), function(x, *numbers))
    for refusing in function, compiled:
        with pytest.raises(Exception, match=r"overflow|negative integer|by zero"):
            refusing(x, *calls[-1])


def test_tensor_literals_are_new_in_each_call():
    def function(x):
        y, total = x * 2, tensor([1.0, 2])
        y[:, 1:] = 0
        return y, total.add_(x[:, 0]), tensor([3, 4])

    compiled = interpreted(function)
    compiled(ramp(2, 3))[2].zero_()
    assert_same(compiled(ramp(2, 3)), function(ramp(2, 3)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_are_eagers_in_results_and_on_the_way(dynamic):
    def function(x, y, image):
        signed = torch.copysign(x, y)
        signed.reshape(-1).add_(100)  # which is a copy, since `signed` is transposed
        product = torch.baddbmm(x[None], y[None], y[None].mT @ y[None])
        return signed, x // (y + 1), product, functional.channel_shuffle(image, 2)

    tensors = ramp(4, 3).t(), ramp(3, 4), ramp(2, 3, 5, 4).permute(0, 3, 1, 2)
    found = interpreted(function, dynamic=dynamic)(*tensors)
    assert_same(found, function(*tensors), check_stride=True)


def test_an_exported_program_sees_eagers_strides():
    def function(x):
        signed = torch.copysign(x.t(), x)
        signed.reshape(-1).add_(100)
        return signed, torch.baddbmm(x.t()[None], x[None], x[None]).as_strided((2,), (1,))

    assert_same(run(read(function, ramp(3, 3)), ramp(3, 3)), function(ramp(3, 3)))


def test_tensors_without_strides_of_their_own_are_left_alone():
    function = torch.vmap(lambda matrix: matrix.t() * 2)
    assert_same(interpreted(function)(ramp(2, 3, 4)), function(ramp(2, 3, 4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.as_strided((2,), (1,), 1) + 1, x[1:].as_strided((2, 2), (1, 3), 0) * 2),
        lambda x: (x.as_strided((5,), (1,)) + 1, x[1 : len(x) - 1]),
    ],
)
def test_offsets_count_in_the_storage_of_each_call(function):
    compiled, base = interpreted(function, dynamic=True), ramp(12)
    for x in base[:4], base[4:8], base[7:]:
        assert_same(compiled(x), function(x))


def test_as_strided_after_a_write_to_part_of_a_tensor_is_refused():
    compiled = interpreted(lambda x: x.add_(10).as_strided((2,), (1,), 1) + 1)
    assert compiled(ramp(8)[:4]).tolist() == [12, 13]
    with pytest.raises(Exception, match="as_strided cannot follow a write"):
        compiled(ramp(8)[4:])


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = tensor([1 + 2j, 3 - 4j]).conj().imag
    assert array_from_torch(x).tolist() == [-2, 4]
    assert_same(interpreted(lambda x: x + 1)(x), x + 1)


def test_a_pool_points_to_its_last_nan():
    def function(x):
        return functional.max_pool1d(x, 3, return_indices=True)

    x = tensor([[torch.nan, 1, torch.nan, 2, 2, 0]])
    assert_same(run(read(function, x), x), function(x))


def test_a_compiled_result_may_have_a_size_from_data():
    x = tensor([[0, 1], [2, 3]])
    assert_same(interpreted(torch.nonzero, fullgraph=True)(x), x.nonzero(), check_stride=True)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["static", None])
def test_generate(cache):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, initializer_range=1.0)
    model, prompt = GPT2LMHeadModel(config).eval(), torch.randint(1, 50, (1, 5))
    settings = {"max_new_tokens": 6, "cache_implementation": cache, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    model.forward = torch.compile(model.forward, backend="truefold")
    assert_same(model.generate(prompt, **settings), expected)
