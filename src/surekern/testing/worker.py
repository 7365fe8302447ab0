"""The child process that kernels run in, so that a crash or a hang is only a failure."""

import atexit
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from surekern.testing.calls import Extra, Outcome, Request, execute
from surekern.testing.memory import Arena
from surekern.testing.report import FailureKind, Finding
from surekern.testing.shipping import pickles, users_modules

# Importing a kernel's libraries is not part of its time.
_LOAD_SECONDS = 600
_STDERR, _RETRIES = 2, 20
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from surekern.testing.worker import serve; serve(int(sys.argv[1]))"
)
# Threads that spin long after a call take the cores from the reference, and threads that sleep at
# once wake too late to race.
_IDLE_POOLS = {"GOMP_SPINCOUNT": "30000", "OPENBLAS_THREAD_TIMEOUT": "4"}

_lock = threading.RLock()
_is_worker = False


def _replace_lock() -> None:
    """The thread that held the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)


def serve(descriptor: int) -> None:
    """Answer the parent until it goes away."""
    global _is_worker
    _is_worker = True
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connection, arena, loaded = Connection(descriptor), Arena(), ({}, [])  # type: ignore[var-annotated]
    while True:
        try:
            message, seconds = connection.recv()
        except (EOFError, OSError):
            return
        # Ends a hung kernel even if the parent has been killed.
        signal.alarm(math.ceil(min(seconds, 1e8)) + 10)
        if isinstance(message, Request):
            reply: Any = execute(*loaded, message, arena)
            sys.stdout.flush()
        else:
            pickled, sys.path[:], folder, environment = message
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment)
            arena.trim()
            try:
                loaded, reply = pickle.loads(pickled), True
            except Exception:
                reply = False
        signal.alarm(0)
        connection.send(reply)


class _Lost(Exception):
    """The worker is gone."""

    def __init__(self, kind: FailureKind, message: str) -> None:
        self.finding = Finding(kind, message)


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            # What a kernel prints must not mix with a report.
            stdout=_STDERR,
            pass_fds=[theirs.fileno()],
            env=_IDLE_POOLS | dict(os.environ),
        )
        theirs.close()
        self._parent = os.getpid()
        self.is_suspect = False
        """A wrong kernel has run here, and may have corrupted the heap."""
        self.module_specs: dict[str, Any] = {}
        atexit.register(self.stop)

    @property
    def alive(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def stop(self) -> None:
        if self.alive:
            self._process.kill()
            self._process.wait()
        self._connection.close()
        atexit.unregister(self.stop)

    def ask(self, message: Any, seconds: float) -> Any:
        try:
            self._connection.send((message, seconds))
            if self._connection.poll(min(seconds, 1e6)):
                return self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self.stop()
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise _Lost(FailureKind.CRASH, f"it crashed its process with {how}") from None
        except BaseException:
            # After Ctrl-C, a late reply would be taken for the next call's.
            self.stop()
            raise
        self.stop()
        raise _Lost(FailureKind.HANG, f"it hung: a call passed the timeout of {seconds:g} s")

    def load(self, pickled: bytes) -> bool:
        try:
            return self.ask(
                (pickled, sys.path, os.getcwd(), _IDLE_POOLS | dict(os.environ)), _LOAD_SECONDS
            )
        except _Lost:
            return False


_worker: _Worker | None = None


def _running_worker() -> _Worker:
    global _worker
    if _worker is None or not _worker.alive:
        _worker = _Worker()
    return _worker


def _ship(value: Any) -> bytes | None:
    """Load a value into the worker, and return the pickle that did it."""
    modules = users_modules()
    specs = {name: module.__spec__ for name, module in modules.items()}
    # The worker's copy of a module that was reloaded here is stale.
    if _worker and any(_worker.module_specs.get(k, spec) is not spec for k, spec in specs.items()):
        _worker.stop()
    for pickled in pickles(value, modules):
        worker = _running_worker()
        worker.module_specs |= specs
        if worker.load(pickled):
            return pickled
    return None


class Runner:
    """Calls some functions in the worker or, if they cannot be sent there, in this process."""

    def __init__(
        self,
        functions: dict[str, Callable[..., Any]],
        extras: list[Any],
        isolate: bool,
        timeout: float,
    ) -> None:
        self._functions, self._extras, self._timeout = functions, extras, timeout
        self._numbers = {id(each): number for number, each in enumerate(extras)}
        self._arena = Arena()
        can_spawn = isolate and os.name == "posix" and not _is_worker
        self._pickled = _ship((functions, extras)) if can_spawn else None
        self._worker = _worker
        self.notes: list[str] = []

    @property
    def isolated(self) -> bool:
        return self._pickled is not None

    def stand_in(self, argument: Any) -> Any:
        return Extra(self._numbers[id(argument)]) if id(argument) in self._numbers else argument

    def mark_as_wrong(self) -> None:
        if self._worker and self.isolated:
            self._worker.is_suspect = True

    def _remotely(self, request: Request, pickled: bytes) -> Outcome:
        if not self._worker or not self._worker.alive:
            self._worker = _running_worker()
            self._worker.load(pickled)
        try:
            outcome: Outcome = self._worker.ask(request, self._timeout)
        except _Lost as lost:
            if lost.finding.kind != FailureKind.CRASH or not self._worker.is_suspect:
                return Outcome([], [], lost.finding)
            for _ in range(_RETRIES):
                if (outcome := self._remotely(request, pickled)).fault:
                    return outcome
            self.notes.append(
                f"{lost.finding.message} once, where a wrong kernel had run before it"
            )
        if outcome.fault and "CUDA" in outcome.fault.message:
            # A CUDA context refuses all work after an illegal access.
            self._worker.stop()
        return outcome

    def __call__(self, request: Request) -> Outcome:
        if self._pickled is None:
            outcome = execute(self._functions, self._extras, request, self._arena)
        else:
            outcome = self._remotely(request, self._pickled)
        if outcome.request_error:
            raise ValueError(outcome.request_error)
        return outcome


@contextmanager
def quietly() -> Iterator[None]:
    """Hold the worker for one check. Extreme fills overflow on purpose, so nothing warns."""
    with _lock, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
