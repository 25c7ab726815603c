"""From a candidate's results to a verdict.

One quick estimate passes nearly every correct run. An element outside it is an alarm, and each
slower estimate after that may excuse it.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product

import numpy as np

from refimpl.interpreter.contract import Contract
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array, Sizes
from refimpl.oracle.comparing import Comparison, compare, is_too_loose
from refimpl.oracle.estimates import AmbiguousError, Estimate, widen
from refimpl.oracle.models import ErrorModel
from refimpl.oracle.propagation import estimate
from refimpl.oracle.report import Element, Report

_BOUNDS = {"wrong": "what rounding can do at its worst", "suspect": "the statistical bound"}
#: Past this many nodes the worst case is too wide to be worth trying on a run that seems right.
_MAX_NODES_FOR_WORST_CASE = 64

#: The candidate's arrays, by their positions among the graph's results.
Results = Mapping[int, Array]


def judge(
    graph: Graph,
    arrays: Sequence[Array],
    sizes: Sizes,
    got: Results,
    contract: Contract,
    thorough: bool = True,
) -> Report:
    """Unless it is `thorough`, a rare correct run is left suspect, to save the slowest estimate."""
    try:
        with np.errstate(all="ignore"):
            return _Trial(graph, arrays, sizes, got).report(contract, thorough)
    except AmbiguousError:
        return Report("undecided", reason="rounding could change a size that depends on data")
    except _MismatchError as mismatch:
        return Report("wrong", kind=mismatch.args[0], reason=mismatch.args[1])


class _MismatchError(Exception):
    """A result has the wrong "shape" or "dtype"."""


@dataclasses.dataclass
class _Trial:
    graph: Graph
    arrays: Sequence[Array]
    sizes: Sizes
    got: Results

    @cached_property
    def names(self) -> list[str]:
        return [*self.graph.output_names, *(value.name for value in self.graph.updates)]

    def report(self, contract: Contract, thorough: bool) -> Report:
        estimates = self.estimates(ErrorModel.quick(contract))
        if not any(array.size for array in self.got.values()):
            return _nothing("every result is empty" if self.got else "there is no result")
        first = last = self.compared(estimates, contract)
        alarms = first_alarms = _outside(first)
        if len(self.graph.nodes) <= _MAX_NODES_FOR_WORST_CASE or _count(alarms):
            at_worst = self.compared(self.estimates(ErrorModel.worst_case(contract)), contract)
            if _count(outside := _outside(at_worst)):
                return self.failure("wrong", at_worst, outside)
        for model in _excuses(contract, thorough):
            if not _count(alarms):
                break
            excusing = self.estimates(model)
            last = self.compared(excusing, contract)
            alarms = {at: array & (last[at].ratio > 1) for at, array in alarms.items()}
            if model.is_correlated:  # what only this model excuses is in doubt, not allowed
                estimates = excusing
        if _count(alarms):
            return self.failure("suspect", last, alarms)
        for at in (at for at in self.got if is_too_loose(estimates[at], self.arrays)):
            reason = f"rounding alone could swamp {self.names[at]!r} on these inputs"
            return Report("undecided", reason=reason)
        if all(
            np.all(comparison.estimate.is_unknown)
            for at, comparison in last.items()
            if self.got[at].size
        ):
            return _nothing("the contract leaves every element open")
        free = _count(
            {at: array & last[at].estimate.is_unknown for at, array in first_alarms.items()}
        )
        reason = f"the contract leaves {free:,} element(s) open" if free else ""
        inside = {at: ~array for at, array in first_alarms.items()}
        return Report("pass", "", reason, self.worst(first, inside))

    def estimates(self, model: ErrorModel) -> list[Estimate]:
        estimates = estimate(model, self.graph, self.arrays, self.sizes)
        for (at, got), kind in product(self.got.items(), ("shape", "dtype")):
            if (ours := getattr(estimates[at], kind)) != (theirs := getattr(got, kind)):
                if kind == "shape":  # this raises if the contract leaves a size open
                    at_worst = ErrorModel.worst_case(model.contract)
                    estimate(at_worst, self.graph, self.arrays, self.sizes)
                raise _MismatchError(kind, f"{self.names[at]!r} has {kind} {theirs}, not {ours}")
        return estimates

    def compared(self, estimates: Sequence[Estimate], contract: Contract) -> dict[int, Comparison]:
        signed_zeros = not contract.open_corners
        return {at: compare(got, estimates[at], signed_zeros) for at, got in self.got.items()}

    def failure(self, verdict: str, compared: Mapping[int, Comparison], outside: Results) -> Report:
        worst = self.worst(compared, outside)
        assert worst is not None
        is_finite = math.isfinite(worst.got) and math.isfinite(worst.expected)
        total = sum(array.size for array in outside.values())
        reason = f"{_count(outside):,} of {total:,} elements are outside {_BOUNDS[verdict]}"
        return Report(verdict, "value" if is_finite else "special", reason, worst)

    def worst(self, compared: Mapping[int, Comparison], among: Results) -> Element | None:
        """Of the elements that the masks `among` choose, the one furthest out for its bound."""
        ratios = {
            at: np.where(mask, compared[at].ratio, -1) for at, mask in among.items() if mask.any()
        }
        if not ratios:
            return None
        at = max(ratios, key=lambda it: ratios[it].max())
        index = tuple(map(int, np.unravel_index(ratios[at].argmax(), ratios[at].shape)))
        element = compared[at].estimate.map(lambda array: np.asarray(array[index]))
        got, expected = (_number(it) for it in (self.got[at][index], element.center))
        low, high = (expected, expected) if element.is_exact else map(float, element.ends)
        name, ratio = self.names[at], float(ratios[at][index])
        return Element(at, name, index, got, expected, low, high, ratio)


def _nothing(cause: str) -> Report:
    return Report("undecided", "nothing", f"there is nothing to compare: {cause}")


def _excuses(contract: Contract, thorough: bool) -> Iterator[ErrorModel]:
    """The models that may excuse an alarm, with the slowest last."""
    yield ErrorModel.lenient(contract)
    if contract.operands != "ieee":  # a library that may narrow a product need not
        yield ErrorModel.lenient(dataclasses.replace(contract, operands="ieee"))
    yield ErrorModel.lenient(contract, flips_zeros=True)
    if thorough:
        yield ErrorModel.correlated(contract)


def _outside(compared: Mapping[int, Comparison]) -> Results:
    return {at: comparison.ratio > 1 for at, comparison in compared.items()}


def _count(masks: Results) -> int:
    return sum(int(mask.sum()) for mask in masks.values())


def _number(element: Array) -> float:
    return element.item() if element.dtype.kind in "biu" else float(widen(element))
