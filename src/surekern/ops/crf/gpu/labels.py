"""The labelled path of a sequence whose labels are all known: its score, and its counts."""

import triton
import triton.language as tl

from surekern.gpu.numbers import INF
from surekern.ops.crf.gpu.lattice import END, START, TRANSITIONS, UNKNOWN
from surekern.ops.crf.gpu.steps import add_to

_STEPS = tl.constexpr(128)


@triton.jit
def _moves(
    labels: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the steps' rows and labels, where the moves into them are scored, and which exist."""
    row = tl.load(rows + n, n < last, 0)
    label = tl.load(labels + row, n < last, 0)
    follows = (n > first) & (n < last)
    previous = tl.load(labels + tl.load(rows + n - 1, follows, 0), follows, 0)
    exists = (n < last) & (label >= 0) & (label < K) & (previous >= 0) & (previous < K)
    return row, label, tl.where(follows, TRANSITIONS + previous, START) * K + label, exists


@triton.jit
def path_score(
    labels: tl.tensor,
    rows: tl.tensor,
    lattice: tl.tensor,
    scores: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the score on staged emissions, -inf for a bad label, and whether any is unknown."""
    total, unknown = tl.zeros((_STEPS,), tl.float64), tl.zeros((_STEPS,), tl.int32)
    for base in range(first, last, _STEPS):
        n = base + tl.arange(0, _STEPS)
        _, label, move, exists = _moves(labels, rows, n, first, last, K)
        total += tl.where(n < last, tl.load(lattice + n * K + label, exists, -INF), 0)
        total += tl.load(scores + move, exists, 0)
        total += tl.load(scores + END * K + label, exists & (n == last - 1), 0)
        unknown |= (label == UNKNOWN).to(tl.int32)
    return tl.sum(total, 0), tl.max(unknown, 0) == 1


@triton.jit
def subtract_path(
    labels: tl.tensor,
    rows: tl.tensor,
    d_emissions: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
) -> None:
    tl.debug_barrier()
    for base in range(first, last, _STEPS):
        n = base + tl.arange(0, _STEPS)
        row, label, move, exists = _moves(labels, rows, n, first, last, K)
        add_to(d_emissions + row * K + label, -weight, exists)
        # Only this program adds here, and always one value, so the order cannot change the bits.
        share = tl.zeros((_STEPS,), tl.float64) - weight
        tl.atomic_add(counts + move, share, exists, "relaxed")
        tl.atomic_add(counts + END * K + label, share, exists & (n == last - 1), "relaxed")
