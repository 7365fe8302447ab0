"""Batch norm's backward kernel, which does the whole pass or one phase of it."""

import triton
import triton.language as tl

from surekern.gpu.numbers import computing_type, load_real, store_real
from surekern.gpu.tiling import SIZES, channel_sums, locate, open_block, tile_zeros
from surekern.ops.batch_norm.gpu.forward import APPLY, MEASURE
from surekern.ops.batch_norm.gpu.statistics import (
    BATCH_MEAN,
    INV_STD,
    MEAN,
    SHARE,
    SLOPE,
    in_two_parts,
    load_saved,
    save,
)


@triton.jit
def _gated(dy: tl.tensor, y: tl.tensor, at: tl.tensor, on: tl.tensor) -> tl.tensor:
    g = load_real(dy, at, on)
    if y is not None:
        g = tl.where(load_real(y, at, on) <= 0, 0, g)
    return g


@triton.jit(do_not_specialize=SIZES)
def backward(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    saved: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    add_to: tl.tensor,
    dx: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    d_residual: tl.tensor,
    sums: tl.tensor,
    TRAINING: tl.constexpr,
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
    """MEASURE writes each split's (2, C) `sums`, and APPLY reads their total."""
    real: tl.constexpr = computing_type(x.dtype)
    program = tl.num_programs(0) - 1 - tl.program_id(0) if PHASE == APPLY else tl.program_id(0)
    block, c, channels, split = open_block(
        program, outer, channels, inner, OUTER, CHANNELS, INNER, VECTOR, WIDE
    )
    first, last = split * share, tl.minimum(split * share + share, tiles)
    # Loaded early, so that the sums hide their latency.
    inv_std = load_saved(saved, INV_STD, c, channels)
    factor = 1 if weight is None else load_real(weight, c, c < channels).to(tl.float64)
    of_mean, of_slope = load_saved(saved, SHARE, c, channels), load_saved(saved, SLOPE, c, channels)
    batch_mean = load_saved(saved, BATCH_MEAN, c, channels)
    if PHASE == APPLY:
        of_weight, of_bias = load_saved(sums, 0, c, channels), load_saved(sums, 1, c, channels)
    else:
        centre, remainder = in_two_parts(load_saved(saved, MEAN, c, channels), real)
        products, gradients = tile_zeros(block, real), tile_zeros(block, real)
        for tile in range(first, last):
            at, _inside, on, _positions = locate(block, tile, mask)
            g = _gated(dy, y, at, on)
            products += g * tl.where(on, load_real(x, at, on) - centre, 0)
            gradients += g
        of_bias = channel_sums(gradients).to(tl.float64)
        of_weight = (channel_sums(products).to(tl.float64) - remainder * of_bias) * inv_std

    if PHASE == MEASURE:
        save(sums + split * 2 * channels, (of_weight, of_bias), c, channels, c < channels)
    else:
        once = c < tl.where(split == 0, channels, 0)
        if d_weight is not None:
            tl.store(d_weight + c, of_weight, once)
        if d_bias is not None:
            tl.store(d_bias + c, of_bias, once)
        scale = (factor * inv_std).to(real)
        if TRAINING:
            mean_g = (of_mean * of_bias).to(real)
            slope = (factor * of_slope * of_weight).to(real)
            mu, rest = in_two_parts(batch_mean, real)
            rest = rest.to(real)
        for tile in range(last - 1, first - 1, -1):
            at, inside, on, _positions = locate(block, tile, mask)
            g = _gated(dy, y, at, on)
            if dx is not None:
                if TRAINING:
                    result = scale * (g - mean_g) - slope * (load_real(x, at, on) - mu - rest)
                else:
                    result = scale * g
                if mask is not None:
                    result = tl.where(on, result, 0)
                if add_to is not None:
                    result += load_real(add_to, at, inside)
                store_real(dx, at, result, inside)
            if d_residual is not None:
                store_real(d_residual, at, g, inside)
