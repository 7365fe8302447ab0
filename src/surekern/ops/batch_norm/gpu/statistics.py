"""A block of channels' statistics, from its values to the running arrays and `saved`.

Values are summed in the computing type. Only each channel's own few numbers are in float64, which
most GPUs are slow at.
"""

import triton
import triton.language as tl

from surekern.gpu.numbers import computing_type, load_real, not_a_number
from surekern.gpu.tiling import channel_sums, locate, scatter, tile_zeros
from surekern.ops import batch_norm

MEAN, INV_STD = tl.constexpr(batch_norm.MEAN), tl.constexpr(batch_norm.INV_STD)
BATCH_MEAN, BATCH_VAR = tl.constexpr(batch_norm.BATCH_MEAN), tl.constexpr(batch_norm.BATCH_VAR)
COUNT, SHARE = tl.constexpr(batch_norm.COUNT), tl.constexpr(batch_norm.SHARE)
SLOPE = tl.constexpr(batch_norm.SLOPE)

_MOST_PASSES = tl.constexpr(3)


@triton.jit
def measure(
    x: tl.tensor, mask: tl.tensor, block: tl.tensor, first: tl.tensor, last: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the mean, variance and count of some tiles.

    Sums are taken about a centre, which is the mean of a few values. If that proves to be over two
    standard deviations out, so that the variance would cancel, they are taken again about the mean.
    """
    real: tl.constexpr = computing_type(x.dtype)
    few, _, drawn, _ = scatter(block, first, last, mask)
    offset = channel_sums(load_real(x, few, drawn) * 0.0625)
    offset *= 16 / tl.maximum(channel_sums(drawn.to(real)), 1)
    centre = tl.zeros_like(offset)
    variance, count, passes = centre, tl.zeros((), real), 0
    while passes < _MOST_PASSES:
        centre += offset
        sums, squares = tile_zeros(block, real), tile_zeros(block, real)
        counts = tl.zeros((block[0].shape[0], 1, block[2].shape[2]), real)
        for tile in range(first, last):
            at, _inside, on, positions = locate(block, tile, mask)
            deviation = tl.where(on, load_real(x, at, on) - centre, 0)
            sums += deviation
            squares += deviation * deviation
            counts += positions.to(real)
        count = tl.sum(tl.sum(tl.sum(counts, 2), 0), 0)
        offset = channel_sums(sums) / tl.maximum(count, 1)
        variance = channel_sums(squares) / tl.maximum(count, 1) - offset * offset
        settled = (offset * offset <= 4 * variance) | (centre + offset == centre)
        passes = tl.where(tl.min(settled.to(tl.int32)) == 1, _MOST_PASSES, passes + 1)
    variance = tl.where(variance < 0, 0, variance)
    return (
        centre.to(tl.float64) + offset,
        variance.to(tl.float64),
        tl.zeros(centre.shape, tl.float64) + count,
    )


@triton.jit
def merge(parts: tl.tensor, block: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the mean, variance and count of all the parts, whose own are (3, parts, C)."""
    size = block[3].to(tl.int64) * block[4]
    mean = tl.zeros(block[1].shape, tl.float64)
    variance, count = mean, mean
    for _ in tl.static_range(2):
        sums = tile_zeros(block, tl.float64)
        squares, counts = sums, sums
        for tile in range(tiles):
            at, inside, _on, _positions = locate(block, tile, None)
            weight = tl.load(parts + 2 * size + at, inside, 0)
            deviation = tl.where(weight == 0, 0, tl.load(parts + at, inside, 0) - mean)
            sums += weight * deviation
            squares += weight * (tl.load(parts + size + at, inside, 0) + deviation * deviation)
            counts += weight
        count = channel_sums(counts)
        offset = channel_sums(sums) / tl.maximum(count, 1)
        variance = channel_sums(squares) / tl.maximum(count, 1) - offset * offset
        mean += offset
    return mean, tl.where(variance < 0, 0, variance), count


@triton.jit
def _inverse(value: tl.tensor, real: tl.constexpr, ROOT: tl.constexpr = False) -> tl.tensor:
    """Return 1 / value, or its root, as a float64 with the computing type's accuracy."""
    if real == tl.float64:
        value = 1 / (tl.sqrt(value) if ROOT else value)
    else:
        narrow = value.to(real)
        value = tl.div_rn(1.0, tl.sqrt_rn(narrow) if ROOT else narrow).to(tl.float64)
    return value


@triton.jit
def _mix(share: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(share == 0, b, tl.where(share == 1, a, share * a + (1 - share) * b))


@triton.jit
def save(
    saved: tl.tensor, rows: tl.tensor, c: tl.tensor, channels: tl.tensor, inside: tl.tensor
) -> None:
    for row in tl.static_range(len(rows)):
        tl.store(saved + row * channels.to(tl.int64) + c, rows[row], inside)


@triton.jit
def load_saved(saved: tl.tensor, row: tl.constexpr, c: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(saved + row * channels.to(tl.int64) + c, c < channels, 0)


@triton.jit
def from_running(
    running_mean: tl.tensor,
    running_spread: tl.tensor,
    eps: tl.tensor,
    c: tl.tensor,
    inside: tl.tensor,
    INVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return M and S for inference."""
    mean = tl.load(running_mean + c, inside, 0).to(tl.float64)
    spread = tl.load(running_spread + c, inside, 1).to(tl.float64)
    if not INVERSE:
        spread = _inverse(spread + eps, running_spread.dtype.element_ty, True)
    return mean, spread


@triton.jit
def finish(
    mu: tl.tensor,
    v: tl.tensor,
    m: tl.tensor,
    running_mean: tl.tensor,
    running_spread: tl.tensor,
    batches: tl.tensor,
    saved: tl.tensor,
    momentum: tl.tensor,
    blend: tl.tensor,
    eps: tl.tensor,
    c: tl.tensor,
    channels: tl.tensor,
    real: tl.constexpr,
    INVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Update the running arrays, fill `saved`, and return M and S."""
    # The interpreter would round a Python float to float32.
    momentum, blend = tl.full((), momentum, tl.float64), tl.full((), blend, tl.float64)
    inside = c < channels
    s, over_m = _inverse(v + eps, real, True), _inverse(m, real)
    over_fewer = _inverse(tl.maximum(m - 1, 1), real)
    unbiased = v + v * over_fewer
    finite = (mu.to(real) * 0 == 0) & (unbiased.to(real) * 0 == 0)
    mean, inv_std, share, slope = mu, s, over_m, s * s * over_m
    if running_mean is not None:
        step = tl.where(finite & (m >= 2), momentum, 0)
        new_mean = _mix(step, mu, tl.load(running_mean + c, inside, 0).to(tl.float64))
        spread = tl.load(running_spread + c, inside, 1).to(tl.float64)
        spread = _mix(step, s if INVERSE else unbiased, spread)
        # Every warp reads the old values, and one writes the new.
        tl.debug_barrier()
        tl.store(running_mean + c, new_mean, inside)
        tl.store(running_spread + c, spread, inside)
        if blend != 0:
            r = spread if INVERSE else _inverse(spread + eps, real, True)
            mean, inv_std = _mix(blend, new_mean, mu), _mix(blend, r, s)
            share *= 1 - blend + step * blend
            through_s = s * s * s * over_m
            through_r = tl.where(
                step == 0, 0, step * (through_s if INVERSE else r * r * r * over_fewer)
            )
            slope = _mix(blend, through_r, through_s) * _inverse(inv_std, real)
            slope = tl.where(inv_std == 0, 0, slope)
    if batches is not None:
        at = batches + c * 0
        tl.store(at, tl.load(at, c == 0) + 1, (c == 0) & (m >= 2))

    sound, otherwise = finite & (m > 0), tl.where(m == 0, 0, not_a_number(m))
    mean, inv_std = tl.where(sound, mean, otherwise), tl.where(sound, inv_std, otherwise)
    mu, v = tl.where(sound, mu, otherwise), tl.where(sound, v, otherwise)
    share, slope = tl.where(sound, share, otherwise), tl.where(sound, slope, otherwise)
    save(saved, (mean, inv_std, mu, v, m, share, slope), c, channels, inside)
    return mean, inv_std


@triton.jit
def in_two_parts(mean: tl.tensor, real: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a mean rounded to the computing type, and in float64 what that left out."""
    rounded = mean.to(real)
    return rounded, tl.where(rounded * 0 == 0, mean - rounded.to(tl.float64), 0)
