"""From a candidate's results to a verdict, for a graph or for one tile of it.

One quick estimate passes nearly every correct run. An element outside it is an alarm, and so is a
pattern in the errors. Each slower estimate after that may excuse them.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from operator import getitem

import numpy as np

from refimpl.debugging.names import printable
from refimpl.interpreter.contract import Contract
from refimpl.ir.types import Array, is_half
from refimpl.oracle.algorithm_tolerance import with_room_for_algorithms
from refimpl.oracle.boxes import Box, slices_of, whole
from refimpl.oracle.comparing import Comparison, Results, compare, is_too_loose
from refimpl.oracle.constants import wrong_constant
from refimpl.oracle.estimates import SIGMAS, Estimate, widen
from refimpl.oracle.models import ErrorModel
from refimpl.oracle.patterns import FEWEST_ELEMENTS, Pattern, Residuals
from refimpl.oracle.propagation import estimate
from refimpl.oracle.report import Element, Report
from refimpl.oracle.tiles import Evidence, names_of

_BOUNDS = {"wrong": "what rounding can do at its worst", "suspect": "the statistical bound"}
#: Past this many nodes the worst case is too wide to be worth trying on a run that seems right.
_MAX_NODES_FOR_WORST_CASE = 64
#: In a large check, the slowest estimate is made around this many alarms.
_MAX_REPLAYS = 8


class MismatchError(Exception):
    """A result has the wrong "shape" or "dtype"."""


class Trial:
    def __init__(self, evidence: Evidence, contract: Contract, reach: float = 1) -> None:
        self.evidence, self.got, self.contract = evidence, evidence.got, contract
        self._reach = reach
        self.names = names_of(evidence.graph)
        values = (*evidence.graph.inputs, *evidence.graph.producers)
        #: If not, each element's own bound is sharp enough, so no time is spent on bias.
        self.has_halves = any(is_half(value.type.dtype) for value in values)
        #: After a pass, the least relative fault in each result that would have been caught.
        self.powers: dict[int, float] = {}
        self._remarks: list[str] = []
        self._known: dict[ErrorModel, list[Estimate]] = {}

    @property
    def quick(self) -> list[Estimate]:
        return self._estimates(ErrorModel.quick(self.contract))

    @property
    def correlated(self) -> list[Estimate]:
        return self._estimates(ErrorModel.correlated(self.contract))

    def report(self, thorough: bool) -> Report:
        estimates = self.quick
        if not any(array.size for array in self.got.values()):
            return nothing("every result is empty" if self.got else "there is no result")
        first = last = self._compared(estimates)
        alarms = first_alarms = _outside(first)
        is_small = len(self.evidence.graph.nodes) <= _MAX_NODES_FOR_WORST_CASE
        if (is_small and self.evidence.output is None) or _count(alarms):
            at_worst = self._compared(self._estimates(self._worst_case()))
            if _count(outside := _outside(at_worst)):
                return self._failure("wrong", at_worst, outside)
        for model in self._lenient():
            if _count(alarms):
                last = self._compared(self._estimates(model))
                alarms = _still(alarms, last)
        is_loose = False
        if _count(alarms) and thorough:
            if self.evidence.around(*_furthest(last, alarms)) is self.evidence:
                estimates = self.correlated  # what only this excuses is in doubt, not allowed
                last = self._compared(estimates)
                alarms = _still(alarms, last)
            else:
                alarms, is_loose = self._replayed_in_part(last, alarms)
        if _count(alarms):
            return self._failure("suspect", last, alarms)
        if found := self._pattern(estimates is not self.quick, thorough):
            return self._failure_of_many(first, *found)
        if (report := self._wrong_constant(first)) is not None:
            return report
        for at in self.got:
            if is_loose or is_too_loose(estimates[at], self.evidence.arrays):
                reason = f"rounding alone could swamp {self.names[at]!r} on these inputs"
                return Report("undecided", reason=reason)
        unknown = {at: comparison.estimate.is_unknown for at, comparison in last.items()}
        if all(np.all(unknown[at]) for at, array in self.got.items() if array.size):
            return nothing("the contract leaves every element open")
        if free := _count({at: array & unknown[at] for at, array in first_alarms.items()}):
            self._remarks.append(f"the contract leaves {free:,} element(s) open")
        inside = {at: ~array for at, array in first_alarms.items()}
        return Report("pass", "", ", and ".join(self._remarks), self._worst(first, inside))

    def would_catch(self, results: Results) -> bool:
        """Whether other results, of the right types, are clearly outside the quick estimate."""
        if any((compare(results[at], self.quick[at], False).ratio > 2).any() for at in results):
            return True
        residuals = self._residuals(self._for_patterns(ErrorModel.quick(self.contract)), results)
        return any(it.pattern() for it in residuals.values())

    def _worst_case(self) -> ErrorModel:
        """A tile's composites are decomposed already, so all of it gets their room."""
        model = ErrorModel.worst_case(self.contract)
        return model if self.evidence.output is None else with_room_for_algorithms(model)

    def _lenient(self) -> Iterator[ErrorModel]:
        yield ErrorModel.lenient(self.contract)
        if self.contract.operands != "ieee":  # a library that may narrow a product need not
            yield ErrorModel.lenient(dataclasses.replace(self.contract, operands="ieee"))
        yield ErrorModel.lenient(self.contract, flips_zeros=True)

    def _replayed_in_part(
        self, compared: Mapping[int, Comparison], alarms: Results
    ) -> tuple[Results, bool]:
        """The alarms that stand after replays around the worst, and whether a bound was too loose.

        If all of those are excused, then so are the milder ones.
        """
        left, is_loose = {at: np.array(mask) for at, mask in alarms.items()}, False
        for _ in range(_MAX_REPLAYS):
            at, index = _furthest(compared, left)
            tile = self.evidence.around(at, index)
            part = self if tile is self.evidence else Trial(tile, self.contract)
            inner, key = (at, (...,)) if part is self else (0, slices_of(tile.box))
            left[at][key] &= part._compared(part.correlated)[inner].ratio > 1
            if left[at][key].any():
                return left, False
            is_loose |= is_too_loose(part.correlated[inner], tile.arrays)
            if not _count(left):
                return left, is_loose
        self._remarks.append("of the elements that needed a replay, only the worst had one")
        return {}, is_loose

    def _pattern(self, is_replayed: bool, thorough: bool) -> tuple[int, Pattern] | None:
        """The clearest pattern in the errors of a result, if they have one under every model."""
        models = [] if is_replayed else [ErrorModel.quick(self.contract)]
        if self.contract.operands != "ieee":
            models.append(ErrorModel.lenient(dataclasses.replace(self.contract, operands="ieee")))
        models.append(ErrorModel.correlated(self.contract) if thorough else next(self._lenient()))
        found = []
        for model in models:
            estimates = self._for_patterns(model)
            residuals = self._residuals(estimates, self.got)
            found = [(at, pattern) for at, it in residuals.items() if (pattern := it.pattern())]
            if not found:
                self.powers = {
                    at: residuals[at].power() if at in residuals else _power_of_each(estimates[at])
                    for at in self.got
                }
                break
        return max(found, key=lambda pair: pair[1].ratio, default=None)

    def _wrong_constant(self, compared: Mapping[int, Comparison]) -> Report | None:
        for at, got in self.got.items() if self.contract.stepwise_rounding else ():
            expected = self.quick[at].wide
            if change := wrong_constant(self.evidence, at, expected, self.contract):
                place = self._place(at, whole(got.shape))
                differs = got != expected.astype(got.dtype)
                reason = f"{place} has the bits that it would have if the constant {change}"
                return Report("suspect", "value", reason, self._worst(compared, {at: differs}))
        return None

    def _for_patterns(self, model: ErrorModel) -> list[Estimate]:
        return self._estimates(dataclasses.replace(model, steps_are_noise=self._has_many_steps))

    @cached_property
    def _has_many_steps(self) -> bool:
        """Whether steps that may go either way, as in quantising, widen most of a result."""
        return any(
            it.samples and it.radius is not None and np.mean(it.radius > it.noise / SIGMAS) > 0.5
            for it in (self.quick[at] for at, array in self.got.items() if array.size)
        )

    def _residuals(self, estimates: Sequence[Estimate], results: Results) -> dict[int, Residuals]:
        return {
            at: Residuals(array, estimates[at], self.has_halves or self._has_many_steps)
            for at, array in results.items()
            if estimates[at].samples and array.size >= FEWEST_ELEMENTS
        }

    def _estimates(self, model: ErrorModel) -> list[Estimate]:
        has_bias = self.has_halves or model.steps_are_noise
        model = dataclasses.replace(model, has_bias=has_bias, reach=self._reach)
        if model in self._known:
            return self._known[model]
        run = self.evidence.graph, self.evidence.arrays, self.evidence.sizes
        estimates = estimate(model, *run)
        for (at, got), kind in product(self.got.items(), ("shape", "dtype")):
            if (ours := getattr(estimates[at], kind)) != (theirs := getattr(got, kind)):
                if kind == "shape":  # this raises if the contract leaves a size open
                    estimate(ErrorModel.worst_case(model.contract), *run)
                raise MismatchError(kind, f"{self.names[at]!r} has {kind} {theirs}, not {ours}")
        if model.is_correlated == model.is_lenient and not model.is_worst_case:  # asked for again
            self._known[model] = estimates
        return estimates

    def _compared(self, estimates: Sequence[Estimate]) -> dict[int, Comparison]:
        signed_zeros = not self.contract.open_corners
        return {at: compare(got, estimates[at], signed_zeros) for at, got in self.got.items()}

    def _failure(
        self, verdict: str, compared: Mapping[int, Comparison], outside: Results
    ) -> Report:
        worst = self._worst(compared, outside)
        assert worst is not None
        is_finite = math.isfinite(worst.got) and math.isfinite(worst.expected)
        total = sum(array.size for array in outside.values())
        tile = (
            ""
            if self.evidence.output is None
            else f" of {self._place(0, whole(self.got[0].shape))}"
        )
        reason = f"{_count(outside):,} of {total:,} elements{tile} are outside {_BOUNDS[verdict]}"
        return Report(verdict, "value" if is_finite else "special", reason, worst)

    def _failure_of_many(
        self, compared: Mapping[int, Comparison], at: int, pattern: Pattern
    ) -> Report:
        among = np.zeros(self.got[at].shape, bool)
        among[slices_of(pattern.box)] = True
        reason = (
            f"{self._place(at, pattern.box)} {pattern.description}, "
            f"which is {pattern.ratio:.3g} times the bound for so many elements"
        )
        return Report("suspect", "value", reason, self._worst(compared, {at: among}))

    def _worst(self, compared: Mapping[int, Comparison], among: Results) -> Element | None:
        if not _count(among):
            return None
        at, index = _furthest(compared, among)
        element = compared[at].estimate.map(lambda array: np.asarray(array[index]))
        got, expected = (_number(it) for it in (self.got[at][index], element.center))
        low, high = (expected, expected) if element.is_exact else map(float, element.ends)
        name, ratio = self.names[at], float(compared[at].ratio[index])
        if self.evidence.output is not None:
            at, index = self.evidence.output, tuple(map(getitem, self.evidence.box, index))
        return Element(at, name, index, got, expected, low, high, ratio)

    def _place(self, at: int, box: Box) -> str:
        """A box of a result, as Python would index it."""
        name, tile = printable(self.names[at]), self.evidence.box
        if not tile and box == whole(self.got[at].shape):
            return name
        runs = [outer[run.start : run.stop] for outer, run in zip(tile, box, strict=False)] or box
        keys = (str(run.start) if len(run) == 1 else f"{run.start}:{run.stop}" for run in runs)
        return f"{name}[{', '.join(keys)}]"


