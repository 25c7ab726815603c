"""A plan as text, at any point between its passes."""

from collections.abc import Iterator

from fastpath.plan.memory import Slot
from fastpath.plan.planning import Plan
from fastpath.plan.regions.fusing import RegionKernel
from fastpath.plan.regions.structure import flat
from refimpl.debugging.names import launch_name, printable
from refimpl.ir.graph import Value
from refimpl.ir.printer import format_graph
from refimpl.loops.printer import format_kernel
from refimpl.loops.steps import Bind, Guard, Jump, Step, Swap


def format_plan(plan: Plan) -> str:
    """Its graph, until that is lowered. Then its buffers, and its steps with their kernels."""
    if not plan.steps:
        return format_graph(plan.graph, weights=False).rstrip()
    names = {value: f"%{printable(value.name)}" for value in plan.graph.inputs}
    used = (*(value for step in plan.steps for value in step.values), *plan.result_buffers)
    unnamed = [value for value in dict.fromkeys(used) if value not in names]
    names |= {value: f"%{number}" for number, value in enumerate(unnamed)}
    slots = {slot: number for number, slot in enumerate(plan.arenas.slots)}

    def place(value: Value) -> Iterator[str]:
        if value in plan.constants:
            yield "constant"
        if value in plan.aliases:
            yield f"updated in place to {names[plan.aliases[value]]}"
        if isinstance(slot := plan.arenas.slot_of.get(value), Slot):
            yield f"slot {slots[slot]}" + (f" in scope {slot.scope}" if slot.scope else "")

    lines = [", ".join([f"{name}: {value.type}", *place(value)]) for value, name in names.items()]
    lines += [f"{number}: {_format_step(step, names)}" for number, step in enumerate(plan.steps)]
    returned = ", ".join(names[value] for value in plan.result_buffers)
    return "\n".join([*lines, f"{len(plan.steps)}: return {returned}"])


def format_region(kernel: RegionKernel) -> str:
    """The steps of a region that is one kernel. Its temporaries are numbered as a plan's are."""
    names = dict(zip(kernel.parameters, map(repr, kernel.buffers), strict=True))
    names |= {value: f"%{number}" for number, value in enumerate(kernel.temporaries)}
    return "\n".join(
        f"{at}: {_format_step(step, names)}" for at, step in enumerate(flat(kernel.block))
    )


def _format_step(step: Step, names: dict[Value, str]) -> str:
    match step:
        case Jump():
            return f"jump to {step.target}" + (
                f" unless {names[step.unless]}" if step.unless else ""
            )
        case Guard(check=check):
            return f"check {check.left} {check.relation} {check.right}"
        case Swap():
            return f"swap {' and '.join(map(names.__getitem__, step.values))}"
        case Bind():
            return f"bind {step.symbol} = {names[step.values[0]]}"
    arguments = ", ".join(names[value] for value in step.values)
    lines = f"launch {printable(launch_name(step))}({arguments})\n{format_kernel(step.kernel)}"
    return lines.replace("\n", "\n    ")
