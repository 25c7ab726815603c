"""Calls in a child process, so that code which crashes or hangs costs only that process.

It is a plain subprocess, since the workers of many executors may not use `multiprocessing`.
"""

import faulthandler
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

Result = TypeVar("Result")

#: Compilers keep their kernels here. No graph comes twice, so the user's own caches are spared.
_CACHE_VARIABLES = ("TRUEFOLD_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_GRACE_SECONDS = 5
_WATCHDOG_SAYS = "Timeout ("
#: The exit status of a process that `_kill` has ended.
_KILLED = signal.SIGTERM if sys.platform == "win32" else -signal.SIGKILL
#: A child is kept from Ctrl-C, which would look like a crash.
if sys.platform == "win32":
    _OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    _OWN_GROUP: dict[str, Any] = {"start_new_session": True}


class ChildError(Exception):
    """A call did not return. `how` is "crash" or "hang", and `log` is what it printed."""

    def __init__(self, how: str, cause: str, log: str) -> None:
        super().__init__(how, cause, log)
        self.how, self.cause, self.log = how, cause, log


class Child:
    """A process that lives from call to call, and is replaced when it is lost."""

    def __init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="truefold-fuzz-"))
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        #: How many calls the present process has answered.
        self.calls = 0

    def call(self, timeout: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, or whatever it raises, or ChildError."""
        process = self._running()
        assert process.stdin and process.stdout
        log = self._scratch / "log"
        log.write_bytes(b"")
        # The child has a watchdog of its own, which says where it hung. This one is in reserve.
        reserve = threading.Timer(timeout + _GRACE_SECONDS, _kill, [process.pid])
        reserve.daemon = True
        deadline = time.monotonic() + timeout
        reserve.start()
        try:
            _send(process.stdin, pickle.dumps((timeout, function, arguments)))
            has_returned, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            is_late = status == _KILLED and time.monotonic() > deadline
            self.stop()
            said = log.read_text(errors="replace")
            self._running()  # a child must be alive to delete the scratch folder if we are killed
            if is_late or (status == 1 and _WATCHDOG_SAYS in said):
                raise ChildError("hang", "no answer in time", said) from None
            raise ChildError("crash", _ending(status), said) from None
        except BaseException:
            self.stop()
            raise
        finally:
            reserve.cancel()
        self.calls += 1
        if not has_returned:
            raise result
        return result

    def close(self) -> None:
        """It may be called from any thread. The call in progress fails, as do later ones."""
        with self._starting:
            if process := self._process:
                _kill(process.pid)
                process.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _running(self) -> subprocess.Popen[bytes]:
        with self._starting:
            self._process = self._process or self._start()
            return self._process

    def _start(self) -> subprocess.Popen[bytes]:
        caches = {name: str(self._scratch / name) for name in _CACHE_VARIABLES}
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with open(self._scratch / "log", "ab") as log:
            return subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    f"from {__name__} import serve; serve()",
                    self._scratch,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **caches, "PYTHONPATH": search_path},
                **_OWN_GROUP,
            )

    def stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process as process:
                _kill(process.pid)
        self._process, self.calls = None, 0


def _send(pipe: IO[bytes], message: bytes) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _kill(leader: int) -> None:
    """End a child and, but for on Windows, the compilers that it has started."""
    with suppress(OSError):  # it has already ended
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def _ending(status: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"exit status {status}"


def serve() -> None:
    """The life of a child."""
    requests, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the callee prints is no answer
    faulthandler.enable()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests, inbox, sys.argv[1]], daemon=True).start()
    while True:
        timeout, function, arguments = pickle.loads(inbox.get())
        faulthandler.dump_traceback_later(timeout, exit=True)  # this needs no GIL, and no parent
        try:
            answer = True, function(*arguments)
        except Exception as error:
            answer = False, error
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()


def _listen(requests: IO[bytes], inbox: queue.SimpleQueue[bytes], scratch: str) -> None:
    """However the parent ends, its pipe closes, and the child follows it."""
    try:
        while True:
            inbox.put(pickle.load(requests))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        _kill(os.getpid())
