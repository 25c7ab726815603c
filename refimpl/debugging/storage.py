"""Saved calls. Each gets a new folder of .npy files, and a manifest that says what they hold.

Files are named by counters alone. Whatever a user named is only text in the manifest.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.debugging.names import sources_of
from refimpl.debugging.stepping import Argument, LaunchView
from refimpl.errors import LoadError
from refimpl.files import blaming, replacing
from refimpl.ir.literals import from_portable, portable_dtype, to_portable
from refimpl.ir.types import Array, as_dtype

MANIFEST, MANIFEST_VERSION = "manifest.json", 1
_CALL = re.compile(r"call-([0-9]+)")
_FILE = re.compile(r"[a-z0-9-]+\.npy")


@dataclass(frozen=True)
class SavedArray:
    name: str
    file: str
    #: A file holds a bfloat16 as its bits, so it cannot say this itself.
    dtype: str
    shape: list[int]

    def load(self, call: Path) -> Array:
        with blaming(call / self.file):
            dtype = as_dtype(self.dtype)
            try:  # mapping the file checks its size before anything is allocated
                stored = np.lib.format.open_memmap(call / self.file, mode="r")
            except OSError:
                raise
            except Exception as error:  # what NumPy raises at a bad header has no other base
                raise LoadError(f"this is not a whole .npy file: {error}") from None
            if (stored.dtype, list(stored.shape)) != (portable_dtype(dtype), self.shape):
                raise LoadError("this is not the array that the manifest describes")
            return from_portable(np.asarray(stored), dtype)


@dataclass
class SavedLaunch:
    number: int
    kernel: str
    sources: list[str]
    inputs: list[SavedArray]
    #: Empty if the launch raised.
    outputs: list[SavedArray]


class CallWriter:
    """Saves one call."""

    def __init__(self, folder: Path, inputs: Iterable[Argument], sizes: Mapping[str, int]) -> None:
        self._call = _claim_call(folder)
        self._sizes, self._inputs = dict(sizes), self._save("input", inputs)
        self._launches: list[SavedLaunch] = []

    def save_inputs(self, launch: LaunchView) -> None:
        inputs = self._save(f"{launch.number:06}-in", launch.inputs)
        sources = sources_of(launch.nodes)
        self._launches.append(SavedLaunch(launch.number, launch.name, sources, inputs, []))

    def save_outputs(self, launch: LaunchView) -> None:
        self._launches[-1].outputs = self._save(f"{launch.number:06}-out", launch.outputs)

    def close(self) -> None:
        manifest = {
            "version": MANIFEST_VERSION,
            "sizes": self._sizes,
            "inputs": self._inputs,
            "launches": self._launches,
        }
        with replacing(self._call / MANIFEST) as draft:
            draft.write_text(json.dumps(manifest, indent=1, default=dataclasses.asdict), "ascii")

    def _save(self, prefix: str, arguments: Iterable[Argument]) -> list[SavedArray]:
        saved = []
        for position, (name, array) in enumerate(arguments):
            file = f"{prefix}{position}.npy"
            with replacing(self._call / file) as draft:
                np.save(draft, to_portable(array), allow_pickle=False)
            saved.append(SavedArray(name, file, array.dtype.name, list(array.shape)))
        return saved


def _claim_call(folder: Path) -> Path:
    """The folder for the next call. Of all threads and processes, only one can make a given one."""
    with blaming(folder):
        folder.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(max(_numbered_calls(folder), default=-1) + 1)
    while True:
        call = folder / f"call-{next(numbers):04}"
        try:
            call.mkdir()
        except FileExistsError:
            continue
        return call


def _numbered_calls(folder: Path) -> dict[int, Path]:
    return {
        int(match[1]): path for path in folder.iterdir() if (match := _CALL.fullmatch(path.name))
    }


def saved_calls(folder: Path) -> list[Path]:
    """The calls that were saved into `folder`, in order, or itself if it is one."""
    if (folder / MANIFEST).exists():
        return [folder]
    with blaming(folder):
        calls = _numbered_calls(folder)
        if not calls:
            raise LoadError("no run was saved here. Save one with --debug save")
    return [calls[number] for number in sorted(calls)]


def saved_launches(call: Path) -> list[SavedLaunch]:
    with blaming(call / MANIFEST):
        text = (call / MANIFEST).read_text("utf-8")
        try:
            manifest = json.loads(text)
            if manifest["version"] != MANIFEST_VERSION:
                raise ValueError(f"its version is not {MANIFEST_VERSION}")
            return list(map(_read_launch, manifest["launches"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise LoadError(f"this is not the manifest of a saved run: {error!r}") from None


def _read_launch(entry: Any) -> SavedLaunch:
    inputs, outputs = (list(map(_read_array, entry[key])) for key in ("inputs", "outputs"))
    sources = list(map(str, entry["sources"]))
    return SavedLaunch(int(entry["number"]), str(entry["kernel"]), sources, inputs, outputs)


def _read_array(entry: Any) -> SavedArray:
    if not _FILE.fullmatch(entry["file"]):
        raise ValueError(f"{entry['file']} is not a file of its own folder")
    return SavedArray(str(entry["name"]), entry["file"], str(entry["dtype"]), entry["shape"])
