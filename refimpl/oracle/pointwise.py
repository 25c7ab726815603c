"""How error passes through pointwise ops, and what they add to it.

Noise goes through an op's slope, and a radius through its values at the operands' extremes.
Both come from the op's own `evaluate`, so a new op needs no rule here.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from refimpl.ir.op import Accuracy, Op, Primitive
from refimpl.ir.types import BOOL, FLOAT32, FLOAT64, Array, DType, float_info, is_float, is_half
from refimpl.ops import pointwise as ops
from refimpl.ops.rounding import FORMATS, Format, RoundTo
from refimpl.ops.transcendental import Atan2, Cos, Exp, Pow, Sin, Tan
from refimpl.oracle.corners import open_corners, with_other_zeros
from refimpl.oracle.estimates import (
    SIGMAS,
    Estimate,
    distance,
    errors_by_run,
    farthest,
    radii,
    sample_dtype,
    widen,
)
from refimpl.oracle.models import APPROXIMATION, ErrorModel

_MAX_COMBINATIONS = 64
NEVER_ROUND = ops.Neg | ops.Abs | ops.Max | ops.Min | ops.Rem
ROUND_TO_WHOLE = ops.Floor | ops.Ceil | ops.Trunc | ops.Rint
#: The ops with whole results whose extremes lie at `_trial_points`, unless they wrap.
_EXTREME_AT_TRIAL_POINTS = (
    ROUND_TO_WHOLE | ops.Cast | ops.Add | ops.Sub | ops.Mul | ops.Neg | ops.Abs | ops.Max | ops.Min
)


def pointwise(model: ErrorModel, op: Primitive, dtype: DType, *operands: Estimate) -> Estimate:
    shape, is_one_value = operands[0].shape, operands[0] is operands[-1]
    operands = tuple(operand.without_repeats() for operand in operands)
    if model.flips_zeros:
        operands = with_other_zeros(model, op, operands)
    if isinstance(op, ops.Select):
        result = _selected(model, *operands)
    else:
        if isinstance(op, ops.Comparison) and not all(operand.is_exact for operand in operands):
            result = _compared(op, operands[0], operands[1], is_one_value)
        elif (listed := _enumerated(model, op, dtype, operands)) is not None:
            result = listed
        elif is_float(dtype) and not isinstance(op, ROUND_TO_WHOLE | ops.Bitcast):
            result = _continuous(model, op, dtype, operands)
        else:
            result = _discrete(op, dtype, operands)
        result = result.unknown_where(
            reduce(np.logical_or, (operand.is_unknown for operand in operands))
        )
        if model.is_lenient:
            result = model.flushed(result.unknown_where(open_corners(model, op, *operands)))
        if dtype == FLOAT32 and (term := smaller_term(model, op, operands)) is not None:
            result = dataclasses.replace(result, term=term)
        if _is_only_rounding(model, op, dtype, operands[0]) and not result.is_exact:
            result = dataclasses.replace(result, unrounded=operands[0])
    return (
        result if result.shape == shape else result.map(lambda array: np.broadcast_to(array, shape))
    )


def _is_only_rounding(model: ErrorModel, op: Op, dtype: DType, x: Estimate) -> bool:
    """Whether this is a cast to 16 bits, before which the contract allows no other rounding."""
    is_narrowing = isinstance(op, ops.Cast) and is_half(dtype) and x.dtype == FLOAT32
    return is_narrowing and not (model.contract.stepwise_rounding or x.is_exact)


def smaller_term(model: ErrorModel, op: Op, operands: Sequence[Estimate]) -> Array | None:
    """Of each sum that `op` makes or casts, if the model has a use for it."""
    if isinstance(op, ops.Cast):
        return operands[0].term
    if not (model.has_bias and model.runs and isinstance(op, ops.Add | ops.Sub)):
        return None
    a, b = (operand.as_factor for operand in operands)
    return np.where(np.abs(a) < np.abs(b), a, b)


def _apply(op: Primitive, *arrays: Array) -> Array:
    return np.asarray(op.evaluate(*np.broadcast_arrays(*arrays)))


def _unrounded(op: Primitive, *arrays: Array) -> Array:
    """The op on float64 operands, as if every dtype were the real numbers."""
    if isinstance(op, RoundTo) or (isinstance(op, ops.Cast) and is_float(op.dtype)):
        return arrays[0]
    if isinstance(op, ops.Cast):
        return widen(arrays[0] != 0) if op.dtype == BOOL else np.asarray(np.trunc(arrays[0]))
    return _apply(op, *arrays)


def _enumerated(
    model: ErrorModel, op: Primitive, dtype: DType, operands: Sequence[Estimate]
) -> Estimate | None:
    """The reference's result for every choice of operands, if a correct run must give just that."""
    if not all(operand.is_exact or operand.choices for operand in operands):
        return None
    lists = [operand.choices or (operand.center,) for operand in operands]
    if math.prod(map(len, lists)) > _MAX_COMBINATIONS or op.accuracy is Accuracy.BOUNDED:
        return None
    results, may_differ = [], _may_round_otherwise(model, op, dtype)
    for arrays in product(*lists):
        results.append(_apply(op, *arrays))
        if may_differ and not _needs_no_rounding(op, dtype, arrays).all():
            return None
    if len(results) == 1:
        return Estimate.exact(results[0])
    center = _apply(op, *(operand.center for operand in operands))
    if dtype == BOOL:
        return Estimate.between(dtype, center, *results)
    return Estimate.one_of(center, results)


