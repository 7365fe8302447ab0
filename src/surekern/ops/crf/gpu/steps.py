"""One step of the sum over paths, forwards and backwards.

With the lattice's row b shifted to a largest value of 0, and c the transitions' column maxima:

    u = exp(b)      M = exp(w - c)      s = u @ M       arriving = log(s) + c
    v = marginals[t + 1] / s            marginals[t] = u·(M @ v)        pairs = u[i]·M[i, j]·v[j]

Underflow takes at most K·tiny from an entry of s, so a step whose every s is far above that is
right. Any other step is done in log space. The lattice keeps every state, however unlikely.
"""

import triton
import triton.language as tl

from surekern.gpu.numbers import INF
from surekern.ops.crf.gpu.lattice import TRANSITIONS, best_arrivals, load_moves, load_row

CLEARED = tl.constexpr(4096)


@triton.jit(do_not_specialize=["K", "size"])
def prepare(
    scores: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    size: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
) -> None:
    """Fill (2·K + 1, width) factors with M, its transpose and c, and set `result` to 0.

    A program takes 16 columns, or CLEARED of the result. A column that nothing enters has 1s in M.
    """
    strips = tl.cdiv(width, 16)
    if tl.program_id(0) < strips:
        tag = tl.program_id(0) * 16 + tl.arange(0, 16)
        highest = tl.full((32, 16), -INF, tl.float64)
        for base in range(0, K, 32):
            highest = tl.maximum(highest, load_moves(scores, K, base + tl.arange(0, 32), tag))
        top = tl.max(highest, 0)
        tl.store(factors + 2 * K * width + tag, top, tag < width)
        for base in range(0, width, 32):
            source = base + tl.arange(0, 32)
            factor = tl.where(top == -INF, 1, tl.exp(load_moves(scores, K, source, tag) - top))
            down = source[:, None]
            tl.store(factors + down * width + tag, factor, (down < K) & (tag < width))
            tl.store(factors + (K + tag) * width + down, factor, (tag < K) & (down < width))
    elif result is not None:
        at = (tl.program_id(0) - strips).to(tl.int64) * CLEARED + tl.arange(0, CLEARED)
        tl.store(result + at, 0, at < size)


@triton.jit
def load_factors(
    factors: tl.tensor, K: tl.tensor, width: tl.tensor, source: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    inside = (source[:, None] < K) & (tag < width)
    return tl.load(factors + source[:, None] * width + tag, inside, 1)


@triton.jit
def is_trusted(s: tl.tensor) -> tl.tensor:
    """The bounds leave room for sums of 1 / s too. NaN is not trusted."""
    if s.dtype == tl.float64:
        enough = s >= tl.full((), 2.0**-900, tl.float64)
    else:
        enough = s >= 2.0**-80
    return tl.min(enough.to(tl.int32), 0) == 1


@triton.jit
def times_matrix(
    vector: tl.tensor,
    first_rows: tl.tensor,
    factors: tl.tensor,
    spare: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Return vector @ factors, given their first tile. The vector is 0 beyond K."""
    ROWS: tl.constexpr = first_rows.shape[0]
    LANES: tl.constexpr = first_rows.shape[1]
    if ROWS == LANES:
        sums = vector[:, None] * first_rows
    else:
        tag = tl.arange(0, LANES)
        tl.debug_barrier()
        tl.store(spare + tag, vector)
        tl.debug_barrier()
        sums = tl.load(spare + tl.arange(0, ROWS)[:, None]) * first_rows
        for base in range(ROWS, K, ROWS):
            source = base + tl.arange(0, ROWS)
            sums += tl.load(spare + source[:, None]) * load_factors(factors, K, width, source, tag)
    return tl.sum(sums, 0)


@triton.jit
def _shares(
    lattice: tl.tensor,
    n: tl.tensor,
    scores: tl.tensor,
    K: tl.tensor,
    source: tl.tensor,
    tag: tl.tensor,
    top: tl.tensor,
) -> tl.tensor:
    ways = load_row(lattice, n, K, source[:, None]) + load_moves(scores, K, source, tag)
    return tl.exp((ways - top).to(scores.dtype.element_ty))


@triton.jit
def exact_sums(
    lattice: tl.tensor,
    n: tl.tensor,
    scores: tl.tensor,
    K: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return s and c for the lattice's row n, with c taken from each tag's best way in."""
    top = best_arrivals(lattice, n, scores, 0, K, LANES, ROWS)
    top = tl.where(top == -INF, 0, top)
    sums = tl.zeros((ROWS, LANES), scores.dtype.element_ty)
    for base in range(0, K, ROWS):
        sums += _shares(lattice, n, scores, K, base + tl.arange(0, ROWS), tl.arange(0, LANES), top)
    return tl.sum(sums, 0), top


@triton.jit
def exact_step_back(
    marginals: tl.tensor,
    lattice: tl.tensor,
    n: tl.tensor,
    scores: tl.tensor,
    spare: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    K: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Return step n's marginals from the next step's, and add the weighted pairs to the counts."""
    tag = tl.arange(0, LANES)
    s, top = exact_sums(lattice, n, scores, K, LANES, ROWS)
    v = tl.where(s == 0, 0, marginals / s)
    for base in range(0, K, ROWS):
        source = base + tl.arange(0, ROWS)
        pairs = _shares(lattice, n, scores, K, source, tag, top) * v
        tl.store(spare + source, tl.sum(pairs, 1), source < K)
        if counts is not None:
            at = counts + (TRANSITIONS + source[:, None]) * K + tag
            add_to(at, pairs.to(tl.float64) * weight, (source[:, None] < K) & (tag < K))
    tl.debug_barrier()
    return tl.load(spare + tag, tag < K, 0)


@triton.jit
def add_to(at: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """Add to memory that this program alone uses."""
    tl.store(at, tl.load(at, inside, 0) + values, inside)
