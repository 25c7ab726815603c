"""From a graph to a plan: its steps, with fused kernels, and where each value lives."""

import dataclasses
from functools import cache

from fastpath.compile_scope import compile_scope
from fastpath.plan.bounds import without_needless_checks
from fastpath.plan.bytewise import multiply_bytewise
from fastpath.plan.chains import fuse_and_chain
from fastpath.plan.indices import simplify
from fastpath.plan.layouts import choose_layouts
from fastpath.plan.loops import tidy_loops
from fastpath.plan.memory import plan_arenas
from fastpath.plan.narrow import as_bytes, with_dtypes_of
from fastpath.plan.overwriting import Overwriting
from fastpath.plan.partial_results import split_long_reductions
from refimpl.composites.convolution import Conv
from refimpl.ir.graph import Graph
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Grouping, Steps
from refimpl.ops.precision import stamp
from refimpl.passes.custom_kernels import choose_kernels
from refimpl.passes.decomposition import decompose
from refimpl.passes.folding import constant_fold


class Plan(Steps):
    @compile_scope()
    def __init__(
        self,
        graph: Graph,
        grouping: Grouping = fuse_and_chain,
        *,
        backend: str = "fastpath",
        bytewise: bool = True,
        parts: int = 32,
    ) -> None:
        """The defaults suit a CPU. A long reduction is cut into at most so many `parts`."""
        primitives = choose_layouts(decompose(stamp(graph), keep=(Conv,)))
        folded = constant_fold(as_bytes(primitives))
        folded = multiply_bytewise(folded) if bytewise else folded
        chosen = choose_kernels(folded, backend)
        super().__init__(split_long_reductions(chosen, parts), grouping, simplify)
        #: `self.graph` as callers see it. Kernels know the narrow dtypes only as bytes.
        self.typed = with_dtypes_of(graph, self.graph)
        #: It has the plan's weights, and gives the same plan again without `bytewise`.
        self.folded = with_dtypes_of(graph, folded)
        tidy = cache(tidy_loops)
        self.steps = [
            dataclasses.replace(step, kernel=tidy(step.kernel)) if type(step) is Launch else step
            for step in without_needless_checks(self.steps, self.constants)
        ]
        self.launches = [step for step in self.steps if isinstance(step, Launch)]
        external = {*self.graph.inputs, *self.constants, *self.result_buffers}
        overwriting = Overwriting(self.steps, external)
        self.aliases = overwriting.heirs
        self.in_place, self.first_overwrite = overwriting.updates_in_place(
            self.graph, self.result_buffers
        )
        self.arenas = plan_arenas(self.steps, external, self.aliases, self.scope_of)
