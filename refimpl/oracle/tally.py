"""The outcome of checking pieces of a graph one after another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from refimpl.ir.graph import Graph
from refimpl.ir.types import Array, Sizes
from refimpl.oracle.judging import Results
from refimpl.oracle.pieces import Piece, culprit_of
from refimpl.oracle.report import VERDICTS, Report


class FirstFailure(Exception):
    """There is no need to go on."""


@dataclass(frozen=True)
class Finding:
    piece: Piece
    report: Report
    got: Results

    @property
    def evidence(self) -> tuple[Graph, Sequence[Array], Sizes, Results]:
        return self.piece.graph, self.piece.arrays, {}, self.got


@dataclass
class Tally:
    count: int = 0
    failure: Finding | None = None
    #: Why the pieces do not vouch for the whole, if they do not.
    doubt: str = ""

    def add(self, piece: Piece, report: Report, got: Results) -> None:
        if report.kind == "nothing":
            return
        self.count += 1
        if report.failed:
            self.failure = Finding(piece, report, got)
            raise FirstFailure
        if report.verdict == "undecided" and not self.doubt:
            self.doubt = f"the result of {culprit_of(piece.nodes).name!r} alone"

    def amend(self, whole: Report) -> Report:
        """The report on the outputs, with what the pieces add to it."""
        whole = replace(whole, kernels=self.count)
        if self.failure:
            own = self.failure.report
            kind = whole.kind if whole.failed else own.kind
            if VERDICTS.index(own.verdict) > VERDICTS.index(whole.verdict):
                whole = replace(whole, verdict=own.verdict, reason=f"in one step, {own.reason}")
            culprit = culprit_of(self.failure.piece.nodes, own)
            return replace(whole, kind=kind, culprit=culprit)
        if whole.verdict != "undecided" or whole.kind == "nothing" or not self.count:
            return whole
        if self.doubt:
            return replace(whole, reason=f"{whole.reason}, and {self.doubt}")
        return replace(whole, verdict="pass", reason=f"every step is right, though {whole.reason}")
