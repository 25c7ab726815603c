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
from refimpl.frontends.numpy.control import cond, scan, while_loop
from refimpl.frontends.numpy.randomness import random_bits, random_normal, random_uniform
from refimpl.frontends.numpy.tracing import trace
from refimpl.interpreter.executor import Interpreter, run
from refimpl.ir.graph import Graph
from refimpl.ir.parser import parse
from refimpl.ir.types import TensorType
from refimpl.loading import from_onnx, load
from refimpl.passes.folding import ConstantFolder, constant_fold, replace_node_with_constant
from refimpl.passes.freezing import freeze
from refimpl.passes.splitting import constant_graph_tag, split_constants
from refimpl.saving import save, to_onnx

__all__ = [
    "BadIndexError",
    "ConstantFolder",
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
    "cond",
    "constant_fold",
    "constant_graph_tag",
    "freeze",
    "from_onnx",
    "load",
    "parse",
    "random_bits",
    "random_normal",
    "random_uniform",
    "replace_node_with_constant",
    "run",
    "save",
    "scan",
    "split_constants",
    "to_onnx",
    "trace",
    "while_loop",
]
