"""Compiling one piece of code for each kind of inputs that it meets, and choosing among those."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, starmap
from types import GetSetDescriptorType
from typing import Any

import numpy as np

from refimpl.errors import OutOfRoomError, TraceError, TruefoldError
from refimpl.frontends.numpy.recording import NeedsValueError, PrefersValueError, Unknowns, line_of
from refimpl.frontends.numpy.tracing import tidied
from refimpl.frontends.numpy.traps import TRAPS, errstate, has_traps
from refimpl.frontends.python.entries import MISS, Entry, Refusal, write_entry
from refimpl.frontends.python.explaining import Journal
from refimpl.frontends.python.flow.attempts import Attempt
from refimpl.frontends.python.guards import Source
from refimpl.frontends.python.inputs import Guarded, History
from refimpl.frontends.python.proxies import find
from refimpl.frontends.python.purity import is_mutable_class
from refimpl.frontends.python.results import NotDataError, Results
from refimpl.frontends.python.target import Run, Target
from refimpl.frontends.python.work import work_saved
from refimpl.frontends.shared.interleaving import interleave_inputs
from refimpl.ir.graph import Graph, Node
from refimpl.ir.types import Array
from refimpl.ir.verify import verify
from refimpl.locks import fork_safe_lock
from refimpl.ops.custom import definitions_in
from refimpl.ops.precision import settings
from refimpl.ops.sources import Constant

#: The most specialisations that are kept where there is no other limit.
_REMEMBERED = 1024
#: In elements, for a list whose length only a run can tell.
_FIRST_ROOM, _MOST_ROOM = 1 << 14, 1 << 29
#: So many of an object's members are looked at to tell roughly how large its arrays are.
_SAMPLE = 32


class Session:
    """What the pieces of one jitted function share."""

    def __init__(self, target: Target, is_strict: bool) -> None:
        self.target, self.is_strict = target, is_strict
        self.journal, self.lock = Journal(), fork_safe_lock()
        #: Goes up whenever compiled code runs in a function that was split.
        self.compiled_runs = 0
        self._programs: dict[Hashable, Run] = {}

    def program_for(self, graph: Graph, where: str) -> tuple[Run, bool]:
        """A program, and whether it is new. Traces under other guards often give the same graph."""
        key = _structure(graph), *settings.get().items(), *definitions_in(graph).values()
        if is_new := key not in self._programs:
            if len(self._programs) >= _REMEMBERED:
                self._programs.clear()
            self._programs[key] = self.target.compile(graph)
            self.journal.compiled(where, graph)
        return self._programs[key], is_new


@dataclass(frozen=True)
class Policy:
    #: How many values of one thing are compiled, and how many specialisations in all.
    patience: float
    limit: float
    #: The least time that compiling must save, in nanoseconds, or None to compile anything.
    least_work: int | None


class Site:
    """A function or a run of its statements, and its specialisations.

    Each is an *entry*: a function that checks its guards, and gives `MISS` if one fails. `code`
    runs the site in a trace, given the `Guarded` that collects guards and a stand-in for each of
    `sources`.
    """

    def __init__(
        self,
        session: Session,
        where: str,
        code: Callable[..., Any],
        sources: Sequence[Source],
        policy: Policy,
    ) -> None:
        self.session, self.where, self._code = session, where, code
        self._sources, self._policy = sources, policy
        #: The newest is first. The tuple is replaced whole, so that calls need no lock.
        self.entries: tuple[Entry, ...] = ()
        self._refusals: dict[Hashable, Refusal] = {}
        self._history = History(policy.patience)
        self._facts: dict[str, tuple[str, str]] = {}
        self._attempts = 0
        self._room = _FIRST_ROOM

    def __call__(self, values: tuple[Any, ...]) -> Any:
        """What the code gives for these values, or else a `Refusal`, if nothing has been done."""
        while type(result := self._run(values)) is Refusal and self._makes_room(result):
            pass
        return result

    def _makes_room(self, refusal: Refusal) -> bool:
        """If a list has outgrown its room, the code is to be compiled again with more."""
        if not isinstance(refusal.error, OutOfRoomError) or self._room >= _MOST_ROOM:
            return False
        self._room, self.entries = self._room * 8, ()
        return True

    def _run(self, values: tuple[Any, ...]) -> Any:
        entries = self.entries
        for entry in entries:
            if (result := entry(values)) is not MISS:
                return result
        if has_traps(errstate(None)):
            return Refusal(f"{TRAPS}, at {self.where}")
        kinds = tuple(map(_kind, values))
        if refusal := self._refusals.get(kinds):
            return refusal
        with self.session.lock:  # another thread may have compiled meanwhile
            found = self._specialise(values) if self.entries is entries else self
        if not isinstance(found, Refusal):
            if (result := found(values)) is not MISS:
                return result
            self.entries = entries
            found = Refusal(f"what it reads changes as it is read, at {self.where}")
        self._refusals[kinds] = found
        return found

    def forget(self, refusal: Refusal) -> None:
        """Python raised too, so the fault was in the call, and a like call may well compile."""
        self._attempts += 1
        if self._attempts <= self._policy.limit:
            known = self._refusals.items()
            self._refusals = {kinds: other for kinds, other in known if other is not refusal}

    def _specialise(self, values: tuple[Any, ...]) -> Entry | Refusal:
        if len(self.entries) >= self._policy.limit:
            return Refusal(f"it has been compiled {len(self.entries)} times, at {self.where}")
        has_symbols, attempt = True, Attempt(room=self._room, has_run_out=self._room > _FIRST_ROOM)
        while True:
            reader = Guarded(self._history, self.session.target, has_symbols, attempt)
            reader.recording.is_strict = self.session.is_strict
            try:
                results, graph = self._trace(reader, values)
                break
            except Exception as error:
                unknowns = error.unknowns if isinstance(error, NeedsValueError) else frozenset()
                may_get_further = self._learn_from(error, reader, unknowns)
                has_used_symbols = reader.recording.sizes or reader.recording.bound_sizes
                if not may_get_further and has_symbols and has_used_symbols and not unknowns:
                    may_get_further, has_symbols = True, False  # the symbols may be at fault
                may_get_further = may_get_further or attempt.give_up_region(error)
                if not may_get_further and (
                    self.session.is_strict or not reader.recording.has_python
                ):
                    raise
                is_trivial = isinstance(error, NotDataError) and self._policy.least_work is not None
                cause = "" if is_trivial or may_get_further else _cause(error, self.where)
                # A traceback holds each frame on the stack, and so the caller's variables.
                for caught in filter(None, (error, reader.recording.refusal)):
                    caught.__traceback__ = caught.__context__ = caught.__cause__ = None
                if not may_get_further:
                    return Refusal(cause, reader.position)
            finally:
                reader.release()
        least_work = self._policy.least_work
        if (
            least_work is not None
            and (saved := work_saved(graph, reader.recording.sizes)) <= least_work
        ):
            cause = f"there is too little work to gain by compiling, at {self.where}"
            return Refusal(cause if saved else "")
        program = self._program(reader, graph)
        entry = write_entry(reader, results, graph, program, len(values), least_work)
        self.entries = (entry, *self.entries[:_REMEMBERED])
        return entry

    def _learn_from(self, error: Exception, reader: Guarded, unknowns: Unknowns) -> bool:
        """Whether another trace may get further. The remedies that cost the least come first."""
        history, attempt, places = self._history, reader.attempt, reader.places_of(unknowns)
        if isinstance(error, PrefersValueError) and not places <= history.preferred:
            history.preferred |= places
            return True
        return attempt.adjust(error) or attempt.give_up_loop(error) or history.need(places)

    def _trace(self, reader: Guarded, values: tuple[Any, ...]) -> tuple[Results, Graph]:
        with reader.recording as recording:
            stand_ins = starmap(reader.lift, zip(values, self._sources, strict=True))
            try:
                returned = self._code(reader, *stand_ins)
            except Exception as error:
                str(error)  # if that needs a number, a trace with its value gives the true message
                raise
            if recording.refusal:
                raise recording.refusal
            results = Results(reader, returned)
        reader.require_unchanged()
        reader.require_distinct(left_out={operand.variable for operand in reader.inputs})
        updates = {
            value: storage.contents.value
            for value, storage in reader.storages.items()
            if storage.contents.value is not value
        }
        reader.require_writable()
        reader.require_same_signs()
        graph = recording.builder.finish(tuple(results.outputs), updates)
        graph = tidied(interleave_inputs(_with_constants(graph, reader.frozen), reader.interleaved))
        sizes = recording.sizes
        if any(node.op.with_sizes(sizes).verdict() is False for node in _checks(graph)):
            raise TraceError("these sizes need a program of their own")
        return results, verify(_without_unread(graph, keeps_all=not recording.has_python))

    def _program(self, reader: Guarded, graph: Graph) -> Run | None:
        if not graph.results and not graph.has_effect:
            return None
        program, is_new = self.session.program_for(graph, self.where)
        if is_new and self.entries:
            self.session.journal.recompiled(self.where, self._facts, reader.facts)
        self._facts = reader.facts
        return program


def _with_constants(graph: Graph, frozen: dict[Any, Array]) -> Graph:
    constants = (Node(Constant(array, value.name), (), (value,)) for value, array in frozen.items())
    inputs = tuple(value for value in graph.inputs if value not in frozen)
    return dataclasses.replace(graph, inputs=inputs, nodes=(*constants, *graph.nodes))


def _without_unread(graph: Graph, keeps_all: bool) -> Graph:
    """An input that only gives a symbol its value stays. On a GPU, any may say where results go."""
    inputs = [
        value
        for value in graph.inputs
        if keeps_all or value in graph.reads or value in graph.updates or not _is_static(value)
    ]
    return dataclasses.replace(graph, inputs=tuple(inputs))


def _is_static(value: Any) -> bool:
    return all(isinstance(size, int) for size in value.type.shape)


def _checks(graph: Graph) -> list[Any]:
    return [node for node in graph.walk() if node.op.name == "check"]


def _structure(graph: Graph) -> Hashable:
    """Equal for graphs that differ only in the names of their inputs."""
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    number = {value: position for position, value in enumerate(values)}.__getitem__
    return (
        tuple(value.type for value in graph.inputs),
        tuple((_op_key(node), node.source, *map(number, node.inputs)) for node in graph.nodes),
        tuple(map(number, graph.outputs)),
        tuple(map(number, graph.updates)),
        tuple(map(number, graph.updates.values())),
    )


def _op_key(node: Node) -> object:
    return (type(node.op), str(node.op.attributes)) if node.op.name == "custom_call" else node.op


def _kind(value: Any) -> object:
    """A rough description. Python is always right, so a refusal needs no exact guards."""
    if type(value) is np.ndarray:
        return value.dtype, value.ndim, value.size.bit_length() // 2, value.flags.c_contiguous
    if value is None or type(value) is bool:
        return value
    kind: Any = type(value)
    if (members := _members_of(kind)) is None:
        return kind
    sample = list(islice(members(value), _SAMPLE))
    largest = max([0] + [member.size for member in sample if type(member) is np.ndarray])
    return kind, largest.bit_length() // 2


@lru_cache(maxsize=_REMEMBERED)
def _members_of(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    """What reads the items or the attributes of such an object, and runs none of its code."""
    for container, read in (dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__):
        if issubclass(kind, container):
            return read
    attributes = find(kind, "__dict__")[0]
    if is_mutable_class(kind) and type(attributes) is GetSetDescriptorType:
        return lambda instance: attributes.__get__(instance).values()
    return None


def _cause(error: Exception, where: str) -> str:
    if getattr(error, "located", False):
        return str(error)
    line = line_of(error) or where
    what = "" if isinstance(error, TruefoldError) else f"its trace raises {type(error).__name__}: "
    return f"{what}{error}, at {line}"
