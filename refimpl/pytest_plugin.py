"""The pytest plugin: a seed for `refimpl.stress`, and the reports at the end of the run.

pytest imports it for everyone who has truefold, so it imports neither NumPy nor the oracle.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from refimpl.errors import InputError, TruefoldError
from refimpl.stressing import session

if TYPE_CHECKING:
    from refimpl.oracle.report import Report

#: A test's reports travel as sections of pytest's own, which xdist carries between processes.
_SECTION = "truefold"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("truefold")
    group.addoption("--truefold-seed", type=int, metavar="N", help="the seed of refimpl.stress (0)")
    group.addoption("--truefold-reports", action="store_true", help="show passing reports too")
    group.addoption(
        "--truefold-save", metavar="FOLDER", help="write a test for each failure of refimpl.stress"
    )


def pytest_configure(config: pytest.Config) -> None:
    if (seed := config.getoption("truefold_seed")) is None:
        return
    if seed < 0:
        raise pytest.UsageError(f"--truefold-seed must be a whole number from 0 up, not {seed}")
    before, session.seed = session.seed, seed
    config.add_cleanup(lambda: setattr(session, "seed", before))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    reports: list[Report] = []
    session.listeners.append(reports.append)
    try:
        return (yield)
    except TruefoldError as error:
        # A `CheckError` is heard of only here, so one that the test expects is never shown.
        reports += [error.report] if hasattr(error, "report") else []
        raise
    finally:
        session.listeners.remove(reports.append)
        for number, report in enumerate(reports):
            item.add_report_section("call", _SECTION, f"{report}{_saved(item, number, report)}")


def _saved(item: pytest.Item, number: int, report: Any) -> str:
    """Write the test of a failure if that was asked for, and say what came of it."""
    folder = item.config.getoption("truefold_save")
    if folder is None or not (report.failed and hasattr(report, "save")):
        return ""
    name = re.sub(r"\W+", "_", item.name.removeprefix("test_"))[:60]
    digest = hashlib.sha256(f"{item.nodeid} {number}".encode()).hexdigest()[:8]
    path = Path(item.config.invocation_params.dir, folder, f"test_{name}_{digest}.py")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        report.save(path)
    except (InputError, OSError) as error:
        return f"\nNo test was written: {error}"
    return f"\nIts test is {path}"


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    outcomes = (it for listed in terminalreporter.stats.values() for it in listed)
    shown = [
        (outcome.nodeid, text)
        for outcome in outcomes
        if isinstance(outcome, pytest.TestReport) and outcome.when == "call"
        for _, text in outcome.get_sections(f"Captured {_SECTION} ")
    ]
    if not shown:
        return
    terminalreporter.section(_SECTION)
    verdicts = Counter[str]()
    for test, text in sorted(shown, key=lambda pair: pair[0]):
        verdicts[verdict := re.split(r"\W", text, maxsplit=1)[0]] += 1
        if verdict != "pass" or config.getoption("truefold_reports"):
            terminalreporter.line(f"{test}\n{text}\n")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    terminalreporter.line(f"reports: {counts}, with --truefold-seed={session.seed}")
