"""Run ONNX's own node tests: python -m tests.conformance.onnx_nodes [--backend fastpath]."""

import argparse
import re
import warnings
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import refimpl

LISTS = {
    "reference": Path(__file__).with_name("onnx_nodes_not_passing.txt"),
    "fastpath": Path(__file__).with_name("onnx_nodes_not_passing_on_fastpath.txt"),
}
WRONG_VALUES = "the values differ"
#: Why the values of some cases differ. These cases still count as failures.
EXPLANATIONS = {
    "averagepool_3d.*pad_is_1_ceil": "it counts the overhang of ceil mode; ONNX Runtime does not",
    "dft_inverse": "it expects a rounding error of 2e-7 where the answer is 0",
    "bernoulli|training_dropout": "it expects the numbers of NumPy's own generator",
    "logsoftmax_small_log_probability.*expanded": (
        "the expanded graph rounds 1 + tiny to 1, in onnx.reference too"
    ),
    "attention_4d_causal_fp16": "it expects a Softmax that rounds to float16 at every step",
}


@cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases()


def compare(actual, expected, case):
    """As ONNX's runner does: the same structure, dtype and shape, and the case's tolerances."""
    if isinstance(expected, onnx.TensorProto):
        expected = onnx.numpy_helper.to_array(expected)
    if expected is None or actual is None:
        assert actual is expected, "an optional differs"
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple), "a result is not a sequence"
        assert len(actual) == len(expected), "the number of results differs"
        for pair in zip(actual, expected, strict=True):
            compare(*pair, case)
    else:
        expected, rtol = np.asarray(expected), case.rtol
        assert actual.dtype == expected.dtype, f"it gives {actual.dtype}, not {expected.dtype}"
        assert actual.shape == expected.shape, f"it gives {actual.shape}, not {expected.shape}"
        if expected.dtype.name == "bfloat16":
            rtol = max(rtol, 2**-6)  # the runner's own allowance: two units in the last place
        if expected.dtype.type.__module__ == "ml_dtypes":
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        with np.errstate(all="ignore"):
            assert np.allclose(actual, expected, rtol, case.atol, equal_nan=True), WRONG_VALUES


def reason_for(case, prepare):
    """Why the case does not pass, in one line, or None if it does."""
    try:
        prepared = prepare(case.model)
        for inputs, expected in case.data_sets:
            compare(prepared.run(list(inputs)), list(expected), case)
    except refimpl.TruefoldError as error:
        return "refused: " + re.sub(r", at .*| \(\d+\)", "", str(error).splitlines()[0])
    except AssertionError as error:
        problem = str(error).partition("\n")[0]
        causes = (cause for name, cause in EXPLANATIONS.items() if re.search(name, case.name))
        return ": ".join(["wrong", problem, *(causes if problem == WRONG_VALUES else ())])
    except Exception as error:
        return f"crashed: {type(error).__name__}: " + str(error).partition("\n")[0]
    return None


def failures(cases, backend):
    prepare = partial(refimpl.onnx_backend.prepare, backend=backend)
    return {case.name: reason for case in cases if (reason := reason_for(case, prepare))}


def listed(backend):
    """The committed failures. The fast path's list holds only what the interpreter's does not."""
    found = {}
    for path in dict.fromkeys([LISTS["reference"], LISTS[backend]]):
        lines = path.read_text(encoding="utf-8").splitlines()
        found |= dict(line.split(": ", 1) for line in lines if not line.startswith("#"))
    return found


def rewrite_list(found, backend):
    shared = {} if backend == "reference" else listed("reference")
    lines = [f"# Written by: python -m {__spec__.name} --backend {backend} --rewrite"]
    lines += [f"{name}: {it}" for name, it in sorted(found.items()) if shared.get(name) != it]
    LISTS[backend].write_text("\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=LISTS, default="reference")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", metavar="PATTERN", default="", help="a regex to find in names")
    choice.add_argument("--rewrite", action="store_true", help="rewrite the list of failures")
    options = parser.parse_args()
    cases = [case for case in all_cases() if re.search(options.only, case.name)]
    found, by_reason = failures(cases, options.backend), defaultdict(list)
    for name, reason in found.items():
        by_reason[reason].append(name.removeprefix("test_"))
    for reason, names in sorted(by_reason.items(), key=lambda it: -len(it[1])):
        shown = names[:3] if reason.startswith("refused") else names
        print(f"{len(names):4} {reason}\n       {', '.join(shown)}{', ...' * (shown != names)}")
    print(f"{len(cases) - len(found)} of {len(cases)} pass on {options.backend}")
    if options.rewrite:
        rewrite_list(found, options.backend)


if __name__ == "__main__":
    main()
