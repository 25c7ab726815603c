"""A failed trial as a test file. It holds the specification as a graph, and imports the kernel."""

import dataclasses
import functools
import pkgutil
import textwrap
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from refimpl.backends.foreign import array_source, comment, definitions, imports_for
from refimpl.errors import InputError
from refimpl.frontends.numpy.arguments import parts_of
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import Executor
from refimpl.ops.precision import stamp
from refimpl.oracle.gradients import requested
from refimpl.oracle.layouts import laid_out
from refimpl.oracle.tensors import is_tensor, is_torch_module, to_numpy
from refimpl.stressing import replay
from refimpl.stressing.subject import Arrays, Slot, Subject, Trial

#: Users keep these files, so it uses only public names.
_TEST = """# A failure found by refimpl.stress. Run this file with pytest or as a script.
#
{report}

from __future__ import annotations

from pkgutil import resolve_name
{imports}

import refimpl
from refimpl.testing import assert_correct

kernel = resolve_name({kernel!r})
SPECIFICATION = refimpl.parse(
{graph})


{definitions}


def run({names}):
    return kernel({arguments})


def test_the_kernel():
{body}


if __name__ == "__main__":
    test_the_kernel()
"""
_ASSERTION = "assert_correct(SPECIFICATION, {}, *inputs(){}, allow_undecided=True)"
_OF_EMPTY_RESULTS = """try:
    {}
except refimpl.InputError as error:  # empty results of the right shapes are right
    assert "nothing to compare" in str(error)"""


def write_test(subject: Subject, trial: Trial, report: str, kernel: str | None) -> str:
    if kernel is not None and not (isinstance(kernel, str) and ":" in kernel):
        raise InputError(f"the kernel is named as 'module:name', not as {kernel!r}")
    if not (kernel := kernel or _importable_name(subject.kernel)):
        raise InputError(
            f"a test cannot import {subject.kernel!r}. Define it at the top level of a module, "
            "and say where, as in save(path, kernel='module:name')"
        )
    variables = {name: f"x{at}" for at, name in enumerate(subject.call.inputs)}
    gradients = subject.has_gradients(trial)
    varying = requested(subject.call) if gradients else []
    makers, candidate = [_maker("inputs", subject, trial.arrays, trial.layouts, varying)], "run"
    wrapper = replay.with_strided_cotangents if trial.strided_cotangents else trial.repeat
    if trial.repeat:
        makers.append(_maker("other_inputs", subject, trial.others, {}))
        extra = f", {subject.written}" * (trial.repeat is replay.on_used_storage)
        candidate = f"{trial.repeat.__name__}(run, other_inputs{extra})"
    elif wrapper:
        candidate = f"{wrapper.__name__}(run)"
    used = (it for it in (replay.placed, replay.on_torch) if f"{it.__name__}(" in "".join(makers))
    helpers = [*[laid_out] * bool(trial.layouts), *used, *filter(None, [wrapper])]
    graph = str(stamp(subject.graph_for(trial, afresh=True))).splitlines(keepends=True)
    contract = f", contract={_contract(subject.contract)}" if subject.contract else ""
    body = _ASSERTION.format(candidate, contract + ", gradients=True" * gradients)
    body = _OF_EMPTY_RESULTS.format(body) if trial.family == "empty" else body
    return _TEST.format(
        report=comment(report),
        imports=imports_for(value.type.dtype for value in subject.graph.parameters),
        kernel=kernel,
        graph="".join(f"    {line!r}\n" for line in graph),
        definitions="\n\n\n".join(filter(None, [definitions(*helpers), *makers])),
        names=", ".join(variables.values()),
        arguments=_arguments(subject, variables),
        body=textwrap.indent(body, " " * 4),
    )


def _importable_name(thing: Any) -> str:
    with suppress(AttributeError, ImportError, ValueError):
        name = f"{thing.__module__}:{thing.__qualname__}"
        if not name.startswith("__main__:") and pkgutil.resolve_name(name) is thing:
            return name
    return ""


