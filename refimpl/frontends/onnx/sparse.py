"""Sparse tensors in a model. They are made dense as they are read, as in ONNX Runtime."""

import math

import numpy as np
import onnx

from refimpl.errors import LoadError, UnsupportedError
from refimpl.frontends.onnx.converters import array_from_onnx
from refimpl.ir.types import Array

#: What a dense tensor in a model can hold. A few bytes of a sparse one can declare any size.
_MAX_DENSE_BYTES = 2**31 - 1


def dense_array(sparse: onnx.SparseTensorProto) -> Array:
    """The indices are positions in the flattened tensor, or one row of coordinates for a value."""
    name, shape = sparse.values.name, tuple(sparse.dims)
    values = array_from_onnx(sparse.values)
    if math.prod(max(size, 1) for size in shape) * values.itemsize > _MAX_DENSE_BYTES:
        raise UnsupportedError(f"sparse tensor {name!r} is over 2 GB once it is dense")
    try:
        dense = np.zeros(shape, values.dtype)
        if values.size:
            indices = array_from_onnx(sparse.indices)
            if values.ndim != 1 or indices.shape not in (values.shape, (values.size, len(shape))):
                raise ValueError("it needs one index for each value")
            rows, sizes = (indices.T, shape) if indices.ndim == 2 else ([indices], [dense.size])
            dense.flat[np.ravel_multi_index(tuple(rows), sizes)] = values
    except (ValueError, TypeError) as error:
        raise LoadError(f"sparse tensor {name!r} is damaged: {error}") from None
    return dense


def initializers(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """All of the graph's initializers, dense."""
    dense = (
        onnx.numpy_helper.from_array(dense_array(sparse), sparse.values.name)
        for sparse in graph.sparse_initializer
    )
    return [*graph.initializer, *dense]
