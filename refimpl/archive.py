"""The saved format: an .npz of a version, the text form, and the arrays that the text names."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from refimpl.errors import LoadError, TruefoldError
from refimpl.ir.graph import Graph
from refimpl.ir.literals import to_portable
from refimpl.ir.parser import parse_with_arrays
from refimpl.ir.printer import FilePrinter
from refimpl.ir.types import Array

ARCHIVE_VERSION = 1
ZIP_MAGIC = b"PK"
_VERSION, _TEXT = "truefold_version", "text"
#: What marks the zips of `torch.save`, TorchScript and `torch.export.save`.
_PYTORCH_MEMBERS = ("/data.pkl", "/archive_format")


def write_archive(graph: Graph, file: Path | IO[bytes]) -> None:
    printer = _StoringPrinter()
    text = np.frombuffer(printer.file(graph).encode(), np.uint8)
    members = {_VERSION: np.array(ARCHIVE_VERSION, "<i8"), _TEXT: text, **printer.arrays}
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():
            # A bare ZipInfo has a fixed date, so equal graphs give equal files.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


class _StoringPrinter(FilePrinter):
    """Prints a name for each large array, and keeps the array. A shared one is kept once."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, Array] = {}
        self._names: dict[tuple[object, ...], str] = {}

    def raw(self, array: Array, is_state: bool) -> str:
        name = f"array{len(self.arrays)}"
        if not is_state:  # constants are contiguous and stay alive, so an address identifies one
            name = self._names.setdefault((array.ctypes.data, array.dtype, array.shape), name)
        self.arrays.setdefault(name, to_portable(array))
        return "@" + name


def read_archive(file: IO[bytes]) -> Graph:
    size = file.seek(0, io.SEEK_END)
    with _expecting_damage(), zipfile.ZipFile(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if any(name.endswith(_PYTORCH_MEMBERS) for name in members):
            raise LoadError(
                "this is a PyTorch file, which can run code as it loads. Export the model to ONNX, "
                "or pass an exported program to refimpl.from_torch and save that graph"
            )
        if _VERSION not in members:
            raise LoadError(f"this zip or .npz file is not a saved graph: it lacks {_VERSION}")
        if sum(member.compress_size for member in members.values()) > size:
            raise LoadError(f"the arrays claim more than the file's {size:,} bytes")
        _require_version(_read_member(archive, members.pop(_VERSION)))
        arrays = {name: _read_member(archive, member) for name, member in members.items()}
    if _TEXT not in arrays:
        raise LoadError(f"the saved graph lacks its {_TEXT}")
    return parse_with_arrays(arrays.pop(_TEXT).tobytes().decode(), arrays)


def _require_version(version: Array) -> None:
    if version.shape != () or version.dtype.kind not in "iu":
        raise LoadError(f"{_VERSION} is not an integer")
    if version != ARCHIVE_VERSION:
        raise LoadError(
            f"this is version {version} of the saved format, "
            f"and this truefold reads version {ARCHIVE_VERSION}"
        )


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """A read-only view of a member's bytes. `np.load` would allocate whatever a header claims."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise LoadError(f"{member.filename} is compressed, so its size cannot be checked")
    data = archive.read(member)  # this checks its CRC
    header = io.BytesIO(data)
    if np.lib.format.read_magic(header) != (1, 0):
        raise LoadError(f"{member.filename} is not in version 1.0 of the .npy format")
    shape, column_major, dtype = np.lib.format.read_array_header_1_0(header)
    if column_major or dtype.kind not in "biuf":
        raise LoadError(f"{member.filename} is not a row-major array of numbers")
    claimed, held = math.prod(shape) * dtype.itemsize, len(data) - header.tell()
    if claimed != held:
        raise LoadError(f"{member.filename} claims {claimed:,} bytes, but holds {held:,}")
    array = np.frombuffer(data, dtype, offset=header.tell()).reshape(shape)
    return np.require(array, requirements="A")


@contextmanager
def _expecting_damage() -> Iterator[None]:
    try:
        yield
    except (TruefoldError, MemoryError):
        raise
    except Exception as error:  # what zipfile and NumPy raise at bad headers has no other base
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise LoadError(f"this .npz file is damaged or cut short: {cause}") from None
