"""The command that prints or draws a model at one level of the compiler."""

import argparse
from typing import Any

from refimpl.cli.models import load_model
from refimpl.cli.options import add_force_option, add_model_options, natural
from refimpl.cli.terminal import status
from refimpl.errors import InputError, MissingExtraError
from refimpl.interpreter.backend import find_backend
from refimpl.ir.printer import format_graph
from refimpl.outputs import Outputs
from refimpl.passes.folding import constant_fold
from refimpl.pictures.picture import draw, picture_format


def show(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "level",
        nargs="?",
        choices=["graph", "kernels", "loops", "code"],
        default="graph",
        help="what to print (default graph)",
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="whose kernels, loops and code (default cpu)",
    )
    parser.add_argument(
        "--after", metavar="PASS", help="print what this pass of the compiler makes, or all do"
    )
    parser.add_argument("--fold", action="store_true", help="fold the graph first")
    parser.add_argument(
        "--weights",
        action="store_true",
        help="print large constants too, so that the text loads again",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="draw it, as .svg, .png, .pdf or .dot"
    )
    parser.add_argument(
        "--around", metavar="NAME", help="draw what is near this input, constant, source or kernel"
    )
    parser.add_argument("--radius", type=natural, help="how many arrows away still counts as near")
    add_force_option(parser)
    parser.set_defaults(command=_show)


def _show(arguments: argparse.Namespace) -> None:
    if arguments.after is not None:
        _print_passes(arguments)
    elif arguments.output is not None:
        _draw(arguments)
    elif arguments.around is not None or arguments.radius is not None:
        raise InputError("--around and --radius choose a part of a picture, so they need -o FILE")
    else:
        _print(arguments)


def _print(arguments: argparse.Namespace) -> None:
    graph = load_model(arguments)
    if arguments.level == "graph":
        graph = constant_fold(graph) if arguments.fold else graph
        print(format_graph(graph, weights=arguments.weights), end="")
        return
    with status("planning"):
        backend: Any = find_backend("fastpath")
        printers = {"kernels": backend.kernels, "loops": backend.loops, "code": backend.code}
        listing = printers[arguments.level](graph, arguments.device)
    print(listing)


def _print_passes(arguments: argparse.Namespace) -> None:
    others = arguments.output, arguments.around, arguments.radius, arguments.fold, arguments.weights
    if arguments.level != "graph" or any(others):
        raise InputError("--after chooses what to print, so only --device and --ops go with it")
    backend: Any = find_backend("fastpath")
    backend.passes(load_model(arguments), arguments.device, arguments.after, print)


def _draw(arguments: argparse.Namespace) -> None:
    if arguments.level in ("loops", "code"):
        raise InputError("code has no picture: draw the graph or the kernels")
    picture_format(arguments.output)
    outputs = Outputs("show", [arguments.model], arguments.force)
    outputs.require_replaceable(arguments.output)
    subject = load_model(arguments)
    with status("drawing"):
        if arguments.level == "kernels":
            backend: Any = find_backend("fastpath")
            subject = backend.plan(subject, arguments.device)
        elif arguments.fold:
            subject = constant_fold(subject)
        picture = draw(subject, around=arguments.around, radius=arguments.radius)
    try:
        with outputs.writing(arguments.output) as draft:
            picture.save(draft)
    except MissingExtraError:
        print(picture, end="", flush=True)
        raise
