"""Choosing which loops run in SIMD lanes, and in how many.

At most one loop of any nest does. The innermost is not always best: a sum down the columns, or over
three coordinates, is better done for many results at once.
"""

import math

from fastpath.cpu.target import Target
from fastpath.loopir.values import ceil_divide
from fastpath.loopir.vectorising import SHORT_STEPS
from fastpath.plan.costs import price, size_hint
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim, product
from refimpl.ir.types import is_float, is_half
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Access, Instruction, Load, Scan, Sort, Store
from refimpl.loops.kernel import Kernel

_FOLD_ACROSS_LANES = 12
#: Where an op on bytes has no instruction, its code grows with the lanes.
_MOST_PER_REGISTER = 32
#: Rows that are this many bytes apart are too far for the CPU to see that they follow each other.
_FAR = 1024


def ordered_loops(kernel: Kernel) -> set[Variable]:
    """The loops in which two steps may store to one element, as those over a scatter's indices."""
    combining = [store.index for store in kernel.all(Store) if store.combine]
    return {it for it in kernel.variables if any(not stride(index, it) for index in combining)}


def has_masked_stores(target: Target) -> bool:
    return target.vector_bytes == 64


def choose_lanes(kernel: Kernel, target: Target) -> dict[Variable, int]:
    sequential = {scan.loops[0] for scan in kernel.all(Scan) if _rounds(scan)} | ordered_loops(
        kernel
    )
    sequential |= {outer for sort in kernel.all(Sort) for outer in sort.loops[0].nest[:-1]}

    def best(variable: Variable | None) -> tuple[float, dict[Variable, int]]:
        """The least cost of everything in this loop, and the choice that gives it."""
        inner = [best(it) for it in kernel.all_variables if it.parent == variable]
        own = sum(price(it.op) * _steps(it) for it in kernel.instructions if _place(it) == variable)
        scalar = (
            own + sum(cost for cost, _ in inner),
            {k: v for _, it in inner for k, v in it.items()},
        )
        if variable is None or variable in sequential:
            return scalar
        lanes = _lanes(kernel, variable, target)
        return min(
            scalar,
            (_vector_cost(kernel, variable, target), {variable: lanes}),
            key=lambda it: it[0],
        )

    return best(None)[1]


def _rounds(scan: Scan) -> bool:
    """Such a scan stays in order, or the running sums of positive numbers might not ascend."""
    return is_float(scan.result.dtype) and scan.kind in ("add", "mul")


def estimate_work(kernel: Kernel, inside: Variable | None = None) -> Dim:
    """The price of everything in one step of a loop, or in the whole kernel, lane by lane."""
    total: Dim = 0
    for instruction in kernel.instructions:
        nest = place.nest if (place := _place(instruction)) else ()
        if inside is None or inside in nest:
            below = nest[inside.level + 1 :] if inside else nest
            total = total + price(instruction.op) * product(it.extent for it in below)
    return total


def _place(instruction: Instruction) -> Variable | None:
    """The loop in each step of which the instruction does something."""
    return instruction.loops[-1] if instruction.loops else instruction.result.loop_level


def _steps(instruction: Instruction) -> int:
    place = _place(instruction)
    return math.prod(size_hint(it.extent) for it in place.nest) if place else 1


def _within(kernel: Kernel, variable: Variable) -> list[Instruction]:
    return [it for it in kernel.instructions if (place := _place(it)) and variable in place.nest]


def _accesses(kernel: Kernel, variable: Variable) -> list[Access]:
    return [it for it in _within(kernel, variable) if isinstance(it, Access)]


def _per_register(kernel: Kernel, variable: Variable, target: Target) -> int:
    """How many of the widest values in the loop fit a register. Scattered ones count as wide."""
    varying = (it.result for it in kernel.instructions if variable in it.result.variables)
    sizes = [4 if is_half(it.dtype) else it.dtype.itemsize for it in varying]
    is_dense = all(stride(it.index, variable) in (0, 1) for it in _accesses(kernel, variable))
    return min(target.vector_bytes // max([1 if is_dense else 4, *sizes]), _MOST_PER_REGISTER)


def _lanes(kernel: Kernel, variable: Variable, target: Target) -> int:
    """Several registers at once, so that no step waits for the one before."""
    per_register, extent = _per_register(kernel, variable, target), size_hint(variable.extent)
    within = _within(kernel, variable)
    if any(it.loops == (variable,) for it in kernel.all(Scan)):
        return per_register
    has_inner_loops = any(it.parent == variable for it in kernel.all_variables)
    is_long_fold = any(variable in it.loops for it in within) and extent >= 32 * per_register
    is_light = all(price(it.op) == 1 for it in within)
    lanes = per_register * (4 if is_light and (has_inner_loops or is_long_fold) else 2)
    # A wide strip of columns uses more of each page that it visits, but its stores would pile up.
    if {type(it) for it in _accesses(kernel, variable) if far_pitch(it, variable)} == {Load}:
        room = extent // 4 if isinstance(variable.extent, int) else lanes
        for _ in range(2 if is_light and len(within) <= 8 else 1):
            lanes *= 2 if lanes <= room else 1
    if isinstance(variable.extent, int):
        return min(lanes, 1 << max(variable.extent - 1, 1).bit_length())
    return lanes


def far_pitch(access: Access, columns: Variable) -> Dim | None:
    """The distance between rows, if a load or a store walks down many that are far apart."""
    index, rows = access.index, access.result.loop_level
    if not rows or rows == columns or stride(index, columns) != 1 or size_hint(rows.extent) < 32:
        return None
    pitch = stride(index, rows) or 0
    is_near = isinstance(pitch, int) and pitch * access.result.dtype.itemsize < _FAR
    return None if is_near else pitch


def _vector_cost(kernel: Kernel, variable: Variable, target: Target) -> float:
    lanes, extent = _per_register(kernel, variable, target), size_hint(variable.extent)
    share = size_hint(ceil_divide(extent, lanes)) / extent
    total = 0.0
    for instruction in _within(kernel, variable):
        cost: float = price(instruction.op)
        if isinstance(instruction, Access):
            step = stride(instruction.index, variable)
            is_short = step in SHORT_STEPS and (
                isinstance(instruction, Load) or has_masked_stores(target)
            )
            cost = 1 if step in (0, 1) else 4 if is_short else 2 * min(lanes, extent)
        if isinstance(instruction, Scan) and variable in instruction.loops:
            cost = 2 * math.log2(lanes)
        total += cost * _steps(instruction) * share
        if variable in instruction.loops:
            results = _steps(instruction) / math.prod(
                size_hint(it.extent) for it in instruction.loops
            )
            total += _FOLD_ACROSS_LANES * results
    return total
