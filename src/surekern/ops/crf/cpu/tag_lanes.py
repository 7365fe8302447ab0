"""Sums over paths with tags in the vector lanes: for many tags or few sequences.

scaled.py gives the formulas. The two directions do not depend on each other, so they are separate
tasks, and even one sequence uses two cores.
"""

import math
from typing import NamedTuple

import numpy as np

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.emit import Function
from surekern.cpu.launch import flushing_task, launch, workers_of
from surekern.cpu.maths import divided_up, exp_in_place, floor_log2
from surekern.cpu.memory import accumulate, load, store
from surekern.cpu.scratch import Scratch, carve, on_stack, padded
from surekern.cpu.team import Team
from surekern.cpu.tiles import tile_product
from surekern.cpu.types import In, Out, Real, Vector
from surekern.cpu.vector import fma, lanes_of, max_across, minimum, splat, sum_across
from surekern.ops.crf import TRANSITIONS
from surekern.ops.crf.cpu.batch import Batch, count_longer, largest, length
from surekern.ops.crf.cpu.matrices import (
    BACKWARD,
    FORWARD,
    MAX_GROUP,
    MR,
    NV,
    Matrices,
    advance,
    matrix,
    new_matrices,
    pack_rows,
    state_tiles,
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
PAIR_BLOCK = 160

_multiply_states = tile_product(state_tiles(NV))
_multiply_pairs = tile_product((MR, nv + 1) for nv in range(NV))


class _Work(NamedTuple):
    order: In[np.int64]
    group: int
    tops: tuple[float, ...]
    matrices: Matrices
    factors: Out[Real]
    """E for each step."""
    forward: Out[Real]
    """u for each step. q is kept in the marginals' rows until they replace it."""
    private: Out[Real]
    """Two arrays of `rows` rows for each worker."""
    rows: int
    pitch: int


# Two kernels, so that a first call without marginals does not compile the backward pass.


@kernel
def sum_paths(
    scratch: Scratch, team: Team, batch: Batch, request: Request, order: In[np.int64]
) -> int:
    return _sum(scratch, team, batch, request, order, _combine_all)


@kernel
def sum_forwards(
    scratch: Scratch, team: Team, batch: Batch, request: Request, order: In[np.int64]
) -> int:
    return _sum(scratch, team, batch, request, order, _combine_none)


@helper
def _sum(
    scratch: Scratch,
    team: Team,
    batch: Batch,
    request: Request,
    order: In[np.int64],
    last: Function,
) -> int:
    steps, workers, backward = len(batch.rows), workers_of(team), len(request.marginals) > 0
    tally, used = new_tally(scratch, batch, request, steps + 1)
    matrices, used = new_matrices(scratch, used, batch, True)
    factors, used = carve(scratch, used, batch.scores, steps * batch.num_tags)
    forward, used = carve(scratch, used, batch.scores, backward * steps * batch.num_tags)
    group = max(1, min(MAX_GROUP, divided_up(len(order) * (1 + backward), workers)))
    rows = min(PAIR_BLOCK, max(MAX_GROUP, 2 * steps // (5 * tally.slots) + 1))
    # Rows a large power of two apart would compete for the same few cache sets.
    pitch = matrices.width + (0 if matrices.width & 63 else 16)
    private, used = carve(scratch, used, batch.scores, workers * padded(forward, 2 * rows * pitch))
    if used > len(scratch):
        return -used

    work = _Work(
        order, group, largest_scores(batch), matrices, factors, forward, private, rows, pitch
    )
    preparations = matrices.width // lanes_of(forward) + min(tally.slots, len(order))
    launch(team, _prepare, preparations, batch, request, tally, work)
    launch(team, _sweep, divided_up(len(order), group) * (1 + backward), batch, request, work)
    last(team, batch, request, tally, work)
    return finish(request, tally)


@helper
def _combine_all(team: Team, batch: Batch, request: Request, tally: Tally, work: _Work) -> None:
    launch(team, _combine, tally.slots, batch, request, tally, work)


@helper
def _combine_none(team: Team, batch: Batch, request: Request, tally: Tally, work: _Work) -> None:
    pass


@helper
def _private_arrays(work: _Work, worker: int) -> tuple[Out[Real], Out[Real]]:
    size = work.rows * work.pitch
    both = work.private[worker * padded(work.private, 2 * size) :]
    return both[: size + MR], both[size : 2 * size]


@flushing_task
def _prepare(
    task: int, worker: int, batch: Batch, request: Request, tally: Tally, work: _Work
) -> None:
    """Compute part of E, leaving each sequence's total shift in the totals, or part of M."""
    tags, lanes = batch.num_tags, lanes_of(batch.scores)
    sequences = len(work.order)
    parts = min(tally.slots, sequences)
    if task >= parts:
        pack_rows(batch, work.matrices, (task - parts) * lanes, factor, work.tops)
        return
    low, high = task * sequences // parts, (task + 1) * sequences // parts
    for b in range(low, high):
        shift = 0.0
        for n in range(batch.offsets[b], batch.offsets[b + 1]):
            at = batch.rows[n] * tags
            top = largest(batch.emissions, at, tags)
            shift += top[0]
            for k in range(0, tags, lanes):
                values = load(batch.emissions, at + k, tags - k)
                store(work.factors, n * tags + k, values - top, tags - k)
        request.totals[b] = shift
        score_labels(batch, request, tally, b)
    exp_in_place(work.factors[batch.offsets[low] * tags : batch.offsets[high] * tags])


@flushing_task
def _sweep(task: int, worker: int, batch: Batch, request: Request, work: _Work) -> None:
    """Run one group of sequences in one direction, keeping u or q."""
    matrices = work.matrices
    tags, lanes, width = batch.num_tags, lanes_of(batch.scores), matrices.width
    both = len(request.marginals) > 0
    direction, first = task & both, (task >> both) * work.group
    group = work.order[first : first + work.group]
    kept = work.forward if direction == FORWARD else request.marginals
    states, products = _private_arrays(work, worker)
    scales, weakest = on_stack(states, MAX_GROUP * lanes), on_stack(states, MAX_GROUP * lanes)
    doublings = on_stack(np.float64, MAX_GROUP)
    floor, added = splat(states, floor_of(batch)), splat(states, 0)

    for s in range(len(group)):
        doublings[s] = 0
        store(scales, s * lanes, splat(states, 1))
        for k in range(0, tags, lanes):
            edge = load(matrix(matrices, direction), tags * lanes + k * matrices.column)
            store(products, s * width + k, edge)
    live = len(group)
    for t in range(length(batch, group[0])):
        live = count_longer(batch, group, t, live)
        if t > 0:
            advance(_multiply_states, NV, states, live, tags, matrices, direction, products)
            added = floor * direction
        for s in range(live):
            b = group[s]
            n = batch.offsets[b] + t if direction == FORWARD else batch.offsets[b + 1] - 1 - t
            at = (n if direction == FORWARD else batch.rows[n]) * tags
            scale, least = load(scales, s * lanes), load(weakest, s * lanes)
            total = splat(states, 0)
            for k in range(0, tags, lanes):
                product = load(products, s * width + k)
                before = (product + added) * scale
                after = before * load(work.factors, n * tags + k, tags - k)
                store(states, s * width + k, after)
                if both:
                    store(kept, at + k, after if direction == FORWARD else before, tags - k)
                total += after
                least = minimum(product, least)
            store(weakest, s * lanes, least if t > 0 else splat(states, 1))
            store(scales, s * lanes, scale_for(sum_across(total), floor))
            doublings[s] += floor_log2(scale)[0]

    for s in range(count_longer(batch, group, 0, live) if direction == FORWARD else 0):
        b, state, least = group[s], states[s * width :], load(weakest, s * lanes)
        z = _end_paths(tags, matrices, state)
        steps, shift = length(batch, b), request.totals[b]
        log_z = log_partition(z, doublings[s], shift, steps, work.tops)
        trusted = both or -max_across(0 - minimum(least, z))[0] >= least_trusted(batch, steps, 1.0)
        request.totals[b] = log_z[0] if trusted else math.nan


@helper
def _end_paths(tags: int, matrices: Matrices, state: In[Real]) -> Vector:
    lanes, z = lanes_of(state), splat(state, 0)
    for k in range(0, tags, lanes):
        end = load(matrix(matrices, BACKWARD), tags * lanes + k * matrices.column)
        z = fma(load(state, k), end, z)
    return sum_across(z)


@flushing_task
def _combine(
    slot: int, worker: int, batch: Batch, request: Request, tally: Tally, work: _Work
) -> None:
    """Turn one slot's share of the steps into marginals and counts."""
    tags, lanes, steps = batch.num_tags, lanes_of(batch.scores), len(batch.rows)
    u, q = work.forward, request.marginals
    sources, targets = _private_arrays(work, worker)
    counts, floor = open_slot(tally, slot), splat(u, floor_of(batch))
    low, high = slot * steps // tally.slots, (slot + 1) * steps // tally.slots
    pairs = 0
    for b in range(len(work.order)):
        first, end = batch.offsets[b], batch.offsets[b + 1]
        if end <= low or first >= high:
            continue
        weight = weight_of(request, b)
        trusted = least_trusted(batch, end - first, weight)
        for n in range(max(first, low), min(end, high)):
            row, previous = batch.rows[n], max(n - 1, first)
            # The sum of u is formed exactly as in the sweep, so that it gives the same scale.
            z = total = splat(u, 0)
            for k in range(0, tags, lanes):
                z = fma(load(u, n * tags + k, tags - k), load(q, row * tags + k, tags - k), z)
                total += load(u, previous * tags + k, tags - k)
            z, scale = sum_across(z), scale_for(sum_across(total), floor)
            if not z[0] >= trusted:
                request.totals[b] = math.nan
            share = weight / z
            for k in range(0, tags, lanes):
                ahead = load(q, row * tags + k, tags - k)
                at = pairs * work.pitch + k
                store(sources, at, load(u, previous * tags + k, tags - k) * scale)
                store(targets, at, load(work.factors, n * tags + k, tags - k) * ahead * share)
                values = load(u, n * tags + k, tags - k) * ahead * share
                store(q, row * tags + k, values, tags - k)
            pairs += n > first and len(counts) > 0
            if pairs == work.rows or (pairs > 0 and n == high - 1):
                count_pairs(sources, targets, pairs, work.pitch, tags, work.matrices, counts)
                pairs = 0
        count_steps(batch, request, tally, counts, b, max(first, low), min(end, high))


@helper
def count_pairs(
    sources: In[Real],
    targets: In[Real],
    pairs: int,
    pitch: int,
    tags: int,
    matrices: Matrices,
    counts: Out[np.float64],
) -> None:
    """Add M·(sourcesᵀ @ targets) to the transition counts."""
    lanes, forward = lanes_of(sources), matrix(matrices, FORWARD)
    tile = on_stack(sources, MR * NV * lanes)
    for k in range(0, tags, NV * lanes):
        nv = min(NV, (matrices.width - k) // lanes)
        for i in range(0, tags, MR):
            _multiply_pairs(
                MR, nv, pairs, sources[i:], 1, pitch, targets[k:], lanes, pitch, tile, NV * lanes
            )
            for r in range(i, min(i + MR, tags)):
                for v in range(nv):
                    j = k + v * lanes
                    moves = load(forward, r * lanes + j * matrices.column)
                    values = load(tile, ((r - i) * NV + v) * lanes) * moves
                    accumulate(counts, (TRANSITIONS + r) * tags + j, values, tags - j)
