"""The verdict on a candidate's results: a trial of each tile, and what a pass is worth."""

import dataclasses
import math
from collections.abc import Collection, Iterator

import numpy as np

from refimpl.errors import TruefoldError
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.ir.types import Array, is_float, is_narrow_float
from refimpl.oracle.estimates import AmbiguousError, widen
from refimpl.oracle.report import Report
from refimpl.oracle.tiles import Evidence
from refimpl.oracle.trial import MismatchError, Trial

#: For how many inputs the reference is run again, to see whether they matter.
_MAX_PROBES = 8
#: The second trial takes each slope across two standard deviations, not eight.
_SHORT_REACH = 1 / 4


def judge(
    evidence: Evidence, contract: Contract, thorough: bool = True, inputs: Collection[str] = ()
) -> Report:
    """Unless it is `thorough`, a rare correct run is left suspect, to save the slowest estimate.

    A pass says which of the named `inputs` were too weak to matter.
    """
    try:
        with np.errstate(all="ignore"):
            return _by_tiles(evidence, contract, thorough, inputs)
    except AmbiguousError:
        return Report("undecided", reason="rounding could change a size that depends on data")
    except MismatchError as mismatch:
        return Report("wrong", kind=mismatch.args[0], reason=mismatch.args[1])


def _by_tiles(
    evidence: Evidence, contract: Contract, thorough: bool, inputs: Collection[str]
) -> Report:
    """The first failure ends the check, so a wrong kernel costs less than a right one."""
    reports: list[Report] = []
    powers: dict[int, float] = {}
    is_weak: dict[str, bool] = {}
    for tile in evidence.tiles():
        trial, report = _tried(tile, contract, thorough)
        reports.append(report)
        if report.failed:
            return report
        if report:
            for at, power in trial.powers.items():
                at = at if tile.output is None else tile.output
                powers[at] = min(power, powers.get(at, math.inf))
            is_weak |= _probed(trial, [name for name in inputs if is_weak.get(name, True)])
    compared = [report for report in reports if report.kind != "nothing"] or reports
    for report in (report for report in compared if not report):
        return report
    elements = (report.worst for report in compared if report.worst)
    return dataclasses.replace(
        compared[0],
        reason=next(filter(None, (report.reason for report in compared)), ""),
        worst=max(elements, key=lambda element: element.ratio, default=None),
        power=max((power for power in powers.values() if power < math.inf), default=math.inf),
        weak_inputs=tuple(name for name in inputs if is_weak.get(name)),
    )


def _tried(tile: Evidence, contract: Contract, thorough: bool) -> tuple[Trial, Report]:
    """The trial of a tile, with a second, tighter one if a 16-bit check is undecided.

    Eight standard deviations often reach a pole, and then nothing is known. A bound that looks
    less far is too tight to fail a run, but a run within it is right.
    """
    trial = Trial(tile, contract)
    report = trial.report(thorough)
    if report.verdict == "undecided" and report.kind != "nothing" and trial.has_halves:
        tighter = Trial(tile, contract, _SHORT_REACH)
        if passed := tighter.report(thorough=False):
            return tighter, passed
    return trial, report


def _probed(trial: Trial, names: Collection[str]) -> Iterator[tuple[str, bool]]:
    """For each input, whether a kernel would pass that took every element of it for their mean."""
    graph, arrays, probes = trial.evidence.graph, trial.evidence.arrays, 0
    # On other inputs, a loop might never end.
    can_run = not (graph.depth or graph.bound_symbols)
    for position, (value, array) in enumerate(zip(graph.inputs, arrays, strict=True)):
        if value.name not in names or not graph.reads[value] or array.size < 2:
            continue
        if _is_constant(array):
            yield value.name, True
        elif (is_float(array.dtype) or is_narrow_float(array.dtype)) and can_run:
            probes += 1
            yield value.name, probes <= _MAX_PROBES and not _matters(trial, position)
        else:
            yield value.name, False


def _is_constant(array: Array) -> bool:
    first = array[(0,) * array.ndim]
    return bool(np.all(array == first if first == first else array != array))


def _matters(trial: Trial, position: int) -> bool:
    evidence, arrays = trial.evidence, list(trial.evidence.arrays)
    wide = widen(arrays[position])
    is_finite = np.isfinite(wide)
    mean = wide.sum(where=is_finite) / max(is_finite.sum(), 1)
    arrays[position] = np.full(wide.shape, mean, arrays[position].dtype)
    try:
        results = evaluate_graph(evidence.graph, arrays, evidence.sizes)
    except (TruefoldError, ArithmeticError, LookupError, RuntimeError, ValueError):
        return True  # the graph checks its data
    return trial.would_catch({at: results[at] for at in evidence.got})
