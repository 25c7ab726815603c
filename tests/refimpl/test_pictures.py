import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import refimpl
from fastpath.plan.planning import Plan
from refimpl.cli.main import main
from refimpl.ir.builder import Builder
from refimpl.ops.pointwise import Add
from refimpl.ops.sources import Constant
from refimpl.pictures.diagram import Kind
from refimpl.pictures.window import MAX_NEAR, MAX_SHAPES
from tests.minilm import MINILM
from tests.random_graphs import random_case

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
ROW = np.ones(8, np.float32)
SVG = "{http://www.w3.org/2000/svg}"


def layer():
    def function(x, weight):
        e = np.exp(x @ np.sqrt(weight + 1).T)
        return e / e.sum(axis=-1, keepdims=True)

    weight = np.arange(32, dtype=np.float32).reshape(4, 8)
    traced = refimpl.trace(function, refimpl.TensorType("float32", ("batch", 8)), weight)
    return refimpl.freeze(traced, weight=weight)


def chain(length):
    """Node `n` comes from "line:n"."""
    builder = Builder()
    value = builder.input("x", refimpl.TensorType("float32", (8,)))
    for number in range(length):
        builder.source = f"line:{number}"
        value = builder.emit(Add(), value, value)
    return builder.finish(value)


def diagram(subject, **options):
    return refimpl.draw(subject, **options)._diagram


def titles(diagram, kind):
    return [shape.title for shape in diagram.shapes if shape.kind is kind]


def arrows(diagram):
    return {(it.tail.title, it.label, it.head.title) for it in diagram.arrows}


def boxes(diagram):
    found = {}
    for shape in diagram.shapes:
        if shape.frames and shape.frames[-1].kind is Kind.KERNEL:
            found.setdefault(shape.frames[-1], []).append(shape.title)
    return list(found.values())


def texts(subject):
    svg = ElementTree.fromstring(subject._repr_mimebundle_()["image/svg+xml"])
    drawing = {"svg", "g", "title", "polygon", "polyline", "path", "text"}
    assert {element.tag.removeprefix(SVG) for element in svg.iter()} <= drawing
    return [element.text for element in svg.iter(f"{SVG}text")]


@pytest.fixture
def without_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_what_would_fold_is_shaded_and_what_has_is_marked():
    before, after = diagram(layer()), diagram(refimpl.constant_fold(layer()))
    assert titles(before, Kind.FOLDABLE) == ["add(•, 1.0)", "sqrt", "transpose"]
    assert (titles(before, Kind.CONSTANT), titles(before, Kind.FOLDED)) == (["weight"], [])
    assert (titles(after, Kind.FOLDABLE), titles(after, Kind.FOLDED)) == ([], ["_frozen_param0"])
    assert titles(after, Kind.OP) == titles(before, Kind.OP)


def test_operands_whose_order_matters_have_letters():
    graph = refimpl.trace(lambda x, y: (y - x, x + y, 2 - x), ROW, ROW)
    expected = {("y", "a", "sub(a, b)"), ("x", "b", "sub(a, b)"), ("x", "", "sub(2.0, •)")}
    assert expected | {("x", "", "add"), ("y", "", "add")} <= arrows(diagram(graph))


def test_each_launch_is_a_box_with_the_views_that_it_fuses():
    fused = diagram(Plan(layer()))
    assert boxes(fused) == [["matmul(a, b)"], ["exp", "reduce", "broadcast", "div(a, b)"]]
    assert ("matmul(a, b)", "", "exp") in arrows(fused)


def test_a_node_that_is_computed_twice_is_in_both_boxes():
    def function(x):
        turned = x.T
        return np.exp(turned), turned.sum(axis=0)

    fused = diagram(Plan(refimpl.trace(function, np.ones((3, 4), np.float32))))
    assert [box[:2] for box in boxes(fused)] == [["transpose", "exp"], ["transpose", "reduce"]]
    assert all(it.tail.frames == it.head.frames for it in fused.arrows if it.head.title == "exp")


