"""Batch norm's forward kernel, which does the whole pass or one phase of it."""

import triton
import triton.language as tl

from surekern.gpu.numbers import computing_type, load_real, store_real
from surekern.gpu.tiling import SIZES, locate, open_block
from surekern.ops.batch_norm.gpu.statistics import (
    INV_STD,
    MEAN,
    finish,
    from_running,
    in_two_parts,
    load_saved,
    measure,
    merge,
    save,
)

WHOLE, MEASURE, MERGE, APPLY, INFER = (tl.constexpr(phase) for phase in range(5))


@triton.jit(do_not_specialize=SIZES)
def forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_spread: tl.tensor,
    batches: tl.tensor,
    mask: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    saved: tl.tensor,
    parts: tl.tensor,
    momentum: tl.float64,
    blend: tl.float64,
    eps: tl.float64,
    INVERSE: tl.constexpr,
    RELU: tl.constexpr,
    PHASE: tl.constexpr,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    tiles: tl.tensor,
    share: tl.tensor,
    OUTER: tl.constexpr,
    CHANNELS: tl.constexpr,
    INNER: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """WHOLE needs one program a block. MEASURE fills `parts`, and MERGE's tiling is of those."""
    real: tl.constexpr = computing_type(x.dtype)
    # What was read last is the likeliest to be in the cache still.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if PHASE == APPLY else tl.program_id(0)
    block, c, channels, split = open_block(
        program, outer, channels, inner, OUTER, CHANNELS, INNER, VECTOR, WIDE
    )
    first, last = split * share, tl.minimum(split * share + share, tiles)
    # Loaded early, so that the sums hide their latency.
    factor = 1 if weight is None else load_real(weight, c, c < channels)
    shift = 0 if bias is None else load_real(bias, c, c < channels)
    if PHASE == INFER:
        mean, inv_std = from_running(running_mean, running_spread, eps, c, c < channels, INVERSE)
        if saved is not None:
            none = tl.zeros_like(mean)
            rows = mean, inv_std, mean, none, none, none, none
            save(saved, rows, c, channels, c < tl.where(split == 0, channels, 0))
    elif PHASE == APPLY:
        mean, inv_std = (
            load_saved(saved, MEAN, c, channels),
            load_saved(saved, INV_STD, c, channels),
        )
    elif PHASE == MEASURE:
        size = tl.cdiv(tiles, share) * channels
        save(parts + split * channels, measure(x, mask, block, first, last), c, size, c < channels)
    else:
        mu, v, m = (
            merge(parts, block, tiles) if PHASE == MERGE else measure(x, mask, block, first, last)
        )
        mean, inv_std = finish(
            mu, v, m, running_mean, running_spread, batches, saved, momentum, blend, eps, c,
            channels, real, INVERSE,
        )  # fmt: skip

    if y is not None and PHASE != MEASURE and PHASE != MERGE:
        centre, remainder = in_two_parts(mean, real)
        scale, remainder = inv_std.to(real) * factor, remainder.to(real)
        for tile in range(last - 1, first - 1, -1):
            at, inside, on, _ = locate(block, tile, mask)
            result = (load_real(x, at, on) - centre - remainder) * scale + shift
            if residual is not None:
                result += load_real(residual, at, on)
            if RELU:
                result = tl.where(result < 0, 0, result)
            store_real(y, at, result if mask is None else tl.where(on, result, 0), inside)
