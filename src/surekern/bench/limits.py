"""What this machine can do at best, on the threads that kernels use."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from surekern.bench.workload import seconds
from surekern.core.arrays import empty_like
from surekern.core.numbers import FLOAT32
from surekern.core.threads import get_num_threads
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import launch, workers_of
from surekern.cpu.memory import BUNDLE, load_bundle
from surekern.cpu.streaming import can_stream, fence, store_whole
from surekern.cpu.target import ISA, MACHINE, NATIVE
from surekern.cpu.team import Team, team_for
from surekern.cpu.tiles import tile_product
from surekern.cpu.types import In, Out, Real
from surekern.cpu.vector import lanes_of

_MR, _NV, _LANES = ISA.mr, ISA.nv, ISA.vector_bytes // 4
_DEPTH, _REPEATS = 4096, 200
_multiply = tile_product([(_MR, _NV)])


@helper
def _multiply_often(task: int, worker: int, values: In[Real], sink: Out[Real]) -> None:
    for _ in range(_REPEATS):
        # The operands stay in the first-level cache.
        tile = sink[task * _MR * _NV * _LANES :]
        _multiply(
            _MR,
            _NV,
            len(values) - _LANES * _NV,
            values,
            1,
            1,
            values,
            _LANES,
            0,
            tile,
            _NV * _LANES,
        )


@kernel
def _arithmetic(team: Team, values: In[Real], sink: Out[Real]) -> None:
    launch(team, _multiply_often, len(sink) // (_MR * _NV * _LANES), values, sink)


@cache
def multiply_adds_per_second() -> float:
    """Return the float32 rate of a register tile."""
    values = np.ones(_DEPTH + _LANES * _NV, FLOAT32)
    sink = np.empty(get_num_threads() * _MR * _NV * _LANES, FLOAT32)
    return (
        sink.size
        * _DEPTH
        * _REPEATS
        / seconds(lambda: _arithmetic[FLOAT32](team_for(math.inf), values, sink))
    )


@helper
def _copy_share(
    task: int, worker: int, tasks: int, source: In[Real], to: Out[Real], streaming: bool
) -> None:
    step = BUNDLE * lanes_of(to)
    bundles = len(to) // step
    for i in range(task * bundles // tasks, (task + 1) * bundles // tasks):
        store_whole(to, i * step, load_bundle(source, i * step), streaming)
    fence(streaming)


@kernel
def _copy(team: Team, source: In[Real], to: Out[Real], streaming: bool) -> None:
    launch(
        team,
        _copy_share,
        workers_of(team),
        workers_of(team),
        source,
        to,
        streaming and can_stream(to),
    )


@lru_cache(maxsize=1)
def seconds_to_copy(size: int) -> float:
    """Return the time to copy `size` bytes to a new array, by the faster kind of store."""
    source = empty_like(np.empty(size // 4 or 1, FLOAT32))
    source.fill(1)

    def copy(streaming: bool) -> None:
        _copy[FLOAT32](team_for(size / 30), source, empty_like(source), streaming)

    return min(seconds(lambda: copy(False)), seconds(lambda: copy(True)))


def machine() -> dict[str, Any]:
    return {
        "cpu": MACHINE[1],
        "instruction_set": NATIVE,
        "threads": get_num_threads(),
        "gflops": round(2e-9 * multiply_adds_per_second(), 1),
    }
