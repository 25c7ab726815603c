"""Writing files that appear whole or not at all, and naming the file when something goes wrong."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from refimpl.errors import LoadError, TruefoldError

PICTURE_SUFFIXES = (".svg", ".png", ".pdf", ".dot")
#: What starts the name of a folder that holds files while they are written.
DRAFT_PREFIX = ".truefold-"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A place to write to, which becomes `path` if the block ends well.

    A link is written through. The draft has the link's suffix, since that chooses the format.
    """
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise OSError(errno.EEXIST, "this is not a regular file", os.fspath(path))
        if target.exists() and not os.access(target, os.W_OK):  # which renaming would ignore
            raise OSError(errno.EACCES, "this file is read-only")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=DRAFT_PREFIX) as folder:
            yield (draft := Path(folder, target.stem + Path(path).suffix))
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            draft.replace(target)
    except FileExistsError:
        raise  # a refusal, which names its own file
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def naming(path: Any) -> Iterator[None]:
    """Put the file's name in front of truefold's own errors."""
    try:
        yield
    except TruefoldError as error:
        error.args = (f"{path}: {error}",)
        raise


@contextmanager
def blaming(path: Any) -> Iterator[None]:
    """Put the file's name in front of whatever goes wrong in reading it."""
    try:
        with naming(path):
            yield
    except OSError as error:
        raise LoadError(f"{error.filename or path}: {error.strerror or error}") from None
    except UnicodeError as error:
        raise LoadError(f"{path}: text must be UTF-8: {error}") from None
