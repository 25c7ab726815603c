"""Copies of the caller's lists, dicts and sets. They read as those do, and refuse to change."""

from typing import Any

from refimpl.frontends.numpy.recording import Recording

_CHANGES = {
    list: "append extend insert pop remove clear sort reverse __delitem__ __iadd__ __imul__",
    dict: "update pop popitem clear setdefault __delitem__ __ior__",
    set: "add discard remove pop clear update difference_update intersection_update "
    "symmetric_difference_update __ior__ __iand__ __isub__ __ixor__",
}


def _read_only(kind: Any) -> Any:
    def initialise(self: Any, recording: Recording, name: str) -> None:
        self._recording, self._name = recording, name

    def refuse(self: Any, *_: Any, **__: Any) -> None:
        self._recording.refuse(
            f"the function changes {self._name}, which a graph cannot do for its caller",
            "Write into an array, with [...] =, or return a new container",
        )

    def set_item(self: Any, key: Any, value: Any) -> None:
        """`params[key] -= step` writes into the array, and then stores the same array again."""
        if (kind is dict and key not in self) or self[key] is not value:
            refuse(self)

    members: dict[str, Any] = dict.fromkeys(_CHANGES[kind].split(), refuse)
    members |= {"__init__": initialise, "__setitem__": set_item, "__class__": kind}
    if kind is set:
        members["__repr__"] = lambda self: repr(set(self))
        del members["__setitem__"]
    return type(kind.__name__, (kind,), members)


#: For each mutable container, its read-only subclass.
READ_ONLY: dict[type, Any] = {kind: _read_only(kind) for kind in _CHANGES}
