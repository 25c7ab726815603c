"""Functions that have gradient rules of their own, by `custom_jvp` or `custom_vjp`.

JAX's own rules are derivatives, so those of the definitions will do. A user's may be anything.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from refimpl.composites.conventions import clipped, with_own_gradient
from refimpl.frontends.jax.reader import JAX_FOLDER, Call, converts
from refimpl.ir.types import is_float
from refimpl.tensor import Tensor

#: Their rules pick the slope 0 at a kink, where their definitions have 0.5.
_WITH_KINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: clipped(x, "max", 0, closed=False),
    "relu6": lambda x: clipped(clipped(x, "max", 0, closed=False), "min", 6, closed=False),
}


@converts("custom_jvp_call custom_vjp_call")
def with_rule(call: Call, *operands: Tensor) -> list[Tensor]:
    body, rule = call["call_jaxpr"], call.equation.params.get("jvp_jaxpr_fun")
    name = body.jaxpr.debug_info.func_name
    if rule is None or not _is_from_jax(body.jaxpr, rule):
        return [with_own_gradient(name, y, operands) for y in call.run(body, *operands)]
    if name in _WITH_KINKS and is_float(operands[0].dtype):
        return [_WITH_KINKS[name](*operands)]
    return call.run(body, *operands)


@converts("call_hi_primitive")
def expanded(call: Call, *operands: Tensor) -> list[Tensor]:
    """A high-level primitive, such as `searchsorted`, is what JAX itself expands it to."""
    primitive, parameters = call.equation.primitive, call.equation.params
    expand = partial(primitive.to_lojax, **parameters)
    body = jax.make_jaxpr(expand)(*(atom.aval for atom in call.equation.invars))
    name = type(parameters["_prim"]).__name__
    return [with_own_gradient(name, y, operands) for y in call.run(body, *operands)]


def _is_from_jax(body: Any, rule: Any) -> bool:
    """`defjvps` wraps anyone's rule in JAX's code. Then the function must be one that JAX wraps."""
    function = body.debug_info
    if not all(
        (it.func_filename or "").startswith(JAX_FOLDER) for it in (function, rule.debug_info)
    ):
        return False
    if rule.debug_info.func_filename != jax.custom_jvp.defjvps.__code__.co_filename:
        return True
    inner = (it.params["call_jaxpr"] for it in body.eqns if it.primitive.name == "custom_jvp_call")
    if any(it.jaxpr.debug_info.func_src_info == function.func_src_info for it in inner):
        return False  # one of those, wrapped again
    path = function.func_filename.removeprefix(JAX_FOLDER).removesuffix(".py")
    module = sys.modules.get(".".join(["jax", *path.split(os.sep)]))
    return isinstance(getattr(module, function.func_name, None), jax.custom_jvp)
