"""The folder of compiled code, whose entries are named by a hash of all that they were made from.

An entry appears whole or not at all, and one that is mapped outlives its name. So processes need
no lock to write, read and remove entries. Entries are run as code, so none is used that another
user could have written.
"""

import hashlib
import mmap
import os
import re
import stat
import time
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import platformdirs

from refimpl.errors import InputError
from refimpl.files import DRAFT_PREFIX, replacing

_DEFAULT_LIMIT_MB = 4096
_CHECKSUM_BYTES = 4
_SHARED_WRITE = stat.S_IWGRP | stat.S_IWOTH
_ENTRY = re.compile(r"truefold_[0-9a-f]{64}\.[a-z]+")
#: A draft this old was left by a process that died.
_ABANDONED_SECONDS = 3600
#: How much more this process may write to each folder before it looks at the folder's size again.
_allowance: dict[Path, int] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("TRUEFOLD_CACHE") or platformdirs.user_cache_dir("truefold"))


def limit_bytes() -> int:
    text = os.environ.get("TRUEFOLD_CACHE_MB") or str(_DEFAULT_LIMIT_MB)
    if not text.strip().isdecimal():
        raise InputError(f"TRUEFOLD_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


def key_of(description: str) -> str:
    """A name that changes with the description and with the compiler. It is a C identifier."""
    return "truefold_" + hashlib.sha256(f"{_compiler_version()}{description}".encode()).hexdigest()


def read_entry(name: str) -> memoryview | None:
    """The contents of an entry, mapped into memory, unless it is missing or damaged."""
    if not _is_trusted():
        return None
    path = cache_folder() / name
    try:
        with path.open("rb") as file:
            # It may date from when the folder was shared, or the folder may have been swapped.
            if cause := _exposure(os.fstat(file.fileno())):
                _warn(f"an entry of the cache in {cache_folder()} {cause}, so it is not used")
                return None
            entry = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    with suppress(OSError):
        os.utime(path)  # the time of its last use
    contents = entry[:-_CHECKSUM_BYTES]
    return contents if entry[-_CHECKSUM_BYTES:] == _checksum(name, [contents]) else None


def write_entry(name: str, parts: Sequence[Any]) -> None:
    """Store the bytes of these buffers, if the limit allows."""
    folder, limit = cache_folder(), limit_bytes()
    size = sum(memoryview(part).nbytes for part in parts) + _CHECKSUM_BYTES
    if size > limit:
        return
    try:
        _make_folder()
        if not _is_trusted():
            return
        (folder / name).unlink(missing_ok=True)  # or its mode would stay, and a link be followed
        with replacing(folder / name) as draft, draft.open("wb") as file:
            file.writelines([*parts, _checksum(name, parts)])
            draft.chmod(draft.stat().st_mode & ~_SHARED_WRITE)
    except OSError as error:
        _warn(f"kernels cannot be cached in {folder}: {error.strerror}")
        return
    _allowance[folder] = _allowance.get(folder, 0) - size
    if _allowance[folder] < 0:
        _allowance[folder] = min(limit - shrink_to(limit), limit // 16)


def takes_entries() -> bool:
    with suppress(OSError):
        _make_folder()
    is_writable = cache_folder().is_dir() and os.access(cache_folder(), os.W_OK)
    return limit_bytes() > 0 and is_writable and _is_trusted()


def distrust() -> str | None:
    """Why the folder is not used, if another user could change what it holds."""
    with suppress(OSError):  # a missing folder will be made, or reported when it cannot be
        if cache_folder().is_dir():
            return _exposure(cache_folder().stat())
    return None


def _exposure(status: os.stat_result) -> str | None:
    if not hasattr(os, "geteuid"):  # Windows has access lists, of which a mode says nothing
        return None
    if status.st_uid not in (os.geteuid(), 0):  # root can change this process's own code anyway
        return "belongs to another user"
    return "can be written by other users" if status.st_mode & _SHARED_WRITE else None


def _is_trusted() -> bool:
    if cause := distrust():
        _warn(
            f"the cache in {cache_folder()} is not used, since it holds code and {cause}. "
            "Make that folder yours alone (chmod go-w), or set TRUEFOLD_CACHE to one that is"
        )
    return not cause


@cache
def _warn(message: str) -> None:
    """Once for each message. Compiling resets the `warnings` module's own memory of them."""
    warnings.warn(message, stacklevel=1)


def entries() -> dict[Path, os.stat_result]:
    """Whatever else is in the folder is not ours, and is left alone."""
    found = {}
    for path in cache_folder().glob("truefold_*"):
        with suppress(FileNotFoundError):  # another process has just removed it
            if _ENTRY.fullmatch(path.name):
                found[path] = path.lstat()
    return found


def shrink_to(limit: int) -> int:
    """Remove the entries that have gone unused for longest. Gives the size of the rest."""
    for draft in cache_folder().glob(f"{DRAFT_PREFIX}*"):
        with suppress(OSError):
            if not draft.is_symlink() and draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                for path in draft.iterdir():
                    if _ENTRY.fullmatch(path.name):
                        path.unlink()
                draft.rmdir()
    found = entries()
    total = sum(status.st_size for status in found.values())
    for path in sorted(found, key=lambda entry: found[entry].st_mtime_ns):
        if total > limit or not limit:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                total -= found[path].st_size
    return total


def _make_folder() -> None:
    cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)


def _checksum(name: str, parts: Sequence[Any]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)


@cache
def _compiler_version() -> str:
    """Our own source, and the versions of the packages that have a hand in a compile."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*root.glob("fastpath/**/*.py"), *root.glob("refimpl/**/*.py")]):
        digest.update(path.read_bytes())
    packages = "numba", "llvmlite", "numpy", "onnx", "ml_dtypes"
    versions = [[found.version for found in distributions(name=name)] for name in packages]
    return f"{digest.hexdigest()} {versions}"
