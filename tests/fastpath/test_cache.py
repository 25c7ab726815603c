"""The cache: programs that are found by their files' contents, its limit, and its command."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import fastpath
import refimpl
from fastpath import program_cache, workers
from fastpath.cache import entries, key_of, read_entry, write_entry
from fastpath.compiler import generate_all
from fastpath.cpu.code import is_compiled
from fastpath.cpu.target import host
from fastpath.plan.planning import Plan
from refimpl.cli.main import main
from tests.contract import assert_same_bits

X = np.arange(48, dtype=np.float32).reshape(3, 16)
WEIGHT = np.arange(256, dtype=np.float32).reshape(16, 16) * 257
ROWS = refimpl.TensorType("float32", ("n", 16))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEFOLD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def loads(monkeypatch):
    """The paths that have been parsed."""
    paths = []
    monkeypatch.setattr(
        program_cache, "load", lambda path, dims: paths.append(path) or refimpl.load(path, dims)
    )
    return paths


def product(path, weight=WEIGHT, **options):
    model = refimpl.to_onnx(refimpl.trace(lambda x: x @ weight, ROWS))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, size_threshold=0, **options)
    return path


def test_a_warm_start_imports_no_compiler(tmp_path):
    script = f"""
import sys, numpy as np, fastpath
program = fastpath.compile({str(product(tmp_path / "m.onnx"))!r}, threads=2)
print(program(np.ones((999, 16), "f4"))[0].sum(1)[0])
slow = "numba onnx fastpath.loopir fastpath.plan.planning"
slow += " refimpl.frontends refimpl.oracle refimpl.public"
print(*set(slow.split()) & sys.modules.keys())
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    warm = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert warm.stdout.split() == [str(WEIGHT.sum())], warm.stderr


def test_the_run_command_starts_warm_too(tmp_path, folder, loads, capsys):
    path, printed = str(product(tmp_path / "m.onnx")), []
    assert main(["run", path, "--dim", "m=2"]) == 1 and not list(folder.glob("*.kernel"))
    for _ in range(2):
        capsys.readouterr()
        assert main(["run", path, "--seed", "3"]) == 0
        printed.append(capsys.readouterr())
    assert printed[0] == printed[1] and "f32[1, 16]" in printed[0].out and len(loads) == 2
    assert main(["run", path, "--debug", "names"]) == 0
    printed = capsys.readouterr()
    assert "matmul" in printed.out and printed.err.count("using --dim") == 1


def test_a_file_that_changes_as_it_is_read_leaves_nothing_stale(tmp_path, folder, monkeypatch):
    options = {"save_as_external_data": True, "location": "weights"}
    path = product(tmp_path / "m.onnx", **options)
    first, locations = path.read_bytes(), program_cache.data_locations
    with monkeypatch.context() as patch:
        patch.setattr(program_cache, "data_locations", lambda _: locations(product(path)))
        fastpath.compile(path)
    path.write_bytes(first)
    for weight in WEIGHT, -WEIGHT:
        (tmp_path / "weights").write_bytes(weight.tobytes())
        assert_same_bits(fastpath.compile(path)(X), (X @ weight,))


def test_a_path_through_a_link_is_read_again_from_the_same_place(tmp_path, folder):
    product(tmp_path / "real" / "m.onnx")
    (tmp_path / "real" / "inner").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real" / "inner")
    cold, warm = (fastpath.compile(tmp_path / "link" / ".." / "m.onnx") for _ in range(2))
    assert str(warm.graph) == str(cold.graph)


