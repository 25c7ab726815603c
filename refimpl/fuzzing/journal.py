"""A campaign's memory: a file of JSON lines that only grows, so that any ending leaves it usable.

The first line has the format's version and the settings. Each later one is a "trial", the outcome
of a seed; a "finding", which a seed was shrunk to; or a "repeat" of an earlier seed's finding.
"""

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from refimpl.errors import InputError, LoadError
from refimpl.fuzzing.findings import FAILURES, Finding, Outcome

JOURNAL_VERSION = 1
_NAME, _VERSION = "journal.jsonl", "truefold_fuzz_version"
#: On Windows a lock also keeps readers out, so it is on a byte far past the end.
_LOCKED_BYTE = 2**31 - 2
_OPENING = f'{{"{_VERSION}"'.encode()


class Journal:
    def __init__(self, folder: Path, file: IO[bytes], settings: Mapping[str, Any]) -> None:
        self.folder, self._file = folder, file
        self.outcomes: dict[int, Outcome] = {}
        self.counts: Counter[str] = Counter()
        #: Each finding, under its first seed.
        self.findings: dict[int, Finding] = {}
        #: The failures that belong to no finding yet.
        self.unexplained: dict[int, Outcome] = {}
        self._replay(json.loads(json.dumps(settings)))  # as the file has them: tuples are lists

    def add_trial(self, seed: int, outcome: Outcome) -> None:
        self._add({"trial": seed, "outcome": dataclasses.asdict(outcome)})

    def add_finding(self, seed: int, outcome: Outcome, nodes: int, test: str) -> None:
        details = {"outcome": dataclasses.asdict(outcome), "nodes": nodes, "test": test}
        self._add({"finding": seed, **details})

    def add_repeat(self, seed: int, finding: Finding) -> None:
        self._add({"repeat": seed, "of": finding.seeds[0]})

    def _add(self, entry: dict[str, Any]) -> None:
        self._write(entry)
        self._apply(entry)

    def _write(self, entry: dict[str, Any]) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def _apply(self, entry: dict[str, Any]) -> None:
        if "trial" in entry:
            outcome = self.outcomes[entry["trial"]] = Outcome(**entry["outcome"])
            self.counts[outcome.verdict] += 1
            if outcome.verdict in FAILURES:
                self.unexplained[entry["trial"]] = outcome
        elif "finding" in entry:
            seed, test = entry["finding"], self.folder / entry["test"]
            self.findings[seed] = Finding(Outcome(**entry["outcome"]), entry["nodes"], test, [seed])
            del self.unexplained[seed]
        else:
            self.findings[entry["of"]].seeds.append(entry["repeat"])
            del self.unexplained[entry["repeat"]]

    def _replay(self, settings: dict[str, Any]) -> None:
        self._file.seek(0)
        lines = self._file.readlines()
        if lines and not lines[-1].endswith(b"\n"):  # it was cut short
            cut = lines.pop()
            if not lines and not _OPENING.startswith(cut[: len(_OPENING)]):
                raise LoadError(f"{self.folder / _NAME}: this is not a campaign's journal")
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
                if number == 1:
                    self._require_header(entry, settings)
                else:
                    self._apply(entry)
            except (InputError, LoadError):
                raise
            except (ValueError, LookupError, TypeError, AttributeError):
                raise LoadError(f"{self.folder / _NAME}: line {number} is damaged") from None
        self._file.truncate(sum(map(len, lines)))
        if not lines:
            self._write({_VERSION: JOURNAL_VERSION, **settings})

    def _require_header(self, header: dict[str, Any], settings: dict[str, Any]) -> None:
        if header[_VERSION] != JOURNAL_VERSION:
            raise LoadError(
                f"{self.folder / _NAME}: this is version {header[_VERSION]} of the journal, "
                f"and this truefold reads version {JOURNAL_VERSION}"
            )
        for name, value in settings.items():
            if header.get(name) != value:
                raise InputError(
                    f"{self.folder} holds a campaign with {name} {header.get(name)}, not {value}. "
                    "Give the same settings to resume it, or another folder"
                )


def _lock(file: IO[bytes]) -> None:
    """Until the file is closed. It raises if another process has the lock."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(_LOCKED_BYTE)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def open_journal(folder: Path, settings: Mapping[str, Any]) -> Iterator[Journal]:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / _NAME, "a+b") as file:
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            raise InputError(f"another campaign is running in {folder}") from None
        yield Journal(folder, file, settings)
