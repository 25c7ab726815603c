"""What a campaign learns: of one graph, of one cause, and in all."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

FAILURES = ("suspect", "wrong", "error", "crash", "hang")
VERDICTS = ("pass", "undecided", *FAILURES, "unsupported")


@dataclass(frozen=True)
class Outcome:
    """What became of one graph."""

    verdict: str
    #: How it failed, in words that do not depend on the graph.
    symptom: str = ""
    #: The ops, with their dtypes, that may be guilty. None are named if the symptom says enough.
    suspects: list[str] = field(default_factory=list)
    detail: str = ""

    @property
    def cause(self) -> str:
        return f"{self.symptom} in {', '.join(self.suspects)}" if self.suspects else self.symptom


def explains(known: Outcome, new: Outcome) -> bool:
    return known.symptom == new.symptom and set(known.suspects) <= set(new.suspects)


@dataclass(frozen=True)
class Finding:
    """A cause of failure, with the graphs that met it. The first of them was made into a test."""

    outcome: Outcome
    nodes: int
    test: Path
    seeds: list[int]

    def __str__(self) -> str:
        count = f"{len(self.seeds)} graph(s), first seed {self.seeds[0]}"
        lines = f"{count}\n{self.nodes} node(s) in {self.test}"
        return f"{self.outcome.cause}\n{textwrap.indent(lines, '  ')}"


@dataclass(frozen=True)
class Summary:
    backend: str
    folder: Path
    #: How many graphs had each verdict.
    counts: Counter[str]
    findings: list[Finding]
    #: How many of the graphs had been tried by earlier runs in the folder.
    resumed: int

    @property
    def tried(self) -> int:
        return self.counts.total() - self.counts["unsupported"]

    @property
    def _headline(self) -> str:
        counts = {verdict: self.counts[verdict] for verdict in VERDICTS if verdict != "unsupported"}
        listed = ", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count)
        return f"{self.tried} graphs against {self.backend}: {listed or 'none yet'}"

    def __str__(self) -> str:
        lines = [self._headline]
        if self.counts["unsupported"]:
            lines.append(f"{self.counts['unsupported']} more were unsupported, and do not count")
        if self.resumed:
            lines.append(f"{self.resumed} were not run again: {self.folder} had their results")
        if self.findings:
            lines.append(f"{len(self.findings)} finding(s):")
        else:
            lines.append("Nothing was found." if self.counts["pass"] else "Nothing was decided.")
        return "\n".join([*lines, *(f"\n{finding}" for finding in self.findings)])

    def to_json(self) -> str:
        findings = [
            {"cause": finding.outcome.cause, **dataclasses.asdict(finding.outcome)}
            | {"nodes": finding.nodes, "test": str(finding.test), "seeds": finding.seeds}
            for finding in self.findings
        ]
        counts = {verdict: self.counts[verdict] for verdict in VERDICTS}
        whole = {"backend": self.backend, "folder": str(self.folder), "tried": self.tried}
        whole |= {"resumed": self.resumed, "counts": counts, "findings": findings}
        return json.dumps(whole, indent=2)
