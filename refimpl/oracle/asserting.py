"""The oracle as an assertion."""

from typing import Any

from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import merge_named
from refimpl.oracle.checking import examine, require_evidence
from refimpl.oracle.report import CheckError, Report
from refimpl.oracle.specifications import read_specification


def assert_correct(
    specification: Any,
    candidate: Any,
    /,
    *arrays: Any,
    contract: Contract | None = None,
    by_kernel: bool = False,
    allow_undecided: bool = False,
    inputs: Any = None,
    **named: Any,
) -> Report:
    """`refimpl.check`, which raises an AssertionError unless the verdict is a pass.

    The specification is a graph, a model's path, a torch module or a function: PyTorch code if it
    is given torch tensors, and NumPy code otherwise. Other arguments reach it, and the candidate,
    as they are.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    graph, call = read_specification(specification, candidate, arrays, merge_named(inputs, named))
    report = require_evidence(examine(graph, candidate, call, contract, by_kernel))
    if report.failed:
        raise CheckError(report)
    if not report and not allow_undecided:
        error = CheckError(report)
        error.add_note("Try other inputs or by_kernel=True, or pass allow_undecided=True.")
        raise error
    return report