def _may_round_otherwise(model: ErrorModel, op: Primitive, dtype: DType) -> bool:
    """Whether the contract lets this exact op give other bits than the reference does."""
    contract = model.contract
    has_one_answer = isinstance(op, NEVER_ROUND | ROUND_TO_WHOLE | ops.Bitcast | RoundTo)
    if has_one_answer or not is_float(dtype):
        return False
    if contract.excess_precision and (is_half(dtype) or isinstance(op, ops.Cast)):
        return True
    if isinstance(op, ops.Div | ops.Sqrt):
        return contract.reciprocal
    # A library that fuses may also regroup its sums, as in x + (1 + 2).
    return contract.fma and (
        isinstance(op, ops.Mul) or not (is_half(dtype) or isinstance(op, ops.Cast))
    )


def _needs_no_rounding(op: Primitive, dtype: DType, arrays: Sequence[Array]) -> Array:
    """Where exact operands give a result that needs no rounding, however it is computed."""
    wide = list(map(widen, arrays))
    result = _unrounded(op, *wide)
    # There is nothing wider to check a float64 with, so it counts only if all fits in float32.
    short, narrow = ([result, *wide], FLOAT32) if dtype == FLOAT64 else ([result], dtype)
    fits = reduce(np.logical_and, (array == widen(array.astype(narrow)) for array in short))
    if isinstance(op, ops.Div):
        fits = fits & ((np.abs(np.frexp(wide[1])[0]) == 0.5) | (result == 0))
    if isinstance(op, ops.Cast) and is_float(arrays[0].dtype) and dtype == FLOAT64:
        fits = np.ones_like(fits)
    return np.asarray(fits | ~np.isfinite(result))


def _trial_points(operands: Sequence[Estimate]) -> Iterator[tuple[Array, ...]]:
    """The corners of the operands' ranges, and zero, where poles, kinks and cuts are."""

    def points(x: Estimate) -> list[Array]:
        if x.is_exact:
            return [x.wide]
        low, high = x.ends
        has_zero = (low < 0) & (high > 0)
        return [low, high, *([np.where(has_zero, 0.0, x.wide)] if has_zero.any() else [])]

    return product(*map(points, operands))


def _discrete(op: Primitive, dtype: DType, operands: Sequence[Estimate]) -> Estimate:
    """An op whose result is a whole number, or is bits."""
    center = _apply(op, *(operand.center.astype(operand.dtype) for operand in operands))
    is_loose = reduce(np.logical_or, (operand.bound > 0 for operand in operands))
    if not isinstance(op, _EXTREME_AT_TRIAL_POINTS):
        return Estimate.exact(center).unknown_where(is_loose)
    ends = [_unrounded(op, *point) for point in _trial_points(operands)]
    if is_float(dtype):
        return Estimate.between(dtype, _unrounded(op, operands[0].wide), *ends)
    if is_float(operands[0].dtype):
        center = _apply(op, operands[0].wide)
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    fits = reduce(np.logical_and, ((end >= low) & (end <= min(high, 2**53)) for end in ends))
    ends = [np.where(fits & is_loose, end.astype(dtype), center) for end in ends]
    return Estimate.between(dtype, center, *ends).unknown_where(is_loose & ~fits)


