"""`stress`: run the trials until one fails, and say how much the rest have shown."""

import dataclasses
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from refimpl.errors import InputError
from refimpl.frontends.numpy.arguments import walk
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import merge_named
from refimpl.oracle.checking import require_evidence
from refimpl.oracle.gradients import require_flag
from refimpl.oracle.report import Report
from refimpl.stressing import session
from refimpl.stressing.report import StressReport
from refimpl.stressing.shrinking import Shrinker
from refimpl.stressing.sizes import Shapes, Size, find_sizes, resized, shapes_of
from refimpl.stressing.subject import Subject, Trial
from refimpl.stressing.trials import Trials

FAMILIES = ("repeats", "sizes", "layouts", "scales", "values", "non-finite", "empty")
#: For a pass, these shares of the sizes, and of the other trials, must have passed.
_LEAST_OF_SIZES, _LEAST_OF_OTHERS = 0.1, 0.25


def stress(
    specification: Any,
    kernel: Any,
    /,
    *examples: Any,
    contract: Contract | None = None,
    gradients: bool = False,
    seed: int | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    skip: Collection[str] = (),
    inputs: Any = None,
    **named: Any,
) -> StressReport:
    """`check` on arguments like these, of other sizes, layouts, scales and values, and repeated.

    It stops at the first failure, and shrinks it. What the kernel refuses, by raising, is no
    failure. `shapes` ties axes by name or fixes them, as in `{"x": ("n", 64)}`, and `skip` leaves
    out families of trials. With `gradients`, a PyTorch or JAX kernel's backward pass is tried too.
    """
    seed = session.seed if seed is None else seed
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"the seed must be a whole number from 0 up, not {seed!r}")
    skip = [skip] if isinstance(skip, str) else skip
    for family in (it for it in skip if it not in FAMILIES):
        raise InputError(f"skip: there is no family {family!r}, only {', '.join(FAMILIES)}")
    require_flag(gradients)
    named = merge_named(inputs, named)
    subject = Subject(specification, kernel, examples, named, contract, gradients)
    # Under `-W error`, a warning of an overflow would pass for a refusal.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        report = _Campaign(subject, int(seed), {} if shapes is None else shapes, skip).run()
    session.publish(report)
    return report


