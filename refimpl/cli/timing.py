"""Racing callables fairly, and comparing what they return."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from refimpl.cli.terminal import progress
from refimpl.cpus import allowed_cpus
from refimpl.ir.trees import flatten

#: Thread pools spin for a while after a call, which would slow whoever comes next.
_PAUSE_SECONDS = 0.1
_TURN_SECONDS = 0.15


def race(runners: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median seconds of a call to each. They take turns, so that all meet the same noise."""
    medians: dict[str, list[float]] = {name: [] for name in runners}
    for _ in progress("timing round", range(rounds)):
        for name, runner in runners.items():
            time.sleep(_PAUSE_SECONDS)
            runner()
            calls: list[float] = []
            end = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < end or not calls:
                runner()
                calls.append(time.perf_counter() - start)
            medians[name].append(statistics.median(calls))
    return {name: statistics.median(turns) for name, turns in medians.items()}


@contextmanager
def on_cpus(count: int) -> Iterator[None]:
    """Keep this thread, and those that it starts, to `count` CPUs, where the system can."""
    before = sorted(allowed_cpus())
    with suppress(AttributeError):
        os.sched_setaffinity(0, before[:count])
    try:
        yield
    finally:
        with suppress(AttributeError):
            os.sched_setaffinity(0, before)


def relative_difference(found: Any, expected: Any) -> float:
    """The largest difference in any output, over the largest finite element of that output."""
    worst = 0.0
    for a, b in zip(flatten(found)[0], flatten(expected)[0], strict=True):
        x, y = (np.asarray(own, complex if np.iscomplexobj(own) else float) for own in (a, b))
        if x.shape != y.shape or np.asarray(a).dtype != np.asarray(b).dtype:
            return np.inf
        differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
        gaps = np.nan_to_num(np.abs(x[differs] - y[differs]), nan=np.inf, posinf=np.inf)
        worst = max(worst, gaps.max(initial=0) / (np.abs(y[np.isfinite(y)]).max(initial=0) or 1))
    return worst


def format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.4g} {unit}"
