"""Sums over paths with sequences in the vector lanes: for few tags and a wide batch.

scaled.py gives the formulas. A group of sequences, longest first, runs both passes in one
worker's scratch memory, laid out as [step][tag][lane].
"""

import math
from typing import Any, NamedTuple

import numpy as np

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.emit import Function
from surekern.cpu.launch import flushing_task, launch, workers_of
from surekern.cpu.maths import divided_up, exp_in_place, floor_log2
from surekern.cpu.memory import accumulate, leading, load, store
from surekern.cpu.scratch import Scratch, carve, on_stack, padded
from surekern.cpu.team import Team
from surekern.cpu.tiles import scatter_columns, sum_each, tile_product
from surekern.cpu.types import In, Out, Real, Vector
from surekern.cpu.vector import fma, lanes_of, minimum, splat, where, widen
from surekern.ops.crf import TRANSITIONS
from surekern.ops.crf.cpu.batch import Batch, count_longer, length
from surekern.ops.crf.cpu.lanes import (
    LANE_TILES,
    MAX_TAGS,
    advance_lanes,
    locate,
    read_step,
    shift_step,
    step_size,
    tile_rows,
)
from surekern.ops.crf.cpu.matrices import (
    BACKWARD,
    FORWARD,
    MR,
    NV,
    Matrices,
    matrix,
    new_matrices,
    pack_rows,
)
from surekern.ops.crf.cpu.results import (
    Request,
    Tally,
    count_steps,
    finish,
    new_tally,
    open_slot,
    score_labels,
    weight_of,
)
from surekern.ops.crf.cpu.scaled import (
    factor,
    floor_of,
    largest_scores,
    least_trusted,
    log_partition,
    scale_for,
)

# Steps whose transition counts are summed in one product. Tuned on Zen 3.
_PAIR_BLOCK = 64

_multiply_states = tile_product(LANE_TILES)
_multiply_pairs = tile_product(((mr + 1, NV) for mr in range(MR)), lanewise=True)


class _Work(NamedTuple):
    order: In[np.int64]
    tops: tuple[float, ...]
    matrices: Matrices
    private: Out[Real]
    """Two arrays for each worker: E, which becomes v, and u."""
    array_size: int
    starts: Out[np.int64]
    """What `locate` fills, for each worker."""
    starts_size: int
    step_size: int
    tile_rows: int


# Two kernels, so that a first call without marginals does not compile the backward pass.


@kernel
def sum_paths(
    scratch: Scratch, team: Team, batch: Batch, request: Request, order: In[np.int64]
) -> int:
    return _sum(scratch, team, batch, request, order, _go_back)


@kernel
def sum_forwards(
    scratch: Scratch, team: Team, batch: Batch, request: Request, order: In[np.int64]
) -> int:
    return _sum(scratch, team, batch, request, order, _stop)


@helper
def _sum(
    scratch: Scratch,
    team: Team,
    batch: Batch,
    request: Request,
    order: In[np.int64],
    last: Function,
) -> int:
    tags, lanes = batch.num_tags, lanes_of(batch.scores)
    tally, used = new_tally(scratch, batch, request, divided_up(len(order), lanes))
    matrices, used = new_matrices(scratch, used, batch, False)
    # Squares and tiles run past the last tag.
    size = padded(batch.scores, length(batch, order[0]) * step_size(batch) + (lanes + NV) * lanes)
    private, used = carve(scratch, used, batch.scores, 2 * workers_of(team) * size)
    starts_size = padded(order, length(batch, order[0]) * lanes)
    starts, used = carve(scratch, used, np.int64, workers_of(team) * starts_size)
    if used > len(scratch):
        return -used

    work = _Work(
        order,
        largest_scores(batch),
        matrices,
        private,
        size,
        starts,
        starts_size,
        step_size(batch),
        tile_rows(tags),
    )
    for first in range(0, tags, lanes):
        pack_rows(batch, matrices, first, factor, work.tops)
    launch(team, _run_groups, tally.slots, batch, request, tally, work, last)
    return finish(request, tally)


