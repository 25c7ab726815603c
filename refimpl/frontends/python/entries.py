"""The function that a call of compiled code goes through: guards, the program, and its results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from refimpl.errors import InputError
from refimpl.frontends.numpy.traps import errstate, has_traps
from refimpl.frontends.python.inputs import Guarded, Input
from refimpl.frontends.python.layouts import layout_of
from refimpl.frontends.python.results import Results
from refimpl.frontends.python.target import Run, Target
from refimpl.frontends.python.work import work_saved
from refimpl.ir.dims import Symbol, as_atom
from refimpl.ir.graph import Graph
from refimpl.ir.op import Check
from refimpl.ops.custom import definitions_in
from refimpl.ops.precision import settings
from refimpl.schemas.registry import DEFINITIONS

#: Takes the values of a site. Gives the result, `MISS` if a guard fails, or another `Refusal`.
Entry = Callable[[tuple[Any, ...]], Any]


@dataclass(eq=False)
class Refusal:
    """Nothing has been done, and Python is to run the code."""

    #: Empty if it is not worth telling the user.
    cause: str
    #: The statement that could not be traced. If there is one, the others may still be compiled.
    position: int | None = None
    #: What a program raised, if that is the cause.
    error: InputError | None = None
    #: How often the code has been split in vain, or None once that has reached compiled code.
    vain_runs: int | None = 0


MISS = Refusal("a guard failed")

_TEMPLATE = """\
def entry(values):
    try:
        ({values}) = values
        if errstate(None) is not calm and has_traps(errstate(None)): return MISS
        if settings() is not precision and settings() != precision: return MISS
        {guards}
    except Exception:
        return MISS
    try:
        run = find(({inputs})) or admit({inputs})
        if run is None: return MISS
        results = run({taken})
    except InputError as error:
        return failure(error)
    {results}
    return {result}
"""


def write_entry(
    reader: Guarded,
    results: Results,
    graph: Graph,
    program: Run | None,
    count: int,
    least_work: int | None,
) -> Entry:
    """`count` is the number of the site's values, whose variables are a0, a1 and so on."""
    constant = reader.guards.constant
    for name, definition in definitions_in(graph).items():
        reader.guards.require(
            f"{constant(DEFINITIONS)}[{constant(name)}] is {constant(definition)}"
        )
    admission = _Admission(reader.inputs, graph, program or _nothing, reader.target, least_work)
    text = _TEMPLATE.format(
        values="".join(f"a{number}, " for number in range(count)),
        guards="\n        ".join(reader.guards.lines),
        inputs="".join(f"{operand.variable}, " for operand in reader.inputs),
        taken=", ".join(reader.inputs[position].variable for position in admission.taken),
        results="\n    ".join(results.lines),
        result=results.variable,
    )
    names = {"MISS": MISS, "InputError": InputError, "asarray": np.asarray, "failure": _failure}
    names |= {"has_traps": has_traps, "errstate": errstate, "calm": errstate(None)}
    names |= {"settings": settings.get, "precision": settings.get()}
    names |= {"find": admission.cache.find, "admit": admission, **reader.guards.constants}
    exec(compile(text, "<guards>", "exec"), names)
    entry: Entry = names.pop("entry")  # type: ignore[assignment]
    return entry


def _nothing(*_: Any) -> tuple[()]:
    return ()


def _failure(error: InputError) -> Refusal:
    """A program that raises has written nothing, so Python can find out what NumPy does."""
    return Refusal(f"its program raised {type(error).__name__}: {error}", error=error)


class _Admission:
    """The guards on the inputs. The dispatch cache remembers the verdict for their types."""

    def __init__(
        self,
        inputs: list[Input],
        graph: Graph,
        program: Run,
        target: Target,
        least_work: int | None,
    ) -> None:
        self._inputs, self._program, self._target = inputs, program, target
        self._checks = [node.op for node in graph.walk() if isinstance(node.op, Check)]
        #: A graph that paid at the sizes of its trace may not at smaller ones.
        self._pays = lru_cache(
            lambda sizes: not least_work or work_saved(graph, dict(sizes)) > least_work
        )
        read = {value.name for value in graph.inputs}  # passes keep the names, not the values
        #: The positions of the inputs that the program takes.
        self.taken = [
            position for position, operand in enumerate(inputs) if operand.value.name in read
        ]
        self.cache = target.dispatch_cache()

    def __call__(self, *given: Any) -> Run | None:
        sizes: dict[Symbol, int] = {}
        if not all(self._fits(*pair, sizes) for pair in zip(self._inputs, given, strict=True)):
            return None
        arrays = [id(it) for it in given if type(it) is not float]
        if len(set(arrays)) < len(arrays):
            return None
        if sizes and any(check.with_sizes(sizes).verdict() is False for check in self._checks):
            return None
        if not self._pays(tuple(sizes.items())):
            return None
        self.cache.remember(given, self._program, [given[position] for position in self.taken])
        return self._program

    def _fits(self, expected: Input, given: Any, sizes: dict[Symbol, int]) -> bool:
        if type(given) is not expected.kind:
            return False
        if type(given) is float:
            return True
        wanted = expected.value.type
        array: Any = given if isinstance(given, np.ndarray) else self._target.outline("", given)
        if array is None or array.dtype != wanted.dtype or array.ndim != wanted.rank:
            return False
        for dim, size in zip(wanted.shape, array.shape, strict=True):
            if isinstance(symbol := as_atom(dim), Symbol):
                dim = sizes.setdefault(symbol, max(size, 2))
            if dim != size:
                return False
        return layout_of(array, is_exact=array is not given) == expected.layout