def _maker(
    function: str,
    subject: Subject,
    arrays: Arrays,
    layouts: Mapping[str, str],
    varying: Collection[int] = (),
) -> str:
    """A function that gives the inputs, of the types that the kernel gets."""
    sources = []
    for at, (name, example) in enumerate(subject.call.inputs.items()):
        if not is_tensor(example):
            sources.append(_expression(name, example, {}))
            continue
        slot, layout = Slot.of(example), layouts.get(name, "")
        if isinstance(subject.kernel, Executor):
            slot = dataclasses.replace(slot, library="numpy")
        elif is_torch_module(subject.kernel) and layout != "reversed":
            slot = dataclasses.replace(slot, library="torch")
        text = array_source(arrays[name] if name in arrays else np.array(to_numpy(example)))
        if layout or slot.order != tuple(sorted(slot.order)):
            text = f"placed({text}, {layout!r}, {slot.order})"
        if slot.library == "torch":
            text = f"on_torch({text}, {slot.device!r})" + ".requires_grad_()" * (at in varying)
        elif slot.library != "numpy":
            text = f"resolve_name({slot.library!r}).asarray({text})"
        sources.append(text)
    listed = textwrap.indent("".join(f"{text},\n" for text in sources), " " * 8)
    return f"def {function}():\n    return [\n{listed}    ]"


def _arguments(subject: Subject, variables: Mapping[str, str]) -> str:
    if isinstance(subject.kernel, Executor):
        return ", ".join(variables.values())
    call = subject.call
    texts = {name: _expression(name, it, variables) for name, it in call.arguments.items()}

    @functools.wraps(getattr(subject.kernel, "forward", subject.kernel), (), ())
    def written(*args: str, **kwargs: str) -> str:
        named = ", ".join(f"{name!r}: {text}" for name, text in kwargs.items())
        return ", ".join([*args, *[f"**{{{named}}}"] * bool(named)])

    return dataclasses.replace(call, arguments=texts).apply(written)


def _expression(name: str, item: Any, variables: Mapping[str, str]) -> str:
    """Source for an argument, or for the part of one that has this dotted name."""
    if name in variables:
        return variables[name]
    kind = type(item)
    if item is None or kind in (bool, int, float, str):
        return repr(item)
    if isinstance(item, np.generic):
        return f"{array_source(np.asarray(item))}[()]"
    if isinstance(item, np.dtype):
        return f"np.dtype({item.name!r})"
    if (kind.__module__, kind.__name__) == ("torch", "dtype"):
        return f"resolve_name({str(item)!r})"
    if importable := _importable_name(item):
        return f"resolve_name({importable!r})"
    parts = {
        _expression("", key, {}): _expression(f"{name}.{key}", part, variables)
        for key, part in (parts_of(item) or {}).items()
    }
    listed = "".join(f"{text}, " for text in parts.values())
    keyed = "{" + ", ".join(f"{key}: {text}" for key, text in parts.items()) + "}"
    if kind in (list, tuple):
        return f"[{listed}]" if kind is list else f"({listed})"
    if isinstance(item, dict):
        return keyed
    if (hasattr(kind, "_fields") or dataclasses.is_dataclass(kind)) and _importable_name(kind):
        return f"resolve_name({_importable_name(kind)!r})(**{keyed})"
    raise InputError(
        f"argument {name!r}, a {kind.__name__}, cannot be written in a test. "
        "Stress a function that supplies it itself"
    )


def _contract(contract: Contract) -> str:
    terms = {it.name: getattr(contract, it.name) for it in dataclasses.fields(contract)}
    if contract.accumulator is not None:
        terms["accumulator"] = np.dtype(contract.accumulator).name
    stated = (name for name, term in terms.items() if term != getattr(Contract(), name))
    return (
        f"refimpl.Contract({', '.join(f'{it}={_expression(it, terms[it], {})}' for it in stated)})"
    )
