"""From a kernel to its source, by the first writer that suits it."""

from collections.abc import Collection

from fastpath.cpu.chains import write_chain
from fastpath.cpu.external import write_external
from fastpath.cpu.loop_nest import write_loop_nest
from fastpath.cpu.matmul import write_matmul
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target
from fastpath.cpu.transposing import write_transposing
from fastpath.plan.blocks import Chain
from refimpl.loops.external import ExternalKernel
from refimpl.loops.instructions import Buffer
from refimpl.loops.kernel import Kernel


def generate(
    kernel: Kernel, chain: Chain | None, constants: Collection[Buffer], target: Target, threads: int
) -> KernelSource:
    if isinstance(kernel, ExternalKernel):
        return write_external(kernel)
    if chain:
        return write_chain(kernel, chain, lambda part: generate(part, None, (), target, 1))
    tiled = write_matmul(kernel, constants, target, threads) or write_transposing(kernel, target)
    return tiled or write_loop_nest(kernel, target)