@pytest.mark.parametrize("seed", range(30))
def test_every_launch_of_a_random_graph_has_a_box(seed):
    plan = Plan(random_case(seed).graph)
    frames = {it for shape in diagram(plan, radius=999, around="").shapes for it in shape.frames}
    boxed = [title for it in frames if it.kind is Kind.KERNEL for title in it.titles]
    assert {int(title.partition(":")[0]) for title in boxed} == set(range(len(plan.launches)))


def test_an_empty_result_has_no_kernel_and_reads_from_a_later_one():
    def function(x):
        doubled = x * 2
        return doubled[:0], np.exp(doubled)

    assert ("mul(•, 2.0)", "", "slice") in arrows(diagram(Plan(refimpl.trace(function, ROW))))


def looping():
    def function(x, rows):
        total, _ = refimpl.scan(lambda c, row: (np.tanh(c + row), c), x, rows)
        total = refimpl.while_loop(lambda it: it.sum() < 9, lambda it: it * 2, total)
        x += 1
        return refimpl.cond(total.sum() > 0, np.sin, np.cos, total)

    return refimpl.trace(function, ROW.copy(), np.ones((3, 8), np.float32))


@pytest.mark.parametrize("prepare", [lambda graph: graph, Plan], ids=["graph", "kernels"])
def test_regions_are_frames_and_updates_are_results(prepare):
    drawn = diagram(prepare(looping()))
    regions = {it.title: it.frames[0].titles for it in drawn.shapes if it.frames}
    assert [regions[it] for it in ("tanh", "sin", "cos")] == [("body",), ("then",), ("otherwise",)]
    assert {("rows", "B", "scan(A, B)"), ("B", "", "sin")} <= arrows(drawn)
    assert titles(drawn, Kind.STATE) == ["next x"]


def test_state_is_told_from_inputs():
    builder = Builder()
    total = builder.state_input("total", ROW)
    doubled = builder.emit(Add(), total, total)
    drawn = diagram(builder.finish(doubled, {total: doubled}))
    assert titles(drawn, Kind.STATE) == ["total", "next total"]


def test_a_window_has_what_is_near_the_best_match():
    near = diagram(chain(30), around="line:2", radius=1)
    assert [it.source for it in near.shapes if it.kind is Kind.OP] == ["line:1", "line:2", "line:3"]
    assert titles(near, Kind.HIDDEN) == ["1 more", "1 more"]
    assert near.note == "Showing 3 of 32 nodes, around line:2"
    assert [it.source for it in near.sought] == ["line:2"]


def test_only_a_large_graph_gets_a_window_unasked():
    assert not diagram(chain(70)).note
    assert diagram(chain(2000)).note.startswith(f"Showing {MAX_NEAR} of 2002 nodes")
    assert diagram(chain(2000), radius=10**9).note.startswith(f"Showing {MAX_SHAPES} of")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"around": "nowhere"}, "no node has 'nowhere'"),
        ({"around": 3}, "around must be"),
        ({"radius": -1}, "radius must be"),
        ({"radius": 1.5}, "radius must be"),
        ({"subject": np.exp}, "expected a graph"),
    ],
)
def test_bad_arguments(options, complaint):
    with pytest.raises(refimpl.InputError, match=complaint):
        refimpl.draw(**{"subject": layer(), **options})


@needs_dot
def test_graphs_and_programs_draw_themselves():
    import fastpath

    assert {"would fold", "weight", "f32[batch, 4]"} <= set(texts(layer()))
    assert {"one kernel", "folded", "_frozen_param0"} <= set(texts(fastpath.compile(layer())))
    assert {"region", "otherwise"} <= set(texts(refimpl.draw(Plan(looping()))))
    assert any(text.startswith("Showing") for text in texts(chain(100)))