def nothing(cause: str) -> Report:
    return Report("undecided", "nothing", f"there is nothing to compare: {cause}")


def _power_of_each(x: Estimate) -> float:
    """The relative fault that would put half of the elements outside their bounds."""
    sizes = np.abs(x.wide)
    counts = (sizes > 0) & (sizes < np.inf)
    if not counts.any():
        return math.inf
    return 0.0 if x.is_exact else 2 * float(np.median(np.asarray(x.bound / sizes)[counts]))


def _furthest(compared: Mapping[int, Comparison], among: Results) -> tuple[int, tuple[int, ...]]:
    """Of the elements that the masks `among` choose, the one furthest out for its bound."""
    ratios = {
        at: np.where(mask, compared[at].ratio, -1) for at, mask in among.items() if mask.any()
    }
    at = max(ratios, key=lambda it: ratios[it].max())
    return at, tuple(map(int, np.unravel_index(ratios[at].argmax(), ratios[at].shape)))


def _outside(compared: Mapping[int, Comparison]) -> Results:
    return {at: comparison.ratio > 1 for at, comparison in compared.items()}


def _still(alarms: Results, compared: Mapping[int, Comparison]) -> Results:
    return {at: mask & (compared[at].ratio > 1) for at, mask in alarms.items()}


def _count(masks: Results) -> int:
    return sum(int(mask.sum()) for mask in masks.values())


def _number(element: Array) -> float:
    return element.item() if element.dtype.kind in "biu" else float(widen(element))
