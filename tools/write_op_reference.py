"""Write docs/ops.md from the op records. Run it from the repository's root."""

import inspect
import textwrap
from pathlib import Path
from typing import Any

from refimpl.frontends.numpy import complex_ufuncs, special
from refimpl.frontends.numpy.tracer import COMPLEX_FUNCTIONS, FUNCTIONS
from refimpl.frontends.numpy.ufuncs import RULES
from refimpl.frontends.onnx.converters import CONVERTERS
from refimpl.frontends.torch.converters import CONVERTERS as TORCH_CONVERTERS
from refimpl.ir.op import OPS


def names(title: str, found: set[str]) -> str:
    return f"## {title}\n\n" + textwrap.fill(", ".join(f"`{it}`" for it in sorted(found)), 100)


def numpy_name(function: Any) -> str:
    module = getattr(function, "__module__", "").removeprefix("numpy.")
    return f"{module}.{function.__name__}" if module in ("linalg", "fft") else function.__name__


def op_reference() -> str:
    rows = ["| Op | Accuracy | Meaning |", "|---|---|---|"]
    for name, record in sorted(OPS.items()):
        if record.__module__.startswith("refimpl."):
            attributes = ", ".join(getattr(record, "__match_args__", ()))
            default = "composite" if hasattr(record, "decompose") else ""
            accuracy = record.accuracy.value if record.accuracy else default
            meaning = " ".join(inspect.cleandoc(record.__doc__ or "").split()).replace("|", "\\|")
            rows.append(f"| `{name}({attributes})` | {accuracy} | {meaning} |")
    functions = {numpy_name(it) for it in FUNCTIONS if not isinstance(it, tuple)}
    on_complex = {numpy_name(it) for it in COMPLEX_FUNCTIONS if it in FUNCTIONS and callable(it)}
    on_complex |= {it.__name__ for it in complex_ufuncs.RULES}
    sections = [
        "# Ops\n\nWritten by `tools/write_op_reference.py`. Attributes are in brackets, and the "
        "accuracy classes\nare those of the [numeric contract](numeric-contract.md).",
        "\n".join(rows),
        names("NumPy ufuncs that trace", {it.__name__ for it in RULES}),
        names("NumPy functions that trace", functions),
        names("Those that trace for complex numbers", on_complex),
        names("Ufuncs of `scipy.special` that trace", set(special.RULES)),
        names("ONNX ops that load", set(CONVERTERS)),
        names("PyTorch ops that are read, after decomposition", set(TORCH_CONVERTERS)),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    Path("docs/ops.md").write_text(op_reference(), encoding="utf-8")
