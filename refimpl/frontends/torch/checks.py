"""A program's assertions, and the checks that PyTorch's eager kernels make on data."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._mode_utils import no_dispatch

from refimpl.frontends.shared.assertions import assert_all
from refimpl.frontends.torch.converters import Call, Wrapper, by_name, converts
from refimpl.ir import dims
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim
from refimpl.ir.graph import Node
from refimpl.ir.op import Check
from refimpl.ir.types import BOOL
from refimpl.ops.indexed import Indexed, Scatter
from refimpl.tensor import Tensor

aten = torch.ops.aten
_FILLS = aten.fill.Scalar, aten.full.default, aten.full_like.default


@converts("_assert_async.msg")
def assert_data(call: Call, truth: Tensor, message: str) -> None:
    """Dynamo turns Python's `assert` into this op, so the error is an AssertionError too."""
    assert_all(truth, message, "AssertionError")


@converts("_assert_scalar")
def assert_number(call: Call, truth: Any, message: str) -> None:
    """A claim that a size equals or bounds another is checked before anything runs."""
    claim = getattr(getattr(call.example(0), "node", None), "expr", None)
    relation = getattr(claim, "rel_op", None)
    if claim is not None and relation and claim.free_symbols <= call.symbols.keys():
        left, right = map(call.symbols.size_of, claim.args)
        gap = right - left
        slacks = {"<=": gap, "<": gap - 1, ">=": -gap, ">": -gap - 1}
        slacks |= {"==": dims.minimum(gap, -gap), "!=": dims.maximum(gap, -gap) - 1}
        call.builder.emit_many(Check(0, "<=", slacks[relation], f"the program needs {claim}"))
    elif truth is not True:
        assert_all(call.tensor(truth, BOOL), message, "AssertionError")


# Tracing has settled the first, and follows the second with assertions of its own.
converts("_assert_tensor_metadata sym_constrain_range_for_size")(lambda *_: None)


def require_nonzero(call: Call, size: Dim, message: str) -> None:
    call.builder.emit_many(Check(1, "<=", dims.maximum(size, -size), message))


def check_indices(builder: Builder, nodes: Iterable[Node]) -> None:
    """Make the index checks of `nodes`, which will be dropped because nothing reads them."""
    for node in nodes:
        if isinstance(node.op, Indexed):
            indices = node.inputs[2 if isinstance(node.op, Scatter) else 1 :]
            for value, size in zip(
                indices, node.inputs[0].type.shape[node.op.axis :], strict=False
            ):
                index = Tensor(builder, value)
                inside = (index >= -size) & (index < size)
                assert_all(inside, "an index is out of range", "IndexError")


def _require(truths: torch.Tensor, message: str) -> None:
    aten._assert_async.msg(truths.all(), message)


def _kept(op: Any, *arguments: Any, **named: Any) -> Any:
    """PyTorch drops an op whose result is unused, with its check, unless an assertion reads it."""
    result = op(*arguments, **named)
    aten._assert_tensor_metadata(result, dtype=result.dtype)
    return result


def _division(op: Any, *arguments: Any, **named: Any) -> Any:
    is_float = torch.result_type(*arguments[:2]).is_floating_point
    return op(*arguments, **named) if is_float else _kept(op, *arguments, **named)


def _forward_index(op: Any, x: Any, dim: int, index: Any, *rest: Any, **named: Any) -> Any:
    """Their rules let a negative index count from the end, so it is put out of any range."""
    return op(x, dim, index.long().masked_fill(index < 0, -(2**62)), *rest, **named)


def _inside_the_plane(op: Any, x: torch.Tensor, index: torch.Tensor, size: Any, *rest: Any) -> Any:
    """Their rule would let an index reach into another channel."""
    _require((index >= 0) & (index < math.prod(size)), "the index of a maximum is out of range")
    return op(x, index, size, *rest)


def _padding_fits(spare: int, op: Any, x: torch.Tensor, widths: list[Any]) -> Any:
    """Tracing checks this too, but takes a dynamic size to be at least 2."""
    for position, width in enumerate(widths):
        if isinstance(size := x.shape[-1 - position // 2], torch.SymInt):
            aten._assert_scalar(width + spare <= size, "the padding is too wide for its axis")
    return op(x, widths)


def _probabilities(op: Any, x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    for name, tensor in ("input", x), ("target", target):
        _require((tensor >= 0) & (tensor <= 1), f"all elements of {name} must be between 0 and 1")
    return op(x, target, *rest)


def _in_range(names: Iterable[str], op: Any, *arguments: Any, **named: Any) -> Any:
    """These arguments must fit the result's dtype: -1e9 is no way to fill a float16 tensor."""
    result, given = op(*arguments, **named), by_name(op._schema, arguments, named)
    if op in _FILLS and statically_known_true(result.numel() == 1):  # their kernel only casts
        return result
    problem = f"value cannot be converted to type {result.dtype} without overflow"
    for value in map(given.get, names):
        if isinstance(value, torch.Tensor) and result.is_floating_point():
            _require(value.isinf() | ~value.to(result.dtype).isinf(), problem)
        elif isinstance(value, int | float) and _overflows(value, result.dtype):
            aten._assert_scalar(False, problem)
    return result


def _overflows(number: float, dtype: torch.dtype) -> bool:
    try:
        with no_dispatch():
            torch.full((2,), number, dtype=dtype)
    except RuntimeError:
        return True
    return False


CHECKED: Mapping[str, Wrapper] = {
    "_assert_async": lambda op, truth: _require(truth, "an asserted tensor is zero"),
    "embedding index.Tensor index_select index_put gather scatter.src scatter.value": _kept,
    "scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two masked_scatter": _kept,
    "div.Tensor_mode div.Scalar_mode floor_divide fmod.Tensor fmod.Scalar": _division,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _division,
    "index_add index_copy": _forward_index,
    "max_unpool2d max_unpool3d": _inside_the_plane,
    "reflection_pad1d reflection_pad2d reflection_pad3d": partial(_padding_fits, 1),
    "_pad_circular": partial(_padding_fits, 0),
    "binary_cross_entropy": _probabilities,
    "masked_fill.Scalar masked_fill.Tensor fill.Scalar": partial(_in_range, ["value"]),
    "index_fill.int_Scalar scatter.value constant_pad_nd threshold": partial(_in_range, ["value"]),
    "full full_like": partial(_in_range, ["fill_value"]),
    "clamp": partial(_in_range, ["min", "max"]),
    "hardtanh": partial(_in_range, ["min_val", "max_val"]),
}
