"""Running an ONNX model as it is, in whichever runtime is installed and has its ops."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from refimpl.backends.onnx.model import is_too_large, write_with_data_beside
from refimpl.backends.onnx.pieces import copied
from refimpl.debugging.names import printable
from refimpl.errors import InputError, UnsupportedError
from refimpl.frontends.onnx.specialising import PreparedModel
from refimpl.interpreter.backend import find_backend
from refimpl.ir.types import Array

#: From inputs by name to the outputs in order. A sequence is a list, and an empty optional None.
Run = Callable[[Mapping[str, Array]], list[Any]]


class Runtime(NamedTuple):
    name: str
    load: Callable[[onnx.ModelProto], Callable[[Mapping[str, Array]], Any]]

    def open(self, model: onnx.ModelProto) -> Run:
        """It raises `UnsupportedError` for the model, and the result `InputError` for inputs."""
        with self._refusing(UnsupportedError):
            call = self.load(model)

        def run(inputs: Mapping[str, Array]) -> list[Any]:
            with self._refusing(InputError), np.errstate(all="ignore"):
                return list(call(inputs))

        return run

    @contextmanager
    def _refusing(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # other runtimes' errors have no base of their own
            cause = printable(" ".join(str(error).split()))
            # The interpreter reads some models only once it has their inputs.
            kind = UnsupportedError if isinstance(error, UnsupportedError) else kind
            raise kind(f"{self.name}: {cause}") from None


def _in_onnx_runtime(model: onnx.ModelProto, optimised: bool = False) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if is_too_large(model):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            write_with_data_beside(copied(model), path := Path(folder, "model.onnx"))
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    else:
        data = model.SerializeToString()
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, dict(inputs))


def _in_onnx_reference(model: onnx.ModelProto) -> Callable[..., Any]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return lambda inputs: evaluator.run(None, dict(inputs))


#: Without its optimisations, so that each node is computed alike in any model that has it.
ONNX_RUNTIME = Runtime("ONNX Runtime", _in_onnx_runtime)
OPTIMISING_ONNX_RUNTIME = Runtime("ONNX Runtime", lambda model: _in_onnx_runtime(model, True))
INTERPRETER = Runtime(
    "the interpreter", lambda model: PreparedModel(model, find_backend("reference")).run
)
ONNX_REFERENCE = Runtime("onnx.reference", _in_onnx_reference)
