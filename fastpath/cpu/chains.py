"""The source of a chain: each of its kernels on one block of rows, with the links in scratch."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce

from fastpath.cpu.source import KernelSource, Local, Writer
from fastpath.cpu.vectorisation import estimate_work
from fastpath.plan.blocks import FIRST, HEIGHT, RUN, Chain
from refimpl.ir.dims import Dim, maximum, minimum, substitute
from refimpl.ir.types import UINT8
from refimpl.loops.kernel import Kernel

#: A block is tall enough to repay the packing of its factors, and threads get several each.
_FEWEST_ROWS, _MOST_ROWS, _BLOCKS_WANTED = 48, 128, 8


def write_chain(
    whole: Kernel, chain: Chain, generate: Callable[[Kernel], KernelSource]
) -> KernelSource:
    out, length = Writer(whole), chain.length
    tallest = minimum(maximum(chain.runs * length // _BLOCKS_WANTED, _FEWEST_ROWS), _MOST_ROWS)
    blocks = (length + tallest - 1) // tallest
    height = (length + blocks - 1) // blocks
    is_even = isinstance(height, int) and length % height == 0
    kernels = [chain.block_of(part, height if is_even else HEIGHT.expr) for part in chain.parts]
    sources = list(map(generate, kernels))

    needs = (substitute(source.scratch_bytes, {HEIGHT: height}) for source in sources)
    out.scratch("of_parts", UINT8, reduce(maximum, needs))
    arguments = list(map(str, chain.buffers))
    for number, link in enumerate(chain.links):
        arguments.append(out.scratch(f"link{number}", link.dtype, height * link.shape[-1]))
    for number, source in enumerate(sources):
        for line in source.text.replace("def kernel(", f"def part{number}(").splitlines():
            out.line(line)

    block = {it: Local(it.name).expr for it in (RUN, FIRST, HEIGHT)}

    def text(dim: Dim) -> str:
        return out.dim(substitute(dim, block))

    with out.block("for unit in range(start, stop)"):
        out.split_unit({"run": chain.runs, "block": blocks})
        out.line(f"first = block * {out.factor(height)}")
        out.line(f"height = min({text(length - FIRST.expr)}, {out.dim(height)})")
        for number, (part, kernel) in enumerate(zip(chain.parts, kernels, strict=True)):
            given = ["0", text(sources[number].units), "scratch"]
            given += [arguments[it] for it in part.arguments]
            given += [text(symbol.expr) for symbol in kernel.symbols]
            unknown = [it.extent for it in kernel.variables if not isinstance(it.extent, int)]
            has_steps = " and ".join(f"{text(it)} > 0" for it in unknown)
            with out.block(f"if {has_steps}") if unknown else nullcontext():
                out.line(f"failed = part{number}({', '.join(given)})")
                for own, in_chain in enumerate(part.checks, 1):
                    with out.block(f"if failed == {own}"):
                        out.line(f"return {in_chain + 1}")
    work = sum(estimate_work(part.kernel) for part in chain.parts) // 32
    return out.finish(chain.runs * blocks, work, {})
