"""`export`: a model in a folder that appears whole or not at all."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fastpath.cpu.target import baseline, host
from fastpath.export.toolchain import KERNEL_FILES, KERNELS, find_compiler
from fastpath.export.weights import is_weights_file
from fastpath.programs import checked_threads
from fastpath.progress import shown_if_slow
from refimpl.errors import InputError
from refimpl.files import DRAFT_PREFIX
from refimpl.interpreter.backend import Progress
from refimpl.interpreter.executor import require_graph
from refimpl.ir.graph import Graph
from refimpl.loading import HUB, graph_of, load
from refimpl.outputs import Outputs

_PACKAGE = "__init__.py"
#: The header's line that tells which file the model was read from.
_SOURCE_LINE = "/* Source: {} */\n"


def export(
    graph: Graph | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    /,
    *,
    cpu: str = "native",
    threads: int | None = None,
    name: str = "model",
    cc: str | None = None,
    force: bool = False,
    dims: Mapping[str, int] | None = None,
    progress: Progress = iter,
) -> Path:
    """Write `graph`, or the graph in a file, as a library that runs from C or with NumPy alone.

    `cpu` is "native" or a baseline such as "x86-64-v3" or "aarch64". At most `threads` processes
    compile it, and it runs on any number of threads. `name` starts the names of the files and of
    the C functions. Without `force`, the folder must be new, empty or an export of this model.
    `dims` fixes sizes by name, before a model is read.
    """
    from fastpath.export.files import write_files  # which imports the whole compiler

    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise InputError(f"the name must be a C identifier that starts with a letter, not {name!r}")
    target, threads = host() if cpu == "native" else baseline(cpu), checked_threads("cpu", threads)
    compiler = find_compiler(target, cc)
    source = os.fspath(graph) if isinstance(graph, str | os.PathLike) else None
    destination = _Destination(Path(folder), name, source, force)
    with destination.replacing() as draft, shown_if_slow(progress) as shown:
        graph = graph_of(require_graph(graph), dims) if source is None else load(source, dims)
        write_files(draft, graph, target, threads, name, compiler, shown)
    return Path(folder)


@dataclass(frozen=True)
class _Destination:
    """The folder of an export. A model is known by its name, and by its file if it has one."""

    folder: Path
    name: str
    source: str | None
    force: bool

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """A draft, whose files take the place of an earlier export's if the block ends well.

        A folder that exists stays, since it may be a mount point or someone's working directory.
        """
        target = self.folder.resolve()
        if exists := target.exists():
            self._require_replaceable()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(
                prefix=DRAFT_PREFIX, dir=target if exists else target.parent
            )
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.folder)) from None
        with scratch:
            draft = Path(scratch.name, "new")
            draft.mkdir()
            yield draft
            self._mark(draft)
            if target.exists():
                self._require_replaceable()  # files may have appeared meanwhile
                _swap(draft, target, Path(scratch.name))
            else:
                draft.rename(target)

    @property
    def _outputs(self) -> Outputs:
        return Outputs("export", force=self.force, force_option="--force (or force=True)")

    def _mark(self, draft: Path) -> None:
        header = draft / f"{self.name}.h"
        with header.open("ab") as file:
            file.write(self._source_line())
        self._outputs.mark(header)
        self._outputs.mark(draft / _PACKAGE)

    def _source_line(self) -> bytes:
        """It holds a hash, since exports are shipped, of a path that lets a project be moved."""
        if (path := self.source) is None:
            return b""
        if not path.startswith(HUB):
            path = os.path.abspath(path)
            with suppress(ValueError):  # on Windows, two drives have no path between them
                path = Path(os.path.relpath(path, os.path.abspath(self.folder))).as_posix()
        return _SOURCE_LINE.format(hashlib.sha256(os.fsencode(path)).hexdigest()[:16]).encode()

    def _require_replaceable(self) -> None:
        folder, outputs = self.folder, self._outputs
        exported = _exported_files(folder)
        for stray in sorted(_contents(folder) - exported):
            name = stray.relative_to(folder).as_posix()
            outputs.refuse(folder, f"it holds {name!r}, which is no part of an export")
        for name in _exported_names(folder) - {self.name}:
            outputs.refuse(folder, f"it holds the export of another model, {name!r}")
        header = folder / f"{self.name}.h"
        for path in header, folder / _PACKAGE:
            outputs.require_replaceable(path)
        if self.source and header.is_file():
            text, opening = header.read_bytes(), _SOURCE_LINE.partition("{")[0].encode()
            if opening in text and self._source_line() not in text:
                outputs.refuse(folder, f"it holds the export of another file than {self.source}")


def _contents(folder: Path) -> set[Path]:
    """What is in the folder, with the files in the place of each folder that an export may have."""
    found = {path for path in folder.iterdir() if not path.name.startswith(DRAFT_PREFIX)}
    for inner in _inner_folders(folder):
        found = found - {inner} | set(inner.iterdir())
    return found


def _inner_folders(folder: Path) -> list[Path]:
    paths = folder / KERNELS, folder / "__pycache__"
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def _exported_names(folder: Path) -> set[str]:
    paths = folder.glob("*.weights")
    return {path.stem for path in paths if path.is_file() and is_weights_file(path)}


def _exported_files(folder: Path) -> set[Path]:
    """The files that have the names of an earlier export's."""
    patterns = []
    for name in _exported_names(folder):
        patterns += [f"lib{name}.so", f"{name}.weights", f"{name}.h", _PACKAGE]
        patterns += [f"{KERNELS}/{KERNEL_FILES}", "__pycache__/__init__.*.pyc"]
    named = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return named & _contents(folder)


def _swap(draft: Path, folder: Path, scratch: Path) -> None:
    """Move the old files out and the new ones in, or else put everything back."""
    files = [path for path in draft.rglob("*") if path.is_file()]
    files.sort(key=lambda path: path.suffix == ".so")
    incoming = {path: folder / path.relative_to(draft) for path in files}
    old = _exported_files(folder) | {path for path in incoming.values() if path.is_file()}
    outgoing = {path: scratch / f"old-{number}" for number, path in enumerate(old)}
    with ExitStack() as undoing:
        # The old all go first, so that no one can load a mixture of the two.
        for start, end in [*outgoing.items(), *incoming.items()]:
            end.parent.mkdir(exist_ok=True)
            start.rename(end)
            undoing.callback(end.rename, start)
        undoing.pop_all()
    for inner in _inner_folders(folder):
        with suppress(OSError):  # it is not empty
            inner.rmdir()