def _compared(op: Primitive, a: Estimate, b: Estimate, is_one_value: bool) -> Estimate:
    center = _apply(op, *(x.wide if is_float(x.dtype) else x.center for x in (a, b)))
    # The noise of the difference, since what both sides share cannot tip the comparison.
    samples = tuple(np.asarray(x - y) for x, y in errors_by_run([a, b]))
    doubt = Estimate(a.dtype, center, samples).noise + sum(radii([a, b]))
    is_close = (distance(a.center, b.center) <= doubt) & (doubt > 0) & (not is_one_value)
    (a_low, a_high), (b_low, b_high) = a.ends, b.ends
    if isinstance(op, ops.Lt | ops.Le) and not samples:  # the ends may be nearer on one side
        is_close &= _apply(op, a_low, b_high) != _apply(op, a_high, b_low)
    return Estimate.between(BOOL, center, center & ~is_close, center | is_close)


def _selected(model: ErrorModel, condition: Estimate, a: Estimate, b: Estimate) -> Estimate:
    def choose(x: Array, y: Array) -> Array:
        return np.where(condition.center, x, y)

    center = choose(
        *(
            operand.center if a.center.dtype == b.center.dtype else operand.wide
            for operand in (a, b)
        )
    )
    is_loose = condition.bound > 0
    lists = [
        operand.choices or (operand.center,)
        for operand in (a, b)
        if operand.is_exact or operand.choices
    ]
    if len(lists) == 2 and 2 * math.prod(map(len, lists)) <= _MAX_COMBINATIONS:
        truths = [condition.center, *([condition.center ^ is_loose] if is_loose.any() else [])]
        outcomes = [np.where(*it) for it in product(truths, *lists)]
        result = Estimate.one_of(center, outcomes) if outcomes[1:] else Estimate.exact(center)
        either = a.is_unknown | b.is_unknown
        is_unknown = np.where(is_loose, either, choose(a.is_unknown, b.is_unknown))
        return result.unknown_where(is_unknown | condition.is_unknown)
    if is_loose.any():
        result = _either_branch(model, center, condition, a, b)
    else:
        samples = tuple(choose(*errors) for errors in errors_by_run([a, b]))
        result = Estimate(a.dtype, center, samples).loosened(choose(*radii([a, b])))
    return result.narrowed_if_exact().unknown_where(condition.is_unknown)


def _either_branch(
    model: ErrorModel, center: Array, condition: Estimate, a: Estimate, b: Estimate
) -> Estimate:
    """A select whose condition may go either way. The gap between its branches is a radius.

    But a radius never cancels in later sums. So where the branches meet within their noise, as an
    ELU's do at 0, they are treated like the operands of a maximum: the noisier one counts.
    """
    is_loose, gap, noise = condition.bound > 0, distance(a.center, b.center), a.noise + b.noise
    meets = is_loose & (gap <= noise) & (noise > 0) & np.isfinite(noise)
    takes_a = np.where(meets, a.noise >= b.noise, condition.center)
    samples = tuple(np.where(takes_a, *errors) for errors in errors_by_run([a, b]))
    result = Estimate(a.dtype, center, samples)
    if model.is_correlated and meets.any():
        result = model.shifted(model.contested(result, meets), np.where(meets, gap, 0))
    of_either = sum(radii([a, b])) + np.where(meets, 0, gap + noise)
    return result.loosened(np.where(is_loose, of_either, np.where(takes_a, *radii([a, b]))))


def _continuous(
    model: ErrorModel, op: Primitive, dtype: DType, operands: Sequence[Estimate]
) -> Estimate:
    """The operands' noise and radius as the op passes them on, and then its own rounding."""
    center = _unrounded(op, *(operand.wide for operand in operands))
    result = Estimate(dtype, center)
    if any(operand.samples for operand in operands):
        errors = _carried_noise(op, center, *operands)
        samples = [np.asarray(error, sample_dtype(dtype)) for error in errors]
        if samples[0].shape != center.shape:
            samples = [np.broadcast_to(sample, center.shape) for sample in samples]
        result = result.with_samples(samples)
        if model.is_correlated and isinstance(op, ops.Max | ops.Min):
            result = model.contested(result, _may_tie(*operands))
    if any(operand.radius is not None for operand in operands):
        result = result.loosened(_carried_radius(op, center, operands))
    if not all(x.largest < float(float_info(dtype).max) / 2 for x in (result, *operands)):
        result = _with_special_values(model, op, result, operands)
    result = result.unknown_where(_is_erratic(op, *operands))
    return _with_own_error(model, op, result, operands).narrowed_if_exact()


def _may_tie(a: Estimate, b: Estimate) -> Array:
    return distance(a.center, b.center) <= a.bound + b.bound


