"""What every kernel that sums over paths is asked for, and how it hands that back.

With labels, a kernel takes each fully labelled sequence's own path out of its results, which
makes them the loss and its gradients. Sequences with an unknown label keep the plain sums.
"""

import math
from typing import NamedTuple

import numpy as np

from surekern.cpu.compiler import helper
from surekern.cpu.maths import LARGEST
from surekern.cpu.memory import accumulate, load, store
from surekern.cpu.scratch import Scratch, carve, padded
from surekern.cpu.types import In, Out, Real
from surekern.cpu.vector import lanes_of, splat
from surekern.ops.crf import END, START, TRANSITIONS
from surekern.ops.crf.cpu.batch import Batch, path_score

# The bits of a kernel's return value, each true of some sequence.
DOUBTFUL = 1
"""Its total is NaN."""
PARTLY_LABELLED = 2
"""It has an unknown label."""
HUGE = 4
"""It has labels, and a log Z so large that subtracting their score may have left only rounding."""
UNBOUNDED = 8
"""Its total is not finite in the computing type."""

_HUGE_SIZE = 1e8
_MAX_SLOTS = 64


class Request(NamedTuple):
    """Any array but `totals` may be empty, for not given or not wanted."""

    labels: In[np.int64]
    weight: In[Real]
    totals: Out[np.float64]
    """Each sequence's log Z, less the score of its labels."""
    loss: Out[Real]
    """The totals, rounded."""
    marginals: Out[Real]
    """(R, K), times the weight."""
    counts: Out[Real]
    """(K + 2, K): the expected use of each score, times the weight. It needs `marginals`."""


class Tally(NamedTuple):
    """Results on their way."""

    slots: int
    """Tasks that count. The shape alone sets it, so the sums' order is the same on any threads."""
    counts: Out[np.float64]
    slot_size: int
    label_scores: Out[np.float64]
    labelled: Out[np.int64]


@helper
def new_tally(
    scratch: Scratch, batch: Batch, request: Request, max_slots: int
) -> tuple[Tally, int]:
    steps, sequences = len(batch.rows), len(request.totals)
    # More slots allow more threads, at 2·K² values each.
    slots = max(steps // (8 * batch.num_tags), min(4, steps // 1024), 1 + (steps > 16))
    slots = min(slots, max_slots, _MAX_SLOTS)
    size = padded(request.totals, len(request.counts))
    counts, used = carve(scratch, 0, np.float64, slots * size)
    label_scores, used = carve(scratch, used, np.float64, sequences)
    labelled, used = carve(scratch, used, np.int64, sequences)
    return Tally(slots, counts, size, label_scores, labelled), used


@helper
def open_slot(tally: Tally, slot: int) -> Out[np.float64]:
    """Return a slot's counts, zeroed: an empty span if none are wanted."""
    counts = tally.counts[slot * tally.slot_size : (slot + 1) * tally.slot_size]
    for k in range(0, len(counts), lanes_of(counts)):
        store(counts, k, splat(counts, 0))
    return counts


@helper
def weight_of(request: Request, sequence: int) -> Real:
    return request.weight[sequence] if len(request.weight) else np.float32(1)


@helper
def score_labels(batch: Batch, request: Request, tally: Tally, sequence: int) -> None:
    score, labelled = (
        path_score(batch, sequence, request.labels) if len(request.labels) else (0.0, False)
    )
    tally.label_scores[sequence], tally.labelled[sequence] = score, labelled


@helper
def count_steps(
    batch: Batch,
    request: Request,
    tally: Tally,
    counts: Out[np.float64],
    sequence: int,
    first: int,
    end: int,
) -> None:
    """Given the marginals of a sequence's steps from `first` to `end`, count its start and end if
    they are among them, and take those steps' labels out of the marginals and counts.
    """
    if not (len(counts) and first < end):
        return
    tags, starts, ends = (
        batch.num_tags,
        first == batch.offsets[sequence],
        end == batch.offsets[sequence + 1],
    )
    for edge in range(START if starts else END, END + 1 if ends else END):
        at = batch.rows[first if edge == START else end - 1] * tags
        for k in range(0, tags, lanes_of(request.marginals)):
            accumulate(counts, edge * tags + k, load(request.marginals, at + k, tags - k), tags - k)
    if not tally.labelled[sequence]:
        return
    weight, tag = weight_of(request, sequence), 0
    moves = START if starts else TRANSITIONS + request.labels[batch.rows[first - 1]]
    for n in range(first, end):
        row = batch.rows[n]
        tag = request.labels[row]
        request.marginals[row * tags + tag] -= weight
        counts[moves * tags + tag] -= weight
        moves = TRANSITIONS + tag
    if ends:
        counts[END * tags + tag] -= weight


@helper
def finish(request: Request, tally: Tally) -> int:
    """Complete the request from log Z in its totals. Return the kernel's status."""
    status = 0
    for b in range(len(request.totals)):
        if math.isnan(request.totals[b]):
            status |= DOUBTFUL
        if len(request.labels) and not tally.labelled[b]:
            status |= PARTLY_LABELLED
        if len(request.labels) and abs(request.totals[b]) > _HUGE_SIZE:
            status |= HUGE
        total = request.totals[b] = request.totals[b] - tally.label_scores[b]
        if not abs(total) <= LARGEST(request.loss):
            status |= UNBOUNDED
        if len(request.loss):
            # Rounding can leave a certain path's loss just below 0.
            request.loss[b] = 0.0 if total < 0 else total
    size = len(request.counts)
    for k in range(0, size, lanes_of(tally.counts)):
        counts = load(tally.counts, k)
        for slot in range(1, tally.slots):
            counts += load(tally.counts, slot * tally.slot_size + k)
        store(request.counts, k, counts, size - k)
    return status