@needs_dot
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((it, it) for it in ['../x"<b>', r"a\N\G\n\\", "\\", "&amp; & &#60;", "]]>-->", "é→🙂"]),
        ("a\nb\0\x1b\x7f", r"a\nb\x00\x1b\x7f"),
        ("\ud800\uffff\u202e", r"\ud800\uffff\u202e"),
        pytest.param("<" * 20_000, "<" * 32 + "…" + "<" * 31, id="long"),
    ],
    ids=ascii,
)
def test_names_are_drawn_as_plain_text(name, shown):
    builder = Builder()
    x = builder.input(name, refimpl.TensorType("float32", (8,)))
    weight = builder.emit(Constant(ROW, name))
    builder.source = name
    graph = builder.finish(builder.emit(Add(), x, weight), output_names=[name])
    assert texts(graph).count(shown) == (4 if len(name) < 100 else 3)
    assert any(it.startswith("0: add@" + shown[:9]) for it in texts(refimpl.draw(Plan(graph))))


def test_without_graphviz_a_notebook_shows_text(without_graphviz):
    (text,) = layer()._repr_mimebundle_().values()
    assert "matmul(" in text and "apt install graphviz" in text.splitlines()[-1]


@pytest.mark.parametrize(
    ("hangs", "complaint"), [(False, "Graphviz failed: no memory$"), (True, "smaller radius")]
)
def test_a_failure_of_graphviz_leaves_the_old_file(hangs, complaint, tmp_path, monkeypatch):
    def run(command, **options):
        if hangs:
            raise subprocess.TimeoutExpired(command, options["timeout"])
        return subprocess.CompletedProcess(command, 1, b"<svg", b"no memory\nmore")

    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", run)
    (path := tmp_path / "graph.svg").write_text("old")
    with pytest.raises(refimpl.TruefoldError, match=complaint):
        refimpl.draw(layer()).save(path)
    assert path.read_text() == "old"


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    refimpl.save(layer(), "m.npz")

    def run(line, status=0):
        assert main(["show", *line.split()]) == status
        return capsys.readouterr()

    return run


@needs_dot
@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?"), ("PNG", b"\x89P"), ("pdf", b"%P")])
def test_the_suffix_chooses_the_format(show, tmp_path, suffix, start):
    show(f"m.npz -o m.{suffix}")
    assert (tmp_path / f"m.{suffix}").read_bytes().startswith(start)


def test_the_command_draws_each_level_as_dot_without_graphviz(show, tmp_path, without_graphviz):
    def legend(options):
        show(f"m.npz {options} -o m.dot")
        text = (tmp_path / "m.dot").read_text(encoding="utf-8")
        return re.findall(">(would fold|folded|one kernel|Showing 1 )", text)

    assert legend("") == ["would fold"]
    assert legend("--fold") == ["folded"]
    assert legend("kernels") == ["folded", "one kernel"]
    assert legend("--around exp --radius 0") == ["Showing 1 "]


def test_without_graphviz_the_command_prints_text(show, tmp_path, without_graphviz):
    out, err = show("m.npz kernels -o m.svg", status=1)
    assert "matmul(" in out and "# launch 0: matmul@" in out
    assert "apt install graphviz" in err and not (tmp_path / "m.svg").exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("-o m.gif", "must end in .svg"),
        ("code -o m.dot", "code has no picture"),
        ("--around x", "need -o"),
        ("--around nowhere -o m.dot", "no node has"),
        ("-o missing/m.dot", "missing/m.dot: No such file"),
    ],
)
def test_the_command_refuses_in_one_line(show, options, complaint):
    (line,) = show(f"m.npz {options}", status=1).err.splitlines()
    assert complaint in line


@needs_dot
@pytest.mark.download
def test_a_real_model_is_drawn_in_part():
    softmax = "/encoder/layer.1/attention/self/Softmax"
    drawn = texts(refimpl.draw(Plan(refimpl.load(MINILM)), around=softmax))
    assert "exp" in drawn and any(re.match(r"Showing \d\d of \d\d\d ", it) for it in drawn)
