"""Walking an (outer, channels, inner) array in tiles, to sum or scale each channel.

Channels-first memory is (N, C, P), and channels-last is (N·P, C, 1). A program takes a block of
channels, and a share of that block's tiles. Tiles are (OUTER, CHANNELS, INNER), and a channel's
values are (1, CHANNELS, 1). The sizes depend on the shape alone, and so do the results' bits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl

from surekern.gpu.numbers import blocks_of, power_of_two_from

# Tuned on an H100.
_TILE_BYTES = 8 << 10
_TILE_VALUES = 2048
_WARPS = 8
_PROGRAMS = 528
_ENOUGH_BLOCKS = 128
# So few tiles take less time than the further launches that sharing them out needs.
_FEW_TILES = 32
# Each lane adds one value from each tile, so this bounds the rounding of a sum.
_MOST_TILES = 128
_MOST_PADDED = 1.35
_SECTOR_BYTES, _RUN_BYTES = 32, 256

SIZES = ("outer", "channels", "inner", "tiles", "share")
"""The parameters that a kernel should not be compiled again for."""


class Tiling(NamedTuple):
    blocks: int
    splits: int
    """The programs that share a block."""
    warps: int
    numbers: tuple[int, ...]
    """A kernel's parameters: those in SIZES, then OUTER, CHANNELS, INNER, VECTOR and WIDE."""


def _tile(outer: int, channels: int, inner: int, values: int, run: int) -> tuple[int, int, int]:
    """Return a tile of up to `values` that reads runs of `run` or more, and wastes few lanes."""
    whole = [power_of_two_from(size) for size in (outer, channels, inner)]
    across = min(whole[2], values)
    while across > 64 and blocks_of(across, inner) * across > _MOST_PADDED * inner:
        across //= 2
    down = min(whole[0], values // across // min(whole[1], max(1, run // across)))
    wide = min(whole[1], values // across // down)
    across = min(whole[2], values // down // wide)
    # No value may be held by two threads, or an update in place would race.
    return max(down, 32 // (wide * across)), wide, across


@lru_cache(maxsize=1024)
def tiling(outer: int, channels: int, inner: int, itemsize: int, copies: int = 1) -> Tiling:
    """`copies` is the number of such arrays that one launch works on."""
    if inner == 0:
        outer, inner = 0, 1
    for run in _SECTOR_BYTES, _RUN_BYTES:
        values = min(_TILE_VALUES, _TILE_BYTES // itemsize)
        down, wide, across = _tile(outer, channels, inner, values, run // itemsize)
        blocks, tiles = blocks_of(wide, channels), blocks_of(down, outer) * blocks_of(across, inner)
        if tiles <= _FEW_TILES and blocks * copies <= _PROGRAMS:
            break
    share = max(1, tiles)
    if tiles > _FEW_TILES and blocks * copies < _ENOUGH_BLOCKS:
        share = blocks_of(blocks_of(max(1, blocks * copies), _PROGRAMS), tiles)
    splits = max(1, blocks_of(min(share, _MOST_TILES), tiles))
    # The contiguous axis is counted in vectors, which tells the compiler that it can load them.
    vector = math.gcd(16 // itemsize, channels if across == 1 else inner)
    sizes = (channels // vector, inner) if across == 1 else (channels, inner // vector)
    return Tiling(
        blocks,
        splits,
        max(1, _WARPS * down * wide * across // values),
        (
            *(outer, *sizes, tiles, max(1, blocks_of(splits, tiles))),
            *(down, wide, across, vector, outer * channels * inner >= 1 << 30),
        ),
    )


@triton.jit
def open_block(
    program: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    OUTER: tl.constexpr,
    CHANNELS: tl.constexpr,
    INNER: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a program's block, its channels' numbers, the number of channels, and its split."""
    if WIDE:
        program, outer = program.to(tl.int64), outer.to(tl.int64)
        channels, inner = channels.to(tl.int64), inner.to(tl.int64)
    if INNER == 1:
        channels *= VECTOR
    else:
        inner *= VECTOR
    blocks = tl.cdiv(channels, CHANNELS)
    c = (program % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :, None]
    n, p = tl.arange(0, OUTER)[:, None, None], tl.arange(0, INNER)[None, None, :]
    return (n, c, p, outer, channels, inner), c, channels, program // blocks


@triton.jit
def _lanes(
    block: tl.tensor, tile: tl.tensor, n: tl.tensor, p: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    OUTER: tl.constexpr = block[0].shape[0]
    INNER: tl.constexpr = block[2].shape[2]
    _, c, _, outer, channels, inner = block
    if INNER == 1:
        n += tile * OUTER
        at, position, inside = n * channels + c, n, n < outer
    else:
        across = tl.cdiv(inner, INNER)
        n += tile // across * OUTER
        p += tile % across * INNER
        at, position = (n * channels + c) * inner + p, n * inner + p
        inside = (n < outer) & (p < inner)
    on = inside if mask is None else tl.load(mask + position, inside, 0)
    return at, inside & (c < channels), on & (c < channels), on


@triton.jit
def locate(block: tl.tensor, tile: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a tile's offsets, those in the array, and those that an (outer, inner) mask has on.

    The fourth result is the third without the channels' axis.
    """
    return _lanes(block, tl.cast(tile, block[3].dtype), block[0], block[2], mask)


@triton.jit
def scatter(
    block: tl.tensor, first: tl.tensor, last: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    """As `locate`, for up to 16 positions that are spread over some tiles."""
    INNER: tl.constexpr = block[2].shape[2]
    POSITIONS: tl.constexpr = block[0].shape[0] * INNER
    FEW: tl.constexpr = min(16, POSITIONS)
    k = tl.arange(0, FEW)[:, None, None].to(first.dtype)
    lane = k * 1237 % POSITIONS
    return _lanes(block, first + k * (last - first) // FEW, lane // INNER, lane % INNER, mask)


@triton.jit
def tile_zeros(block: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.zeros((block[0].shape[0], block[1].shape[1], block[2].shape[2]), dtype)


@triton.jit
def channel_sums(tile: tl.tensor) -> tl.tensor:
    # With keep_dims, Triton 3.6 can give every thread the whole tile.
    return tl.sum(tl.sum(tile, 2), 0)[None, :, None]
