"""Running a function of which only parts can be compiled.

Each block is tried as one *stretch*. If a statement is refused, the statements before it are a
stretch, and so are those from it on. A statement that is refused at the start of its stretch runs
in Python, and the blocks in it and the functions that it calls are treated in the same way.
"""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from traceback import walk_tb
from types import CellType, CodeType, FunctionType
from typing import Any

from refimpl.frontends.numpy.recording import NeedsValueError, line_name
from refimpl.frontends.python import scopes
from refimpl.frontends.python.entries import Refusal
from refimpl.frontends.python.flow.exits import Flag
from refimpl.frontends.python.flow.forms import UNBOUND
from refimpl.frontends.python.flow.state import contents
from refimpl.frontends.python.guards import Source
from refimpl.frontends.python.inputs import Guarded
from refimpl.frontends.python.outlining import Outliner, Statement
from refimpl.frontends.python.results import Variable
from refimpl.frontends.python.specialising import Policy, Session, Site

#: The cell of each variable, during one call.
Frame = defaultdict[str, CellType]
#: Given a callable and whether a Python loop is around the call: what to call in its place.
Callee = Callable[[bool, Any], Any]

_RETRIES = {0, *(16**power for power in range(1, 8))}
#: A loop in Python looks for something to compile in at least so many of its steps.
_TRIAL_STEPS = 16


def policy_for_part(session: Session, is_in_loop: bool) -> Policy:
    """A part is compiled only if that pays, and a loop counter must not exhaust the limit."""
    if is_in_loop:
        return Policy(patience=1, limit=8, least_work=session.target.least_work)
    return Policy(patience=4, limit=32, least_work=0)


def run_refused(
    site: Site, refusal: Refusal, plain: Callable[[], Any], split: Callable[[], Any]
) -> Any:
    """Splitting costs a little at each statement, so it is given up while it gains nothing."""
    session, runs = site.session, refusal.vain_runs
    before = session.compiled_runs
    try:
        if refusal.position is None:
            session.journal.in_python(refusal.cause)
            return plain()
        # The path through the code may change, so it is tried again, but ever more seldom.
        return split() if runs is None or runs in _RETRIES else plain()
    except Exception:
        site.forget(refusal)
        raise
    finally:
        refusal.vain_runs = None if runs is None or session.compiled_runs > before else runs + 1


