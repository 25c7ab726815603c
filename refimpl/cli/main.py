"""The `truefold` command: how it finds its commands, and how it ends.

A command is a function that fills in a parser: it adds its options, and sets `command` to what
runs. The reference's are in the files of their names, and the others come through entry points.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Container, Sequence
from functools import partial
from importlib.metadata import EntryPoint, entry_points, version
from typing import Any

from refimpl.errors import MissingExtraError, TruefoldError

_GROUP = "truefold.commands"
#: Ours, so that listing them imports none. Another package's summary is its function's docstring.
_SUMMARIES = {
    "demo": "trace, fold, compile, check and time a small transformer",
    "info": "list a model's inputs, outputs, sizes and unsupported ops",
    "run": "run a model, and summarise or save its outputs",
    "show": "print or draw a model's graph, fused kernels or generated code",
    "fold": "fold a model's constants, check the result, and save it",
    "check": "say whether a backend's answer is right, or which node is wrong",
    "fuzz": "try a backend on random graphs, and write a test for each fault",
    "diff": "find where two runs, saved with --debug save, first part",
    "bench": "time a model beside ONNX Runtime, or else the interpreter",
    "export": "write a model as a library for C, or for NumPy alone",
    "codegen": "write the C++ that registers custom ops with PyTorch",
    "cache": "show or clear the cache of compiled code",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = build_parser(argv[:1]).parse_args(argv or ["--help"])
    warnings.formatwarning = _format_warning
    status = 0
    try:
        status = arguments.command(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # as in `truefold show model | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _fail(cause, arguments.unable)
    except (TruefoldError, MemoryError) as error:
        return _fail(str(error) or "out of memory", arguments.unable)
    except KeyboardInterrupt:
        return 130
    return status


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    """One line, as errors are."""
    return f"truefold: warning: {message}\n"


def _fail(cause: str, status: int = 1) -> int:
    print(f"truefold: {cause}", file=sys.stderr)
    return status


def build_parser(chosen: Container[str] = _SUMMARIES) -> argparse.ArgumentParser:
    """It lists every command, but imports only the `chosen`, and knows only their options."""
    parser = argparse.ArgumentParser(
        prog="truefold",
        description="A tensor compiler that is checked against its own reference.",
        epilog="Start with `truefold demo`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"truefold {version('truefold')}")
    parser.set_defaults(unable=1)  # the exit code of an error
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    entries = {name: EntryPoint(name, f"refimpl.cli.{name}:{name}", _GROUP) for name in _SUMMARIES}
    entries |= {entry.name: entry for entry in entry_points(group=_GROUP)}
    for name, entry in entries.items():
        if name in chosen or name not in _SUMMARIES:
            _add_command(commands, entry)
        else:
            commands.add_parser(name, help=_SUMMARIES[name])
    return parser


def _add_command(commands: Any, entry: EntryPoint) -> None:
    try:
        fill_in = entry.load()
    except MissingExtraError as error:  # any arguments will do, to be told what to install
        added = commands.add_parser(entry.name, help=str(error), prefix_chars="+")
        added.add_argument("ignored", nargs="*")
        added.set_defaults(command=partial(lambda cause, _: _fail(cause), str(error)))
    else:
        summary = _SUMMARIES.get(entry.name, fill_in.__doc__)
        fill_in(commands.add_parser(entry.name, help=summary, description=summary))
