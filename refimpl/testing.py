"""For pytest and unittest: asserting that an answer is right, and running under each precision."""

import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from refimpl.errors import InputError
from refimpl.frontends.numpy.tracing import trace
from refimpl.interpreter.backend import find_backend
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import Executor, merge_named
from refimpl.ir.types import Array
from refimpl.ops.precision import fp32_precision, precision, settings
from refimpl.ops.rounding import FORMATS
from refimpl.oracle.checking import examine, require_evidence
from refimpl.oracle.gradients import requested, require_flag, with_gradients
from refimpl.oracle.report import CheckError, Report
from refimpl.oracle.specifications import read_specification
from refimpl.stressing import session

__all__ = [
    "Mode",
    "assert_correct",
    "bf32_is_not_fp32",
    "bf32_on",
    "current_mode",
    "reduced_f32_off",
    "reduced_f32_on_and_off",
    "tf32_is_not_fp32",
    "tf32_on",
]

_TOLERANCES = {"ieee": 1e-5, "bf16": 1e-2, "tf32": 1e-5}
_tolerances: ContextVar[dict[str, float]] = ContextVar("tolerances")
_PARAMETER = "precision_mode"


def assert_correct(
    specification: Any,
    candidate: Any,
    /,
    *arrays: Any,
    contract: Contract | None = None,
    by_kernel: bool = False,
    gradients: bool = False,
    allow_undecided: bool = False,
    inputs: Any = None,
    **named: Any,
) -> Report:
    """`refimpl.check`, which raises an AssertionError unless the verdict is a pass.

    The specification is a graph, a model's path, a torch module or a function: PyTorch code if it
    is given torch tensors, and NumPy code otherwise. Other arguments reach it, and the candidate,
    as they are. With `gradients`, the backward pass of a PyTorch or JAX kernel is checked too.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    require_flag(gradients)
    graph, call = read_specification(specification, candidate, arrays, merge_named(inputs, named))
    report = examine(graph, candidate, call, contract, by_kernel)
    if gradients:
        varying, owners = requested(call), (specification, candidate)
        report = with_gradients(
            report,
            graph,
            candidate,
            call,
            contract,
            varying=varying,
            owners=owners,
            by_kernel=by_kernel,
        )
    if require_evidence(report).failed:
        raise CheckError(report)
    if not report and not allow_undecided:
        error = CheckError(report)
        has_steps = isinstance(candidate, str | Executor) or not callable(candidate)
        or_by_kernel = " or by_kernel=True" if has_steps and not by_kernel else ""
        error.add_note(f"Try other inputs{or_by_kernel}, or pass allow_undecided=True.")
        raise error
    session.publish(report)
    return report


class Mode(NamedTuple):
    name: str
    #: A floor on a test's absolute tolerance. No fixed number fits all sizes: prefer `bound`.
    tolerance: float
    rounding: str = "even"

    def bound(self, a: Any, b: Any) -> Array:
        """How far each element of `a @ b` may be from the exact product, if nothing underflows."""
        a, b = np.abs(np.asarray(a, np.float64)), np.abs(np.asarray(b, np.float64))
        unit = (
            0.0
            if self.name == "ieee"
            else 2.0 ** -(FORMATS[self.name] + (self.rounding != "truncate"))
        )
        return (2 * unit + unit**2 + a.shape[-1] * 2.0**-24) * (a @ b)


def current_mode() -> Mode:
    """The mode of a matmul here."""
    name = fp32_precision("matmul")
    return Mode(name, _tolerances.get(_TOLERANCES)[name], settings.get().get("rounding", "even"))


@contextmanager
def _mode(name: str, tolerance: float, test: Any) -> Iterator[None]:
    token = _tolerances.set({**_tolerances.get(_TOLERANCES), name: tolerance})
    attributes = {} if test is None else vars(test)
    before = {key: attributes[key] for key in attributes.keys() & {"precision"}}
    attributes["precision"] = tolerance
    try:
        with precision(matmul=name, conv=name):
            yield
    finally:
        _tolerances.reset(token)
        attributes.pop("precision", None)
        attributes.update(before)


def reduced_f32_off(test: Any = None) -> AbstractContextManager[None]:
    """A scope of full float32. A test case that is given gets the tolerance as `precision`."""
    return _mode("ieee", _TOLERANCES["ieee"], test)


def bf32_on(
    test: Any = None, bf32_precision: float = _TOLERANCES["bf16"]
) -> AbstractContextManager[None]:
    """A scope in which float32 products take bfloat16 operands."""
    return _mode("bf16", bf32_precision, test)


def tf32_on(
    test: Any = None, tf32_precision: float = _TOLERANCES["tf32"]
) -> AbstractContextManager[None]:
    """A scope in which float32 products take tf32 operands."""
    return _mode("tf32", tf32_precision, test)


def bf32_is_not_fp32(backend: Any = "reference") -> bool:
    """Whether the bf16 mode changes a matmul on this backend, or on the one of this name."""
    return _changes_a_matmul("bf16", backend)


def tf32_is_not_fp32(backend: Any = "reference") -> bool:
    """Whether the tf32 mode changes a matmul on this backend, or on the one of this name."""
    return _changes_a_matmul("tf32", backend)


def _changes_a_matmul(mode: str, backend: Any) -> bool:
    backend = find_backend(backend) if isinstance(backend, str) else backend
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    products = []
    for name in "ieee", mode:
        with precision(matmul=name):
            products.append(backend.compile(trace(np.matmul, a, b))(a, b))
    return not np.array_equal(*products)


def reduced_f32_on_and_off(
    bf32_precision: float = _TOLERANCES["bf16"], tf32_precision: float = _TOLERANCES["tf32"]
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Runs a test as ieee, bf16 and tf32: as cases under pytest, and subtests under unittest.

    A test whose `dtype` argument is not float32 runs once, with the settings untouched.
    """
    if callable(bf32_precision):
        raise InputError("write @reduced_f32_on_and_off(), with brackets")
    tolerances = {**_TOLERANCES, "bf16": bf32_precision, "tf32": tf32_precision}

    def decorate(test: Callable[..., Any]) -> Callable[..., None]:
        if inspect.iscoroutinefunction(test):
            raise InputError(f"{test.__name__} is async. Call asyncio.run in a plain test")
        signature = inspect.signature(test)

        @functools.wraps(test)
        def in_modes(*args: Any, **kwargs: Any) -> None:
            chosen = kwargs.pop(_PARAMETER, None)
            dtype = signature.bind(*args, **kwargs).arguments.get("dtype", np.float32)
            if "float32" not in (str(dtype).removeprefix("torch."), getattr(dtype, "__name__", "")):
                if chosen not in (None, "ieee"):
                    raise unittest.SkipTest(f"{chosen} changes only float32")
                return test(*args, **kwargs)
            case = args[0] if args and isinstance(args[0], unittest.TestCase) else None
            for name in [chosen] if chosen else tolerances:
                with (
                    case.subTest(mode=name) if case else nullcontext(),
                    _mode(name, tolerances[name], case),
                ):
                    test(*args, **kwargs)
            return None

        if "pytest" not in sys.modules:
            return in_modes
        extra = inspect.Parameter(_PARAMETER, inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted(
            [*signature.parameters.values(), extra], key=lambda parameter: parameter.kind
        )
        vars(in_modes)["__signature__"] = signature.replace(parameters=parameters)
        return sys.modules["pytest"].mark.parametrize(_PARAMETER, list(tolerances))(in_modes)

    return decorate
