"""Work that is left until first use: imports and compilation."""

# Fork hooks run in reverse order of registration. A loading thread needs the locks that these
# modules' hooks take, so ours must be registered after theirs and wait before they run.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any

import numpy as np

from surekern.core.signals import PendingSignal, defer_signals, record_signals

_NUMBA_LOCK_MODULE = "numba.core.compiler_lock"
# A signal is sent again once `os.fork` has returned: until then, its exception would be discarded.
_RESEND_DELAY_SECONDS = 0.05

_lock = threading.RLock()
_loading_pid: int | None = None
# Only the thread that holds `_lock` across a fork uses these.
_fork_cleanup = ExitStack()
_signals_during_fork: dict[int, PendingSignal] = {}


@contextmanager
def guard_loading() -> Iterator[None]:
    """Make other loads, forks and signal handlers wait, as they would see the block half done."""
    global _loading_pid
    if _loading_pid not in (None, os.getpid()):
        raise RuntimeError(
            "this process was forked, without Python's fork hooks, while another thread was "
            "loading a kernel. Let the first calls finish before forking"
        )
    # Computing a kernel's constants underflows, whatever the caller has passed to `np.seterr`.
    with _lock, defer_signals(), np.errstate(all="ignore"):
        outer_pid, _loading_pid = _loading_pid, os.getpid()
        try:
            yield
        finally:
            _loading_pid = outer_pid


@cache
def imported(name: str) -> Any:
    """Return "module" or "module:attribute"."""
    with guard_loading():
        return resolve_name(name if ":" in name else f"{name}:")


def _wait_before_fork() -> None:
    global _fork_cleanup, _signals_during_fork
    # An exception would not cancel the fork: Python would discard it, and fork without the lock.
    cleanup, pending = ExitStack(), dict[int, PendingSignal]()
    cleanup.enter_context(record_signals(pending))
    cleanup.enter_context(_lock)
    # Loading a kernel needs this lock too, which the user's own Numba code may hold.
    if numba_lock := getattr(sys.modules.get(_NUMBA_LOCK_MODULE), "global_compiler_lock", None):
        cleanup.enter_context(numba_lock)
    _fork_cleanup, _signals_during_fork = cleanup, pending


def _resume_parent() -> None:
    pending = _signals_during_fork
    _fork_cleanup.close()
    for signal_number, arrival in pending.items():
        # An asyncio loop has already read the signal from its wakeup descriptor.
        if getattr(arrival.handler, "__name__", None) != "_sighandler_noop":
            arguments = threading.get_ident(), signal_number
            threading.Timer(_RESEND_DELAY_SECONDS, signal.pthread_kill, arguments).start()


def _resume_child() -> None:
    global _loading_pid
    _loading_pid = None
    _fork_cleanup.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_before_fork, after_in_parent=_resume_parent, after_in_child=_resume_child
    )
