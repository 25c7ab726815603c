"""Holding an op's reference to its schema, and each of its kernels to both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refimpl.custom.calling import OneCall
from refimpl.errors import TruefoldError
from refimpl.frontends.numpy.tracing import trace
from refimpl.interpreter.backend import find_backend
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array
from refimpl.oracle.checking import call_of, examine
from refimpl.passes.custom_kernels import dtypes_of
from refimpl.schemas.registry import Registration, definition_of, favouring
from refimpl.schemas.values import items_of


@dataclass(frozen=True, repr=False)
class OpReport:
    name: str
    #: For the reference and for each kernel that fits the call, what is wrong with it.
    problems: dict[str, list[str]] = field(default_factory=dict)
    #: Why some of those could not be judged.
    undecided: dict[str, str] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        return "wrong" if any(self.problems.values()) else "undecided" if self.undecided else "pass"

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        lines = (
            f"  {part}: {'; '.join(found) or self.undecided.get(part, 'pass')}"
            for part, found in self.problems.items()
        )
        return "\n".join([f"{self.name}: {self.verdict}", *lines])

    __repr__ = __str__


class _UndecidedError(Exception):
    pass


def check_call(one: OneCall) -> OpReport:
    report = OpReport(one.call.title)
    _gather(report, "the reference", _reference_problems(one))
    if report:  # kernels have nothing else to be compared with
        dtypes = dtypes_of(one.node, one.call)
        for it in definition_of(one.call.signature).registrations:
            if it.accepts(backend := it.backend or "fastpath", dtypes):
                _gather(
                    report, f"the {it.kernel.kind} for {it}", _kernel_problems(one, it, backend)
                )
    return report


def _gather(report: OpReport, part: str, problems: Iterator[str]) -> None:
    report.problems[part] = []
    try:
        report.problems[part].extend(problems)
    except _UndecidedError as error:
        report.undecided[part] = f"undecided: {error}"
    except TruefoldError as error:
        report.problems[part].append(str(error))


def _reference_problems(one: OneCall) -> Iterator[str]:
    call, arrays = one.call, [np.array(array) for array in one.arrays]
    returned = call.run_reference(arrays)
    yield from _undeclared_writes(one, arrays, allowed=call.written)
    fresh = call.fresh_arrays(returned)
    for number, result in enumerate(fresh):
        others = [*_names(one), *(f"result {earlier}" for earlier in range(number))]
        for name, other in zip(others, [*arrays, *fresh], strict=False):
            if np.shares_memory(result, other):
                yield f"result {number} shares memory with {name}, but no alias says so"
    again = [np.array(array) for array in one.arrays]
    first = [array.tobytes() for array in (*fresh, *arrays)]
    if first != [
        array.tobytes() for array in (*call.fresh_arrays(call.run_reference(again)), *again)
    ]:
        yield "a second call gives other results, so calls cannot be folded or merged"


def _kernel_problems(one: OneCall, kernel: Registration, backend: str) -> Iterator[str]:
    try:
        compiler = find_backend(backend)
    except TruefoldError as error:
        raise _UndecidedError(error) from None
    with favouring(kernel):
        program = compiler.compile(one.graph)
    arrays = [np.array(array, order="C") for array in one.arrays]
    results = program(*arrays)
    yield from _undeclared_writes(one, arrays, allowed=())
    report = examine(one.graph, results, call_of(one.graph, one.arrays), blame=False)
    if report.failed and (steps := _traced_reference(one)):
        # Seen whole, the op has the bound of one function. Its steps may allow more, as a sum does.
        report = examine(steps, results, call_of(steps, one.arrays), blame=False)
    if report.verdict == "undecided":
        raise _UndecidedError(report.reason)
    if report.failed:
        yield f"it differs from the reference: {report.worst or report.reason}"


def _traced_reference(one: OneCall) -> Graph | None:
    """A graph with the node's inputs and results, if the reference can be traced."""
    call = one.call

    def results(*given: Any) -> tuple[Any, ...]:
        arrays = [array.copy() for array in given]
        fresh = call.fresh_in(call.run_reference(arrays))
        return *fresh, *(arrays[at] for at in call.written)

    try:
        return trace(results, *one.arrays)
    except TruefoldError:
        return None


def _undeclared_writes(
    one: OneCall, after: Sequence[Array], allowed: Sequence[int]
) -> Iterator[str]:
    for at, (name, before) in enumerate(zip(_names(one), one.arrays, strict=True)):
        if at not in allowed and before.tobytes() != after[at].tobytes():
            yield f"it writes to {name}, which the schema does not declare"


def _names(one: OneCall) -> list[str]:
    """For each operand, the argument that it is, or is in."""
    values: list[Any] = one.call.values(one.arrays)
    pairs = zip(one.call.signature.arguments, values, strict=True)
    return [
        repr(parameter.name)
        for parameter, value in pairs
        if parameter.is_tensor
        for _ in items_of(value)
    ]
