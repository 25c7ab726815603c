"""How a block ends: by falling through, or by `break`, `continue` or `return`.

A block is a function that gives its *exit*: None, `BREAK`, `CONTINUE`, or a tuple of the one value
that the whole function returns. If data decides, it gives a `Flag`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import Location
from refimpl.frontends.python.flow.forms import UNBOUND, MaybeBound
from refimpl.tensor import Tensor, where

#: `FINISHED` is the end of a `while` whose test has failed.
ONWARD, BREAK, CONTINUE, RETURN, FINISHED = range(5)


@dataclass(frozen=True)
class Flag:
    #: One of `possible`.
    code: Number
    possible: frozenset[int]
    returned: Any
    #: The branch that first made it a flag.
    origin: Location

    def is_(self, code: int) -> Tensor:
        return self.code.tensor.equals(code)


def possible(exit: Any) -> frozenset[int]:
    return exit.possible if type(exit) is Flag else frozenset([as_values(exit)[0]])


#: What an error calls each of the values that stand for an exit.
NAMES = "the way out", "what is returned"


def as_values(exit: Any) -> list[Any]:
    """Its code and what it returns, as variables that a region can carry."""
    if type(exit) is Flag:
        return [exit.code, exit.returned]
    return [RETURN, exit[0]] if type(exit) is tuple else [exit or ONWARD, UNBOUND]


def from_values(code: Any, returned: Any, codes: frozenset[int], origin: Location) -> Any:
    if len(codes) > 1:
        return Flag(code, codes, returned, origin)
    if RETURN in codes:
        return (returned.value if type(returned) is MaybeBound else returned,)
    return min(codes) or None


def without(exit: Flag, code: int) -> Any:
    """The same exit, where it is known not to be this one."""
    return from_values(exit.code, exit.returned, exit.possible - {code}, exit.origin)


def renamed(exit: Any, old: int, new: int) -> Any:
    if old not in possible(exit):
        return exit
    if type(exit) is not Flag:
        return new or None
    code = exit.code
    code = Number(code.recording, where(exit.is_(old), new, code.tensor), code.unknowns, FINISHED)
    return from_values(code, exit.returned, exit.possible - {old} | {new}, exit.origin)


def handled(exit: Any, code: int) -> Any:
    """The same exit, with this one turned into falling through."""
    return renamed(exit, code, ONWARD)
