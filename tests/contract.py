"""The numeric contract as assertions, the values that strain it, and every way to run a graph."""

import numpy as np

import fastpath
import refimpl
from fastpath.compiler import generate_all
from fastpath.cpu.source import THREADS, pack
from fastpath.cpu.target import host
from fastpath.loopir.evaluator import evaluate
from fastpath.plan.planning import Plan
from refimpl.fuzzing.data import special_values as special_values
from refimpl.interpreter.launches import KernelInterpreter
from refimpl.ir.builder import Builder
from refimpl.ir.dims import substitute
from refimpl.ir.trees import flatten, map_leaves
from refimpl.ir.types import TEXT_NAMES, dtype_named, float_info, is_bfloat16, is_float, type_of
from refimpl.loops.lowering import unfused_groups
from refimpl.loops.steps import Steps
from refimpl.passes.decomposition import decompose
from refimpl.tensor import Tensor

EVERY_DTYPE = {name: dtype_named(name) for name in TEXT_NAMES}
#: The pointwise ops that targets are held to. A new op may be refused until it is named here.
EXACT_OPS = """neg abs floor ceil trunc rint sqrt not add sub mul div max min quot rem and or xor
    shl shr eq lt le""".split()  # noqa: SIM905
BOUNDED_OPS = """exp expm1 log log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh
    atanh erf erfc""".split()  # noqa: SIM905


def evaluate_unfused(graph):
    return KernelInterpreter(Steps(decompose(graph), unfused_groups))


def evaluate_fused(graph):
    return KernelInterpreter(Plan(graph))


class LoopInterpreter(KernelInterpreter):
    """Runs the loop IR of each launch in its evaluator, as scheduled for three threads."""

    _opens_regions = False

    def __init__(self, graph, target=None):
        super().__init__(plan := Plan(graph))
        sources = generate_all(plan, target or host())
        self.sources = dict(zip(map(id, plan.launches), sources, strict=True))

    def _launch(self, launch, buffers, sizes):
        source = self.sources[id(launch)]
        for number, packing in source.packings.items():
            buffers[number] = pack(buffers[number], packing).reshape(-1)
        if all(substitute(loop.extent, sizes) > 0 for loop in launch.kernel.variables):
            evaluate(source.function, buffers, {**sizes, THREADS: 3})


EXECUTORS = {
    "interpreted": refimpl.Interpreter,
    "folded": lambda graph: refimpl.Interpreter(refimpl.constant_fold(graph)),
    "reparsed": lambda graph: refimpl.Interpreter(refimpl.parse(str(graph))),
    "unfused kernels": evaluate_unfused,
    "fused kernels": evaluate_fused,
    "compiled": lambda graph: fastpath.compile(graph, threads=2),
}


def build(function, *examples):
    """The graph of a function on `Tensor`s, for these arrays or types."""
    builder = Builder()
    types = [it if isinstance(it, refimpl.TensorType) else type_of(it) for it in examples]
    inputs = [Tensor(builder, builder.input(f"x{number}", it)) for number, it in enumerate(types)]
    return builder.finish(map_leaves(lambda tensor: tensor.value, function(*inputs)))


def pairs_of_outputs(found, expected):
    (left, structure), (right, expected_structure) = flatten(found), flatten(expected)
    assert structure == expected_structure
    for a, b in zip(map(np.asarray, left), map(np.asarray, right), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        yield a, b


def assert_same_bits(found, expected, note=""):
    """NaN payloads aside."""
    for a, b in pairs_of_outputs(found, expected):
        if is_bfloat16(a.dtype):  # NumPy's comparison would not know its NaN
            a, b = a.astype(np.float32), b.astype(np.float32)
        np.testing.assert_array_equal(a, b, note)
        if is_float(a.dtype):
            signs = np.signbit(a) & (a == 0), np.signbit(b) & (b == 0)
            np.testing.assert_array_equal(*signs, f"the sign of a zero: {note}")


def ulps(found, exact):
    """The error in units of the last place of `found`'s dtype. `exact` may be of a wider one."""
    rounded = exact.astype(found.dtype)
    below_largest = np.nextafter(float_info(found.dtype).max, found.dtype.type(0))
    spacing = np.spacing(np.minimum(np.abs(rounded), below_largest))
    error = np.abs(found.astype(exact.dtype) - exact) / spacing
    is_special = ~np.isfinite(rounded) | (exact == 0)
    agrees = np.where(np.isnan(rounded), np.isnan(found), found == rounded)
    agrees &= (exact != 0) | (np.signbit(found) == np.signbit(exact))
    return np.where(is_special, np.where(agrees, 0, np.inf), np.nan_to_num(error, nan=np.inf))


def assert_within_ulps(found, exact, limit, note=""):
    errors = ulps(found, exact).reshape(-1)
    worst = errors.argmax() if errors.size else None
    assert errors.max(initial=0) <= limit, (note, worst, found.flat[worst], exact.flat[worst])


def assert_any_order(found, exact, magnitudes, terms, note=""):
    """The textbook bound for a sum of `terms` whose absolute values add up to `magnitudes`."""
    unit = np.finfo(np.result_type(found.dtype, np.float32)).eps / 2
    bound = terms * unit * magnitudes + np.spacing(np.abs(exact).astype(found.dtype))
    assert found.shape == exact.shape
    assert (np.abs(found - exact) <= bound).all(), note
