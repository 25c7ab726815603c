"""How a value that only a run can describe comes out of compiled code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refimpl.frontends.numpy.complex_tracer import Complex
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.mixed import CLASSES, PYTHON_CLASSES, Mixed
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.python.flow.aliases import NEW_ARRAY, PART_OF_ARGUMENT
from refimpl.frontends.python.flow.forms import UNBOUND, MaybeBound
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.types import Array


def recipe_for(value: Any, arguments: Callable[[], list[Any]]) -> tuple[Any, ...] | None:
    """A function that makes the real value, and then its traced arguments.

    `arguments()` are the stand-ins of the arrays that an identity may name.
    """
    kind = type(value)
    if kind is Mixed:
        return _of_class, *(Tracer.of(value.recording, x) for x in (value.tag, value.payload))
    if kind is MaybeBound:
        return _if_bound, Tracer.of(value.recording, value.is_bound), value.value
    if kind is Stack:
        return partial(_as_list, value.item_class, value.fields), *value.as_list()
    if kind is Complex and (storage := value.parts[0].view_of_memory.storage).identity is not None:
        is_new = storage.identity.equals(NEW_ARRAY)
        assert_all(is_new, "a complex result is an argument, by way of a branch or a loop")
    if kind is Tracer and value.view_of_memory.parent is None:
        storage, recording = value.view_of_memory.storage, value.recording
        if (identity := storage.identity) is not None:
            assert_all(~identity.equals(PART_OF_ARGUMENT), "the result is a view of an argument")
            copy = Tracer(recording, View(Storage(value.tensor, storage.row_major)))
            copy.made_by = value.made_by
            return _argument_or_new, Tracer.of(recording, identity), copy, *arguments()
    return None


def _of_class(tag: Any, payload: Any) -> Any:
    kind = CLASSES[tag]
    return kind(payload) if kind in PYTHON_CLASSES else np.asarray(payload).astype(kind)[()]


def _if_bound(is_bound: Any, value: Any) -> Any:
    return value if is_bound else UNBOUND


def _as_list(kind: type, fields: tuple[type, ...], head: list[Any], whole: Array) -> list[Any]:
    rows = whole[len(head) :]
    if fields:
        pairs = (zip(fields, row, strict=True) for row in rows.tolist())
        return [*head, *(tuple(own(x) for own, x in pair) for pair in pairs)]
    if kind is np.ndarray:
        return [*head, *map(np.array, rows)]
    return [*head, *(rows.tolist() if kind in PYTHON_CLASSES else rows)]


def _argument_or_new(identity: Any, new: Array, *arguments: Array) -> Array:
    return new if identity == NEW_ARRAY else arguments[identity]
