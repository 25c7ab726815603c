"""Aliases, guards and odd arguments in the PyTorch front end, against eager PyTorch."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import refimpl
from refimpl.errors import InputError, UnsupportedError


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="truefold", options={"backend": "reference"}, **settings)


def exported(function, x, size=Dim.AUTO, **settings):
    class Model(nn.Module):
        def forward(self, x):
            return function(x)

    return export(Model(), (x,), dynamic_shapes=[{0: size}], **settings)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_a_write_after_a_graph_break_reaches_the_base(order):
    def function(x):
        y = x.permute(order) * 2
        row = y[1]
        torch._dynamo.graph_break()
        row.add_(1)
        return y, y + 0

    x = torch.arange(24.0).reshape(2, 3, 4)
    torch.testing.assert_close(compiled(function)(x), function(x))


@pytest.mark.parametrize(
    "views",
    [lambda y: (y, y.view(-1)), lambda y: (y[1], y[:, 1]), lambda y: (y, y.clone())],
)
def test_outputs_share_memory_as_in_eager_mode(views):
    x = torch.arange(6.0).reshape(2, 3)
    ours, theirs = compiled(lambda x: views(x * 2), dynamic=True)(x), views(x * 2)
    ours[0].add_(1)
    theirs[0].add_(1)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("holds", "strict"),
    [(lambda n: n % 2 == 0, False), (lambda n: n != 5, True), (lambda n: n * n % 8 < 1, False)],
)
def test_guards_are_checked_even_after_saving(holds, strict):
    program = exported(
        lambda x: x * 2 if holds(x.shape[0]) else x * 0, torch.ones(4), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    for graph in map(refimpl.from_torch, (program, torch.export.load(file))):
        np.testing.assert_array_equal(refimpl.run(graph, np.ones(8, "f4"))[0], np.full(8, 2))
        with pytest.raises(InputError, match="exported for"):
            refimpl.run(graph, np.ones(5, "f4"))


def test_guards_find_nested_starred_and_named_inputs():
    class Model(nn.Module):
        def forward(self, pair, *rest, last):
            return [x * 2 if len_is_even(x) else x for x in (pair["b"], rest[1], last)]

    def len_is_even(x):
        return x.shape[0] % 2 == 0

    sizes, examples = torch.export.ShapesCollection(), [torch.ones(n) for n in (4, 6, 8, 10, 12)]
    for x in examples:
        sizes[x] = {0: Dim.AUTO}
    b, a, *rest, last = examples
    program = export(Model(), ({"b": b, "a": a}, *rest), {"last": last}, dynamic_shapes=sizes)
    graph = refimpl.from_torch(program)
    refimpl.run(graph, *(np.ones(n, "f4") for n in (2, 3, 3, 2, 2)))
    for odd in (0, 3, 4):
        with pytest.raises(InputError, match="exported for"):
            refimpl.run(graph, *(np.ones(2 + (at == odd), "f4") for at in range(5)))


@pytest.mark.parametrize("guard", ["print('ran') == 0", "L['x'].size()[0] / 3 > 1.2", "1 +"])
def test_other_guards_are_refused_and_never_run(guard, capsys):
    program = exported(torch.neg, torch.ones(4))
    program._guards_code = [guard]
    with pytest.raises(UnsupportedError, match="cannot be checked"):
        refimpl.from_torch(program)
    assert "ran" not in capsys.readouterr().out


@pytest.mark.parametrize("squeeze", [lambda x: x.squeeze(0), torch.squeeze])
def test_a_dynamic_axis_of_one_is_not_squeezed_wrongly(squeeze):
    program = exported(lambda x: squeeze(x).sum(0), torch.ones(3, 2), Dim("n", min=2))
    graph = refimpl.from_torch(program)
    np.testing.assert_array_equal(refimpl.run(graph, np.ones((4, 2), "f4"))[0], [4, 4])
    with pytest.raises(InputError, match="squeeze"):
        refimpl.run(graph, np.ones((1, 2), "f4"))


def test_nearest_interpolation_at_a_second_size():
    def function(x):
        return nn.functional.interpolate(x, scale_factor=2)

    ours = compiled(function)
    for x in torch.randn(1, 1, 5, 5), torch.randn(1, 1, 7, 9):
        torch.testing.assert_close(ours(x), function(x))


def test_a_written_buffer_may_share_an_arguments_name():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("x", torch.ones(2))

        def forward(self, x):
            self.x.add_(x)
            x.mul_(3)
            return self.x * 2

    ours = refimpl.Interpreter(refimpl.from_torch(export(Model(), (torch.zeros(2),))))
    model, x, array = Model(), torch.ones(2), np.ones(2, "f4")
    for _ in range(2):
        np.testing.assert_array_equal(ours(array)[0], model(x))
        np.testing.assert_array_equal(array, x)


@pytest.mark.parametrize(("limit", "count"), [(9, 0), (0, 2)])
def test_masked_scatter_needs_only_the_elements_it_places(limit, count):
    def function(x):
        return x.masked_scatter(x > limit, x[:count] + 7)

    x = torch.tensor([-1.0, 2.0, 3.0])
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_the_least_integer_is_refused_by_name():
    add, x = compiled(lambda x, k: x + k, dynamic=True), torch.tensor([1])
    assert add(x, -3).item() == -2
    with pytest.raises(UnsupportedError, match="dynamic integer"):
        add(x, -(2**63))
