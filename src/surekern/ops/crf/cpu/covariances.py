"""The gradient of the marginals: the covariance of each score's use with a path's sum of g.

That equals the change in the marginals and counts as the emissions move along g. So the passes of
scaled.py run here in float64, with a second row for each state: its derivative, written with a dot.

    u̇[t] = (ṗ[t] + p[t]·(g[t] - c))·E[t]        v̇[t] = (q̇[t] + q[t]·(g[t] - c))·E[t]

A step's constant c changes no covariance. It is the mean of g, so that the derivatives do not grow
with the length, or the g of a sure tag, so that small ones are not left to cancellation.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from surekern.core.numbers import FLOAT64, Array
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.conversions import load_as_wide
from surekern.cpu.launch import flushing_task, launch, workers_of
from surekern.cpu.maths import exp
from surekern.cpu.memory import accumulate, leading, load, store
from surekern.cpu.scratch import Scratch, carve, padded, with_scratch
from surekern.cpu.team import Team, team_for
from surekern.cpu.tiles import tile_product
from surekern.cpu.types import In, Out, Real, Stored, Vector
from surekern.cpu.vector import first_true, fma, lanes_of, splat, sum_across, where, widen
from surekern.ops.crf import END, START, SURE, reference
from surekern.ops.crf.cpu.batch import Batch, largest, rows_of
from surekern.ops.crf.cpu.matrices import (
    BACKWARD,
    FORWARD,
    MR,
    NV,
    Matrices,
    advance,
    matrix,
    new_matrices,
    pack_rows,
)
from surekern.ops.crf.cpu.results import Request, Tally, finish, new_tally, open_slot
from surekern.ops.crf.cpu.scaled import factor, floor_of, largest_scores, least_trusted, scale_for
from surekern.ops.crf.cpu.tag_lanes import PAIR_BLOCK, count_pairs

_multiply = tile_product((2, nv + 1) for nv in range(NV))


class _Batch(NamedTuple):
    """A `Batch` whose scores, and so whose arithmetic, are float64."""

    emissions: In[Stored]
    scores: In[np.float64]
    rows: In[np.int64]
    offsets: In[np.int64]
    num_tags: int
    gradient: In[Real]


class _Rows(NamedTuple):
    """One worker's arrays. The first two have two rows for each step."""

    sources: Out[np.float64]
    """u and u̇."""
    targets: Out[np.float64]
    """E and g, which become v and v̇, and then what the previous step's sources are paired with."""
    products: Out[np.float64]


def find(batch: Batch, gradient: Array, d_emissions: Array, d_scores: Array) -> None:
    """`d_emissions` comes holding the marginals."""
    emissions, scores, rows, offsets, tags = batch
    wide, lengths = (
        (emissions, scores.astype(FLOAT64), rows, offsets, tags, gradient),
        np.diff(offsets),
    )
    doubts = np.empty(len(lengths))
    request = None, None, doubts, None, d_emissions, d_scores
    team = team_for(len(rows) * (50 + tags * (5 + tags / 3)), len(lengths) or 1)
    longest = int(lengths.max(initial=0))
    if with_scratch(_covariances[emissions.dtype], team, wide, request, longest):
        # Scores hundreds apart need log space.
        doubtful = np.isnan(doubts)
        redone, out = rows[np.repeat(doubtful, lengths)], np.empty(scores.shape)
        ends, d_x = np.append(0, lengths[doubtful].cumsum()), np.empty((len(redone), tags))
        arguments = emissions[redone], scores, np.arange(len(redone)), ends, gradient[redone]
        reference.crf_marginals_backward(*arguments, out=(d_x, out))
        with np.errstate(all="ignore"):
            d_emissions[redone], d_scores[:] = d_x, d_scores + out


@kernel
def _covariances(
    scratch: Scratch, team: Team, given: _Batch, request: Request, longest: int
) -> int:
    """Fill the marginals and counts. A doubtful sequence is not counted, and its total is NaN."""
    batch: Any = given
    tally, used = new_tally(scratch, batch, request, max(len(request.totals), 1))
    matrices, used = new_matrices(scratch, used, batch, True)
    # A tile of sources runs past the last tag.
    size = padded(batch.scores, 2 * longest * matrices.width + MR)
    each = 2 * size + padded(batch.scores, 2 * matrices.width)
    private, used = carve(scratch, used, np.float64, workers_of(team) * each)
    if used > len(scratch):
        return -used
    tops = largest_scores(batch)
    for first in range(0, batch.num_tags, lanes_of(private)):
        pack_rows(batch, matrices, first, factor, tops)
    launch(team, _run_slot, tally.slots, batch, request, tally, matrices, private, each, size)
    return finish(request, tally)


@flushing_task
def _run_slot(
    slot: int,
    worker: int,
    batch: Any,
    request: Request,
    tally: Tally,
    matrices: Matrices,
    private: Out[np.float64],
    each: int,
    size: int,
) -> None:
    own, counts = private[worker * each : (worker + 1) * each], open_slot(tally, slot)
    work, tags, width = (
        _Rows(own[:size], own[size:], own[2 * size :]),
        batch.num_tags,
        matrices.width,
    )
    for b in range(slot, len(request.totals), tally.slots):
        rows = rows_of(batch, b)
        _forward(batch, rows, matrices, work, request.marginals)
        trusted = _backward(batch, rows, matrices, work, request.marginals)
        request.totals[b], tally.label_scores[b] = 0 if trusted else math.nan, 0
        if not (trusted and len(rows)):
            continue
        for edge in range(START, END + 1):
            at = rows[0 if edge == START else len(rows) - 1] * tags
            for k in range(0, tags, lanes_of(request.marginals)):
                values = load(request.marginals, at + k, tags - k)
                accumulate(counts, edge * tags + k, values, tags - k)
        for n in range(0, 2 * (len(rows) - 1), PAIR_BLOCK):
            sources, targets = work.sources[n * width :], work.targets[(n + 2) * width :]
            pairs = min(PAIR_BLOCK, 2 * (len(rows) - 1) - n)
            count_pairs(sources, targets, pairs, width, tags, matrices, counts)


