"""The two tasks that a worker is given: to try a seed, and to make a test of one that failed."""

import dataclasses
import re
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from refimpl.errors import InputError, UnsupportedError
from refimpl.fuzzing.children import borrowed
from refimpl.fuzzing.findings import Outcome
from refimpl.fuzzing.generation import Case, is_substantial, random_case
from refimpl.fuzzing.isolation import Child, ChildError
from refimpl.interpreter.backend import find_backend
from refimpl.ir.graph import Graph, Node
from refimpl.ir.types import Array, name_of
from refimpl.oracle.checking import LAYOUT_CAUSE, call_of, examine
from refimpl.oracle.report import Report
from refimpl.oracle.reproducing import is_alike
from refimpl.oracle.shrinking.search import DEFAULT_ATTEMPTS, shrink
from refimpl.oracle.standalone import Failure, write_test

#: The timeout for generating a graph, and other work that only a fault of ours could make endless.
_OWN_WORK_SECONDS = 1800
#: Compiled code is seldom unloaded, so a child is replaced before it grows large.
_MOST_CALLS = 3000
#: A crash costs a new process, and a hang costs the whole timeout.
_SHRINKING_ATTEMPTS = {"crash": 100, "hang": 30}
_WRONG_ANSWERS = ("suspect", "wrong")
_SYMPTOM_OF_KIND = {"special": "wrong NaN or infinity"}


@dataclass(frozen=True)
class Target:
    """All that a worker needs to know of a campaign."""

    campaign: str
    backend: str
    timeout: float
    nodes: tuple[int, int]
    dtypes: list[str]

    @property
    def checking_timeout(self) -> float:
        """A check runs the target many times, beside work of its own."""
        return max(20 * self.timeout, 120)


@dataclass(frozen=True)
class Reproduction:
    outcome: Outcome
    nodes: int
    title: str
    test: str


def try_seed(target: Target, seed: int) -> Outcome:
    with borrowed(target.campaign) as child:
        return _try(child, target, _case(child, target, seed))


def reproduce(target: Target, seed: int, seen: Outcome, shrinking: bool) -> Reproduction:
    with borrowed(target.campaign) as child:
        case = _case(child, target, seed)
        if shrinking:
            case, outcome = _shrunk(child, target, case, seen)
        else:  # any op may have caused a crash, so crashes group by symptom
            outcome = seen if seen.verdict in _WRONG_ANSWERS else _without_suspects(seen)
        test = child.call(_OWN_WORK_SECONDS, _test_source, target, case, outcome)
        ops = dict.fromkeys(node.op.name for node in case.graph.nodes if is_substantial(node))
        title = "_".join([outcome.verdict, *list(ops)[:3]])
        return Reproduction(outcome, len(case.graph.nodes), title, test)


def _shrunk(child: Child, target: Target, case: Case, seen: Outcome) -> tuple[Case, Outcome]:
    def end_to_end(case: Case) -> Report | None:
        with suppress(ChildError):
            load_backend(child, target)
            return child.call(target.checking_timeout, _report_if_any, target.backend, case)
        return None

    first = end_to_end(case) if seen.verdict in _WRONG_ANSWERS else None

    def still_fails(layout: str, graph: Graph, arrays: Sequence[Array]) -> bool:
        tried = Case(graph, list(arrays), layout)
        if first is None:
            return _try(child, target, tried, judging=False).symptom == seen.symptom
        report = end_to_end(tried)
        return report is not None and report.failed and is_alike(report, first)

    layouts = dict.fromkeys(["", case.layout])
    layout = next((it for it in layouts if still_fails(it, case.graph, case.arrays)), None)
    if layout is None:
        return case, _without_suspects(seen, ", which did not happen again")
    attempts = _SHRINKING_ATTEMPTS.get(seen.verdict, DEFAULT_ATTEMPTS)
    smaller = Case(*shrink(case.graph, case.arrays, partial(still_fails, layout), attempts), layout)
    final = _try(child, target, smaller)
    return (smaller, final) if final.symptom == seen.symptom else (case, seen)


def load_backend(child: Child, target: Target) -> None:
    try:
        child.call(_OWN_WORK_SECONDS, _load, target.backend)
    except ChildError as error:
        raise InputError(f"backend {target.backend!r} cannot be loaded: {error.cause}") from None


