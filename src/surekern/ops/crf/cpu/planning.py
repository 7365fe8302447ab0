"""Choosing what goes in the vector lanes, and who does the work."""

import numpy as np

from surekern.core.numbers import INT64, Array
from surekern.core.threads import MAX_THREADS
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.maths import divided_up
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import Out
from surekern.cpu.vector import lanes_of
from surekern.ops.crf.cpu.batch import Batch, length
from surekern.ops.crf.cpu.lanes import MAX_TAGS, step_size

# What threads cost each kind of kernel in launches and in data that moves between cores, in
# nanoseconds. These and the estimates in `choose` were fitted on Zen 3.
_SHARING_TAGS, _SHARING_SEQUENCES = 55_000, 20_000


def plan(batch: Batch, sweeps: int) -> tuple[bool, Team, Array]:
    """Return whether sequences go in the lanes, the team, and the sequences longest first."""
    order = np.empty(len(batch.offsets) - 1, INT64)
    in_lanes, gain, workers = _plan[batch.emissions.dtype](batch, sweeps, order)
    return in_lanes, team_for(gain, workers), order


@helper
def choose(batch: Batch, sweeps: int, order: Out[np.int64]) -> tuple[bool, float, int]:
    """The choice ignores the real thread count, since it changes the results' last bits."""
    _sort_longest_first(batch, order)
    tags, lanes, steps = batch.num_tags, lanes_of(batch.scores), len(batch.rows)
    by_tags = sweeps * (steps + len(order)) * (13 + divided_up(tags, lanes) * (7 + 0.25 * tags))
    if steps and tags <= MAX_TAGS:
        steps = 0
        for first in range(0, len(order), lanes):
            steps += length(batch, order[first]) + 1
        by_sequences = sweeps * steps * (6 * lanes + tags * (4.2 + 0.3 * tags))
        # Each worker needs a group, and arrays for it: 2.5 times the emissions in all.
        each = 2 * length(batch, order[0]) * (step_size(batch) + lanes)
        workers = min(divided_up(len(order), lanes), (5 * len(batch.emissions) // 2 + 4096) // each)
        rival = by_tags if workers > 1 else min(by_tags, (by_tags + _SHARING_TAGS) * 0.6)
        if workers > 0 and by_sequences < rival:
            return True, by_sequences - _SHARING_SEQUENCES, workers
    return False, by_tags - _SHARING_TAGS, MAX_THREADS


_plan = kernel(choose)


@helper
def _sort_longest_first(batch: Batch, order: Out[np.int64]) -> None:
    """Fill `order` with the sequences. A Shell sort: calling NumPy's costs more than this runs."""
    gap = 1
    for b in range(len(order)):
        order[b] = b
        if b > 0 and length(batch, b) > length(batch, b - 1):
            gap = len(order)
    while gap > 1:
        gap = gap * 3 // 8 | 1
        for i in range(gap, len(order)):
            moving, place = order[i], i
            while place >= gap and length(batch, order[place - gap]) < length(batch, moving):
                order[place] = order[place - gap]
                place -= gap
            order[place] = moving
