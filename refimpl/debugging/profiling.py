"""The time that each kernel of a compiled program takes, beside the work that it does."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from refimpl.debugging.stepping import LaunchView, Watcher
from refimpl.ir.dims import product, substitute
from refimpl.ir.op import OPS, Pattern
from refimpl.ir.types import Array, Sizes, is_float
from refimpl.loops.handlers import V
from refimpl.loops.indices import deepest
from refimpl.loops.instructions import Access, Instruction, Load, Store
from refimpl.loops.kernel import Kernel


@dataclass
class KernelCost:
    """The totals of the launches of one name in one call."""

    launches: int = 0
    flops: int = 0
    bytes: int = 0
    seconds: float = 0.0


@dataclass
class _Profiler(Watcher):
    costs: dict[str, KernelCost] = field(default_factory=dict)
    _enters_loops = False

    def after_launch(self, launch: LaunchView) -> None:
        assert launch.kernel is not None
        cost = self.costs.setdefault(launch.name, KernelCost())
        cost.launches += 1
        cost.seconds += launch.seconds
        cost.flops += _flops(launch.kernel, launch.sizes)
        cost.bytes += _traffic(launch.kernel, Load, launch.inputs, launch.sizes)
        cost.bytes += _traffic(launch.kernel, Store, launch.outputs, launch.sizes)


def profile(call: Callable[[], object], rounds: int) -> dict[str, KernelCost]:
    """The cost of each kernel of `call`, by name, with the median of its times."""
    call()  # the first call touches new memory
    profilers = [_Profiler() for _ in range(rounds)]
    for profiler in profilers:
        with V.set_debug_handler(profiler):
            call()
    costs = profilers[0].costs
    for name, cost in costs.items():
        cost.seconds = statistics.median(
            profiler.costs[name].seconds for profiler in profilers if name in profiler.costs
        )
    return costs


def _flops(kernel: Kernel, sizes: Sizes) -> int:
    """Each op on floats counts one, and a step of a dot product two."""
    return sum(
        _weight(instruction) * _repeats(instruction, sizes) for instruction in kernel.instructions
    )


def _weight(instruction: Instruction) -> int:
    is_pointwise = instruction.op in OPS and OPS[instruction.op].pattern is Pattern.POINTWISE
    weights = {"dot": 2, "reduction": 1, "arg_reduction": 1, "scan": 1}
    weight = weights.get(instruction.op, int(is_pointwise))
    return weight if is_float(instruction.result.dtype) else 0


def _traffic(
    kernel: Kernel, kind: type[Access], arguments: Sequence[tuple[str, Array]], sizes: Sizes
) -> int:
    """Each array counts once at most, and less if the kernel visits less, as a gather does."""
    if not kernel.instructions:  # a custom op's function
        return sum(array.nbytes for _, array in arguments)
    visits: Counter[int] = Counter()
    for access in kernel.all(kind):
        visits[access.buffer.number] += _repeats(access, sizes)
    pairs = zip(sorted(visits.items()), arguments, strict=True)
    return sum(min(count, array.size) * array.itemsize for (_, count), (_, array) in pairs)


def _repeats(instruction: Instruction, sizes: Sizes) -> int:
    innermost = deepest([*instruction.result.variables, *instruction.loops])
    return (
        substitute(product(variable.extent for variable in innermost.nest), sizes)
        if innermost
        else 1
    )
