"""Best paths, in float64. The way back is found again from the lattice, so no pointers are kept."""

import triton
import triton.language as tl

from surekern.gpu.numbers import INF
from surekern.ops.crf.gpu.lattice import (
    END,
    START,
    TRANSITIONS,
    best_arrivals,
    less_common_part,
    load_moves,
    load_row,
    stage_emissions,
)


@triton.jit
def _lowest_best(values: tl.tensor, tag: tl.tensor, K: tl.tensor) -> tl.tensor:
    """Unlike argmax, this is below K even among NaNs."""
    return tl.min(tl.where(values == tl.max(values, 0), tag, K - 1), 0)


@triton.jit(do_not_specialize=["K"])
def decode(
    emissions: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    lattice: tl.tensor,
    path: tl.tensor,
    score: tl.tensor,
    K: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    b, tag = tl.program_id(0), tl.arange(0, LANES)
    first, last = tl.load(offsets + b), tl.load(offsets + b + 1)
    total = tl.zeros((), tl.float64)
    if first < last:
        total = stage_emissions(emissions, rows, None, False, lattice, first, last, K, LANES, STEPS)
        tops = tl.full((LANES,), -INF, tl.float64)
        for base in range(0, K, ROWS):
            tops = tl.maximum(
                tops, tl.max(load_moves(scores, K, base + tl.arange(0, ROWS), tag), 0)
            )
        _, each_move = less_common_part(tops)
        if ROWS == LANES:
            moves = load_moves(scores, K, tag, tag) - each_move
        starts, each_start = less_common_part(load_row(scores, START, K, tag))
        ends, each_end = less_common_part(load_row(scores, END, K, tag))
        best = starts + load_row(lattice, first, K, tag)
        tl.debug_barrier()
        for n in range(first + 1, last):
            x = load_row(lattice, n, K, tag)
            # Otherwise one huge score would swamp every later difference.
            top = tl.max(best, 0)
            best -= top
            total += top + each_move
            tl.store(lattice + (n - 1) * K + tag, best, tag < K)
            if ROWS == LANES:
                best = tl.max(best[:, None] + moves, 0) + x
            else:
                best = best_arrivals(lattice, n - 1, scores, each_move, K, LANES, ROWS) + x
            tl.debug_barrier()

        top = tl.max(best, 0)
        best = best - top + ends
        total += each_start + each_end + top + tl.max(best, 0)
        chosen = _lowest_best(best, tag, K)
        for n in range(last - 1, first, -1):
            row, before = tl.load(rows + n), load_row(lattice, n - 1, K, tag)
            arriving = tl.load(scores + (TRANSITIONS + tag) * K + chosen, tag < K, -INF)
            previous = _lowest_best(before + (arriving.to(tl.float64) - each_move), tag, K)
            tl.store(path + row, chosen)
            chosen = previous
        tl.store(path + tl.load(rows + first), chosen)
    tl.store(score + b, total)
