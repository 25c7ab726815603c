"""The program cache, which finds an image by the contents of a model's files, unparsed."""

import contextvars
import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fastpath.cache import key_of, read_entry, write_entry
from fastpath.compile_scope import compile_scope
from fastpath.cpu.target import host
from fastpath.runtime.program import Program, image_of, keep_source, linkage_of, source_of
from fastpath.runtime.storing import decode, encode
from refimpl.errors import LoadError
from refimpl.files import blaming
from refimpl.ir.graph import Graph
from refimpl.loading import HUB, beside, data_locations, load, local_file
from refimpl.ops.custom import CustomCall
from refimpl.ops.precision import settings

Compile = Callable[[Graph], Program]


@compile_scope()
def compile_file(path: str, threads: int, compile: Compile) -> Program:
    """`compile(load(path))`, or what the cache has of that, to run on this many threads."""
    name = _entry_name(path)
    if name and (stored := read_entry(name)):
        absolute = path if path.startswith(HUB) else str(Path(path).absolute())
        again = partial(_compile_again, absolute, compile, name)
        # With a copy of this context, a later precision scope has no say.
        context = contextvars.copy_context()
        program = Program(decode(stored), threads, lambda: linkage_of(context.copy().run(again)))
        keep_source(program, lambda: source_of(context.copy().run(again)))
        return program
    graph = load(path)
    # What a custom op does is in the user's code, of which the file says nothing.
    has_custom_op = any(isinstance(node.op, CustomCall) for node in graph.walk())
    is_storable = not has_custom_op and name == _entry_name(path)
    program = compile(graph)
    if name and is_storable:
        write_entry(name, encode(image_of(program)))
    return program


def _entry_name(path: str) -> str | None:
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


@compile_scope()
def _compile_again(path: str, compile: Compile, name: str) -> Program:
    graph = load(path)
    if _entry_name(path) != name:
        raise LoadError(f"{path}: it has changed since it was compiled, so its graph is gone")
    return compile(graph)
