"""The program cache, which finds an image by the contents of a model's files, unparsed."""

import contextvars
import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from fastpath.cache import key_of, read_entry, write_entry
from fastpath.compile_scope import compile_scope
from fastpath.cpu.target import host
from fastpath.runtime.program import Program, image_of, keep_source, linkage_of, source_of
from fastpath.runtime.storing import decode, encode
from refimpl.errors import LoadError
from refimpl.files import blaming
from refimpl.ir.graph import Graph
from refimpl.loading import HUB, beside, data_locations, graph_of, load, local_file, read_file
from refimpl.ops.custom import CustomCall
from refimpl.ops.precision import settings

Compile = Callable[[Graph], Program]


@compile_scope()
def compile_file(
    path: str, name: str | None, threads: int, compile: Compile, dims: Mapping[str, int]
) -> Program:
    """`compile(load(path, dims))`, or what the cache has of that. `name` is `entry_name(path)`."""
    entry = f"{key_of(f'{name} {dims}')}.program" if name and dims else name
    if name and entry and (stored := read_entry(entry)):
        again = partial(_compile_again, absolute(path), compile, name, dims)
        # With a copy of this context, a later precision scope has no say.
        context = contextvars.copy_context()
        program = Program(decode(stored), threads, lambda: linkage_of(context.copy().run(again)))
        keep_source(program, lambda: source_of(context.copy().run(again)))
        return program
    graph = load(path, dims)
    # What a custom op does is in the user's code, of which the file says nothing.
    has_custom_op = any(isinstance(node.op, CustomCall) for node in graph.walk())
    is_storable = not has_custom_op and name == entry_name(path)
    program = compile(graph)
    if entry and is_storable:
        write_entry(entry, encode(image_of(program)))
    return program


def absolute(path: str) -> str:
    return path if path.startswith(HUB) else str(Path(path).absolute())


def entry_name(path: str) -> str | None:
    """None for what can be read only once, such as a pipe, and for what `load` will refuse."""
    with blaming(path):
        if not (file := local_file(path)).is_file():
            return None
        with ThreadPoolExecutor(1) as other_thread:
            hashing = other_thread.submit(_digest, file)
            compiler = key_of(str(host()))  # which takes about as long, since it imports LLVM
            digest = hashing.result()
    locations = _data_locations(path, file, digest)
    with blaming(path):
        digests = [digest, *(_digest(beside(path, location)) for location in locations)]
    return f"{key_of(f'{compiler} {digests} {sorted(settings.get().items())}')}.program"


def _data_locations(path: str, file: Path, digest: str) -> list[str]:
    """They are kept in the cache too, since only parsing the model would tell."""
    listing = f"{key_of(digest)}.files"
    if stored := read_entry(listing):
        return json.loads(bytes(stored))
    locations = data_locations(path)
    with blaming(path):
        if _digest(file) == digest:  # or else they are those of a newer file
            write_entry(listing, [json.dumps(locations).encode()])
    return locations


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_unchanged(path: str, name: str) -> Any:
    """`read_file(path)`, if the file is still the one whose entry has this name."""
    contents = read_file(path)
    if entry_name(path) != name:
        raise LoadError(f"{path}: it has changed since it was compiled, so its graph is gone")
    return contents


@compile_scope()
def _compile_again(path: str, compile: Compile, name: str, dims: Mapping[str, int]) -> Program:
    return compile(graph_of(read_unchanged(path, name), dims))
