"""Sums over paths: log Z, the loss, marginals and gradients, from one kernel."""

import triton
import triton.language as tl

from surekern.gpu.numbers import INF
from surekern.ops.crf.gpu.labels import path_score, subtract_path
from surekern.ops.crf.gpu.lattice import (
    END,
    START,
    TRANSITIONS,
    less_common_part,
    load_row,
    stage_emissions,
)
from surekern.ops.crf.gpu.steps import (
    add_to,
    exact_step_back,
    exact_sums,
    is_trusted,
    load_factors,
    times_matrix,
)


@triton.jit
def _forward(
    lattice: tl.tensor,
    sums: tl.tensor,
    spare: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    EXACT_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Turn staged emissions into the lattice. Return log Z and the last step's marginals.

    sums[n] gets the s that leads into step n, or 0 if that was done in log space.
    """
    real: tl.constexpr = scores.dtype.element_ty
    tag = tl.arange(0, LANES)
    matrix = load_factors(factors, K, width, tl.arange(0, ROWS), tag)
    tops, each_move = less_common_part(load_row(factors + 2 * K * width, 0, K, tag))
    alpha, total = less_common_part(load_row(scores, START, K, tag))
    alpha += load_row(lattice, first, K, tag)
    if sums is not None:
        tl.store(sums + first * K + tag, 0, tag < K)
    for n in range(first + 1, last):
        x = load_row(lattice, n, K, tag)
        top = tl.max(alpha, 0)
        before = alpha - top
        total += top
        tl.debug_barrier()
        tl.store(lattice + (n - 1) * K + tag, before, tag < K)
        s = times_matrix(tl.exp(before.to(real)), matrix, factors, spare, K, width)
        trusted, shifts = is_trusted(s), tops
        if sums is not None:
            tl.store(sums + n * K + tag, tl.where(trusted, s, 0), tag < K)
        total += tl.where(trusted, each_move, 0)
        if not trusted:
            s, shifts = exact_sums(lattice, n - 1, scores, K, LANES, EXACT_ROWS)
        alpha = tl.log(s).to(tl.float64) + shifts + x
    ends, each_end = less_common_part(load_row(scores, END, K, tag))
    alpha += ends
    top = tl.max(alpha, 0)
    shares = tl.exp((alpha - top).to(real))
    return total + each_end + top + tl.log(tl.sum(shares, 0)).to(tl.float64), shares


@triton.jit
def _write_marginals(
    result: tl.tensor,
    row: tl.tensor,
    marginals: tl.tensor,
    weight: tl.tensor,
    labelled: tl.tensor,
    K: tl.tensor,
    tag: tl.tensor,
) -> None:
    if labelled:
        add_to(result + row * K + tag, marginals * weight, tag < K)
    else:
        tl.store(result + row * K + tag, marginals * weight, tag < K)


@triton.jit
def _backward(
    shares: tl.tensor,
    lattice: tl.tensor,
    sums: tl.tensor,
    spare: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    result: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    labelled: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    EXACT_ROWS: tl.constexpr,
) -> None:
    """Write weighted marginals, count the ends and the log-space steps, and turn each s into v."""
    real: tl.constexpr = scores.dtype.element_ty
    tag = tl.arange(0, LANES)
    transposed = factors + K * width
    matrix = load_factors(transposed, K, width, tl.arange(0, ROWS), tag)
    marginals = shares / tl.sum(shares, 0)
    if counts is not None:
        add_to(counts + END * K + tag, marginals.to(tl.float64) * weight, tag < K)
    tl.debug_barrier()
    # Each step loads the next one's operands, as their latency is longer than its arithmetic.
    row = tl.load(rows + last - 1)
    s, marker = tl.load(sums + (last - 1) * K + tag, tag < K, 1), tl.load(sums + (last - 1) * K)
    for n in range(last - 1, first, -1):
        before, next_row = load_row(lattice, n - 1, K, tag), tl.load(rows + n - 1)
        next_s = tl.load(sums + (n - 1) * K + tag, tag < K, 1)
        next_marker = tl.load(sums + (n - 1) * K)
        _write_marginals(result, row, marginals, weight, labelled, K, tag)
        if marker != 0:
            v = marginals / s
            returns = times_matrix(v, matrix, transposed, spare, K, width)
            if counts is not None:
                tl.debug_barrier()
                tl.store(sums + n * K + tag, v, tag < K)
            shares = tl.exp(before.to(real)) * returns
        else:
            shares = exact_step_back(
                marginals, lattice, n - 1, scores, spare, counts, weight, K, LANES, EXACT_ROWS
            )
        # They sum to 1 already, but for rounding that would build up along the sequence.
        marginals = shares / tl.sum(shares, 0)
        row, s, marker = next_row, next_s, next_marker
    _write_marginals(result, row, marginals, weight, labelled, K, tag)
    if counts is not None:
        add_to(counts + START * K + tag, marginals.to(tl.float64) * weight, tag < K)
    tl.debug_barrier()


@triton.jit
def _count_pairs(
    lattice: tl.tensor,
    ratios: tl.tensor,
    factors: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Add weight·M·sum(u[t - 1] ⊗ v[t]) to the transitions' counts."""
    real: tl.constexpr = factors.dtype.element_ty
    across = tl.cdiv(K, TILE)
    for tile in range(across * across):
        source = tile // across * TILE + tl.arange(0, TILE)
        tag = tile % across * TILE + tl.arange(0, TILE)
        pairs = tl.zeros((TILE, TILE), tl.float64)
        for base in tl.range(first + 1, last, 16, num_stages=1):
            n = base + tl.arange(0, 16)
            inside = (source[:, None] < K) & (n < last)
            u = tl.exp(tl.load(lattice + (n - 1) * K + source[:, None], inside, -INF).to(real))
            v = tl.load(ratios + n[:, None] * K + tag, (n[:, None] < last) & (tag < K), 0)
            pairs += tl.dot(u, v, input_precision="ieee", out_dtype=real)
        pairs *= load_factors(factors, K, width, source, tag).to(tl.float64) * weight
        at = counts + (TRANSITIONS + source[:, None]) * K + tag
        add_to(at, pairs, (source[:, None] < K) & (tag < K))


@triton.jit(do_not_specialize=["sequences", "K"])
def sum_paths(
    emissions: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    wide: tl.tensor,
    totals: tl.tensor,
    marginals: tl.tensor,
    sequences: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    EXACT_ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`totals` gets log Z, or with labels the loss. `marginals` may be None.

    With weights, `marginals` gets the emissions' gradient, and the float64 `wide` starts with each
    program's part of the scores'. The lattice follows. After the `factors` come a spare vector for
    each program and, for marginals, each step's sums.
    """
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    spare = factors + (2 * K + 1) * width + program * LANES
    sums = None if marginals is None else spare + (programs - program) * LANES
    counts = None if weights is None else wide + program * (K + 2) * K
    lattice = wide if weights is None else wide + programs * (K + 2) * K
    if counts is not None:
        for base in range(0, (K + 2) * K, 512):
            at = base + tl.arange(0, 512)
            tl.store(counts + at, 0, at < (K + 2) * K)
    for b in range(program, sequences, programs):
        first, last = tl.load(offsets + b), tl.load(offsets + b + 1)
        weight = tl.full((), 1, scores.dtype.element_ty)
        if weights is not None:
            weight = tl.load(weights + b)
        # Unknown labels take a second pass, over the paths that agree with the known ones.
        passes, done, total = (first < last).to(tl.int32), 0, tl.zeros((), tl.float64)
        while done < passes:
            labelled = done == 1
            tl.debug_barrier()
            offset = stage_emissions(
                emissions, rows, labels, labelled, lattice, first, last, K, LANES, STEPS
            )
            if labels is None:
                total = offset
            elif done == 0:
                score, unknown = path_score(labels, rows, lattice, scores, first, last, K)
                passes += unknown.to(tl.int32)
                total = tl.where(unknown, 0, -score)
            log_z, shares = _forward(
                lattice, sums, spare, scores, factors,
                first, last, K, width, LANES, ROWS, EXACT_ROWS,
            )  # fmt: skip
            total += tl.where(labelled, -log_z, log_z)
            signed = tl.where(labelled, -weight, weight)
            if marginals is not None:
                _backward(
                    shares, lattice, sums, spare, scores, factors, rows, marginals, counts,
                    signed, labelled, first, last, K, width, LANES, ROWS, EXACT_ROWS,
                )  # fmt: skip
            if counts is not None:
                _count_pairs(lattice, sums, factors, counts, signed, first, last, K, width, TILE)
                if passes == 1:
                    subtract_path(labels, rows, marginals, counts, weight, first, last, K)
            done += 1
        if labels is not None:
            total = tl.where(total < 0, 0, total)
        tl.store(totals + b, total)
