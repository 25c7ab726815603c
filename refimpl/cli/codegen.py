"""The command that writes C++ for custom ops, from their schemas or from a YAML table."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec

from refimpl.cli.options import add_force_option, add_ops_option, import_ops
from refimpl.custom.codegen.table import Entry, default_entry, merge, select
from refimpl.custom.codegen.writing import write_files
from refimpl.errors import InputError
from refimpl.files import naming
from refimpl.ir.graph import Graph
from refimpl.loading import read_file
from refimpl.ops.custom import CustomCall
from refimpl.outputs import Outputs
from refimpl.schemas.registry import DEFINITIONS


def codegen(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", nargs="?", metavar="OPS.yaml", help="in ExecuTorch's format")
    add_ops_option(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument("--fallback", metavar="OPS.yaml", help="for what the first table lacks")
    parser.add_argument("--stubs", action="store_true", help="add placeholder kernels")
    parser.add_argument(
        "--select", action="append", metavar="OP,...", help="only these ops, as ns::name[.overload]"
    )
    parser.add_argument("--model", action="append", help="only the ops that this model uses")
    add_force_option(parser)
    parser.set_defaults(command=_codegen)


def _codegen(arguments: argparse.Namespace) -> None:
    import_ops(arguments.ops)
    if not arguments.table and not arguments.ops:
        raise InputError("give a YAML file, or --ops and a module that registers custom ops")
    registered = [
        default_entry(definition.schema) for definition in DEFINITIONS.values() if arguments.ops
    ]
    tables = [path for path in (arguments.fallback, arguments.table) if path]
    entries = _with_tables(registered, tables)
    if arguments.select or arguments.model:
        entries = _chosen(entries, arguments.select or (), arguments.model or ())
    outputs = Outputs("codegen", [*tables, *(arguments.model or ())], arguments.force)
    paths = write_files(entries, arguments.output, arguments.stubs, outputs)
    for entry in entries:
        for omission in (*entry.omissions, *(() if entry.kernels else ["it gets no kernel"])):
            print(f"truefold: warning: {entry.schema.name}: {omission}", file=sys.stderr)
    print(f"{len(entries)} op(s): {', '.join(map(str, paths))}")
    if not find_spec("torch"):
        print("PyTorch is not installed, so it was not asked whether it accepts these schemas")


def _with_tables(registered: list[Entry], paths: Iterable[str]) -> list[Entry]:
    """A later table overrides an earlier one, and any table overrides what is registered."""
    tables: list[Entry] = []
    for path in paths:
        from refimpl.custom.codegen.reading import read_table

        known = {
            entry.schema.name: entry.schema
            for entry in registered + tables
            if not entry.is_predefined
        }
        tables = merge(read_table(path, known), tables)
    listed = {entry.schema.name for entry in tables}
    return tables + [entry for entry in registered if entry.schema.name not in listed]


def _chosen(entries: list[Entry], selections: Iterable[str], models: Sequence[str]) -> list[Entry]:
    names = [name.strip() for given in selections for name in given.split(",") if name.strip()]
    if not names and not models:
        raise InputError("--select names no op")
    kept = {entry.schema.name for entry in select(entries, names)}
    for model in models:
        used = _ops_used(model)
        # An op that the tables have only as overloads, such as `.out`, keeps them all.
        inexact = used - {entry.schema.name for entry in entries}
        with naming(model):
            kept |= used | {entry.schema.name for entry in select(entries, inexact)}
    return [entry for entry in entries if entry.schema.name in kept]


def _ops_used(path: str) -> set[str]:
    """The names of a model's custom ops, which need not be registered."""
    model = read_file(path)
    if isinstance(model, Graph):
        return {node.op.title for node in model.walk() if isinstance(node.op, CustomCall)}
    from refimpl.frontends.onnx.custom import custom_name
    from refimpl.frontends.onnx.reader import foreign_nodes

    return {custom_name(node) for node in foreign_nodes(model) if node.domain}
