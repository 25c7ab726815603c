"""The command that races a model against ONNX Runtime, or times each of its kernels."""

import argparse
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any

from refimpl.cli.models import compile_graph, on_call
from refimpl.cli.options import add_input_options, add_model_options, positive
from refimpl.cli.terminal import print_table
from refimpl.cli.timing import format_seconds, on_cpus, race, relative_difference
from refimpl.cpus import allowed_cpus
from refimpl.debugging.profiling import KernelCost, profile
from refimpl.errors import UnsupportedError
from refimpl.interpreter.executor import Interpreter
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array
from refimpl.loading import is_onnx_file, local_file


def bench(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_input_options(parser)
    parser.add_argument("--profile", action="store_true", help="time each kernel instead")
    parser.add_argument(
        "--threads",
        type=positive,
        action="append",
        help="may be repeated (default: 1, and every CPU)",
    )
    parser.add_argument(
        "--rounds", type=positive, default=7, help="turns that each side takes (default 7)"
    )
    parser.set_defaults(command=_bench)


def _bench(arguments: argparse.Namespace) -> None:
    measure = _profile if arguments.profile else partial(_race, time.perf_counter())
    on_call(arguments, partial(measure, arguments))


def _race(
    started: float, arguments: argparse.Namespace, graph: Graph, inputs: dict[str, Array]
) -> None:
    path = local_file(arguments.model)
    has_peer = find_spec("onnxruntime") and is_onnx_file(path)
    peer_name = "ONNX Runtime" if has_peer else "interpreter"
    rows = [["threads", "truefold", peer_name, "speed ratio", "difference"]]
    for threads in arguments.threads or sorted({1, len(allowed_cpus())}):
        with on_cpus(threads):
            # The graph may write to its inputs, so each side has its own.
            ours = partial(compile_graph(graph, "fastpath", threads), inputs=deepcopy(inputs))
            answer = ours()
            if len(rows) == 1:
                print(f"first answer after {format_seconds(time.perf_counter() - started)}")
            peer = (
                onnx_runtime(str(path), threads, inputs)
                if has_peer
                else partial(Interpreter(graph), inputs=deepcopy(inputs))
            )
            difference = relative_difference(answer, peer())
            mine, theirs = race({"truefold": ours, peer_name: peer}, arguments.rounds).values()
        times = map(format_seconds, (mine, theirs))
        rows.append([str(threads), *times, f"{theirs / mine:.2f}x", f"{difference:.1e}"])
    print_table(rows)
    print("Above 1x, truefold is faster. The difference is relative to the largest output.")


def _profile(arguments: argparse.Namespace, graph: Graph, inputs: dict[str, Array]) -> None:
    for threads in arguments.threads or [len(allowed_cpus())]:
        with on_cpus(threads):
            call = partial(compile_graph(graph, "fastpath", threads), inputs=inputs)
            costs = profile(call, arguments.rounds)
        total = sum(cost.seconds for cost in costs.values())
        slowest_first = sorted(costs.items(), key=lambda item: -item[1].seconds)
        rows = [[*_rates(cost, total), name] for name, cost in slowest_first]
        print_table([["time", "share", "GFLOP/s", "GB/s", "launches", "kernel"], *rows])
        print(f"{format_seconds(total)} in all, on {threads} thread(s), one launch at a time")


def _rates(cost: KernelCost, total_seconds: float) -> list[str]:
    rates = (f"{amount / cost.seconds / 1e9:.1f}" for amount in (cost.flops, cost.bytes))
    share = f"{cost.seconds / total_seconds:.1%}"
    return [format_seconds(cost.seconds), share, *rates, str(cost.launches)]


def onnx_runtime(path: str, threads: int, inputs: Mapping[str, Array]) -> Callable[[], Any]:
    from refimpl.backends.onnx_runtime import open_session

    try:
        session = open_session(path, threads)
        session.run(None, inputs)
    except Exception as error:  # its errors have no base of their own
        raise UnsupportedError(f"ONNX Runtime cannot run this model: {error}") from None
    return partial(session.run, None, inputs)
