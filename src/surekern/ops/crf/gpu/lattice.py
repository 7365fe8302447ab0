"""What the CRF's Triton kernels share: a float64 lattice with a row of K values for each step.

A program works on one sequence, steps `first` to `last`. A vector has a lane for each tag, padded
to LANES. A (K, K) matrix is read in tiles of ROWS source tags. If ROWS == LANES its one tile stays
in registers, a column to a thread; if not, the source vector is read in pieces from memory.
"""

import triton
import triton.language as tl

from surekern.gpu.numbers import INF, computing_type, not_a_number
from surekern.ops import crf

START, END = tl.constexpr(crf.START), tl.constexpr(crf.END)
TRANSITIONS, UNKNOWN = tl.constexpr(crf.TRANSITIONS), tl.constexpr(crf.UNKNOWN)


@triton.jit
def load_row(array: tl.tensor, row: tl.tensor, K: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return some of a row's log scores in float64, with -inf beyond K."""
    return tl.load(array + row * K + tag, tag < K, -INF).to(tl.float64)


@triton.jit
def load_moves(scores: tl.tensor, K: tl.tensor, source: tl.tensor, tag: tl.tensor) -> tl.tensor:
    inside = (source[:, None] < K) & (tag < K)
    return tl.load(scores + (TRANSITIONS + source[:, None]) * K + tag, inside, -INF).to(tl.float64)


@triton.jit
def _common_part(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the finite value nearest 0 if all have one sign, and NaN if any is NaN or +inf."""
    lowest = tl.min(tl.where(values == -INF, INF, values), axis)
    highest = tl.max(tl.where(values < INF, values, INF), axis)
    common = tl.where(highest == -INF, 0, tl.minimum(tl.maximum(lowest, 0), highest))
    return tl.where(highest < INF, common, not_a_number(common))


@triton.jit
def less_common_part(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a vector without the offset that could swamp what is added to it, and the offset."""
    common = _common_part(values, 0)
    return values - common, common


@triton.jit
def stage_emissions(
    emissions: tl.tensor,
    rows: tl.tensor,
    labels: tl.tensor,
    labelled: tl.tensor,
    lattice: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """Copy a sequence's emissions to the lattice, less the offset that could swamp them.

    Return the offsets' sum, which is NaN if an emission is NaN or +inf. If `labelled`, tags that
    disagree with the labels get -inf.
    """
    tag = tl.arange(0, LANES)
    offsets = tl.zeros((STEPS,), tl.float64)
    for base in range(first, last, STEPS):
        n = base + tl.arange(0, STEPS)
        row = tl.load(rows + n, n < last, 0)
        inside = (n < last)[:, None] & (tag < K)
        x = tl.load(emissions + row[:, None] * K + tag, inside, -INF)
        x = x.to(computing_type(emissions.dtype))
        offset = tl.where(n < last, _common_part(x, 1), 0).to(tl.float64)
        shifted = x.to(tl.float64) - offset[:, None]
        if labels is not None:
            label = tl.load(labels + row, n < tl.where(labelled, last, 0), UNKNOWN)[:, None]
            shifted = tl.where((label == UNKNOWN) | (label == tag), shifted, -INF)
        tl.store(lattice + n[:, None] * K + tag, shifted, inside)
        offsets += offset
    tl.debug_barrier()
    return tl.sum(offsets, 0)


@triton.jit
def best_arrivals(
    lattice: tl.tensor,
    n: tl.tensor,
    scores: tl.tensor,
    each_move: tl.tensor,
    K: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Return, for each tag j, the largest lattice[n, i] + (transitions[i, j] - each_move)."""
    tl.debug_barrier()
    tag = tl.arange(0, LANES)
    best = tl.full((ROWS, LANES), -INF, tl.float64)
    for base in range(0, K, ROWS):
        source = base + tl.arange(0, ROWS)
        moves = load_moves(scores, K, source, tag) - each_move
        best = tl.maximum(best, load_row(lattice, n, K, source)[:, None] + moves)
    return tl.max(best, 0)
