"""What several commands share: options, the types of their values, and exit codes."""

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

from refimpl.errors import LoadError
from refimpl.ops.custom import blaming_user

_DIM_HELP = "fix a size, before the model is read"


class Exit(IntEnum):
    """The exit codes of the commands that look for faults, which CI tells apart."""

    NOTHING_FOUND = 0
    #: A suspect or wrong answer, an error of the backend, a crash or a hang.
    FOUND = 1
    #: Bad usage or input: the command could not do its job.
    UNABLE = 2
    UNDECIDED = 3


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an ONNX, .npz or text-form file, or hf://owner/repo/file"
    )
    add_ops_option(parser)


def add_ops_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ops",
        action="append",
        default=[],
        metavar="MODULE",
        help="a Python module, or a .py file, to run first because it registers custom ops",
    )


def import_ops(modules: Iterable[str]) -> None:
    for module in modules:
        is_file = module.lower().endswith(".py")
        sys.path.insert(0, os.fspath(Path(module).parent.absolute() if is_file else Path.cwd()))
        with blaming_user(f"--ops {module}", LoadError):
            (runpy.run_path if is_file else importlib.import_module)(module)


def add_force_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force",
        action="store_true",
        help="write over an input, or a file that this command did not write",
    )


def add_input_options(parser: argparse.ArgumentParser, dim_help: str = _DIM_HELP) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an .npy for one input, or an .npz of named arrays (default: generate inputs)",
    )
    add_dim_option(parser, dim_help)
    parser.add_argument("--seed", type=natural, default=0, help="for generated inputs (default 0)")


def add_dim_option(parser: argparse.ArgumentParser, dim_help: str = _DIM_HELP) -> None:
    parser.add_argument(
        "--dim", action="append", default=[], type=_named_size, metavar="NAME=SIZE", help=dim_help
    )


def natural(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if natural(text) == 0:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE")
    return name, natural(size)