def _carried_radius(op: Primitive, center: Array, operands: Sequence[Estimate]) -> Array:
    if not any(operand.samples for operand in operands):
        return farthest(center, (_unrounded(op, *point) for point in _trial_points(operands)))
    # Noise must not leak into the radius, which grows as the worst case does.
    radius = np.zeros(center.shape)
    for varied, x in enumerate(operands):
        if x.radius is None:
            continue
        changes = (
            distance(_unrounded(op, *it), _unrounded(op, *it[:varied], x.wide, *it[varied + 1 :]))
            for it in _trial_points(operands)
        )
        radius += np.where(x.radius > 0, reduce(np.maximum, changes) * (x.radius / x.bound), 0)
    return radius


def _carried_noise(op: Primitive, center: Array, *operands: Estimate) -> Iterator[Array]:
    """The error of the result in each run. The commonest ops have shortcuts."""
    a, b = operands[0], operands[-1]
    match op:
        case ops.Cast() | RoundTo():
            return iter(a.samples)
        case ops.Neg():
            return (-sample for sample in a.samples)
        case ops.Add() | ops.Sub() if not b.samples:
            return iter(a.samples)
        case ops.Add() | ops.Sub():
            return (op.evaluate(x, y) for x, y in errors_by_run(operands))
        case ops.Mul() if a.samples and b.samples:
            return ((a.as_factor + x) * y + x * b.as_factor for x, y in errors_by_run(operands))
        case ops.Mul():
            slopes = [b.as_factor, a.as_factor]
        case ops.Div():
            slopes = [1 / b.wide, -center / b.wide if b.samples else center]
        case Exp() if np.abs(a.samples[0]).max(initial=0) < 1 / 32 and center.size > 1000:
            slopes = [center]  # with so many errors this small, none feels the curvature
        case Exp() if a.radius is None and (step := _rough_bound(a)).max(initial=0) <= 1:
            slopes = [center * (np.expm1(step) / step)]  # the steeper secant is the upper one
        case ops.Max() | ops.Min():  # where either may win, the noisier one counts
            takes_a = np.where(_may_tie(a, b), a.noise >= b.noise, center == a.wide)
            slopes = [takes_a, ~takes_a]
        case _:
            slopes = [_slope(op, center, operands, it) for it in range(len(operands))]
    pairs = [
        (_in_sample_dtype(np.asarray(slope), x.samples[0].dtype), x.samples)
        for slope, x in zip(slopes, operands, strict=True)
        if x.samples
    ]
    return (
        reduce(np.add, (slope * samples[run] for slope, samples in pairs))
        for run in range(len(pairs[0][1]))
    )


def _rough_bound(x: Estimate) -> Array:
    """The statistical bound, quickly: it is never tiny, and may overflow."""
    squares = reduce(np.add, map(np.square, x.samples))
    return np.asarray(np.maximum(np.sqrt(squares * (SIGMAS**2 / len(x.samples))), 1e-9))


def _in_sample_dtype(slope: Array, dtype: DType) -> Array:
    """A slope in the dtype of the samples, which is faster, unless it is out of that range."""
    with np.errstate(over="raise", under="raise"), suppress(FloatingPointError):
        return slope.astype(dtype, copy=False)
    return slope


def _slope(op: Primitive, center: Array, operands: Sequence[Estimate], varied: int) -> Any:
    """The steeper secant across one operand's range: a derivative that allows for curvature."""
    x, arrays = operands[varied], [operand.wide for operand in operands]
    if not x.samples:
        return 0

    def at(point: Array) -> Array:
        return _unrounded(op, *arrays[:varied], point, *arrays[varied + 1 :])

    # A step of a few ulps would measure nothing but rounding.
    step = np.maximum(x.bound, np.abs(arrays[varied]) * 2.0**-30)
    up, down = at(arrays[varied] + step) - center, center - at(arrays[varied] - step)
    rise = np.copysign(np.maximum(np.abs(up), np.abs(down)), up + down)
    if (has_zero := np.abs(arrays[varied]) < step).any():
        rise = np.where(has_zero & ~np.isfinite(at(np.zeros(x.shape))), np.nan, rise)
    if (is_wide := step > 1).any():  # too curved to tell anything
        rise = np.where(
            is_wide & (np.abs(up - down) > np.maximum(np.abs(rise) / 4, 0.25)), np.nan, rise
        )
    return np.where(x.bound > 0, rise / step, 0)


