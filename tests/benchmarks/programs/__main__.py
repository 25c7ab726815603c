"""Race programs as users write them under `jit`, against NumPy and against Numba.

python -m tests.benchmarks.programs [--threads N] [everyday | scientific | NAME ...]

A ratio is the fastest peer's time over ours. The scientific programs also race Numba with
`parallel=True`. Numba gets the source as it stands, and is left out where it refuses that.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
import warnings
from importlib import import_module
from types import FunctionType

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.programs", description=__doc__)
parser.add_argument("names", nargs="*")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=5)
options = parser.parse_args()
# The peers size their thread pools when they are imported, and first calls find an empty cache.
for variable in "OMP", "OPENBLAS", "NUMBA":
    os.environ[f"{variable}_NUM_THREADS"] = str(options.threads)
cache = tempfile.TemporaryDirectory()
os.environ["TRUEFOLD_CACHE"] = cache.name
np, numba, fastpath = map(import_module, ["numpy", "numba", "fastpath"])
catalogue = import_module("tests.benchmarks.programs.catalogue")


def with_numba(function, **flags):
    """As a user would decorate it, and the plain functions that it calls."""
    names = dict(function.__globals__)
    for name in function.__code__.co_names:
        if isinstance(helper := names.get(name), FunctionType) and helper is not function:
            names[name] = with_numba(helper, **flags)
    own = FunctionType(function.__code__, names, None, function.__defaults__)
    return numba.njit(own, **flags)


def seconds_of(function, arguments):
    arguments = copy.deepcopy(arguments)
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def race(name, has_parallel):
    function, arguments = catalogue.example(name)
    ours = fastpath.jit(function, threads=options.threads)
    first, expected = seconds_of(ours, arguments), catalogue.outcome(function, arguments)
    assert catalogue.agree(catalogue.outcome(ours, arguments), expected), f"{name} is wrong"
    sides = {"truefold": ours, "NumPy": function, "Numba": with_numba(function)}
    if has_parallel:
        sides["parallel"] = with_numba(function, parallel=True)
    for side in list(sides)[2:]:
        try:
            catalogue.outcome(sides[side], arguments)
        except Exception:
            del sides[side]
    turns = {side: [] for side in sides}
    for _ in range(options.rounds):
        for side, runner in sides.items():
            if turns[side] and turns[side][0] > 10 * min(min(own) for own in turns.values()):
                continue  # it is out of the race
            time.sleep(0.15)  # another library's threads stop spinning
            calls = [seconds_of(runner, arguments)]
            while sum(calls) < 0.05:
                calls.append(seconds_of(runner, arguments))
            turns[side].append(statistics.median(calls))
    times = {side: statistics.median(own) for side, own in turns.items()}
    mine = times.pop("truefold")
    peer = min(times, key=times.get)
    where = "partly in Python" if fastpath.explain(ours).in_python else ""
    shown = f"{first:5.1f} s {mine * 1e3:9.3f} ms  {peer:8} {times[peer] / mine:6.2f}"
    print(f"{name:22} {shown}  {where}", flush=True)
    return times[peer] / mine


warnings.simplefilter("ignore")
for group, names in catalogue.GROUPS.items():
    names = [name for name in names if not options.names or {name, group} & set(options.names)]
    if names:
        print(f"{group:22} first call      time  fastest   ratio")
        ratios = [race(name, group == "scientific") for name in names]
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}\n")
