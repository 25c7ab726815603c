"""Trying a backend on many random graphs, and sorting its failures by cause."""

import itertools
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from refimpl.cpus import allowed_cpus
from refimpl.errors import InputError, UnsupportedError
from refimpl.files import replacing
from refimpl.fuzzing import children
from refimpl.fuzzing.findings import Finding, Outcome, Summary, explains
from refimpl.fuzzing.generation import checked_options
from refimpl.fuzzing.journal import Journal, open_journal
from refimpl.fuzzing.trials import Reproduction, Target, load_backend, reproduce, try_seed
from refimpl.oracle.reproducing import importable_name

#: Campaign 3 tries the graphs 3_000_000_000, 3_000_000_001, and so on.
_SEEDS_PER_CAMPAIGN = 10**9
_MOST_SUBMITTED = 1024
#: A campaign gives up on a target that takes less than one graph in this many.
_RAREST_SUPPORTED = 100


def fuzz(
    backend: Any,
    count: int = 200,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    timeout: float = 120,
    *,
    jobs: int | None = None,
    nodes: tuple[int, int] = (3, 15),
    dtypes: Sequence[DTypeLike] | None = None,
    shrink: bool = True,
    progress: Callable[[Summary], object] = lambda summary: None,
) -> Summary:
    """Try `backend` on `count` random graphs that it supports, with `timeout` seconds for each.

    A test for each cause of failure goes to `folder` (by default, a new temporary one), and a
    later call with that folder goes on from where this one stopped. The work is done by
    `executor`, or else by `jobs` local processes.
    """
    _require_whole("count", count, least=1)
    _require_whole("seed", seed, least=0)
    if jobs is not None:
        _require_whole("jobs", jobs, least=1)
    if not 0 < timeout < 10**6:
        raise InputError(f"the timeout must be a positive number of seconds, not {timeout!r}")
    if executor and jobs:
        raise InputError("jobs is for local processes: an executor has its own workers")
    dtype_names = [dtype.name for dtype in checked_options(nodes, dtypes)]
    target = Target(uuid.uuid4().hex, importable_name(backend), timeout, nodes, dtype_names)
    settings = {"backend": target.backend, "seed": seed, "nodes": nodes, "dtypes": dtype_names}
    settings["truefold"] = version("truefold")  # another release has other graphs for the seeds

    with ExitStack() as stack:
        is_local = executor is None
        if executor is None:
            # Each thread only waits for its own child process.
            executor = stack.enter_context(ThreadPoolExecutor(jobs or len(allowed_cpus())))
        stack.callback(children.dismiss, target.campaign)
        if is_local:  # a wrong name should leave no folder behind
            with children.borrowed(target.campaign) as child:
                load_backend(child, target)
        place = Path(tempfile.mkdtemp(prefix="truefold-findings-") if folder is None else folder)
        journal = stack.enter_context(open_journal(place, settings))
        return _Campaign(target, journal, executor, shrink).run(count, seed, progress)


def _require_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}")


def _free_name(folder: Path, stem: str) -> str:
    """A test from an earlier campaign may be there, and its owner may have edited it."""
    names = (f"{stem}_{number}.py" if number else f"{stem}.py" for number in itertools.count())
    return next(name for name in names if not os.path.lexists(folder / name))


class _Campaign:
    def __init__(self, target: Target, journal: Journal, executor: Executor, shrink: bool) -> None:
        self._target, self._journal = target, journal
        self._executor, self._shrink = executor, shrink
        self._resumed = journal.counts.total() - journal.counts["unsupported"]
        #: The seed of each task in hand.
        self._trials: dict[Future[Any], int] = {}
        self._reproductions: dict[Future[Any], int] = {}

    def run(self, count: int, seed: int, progress: Callable[[Summary], object]) -> Summary:
        every = itertools.count(seed * _SEEDS_PER_CAMPAIGN)
        untried = (it for it in every if it not in self._journal.outcomes)
        try:
            while True:
                self._explain_failures()
                summary = self._summary()
                progress(summary)
                self._require_support(summary)
                # Only seeds that are sure to be needed are submitted, so timing cannot change them.
                while len(self._trials) < min(count - summary.tried, _MOST_SUBMITTED):
                    seed = next(untried)
                    self._trials[self._executor.submit(try_seed, self._target, seed)] = seed
                if not self._trials and not self._reproductions:
                    return summary
                self._collect()
        finally:
            for task in *self._trials, *self._reproductions:
                task.cancel()

    def _collect(self) -> None:
        for task in wait([*self._trials, *self._reproductions], None, FIRST_COMPLETED).done:
            if task in self._trials:
                self._journal.add_trial(self._trials.pop(task), task.result())
            else:
                self._keep(self._reproductions.pop(task), task.result())

    def _explain_failures(self) -> None:
        """One failure of each symptom is shrunk at a time, as it may explain those that wait."""
        journal = self._journal
        busy = {
            journal.outcomes[reproduction].symptom for reproduction in self._reproductions.values()
        }
        for seed, outcome in sorted(journal.unexplained.items()):
            if outcome.symptom in busy:
                continue
            if known := self._finding_for(outcome):
                journal.add_repeat(seed, known)
            else:
                task = self._executor.submit(reproduce, self._target, seed, outcome, self._shrink)
                self._reproductions[task] = seed
                busy.add(outcome.symptom)

    def _finding_for(self, outcome: Outcome) -> Finding | None:
        for seed, finding in self._journal.findings.items():
            if explains(finding.outcome, outcome):
                return finding
            if self._journal.outcomes[seed].cause == outcome.cause:  # as it was before shrinking
                return finding
        return None

    def _keep(self, seed: int, found: Reproduction) -> None:
        if known := self._finding_for(found.outcome):
            self._journal.add_repeat(seed, known)
            return
        name = _free_name(self._journal.folder, f"test_{found.title}_{seed}")
        with replacing(self._journal.folder / name) as draft:
            draft.write_text(found.test, encoding="utf-8")
        self._journal.add_finding(seed, found.outcome, found.nodes, name)

    def _summary(self) -> Summary:
        journal = self._journal
        findings = sorted(journal.findings.values(), key=lambda finding: -len(finding.seeds))
        counts = journal.counts.copy()
        return Summary(self._target.backend, journal.folder, counts, findings, self._resumed)

    def _require_support(self, summary: Summary) -> None:
        if summary.counts["unsupported"] >= _RAREST_SUPPORTED * (summary.tried + 1):
            outcomes = self._journal.outcomes.values()
            reasons = Counter(
                outcome.symptom for outcome in outcomes if outcome.verdict == "unsupported"
            )
            raise UnsupportedError(
                f"{summary.backend} took {summary.tried} of {summary.counts.total()} graphs. "
                f"Try fewer nodes or dtypes. Its commonest answer: {reasons.most_common(1)[0][0]}"
            )
