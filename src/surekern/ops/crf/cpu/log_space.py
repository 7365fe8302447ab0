"""Sums over paths in float64 log space: K² exps a step, and right for any scores.

The backward pass differentiates the forward one: it shares each tag's marginal among that tag's
predecessors, in the proportions in which they were summed.
"""

import math

import numpy as np

from surekern.core.numbers import FLOAT64
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import flushing_task, launch, workers_of
from surekern.cpu.maths import exp, log
from surekern.cpu.memory import accumulate, load, store
from surekern.cpu.scratch import Scratch, carve, padded, with_scratch
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import In, Out, Real, Vector
from surekern.cpu.vector import lanes_of, maximum, splat, sum_across, where
from surekern.ops.crf import END, START, TRANSITIONS
from surekern.ops.crf.cpu.batch import Batch, largest, rows_of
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


def sum_paths(batch: Batch, request: Request) -> int:
    """The batch must be float64, and the request must want marginals."""
    team = team_for(len(batch.rows) * (100 + 3 * batch.num_tags**2))
    return with_scratch(_sum_paths[FLOAT64], team, batch, request)


@kernel
def _sum_paths(scratch: Scratch, team: Team, batch: Batch, request: Request) -> int:
    tally, used = new_tally(scratch, batch, request, len(request.totals))
    size = padded(batch.scores, 2 * batch.num_tags * lanes_of(batch.scores))
    private, used = carve(scratch, used, batch.scores, workers_of(team) * size)
    if used > len(scratch):
        return -used
    launch(team, _run_sequences, tally.slots, batch, request, tally, private, size)
    return finish(request, tally)


@flushing_task
def _run_sequences(
    slot: int,
    worker: int,
    batch: Batch,
    request: Request,
    tally: Tally,
    private: Out[Real],
    size: int,
) -> None:
    terms, counts = private[worker * size : (worker + 1) * size], open_slot(tally, slot)
    for b in range(slot, len(request.totals), tally.slots):
        rows = rows_of(batch, b)
        request.totals[b] = 0
        if len(rows):
            request.totals[b] = _forward(batch, rows, request.marginals, terms)
            _backward(batch, rows, weight_of(request, b), request.marginals, counts, terms)
        score_labels(batch, request, tally, b)
        count_steps(batch, request, tally, counts, b, batch.offsets[b], batch.offsets[b + 1])


@helper
def _arrivals(batch: Batch, alpha: In[Real], k: int, terms: Out[Real]) -> tuple[Vector, Vector]:
    """For a vector of tags, fill terms[i] = exp(alpha[i] + w[i] - top). Return top and the sum."""
    tags, lanes = batch.num_tags, lanes_of(terms)
    top, total = splat(terms, -math.inf), splat(terms, 0)
    for i in range(tags):
        score = load(batch.scores, (TRANSITIONS + i) * tags + k, tags - k) + alpha[i]
        store(terms, i * lanes, score)
        top = maximum(score, top)
    top = where(top == -math.inf, 0, top)
    for i in range(tags):
        term = exp(load(terms, i * lanes) - top)
        store(terms, i * lanes, term)
        total += term
    return top, total


@helper
def _nearest_zero(row: In[Real], tags: int) -> float:
    """The number nearest 0 in a row's finite range. Left in, it could swamp the other terms."""
    lowest = math.inf
    for k in range(tags):
        lowest = row[k] if -math.inf < row[k] < lowest else lowest
    return min(max(lowest, 0.0), largest(row, 0, tags)[0])


@helper
def _forward(batch: Batch, rows: In[np.int64], alphas: Out[Real], terms: Out[Real]) -> float:
    """Return log Z. Leave each step's log alpha, less its largest, with the end in the last."""
    tags, lanes = batch.num_tags, lanes_of(terms)
    shift, total = 0.0, splat(terms, 0)
    for t in range(len(rows)):
        at = rows[t] * tags
        centre = _nearest_zero(batch.emissions[at:], tags)
        for k in range(0, tags, lanes):
            score = load(batch.scores, START * tags + k, tags - k)
            if t > 0:
                top, arrived = _arrivals(batch, alphas[rows[t - 1] * tags :], k, terms)
                score = top + log(arrived)
            if t == len(rows) - 1:
                score += load(batch.scores, END * tags + k, tags - k)
            store(
                alphas, at + k, score + (load(batch.emissions, at + k, tags - k) - centre), tags - k
            )
        best, total = largest(alphas, at, tags), splat(terms, 0)
        shift += best[0] + centre
        for k in range(0, tags, lanes):
            alpha = load(alphas, at + k, tags - k, -math.inf) - best
            store(alphas, at + k, alpha, tags - k)
            total += exp(alpha)
    return shift + log(sum_across(total))[0]


@helper
def _backward(
    batch: Batch,
    rows: In[np.int64],
    weight: float,
    values: Out[Real],
    counts: Out[np.float64],
    terms: Out[Real],
) -> None:
    """Replace the log alphas in `values` by marginals, last step first."""
    tags, lanes = batch.num_tags, lanes_of(terms)
    received, at = terms[tags * lanes :], rows[len(rows) - 1] * tags
    total = splat(terms, 0)
    for k in range(0, tags, lanes):
        total += exp(load(values, at + k, tags - k, -math.inf))
    for k in range(0, tags, lanes):
        marginals = exp(load(values, at + k, tags - k)) / sum_across(total) * weight
        store(values, at + k, marginals, tags - k)
    for t in range(len(rows) - 2, -1, -1):
        following, at = at, rows[t] * tags
        for i in range(tags):
            store(received, i * lanes, splat(terms, 0))
        for k in range(0, tags, lanes):
            _, arrived = _arrivals(batch, values[at:], k, terms)
            share = load(values, following + k, tags - k) / maximum(1, arrived)
            for i in range(tags):
                pair = load(terms, i * lanes) * share
                store(received, i * lanes, load(received, i * lanes) + pair)
                if len(counts):
                    accumulate(counts, (TRANSITIONS + i) * tags + k, pair, tags - k)
        for i in range(tags):
            values[at + i] = sum_across(load(received, i * lanes))[0]
