"""The CPUs that this thread may run on, which may be fewer than the machine has."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")


def allowed_cpus() -> frozenset[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def available_cpus() -> int:
    """How many CPUs this thread may run on, or fewer if a control group has a smaller quota.

    `fastpath/export/c/quota.c` does the same for exports.
    """
    cpus = len(allowed_cpus())
    with suppress(OSError):  # only Linux has these files
        for group, is_unified in _control_groups():
            names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            with suppress(OSError, ValueError):  # the group has no such file, or it says "max"
                text = " ".join((group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    cpus = min(cpus, -(-quota // period))
    return cpus


def _control_groups() -> Iterator[tuple[Path, bool]]:
    """The folder of each group that this process is in or under, and whether it is of cgroup v2."""
    paths: dict[str, Path] = {}  # by controller, which is "" in v2
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _lines("mountinfo"):
        fields = line.split(" ")
        kind, _, options = fields[-3:]
        if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
            # A container often sees only its own part of the tree, which starts at `root`.
            root, mount_point = map(_unescaped, fields[3:5])
            own = paths.get("" if kind == "cgroup2" else "cpu")
            if own and own.is_relative_to(root):
                inside = own.relative_to(root)
                for group in inside, *inside.parents:
                    yield mount_point / group, kind == "cgroup2"


def _lines(name: str) -> list[str]:
    return list(map(os.fsdecode, (_PROCESS / name).read_bytes().splitlines()))


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))
