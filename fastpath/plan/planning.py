"""From a graph to a plan: the kernels to launch, in order, and where each value lives."""

import dataclasses
from dataclasses import dataclass

from fastpath.plan.fusion import fuse
from fastpath.plan.indices import simplify
from fastpath.plan.loops import tidy_loops
from fastpath.plan.memory import Arena, plan_arena
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Check
from refimpl.ir.types import Array
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch, lower, primitive_of
from refimpl.ops.movement import Reshape
from refimpl.ops.sources import Constant
from refimpl.passes.decomposition import decompose
from refimpl.passes.folding import constant_fold


@dataclass(frozen=True)
class Plan:
    #: The folded graph of primitives that the launches compute.
    graph: Graph
    launches: list[Launch]
    #: For each result of the graph, the value that holds its elements: a reshape moves nothing.
    holders: list[Value]
    constants: dict[Value, Array]
    checks: list[Node]
    arena: Arena


def make_plan(graph: Graph) -> Plan:
    graph = constant_fold(decompose(graph))
    checks = [node for node in graph.nodes if isinstance(node.op, Check)]
    ops = {node: primitive_of(node) for node in graph.nodes if not isinstance(node.op, Check)}
    constants = {node.outputs[0]: op.value for node, op in ops.items() if isinstance(op, Constant)}
    holder_of: dict[Value, Value] = {}
    for node in (node for node, op in ops.items() if isinstance(op, Reshape)):
        holder_of[node.outputs[0]] = holder_of.get(node.inputs[0], node.inputs[0])
    holders = [holder_of.get(value, value) for value in graph.results]

    tidied: dict[Kernel, Kernel] = {}
    launches = []
    for group in fuse(graph, set(holders)):
        launch = lower(group, simplify)
        if launch.kernel not in tidied:
            tidied[launch.kernel] = tidy_loops(launch.kernel)
        launches.append(dataclasses.replace(launch, kernel=tidied[launch.kernel]))
    arena = plan_arena(launches, {*graph.inputs, *constants, *holders})
    return Plan(graph, launches, holders, constants, checks, arena)
