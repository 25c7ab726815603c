"""Random arrays that have the same bits traced or not, on every backend.

A key is a uint64 array of one element, such as `np.array(seed, np.uint64)`. Each draw advances it
in place, so in a graph it is a written argument or, once frozen, state.
"""

from typing import Any

import numpy as np

from refimpl.errors import InputError, TraceError
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import as_shape
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.ir.types import Shape, accumulator_dtype, as_dtype, float_info, is_float
from refimpl.ops.randomness import RandomBits


def random_bits(key: Any, shape: Any) -> Any:
    """Uniform uint64 elements."""
    if not isinstance(key, np.ndarray) or key.dtype != np.uint64 or key.size != 1:
        raise InputError(f"a key is one uint64 in an array, np.array(seed, np.uint64), not {key!r}")
    if Recording.active() and not isinstance(key, Tracer):
        raise TraceError("a captured key would give the same numbers at every call. Pass it in")
    if any(isinstance(size, int) and size < 0 for size in as_shape(shape)):
        raise InputError(f"a size is negative in {shape}")
    following, drawn = _bits(key.reshape(()), (2,))
    key[...] = following
    return _bits(drawn, as_shape(shape))


def random_uniform(key: Any, shape: Any, dtype: Any = np.float32) -> Any:
    """Floats from 0 up to 1, evenly spaced as finely as `dtype` is just below 1."""
    if not is_float(as_dtype(dtype)):
        raise InputError(f"random_uniform gives floats, not {np.dtype(dtype)}")
    digits = float_info(as_dtype(dtype)).nmant + 1
    steps = (random_bits(key, shape) >> 64 - digits).astype(np.int64)
    return (steps.astype(accumulator_dtype(as_dtype(dtype))) * 2.0**-digits).astype(dtype)


def random_normal(key: Any, shape: Any, dtype: Any = np.float32) -> Any:
    """Standard normal floats, by the Box-Muller transform. Their last bits are not exact."""
    wide = accumulator_dtype(as_dtype(dtype))
    radius = np.sqrt(-2 * np.log(1 - random_uniform(key, shape, wide)))
    return (radius * np.cos(2 * np.pi * random_uniform(key, shape, wide))).astype(dtype)


def _bits(key: Any, shape: Shape) -> Any:
    if isinstance(key, Tracer):
        with key.recording.step("random_bits"):
            return Tracer.of(key.recording, key.tensor.then(RandomBits(shape)))
    with np.errstate(over="ignore"):
        return RandomBits(shape).evaluate(np.asarray(key))