def test_a_program_is_found_by_contents_alone(tmp_path, folder, loads):
    first, second = product(tmp_path / "a.onnx"), product(tmp_path / "b.onnx")
    for path in first, second:
        assert_same_bits(fastpath.compile(path)(X), (X @ WEIGHT,))
    assert len(loads) == 1
    before = first.stat()
    os.utime(product(first, -WEIGHT), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same_bits(fastpath.compile(first)(X), (X @ -WEIGHT,))


def test_one_cached_program_serves_every_number_of_threads(tmp_path, folder, loads):
    path, x = product(tmp_path / "m.onnx"), np.resize(X, (5000, X.shape[1]))
    for threads in 1, 5, 2:
        program = fastpath.compile(path, threads=threads)
        assert program.threads == threads and f"on {threads} thread(s)" in repr(program)
        assert_same_bits(program(x), (x @ WEIGHT,))
    assert len(loads) == 1


def test_external_data_is_part_of_the_contents(tmp_path, folder, loads):
    options = {"save_as_external_data": True, "location": "weights"}
    weights = {"a": WEIGHT, "b": -WEIGHT}
    paths = {
        name: product(tmp_path / name / "m.onnx", it, **options) for name, it in weights.items()
    }
    assert paths["a"].read_bytes() == paths["b"].read_bytes()
    for name in "abab":
        assert_same_bits(fastpath.compile(paths[name])(X), (X @ weights[name],))
    assert len(loads) == 2
    (tmp_path / "a" / "weights").unlink()
    with pytest.raises(refimpl.LoadError, match="weights"):
        fastpath.compile(paths["a"])


def test_the_precision_scope_is_part_of_the_key_and_stays_with_the_program(tmp_path, folder):
    path = product(tmp_path / "m.onnx")
    exact = fastpath.compile(path)(X)
    with refimpl.precision("bf16"):
        expected = refimpl.run(refimpl.load(path), X)
        _, program = fastpath.compile(path), fastpath.compile(path)
    assert (exact[0] != expected[0]).any()
    assert_same_bits(program(X), expected)
    assert_same_bits(refimpl.run(program.graph, X), expected)


def test_the_plan_is_made_when_it_is_asked_for(tmp_path, folder, loads, capsys):
    path = product(tmp_path / "m.onnx")
    cold, warm, orphan = (fastpath.compile(path) for _ in range(3))
    assert repr(warm) == repr(cold) and warm.arena_bytes(n=9) == cold.arena_bytes(n=9)
    assert len(loads) == 1
    with refimpl.debug("names"):
        assert_same_bits(warm(X), (X @ WEIGHT,))
    assert "matmul" in capsys.readouterr().out
    assert str(warm.graph) == str(cold.graph) and warm.kernels == cold.kernels
    assert str(refimpl.draw(warm)) == str(refimpl.draw(cold))
    product(path, -WEIGHT)
    assert_same_bits(orphan(X), (X @ WEIGHT,))
    with pytest.raises(refimpl.LoadError, match="changed since it was compiled"):
        _ = orphan.kernels


def counting(total, x, at):
    total += 1
    return {"picked": x[at], "again": [x, total[0]], "positive": x[x > 0]}


@pytest.mark.parametrize("keys", [["picked", "again"], ["picked", "positive"]])
def test_state_structure_sizes_from_data_and_errors_come_from_the_cache(
    tmp_path, folder, loads, keys
):
    def function(total, x, at):
        results = counting(total, x, at)
        return {key: results[key] for key in keys}

    graph = refimpl.trace(function, np.zeros(1), ROWS, np.int64(0))
    refimpl.save(refimpl.freeze(graph, total=np.zeros(1)), path := tmp_path / "m.npz")
    cold, program, total = fastpath.compile(path), fastpath.compile(path), np.zeros(1)
    for x in X - 9, X[:2]:
        assert_same_bits(program(x, 1), function(total, x, 1))
    with pytest.raises(refimpl.BadIndexError, match=r"index 3 .* size 3, at .*test_cache.py"):
        program(X, 3)
    with pytest.raises(refimpl.InputError, match=r"input 'x' must be f32\[n, 16\]"):
        program(X.T, 0)
    assert repr(program) == repr(cold)
    assert len(loads) == 1


@pytest.mark.parametrize("damage", [lambda it: it[:-70], lambda it: it[:-70] + b"?" + it[-69:]])
def test_a_damaged_program_is_built_again(tmp_path, folder, loads, damage):
    fastpath.compile(path := product(tmp_path / "m.onnx"))
    (entry,) = folder.glob("*.program")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_same_bits(fastpath.compile(path)(X), (X @ WEIGHT,))
    assert len(loads) == 2


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("TRUEFOLD_CACHE_MB", "1")
    names = [f"{key_of(str(number))}.program" for number in range(5)]
    for number, name in enumerate(names[:3]):
        write_entry(name, [bytes(300_000)])
        os.utime(folder / name, (number, number))
    in_use = read_entry(names[0])
    write_entry(names[3], [bytes(300_000)])
    write_entry(names[4], [bytes(2_000_000)])
    assert {path.name for path in entries()} == {names[0], names[2], names[3]}
    assert main(["cache", "clear"]) == 0 and bytes(in_use) == bytes(300_000)


def test_the_command_shows_and_clears_only_what_is_ours(folder, capsys, monkeypatch):
    write_entry(f"{key_of('')}.kernel", [bytes(1_500_000)])
    (folder / "truefold_notes.txt").touch()
    assert main(["cache"]) == 0
    assert "1.5 MB of 4096 MB" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in folder.iterdir()] == ["truefold_notes.txt"]
    monkeypatch.setenv("TRUEFOLD_CACHE_MB", "lots")
    assert main(["cache"]) == 1 and "TRUEFOLD_CACHE_MB" in capsys.readouterr().err


