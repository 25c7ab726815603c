"""Exporting takes sizes to be at least 2, so 0 and 1 raise wherever the answer could differ."""

import ast
import io
import linecache
import textwrap

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import refimpl
from refimpl.frontends.torch.decisions import ANY, SizeFlow
from tests.refimpl.test_torch import Function, read, run


def shifted(x):
    _, length = x.shape
    return x - x.mean(1, keepdim=True) if length > 1 else x


class Centre(nn.Module):
    def forward(self, x):
        return shifted(x).view(x.shape[0], x.shape[1], 1)


@pytest.mark.parametrize("size", [Dim("length"), Dim.AUTO])
def test_only_the_size_that_a_branch_reads_is_refused(size):
    program = export(Centre(), (torch.ones(3, 4),), dynamic_shapes=[[Dim.AUTO, size]])
    file = io.BytesIO()
    torch.export.save(program, file)
    for graph in map(refimpl.from_torch, (program, torch.export.load(file))):
        for x in torch.randn(1, 2), torch.randn(0, 2):
            torch.testing.assert_close(run(graph, x)[0], Centre()(x))
        with pytest.raises(refimpl.InputError, match=r"small_sizes.py:\d+ decides by a size"):
            run(graph, torch.ones(2, 1))


def test_an_export_that_records_its_branches_needs_no_doubts():
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = export(Centre(), (torch.ones(3, 4),), dynamic_shapes=[{1: Dim("length")}])
    with pytest.raises(refimpl.InputError, match=r"exported for .* > 1"):
        run(refimpl.from_torch(program, trust_small_sizes=True), torch.ones(3, 1))


def test_code_that_cannot_be_read_is_doubted_unless_it_is_trusted():
    source = "class Hidden(nn.Module):\n    def forward(self, x): return -x"
    exec(compile(source, "/nowhere/hidden.py", "exec"), scope := {"nn": nn, "__name__": __name__})
    linecache.clearcache()
    hidden = export(scope["Hidden"](), (torch.ones(3),), dynamic_shapes=[[Dim("n")]])
    given = export(Function(torch.neg), (torch.ones(3),), dynamic_shapes=[([Dim("n")],)])
    for program, cause in (hidden, "cannot be read"), (given, "calls unknown code"):
        with pytest.raises(refimpl.InputError, match=cause):
            run(refimpl.from_torch(program), torch.ones(1))
    assert run(refimpl.from_torch(given, trust_small_sizes=True), torch.ones(1))[0].item() == -1


@pytest.mark.parametrize(
    ("function", "size", "cause"),
    [
        (lambda x: x.amax(1), 0, "empty axis"),
        (lambda x: nn.functional.pad(x, (1, 1), "reflect"), 1, "needs"),
        (lambda x: nn.functional.instance_norm(x[None]), 1, "more than one value"),
    ],
)
def test_a_size_that_an_eager_op_refuses(function, size, cause):
    graph = read(function, torch.ones(2, 3), sizes=({1: Dim.AUTO},))
    with pytest.raises((IndexError, RuntimeError, ValueError)):
        function(torch.ones(2, size))
    with pytest.raises(refimpl.InputError, match=cause):
        run(graph, torch.ones(2, size))


@pytest.mark.parametrize(
    ("body", "axes"),
    [
        ("return x if len(x) == 1 else y", {0}),
        ("return x if x.size(-1) else y", {-1}),
        ("return x / max(x.shape[2] - 1, 1)", {2}),
        ("assert x.numel() >= 4", {ANY}),
        ("torch._check(x.size()[1] >= 2)", {1}),
        ("first, *_, last = x.shape; return last in (0, 1)", {-1}),
        ("rows, columns = sizes(x); return columns > self.least", {1}),
        ("return is_single(x.shape[3])", {3}),
        ("return any(size == 1 for size in x.shape)", {ANY}),
        ("return x.view(x.shape[0], -1) > 1", set()),
        ("assert x.shape[0] == y.shape[0] and x.shape[1] <= 512 and len(x.shape) == 2", set()),
        ("return x.shape[0] % 2 == 0", set()),
    ],
)
def test_decisions_on_sizes_are_found(body, axes):
    source = f"""
        def forward(self, x, y): {body}
        def sizes(x): return x.shape[0], x.shape[1]
        def is_single(count): return count < 2
    """
    functions = ast.parse(textwrap.dedent(source)).body
    flow = SizeFlow(functions, functions)
    assert {it for scope in functions for _, found in flow.decisions(scope) for it in found} == axes