@flushing_task
def _run_groups(
    slot: int,
    worker: int,
    batch: Batch,
    request: Request,
    tally: Tally,
    work: _Work,
    last: Function,
) -> None:
    lanes, counts = lanes_of(batch.scores), open_slot(tally, slot)
    e = work.private[2 * worker * work.array_size :][: work.array_size]
    u = work.private[(2 * worker + 1) * work.array_size :][: work.array_size]
    starts = work.starts[worker * work.starts_size :][: work.starts_size]
    for first in range(slot * lanes, len(work.order), tally.slots * lanes):
        group = work.order[first : first + lanes]
        locate(batch, group, starts)
        _forward(batch, request, work, group, starts, e, u)
        for lane in range(len(group)):
            score_labels(batch, request, tally, group[lane])
        last(batch, request, tally, work, group, (starts, e, u, counts))


@helper
def _stop(
    batch: Batch, request: Request, tally: Tally, work: _Work, group: In[np.int64], own: Any
) -> None:
    pass


@helper
def _go_back(
    batch: Batch, request: Request, tally: Tally, work: _Work, group: In[np.int64], own: Any
) -> None:
    starts, e, u, counts = own
    _backward(batch, request, work, group, starts, e, u)
    for lane in range(len(group)):
        b = group[lane]
        count_steps(batch, request, tally, counts, b, batch.offsets[b], batch.offsets[b + 1])
    if len(counts):
        _count_pairs(work, batch.num_tags, length(batch, group[0]) - 1, u, e, counts)


@helper
def _exponentiate(
    batch: Batch, work: _Work, group: In[np.int64], starts: In[np.int64], e: Out[Real]
) -> Vector:
    """Fill E, and return each sequence's total shift."""
    lanes, steps = lanes_of(e), length(batch, group[0])
    shift, live = widen(splat(e, 0)), len(group)
    for t in range(steps):
        here, live = t * work.step_size, count_longer(batch, group, t, live)
        read_step(batch, starts[t * lanes :], e[here:])
        top = shift_step(e[here:], batch.num_tags, math.inf)
        shift += widen(where(leading(top, live), top, 0))
    exp_in_place(e[: steps * work.step_size])
    return shift


@helper
def _forward(
    batch: Batch,
    request: Request,
    work: _Work,
    group: In[np.int64],
    starts: In[np.int64],
    e: Out[Real],
    u: Out[Real],
) -> None:
    """Fill E, u and the totals. Lanes past their sequence's end hold values that nothing reads."""
    tags, lanes, edge = batch.num_tags, lanes_of(e), batch.num_tags * work.matrices.width
    start, end = matrix(work.matrices, FORWARD)[edge:], matrix(work.matrices, BACKWARD)[edge:]
    for k in range(tags):
        store(u, k * lanes, splat(e, start[k]))
    shift, floor = _exponentiate(batch, work, group, starts, e), splat(e, floor_of(batch))
    scale = z = weakest = splat(e, 1)
    steps = doublings = widen(splat(e, 0))

    live = count_longer(batch, group, 0, len(group))
    for t in range(length(batch, group[0])):
        here, exists = t * work.step_size, leading(z, live)
        if t > 0:
            advance_lanes(
                _multiply_states,
                work.tile_rows,
                tags,
                work.matrices,
                FORWARD,
                u[here - work.step_size :],
                u[here:],
            )
        total, least = splat(e, 0), weakest
        for at in range(here, here + tags * lanes, lanes):
            product = load(u, at)
            state = product * scale * load(e, at)
            store(u, at, state)
            total += state
            least = minimum(product, least)
        weakest = where(exists, least, weakest) if t > 0 else weakest
        doublings += widen(where(exists, floor_log2(scale), 0))
        scale = scale_for(total, floor)

        going_on = count_longer(batch, group, t + 1, live)
        if going_on < live:
            total = splat(e, 0)
            for k in range(tags):
                total = fma(load(u, here + k * lanes), end[k], total)
            z, steps = where(exists, total, z), where(exists, t + 1, steps)
        live = going_on

    log_z, weakest = log_partition(z, doublings, shift, steps, work.tops), minimum(weakest, z)
    for lane in range(len(group)):
        size = length(batch, group[lane])
        trusted = len(request.marginals) > 0 or weakest[lane] >= least_trusted(batch, size, 1.0)
        request.totals[group[lane]] = 0 if size == 0 else log_z[lane] if trusted else math.nan


