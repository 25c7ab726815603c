"""`assert_correct(..., gradients=True)`, on right and wrong backward passes."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import refimpl
from refimpl.testing import assert_correct


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def right(y, g):
    return y * (g - (g * y).sum(-1, keepdims=True))


def without_the_last_term(y, g):
    return y * (g - (g * y)[:, :-1].sum(-1, keepdims=True))


def a_little_off(y, g):
    return right(y, g) * 1.001


def zeros(y, g):
    """Right if every cotangent is one."""
    return 0 * y


def in_torch(rule):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := x.softmax(-1))
            return y

        @staticmethod
        def backward(context, g):
            return rule(*context.saved_tensors, g)

    return Softmax.apply, normal(5, 33)


def in_jax(rule):
    kernel = jax.custom_vjp(lambda x: jax.nn.softmax(x))
    kernel.defvjp(lambda x: (jax.nn.softmax(x),) * 2, lambda y, g: (rule(y, g),))
    return kernel, jax.numpy.asarray(normal(5, 33).numpy())


@pytest.mark.parametrize("library", [in_torch, in_jax])
def test_only_the_right_backward_pass_passes(library):
    graph = refimpl.trace(softmax, normal(5, 33).numpy())
    assert assert_correct(graph, *library(right), gradients=True)
    for rule in without_the_last_term, a_little_off, zeros:
        with pytest.raises(refimpl.CheckError, match=r"(?s)in the backward pass.*d_x\["):
            assert_correct(graph, *library(rule), gradients=True)


def test_a_forward_pass_that_only_training_runs_is_compared():
    def in_torch(x):
        return x.softmax(-1) + 1e-3 * x.requires_grad

    in_jax = jax.custom_vjp(lambda x: jax.nn.softmax(x))
    in_jax.defvjp(lambda x: (in_jax(x) + 1e-3, in_jax(x)), lambda y, g: (right(y, g),))
    x = normal(5, 33)
    graph = refimpl.trace(softmax, x.numpy())
    for kernel, argument in (in_torch, x), (in_jax, jax.numpy.asarray(x.numpy())):
        with pytest.raises(refimpl.CheckError, match="forward pass, when gradients are wanted"):
            assert_correct(graph, kernel, argument, gradients=True)


def test_a_kernel_that_autograd_loses_track_of_fails():
    x = normal(5, 33)
    with pytest.raises(refimpl.CheckError, match="in the backward pass"):
        graph = refimpl.trace(softmax, x.numpy())
        assert_correct(graph, lambda x: x.detach().softmax(-1), x, gradients=True)


def test_only_what_requires_a_gradient_is_checked():
    x, w = normal(4), normal(3, 4)
    graph = refimpl.trace(lambda x, w: x * w, x.numpy(), w.numpy())
    with pytest.raises(refimpl.CheckError, match="d_w"):
        assert_correct(graph, lambda x, w: x * w.detach(), x, w, gradients=True)
    assert assert_correct(graph, lambda x, w: x * w.detach(), x.requires_grad_(), w, gradients=True)


def test_a_kernel_may_write_to_its_argument():
    def specification(x):
        x *= 2
        return np.sin(x)

    graph = refimpl.trace(specification, normal(4).numpy())
    assert assert_correct(graph, lambda x: x.mul_(2).sin(), normal(4), gradients=True)


def test_a_backend_compiles_the_backward_graph():
    assert assert_correct(softmax, "torch", normal(5, 33).numpy(), gradients=True)


def test_what_has_no_backward_pass_is_refused():
    with pytest.raises(refimpl.InputError, match="PyTorch or a JAX kernel"):
        assert_correct(softmax, softmax, normal(5, 33).numpy(), gradients=True)
    with pytest.raises(refimpl.InputError, match="no gradient to check"):
        assert_correct(np.argmax, np.argmax, normal(5).numpy(), gradients=True)


LAYERS = {
    "softmax": (lambda x: x.softmax(-1), [(8, 100)]),
    "log_softmax": (lambda x: x.log_softmax(-1), [(8, 100)]),
    "gelu": (lambda x: F.gelu(x), [(8, 100)]),
    "silu": (lambda x: F.silu(4 * x), [(8, 100)]),
    "sigmoid": (lambda x: (4 * x).sigmoid(), [(8, 100)]),
    "mlp": (lambda x, w, v: F.linear(F.linear(x, w).relu(), v), [(8, 32), (48, 32), (4, 48)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (96,), w, b), [(20, 96), (96,), (96,)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, (96,), w), [(20, 96), (96,)]),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), [(3, 4, 30), (4,)]),
    "conv": (lambda x, w: F.conv2d(x, w, padding=1), [(2, 4, 9, 9), (6, 4, 3, 3)]),
    "strided_conv": (lambda x, w: F.conv2d(x, w, stride=2), [(2, 4, 9, 9), (6, 4, 3, 3)]),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2), [(2, 4, 9, 9)]),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(1, 2, 24, 16), (1, 2, 25, 16), (1, 2, 25, 16)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_eager_pytorch_passes(name, dtype):
    function, shapes = LAYERS[name]
    seed = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=seed).to(dtype) for shape in shapes]
    assert assert_correct(function, function, *tensors, gradients=True)


def layer_norm_with_a_narrow_sum(x, w):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, unit, w):
            context.save_for_backward(unit, w)
            return unit * w

        @staticmethod
        def backward(context, g):
            unit, w = context.saved_tensors
            return g * w, sum((g * unit).to(w.dtype))

    return Scale.apply(F.layer_norm(x.float(), w.shape), w).to(x.dtype)


@pytest.mark.parametrize(
    ("rows", "is_stepwise", "passes"), [(40, True, True), (40, False, False), (2000, True, False)]
)
def test_only_a_short_sum_over_rows_may_be_kept_in_16_bits(rows, is_stepwise, passes):
    def kernel(x, w):
        return layer_norm_with_a_narrow_sum(x, w)

    kernel.contract = refimpl.Contract(stepwise_rounding=is_stepwise)
    tensors = normal(rows, 32, dtype=torch.bfloat16), normal(32, dtype=torch.bfloat16)
    with nullcontext() if passes else pytest.raises(refimpl.CheckError, match="backward"):
        assert_correct(lambda x, w: F.layer_norm(x, (32,), w), kernel, *tensors, gradients=True)


def test_a_specification_with_a_backward_of_its_own_is_refused():
    tensors = normal(4, 32), normal(32)
    assert assert_correct(layer_norm_with_a_narrow_sum, layer_norm_with_a_narrow_sum, *tensors)
    with pytest.raises(refimpl.UnsupportedError, match="'Scale' has a gradient rule of its own"):
        assert_correct(*[layer_norm_with_a_narrow_sum] * 2, *tensors, gradients=True)


def scaled_gradient(tensor, factor):
    """The same values, with `factor` times the gradient."""
    return tensor.detach() + factor * (tensor - tensor.detach())


class Affine(torch.nn.Module):
    """Its parameters are equal, so that only their names can tell them apart."""

    def __init__(self, factor=1):
        super().__init__()
        self.gain, self.bias = (torch.nn.Parameter(torch.ones(8)) for _ in range(2))
        self.factor = factor

    def forward(self, x):
        return x * scaled_gradient(self.gain, self.factor) + self.bias


def test_a_modules_parameters_are_compared():
    x, reference = normal(4, 8), Affine()
    program = torch.export.export(reference, (x,))
    assert not assert_correct(program, Affine(), x, gradients=True).reason
    with pytest.raises(refimpl.CheckError, match="d_gain"):
        assert_correct(reference, Affine(1.001), x, gradients=True)
    assert reference.gain.grad is None


@pytest.mark.slow
def test_parameters_that_a_function_closes_over():
    x, layer = normal(4, 8), torch.nn.Linear(8, 3)

    def kernel(factor):
        return lambda x: x @ scaled_gradient(layer.weight, factor).T + layer.bias

    for specification in layer, lambda x: layer(x):
        assert not assert_correct(specification, kernel(1), x, gradients=True).reason
        with pytest.raises(refimpl.CheckError, match="wrong: in the backward pass"):
            assert_correct(specification, kernel(0), x, gradients=True)
    assert assert_correct(layer, "reference", x, gradients=True)


def test_a_captured_parameter_that_the_kernel_detaches_is_no_pass():
    x, weight = normal(4, 8), normal(8, 3).requires_grad_()

    def kernel(x):
        return x @ weight.detach()

    with pytest.raises(refimpl.CheckError, match=r"undecided.*of shape \[8, 3\]"):
        assert_correct(lambda x: x @ weight, kernel, x, gradients=True)
    assert assert_correct(kernel, kernel, x, gradients=True)


@pytest.mark.slow
def test_a_parameter_without_a_counterpart_is_no_pass():
    x, reference, other = normal(4, 8), Affine(), Affine()
    with pytest.raises(refimpl.CheckError, match=r"undecided.*matches 'gain', 'bias'"):
        assert_correct(reference, lambda x: other(x), x, gradients=True)
    reference.requires_grad_(False)
    report = assert_correct(reference, lambda x: other(x), x, gradients=True)
    assert "2 of the kernel's parameters were not compared" in report.reason


@pytest.mark.slow
def test_tied_weights_on_indices_and_a_modules_state():
    tied = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
    tied[1].weight = tied[0].weight
    assert not assert_correct(tied, tied, np.arange(7), gradients=True).reason
    norm = torch.nn.BatchNorm1d(4)
    assert assert_correct(norm, norm, normal(30, 4), gradients=True)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


def test_an_embeddings_padding_row_gets_no_gradient():
    table = torch.nn.Embedding(5, 3, padding_idx=-1)
    assert assert_correct(table, table, torch.tensor([[4, 1], [1, 0]]), gradients=True)
    table.scale_grad_by_freq = True
    with pytest.raises(refimpl.UnsupportedError, match="scale_grad_by_freq"):
        assert_correct(table, table, torch.tensor([1, 1]), gradients=True)


def test_an_argument_named_gradients_is_not_taken_for_the_option():
    with pytest.raises(refimpl.InputError, match=r"inputs=\{'gradients'"):
        assert_correct(lambda gradients: gradients, abs, gradients=normal(2))
