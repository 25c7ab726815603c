"""Recurrent layers, bags, neighbours and complex intermediates, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import refimpl
from refimpl.errors import InputError, UnsupportedError
from tests.refimpl.test_torch import fresh_torch, op_names, read, run  # noqa: F401 (a fixture)

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with proj")


def assert_agrees(graph, function, *tensors):
    expected = tree_leaves(function(*tensors))
    torch.testing.assert_close(list(run(graph, *tensors)), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        (nn.GRU, {}),
        pytest.param(nn.LSTM, {"proj_size": 2, "bidirectional": True}, marks=slow),
        pytest.param(nn.LSTM, {"proj_size": 2, "bias": False, "num_layers": 2}, marks=slow),
        pytest.param(nn.RNN, {"bidirectional": True}, marks=slow),
        pytest.param(nn.RNN, {"nonlinearity": "relu", "bias": False}, marks=slow),
    ],
)
def test_each_direction_of_a_recurrent_layer_is_one_scan(kind, options):
    layer, x = kind(4, 5, **options).eval(), torch.randn(2, 3, 4)
    state = layer(torch.randn(2, 3, 4))[1]
    graph = refimpl.from_torch(export(layer, (x, state)))
    assert op_names(graph).count("scan") == layer.num_layers * (1 + layer.bidirectional)
    expected = tree_leaves(layer(x, state))
    torch.testing.assert_close(list(run(graph, x, *tree_leaves(state))), expected)


@slow
def test_a_recurrent_layer_keeps_a_dynamic_length():
    from torch.export._patches import register_lstm_while_loop_decomposition

    layer = nn.LSTM(4, 5).eval()
    with register_lstm_while_loop_decomposition():
        program = export(layer, (torch.randn(6, 3, 4),), dynamic_shapes=[{0: Dim("length")}])
    assert_agrees(refimpl.from_torch(program), layer, torch.randn(9, 3, 4))


def test_dropout_between_recurrent_layers_is_refused():
    with pytest.raises(UnsupportedError, match=r"model.eval\(\)"):
        refimpl.from_torch(export(nn.RNN(2, 2, 2, dropout=0.5), (torch.ones(1, 1, 2),)))


def test_bags_may_be_empty_padded_or_weighted():
    def bags(table, index, offsets, weights):
        bag = functional.embedding_bag
        return (
            bag(index, table, offsets, mode="mean", padding_idx=2),
            bag(index, table, offsets, mode="sum", per_sample_weights=weights),
            bag(index, table, offsets, mode="mean", include_last_offset=True),
            bag(index.view(2, 3), table, mode="sum"),
        )

    table, index, weights = torch.randn(5, 3), torch.tensor([4, 2, 0, 2, 1, 4]), torch.randn(6)
    graph = read(bags, table, index, offsets := torch.tensor([0, 3, 3, 4, 6]), weights)
    assert_agrees(graph, bags, table, index, offsets, weights)
    for wrong, cause in ([1, 3, 3, 4, 6], "first"), ([0, 3, 2, 4, 6], "fall"), ([0] * 5, "last"):
        with pytest.raises(InputError, match=cause):
            run(graph, table, index, torch.tensor(wrong), weights)


def test_distances_medians_and_buckets():
    def neighbours(x, y):
        rows, columns = torch.triu_indices(4, 4, 1)
        return (
            [torch.cdist(x, y, order) for order in (1, 2, torch.inf)],
            [*x.median(0), *x.median(1, keepdim=True), y.median()],
            x[rows, columns],
            torch.bucketize(y, torch.tensor([-1.0, 0.0, 1.0])),
            torch.bucketize(y[0, 0, 0], torch.arange(-2, 3)),
            [torch.searchsorted(x.sort().values, x, side=side) for side in ("left", "right")],
        )

    x, y = torch.randn(4, 4), torch.randn(2, 3, 4)
    assert_agrees(read(neighbours, x, y), neighbours, x, y)
    holed = torch.tensor([[3, torch.nan, 1, torch.nan], [4, 2, 1, 3]])
    assert_agrees(read(lambda x: x.median(1), holed), lambda x: x.median(1), holed)


def test_distances_treat_nan_as_eager_does():
    def distances(x):
        return [torch.cdist(x, x, order) for order in (0, 1, torch.inf)]

    x = torch.tensor([[0, 1, torch.nan], [torch.inf, 0, 1], [1, 2, 3]])
    assert_agrees(read(distances, x), distances, x)


def test_the_median_of_nothing_is_nan():
    def medians(x):
        return x[x > 0].median(), x.long()[x > 0].median(), x[:0].median()

    graph = read(medians, x := torch.tensor([3.0, 1, 4, 2]))
    for given in x, -x:
        assert_agrees(graph, medians, given)


@pytest.mark.parametrize(
    "function", [torch.median, lambda x: torch.cdist(x, x, torch.inf)[0].sum()]
)
def test_gradients_at_ties(function):
    x = torch.tensor([[1.0, 2], [2, 3], [2, 5]])
    _, gradient = run(refimpl.vjp(read(lambda x: function(x), x)), x, torch.ones(()))
    torch.testing.assert_close(gradient, torch.func.grad(function)(x))


WINDOW, TURNS = torch.hann_window(8), torch.polar(torch.ones(10), torch.arange(10.0))


def spectrogram(x):
    return torch.stft(x, 8, 4, window=WINDOW, return_complex=True).abs() ** 2


def rotary_positions(x):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(1, (10, 2))) * TURNS).flatten(1)


def transforms(x):
    spectrum = torch.fft.rfft2(x, norm="ortho")
    both = torch.fft.fft(x, dim=0, norm="forward")
    filtered = torch.fft.irfft(spectrum * spectrum[:1].conj(), 19)
    filtered = filtered + torch.fft.irfft(spectrum, 25)[:, :19]  # which pads the spectrum
    return filtered, torch.fft.irfft2(spectrum), torch.fft.ifft(both, norm="ortho").real, both.imag


def arithmetic(x):
    z = torch.polar(x.abs(), x[:1]) + torch.complex(x, 2 * x[0]) * 2j
    z = torch.cat([torch.sub(z, x, alpha=2), x]).flip(1) / (z[0] + 9) + 2 / (z[1] + 9)
    return z.angle(), z.sum(0).to(torch.complex128).real.float(), z.split(7, 1)[2].mean(1).imag


@pytest.mark.parametrize(
    "function", [spectrogram, rotary_positions, transforms, pytest.param(arithmetic, marks=slow)]
)
def test_complex_intermediates(function):
    x = torch.randn(3, 20)
    assert_agrees(read(function, x), function, x)


def test_the_gradient_of_a_silent_spectrogram_is_zero():
    def loudness(x):
        return torch.fft.rfft(x).abs().sum(1)

    x = torch.stack([torch.zeros(6), torch.randn(6)])
    expected = torch.func.grad(lambda x: loudness(x).sum())(x)
    _, gradient = run(refimpl.vjp(read(loudness, x)), x, torch.ones(2))
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.fft.fft, "an output is complex"),
        (lambda x: torch.fft.fft(x).sqrt().real, "aten.sqrt.*not supported on complex"),
    ],
)
def test_other_uses_of_complex_tensors_are_refused(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        read(function, torch.ones(4))


@pytest.mark.parametrize(
    ("size", "holds"),
    [
        ("math.trunc(1.5*torch.sym_float(L['x'].size()[0]))", lambda n: int(1.5 * n) == 4),
        ("math.ceil(L['x'].size()[0] / 2)", lambda n: n in (7, 8)),
        ("math.floor(0.5*torch.sym_float(L['x'].size()[0]))", lambda n: n in (8, 9)),
    ],
)
def test_a_guard_may_round_a_fraction_of_a_size(size, holds):
    class Negate(nn.Module):
        def forward(self, x):
            return -x

    program = export(Negate(), (torch.ones(4),), dynamic_shapes=[{0: Dim.AUTO}])
    program._guards_code = [f"{size} == 4"]
    graph = refimpl.from_torch(program)
    for n in range(2, 11):
        if holds(n):
            run(graph, torch.ones(n))
        else:
            with pytest.raises(InputError, match="exported for"):
                run(graph, torch.ones(n))


def test_a_pytorch_file_is_named_as_one(tmp_path):
    torch.save(torch.ones(1), tmp_path / "weights.pt")
    torch.export.save(export(nn.ReLU(), (torch.ones(1),)), tmp_path / "program.pt2")
    for path in tmp_path.iterdir():
        with pytest.raises(refimpl.TruefoldError, match=r"a PyTorch file.*from_torch"):
            refimpl.load(path)
