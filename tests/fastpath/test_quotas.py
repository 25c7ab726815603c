"""The CPU quotas of control groups, as Python and as an exported model's C find them."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastpath
import refimpl
from fastpath.export.description import layout_header
from refimpl import cpus
from tests.embedding import imported, needs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


#: The process's groups, each mount's root, place and kind, the files, and the CPUs of 8 to use.
MACHINES = {
    "no groups": ("", [], {}, 8),
    "no limit": ("0::/", [("/", "g", V2)], {"g/cpu.max": "max 100000"}, 8),
    "a container": ("0::/", [("/", "g", V2)], {"g/cpu.max": "250000 100000"}, 3),
    "more than there are": ("0::/", [("/", "g", V2)], {"g/cpu.max": "9 1"}, 8),
    "a service in a limited slice": (
        "0::/a.slice/b:c.service/d",
        [("/", "g", V2)],
        {
            "g/a.slice/cpu.max": "200000 100000",
            "g/a.slice/b:c.service/cpu.max": "400000 100000",
            "g/a.slice/b:c.service/d/cpu.max": "max 100000",
            "g/other/cpu.max": "1 100000",
        },
        2,
    ),
    "v1 without a limit": ("4:cpu,cpuacct:/", [("/", "g", V1)], v1("g", "-1"), 8),
    "v1 in a container that sees its own part": (
        "5:cpuset:/x\n4:cpu,cpuacct:/docker/a\\x2db/job",
        [("/docker/a\\134x2db", "my g", V1), ("/docker/a", "other", V1)],
        v1("my g", "-1") | v1("my g/job", "50000"),
        1,
    ),
    "v1 beside v2, with the limit above": (
        "5:cpuset:/x\n4:cpuacct,cpu:/pod/job\n0::/x",
        [("/", "set", "cgroup cgroup rw,cpuset"), ("/", "unified", V2), ("/", "g", V1)],
        v1("set/pod", "1") | v1("g/x", "1") | v1("g/pod", "500000") | v1("g/pod/job", "-1"),
        5,
    ),
    "a mount of another part": ("0::/ab", [("/a", "g", V2)], {"g/cpu.max": "1 1"}, 8),
}


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    """A folder that stands for /proc/self."""
    return tmp_path_factory.mktemp("groups") / "self"


def pretend(process, groups, mounts, files):
    shutil.rmtree(process, ignore_errors=True)
    lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for root, place, kind in mounts:
        escaped = str(process / place).replace(" ", "\\040")
        lines.append(f"30 22 0:26 {root} {escaped} rw,nosuid shared:4 - {kind}")
    for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
        (process / name).parent.mkdir(parents=True, exist_ok=True)
        (process / name).write_text(text and f"{text}\n")


@pytest.mark.parametrize("name", MACHINES)
def test_the_default_number_of_threads(name, process, monkeypatch):
    *machine, expected = MACHINES[name]
    pretend(process, *machine)
    monkeypatch.setattr(cpus, "_PROCESS", process)
    monkeypatch.setattr(cpus, "allowed_cpus", lambda: frozenset(range(8)))
    assert fastpath.compile(refimpl.trace(lambda x: x, 1.0)).threads == expected


@needs("cc")
def test_the_same_in_c(process, tmp_path):
    (tmp_path / "layout.h").write_text(layout_header())
    source, library = Path(fastpath.__file__).parent / "export/c/quota.c", tmp_path / "quota.so"
    options = ["-Wall", "-Werror", "-shared", "-fPIC", f"-I{tmp_path}", f'-DPROCESS="{process}"']
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    for name, (*machine, expected) in MACHINES.items():
        pretend(process, *machine)
        assert ctypes.CDLL(library).limit_by_quota(8) == expected, name


@pytest.mark.slow
@needs("cc")
def test_an_export_starts_threads_by_its_quota_unless_it_is_told_how_many(process, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one CPU has no threads to leave out")
    pretend(process, "0::/", [("/", "g", V2)], {"g/cpu.max": "1 1"})
    graph = refimpl.trace(lambda x: x, 1.0)
    package = imported(fastpath.export(graph, tmp_path / "m", cc=f'cc -DPROCESS="{process}"'))
    before, models = set(os.listdir("/proc/self/task")), []
    for threads, started in (None, 0), (2, 1):
        models.append(package.Model(threads))
        assert len(set(os.listdir("/proc/self/task")) - before) == started
