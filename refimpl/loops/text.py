"""Calls as text, and the handler whose values are expressions."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from refimpl.ir.dims import Atom, Dim
from refimpl.ir.types import name_of
from refimpl.loops.indices import Variable
from refimpl.loops.protocol import DefaultHandler, pointwise_record, split_call

_PREFIX = {"neg": "-", "not_": "~"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "lt": "<", "le": "<="}
_INFIX |= {"and_": "&", "or_": "|", "xor": "^", "shl": "<<", "shr": ">>"}


class _Operation(str):
    """Text whose outermost part is an operator, so that as an operand it needs parentheses."""


class _TextIndex(Atom):
    """A symbol that prints as the call that made it."""

    def __init__(self, text: str) -> None:
        self.key = text


class MockHandler(DefaultHandler):
    """Gives each value as a Python expression. It is what `ops` does when no handler is set."""

    def default(self, name: str, *arguments: Any) -> str:
        operands = [
            f"({argument})" if isinstance(argument, _Operation) else str(argument)
            for argument in arguments
        ]
        if name in _PREFIX:
            return _Operation(_PREFIX[name] + operands[0])
        if name in _INFIX:
            return _Operation(f" {_INFIX[name]} ".join(operands))
        return format_call(name, arguments)

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> str:
        return format_call("masked", (mask, body(), other))

    def indirect_indexing(self, *arguments: Any, **options: Any) -> Dim:
        return _TextIndex(super().indirect_indexing(*arguments, **options)).expr


def format_call(name: str, arguments: tuple[Any, ...]) -> str:
    """`ops.name(...)`. Attributes and options have keywords, and defaults are left out."""
    if pointwise_record(name):
        op, operands = split_call(name, arguments)
        parts = [*map(str, operands), *(f"{k}={_format(k, v)}" for k, v in op.attributes.items())]
    else:
        parts = []
        for parameter, argument in zip(_parameters(name), arguments, strict=True):
            if argument is not parameter.default:
                keyword = "" if parameter.default is parameter.empty else f"{parameter.name}="
                parts.append(keyword + _format(parameter.name, argument))
    return f"ops.{name}({', '.join(parts)})"


def format_loops(variables: Sequence[Variable]) -> str:
    return f"[{', '.join(f'{variable} < {variable.extent}' for variable in variables)}]"


@cache
def _parameters(name: str) -> list[inspect.Parameter]:
    return list(inspect.signature(getattr(DefaultHandler(), name)).parameters.values())


def _format(parameter: str, argument: Any) -> str:
    match parameter:
        case "dtype":
            return name_of(np.dtype(argument))
        case "variables":
            return format_loops(argument)
        case "kind" | "combine" | "format":
            return repr(argument)
    return str(argument)
