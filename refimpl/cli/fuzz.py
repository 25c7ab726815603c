"""The command that tries a backend on random graphs."""

import argparse
import re
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from pathlib import Path

from refimpl.cli.options import Exit
from refimpl.cli.terminal import changing_status
from refimpl.errors import InputError, needs_extra
from refimpl.fuzzing import campaign


def fuzz(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against", required=True, metavar="NAME", help="a backend's name, or module:name"
    )
    parser.add_argument(
        "--count", type=int, default=200, help="how many supported graphs (default 200)"
    )
    parser.add_argument("--seed", type=int, default=0, help="which graphs (default 0)")
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", help="for the tests; a campaign in it is resumed"
    )
    parser.add_argument(
        "--nodes",
        type=int,
        nargs=2,
        default=(3, 15),
        metavar=("LEAST", "MOST"),
        help="in a graph (default 3 15)",
    )
    parser.add_argument("--dtypes", nargs="+", metavar="DTYPE", help="to compute in (default: all)")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for one graph (default 120)"
    )
    parser.add_argument(
        "--no-shrink", dest="shrink", action="store_false", help="keep failing graphs whole"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    workers = parser.add_mutually_exclusive_group()
    workers.add_argument("--jobs", type=int, help="local processes (default: one for each CPU)")
    workers.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    parser.set_defaults(command=_fuzz, unable=Exit.UNABLE)


def _fuzz(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output or _new_folder(arguments.against))
    try:
        with _executor(arguments.scheduler) as executor, changing_status() as show:
            summary = campaign.fuzz(
                arguments.against,
                arguments.count,
                arguments.seed,
                folder,
                executor,
                arguments.timeout,
                jobs=arguments.jobs,
                nodes=tuple(arguments.nodes),
                dtypes=arguments.dtypes,
                shrink=arguments.shrink,
                progress=lambda it: show(
                    f"{it.tried}/{arguments.count} graphs, {len(it.findings)} finding(s)"
                ),
            )
    except KeyboardInterrupt:
        print(f"truefold: interrupted. To go on, run it again with -o {folder}", file=sys.stderr)
        raise
    print(summary.to_json() if arguments.json else summary)
    if summary.findings:
        return Exit.FOUND
    return Exit.NOTHING_FOUND if summary.counts["pass"] else Exit.UNDECIDED


def _new_folder(backend: str) -> str:
    """Only a folder that was asked for is resumed: its results may be older than the backend."""
    stem = re.sub(r"\W+", "-", backend)
    return next(it for number in count(1) if not Path(it := f"fuzz-{stem}-{number}").exists())


@contextmanager
def _executor(scheduler: str | None) -> Iterator[Executor | None]:
    if scheduler is None:
        yield None
        return
    with needs_extra("dask", "--scheduler"):
        distributed = import_module("distributed")
    try:
        distributed.comm.resolve_address(scheduler)  # a client with a bad one is slow to close
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler!r}: {error}") from None
    with client:
        yield client.get_executor(pure=False)
