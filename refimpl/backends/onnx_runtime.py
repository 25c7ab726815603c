"""ONNX Runtime on the CPU, with all its optimisations, as the backend `onnxruntime`."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from refimpl.backends.foreign import Foreign, definitions
from refimpl.backends.onnx_models import model_of, model_source
from refimpl.errors import UnsupportedError, needs_extra
from refimpl.interpreter.backend import Progress
from refimpl.ir.graph import Graph
from refimpl.ir.types import DTYPE_NAMES, NARROW_INTEGERS

with needs_extra("bench", "the onnxruntime backend"):
    import onnxruntime
    from onnx.helper import np_dtype_to_tensor_dtype
    from onnxruntime.capi import onnxruntime_pybind11_state as failures

_PACKED = (*NARROW_INTEGERS, "float4_e2m1fn")
_GAP_MESSAGES = "data type is not supported|Current official support for domain"


def open_session(model: bytes | str, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run_session(session: onnxruntime.InferenceSession, *arrays: np.ndarray) -> list[np.ndarray]:
    names = [it.name for it in session.get_inputs()]
    return list(session.run(None, dict(zip(names, arrays, strict=True))))


def run_on_bits(
    session: onnxruntime.InferenceSession, dtypes: dict[int, str], *arrays: np.ndarray
) -> list[np.ndarray]:
    """For dtypes that NumPy lacks, which cross as raw memory. `dtypes` names ONNX's numbers."""
    numbers, feeds = {name: number for number, name in dtypes.items()}, {}
    for slot, array in zip(session.get_inputs(), arrays, strict=True):
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        feeds[slot.name] = wrap(array.view(f"u{array.itemsize}"), numbers[array.dtype.name])
    results = []
    for value in session.run_with_ort_values(None, feeds):
        result = np.empty(value.shape(), dtypes[value.element_type()])
        if result.size:
            ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
        results.append(result)
    return results


@contextmanager
def _gaps_as_unsupported() -> Iterator[None]:
    """A gap is an op and a dtype with no kernel, or an opset that is too new."""
    try:
        yield
    except Exception as error:
        if isinstance(error, failures.NotImplemented) or re.search(_GAP_MESSAGES, str(error)):
            raise UnsupportedError(f"onnxruntime: {error}") from error
        raise


def _dtypes_if_on_bits(graph: Graph) -> dict[int, str]:
    """The dtypes of the inputs and results by ONNX's numbers, if any of them is not NumPy's."""
    dtypes = dict.fromkeys(value.type.dtype for value in (*graph.inputs, *graph.results))
    for dtype in dtypes:
        if dtype.name in _PACKED:
            raise UnsupportedError(f"onnxruntime: an input or an output cannot be {dtype}")
    if all(other in DTYPE_NAMES for other in dtypes):
        return {}
    return {int(np_dtype_to_tensor_dtype(other)): other.name for other in dtypes}


class OnnxRuntimeBackend:
    packages = ("onnxruntime",)

    def compile(
        self, graph: Graph, threads: int | None = None, progress: Progress = iter
    ) -> Foreign:
        model, dtypes = model_of(graph).SerializeToString(), _dtypes_if_on_bits(graph)
        with _gaps_as_unsupported():
            session = open_session(model, threads or 0)
        run = partial(run_on_bits, session, dtypes) if dtypes else partial(run_session, session)
        return Foreign(graph, _gaps_as_unsupported()(run))

    def standalone(self, graph: Graph) -> str:
        if dtypes := _dtypes_if_on_bits(graph):
            functions = definitions(open_session, run_on_bits)
            call = f"run_on_bits(open_session(MODEL), {dtypes}, *arrays)"
            return model_source(graph, "import ctypes\nimport onnxruntime", functions, call)
        functions = definitions(open_session, run_session)
        call = "run_session(open_session(MODEL), *arrays)"
        return model_source(graph, "import onnxruntime", functions, call)
