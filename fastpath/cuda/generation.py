"""From a graph to the plan that suits a GPU, and from each of its launches to source."""

from collections.abc import Collection
from functools import lru_cache, partial

from fastpath.cuda.gemm import schedule_gemm
from fastpath.cuda.loop_nest import schedule_loop_nest
from fastpath.cuda.scalars import working
from fastpath.cuda.source import KernelSource, emit
from fastpath.cuda.target import Target
from fastpath.cuda.transposing import schedule_transpose
from fastpath.loopir.legalising import legalise_corners
from fastpath.loopir.reductions import Precision, expand_reductions
from fastpath.loopir.statements import Function
from fastpath.plan.fusion import fuse
from fastpath.plan.planning import AfterPass, Plan
from refimpl.errors import UnsupportedError
from refimpl.ir.graph import Graph
from refimpl.loops.external import ExternalKernel
from refimpl.loops.kernel import Kernel
from refimpl.loops.legalisation import CUDA
from refimpl.ops.along_axes import Nonzero
from refimpl.passes.legalisation import apply_rules, nonzero_by_scatter

BACKEND = "fastpath-cuda"
#: Each part of a long reduction gets a block.
_PARTS = 512
#: float64 is slow here, so a long sum is compensated at every step instead.
_PRECISION = Precision(lambda _, given: working(given), run=1, compensates_scans=True)


def plan_for_gpu(
    graph: Graph, after_pass: AfterPass | None = None, without: Collection[str] = ()
) -> Plan:
    """A plan without tile-level fusion, bytewise products or fused loops, which are for a CPU."""
    graph = apply_rules(graph, {Nonzero: nonzero_by_scatter})  # so that threads share its scan
    plan = partial(Plan, backend=BACKEND, bytewise=False, parts=_PARTS, after_pass=after_pass)
    return plan(graph, fuse, without=("swap-buffers", "fuse-regions", *without))


def generate_all(plan: Plan, target: Target) -> list[KernelSource]:
    """The source of each launch. Launches of the same structure share one."""
    once = lru_cache(None)(generate)
    return [once(launch.kernel, target) for launch in plan.launches]


def generate(kernel: Kernel, target: Target) -> KernelSource:
    return emit(legalise_corners(expand_reductions(schedule(kernel, target), _PRECISION), CUDA))


def schedule(kernel: Kernel, target: Target) -> Function:
    """The first schedule that suits the kernel."""
    if isinstance(kernel, ExternalKernel):
        raise UnsupportedError(
            f"{kernel.node.op.title}: a GPU can run only a lowering, not a function"
        )
    tiled = schedule_gemm(kernel, target) or schedule_transpose(kernel, target)
    return tiled or schedule_loop_nest(kernel, target)
