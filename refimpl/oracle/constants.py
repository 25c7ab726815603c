"""A wrong constant in a 16-bit kernel, such as a norm's epsilon, or n - 1 for n.

It moves the results far less than rounded steps may, so no bound can show it. But a kernel that
rounds only its results gives it away: another value of one constant then yields nearly every bit
that differs from the reference's. That is a finding unless rounding could have done the same.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from refimpl.composites.convolution import Conv
from refimpl.composites.fourier import Fft
from refimpl.composites.narrow import Convert
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.evaluation import walk
from refimpl.ir.graph import Node
from refimpl.ir.types import Array, DType, Sizes, float_info, is_float, is_half
from refimpl.ops.along_axes import Reduce
from refimpl.oracle import stepwise
from refimpl.oracle.estimates import SIGMAS, Estimate, widen
from refimpl.oracle.models import APPROXIMATION, ErrorModel
from refimpl.oracle.propagation import estimate, estimate_node
from refimpl.oracle.tiles import Evidence
from refimpl.passes.decomposition import decompose

#: Each constant and each step costs one run of the graph.
_MAX_NODES, _MAX_CONSTANTS = 200, 6
#: Equal elements round alike, so they count as one difference.
_FEWEST_DIFFERENCES = 24
#: The rounding errors of this many values cannot pass for one common change.
_MANY_VALUES = 16
#: A fit must leave this many times fewer elements unexplained than any other account does.
_BETTER = 4
#: The relative change of a constant by which its slope is measured.
_NUDGE = 2.0**-12
#: The share of itself by which a fitted change may be off.
_DOUBT = 1 / 16

#: What a run does to the operands of a node.
Change = Callable[[Node, Sequence[Estimate]], Sequence[Estimate]]


@dataclass(frozen=True)
class _Constant:
    value: float
    #: How the results move, for a relative change of it.
    slope: Array


@dataclass(frozen=True)
class _Fit:
    constant: _Constant
    #: The relative change that gives the most elements, and how many it does not give.
    change: float
    misses: int

    @property
    def move(self) -> Array:
        return self.change * self.constant.slope

    def __str__(self) -> str:
        value, step = self.constant.value, self.constant.value * self.change
        places = 1 - math.floor(math.log10(abs(step)))  # two digits of the step
        return f"{value:.7g} were {round(value + step, places):.12g}"


def wrong_constant(evidence: Evidence, at: int, expected: Array, contract: Contract) -> str | None:
    """In words, the constants that explain the result `at`, unless rounding could as well."""
    got = evidence.got[at]
    if not is_half(got.dtype) or evidence.graph.depth or not _leans(got, expected):
        return None
    search = _Search(evidence, at, expected)
    if len(search.graph.nodes) > _MAX_NODES or not (fits := search.best_fits()):
        return None
    is_rounding = (
        any(map(search.may_be_folded_constant, fits))
        or search.may_be_rounded_constant(fits[0])
        or search.may_be_rounded_step(fits[0])
        or search.may_be_float32_error(fits[0], contract)
    )
    return None if is_rounding else ", or ".join(dict.fromkeys(map(str, fits)))


def _leans(got: Array, expected: Array) -> bool:
    """Whether the elements that differ are too large, or too small, more often than by chance."""
    signs = np.sign(np.nan_to_num(widen(got) - _rounded(expected, got.dtype)))
    count = np.count_nonzero(signs)
    if count < _FEWEST_DIFFERENCES:
        return False
    # What all rows share is a bias, which a factor inside the graph does not scale.
    rows = expected.reshape(-1, got.shape[-1])
    scaled = rows - rows.mean(0) if len(rows) >= _MANY_VALUES else rows
    lean = abs(np.nansum(signs.ravel() * np.sign(scaled.ravel())))
    if lean <= 3 * math.sqrt(count):
        return False
    return len(np.unique(np.abs(expected[signs != 0]))) >= _FEWEST_DIFFERENCES


class _Search:
    """Runs of the graph with one constant or one step changed, held against the result `at`."""

    def __init__(self, evidence: Evidence, at: int, expected: Array) -> None:
        self.evidence, self.at, self.expected = evidence, at, expected
        self.got, self.dtype = evidence.got[at], evidence.got[at].dtype
        self.graph = decompose(evidence.graph, keep=(Conv, Convert, Fft))

    def best_fits(self) -> list[_Fit]:
        """The best and those about as good, if it explains most of the elements that differ."""
        fits = sorted(map(self._fit, self.constants), key=lambda fit: fit.misses)
        differences = self._misses(self.expected)
        if not fits or _BETTER * fits[0].misses > differences:
            return []
        good = [fit for fit in fits if fit.change and fit.misses <= 2 * fits[0].misses + 4]
        # The 1 of a reciprocal is the last that a kernel would have wrong.
        return [fit for fit in good if fit.constant.value != 1] or good

    def may_be_folded_constant(self, fit: _Fit) -> bool:
        """Whether the change is as small as two roundings, of a constant that is not a count.

        A kernel may fold any factor into a constant, as it does log2(e) to use `exp2`, and round
        the product. A count folds only with another constant, which then fits as well.
        """
        size = abs(fit.constant.value)
        is_count = any(abs(max(size, 1 / size) - count) < 1.5 for count in self._counts)  # or n - 1
        return abs(fit.change) <= float(float_info(self.dtype).eps) and not is_count

    def may_be_rounded_constant(self, fit: _Fit) -> bool:
        """Whether rounding some constants, or their reciprocals or roots, makes this change."""
        slope, changes, doubt = fit.constant.slope, np.zeros(()), abs(fit.change) * _DOUBT
        for other in self.constants:
            # A change of the other constant acts like this share of a change of the fitted one.
            share = np.vdot(other.slope, slope) / np.vdot(slope, slope)
            value = np.abs(np.array(other.value))
            powers = 1, -1, 0.5, -0.5
            forms = (_rounded(value**power, self.dtype) ** (1 / power) for power in powers)
            own = [0, *(share * (form / value - 1) for form in forms)]
            changes = np.add.outer(changes, own)
            if _rounded(value, self.dtype) == value:  # the kernel may have it with more digits
                doubt += abs(share) * stepwise.error_of_constant(value, self.dtype).item() / value
        return bool((np.abs(changes - fit.change) <= doubt).any())

    def may_be_rounded_step(self, fit: _Fit) -> bool:
        """Whether rounding one step explains about as much, or errs alike in most elements."""
        # Errors that a sum averages keep a small bias, as those of rounded squares do. The kernel
        # may have such a step where the graph has another, so then a step's mere size counts.
        bias = float(float_info(self.dtype).eps) / 16
        is_small = np.linalg.norm(fit.move) < bias * np.linalg.norm(np.nan_to_num(self.expected))
        for node, step in stepwise.steps_of(self.graph, is_composite=False).items():
            if not step.is_intermediate:
                continue
            step_values: list[Array] = []
            results = self._run(partial(self._with_rounded, node, step_values))
            scatter = np.count_nonzero(results.astype(self.dtype) != self._nearest)
            if not scatter:
                continue
            misses = min(self._misses(results), scatter if is_small else math.inf)
            if misses <= _BETTER * fit.misses or not _is_scattered(step_values[0], self.dtype):
                return True
        return False

    def may_be_float32_error(self, fit: _Fit, contract: Contract) -> bool:
        """Whether a function that is always at its worst could move the results so far."""
        model = ErrorModel.correlated(replace(contract, stepwise_rounding=False))
        run = self.evidence.graph, self.evidence.arrays, self.evidence.sizes
        if (wide := estimate(model, *run)[self.at].unrounded) is None:
            return True  # the graph itself computes in 16 bits
        is_past = np.abs(fit.move) * SIGMAS * APPROXIMATION > wide.bound
        return bool(is_past[fit.move != 0].mean() < 0.5)

    @cached_property
    def constants(self) -> list[_Constant]:
        """Those that move the result, or none if there are too many."""
        sites = list(self._sites())
        if len(sites) > _MAX_CONSTANTS:
            return []
        found = []
        for node, at, value in sites:
            moved = self._run(partial(_with_nudged, node, at))
            slope = np.nan_to_num((moved - self.expected) / _NUDGE, posinf=0, neginf=0)
            found += [_Constant(value, slope)] if slope.any() else []
        return found

    @cached_property
    def _counts(self) -> set[int]:
        """How many terms each reduction has."""
        counts = set()

        def note(node: Node, operands: Sequence[Estimate]) -> Sequence[Estimate]:
            if isinstance(node.op, Reduce):
                counts.add(math.prod(operands[0].shape[axis] for axis in node.op.axes))
            return operands

        self._run(note)
        return counts

    def _sites(self) -> Iterator[tuple[Node, int, float]]:
        """The node, the operand's position and the value of each scalar in the arithmetic."""
        sites = []

        def note(node: Node, operands: Sequence[Estimate]) -> Sequence[Estimate]:
            for at, x in enumerate(operands if isinstance(node.op, stepwise.ARITHMETIC) else ()):
                one = x.without_repeats()
                if is_float(x.dtype) and one.is_exact and one.center.size == 1 < x.center.size:
                    sites.append((node, at, one.wide.item()))
            return operands

        self._run(note)
        return (site for site in sites if 0 < abs(site[2]) < math.inf)

    def _fit(self, constant: _Constant) -> _Fit:
        """Each element is right for an interval of changes. This finds where the most overlap."""
        moves = (constant.slope != 0) & np.isfinite(widen(self.got) + self.expected)
        got, expected, slope = (it[moves] for it in (self.got, self.expected, constant.slope))
        neighbours = (np.nextafter(got, np.array(it, self.dtype)) for it in (-np.inf, np.inf))
        ends = [((widen(it) + widen(got)) / 2 - expected) / slope for it in neighbours]
        starts, stops = np.sort(np.minimum(*ends)), np.sort(np.maximum(*ends))
        ended = np.searchsorted(stops, starts)
        best = np.argmax(np.arange(len(starts)) - ended)
        change = float(starts[best] + stops[ended[best]]) / 2
        return _Fit(constant, change, self._misses(self.expected + change * constant.slope))

    def _misses(self, results: Array) -> int:
        return int(np.count_nonzero((results.astype(self.dtype) != self.got) & ~np.isnan(results)))

    @cached_property
    def _nearest(self) -> Array:
        return self.expected.astype(self.dtype)

    def _run(self, change: Change) -> Array:
        """The result in arithmetic that does not round."""
        model = ErrorModel(Contract(), runs=1, is_lenient=False, is_correlated=False)

        def evaluate(node: Node, operands: Sequence[Estimate], sizes: Sizes) -> list[Estimate]:
            return estimate_node(model, node, change(node, operands), sizes)

        inputs = list(map(Estimate.exact, self.evidence.arrays))
        return walk(self.graph, inputs, self.evidence.sizes, evaluate)[self.at].wide

    def _with_rounded(
        self, step: Node, seen: list[Array], node: Node, operands: Sequence[Estimate]
    ) -> Sequence[Estimate]:
        """It rounds the result of `step` wherever that is read, and adds it to `seen`."""
        changed = list(operands)
        for at, value in enumerate(node.inputs):
            if value is step.outputs[0]:
                seen.append(operands[at].without_repeats().wide)
                changed[at] = _centred(operands[at], _rounded(operands[at].wide, self.dtype))
        return changed


def _with_nudged(site: Node, at: int, node: Node, operands: Sequence[Estimate]) -> list[Estimate]:
    changed = list(operands)
    if node is site:
        changed[at] = _centred(operands[at], operands[at].wide * (1 + _NUDGE))
    return changed


def _centred(x: Estimate, center: Array) -> Estimate:
    """It has a sample, since only an exact estimate must fit its dtype."""
    return Estimate(x.dtype, center, x.samples or (np.zeros(x.shape, np.float32),), x.radius)


def _rounded(x: Array, dtype: DType) -> Array:
    return widen(np.asarray(x).astype(dtype))


def _is_scattered(x: Array, dtype: DType) -> bool:
    """Whether there are many values, too far apart for most of them to round alike."""
    limits = float_info(dtype)
    low, high = np.quantile(np.abs(x), [0.25, 0.75])
    is_spread = high - low > max(high, float(limits.tiny)) * float(limits.eps)
    return bool(is_spread and len(np.unique(x)) >= _MANY_VALUES)