@helper
def _backward(
    batch: Batch,
    request: Request,
    work: _Work,
    group: In[np.int64],
    starts: In[np.int64],
    v: Out[Real],
    u: Out[Real],
) -> None:
    """Write the marginals, and scale u and v so that M·u[t]·v[t+1] is each pair's marginal."""
    tags, lanes = batch.num_tags, lanes_of(u)
    end = matrix(work.matrices, BACKWARD)[tags * work.matrices.width :]
    q = on_stack(u, MAX_TAGS * lanes)
    for lane in range(len(group)):
        q[lane] = weight_of(request, group[lane])
    weight, floor = load(q, 0, len(group)), splat(u, floor_of(batch))
    scale = weakest = splat(u, 1)

    going_on = 0
    for t in range(length(batch, group[0]) - 1, -1, -1):
        here, live = t * work.step_size, count_longer(batch, group, t, going_on)
        exists, continues = leading(scale, live), leading(scale, going_on)
        if going_on:
            advance_lanes(
                _multiply_states,
                work.tile_rows,
                tags,
                work.matrices,
                BACKWARD,
                v[here + work.step_size :],
                q,
            )
        if going_on < live:
            for k in range(tags):
                store(q, k * lanes, where(continues, load(q, k * lanes), end[k]))
        added = where(continues, floor * scale, 0)
        z = total = splat(u, 0)
        for k in range(0, tags * lanes, lanes):
            ahead = load(q, k) + added
            state, joint = ahead * load(v, here + k), ahead * load(u, here + k)
            store(v, here + k, state)
            store(q, k, joint)
            total += state
            z += joint
        scale, share = scale_for(total, floor), weight / z
        weakest = where(exists, minimum(weakest, z), weakest)
        for k in range(0, tags * lanes, lanes):
            store(v, here + k, where(exists, load(v, here + k) * scale, 0))
            store(u, here + k, where(continues, load(u, here + k) * share, 0))
            store(q, k, load(q, k) * share)
        for k in range(0, tags, lanes):
            scatter_columns(q[k * lanes :], request.marginals[k:], starts[t * lanes :], tags - k)
        going_on = live

    for lane in range(going_on):
        if not weakest[lane] >= least_trusted(batch, length(batch, group[lane]), weight[lane]):
            request.totals[group[lane]] = math.nan


@helper
def _count_pairs(
    work: _Work, tags: int, pairs: int, u: In[Real], v: In[Real], counts: Out[np.float64]
) -> None:
    """Add M·u[t]·v[t+1], summed over steps and lanes, to the transition counts."""
    lanes, moves, step = lanes_of(u), matrix(work.matrices, FORWARD), work.step_size
    strip = (MAX_TAGS + NV) * lanes
    tiles = on_stack(u, MR * strip)
    for t in range(0, pairs, _PAIR_BLOCK):
        for i in range(0, tags, MR):
            rows = min(MR, tags - i)
            for j in range(0, tags, NV):
                _multiply_pairs(
                    rows, NV, min(_PAIR_BLOCK, pairs - t),
                    u[t * step + i * lanes :], lanes, step,
                    v[(t + 1) * step + j * lanes :], lanes, step,
                    tiles[j * lanes :], strip,
                )  # fmt: skip
            for r in range(rows):
                for j in range(0, tags, lanes):
                    total = sum_each(tiles[r * strip + j * lanes :])
                    total *= load(moves, (i + r) * work.matrices.width + j)
                    accumulate(counts, (TRANSITIONS + i + r) * tags + j, total, tags - j)
