"""`check` takes every specification that `assert_correct` does."""

import numpy as np
import pytest
import torch

import refimpl


class Scaled(torch.nn.Module):
    def forward(self, pair, power, *, shift):
        return {"sum": pair["a"] ** power + pair["b"], "more": [shift - pair["b"]]}


A, B, SHIFT = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Scaled(), ({"a": A, "b": B}, 2), {"shift": SHIFT})


def test_functions_and_paths(tmp_path):
    x = A.numpy()
    refimpl.save(refimpl.trace(np.tanh, x), tmp_path / "model.npz")
    for specification in np.tanh, tmp_path / "model.npz":
        assert refimpl.check(specification, np.tanh, x)
        assert refimpl.check(specification, np.sin, x).failed
    assert refimpl.check(lambda x: x.var(-1), lambda x: x.var(-1, correction=0), A).failed


def test_an_exported_program_takes_the_arguments_of_its_module(program):
    def swapped(pair, power, *, shift):
        return Scaled()({"a": pair["b"], "b": pair["a"]}, power, shift=shift)

    assert refimpl.check(program, Scaled(), {"b": B, "a": A}, 2, shift=SHIFT)
    assert refimpl.check(program, swapped, {"a": A, "b": B}, 2, shift=SHIFT).failed


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([{"a": A, "b": B}, 3], "exported with power = 2"),
        ([{"a": A, "b": B}], "exported with 2 positional"),
        ([{"a": A}, 2], r"takes \['pair.a', 'pair.b'"),
        ([{"a": A, "b": 1.0}, 2], "'pair.b' must be a tensor"),
    ],
)
def test_arguments_that_a_program_was_not_exported_for(program, args, message):
    with pytest.raises(refimpl.InputError, match=message):
        refimpl.check(program, Scaled(), *args, shift=SHIFT)


@pytest.mark.slow
def test_a_saved_program_with_dynamic_sizes_is_stressed(tmp_path):
    layer = torch.nn.Linear(5, 3)
    program = torch.export.export(layer, (A,), dynamic_shapes=[{0: torch.export.Dim("n", max=99)}])
    torch.export.save(program, tmp_path / "layer.pt2")
    report = refimpl.stress(torch.export.load(tmp_path / "layer.pt2"), layer, A)
    assert report and max(report.sizes["input[0]"]) <= 99


def by_offsets(x, offsets):
    return torch.cat([x[offsets[at] : offsets[at + 1]].softmax(0) for at in range(2)])


def by_lengths(x, offsets):
    return torch.cat([part.softmax(0) for part in x.split(offsets.diff().tolist())])


def by_a_running_sum(x, offsets):
    start, parts = 0, []
    for length in offsets.diff():
        parts.append(x.new_zeros(length, 5) + x.narrow(0, start, length).softmax(0))
        start += length
    return torch.cat([*parts, x[start:]])


def by_rows(x, offsets):
    segments, out = (torch.arange(len(x))[:, None] >= offsets[1:]).sum(1), torch.zeros_like(x)
    for segment in range(int(segments.max()) + 2):
        (rows,) = torch.where(segments == segment)
        if len(rows) and (segments == segment).any():
            out[rows] = x[rows].softmax(0)
    return out


@pytest.mark.parametrize("specification", [by_offsets, by_lengths, by_a_running_sum, by_rows])
def test_python_may_read_integer_tensors(specification):
    x = A.numpy().astype(float)
    expected = np.concatenate([np.exp(part) / np.exp(part).sum(0) for part in (x[:1], x[1:])])
    offsets = torch.tensor([0, 1, 4])
    assert refimpl.check(specification, expected.astype(np.float32), A, offsets)


@pytest.mark.slow
@pytest.mark.parametrize(
    "increment",
    [lambda n: n[:1].add_(1), lambda n: n.data.add_(1), lambda n: torch._foreach_add_([n], 1)],
)
def test_an_integer_is_not_read_as_it_was_before_a_write(increment):
    def specification(x, n):
        increment(n := n.clone())
        return x if n[0] > 0 else -x

    with pytest.raises(refimpl.TraceError, match="Python branches"):
        refimpl.check(specification, specification, A, torch.tensor([0, 0]))


def test_an_integer_from_numpy_is_read_as_it_was_when_it_was_copied():
    def specification(x, n):
        extra = np.array(1)
        n = n + torch.tensor(extra)
        extra += 1
        return x[:n].sum(0)

    assert refimpl.check(specification, A[:2].sum(0), A, torch.tensor(1))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_random_integer_is_not_fixed_at_one_draw(generator):
    def specification(x, n):
        return x.softmax(0 if torch.randint(2, (), generator=generator) > n else 1)

    with pytest.raises(refimpl.TruefoldError, match=r"random|Python branches"):
        refimpl.check(specification, A, A, torch.tensor(0))


def test_a_branch_on_floats_is_refused_by_line():
    def specification(x):
        return x if x.abs().argmax() > 0 else -x

    line = specification.__code__.co_firstlineno + 1
    with pytest.raises(refimpl.TraceError, match=f"where.* at test_specifications.py:{line}$"):
        refimpl.check(specification, specification, A)


def test_the_habits_of_assert_close_are_explained():
    with pytest.raises(refimpl.InputError, match=r"pass \(reference, kernel, x\)"):
        refimpl.check(A, A)
    with pytest.raises(TypeError, match="takes no tolerance"):
        refimpl.check(lambda x: x, abs, A.numpy(), rtol=1e-3)
