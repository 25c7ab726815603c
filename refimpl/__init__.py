"""truefold's reference: graphs, and the interpreter that defines them. It needs NumPy alone."""

from refimpl.errors import (
    BadIndexError,
    GraphError,
    InputError,
    LoadError,
    MissingExtraError,
    TraceError,
    TruefoldError,
    UnsupportedError,
)
from refimpl.frontends.numpy.tracing import trace
from refimpl.interpreter.executor import Interpreter, run
from refimpl.ir.graph import Graph
from refimpl.ir.parser import parse
from refimpl.ir.types import TensorType
from refimpl.loading import from_onnx, load
from refimpl.passes.folding import constant_fold
from refimpl.passes.freezing import freeze

__all__ = [
    "BadIndexError",
    "Graph",
    "GraphError",
    "InputError",
    "Interpreter",
    "LoadError",
    "MissingExtraError",
    "TensorType",
    "TraceError",
    "TruefoldError",
    "UnsupportedError",
    "constant_fold",
    "freeze",
    "from_onnx",
    "load",
    "parse",
    "run",
    "trace",
]
