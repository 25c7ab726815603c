"""Ops that work along whole axes."""

import math
from functools import partial
from typing import Any

import torch

from refimpl.composites.conventions import FirstExtreme, StraightThrough
from refimpl.composites.statistics import Mean, Softmax
from refimpl.frontends.shared.arithmetic import combiner, is_nan, zero_safe_root
from refimpl.frontends.shared.shapes import (
    concatenate,
    sorting_order,
    take_along_axis,
    take_slice,
    with_unit_axes,
)
from refimpl.frontends.torch.checks import require_nonzero
from refimpl.frontends.torch.converters import Call, along, axes_of, converts
from refimpl.frontends.torch.pointwise import raised
from refimpl.ir.dims import Dim, product
from refimpl.ir.types import BOOL, INT64, is_float
from refimpl.ops.along_axes import ArgReduce, Cumulate
from refimpl.ops.transcendental import Exp, Log
from refimpl.tensor import Tensor, maximum, where


def _require_elements(call: Call, x: Tensor, axes: tuple[int, ...]) -> None:
    for axis in axes:
        require_nonzero(call, x.shape[axis], "an empty axis has no largest or smallest element")


def _reduce(kind: str, call: Call, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    if kind in ("max", "min"):
        _require_elements(call, x, axes_of(x, dims))
    return call.promoted(x).reduce(combiner(kind, call.dtype), axes_of(x, dims))


def _cumulate(kind: str, call: Call, x: Tensor, dim: int) -> Tensor:
    x, axis = along(call.promoted(x), dim)
    return x.then(Cumulate(kind, axis))


def _position(kind: str, call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x, axis = along(x.reshape([x.type.size]), 0) if dim is None else along(x, dim)
    return x.then(ArgReduce(kind, axis))


def _extreme(kind: str, call: Call, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    _require_elements(call, x, axes := axes_of(x, dim))
    return x.then(FirstExtreme(kind, axes)), _position(kind, call, x, dim, keepdim)


converts("sum.dim_IntList")(partial(_reduce, "add"))
converts("prod prod.dim_int")(partial(_reduce, "mul"))
converts("cumsum")(partial(_cumulate, "add"))
converts("cumprod")(partial(_cumulate, "mul"))
for _kind in "max", "min":
    converts(f"a{_kind} {_kind}")(partial(_reduce, _kind))
    converts(f"arg{_kind}")(partial(_position, _kind))
    converts(f"{_kind}.dim")(partial(_extreme, _kind))


@converts("any any.dim any.dims")
def any_of(call: Call, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return x.astype(BOOL).reduce("max", () if dims == [] else axes_of(x, dims))


@converts("mean mean.dim")
def mean(call: Call, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return call.unrounded(x).then(Mean(axes_of(x, dims)))


@converts("var.correction")
def variance(call: Call, x: Tensor, dims: Any, correction: Any, keepdim: bool) -> Tensor:
    x, axes = call.promoted(x), axes_of(x, dims)
    centred = x - x.then(Mean(axes))
    count = call.promoted(product(x.shape[axis] for axis in axes))
    freedom = maximum(count - call.promoted(1 if correction is None else correction), 0)
    return (centred * centred).reduce("add", axes) / freedom


@converts("std.correction")
def deviation(call: Call, x: Tensor, *options: Any) -> Tensor:
    square = variance(call, x, *options)
    return zero_safe_root(raised(square, 0.5), square)


@converts("var_mean.correction")
def variance_and_mean(call: Call, x: Tensor, dims: Any, *options: Any) -> tuple[Tensor, Tensor]:
    return variance(call, x, dims, *options), mean(call, x, dims)


@converts("linalg_vector_norm")
def norm(call: Call, x: Tensor, order: float, dims: Any, keepdim: bool) -> Tensor:
    sizes, axes = abs(call.promoted(x)), axes_of(x, dims)
    if math.isinf(order):
        _require_elements(call, x, axes)
        return maximum(sizes.reduce("max" if order > 0 else "min", axes), 0)
    if order == 0:
        return (~sizes.equals(0)).astype(sizes.dtype).reduce("add", axes)
    total = raised(sizes, order).reduce("add", axes)
    return (
        zero_safe_root(raised(total, 1 / order), total) if order > 1 else raised(total, 1 / order)
    )


@converts("_softmax")
def softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x, axis = along(x.astype(call.dtype), dim)
    return x.then(Softmax(axis))


@converts("_log_softmax")
def log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x, axis = along(call.promoted(x), dim)
    shifted = x - x.reduce("max", [axis]).then(StraightThrough())  # the shift cancels
    return shifted - shifted.then(Exp()).reduce("add", [axis]).then(Log())


@converts("topk")
def top(call: Call, x: Tensor, count: Dim | None, dim: int, largest: bool, *_: bool) -> Any:
    x, axis = along(x, dim)
    order = take_slice(sorting_order(x, axis, largest), axis, 0, count)
    return take_along_axis(x, order, axis), order


converts("sort")(lambda call, x, dim, descending: top(call, x, None, dim, descending))
converts("sort.stable")(lambda call, x, _, dim, descending: top(call, x, None, dim, descending))


def _median_rank(x: Tensor, axis: int) -> Tensor:
    """Where the lower of two middle elements lies once `x` is sorted, or else the first NaN."""
    nans = is_nan(x).astype(INT64).reduce("add", [axis])
    return where(nans > 0, -nans + x.shape[axis], (x.shape[axis] - 1) // 2)


@converts("median.dim")
def median_along(call: Call, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x, axis = along(x, dim)
    require_nonzero(call, x.shape[axis], "an empty axis has no median")
    position = take_along_axis(sorting_order(x, axis, False), _median_rank(x, axis), axis)
    return take_along_axis(x, position, axis), position


@converts("median")
def median(call: Call, x: Tensor) -> Tensor:
    x = x.reshape([x.type.size])
    # That of no elements is NaN, or whatever PyTorch makes of NaN in an integer dtype.
    of_none = x.scalar(torch.empty(0, dtype=call.example(0).dtype).median().item())
    if x.shape[0] == 0:
        return of_none
    ordered = take_along_axis(x, sorting_order(x, 0, False), 0)
    value = take_along_axis(
        concatenate([of_none.reshape([1]), ordered], 0), _median_rank(x, 0) + 1, 0
    )
    if not is_float(x.dtype):
        return value
    is_tied = x.equals(value) | is_nan(x)  # these share the gradient
    shares = is_tied.astype(x.widened().dtype)
    mean = (where(is_tied, x.widened(), 0) / shares.reduce("add", [0])).reduce("add", [0])
    return value.then(StraightThrough(), mean.astype(x.dtype))


@converts("_cdist_forward")
def distances(call: Call, x: Tensor, y: Tensor, order: float, method: int | None) -> Tensor:
    rows = call.promoted(x).reshape(with_unit_axes(x.shape, -2))
    columns = call.promoted(y).reshape(with_unit_axes(y.shape, -3))
    if x.shape[-1] == 0:
        return rows.scalar(0).broadcast_to(call.shape)
    gaps = rows - columns
    last = [gaps.rank - 1]
    # Unlike a norm, PyTorch's CPU kernel keeps a NaN in a count, and skips one in a maximum.
    if order == 0:
        return where(is_nan(gaps), math.nan, (~gaps.equals(0)).astype(gaps.dtype)).reduce(
            "add", last
        )
    if order != math.inf:
        return norm(call, gaps, order, last, False)
    sizes = where(is_nan(gaps), 0, abs(gaps))
    largest = sizes.reduce("max", last)
    tied = where(sizes.equals(largest), sizes, 0)  # each of these gets the whole gradient
    return largest.then(StraightThrough(), tied.reduce("add", last))
