"""What the backends that translate a graph for another system share."""

import base64
import inspect
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from refimpl.errors import TruefoldError
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.interpreter.executor import Executor
from refimpl.ir.graph import Graph
from refimpl.ir.literals import to_portable, to_words
from refimpl.ir.op import Check
from refimpl.ir.types import DTYPE_NAMES, Array, DType, Sizes

_LINE_WIDTH = 96


class Foreign(Executor):
    """A callable graph whose results come from `run`, which takes an array for each input.

    `run` returns a list of the outputs and then the updates, and is given copies.
    """

    contract = Contract()

    def __init__(self, graph: Graph, run: Callable[..., Sequence[Any]]) -> None:
        super().__init__(graph)
        self._run_elsewhere = run
        self._checks = [node.op for node in graph.nodes if isinstance(node.op, Check)]

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        for check in self._checks:
            if all(symbol in sizes for symbol in check.symbols()):
                check.enforce(sizes)
        try:
            results = self._run_elsewhere(*(np.array(array, order="C") for array in arrays))
        except TruefoldError:
            raise
        except Exception:
            evaluate_graph(self.graph, arrays, sizes)  # if the input is to blame, this says how
            raise
        return [np.array(result, order="C") for result in results]


def imports_for(dtypes: Iterable[DType]) -> str:
    """The imports that `array_source` and `bytes_source` need, for arrays of these dtypes."""
    is_plain = all(dtype in DTYPE_NAMES for dtype in dtypes)
    extra = "" if is_plain else "import ml_dtypes  # teaches NumPy the names of more dtypes\n"
    return f"from base64 import b64decode\nfrom math import inf, nan\n\n{extra}import numpy as np"


def array_source(array: Array) -> str:
    """A Python expression for an array with the same bits: its elements, if they are few."""
    words, name = to_words(array), array.dtype.name
    if words is None:
        stored = to_portable(array)
        flat = f'np.frombuffer({bytes_source(stored.tobytes())}, "{stored.dtype.str}")'
        flat += ".copy()" if array.dtype in DTYPE_NAMES else f'.copy().view("{name}")'
        return f"{flat}.reshape({array.shape})"
    listed = ", ".join(map(str.title, words) if name == "bool" else map(_float_word, words))
    if array.ndim == 0:
        return f'np.array({listed}, "{name}")'
    if len(listed) > _LINE_WIDTH // 2:
        listed = "\n" + textwrap.indent(textwrap.fill(listed, _LINE_WIDTH), "    ") + "\n"
    flat = f'np.array([{listed}], "{name}")'
    return f"{flat}.reshape{array.shape}" if array.ndim > 1 else flat


def _float_word(word: str) -> str:
    return "-0.0" if word == "-0" else word  # as bfloat16 prints it, which Python reads as 0


def bytes_source(data: bytes) -> str:
    text = base64.b64encode(data).decode()
    lines = (text[start : start + _LINE_WIDTH] for start in range(0, len(text), _LINE_WIDTH))
    return "b64decode(\n" + "".join(f'    "{line}"\n' for line in lines) + ")"


def comment(text: str) -> str:
    """`text` as comment lines. Whatever it holds, none of it can become code."""
    lines = ("".join(it if it.isprintable() else "?" for it in line) for line in text.splitlines())
    return "\n".join(f"# {line}".rstrip() for line in lines)


def definitions(*functions: Callable[..., Any]) -> str:
    """The source of these functions, so that a standalone file runs just what the backend did."""
    return "\n\n".join(map(inspect.getsource, functions)).rstrip()
