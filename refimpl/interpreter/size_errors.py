"""Explaining a failed size check with the shapes of the call, and with the sizes that would fit.

One check seldom tells the whole rule: each level of a U-Net needs an even size, and only together
do they need a multiple of 32. So a rule is guessed from all the checks on a size, and then proved.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from refimpl.errors import GraphError, SizeError
from refimpl.ir.dims import Apply, Dim, Symbol, atoms, substitute, symbols_in
from refimpl.ir.graph import Graph
from refimpl.ir.op import Check
from refimpl.ir.size_parser import read_size
from refimpl.ir.tokens import Tokens
from refimpl.ir.types import Sizes

_SHAPE = re.compile(r'\[(?:"(?:[^"\\]|\\.)*+"|[^\[\]"])*+\]')
#: How many sizes are tried in the search for the first that fits.
_MAX_TRIES = 4096
#: And how many multiples of each period after that one.
_MAX_MULTIPLES = 32


def explain(error: SizeError, graph: Graph, checks: Iterable[Check]) -> None:
    """Rewrite `error`, which a call of `graph` raised. `checks` are all that the graph makes."""
    failed, sizes = error.check, error.sizes
    text = str(error).replace(failed.message, _with_actual_shapes(failed.message, sizes), 1)
    decided = [check for check in checks if all(size in sizes for size in check.symbols())]
    for size, place in _places(graph).items():
        if size in failed.symbols() and (rule := _rule(size, [failed, *decided], sizes)):
            text = text.replace(failed.failure(sizes), f"{place} is {sizes[size]}, but {rule}")
            break
    error.args = (text,)


def _with_actual_shapes(message: str, sizes: Sizes) -> str:
    """A check's message is text, also in saved files, and quotes shapes in the text form."""

    def actual(quoted: re.Match[str]) -> str:
        with suppress(GraphError):  # then the brackets hold no shape
            tokens = Tokens(quoted[0])
            shape = tokens.sequence("[", lambda: read_size(tokens), "]")
            if all(size in sizes for size in symbols_in(*shape)):
                return str([substitute(dim, sizes) for dim in shape])
        return quoted[0]

    return _SHAPE.sub(actual, message)


def _places(graph: Graph) -> dict[Symbol, str]:
    """Where the caller gives each size."""
    places: dict[Symbol, str] = {}
    for size in graph.symbols:
        value = next(value for value in graph.inputs if size.expr in value.type.shape)
        places[size] = f"axis {value.type.shape.index(size.expr)} of {value.name!r}"
    return places


def _rule(size: Symbol, checks: Sequence[Check], sizes: Sizes) -> str:
    """Values `first + k * period` of `size` that pass every check, the other sizes being kept."""
    others = {other: value for other, value in sizes.items() if other != size}
    checks = [check.with_sizes(others) for check in checks if size in check.symbols()]

    def fits(value: Dim) -> bool:
        for at, check in enumerate(checks):
            if not check.with_sizes({size: value}).verdict():
                checks.insert(0, checks.pop(at))  # it is the likeliest to refuse the next value too
                return False
        return True

    if (least := next(filter(fits, range(_MAX_TRIES)), None)) is None:
        return ""
    for period in _periods(checks):
        multiples = range(least + -least % period, least + period * _MAX_MULTIPLES, period)
        # Multiples are the easier to state.
        for first in next(filter(fits, multiples), None), least:
            if first is not None and fits(first + period * size.expr):
                return _describe(first, period, sizes[size])
    return ""


def _periods(checks: Sequence[Check]) -> list[int]:
    """The steps at which the checks may repeat, from the least: these come from their divisors."""
    found = (atom for check in checks for atom in atoms(check.right - check.left))
    divisors = (atom.right for atom in found if isinstance(atom, Apply) and atom.divides)
    fixed = {divisor for divisor in divisors if isinstance(divisor, int) and divisor > 0}
    return sorted({1, *fixed, math.lcm(*fixed)})


def _describe(first: int, period: int, actual: int) -> str:
    if period == 1:
        return f"any size from {first} up fits"
    below = max(first, actual - (actual - first) % period)
    offset = f" plus {first % period}" if first % period else ""
    start = f" from {first} up" if first > period else ""
    return f"any multiple of {period}{offset}{start} fits, such as {below} or {below + period}"