@helper
def _arrive(
    first: bool, states: In[np.float64], tags: int, matrices: Matrices, direction: int, work: _Rows
) -> None:
    """Fill the products from a step's two states, or from the start or end."""
    if not first:
        advance(_multiply, NV, states, 2, tags, matrices, direction, work.products)
    for k in range(0, tags if first else 0, lanes_of(states)):
        edge = load(matrix(matrices, direction), tags * lanes_of(states) + k * matrices.column)
        store(work.products, k, edge)
        store(work.products, matrices.width + k, splat(edge, 0))


@helper
def _emit(
    work: _Rows, width: int, t: int, to: Out[np.float64], added: Vector, scale: Vector
) -> Vector:
    """Write a step's two states, and return the sum of the first."""
    total = splat(to, 0)
    for k in range(0, width, lanes_of(to)):
        at = 2 * t * width + k
        weight, g = load(work.targets, at) * scale, load(work.targets, at + width)
        state = (load(work.products, k) + added) * weight
        store(to, at, state)
        store(to, at + width, fma(state, g, load(work.products, width + k) * weight))
        total += state
    return sum_across(total)


@helper
def _wide(like: Vector, values: Any, at: int, count: int) -> Vector:
    return widen(load_as_wide(like, values, at, count))


@helper
def _centre(batch: Any, marginals: In[Real], at: int) -> Vector:
    tags, zero = batch.num_tags, splat(batch.scores, 0)
    mean, sure = zero, tags
    for k in range(0, tags, lanes_of(zero)):
        shares = _wide(zero, marginals, at + k, tags - k)
        mean += shares * _wide(zero, batch.gradient, at + k, tags - k)
        sure = _first_on(shares > SURE, k, sure)
    return zero + batch.gradient[at + sure] if sure < tags else sum_across(mean)


@helper
def _first_on(mask: Vector, k: int, otherwise: int) -> int:
    return k + first_true(mask) if first_true(mask) < lanes_of(mask) else otherwise


@helper
def _forward(
    batch: Any, rows: In[np.int64], matrices: Matrices, work: _Rows, marginals: In[Real]
) -> None:
    tags, width, zero = batch.num_tags, matrices.width, splat(batch.scores, 0)
    floor, scale = zero + floor_of(batch), zero + 1
    for t in range(len(rows)):
        at = rows[t] * tags
        top, c = largest(batch.emissions, at, tags)[0], _centre(batch, marginals, at)
        for k in range(0, tags, lanes_of(zero)):
            x, here = _wide(zero, batch.emissions, at + k, tags - k), 2 * t * width + k
            store(work.targets, here, where(leading(x, tags - k), exp(x - top), 0))
            store(work.targets, here + width, _wide(zero, batch.gradient, at + k, tags - k) - c)
        _arrive(t == 0, work.sources[2 * max(t - 1, 0) * width :], tags, matrices, FORWARD, work)
        scale = scale_for(_emit(work, width, t, work.sources, zero, scale), floor)


@helper
def _backward(
    batch: Any, rows: In[np.int64], matrices: Matrices, work: _Rows, d_x: Out[Real]
) -> bool:
    """Write d_x, turn the targets into the pairs' factors, and say whether to trust them."""
    tags, width, zero = batch.num_tags, matrices.width, splat(batch.scores, 0)
    (sources, targets, products), lanes, trusted = work, lanes_of(zero), True
    floor, scale, least = zero + floor_of(batch), zero + 1, least_trusted(batch, len(rows), 1.0)
    for t in range(len(rows) - 1, -1, -1):
        last, here = t == len(rows) - 1, 2 * t * width
        following = targets[here + 2 * width :]
        _arrive(last, following, tags, matrices, BACKWARD, work)
        added, z, moved = zero if last else floor, zero, zero
        for k in range(0, width, lanes):
            u, q = load(sources, here + k), load(products, k) + added
            z = fma(u, q, z)
            moved += fma(u, load(products, width + k), load(sources, here + width + k) * q)
        z = sum_across(z)
        trusted &= (z * scale)[0] >= least
        share, mean, rest, sure = 1 / z, sum_across(moved) / z, zero, tags
        for k in range(0, width, lanes):
            u, q = load(sources, here + k), load(products, k) + added
            centred = load(sources, here + width + k) - mean * u
            change = fma(centred, q, u * load(products, width + k)) * share
            store(d_x, rows[t] * tags + k, change, tags - k)
            is_sure = u * q * share > SURE
            rest += where(is_sure, 0, change)
            sure = _first_on(is_sure, k, sure)
            if not last:
                v = load(following, k)
                store(following, k, (load(following, width + k) - mean * v) * share)
                store(following, width + k, v * share)
        if sure < tags:
            d_x[rows[t] * tags + sure] = -sum_across(rest)[0]
        scale = scale_for(_emit(work, width, t, targets, added, scale), floor)
    return trusted