def _without_suspects(outcome: Outcome, remark: str = "") -> Outcome:
    return dataclasses.replace(outcome, symptom=outcome.symptom + remark, suspects=[])


def _case(child: Child, target: Target, seed: int) -> Case:
    return child.call(_OWN_WORK_SECONDS, random_case, seed, target.nodes, target.dtypes)


def _try(child: Child, target: Target, case: Case, judging: bool = True) -> Outcome:
    """The target first runs alone, so that neither our time nor our errors are held against it."""
    if child.calls > _MOST_CALLS:
        child.stop()
    load_backend(child, target)
    try:
        outcome = child.call(target.timeout, _run, target.backend, case)
        if outcome.verdict == "pass" and judging:
            return child.call(target.checking_timeout, _judge, target.backend, case)
        return outcome
    except ChildError as error:
        symptom, detail = f"{error.how} ({error.cause})", error.log[:4000]
        return Outcome(error.how, symptom, _suspects(case.graph.walk()), detail)


def _suspects(nodes: Iterable[Node]) -> list[str]:
    nodes = [node for node in nodes if node.inputs]
    chosen = list(filter(is_substantial, nodes)) or nodes
    return sorted({f"{node.op.title} {name_of(node.inputs[0].type.dtype)}" for node in chosen})


# The rest runs in the child.


def _load(backend: str) -> None:
    find_backend(backend)


def _call(backend: str, case: Case) -> None:
    find_backend(backend).compile(case.graph)(*case.arguments())


def _run(backend: str, case: Case) -> Outcome:
    try:
        _call(backend, case)
    except UnsupportedError as error:
        return Outcome("unsupported", _general_message(error))
    except Exception as error:
        return Outcome("error", _general_message(error), detail=traceback.format_exc()[-4000:])
    return Outcome("pass")


def _report(backend: str, case: Case, blame: bool) -> Report:
    return examine(case.graph, backend, call_of(case.graph, case.arguments()), blame=blame)


def _report_if_any(backend: str, case: Case) -> Report | None:
    with suppress(Exception):
        return _report(backend, case, blame=False)
    return None


def _report_with_blame(backend: str, case: Case) -> Report:
    with suppress(Exception):  # the target may choke on a piece that is cut out for it
        return _report(backend, case, blame=True)
    return _report(backend, case, blame=False)


def _judge(backend: str, case: Case) -> Outcome:
    try:
        report = _report_with_blame(backend, case)
    except Exception as error:
        detail, again = traceback.format_exc()[-4000:], _run(backend, case)
        is_ours = again.verdict != "error"  # the target may fail only from its second run on
        return Outcome("undecided", _general_message(error), detail=detail) if is_ours else again
    if not report.failed:
        return Outcome(report.verdict, detail="" if report else report.reason)
    if report.kind == "write":
        return Outcome(report.verdict, "a write to an input, or beside one", detail=str(report))
    if report.cause == LAYOUT_CAUSE:
        return Outcome(report.verdict, "wrong only on strided inputs", detail=str(report))
    nodes = report.culprit.nodes if report.culprit else case.graph.walk()
    symptom = _SYMPTOM_OF_KIND.get(report.kind, f"wrong {report.kind}")
    return Outcome(report.verdict, symptom, _suspects(nodes), str(report))


def _general_message(error: Exception) -> str:
    """An error without the names, sizes and addresses that belong to one graph."""
    text = " ".join(" ".join(str(error).splitlines()[:2]).split())
    text = re.sub(r"'[^']*'|\"[^\"]*\"|/\S*/\S+", "...", text)
    text = re.sub(r"0x[0-9a-f]+|-?\d+(\.\d+)?(e[-+]?\d+)?", "N", text)
    text = re.sub(r"(?<=[\[({])[N, ]*(?=[\])}])", "...", text)
    return f"{type(error).__name__}: {text[:400]}"


def _test_source(target: Target, case: Case, outcome: Outcome) -> str:
    failure: Failure = outcome.cause
    if outcome.verdict in _WRONG_ANSWERS:
        failure = _report_with_blame(target.backend, case)
    elif outcome.verdict == "error":
        try:
            _call(target.backend, case)
        except Exception as error:
            failure = error
    return write_test(
        case.graph, case.arrays, target.backend, failure, layout=case.layout, timeout=target.timeout
    )
