"""The options that debug a run, and the command that compares two saved ones."""

import argparse
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from refimpl.cli.terminal import status
from refimpl.debugging.comparison import first_difference
from refimpl.debugging.printer import DEFAULT_FOLDER, debug
from refimpl.errors import InputError


def debug_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    options = parser.add_argument_group("debugging")
    options.add_argument(
        "--debug",
        nargs="?",
        const="print",
        metavar="LEVEL",
        help="print (the default), save, names, off, or several as in save,print",
    )
    options.add_argument(
        "--debug-kernels", metavar="NAMES", help="only these, as in 'softmax*,*layer.3*'"
    )
    options.add_argument(
        "--debug-folder", metavar="FOLDER", help=f"where to save (default {DEFAULT_FOLDER})"
    )
    options.add_argument(
        "--stop-at-nan", action="store_true", help="name the first kernel that gives a NaN"
    )
    return parser


def running(arguments: argparse.Namespace) -> AbstractContextManager[Any]:
    """The scope that the options ask for. Without any, TRUEFOLD_DEBUG decides."""
    kernels, folder = arguments.debug_kernels, arguments.debug_folder
    if arguments.debug is None and not arguments.stop_at_nan:
        if kernels is not None or folder is not None:
            raise InputError("--debug-kernels and --debug-folder need --debug")
        return status("running")
    return debug(
        arguments.debug or "off",
        kernels or "",
        folder=folder or DEFAULT_FOLDER,
        stop_at_nan=arguments.stop_at_nan,
    )


def diff(arguments: argparse.Namespace) -> int:
    """find the first launch where two runs, saved with --debug save, part"""
    with status("comparing"):
        report = first_difference(Path(arguments.first), Path(arguments.second))
    print("\n".join(report) or "every saved launch gives the same bits in both runs")
    return 1 if report else 0
