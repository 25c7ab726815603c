"""Every NumPy function and ufunc that traces, raced against NumPy on one thread.

python -m tests.benchmarks.sweep [NAME ...]

It exits with 1 if a result differs, a call is too slow, or a function has no case.
"""

import argparse
import ast
import os
import statistics
import sys
import time
from contextlib import suppress

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # read as NumPy loads

import numpy as np
import scipy.special

import fastpath
from refimpl.cli.timing import relative_difference
from refimpl.frontends.numpy import special
from refimpl.frontends.numpy.tracer import FUNCTIONS
from refimpl.frontends.numpy.ufuncs import RULES
from tests.benchmarks.sweep_cases import CASES, arrays, ufunc_cases

#: The least speed, as a multiple of NumPy's.
TARGET = 0.7
#: No wrapper can match a call that takes NumPy fewer seconds than this, such as a view.
BRIEF = 10e-6
_TURNS, _TURN_SECONDS = 5, 0.004
_MODULES = {"np": np, "special": scipy.special}


def names_in(case):
    """The names of the functions and methods that a case calls."""
    return {node.attr for node in ast.walk(ast.parse(case)) if isinstance(node, ast.Attribute)}


def without_a_case(cases):
    """Operators, which have no name in a case, are not counted."""
    functions = [*FUNCTIONS, *RULES]
    names = {key[1] if isinstance(key, tuple) else key.__name__ for key in functions}
    operators = {"__call__", "getitem", "setitem", "pow"}
    return sorted(names.union(special.RULES).difference(operators, *map(names_in, cases)))


def best_seconds(*runners):
    """Each one's best call. They take turns, and time spent off the CPU does not count."""
    best = [np.inf] * len(runners)
    for _ in range(_TURNS):
        for at, runner in enumerate(runners):
            end = time.thread_time() + _TURN_SECONDS
            while (start := time.thread_time()) < end:
                runner()
                best[at] = min(best[at], time.thread_time() - start)
    return best


def race(case, operands):
    """NumPy's seconds, our speed as a multiple of NumPy's, where it ran, and whether they agree."""
    used = {node.id for node in ast.walk(ast.parse(case)) if isinstance(node, ast.Name)}
    names = sorted(used & operands.keys())
    plain = eval(f"lambda {', '.join(names)}: ({case})", dict(_MODULES))
    jitted = fastpath.jit(plain, threads=1)
    theirs, ours = ([operands[name].copy() for name in names] for _ in range(2))
    expected, found = plain(*theirs), jitted(*ours)
    is_numeric = not isinstance(expected, np.dtype | None) and "empty" not in case
    pair = ((found, ours), (expected, theirs)) if is_numeric else (ours, theirs)
    is_right = relative_difference(*pair) < 1e-4
    seconds, our_seconds = best_seconds(lambda: plain(*ours), lambda: jitted(*ours))
    causes = fastpath.explain(jitted).in_python
    where = f"Python ({causes[0].split(', at ')[0]})" if causes else "compiled"
    return seconds, seconds / our_seconds, where, is_right


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a function, or text of a case")
    wanted = parser.parse_args().names
    cases, operands = [*CASES, *ufunc_cases()], arrays()
    brief, ratios, faults = [], [], []
    for case in cases:
        texts = (name for name in wanted if not name.isidentifier())
        if wanted and names_in(case).isdisjoint(wanted) and not any(it in case for it in texts):
            continue
        with np.errstate(all="ignore"):
            seconds, ratio, where, is_right = race(case, operands)
        line = f"{case:56} {seconds * 1e6:8.0f} us {ratio:6.2f}x  {where}"
        line += "" if is_right else "  WRONG"
        if seconds < BRIEF:
            brief.append(line)
        else:
            ratios.append(ratio)
            print(line, flush=True)
        if not is_right or (ratio < TARGET and seconds >= BRIEF):
            faults.append(line)
    missing = without_a_case(cases)
    for title, lines in [
        (f"Calls that take NumPy under {BRIEF * 1e6:.0f} us", brief),
        (f"Wrong, or below {TARGET} times NumPy", faults),
        ("Functions with no case", missing),
    ]:
        if lines:
            print(f"\n{title}:", *lines, sep="\n")
    with suppress(statistics.StatisticsError):
        print(f"\n{len(ratios)} calls, at {statistics.geometric_mean(ratios):.2f} times NumPy")
    sys.exit(bool(faults or missing))


if __name__ == "__main__":
    main()
