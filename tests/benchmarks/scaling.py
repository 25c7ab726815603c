"""Time folding, saving and loading at two sizes, to show that each is linear in the graph's size.

python -m tests.benchmarks.scaling [--nodes SMALL LARGE]
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import refimpl
from refimpl.cli.terminal import print_table
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph
from refimpl.ops.pointwise import Add, Mul, Neg
from refimpl.ops.sources import Constant

WIDTH = 128


def chain(nodes: int) -> Graph:
    """Arithmetic on an input with a symbolic size. Nothing in it folds."""
    builder = Builder()
    x = last = builder.input("x", refimpl.TensorType("float32", ("batch", WIDTH)))
    for number in range(nodes):
        builder.source = f"model.py:{number}"
        last = builder.emit(Add() if number % 2 else Mul(), last, x)
    return builder.finish(last)


def many_constants(nodes: int) -> Graph:
    """A third of the nodes are distinct constants, and another third fold."""
    builder, random = Builder(), np.random.default_rng(0)
    last = builder.input("x", refimpl.TensorType("float32", (WIDTH,)))
    for _ in range(nodes // 3):
        weight = builder.emit(Constant(random.standard_normal(WIDTH, np.float32)))
        last = builder.emit(Add(), last, builder.emit(Neg(), weight))
    return builder.finish(last)


def seconds(action: Callable[[], object]) -> float:
    """CPU time, which other work on the machine disturbs least."""
    gc.collect()
    started = time.process_time()
    action()
    return time.process_time() - started


def measure(graph: Graph, folder: Path) -> dict[str, float]:
    times = {"fold": seconds(partial(refimpl.constant_fold, graph))}
    for form, path in ("text", folder / "model.graph"), (".npz", folder / "model.npz"):
        times[f"save {form}"] = seconds(partial(refimpl.save, graph, path))
        times[f"load {form}"] = seconds(partial(refimpl.load, path))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.scaling", description=__doc__)
    parser.add_argument("--nodes", type=int, nargs=2, default=[10_000, 100_000])
    small, large = parser.parse_args().nodes
    rows = [["graph", "step", f"{small:,} nodes", f"{large:,} nodes", "ratio"]]
    for build in chain, many_constants:
        with tempfile.TemporaryDirectory() as folder:
            few, many = (measure(build(nodes), Path(folder)) for nodes in (small, large))
        for step in few:
            times = f"{few[step]:.2f} s", f"{many[step]:.2f} s"
            rows.append([build.__name__, step, *times, f"{many[step] / few[step]:.1f}"])
    print_table(rows)
    print(f"Linear time gives a ratio of {large / small:.1f}.")


if __name__ == "__main__":
    main()
