"""The fast path's commands. `truefold` finds each through an entry point, and gives it a parser."""

import argparse
from functools import partial

from fastpath.cache import cache_folder, distrust, entries, limit_bytes, shrink_to
from fastpath.cpu.target import BASELINES
from fastpath.export.folder import export as export_model
from refimpl.cli.options import add_dim_option, add_force_option, add_model_options, import_ops
from refimpl.cli.terminal import print_table, progress, status


def cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    parser.set_defaults(command=_cache)


def _cache(arguments: argparse.Namespace) -> None:
    if arguments.action == "clear":
        shrink_to(0)
    sizes = {path: status.st_size for path, status in entries().items()}
    rows = [("folder", str(cache_folder()))]
    for kind in "kernel", "program":
        rows.append((f"{kind}s", str(sum(path.suffix == f".{kind}" for path in sizes))))
    rows.append(("size", f"{sum(sizes.values()) / 1e6:.1f} MB of {limit_bytes() // 10**6} MB"))
    if cause := distrust():
        rows.append(("not used", f"it holds code, and {cause}"))
    print_table(rows)


def export(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="a new folder, or this model's export"
    )
    parser.add_argument(
        "--cpu", default="native", help=f"native (the default), {', '.join(BASELINES)}"
    )
    parser.add_argument(
        "--threads", type=int, help="how many CPUs may compile it (default: every one)"
    )
    parser.add_argument(
        "--name", default="model", help="of the files and the C functions (default model)"
    )
    parser.add_argument("--cc", help="the C compiler (default: $CC, cc, or a cross compiler)")
    add_dim_option(parser)
    add_force_option(parser)
    parser.set_defaults(command=_export)


def _export(arguments: argparse.Namespace) -> None:
    import_ops(arguments.ops)
    shown = partial(progress, "compiling kernel")
    with status("exporting"):
        folder = export_model(
            arguments.model,
            arguments.output,
            cpu=arguments.cpu,
            threads=arguments.threads,
            name=arguments.name,
            cc=arguments.cc,
            force=arguments.force,
            dims=dict(arguments.dim),
            progress=shown,
        )
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    print_table([(path, f"{path.stat().st_size:,} bytes") for path in files])
