"""`torch.compile` on code that was not written for it. Each expected result is eager PyTorch's."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.refimpl.test_torch import fresh_torch as fresh_torch
from tests.refimpl.test_torch import interpreted, read, run


@pytest.fixture
def eager_ops(caplog):
    """Gives the ops that the log has named so far."""
    return lambda: {record.args[0] for record in caplog.records if record.name == "truefold.torch"}


@torch.no_grad()
def assert_as_eager(function, *calls, **settings):
    compiled = interpreted(function, **settings)
    for arguments in calls:
        arguments = arguments if isinstance(arguments, tuple) else (arguments,)
        results = []
        for callee in compiled, function:
            torch.manual_seed(1)
            results.append(callee(*arguments))
        torch.testing.assert_close(*results, check_stride=True, equal_nan=True)


def test_inductors_settings_are_accepted(caplog):
    x = torch.randn(3)
    for settings in {"mode": "max-autotune"}, {"options": {"epilogue_fusion": True, "threads": 1}}:
        compiled = torch.compile(lambda x: x + 1, backend="truefold", **settings)
        torch.testing.assert_close(compiled(x), x + 1)
    assert "ignores the options ['epilogue_fusion']" in caplog.text


def test_results_and_arguments_can_be_resized():
    x = torch.arange(6.0).reshape(2, 3).clone()
    for result in (*interpreted(lambda x: (x + 1, x.t() * 2))(x), x):
        before = result.as_strided((6,), (1,)).clone()
        assert torch.equal(result.resize_(100)[:6], before)


def test_exact_fractions_of_sizes():
    def function(x):
        n = x.shape[-1]
        parts = (x[..., :size] * 2 for size in (math.ceil(n / 3), int(n / 2), math.floor(n * 0.75)))
        return functional.interpolate(x, scale_factor=1.5), *parts

    assert_as_eager(function, *(torch.randn(1, 1, n) for n in (8, 9, 13)), dynamic=True)


def test_an_exported_size_may_be_a_fraction():
    def function(x):
        return functional.interpolate(x, scale_factor=1.5)

    graph = read(function, torch.randn(1, 1, 4), sizes=({2: Dim.DYNAMIC},))
    x = torch.randn(1, 1, 7)
    torch.testing.assert_close(run(graph, x)[0], function(x))


def test_other_fractions_round_as_pythons_floats_do():
    def function(x):
        return x[: int(len(x) * 0.7)] + 1, x[: round(len(x) / 4)] * 2

    assert int(90 * 0.7) == 62
    assert_as_eager(function, *map(torch.randn, (17, 10, 90)), dynamic=True)


def test_as_strided_of_a_view_sees_the_whole_storage(eager_ops):
    def function(x):
        views = (x + 1)[::2], (x * 2)[1:2], (x * 3).split(2)[1]
        return (
            *(view.as_strided((2, 2), (2, 1)) * 2 for view in views),
            views[2].as_strided((2,), (1,), 1) + 1,
        )

    x = torch.randn(6)
    assert_as_eager(function, x, torch.randn(8))
    torch.testing.assert_close(run(read(function, x), x), function(x))
    assert not eager_ops()


def test_as_strided_is_never_left_to_pytorch():
    with pytest.raises(Exception, match="as_strided of a complex"):
        interpreted(lambda x: torch.fft.fft(x)[1:].as_strided((2,), (2,)) + 1)(torch.randn(6))


def test_the_prims_that_decompositions_leave(eager_ops):
    def function(x, rows):
        return x.t().index_fill(0, rows, 7), x.t().lerp(x, 0.25)

    arguments = torch.randn(3, 3), torch.tensor([1])
    assert_as_eager(function, arguments)
    torch.testing.assert_close(run(read(function, *arguments), *arguments), function(*arguments))
    assert not eager_ops()


PADDING = torch.tensor([[False, False, True], [False, False, False]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(3)


@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}])
def test_an_encoder_layer_needs_no_switch(settings, eager_ops):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **settings).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)

    def function(x):
        attend = layer.self_attn
        return (
            layer(x),
            layer(x, CAUSAL),
            layer(x, None, PADDING),
            attend(x, x, x),
            attend(x, x, x, PADDING, attn_mask=CAUSAL.bool(), average_attn_weights=False),
        )

    assert_as_eager(function, torch.randn(2, 3, 8), fullgraph=True)
    assert not eager_ops()


def _number_crosses(x):
    total = x.sum().item()
    return (x * 2).lgamma() * total


def _branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.lgamma(), lambda x: x + 1, (x * 2,)) + 1


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: (x * 2).lgamma()[1:].as_strided((2,), (3,)) + x[0, :2], "aten.lgamma"),
        (lambda x: [part[1:].t() for part in torch.linalg.qr(x * 2)], "aten.linalg_qr"),
        (
            lambda x: torch.fft.irfft(torch.fft.rfft(x + 1, dim=0) * 2, dim=0).t()[1:] * 2,
            "aten._fft_r2c aten.mul.Tensor aten._fft_c2r",
        ),
        (
            lambda x: functional.dropout(x + 1) + torch.bernoulli(x.sigmoid()),
            "aten.native_dropout aten.bernoulli",
        ),
        (lambda x: torch.unique(x.round()).repeat(2) + 1, "aten._unique2"),
        (_number_crosses, "aten.lgamma"),
        (_branches, "higher_order.cond"),
    ],
    ids=["view", "strides", "complex", "random", "size from data", "number", "branch"],
)
def test_an_op_that_we_lack_runs_in_pytorch(function, names, eager_ops):
    calls = torch.randn(4, 3), torch.rand(6, 5)
    assert_as_eager(function, *calls, dynamic=True, fullgraph=True)
    assert eager_ops() == set(names.split())


def test_bags_that_leave_indices_over_run_in_pytorch():
    bags = torch.nn.EmbeddingBag(5, 3, include_last_offset=True)
    assert_as_eager(bags, (torch.arange(5), torch.tensor([0, 2, 3])))


def test_the_parts_around_it_are_compiled_and_share_memory(caplog):
    def function(x):
        y = x * 2
        x.add_(y.lgamma())
        return y, y[1:], x.exp()

    ours, theirs, compiled = torch.ones(3) * 3, torch.ones(3) * 3, interpreted(function)
    compiled(ours.clone())
    with torch.profiler.profile() as profile:
        found = compiled(ours)
    ran = {event.name for event in profile.events()}
    assert ran & {"aten::mul", "aten::lgamma", "aten::exp"} == {"aten::lgamma"}
    expected = function(theirs)
    found[0].neg_(), expected[0].neg_()
    torch.testing.assert_close((found, ours), (expected, theirs))
    line = function.__code__.co_firstlineno + 2
    assert f"runs aten.lgamma in eager PyTorch, at test_torch_compile.py:{line}" in caplog.text


@pytest.mark.slow
def test_a_llama_generates_with_the_default_cache(eager_ops):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, initializer_range=1.0, eos_token_id=None)
    model, prompts = LlamaForCausalLM(config).eval(), [torch.randint(50, (1, n)) for n in (4, 6)]
    expected = [model.generate(prompt, max_new_tokens=5) for prompt in prompts]
    model.forward = torch.compile(model.forward, backend="truefold")
    found = [model.generate(prompt, max_new_tokens=5) for prompt in prompts]
    torch.testing.assert_close(found, expected)
    assert not eager_ops()
