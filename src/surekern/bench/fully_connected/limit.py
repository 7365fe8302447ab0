"""The rate at which this machine can multiply bytes exactly."""

import math
from functools import cache

import numpy as np

from surekern.bench.workload import seconds
from surekern.core.threads import get_num_threads
from surekern.cpu.arithmetic import BYTES
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import launch
from surekern.cpu.products import strip_tile
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import In, Out, Stored
from surekern.ops.fully_connected.cpu.strips import aligned_zeros

# Unlike a real product's weights, both operands are as wide as the instruction takes them.
_multiply, _MR, _NR, _ = strip_tile(
    BYTES._replace(right=BYTES.left, widen=lambda code, b: b), fetches=False
)
_DEPTH, _REPEATS = 256 * BYTES.group, 4000
_LINE, _STEP = 64 // BYTES.left.itemsize, BYTES.lanes * BYTES.group


@helper
def _multiply_often(task: int, worker: int, values: In[Stored], sink: Out[np.int32]) -> None:
    sums = sink[task * _MR * _NR :]
    for _ in range(_REPEATS):
        left = _NR
        while left:
            # The operands lie over one another, to stay in the first-level cache.
            left -= _multiply(_MR, left, _DEPTH, values, _LINE, values, _LINE, _STEP, sums, 0, 0, 0)


@kernel
def _arithmetic(team: Team, values: In[Stored], sink: Out[np.int32]) -> None:
    launch(team, _multiply_often, len(sink) // (_MR * _NR), values, sink)


@cache
def byte_products_per_second() -> float:
    """Return the rate of a register tile's multiply-adds."""
    run = _arithmetic[BYTES.left]
    values = aligned_zeros((_DEPTH * BYTES.lanes + _NR * _LINE,), BYTES.left)
    sink = np.empty(get_num_threads() * _MR * _NR, np.int32)
    return sink.size * _DEPTH * _REPEATS / seconds(lambda: run(team_for(math.inf), values, sink))
