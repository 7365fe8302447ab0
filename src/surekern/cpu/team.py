"""Which threads run a job.

The first choice is OpenMP's pool, which PyTorch shares. libgomp hangs after a fork, so a forked
child, like a system without libgomp, starts threads afresh for jobs large enough to repay that.
"""

import ctypes
import math
import os
import time
from enum import IntEnum
from functools import cache
from typing import TypeAlias

import numpy as np

from surekern.core.cpu_count import LIBGOMP
from surekern.core.forks import is_forked
from surekern.core.threads import get_num_threads
from surekern.cpu.types import Out

Team: TypeAlias = Out[np.int64]
"""What `launch` needs to know, indexed by `Slot`."""


class Slot(IntEnum):
    SIZE = 0
    """Threads to start. OpenMP recreates its threads whenever this changes."""
    WORKERS = 1
    """Threads that may take tasks."""
    LOST = 2
    """Set by a launch that took longer than one thread would have: the nanoseconds lost."""
    GOMP_PARALLEL = 3
    CLOCK_GETTIME = 4
    PTHREAD_CREATE = 5
    PTHREAD_JOIN = 6
    OMP_GET_THREAD_NUM = 7


# The least work, in nanoseconds on one core, that repays each kind of launch. Tuned on Zen 3.
_POOLED_WORK = 6_000
_SPAWNED_WORK = 600_000

# After a launch loses time, jobs stay serial for as long again. One stall may be chance, so the
# pause only grows, up to the limit, while each new stall follows soon after the last pause.
_SOON_NS = 50_000_000
_MAX_PAUSE_NS = 1_000_000_000

_LOST = int(Slot.LOST)
_serial_until = _pause = 0


def _address(library: str | None, name: str) -> int:
    try:
        return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0
    except (OSError, AttributeError, TypeError):
        return 0


@cache
def _end_pool_at_each_fork() -> None:
    """Otherwise our use of the pool would hang a child's PyTorch. The next job restarts it."""
    # The C library's hook also runs for forks that skip Python's hooks. It passes no argument,
    # and libgomp ignores the one that this function declares.
    pause = _address(LIBGOMP, "omp_pause_resource_all")
    register = _address(None, "__register_atfork") or _address(None, "pthread_atfork")
    if pause and register:
        ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(register)(pause, None, None, None)


@cache
def _team(size: int, workers: int, pid: int) -> tuple[Team, float, memoryview]:
    """Return a team, the least work that repays it, and a view of it that is quicker to read.

    `pid` is only part of the cache key, so that a forked child never gets its parent's team.
    """
    team, least_work = np.zeros(len(Slot), np.int64), math.inf
    team[Slot.SIZE], team[Slot.WORKERS] = size, workers
    if size > 1 and not is_forked() and (pool := _address(LIBGOMP, "GOMP_parallel")):
        team[Slot.GOMP_PARALLEL], team[Slot.CLOCK_GETTIME] = pool, _address(None, "clock_gettime")
        _end_pool_at_each_fork()
        team[Slot.OMP_GET_THREAD_NUM] = _address(LIBGOMP, "omp_get_thread_num")
        least_work = _POOLED_WORK
    elif size > 1 and (spawn := _address(None, "pthread_create")):
        team[Slot.PTHREAD_CREATE], team[Slot.PTHREAD_JOIN] = spawn, _address(None, "pthread_join")
        least_work = _SPAWNED_WORK
    return team, least_work if workers > 1 else math.inf, team.data


SERIAL = _team(1, 1, os.getpid())[0]


def team_for(work: float, max_workers: int = 1 << 30) -> Team:
    """Return the team for a job of about `work` nanoseconds on one core."""
    global _serial_until, _pause
    if work < _POOLED_WORK:
        return SERIAL
    size = get_num_threads()
    team, least_work, slots = _team(size, size if size < max_workers else max_workers, os.getpid())
    if slots[_LOST]:
        now = time.monotonic_ns()
        _pause = min(4 * _pause if now < _serial_until + _SOON_NS else slots[_LOST], _MAX_PAUSE_NS)
        _serial_until, slots[_LOST] = now + _pause, 0
    return SERIAL if work < least_work or time.monotonic_ns() < _serial_until else team
