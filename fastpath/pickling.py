"""Compiled programs as pickles, which hold the graph and the machine code, and each weight once.

The code is used where the CPU and the compiler are the same. Elsewhere the graph is compiled again.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from fastpath.cache import key_of
from fastpath.compile_scope import compile_again, compile_scope
from fastpath.cpu.source import Packing, pack
from fastpath.cpu.target import host
from fastpath.runtime.image import Image
from fastpath.runtime.program import (
    Fallback,
    Program,
    fallback_of,
    linkage_of,
    linker_of,
    set_fallback,
)
from refimpl.ir.graph import Graph
from refimpl.ops.sources import Constant


@dataclass(frozen=True)
class _Recipe:
    #: Folded, but with its custom calls, whose kernels are users' functions and may not pickle.
    graph: Graph
    threads: int
    #: It lacks the weights.
    image: Image
    weights: dict[int, tuple[Constant, Packing | None]]
    #: Stands for the compiler and the CPU that made the image.
    made_by: str

    @compile_scope()
    def __call__(self) -> Any:
        """The linkage, for which the graph is planned again."""
        from fastpath.compiler import link
        from fastpath.plan.planning import Plan

        return link(compile_again(Plan, self.graph, bytewise=False), host(), self.threads)


def reduce_program(program: Program) -> Any:
    linker = linker_of(program)
    recipe = linker if isinstance(linker, _Recipe) else _recipe_of(program)
    return _restore, (recipe, fallback_of(program)), ({}, program.state)


def _recipe_of(program: Program) -> _Recipe:
    linkage = linkage_of(program)
    graph, ops = linkage.plan.folded, linkage.plan.constant_ops
    # These ops are the graph's own, so a pickle holds each of their arrays once.
    weights = {
        slot: (cast(Constant, ops[value]), packing)
        for slot, (value, packing) in linkage.constants.items()
    }
    return _Recipe(
        graph, program.threads, replace(linkage.image, weights={}), weights, key_of(str(host()))
    )


def _restore(recipe: _Recipe, fallback: Fallback | None) -> Program:
    set_fallback(program := _program_of(recipe), fallback)
    return program


@compile_scope()
def _program_of(recipe: _Recipe) -> Program:
    if recipe.made_by != key_of(str(host())):
        linkage = recipe()
        return Program(linkage.image, recipe.threads, lambda: linkage)
    weights = {
        slot: pack(constant.value, packing) if packing else constant.value
        for slot, (constant, packing) in recipe.weights.items()
    }
    # An unpickled array may be misaligned, or in memory that its sender reuses.
    image = recipe.image
    image = replace(
        image,
        bytecode=np.array(image.bytecode),
        argument_lists=np.array(image.argument_lists),
        frame=np.array(image.frame),
    )
    return Program(replace(image, weights=weights), recipe.threads, replace(recipe, image=image))
