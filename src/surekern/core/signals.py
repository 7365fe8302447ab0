"""Deferring signal handlers around code that an exception must not interrupt.

Python runs a handler between any two bytecodes. Its exception is discarded inside a finalizer,
a weakref callback, a ctypes callback or a fork hook, and leaves an import half executed.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

# A signal that is repeated this long after its first arrival is handled at once, so that Ctrl-C
# can still stop code that hangs.
_MAX_DEFERRAL_SECONDS = 20
_SIGACTION_BYTES = 256
_SIGNAL_NUMBERS: list[int] = sorted(signal.valid_signals())

_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0


class PendingSignal(NamedTuple):
    handler: Callable[[int, FrameType | None], Any]
    arrival_time: float


def _replace_handler(signal_number: int, handler: Any) -> None:
    """Replace only the Python handler: `signal.signal` also resets the native one and its flags."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(signal_number, None, action)
    signal.signal(signal_number, handler)
    _sigaction(signal_number, action, None)


@contextmanager
def record_signals(pending: dict[int, PendingSignal]) -> Iterator[None]:
    """Within the block, add arriving signals to `pending` instead of running their handlers."""
    handlers = {n: handler for n in _SIGNAL_NUMBERS if callable(handler := signal.getsignal(n))}
    recording_pid: int | None = os.getpid()

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        # This can outlive the block: in a forked child, or in a handler that chains to it.
        if os.getpid() == recording_pid:
            arrival = PendingSignal(handlers[signal_number], time.monotonic())
            first_arrival = pending.setdefault(signal_number, arrival)
            if arrival.arrival_time - first_arrival.arrival_time < _MAX_DEFERRAL_SECONDS:
                return
            del pending[signal_number]
        handlers[signal_number](signal_number, frame)

    try:
        # Outside the main thread no handler runs, and none can be replaced.
        with suppress(ValueError):
            for signal_number in handlers:
                _replace_handler(signal_number, record_signal)
        yield
    finally:
        try:
            for signal_number, handler in handlers.items():
                if signal.getsignal(signal_number) is record_signal:
                    _replace_handler(signal_number, handler)
        finally:
            recording_pid = None


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run the handlers of the signals that arrive within the block at its end."""
    pending: dict[int, PendingSignal] = {}
    try:
        with record_signals(pending):
            yield
    finally:
        # Every handler runs, even if an earlier one raises.
        with ExitStack() as handler_calls:
            for signal_number, arrival in reversed(pending.items()):
                handler_calls.callback(arrival.handler, signal_number, sys._getframe())
