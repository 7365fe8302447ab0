"""The order of the work, which both passes share.

Each pass sums two terms a channel, turns the sums into a few *factors* a channel, and writes its
output from those. The first factor is a shift near the channel's mean, which is taken from x before
anything else. `steps` holds a pass's four helpers, then the two loops over a tile. `bundles.py`
describes `term` and `write`.

    guess(job, plan, factors, low, high)                 sets the shifts of channels low to high
    settle(job, plan, factors, sums, low, high, final)   sets the factors; or, unless final, may
                                                         better the shifts and return False
"""

from typing import Any, NamedTuple

import numpy as np

from surekern.cpu.compiler import helper
from surekern.cpu.launch import even_task, launch, workers_of
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import load_like
from surekern.cpu.scratch import Scratch, carve
from surekern.cpu.streaming import fence
from surekern.cpu.team import Team
from surekern.cpu.types import In, Out, Real, Vector
from surekern.cpu.vector import splat, widen
from surekern.ops.batch_norm.cpu.bundles import FACTORS, Tile
from surekern.ops.batch_norm.cpu.planning import Plan

GUESS, SUM, SETTLE, _SUM_AGAIN, _SETTLE_AGAIN, WRITE = (1 << place for place in range(6))


class _Work(NamedTuple):
    factors: Out[Real]
    sums: Out[np.float64]
    """(parts, 2, channels)"""
    unsettled: Out[np.int64]
    """A flag for each block."""
    column_factors: Out[Real]
    column_sums: Out[np.float64]
    rewriting: bool
    plain: bool


@helper
def run(
    scratch: Scratch,
    team: Team,
    steps: Any,
    job: Any,
    plan: Plan,
    stages: int,
    in_place: bool,
    options: int,
) -> int:
    """Run the stages whose bits are set, as a kernel under `with_scratch`."""
    x, workers, width = job.x, workers_of(team), plan.width
    factors, used = carve(scratch, 0, x, FACTORS * plan.channels)
    sums, used = carve(scratch, used, np.float64, 2 * plan.parts * plan.channels)
    unsettled, used = carve(scratch, used, np.int64, plan.blocks)
    column_factors, used = carve(scratch, used, x, workers * FACTORS * width)
    column_sums, used = carve(scratch, used, np.float64, workers * 2 * width)
    if used > len(scratch):
        return -used

    rewriting = not (in_place or plan.alignment or len(job.mask))
    plain = not options | plan.alignment | plan.sum_ahead | plan.write_ahead
    work = _Work(factors, sums, unsettled, column_factors, column_sums, rewriting, plain)
    stages |= _SUM_AGAIN | _SETTLE_AGAIN
    while stages:
        now = stages if plan.parts == 1 else stages & -stages
        parts = plan.parts if now & (SUM | _SUM_AGAIN | WRITE) else 1
        # One share each, so that threads do not meet in a page.
        tasks = min(workers, parts * plan.blocks) if parts == plan.parts else 1
        launch(team, _share, tasks, tasks, parts, now, steps, job, plan, work)
        stages ^= now
        if now == SETTLE:
            again = 0
            for block in range(plan.blocks):
                again |= unsettled[block]
            stages = stages if again else stages & WRITE
    return 0


@even_task
def _share(
    task: int,
    worker: int,
    tasks: int,
    parts: int,
    stages: int,
    steps: Any,
    job: Any,
    plan: Plan,
    work: _Work,
) -> None:
    guess, term, settle, write, sum_tile, write_tile = steps
    factors, sums, unsettled, column_factors, column_sums, rewriting, plain = work
    width = plan.width
    column_factors = column_factors[worker * FACTORS * width :]
    column_sums = column_sums[worker * 2 * width :]
    positions = plan.outer if width else plan.outer * plan.inner
    unit = 1 if width or plan.together == 1 else plan.inner
    units = positions // unit
    grains = divided_up(plan.channels, plan.grain)
    first, last = task * parts * plan.blocks // tasks, (task + 1) * parts * plan.blocks // tasks
    for turn in range(first, last):
        # On its own, writing starts with what was summed last, which is still in the cache.
        part, block = divmod(first + last - 1 - turn if stages == WRITE else turn, plan.blocks)
        low = block * grains // plan.blocks * plan.grain
        high = min((block + 1) * grains // plan.blocks * plan.grain, plan.channels)
        start, stop = part * units // parts * unit, (part + 1) * units // parts * unit
        own = sums[2 * part * plan.channels :]
        tile = Tile(
            low, high, start, stop, factors, own, column_factors, column_sums, rewriting, plain
        )
        left = stages
        while left:
            stage = left & -left
            left ^= stage
            if stage & (_SUM_AGAIN | _SETTLE_AGAIN) and not unsettled[block]:
                continue
            if stage == GUESS:
                guess(job, plan, factors, low, high)
            elif stage & (SETTLE | _SETTLE_AGAIN):
                final = stage == _SETTLE_AGAIN
                unsettled[block] = not settle(job, plan, factors, sums, low, high, final)
            elif stage == WRITE:
                write_tile(write, job, plan, tile)
            else:
                sum_tile(term, job, plan, tile)
    fence(job.streaming)


@helper
def wide(like: Vector, values: Any, i: int) -> Vector:
    """Return the values from i as float64, in as many lanes as `like` has."""
    return widen(load_like(like, values, i))


@helper
def totals_of(like: Vector, sums: In[np.float64], plan: Plan, c: int) -> tuple[Vector, Vector]:
    """Return both sums of the channels from c, over all parts."""
    first = second = splat(like, 0)
    for part in range(plan.parts):
        first += load_like(like, sums, 2 * part * plan.channels + c)
        second += load_like(like, sums, (2 * part + 1) * plan.channels + c)
    return first, second