def test_a_worker_compiles_into_the_cache(tmp_path, monkeypatch):
    started, start = [], workers._start
    monkeypatch.setattr(workers, "_LINES_PER_WORKER", 1)
    monkeypatch.setattr(workers, "available_cpus", lambda: 2)
    monkeypatch.setattr(workers, "_start", lambda: started.append(start()) or started[-1])
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # scripts often append a Path
    graph = refimpl.trace(lambda x: x * 7919, np.zeros(7907, np.int16))
    (source,) = generate_all(Plan(graph), host())
    assert not is_compiled(source, host())
    for variable, useless in ("TRUEFOLD_CACHE_MB", "0"), ("TRUEFOLD_CACHE", __file__):
        with monkeypatch.context() as patch:
            patch.setenv(variable, useless)
            with workers.Workers(host(), 2) as pool:
                pool.expect(source)
                assert not started
    with workers.Workers(host(), 2) as pool:
        pool.expect(source)
        pool.share([source])
        assert [worker.wait(120) for worker in started] == [0]
    assert is_compiled(source, host())
    assert (fastpath.compile(graph, threads=2)(np.ones(7907, np.int16)) == 7919).all()


ENTRY = f"{key_of('an entry')}.kernel"


@pytest.mark.skipif(os.name != "posix", reason="it sets a mode")
@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770, 0o702])
def test_a_folder_that_others_can_write_to_is_not_used(folder, mode, capsys):
    write_entry(ENTRY, [b"code"])
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="can be written by other users"):
        assert read_entry(ENTRY) is None
    assert_same_bits(fastpath.compile(refimpl.trace(np.negative, X))(X), -X)
    assert os.listdir(folder) == [ENTRY]
    assert main(["cache"]) == 0 and "not used" in capsys.readouterr().out
    folder.chmod(0o755)
    assert read_entry(ENTRY) == b"code"


@pytest.mark.skipif(os.name != "posix", reason="it sets an owner")
def test_another_users_folder_is_not_used(folder, monkeypatch):
    write_entry(ENTRY, [b"code"])
    if os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(UserWarning, match="belongs to another user"):
        assert read_entry(ENTRY) is None


@pytest.mark.skipif(os.name != "posix", reason="it sets a mode")
def test_an_entry_that_others_can_write_to_is_replaced_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        write_entry(ENTRY, [b"code"])
        (folder / ENTRY).chmod(0o666)
        with pytest.warns(UserWarning, match="an entry .* can be written by other users"):
            assert read_entry(ENTRY) is None
        write_entry(ENTRY, [b"new"])
    finally:
        os.umask(umask)
    assert read_entry(ENTRY) == b"new"


def test_clearing_removes_nothing_of_the_users(folder):
    write_entry(ENTRY, [b"code"])
    (folder / ".truefold-notes").mkdir()
    mine = [folder / name for name in ("truefold_notes.txt", "notes", ".truefold-notes/old")]
    for path in mine:
        path.write_text("mine")
        os.utime(path.parent, (0, 0))
    assert main(["cache", "clear"]) == 0
    assert not entries() and all(path.exists() for path in mine)