def _is_erratic(op: Primitive, *operands: Estimate) -> Any:
    """Where the ends of the operands' ranges say nothing of what lies between them."""
    x, y = operands[0], operands[-1]
    if x.is_exact and y.is_exact:
        return False
    match op:
        case ops.Div() if not y.is_exact:
            return (y.bound > 0) & (2 * y.bound >= np.abs(y.wide))
        case Sin() | Cos():
            return x.bound > 1
        case Tan():
            return (x.bound > 1) | (np.tan(x.ends[0]) > np.tan(x.ends[1]))
        case Pow() if not y.is_exact:  # a negative number has only whole powers
            return (x.ends[0] < 0) & (y.bound > 0) & (np.floor(y.ends[1]) >= y.ends[0])
        case Atan2():
            return (x.bound > 0) & (x.bound >= np.abs(x.wide)) & (y.ends[0] <= 0)
        case ops.Rem():
            quotients = (np.trunc(a / b) for a, b in _trial_points(operands))
            return farthest(np.trunc(x.wide / y.wide), quotients) > 0
    return False


def _with_special_values(
    model: ErrorModel, op: Primitive, result: Estimate, operands: Sequence[Estimate]
) -> Estimate:
    """Overflow, infinities and NaN, which are certain only if the whole range agrees on them."""

    def special_part(array: Array, margin: float = 0) -> Array:
        rounded = np.asarray(array * (1 + margin)).astype(result.dtype)
        rounded = widen(op.evaluate(rounded) if isinstance(op, RoundTo) else rounded)
        return np.where(np.isfinite(rounded), 0, rounded)

    special, dtype = special_part(result.center), result.dtype
    margin = model.budget(op.name, dtype)[0] if op.accuracy is Accuracy.BOUNDED else 0
    ends = [_unrounded(op, *point) for point in _trial_points(operands)]
    is_unsure = (
        farthest(special, (special_part(end, m) for end in ends for m in {-margin, margin})) > 0
    )
    is_special = special != 0
    if model.is_lenient and _may_round_otherwise(model, op, dtype):
        # A wider or fused intermediate need not overflow.
        is_wider = model.contract.excess_precision and is_half(dtype)
        if model.is_correlated and (is_wider or isinstance(op, ops.Mul | ops.Div | ops.Cast)):
            is_unsure |= is_special & reduce(
                np.logical_and, (np.isfinite(operand.wide) for operand in operands)
            )
    has_no_error = reduce(
        np.logical_or, (~np.isfinite(operand.wide) for operand in operands), is_special
    )
    samples = (
        np.where(has_no_error & (is_special | ~np.isfinite(sample)), 0, sample)
        for sample in result.samples
    )
    radius = result.radius if result.radius is None else np.where(is_special, 0, result.radius)
    center = np.where(is_special, special, result.center)
    return Estimate(dtype, center, tuple(samples), radius).unknown_where(is_unsure)


def _with_own_error(
    model: ErrorModel, op: Primitive, result: Estimate, operands: Sequence[Estimate]
) -> Estimate:
    dtype, x = result.dtype, operands[0]
    if op.accuracy is Accuracy.BOUNDED:
        relative, absolute = model.budget(op.name, dtype)
        if absolute:
            result = model.perturbed(result, np.asarray(absolute), APPROXIMATION)
        if model.may_flush(dtype):  # exp may stop at the least normal
            result = model.may_vanish(result, np.isfinite(x.wide) & (np.abs(x.wide) > 1))
        return model.rounded(result, relative, APPROXIMATION)
    if isinstance(op, RoundTo):
        name, rounding, _ = Format.parse(op.format)
        return model.rounded(result, 2.0 ** -(FORMATS[name] + (rounding != "truncate")))
    is_widening = (
        isinstance(op, ops.Cast) and is_float(x.dtype) and x.dtype.itemsize < dtype.itemsize
    )
    if isinstance(op, NEVER_ROUND) or is_widening:
        return result
    rounds_twice = isinstance(op, ops.Div | ops.Sqrt) and model.contract.reciprocal
    unit = model.unit(dtype) * (2 if rounds_twice else 1)
    term = smaller_term(model, op, operands) if is_half(dtype) else None
    if not all(operand.is_exact for operand in operands):
        return model.rounded(result, unit, term=term)
    needs_no_rounding = _needs_no_rounding(op, dtype, [operand.center for operand in operands])
    to_round = Estimate(dtype, np.where(needs_no_rounding, 0, result.center), radius=result.radius)
    return dataclasses.replace(model.rounded(to_round, unit, term=term), center=result.center)