class SplitFunction:
    """The code of one function, in one module."""

    def __init__(
        self,
        session: Session,
        outliner: Outliner,
        module: dict[str, Any],
        callee: Callee,
        is_in_loop: bool,
    ) -> None:
        self.session, self.outliner, self.module, self.callee = session, outliner, module, callee
        self._binder = outliner.binder()
        self.as_locals = _AsLocals(outliner)
        self._body = _Block(self, outliner.function.body, outliner.quoted, is_in_loop)

    def __call__(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        bind = FunctionType(self._binder, self.module, None, function.__defaults__)
        bind.__kwdefaults__ = function.__kwdefaults__
        frame: Frame = defaultdict(CellType)
        frame.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        frame.update((name, CellType(value)) for name, value in bind(*args, **kwargs).items())
        exit = self._body.run(frame)
        return exit and exit[0]

    def execute(self, code: CodeType, frame: Frame, *args: Any) -> Any:
        cells = tuple(map(frame.__getitem__, code.co_freevars))
        with self.as_locals:
            return FunctionType(code, self.module, None, None, cells)(*args)


class _AsLocals:
    """Here every variable is a cell. For an unbound one, this raises what a local would."""

    def __init__(self, outliner: Outliner) -> None:
        self._names = outliner.variables - set(outliner.code.co_freevars)
        self._function = outliner.code.co_name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is not NameError or error.name not in self._names:
            return
        *_, (frame, _) = walk_tb(traceback)  # to a closure, it really is a free variable
        if "free variable" in str(error) and frame.f_code.co_name == self._function:
            text = f"cannot access local variable {error.name!r} where it is not associated"
            raise UnboundLocalError(f"{text} with a value").with_traceback(traceback) from None


class _Block:
    def __init__(
        self, owner: SplitFunction, statements: list[ast.stmt], live: set[str], is_in_loop: bool
    ) -> None:
        """`live` are the variables that may be read once the block is left, in whatever way."""
        self.owner, self.is_in_loop = owner, is_in_loop
        self.statements = owner.outliner.flattened(statements)
        #: The variables that are live before each statement, and after the last.
        self.live = [own | live for own in _liveness(self.statements)]
        for statement, after in zip(self.statements, self.live[1:], strict=True):
            statement.live = after
        self._stretch = functools.cache(functools.partial(_Stretch, self))
        self._in_python = functools.cache(functools.partial(_InPython, self))

    def temporaries_ended(self, start: int, stop: int) -> list[str]:
        """Those that these statements are the last to use, and whose arrays can then be freed."""
        mentioned = {
            name for statement in self.statements[start:stop] for name in statement.mentioned
        }
        return sorted((mentioned - self.live[stop]) & self.owner.outliner.temporaries.keys())

    def run(
        self, frame: Frame, stop: int | None = None, start: int = 0, is_probe: bool = False
    ) -> Any:
        stretch = self._stretch(start, len(self.statements) if stop is None else stop)
        if type(outcome := stretch.attempt(frame)) is not Refusal:
            return outcome
        if is_probe and outcome.vain_runs:
            outcome.vain_runs = 0
        plain = functools.partial(stretch.run_plain, frame)
        return run_refused(
            stretch.site, outcome, plain, lambda: self._split(frame, stretch, outcome)
        )

    def _split(self, frame: Frame, stretch: _Stretch, refusal: Refusal) -> Any:
        """A loop, since a block may have more statements in Python than the stack has room for."""
        start, stop = stretch.start, stretch.stop
        while (position := refusal.position) is not None:
            if position > start:
                exit, start = self.run(frame, position, start), position
            else:
                self.owner.session.journal.in_python(refusal.cause)
                exit, start = self._in_python(start).run(frame), start + 1
            if exit is not None or start == stop:
                return exit
            stretch = self._stretch(start, stop)
            if type(refusal := stretch.attempt(frame)) is not Refusal:
                return refusal
        self.owner.session.journal.in_python(refusal.cause)
        return stretch.run_plain(frame)


class _Stretch:
    def __init__(self, block: _Block, start: int, stop: int) -> None:
        self._owner = owner = block.owner
        self.start, self.stop = start, stop
        outliner, self._statements = owner.outliner, block.statements[start:stop]
        self._inputs = sorted(filter(outliner.is_variable, _liveness(self._statements)[0]))
        #: Each variable that it leaves for later code, and the last statement that may assign it.
        self._outputs = {
            name: position
            for position, statement in enumerate(self._statements, start)
            for name in sorted(statement.assigned & block.live[stop])
            if outliner.is_variable(name)
        }
        self._ended = block.temporaries_ended(start, stop)
        #: Compiled code skips a store that nothing reads, but the old value must still be released.
        self._overwritten = sorted(
            {name for statement in self._statements for name in statement.killed} - block.live[stop]
        )
        sources = [
            Source(f"a{number}", name, outliner.temporaries.get(name, name), is_argument=True)
            for number, name in enumerate(self._inputs)
        ]
        lines = [
            line or 0
            for statement in self._statements
            for line in (statement.node.lineno, statement.node.end_lineno)
        ]
        where = line_name(outliner.code.co_filename, min(lines))
        where += f"-{max(lines)}" * (max(lines) > min(lines))
        policy = policy_for_part(owner.session, block.is_in_loop)
        self.site = Site(owner.session, where, self._trace, sources, policy)

    @functools.cached_property
    def _traced(self) -> CodeType:
        return self._owner.outliner.traced(self._statements)

    @functools.cached_property
    def _plain(self) -> CodeType:
        return self._owner.outliner.plain(self._statements)

    def _trace(self, reader: Guarded, *values: Any) -> tuple[Any, ...]:
        reader.position = self.start
        frame: Frame = defaultdict(CellType)
        for name, value in zip(self._inputs, values, strict=True):
            if value is not UNBOUND:
                frame[name].cell_contents = value
        cells = tuple(map(frame.__getitem__, self._traced.co_freevars))
        exit = FunctionType(self._traced, reader.namespace(self._owner.module), None, None, cells)()
        if type(exit) is Flag:
            cause = "data decides whether the function goes on, and only Python can run the rest"
            raise NeedsValueError(cause, frozenset([exit.origin]))
        return exit, *(Variable(contents(frame[name]), at) for name, at in self._outputs.items())

    def attempt(self, frame: Frame) -> Any:
        """The exit, once compiled code has done the work, or else a refusal."""
        outcome = self.site(tuple([contents(frame[name]) for name in self._inputs]))
        if type(outcome) is Refusal:
            return outcome
        self._owner.session.compiled_runs += 1
        for name, value in zip(self._outputs, outcome[1:], strict=True):
            if value is not UNBOUND:
                frame[name].cell_contents = value
        _drop(frame, self._ended + self._overwritten if outcome[0] is None else self._ended)
        return outcome[0]

    def run_plain(self, frame: Frame) -> Any:
        exit = self._owner.execute(self._plain, frame, self._owner.as_locals)
        _drop(frame, self._ended)
        return exit


class _InPython:
    """One statement that Python runs."""

    def __init__(self, block: _Block, position: int) -> None:
        self._owner, statement = block.owner, block.statements[position].node
        self._code, blocks = block.owner.outliner.opened(block.statements[position])
        self._ended = block.temporaries_ended(position, position + 1)
        is_loop = isinstance(statement, ast.For | ast.While)
        live = set(block.live[position + 1])
        if not isinstance(statement, ast.If):  # any of its blocks may run after any other
            later = blocks if is_loop else blocks[1:]
            live |= {name for statements in later for name in scopes.exposed(statements)}
            live |= scopes.read(*_headers(statement))
        self._blocks = [_Block(block.owner, it, live, block.is_in_loop or is_loop) for it in blocks]
        repeats = any(isinstance(node, ast.comprehension) for node in scopes.own_nodes(statement))
        self._callee = functools.partial(block.owner.callee, block.is_in_loop or repeats)

    def run(self, frame: Frame) -> Any:
        def run_block(number: int) -> Any:
            return self._blocks[number].run(frame, is_probe=probing.is_probe)

        owner, probing = self._owner, _Probing(self._owner.session)
        opens = probing.opens_next_step
        exit = owner.execute(self._code, frame, run_block, self._callee, opens, owner.as_locals)
        _drop(frame, self._ended)
        return exit


class _Probing:
    """Until a loop reaches compiled code, ever fewer of its steps pay for looking for some."""

    def __init__(self, session: Session) -> None:
        self._session, self._before, self._step = session, session.compiled_runs, -1
        #: Whether this step stands for many that have not looked.
        self.is_probe = False

    def opens_next_step(self) -> bool:
        self._step += 1
        if self._step < _TRIAL_STEPS or self._session.compiled_runs > self._before:
            self.is_probe = False
            return True
        self.is_probe = self._step.bit_count() == 1
        return self.is_probe


def _liveness(statements: Sequence[Statement]) -> list[set[str]]:
    """What these statements themselves may read, from each on, before they assign it."""
    live: list[set[str]] = [set()]
    for statement in reversed(statements):
        live.append(live[-1] - statement.killed | statement.exposed)
    return live[::-1]


def _headers(statement: ast.stmt) -> list[ast.AST]:
    """The parts that Python may evaluate after one of the statement's blocks."""
    if isinstance(statement, ast.Try):
        return [handler.type for handler in statement.handlers if handler.type]
    if isinstance(statement, ast.For | ast.While):
        return [statement.target if isinstance(statement, ast.For) else statement.test]
    return []


def _drop(frame: Frame, names: list[str]) -> None:
    for name in names:
        frame.pop(name, None)
