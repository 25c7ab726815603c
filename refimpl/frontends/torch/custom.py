"""Calls of `torch.ops` that are registered as custom ops under the same name.

Tracing wraps an op that writes in `auto_functionalized`, which returns the op's results and then
the new contents of what it wrote. Its second version is given whole tensors, and views of them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from refimpl.errors import UnsupportedError
from refimpl.frontends.torch.arrays import dtype_from_torch
from refimpl.frontends.torch.converters import CONVERTERS, Call, op_name
from refimpl.frontends.torch.structure import slice_of, strided_addresses, with_slice
from refimpl.ops.custom import emit_call
from refimpl.ops.indexed import Gather, Scatter
from refimpl.schemas.registry import DEFINITIONS
from refimpl.schemas.schema import Schema
from refimpl.schemas.values import bind
from refimpl.tensor import Tensor

_WRAPPERS = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")
_VIEW: tuple[str, ...] = ("base_index", "alias", "slice_dim", "slice_start", "slice_end")
_VIEW += ("size", "stride", "storage_offset")
_READERS: dict[str, Any] = {
    "Tensor": lambda tensor: tensor.value,
    "ScalarType": lambda dtype: (
        dtype_from_torch(dtype) if isinstance(dtype, torch.dtype) else dtype
    ),
    "Device": str,
    **dict.fromkeys(["MemoryFormat", "Layout"], lambda it: str(it).removeprefix("torch.")),
}


def called_op(node: torch.fx.Node) -> Any:
    return node.args[0] if op_name(node.target) in _WRAPPERS else node.target


def custom_schema(op: Any) -> Schema | None:
    is_free = isinstance(op, torch._ops.OpOverload) and op_name(op) not in CONVERTERS
    definition = DEFINITIONS.get(op.name()) if is_free else None
    return definition.schema if definition else None


def convert_custom(
    call: Call, schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    op, named = called_op(call.node), dict(kwargs)
    _require_same_effects(op, schema)
    if op is call.node.target:
        if schema.written:
            raise UnsupportedError("PyTorch did not record its writes. Let its schema return ()")
        fresh, _ = _emit(call, schema, args, named)
        is_one = len(schema.returns) == 1 and not schema.returns[0].type.is_list
        return fresh[0] if is_one else fresh
    if "_all_bases" in named:
        return _on_views(call, schema, named)
    fresh, contents = _emit(call, schema, (), named)
    remaining = iter(contents)

    def rewritten(given: Any) -> Any:
        return list(map(rewritten, given)) if isinstance(given, list) else given and next(remaining)

    written = [rewritten(named.get(parameter.name)) for parameter in schema.written]
    return [*_declared(schema, fresh, written), *written]


def _on_views(call: Call, schema: Schema, named: dict[str, Any]) -> list[Any]:
    bases, writers = list(named.pop("_all_bases")), []

    def view(prefix: str) -> Tensor | None:
        given = {it: named.pop(f"{prefix}_{it}") for it in _VIEW if f"{prefix}_{it}" in named}
        if (base := given["base_index"]) is None:
            return None
        part, write = _part(call, bases[base], given)
        writers.append((base, write))
        return part

    for name in (parameter.name for parameter in schema.written):
        if f"_{name}_length" in named:
            length = named.pop(f"_{name}_length")
            named[name] = None if length is None else [view(f"_{name}_{n}") for n in range(length)]
        elif f"_{name}_base_index" in named:
            named[name] = view(f"_{name}")
        else:
            raise UnsupportedError(f"PyTorch does not pass on the tensor {name!r}")
    fresh, contents = _emit(call, schema, (), named)
    for (base, write), new in zip(writers, contents, strict=True):
        bases[base] = write(bases[base], new)
    return [*_declared(schema, fresh, contents), *bases]


def _part(
    call: Call, base: Tensor, view: Mapping[str, Any]
) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """A view of `base`, and what puts new contents of that view into a whole."""
    if "slice_dim" in view:
        cut = view["slice_dim"], view["slice_start"], view["slice_end"], 1
        return slice_of(call, base, *cut), lambda whole, new: with_slice(call, whole, new, *cut)
    if "size" not in view:
        return base, lambda _, new: new
    examples: Any = call.node.kwargs["_all_bases"]
    example = examples[view["base_index"]].meta["val"]
    if not example.is_contiguous() or example.storage_offset() != 0:
        raise UnsupportedError("it writes to a view of a tensor that is not contiguous")
    at = strided_addresses(call, view["size"], view["stride"], view["storage_offset"])

    def write(whole: Tensor, new: Tensor) -> Tensor:
        return whole.reshape([base.type.size]).then(Scatter(0, "set"), new, at).reshape(base.shape)

    return base.reshape([base.type.size]).then(Gather(0), at), write


def _declared(schema: Schema, fresh: Sequence[Tensor], written: Sequence[Any]) -> list[Any]:
    """The op's own results. If it has none, the wrapper gives None for them."""
    remaining = iter(fresh)
    return [
        written[schema.written.index(schema.argument_behind(parameter))]
        if parameter.is_written
        else next(remaining)
        for parameter in schema.returns
    ] or [None]


def _emit(
    call: Call, schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The new tensors, and the contents of the written ones."""
    defaults = called_op(call.node)._schema.arguments[len(args) :]
    kwargs = {
        default.name: default.default_value for default in defaults if default.has_default_value()
    } | dict(kwargs)
    node = emit_call(call.builder, schema, bind(schema, args, kwargs, _READERS))
    results, count = (
        [Tensor(call.builder, value) for value in node.outputs],
        len(node.op.attributes["dtypes"]),
    )
    return results[:count], results[count:]


def _require_same_effects(op: Any, schema: Schema) -> None:
    theirs = op._schema
    written = [
        argument.name
        for argument in theirs.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    if written != [parameter.name for parameter in schema.written] or len(theirs.returns) != len(
        schema.returns
    ):
        raise UnsupportedError(f"PyTorch has it as {theirs}, but it is registered as {schema}")
