"""Ops with the names of their C++ kernels, and how tables of them merge and are cut down."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from refimpl.errors import InputError
from refimpl.schemas.c_interface import identifier
from refimpl.schemas.schema import Schema


@dataclass(frozen=True)
class Requirement:
    """What a kernel asks of one tensor. A dimension order starts with the outermost axis."""

    argument: str
    #: As `at::ScalarType` names it.
    dtype: str
    dim_order: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    #: With its C++ namespace.
    name: str
    #: None at all accept everything.
    requirements: frozenset[Requirement] = frozenset()


@dataclass(frozen=True)
class Entry:
    schema: Schema
    #: The first that accepts a call runs it.
    kernels: tuple[Kernel, ...]
    #: Whether PyTorch has this schema already, so that only its kernels are registered.
    is_predefined: bool = False
    #: What its table asks for and will not get, for the user to be told.
    omissions: tuple[str, ...] = ()


def default_entry(schema: Schema) -> Entry:
    """An op that names no kernel has one that is named after it."""
    parts = schema.namespace, "native", schema.local_name.replace(".", "_")
    return Entry(schema, (Kernel("::".join(map(identifier, parts))),))


def merge(primary: Iterable[Entry], fallback: Iterable[Entry]) -> list[Entry]:
    """A call goes to the fallback's kernels only if none of the primary's accepts it."""
    merged = {entry.schema.name: entry for entry in primary}
    for entry in fallback:
        first = merged.setdefault(entry.schema.name, entry)
        if first is entry:
            continue
        if first.schema == entry.schema:
            kernels, omissions = _reachable(first.kernels + entry.kernels), entry.omissions
        else:
            kernels, omissions = first.kernels, (f"the fallback is not used: it is {entry.schema}",)
        omissions = tuple(dict.fromkeys(first.omissions + omissions))
        merged[entry.schema.name] = replace(first, kernels=kernels, omissions=omissions)
    return list(merged.values())


def _reachable(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    return tuple(
        kernel
        for at, kernel in enumerate(kernels)
        if not any(earlier.requirements <= kernel.requirements for earlier in kernels[:at])
    )


def select(entries: Sequence[Entry], names: Collection[str]) -> list[Entry]:
    """The ops with these names. A name with no overload stands for all of its overloads."""

    def names_of(entry: Entry) -> set[str]:
        return {entry.schema.name, replace(entry.schema, overload="").name}

    if unknown := set(names).difference(*map(names_of, entries)):
        raise InputError(f"there is no op named {', '.join(sorted(unknown))}")
    return [entry for entry in entries if not names_of(entry).isdisjoint(names)]
