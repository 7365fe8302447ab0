"""Sums over paths by the cheapest method that can vouch for its answer.

Rescaled probabilities come first. Sequences that they leave in doubt are redone with the backward
pass's tighter bound, then in float64, then in log space.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from surekern.core.numbers import FLOAT64, Array
from surekern.cpu.compiler import kernel
from surekern.cpu.memory import load, store
from surekern.cpu.scratch import with_scratch
from surekern.cpu.types import In, Out, Real
from surekern.cpu.vector import lanes_of, splat
from surekern.ops.crf import UNKNOWN
from surekern.ops.crf.cpu import log_space, sequence_lanes, tag_lanes
from surekern.ops.crf.cpu.batch import Batch
from surekern.ops.crf.cpu.planning import plan
from surekern.ops.crf.cpu.results import DOUBTFUL, HUGE, PARTLY_LABELLED, Request

_Method: TypeAlias = Callable[[Batch, Request], object]

NO_LABELS = np.empty(0, np.int64)
SCALED = [(each.sum_forwards, each.sum_paths) for each in (tag_lanes, sequence_lanes)]
"""By whether sequences go in the lanes, and then by whether marginals are wanted."""

# Sequences are copied a quarter of the batch at a time to bound memory, unless that is this small.
_SMALL_COPY = 1 << 19
_LARGE_OFFSET = 1e5


def sum_paths(batch: Batch, request: Request) -> None:
    """Fill a request. Unknown labels are summed over."""
    if status := _scaled(batch, request):
        complete(batch, request, status)


def complete(batch: Batch, request: Request, status: int) -> None:
    """Do what a kernel's status says that it has left undone."""
    with np.errstate(all="ignore"):
        # A doubtful sequence has no total yet by which to tell its size.
        if status & (HUGE | DOUBTFUL) and request.labels.size and (centred := _centred(batch)):
            sum_paths(centred, request)
            return
        if not request.weight.size:
            request = request._replace(weight=np.ones(len(request.totals), batch.scores.dtype))
        if status & DOUBTFUL:
            _redo_doubtful(batch, request)
        if status & PARTLY_LABELLED:
            _subtract_agreeing_paths(batch, request)
        if request.loss.size:
            request.loss[:] = np.maximum(request.totals, 0)


def _centred(batch: Batch) -> Batch | None:
    """Take from each row the number nearest 0 in its range, if any such number is large.

    That changes no loss or gradient.
    """
    x = batch.emissions.astype(batch.scores.dtype, copy=False)
    if not (np.abs(x) > _LARGE_OFFSET).any():
        return None
    lowest = x.min(axis=1, keepdims=True, where=x > -np.inf, initial=np.inf)
    centres = np.minimum(np.maximum(lowest, 0), x.max(axis=1, keepdims=True))
    large = (np.abs(centres[batch.rows]) > _LARGE_OFFSET).any()
    return batch._replace(emissions=x - centres) if large else None


def _scaled(batch: Batch, request: Request) -> int:
    in_lanes, team, order = plan(batch, 2 if request.marginals.size else 1)
    method = SCALED[in_lanes][bool(request.marginals.size or request.counts.size)]
    return with_scratch(method[batch.emissions.dtype], team, batch, request, order)


def _scaled_or_better(batch: Batch, request: Request) -> None:
    if _scaled(batch, request) & DOUBTFUL:
        _redo_doubtful(batch, request)


def _in_float64(batch: Batch, request: Request) -> None:
    labels, weight, totals, loss, marginals, counts = request
    results = (np.empty(array.shape) for array in (loss, marginals, counts))
    wide = Request(labels, weight.astype(FLOAT64), totals, *results)
    _scaled_or_better(batch.in_float64(), wide)
    marginals[:], counts[:] = wide.marginals, wide.counts


def _redo_doubtful(batch: Batch, request: Request) -> None:
    doubtful, lengths = np.isnan(request.totals), np.diff(batch.offsets)
    method: _Method = _scaled_or_better
    if request.marginals.size:
        method = log_space.sum_paths if batch.scores.dtype == FLOAT64 else _in_float64
        redone = np.repeat(doubtful, lengths)
        if request.counts.size:
            # The doubtful sequences have spoilt the counts, so the rest are summed without them.
            offsets = np.concatenate([[0], np.cumsum(lengths * ~doubtful)])
            _scaled_or_better(batch._replace(rows=batch.rows[~redone], offsets=offsets), request)
        request.marginals[batch.rows[redone]] = 0
    request.totals[doubtful] = _add_copies(batch, request, doubtful, method, NO_LABELS)


def _subtract_agreeing_paths(batch: Batch, request: Request) -> None:
    """For the sequences with an unknown label, take out every path that fits the known ones."""
    unknown = np.flatnonzero(request.labels[batch.rows] == UNKNOWN)
    chosen = np.diff(np.searchsorted(unknown, batch.offsets)) > 0
    negated = request._replace(labels=NO_LABELS, weight=-request.weight)
    request.totals[chosen] -= _add_copies(batch, negated, chosen, _scaled_or_better, request.labels)


def _add_copies(
    batch: Batch, request: Request, chosen: Array, method: _Method, pins: Array
) -> Array:
    """Sum copies of the chosen sequences, each step held to its tag in `pins` if it has one.

    Add their marginals and counts to the request's, and return their totals.
    """
    lengths, weight, dtype = np.diff(batch.offsets), request.weight[chosen], batch.scores.dtype
    rows = batch.rows[np.repeat(chosen, lengths)]
    ends = np.concatenate([[0], np.cumsum(lengths[chosen])])
    limit = max(len(batch.emissions) // 4, _SMALL_COPY // batch.num_tags)
    totals, first = np.empty(len(weight)), 0
    while first < len(weight):
        last = max(first + 1, int(np.searchsorted(ends, ends[first] + limit, "right")) - 1)
        copied, offsets = rows[ends[first] : ends[last]], ends[first : last + 1] - ends[first]
        emissions, marginals = np.empty((2, len(copied), batch.num_tags), dtype)
        _copy_rows[batch.emissions.dtype](batch, copied, pins, emissions)
        labels = request.labels[copied] if request.labels.size else NO_LABELS
        counts = np.empty_like(request.counts)
        method(
            Batch(emissions, batch.scores, np.arange(len(copied)), offsets, batch.num_tags),
            Request(labels, weight[first:last], totals[first:last], weight[:0], marginals, counts),
        )
        if request.marginals.size:
            _add_rows[dtype](marginals, copied, batch.num_tags, request.marginals)
        np.add(request.counts, counts, out=request.counts)
        first = last
    return totals


@kernel
def _copy_rows(batch: Batch, rows: In[np.int64], pins: In[np.int64], copy: Out[Real]) -> None:
    tags, forbidden = batch.num_tags, splat(copy, -math.inf)
    for n in range(len(rows)):
        at = rows[n] * tags
        pin = pins[rows[n]] if len(pins) else UNKNOWN
        for k in range(0, tags, lanes_of(copy)):
            values = load(batch.emissions, at + k, tags - k) if pin == UNKNOWN else forbidden
            store(copy, n * tags + k, values, tags - k)
        if pin != UNKNOWN:
            copy[n * tags + pin] = batch.emissions[at + pin]


@kernel
def _add_rows(values: In[Real], rows: In[np.int64], tags: int, totals: Out[Real]) -> None:
    for n in range(len(rows)):
        at = rows[n] * tags
        for k in range(0, tags, lanes_of(values)):
            total = load(totals, at + k, tags - k) + load(values, n * tags + k, tags - k)
            store(totals, at + k, total, tags - k)