class _Campaign:
    def __init__(
        self,
        subject: Subject,
        seed: int,
        stated: Mapping[str, Sequence[int | str]],
        skip: Collection[str],
    ) -> None:
        self._subject, self._seed, self._skip = subject, seed, skip
        self._random = np.random.default_rng(seed)
        self._asked: dict[tuple[tuple[int, ...], ...], bool] = {}
        # A number that equals a length may be that length, which then cannot change alone.
        leaves = (leaf for it in subject.call.arguments.items() for _, leaf, _ in walk(*it))
        numbers = {int(leaf) for leaf in leaves if isinstance(leaf, Integral)}
        sizes = find_sizes(shapes_of(subject.examples), self._is_defined, stated, numbers)
        self._trials = Trials(subject, [] if "sizes" in skip else sizes, self._random)
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._refusals: Counter[str] = Counter()
        self._passed: dict[Size, list[int]] = {size: [] for size in self._trials.sizes}

    def _is_defined(self, shapes: Shapes) -> bool:
        if (key := tuple(shapes.values())) not in self._asked:
            arrays = resized(self._subject.examples, shapes, self._random)
            self._asked[key] = self._subject.is_defined(Trial("", "", arrays))
        return self._asked[key]

    def run(self) -> StressReport:
        subject = self._subject
        first = require_evidence(subject.examine_examples())
        self._counts["examples"][first.verdict] += 1
        if first.failed:
            return self._failure(Trial("examples", "the examples", subject.examples), first)
        for trial, setting in self._all_trials():
            outcome = subject.outcome(trial)
            if isinstance(outcome, Report) and outcome.failed:
                self._count(trial.family, outcome)
                return self._failure(trial, outcome)
            self._count(trial.family, outcome, len(setting) or 1)
            for size, n in setting.items() if isinstance(outcome, Report) and outcome else ():
                self._passed[size].append(size.factors[0] * n + size.offsets[0])
        if doubt := self._doubt():
            return self._report(Report("undecided", reason=doubt))
        lengths = sum(map(len, self._passed.values()))
        others = sum(counts["pass"] for counts in self._counts.values()) - lengths
        reason = (
            f"right at {lengths or 'no'} other lengths of its axes, and in {others} other trials"
        )
        reason += f". On the examples, {first.reason}" * bool(first.reason)
        return self._report(dataclasses.replace(first, verdict="pass", reason=reason))

    def _all_trials(self) -> Iterator[tuple[Trial, dict[Size, int]]]:
        """Each with the sizes that it changes. A fault of plain calls is met before repeated ones
        at other sizes, and what a kernel keeps between calls before the other families."""
        trials = self._trials
        families = [
            ("repeats", trials.same_sizes),
            ("sizes", None),
            ("repeats", trials.after_larger),
            ("layouts", trials.layouts),
            ("scales", trials.scales),
            ("values", trials.values),
            ("non-finite", trials.non_finite),
            ("empty", trials.empty),
        ]
        for generate in (it for family, it in families if family not in self._skip):
            yield from ((trial, {}) for trial in generate()) if generate else self._size_trials()

    def _size_trials(self) -> Iterator[tuple[Trial, dict[Size, int]]]:
        """Each length is first offered alone, so that one refusal does not waste the others."""
        subject, trials = self._subject, self._trials
        taken: dict[Size, list[int]] = {size: [] for size in trials.sizes}
        for size in trials.sizes:
            for n in trials.lengths(size):
                if not subject.is_defined(trial := trials.with_sizes({size: n})):
                    self._count("sizes", None)
                elif refusal := subject.refusal(trial):
                    self._count("sizes", refusal)
                else:
                    taken[size].append(n)
        for setting in trials.combinations(taken):
            trial = trials.with_sizes(setting)
            if len(setting) == 1 or (
                subject.fits(trial) and subject.is_defined(trial) and not subject.refusal(trial)
            ):
                yield trial, setting
            else:
                yield from ((trials.with_sizes(dict([it])), dict([it])) for it in setting.items())

    def _count(self, family: str, outcome: Report | str | None, weight: int = 1) -> None:
        if isinstance(outcome, str):
            self._refusals[outcome] += 1
        name = "refused" if isinstance(outcome, str) else getattr(outcome, "verdict", "undefined")
        self._counts[family][name] += weight

    def _doubt(self) -> str:
        """Why the trials that passed are too few, if they are."""
        others = sum((it for name, it in self._counts.items() if name != "sizes"), Counter[str]())
        for counts, least, what in [
            (self._counts.get("sizes", Counter()), _LEAST_OF_SIZES, "sizes"),
            (others, _LEAST_OF_OTHERS, "other trials"),
        ]:
            if counts["pass"] < least * (tried := counts.total() - counts["undefined"]):
                few = f"only {counts['pass']} of {tried} {what} passed"
                if counts["undecided"] > counts["refused"]:
                    return f"{few}, and {counts['undecided']} were undecided. Try other examples"
                return (
                    f"{few}, as the kernel refused {counts['refused']}. "
                    "If that is by design, say so with `shapes` or `skip`"
                )
        return ""

    def _failure(self, trial: Trial, report: Report) -> StressReport:
        shrinker = Shrinker(self._trials, trial, report)
        if report.kind == "error":
            smallest = trial
        elif shrinker.isolate():
            trial, smallest = shrinker.trial, shrinker.shrink()
            last = self._subject.examine(smallest, blame=True)
            report = last if last.failed else report
        else:
            cause = "chance, shared memory or earlier calls, since it does not happen again alone"
            report = dataclasses.replace(report, cause=cause)
            return self._report(report, family=trial.family, trial=trial.label)
        found = self._subject, smallest
        return self._report(report, family=trial.family, trial=trial.label, _smallest=found)

    def _report(self, report: Report, **more: Any) -> StressReport:
        return StressReport(
            **{field.name: getattr(report, field.name) for field in dataclasses.fields(Report)},
            seed=self._seed,
            counts={family: dict(counts) for family, counts in self._counts.items()},
            sizes={str(size): sorted(lengths) for size, lengths in self._passed.items()},
            refusal=next((text for text, _ in self._refusals.most_common(1)), ""),
            **more,
        )
