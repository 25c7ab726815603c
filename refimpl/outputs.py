"""What a command may write over: only what it wrote itself, and nobody has changed since.

A command ends each file with a mark that holds its name and a checksum of the rest. The mark is a
comment in the file's own format, so readers skip it and it travels with the file.
"""

import errno
import hashlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from refimpl.files import replacing

StrPath = str | os.PathLike[str]

_CHECKSUM_DIGITS = 16
_BLOCK_BYTES = 1 << 20
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
#: The protobuf key of a string in field 2047, which ONNX does not define.
_ONNX_SPARE_FIELD = b"\xfa\x7f"


class _Comment(NamedTuple):
    """How a format ends with a comment."""

    wrap: Callable[[bytes], bytes]
    #: How many of the unmarked file's last bytes it takes the place of.
    replaced_bytes: int = 0


def _png_comment(text: bytes) -> bytes:
    chunk = b"tEXtComment\0" + text
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + _PNG_END


_COMMENTS = {
    ".npz": _Comment(lambda text: len(text).to_bytes(2, "little") + text, 2),  # a zip's comment
    ".onnx": _Comment(lambda text: _ONNX_SPARE_FIELD + bytes([len(text)]) + text),
    ".png": _Comment(_png_comment, len(_PNG_END)),
    ".pdf": _Comment(lambda text: b"%% %b\n" % text),
    ".svg": _Comment(lambda text: b"<!-- %b -->\n" % text),
    **dict.fromkeys([".dot", ".h", ".cpp"], _Comment(lambda text: b"/* %b */\n" % text)),
}
#: Python and the text form.
_HASH_COMMENT = _Comment(lambda text: b"# %b\n" % text)


@dataclass(frozen=True)
class Outputs:
    """The files that one run of a command writes."""

    command: str
    #: The files that it reads.
    inputs: Sequence[StrPath] = ()
    #: Whether it may write over anything.
    force: bool = False
    #: How its user asks for that.
    force_option: str = "--force"

    @contextmanager
    def writing(self, path: StrPath) -> Iterator[Path]:
        """As `replacing`, but it checks what it replaces, and marks what it writes."""
        self.require_replaceable(path)
        with replacing(path) as draft:
            yield draft
            self.mark(draft)
            self.require_replaceable(path)  # a file may have appeared meanwhile

    def require_replaceable(self, path: StrPath) -> None:
        self.require_no_input(path)
        file = Path(path)
        # An empty file, as from `mktemp`, has nothing to lose.
        if not self.force and file.is_file() and file.stat().st_size and not self.wrote(file):
            cause = f"`truefold {self.command}` did not write this file, or it has changed since"
            self.refuse(path, cause)

    def require_no_input(self, path: StrPath) -> None:
        """By any name: another path, a symbolic link or a hard link."""
        for source in self.inputs:
            if os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
                self.refuse(path, f"this is the input {source}")

    def refuse(self, path: StrPath, cause: str) -> None:
        if not self.force:
            advice = f"Choose another name, or give {self.force_option} to write over it"
            raise FileExistsError(errno.EEXIST, f"{cause}. {advice}", os.fspath(path))

    def mark(self, path: Path) -> None:
        comment = _comment_for(path)
        kept = path.stat().st_size - comment.replaced_bytes
        ending = self._ending(comment, _checksum(path, kept))
        with path.open("r+b") as file:
            file.seek(kept)
            file.write(ending)

    def wrote(self, path: Path) -> bool:
        """Whether the file is just as this command left it."""
        comment = _comment_for(path)
        kept = max(path.stat().st_size - len(self._ending(comment, "0" * _CHECKSUM_DIGITS)), 0)
        with path.open("rb") as file:
            file.seek(kept)
            ending = file.read()
        # The first test saves reading all of a large file that is someone else's.
        return b"truefold" in ending and ending == self._ending(comment, _checksum(path, kept))

    def _ending(self, comment: _Comment, checksum: str) -> bytes:
        return comment.wrap(f"Written by truefold {self.command}, checksum {checksum}".encode())


def _comment_for(path: Path) -> _Comment:
    return _COMMENTS.get(path.suffix.lower(), _HASH_COMMENT)


def _checksum(path: Path, size: int) -> str:
    """Of the file's first `size` bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(_BLOCK_BYTES, size - file.tell())):
            digest.update(block)
    return digest.hexdigest()[:_CHECKSUM_DIGITS]
