"""How an array is cut into tiles. Its shape alone decides, so the threads cannot change a sum.

x is taken as (outer, channels, inner): (N, C, P) channels-first, and (N·P, C, 1) channels-last. A
*tile* is a *block* of channels over one *part* of the positions. Long *planes*, of `inner` values,
are swept one by one. Otherwise a tile is swept in *rows*, each the block's share of one outer
index, in which a channel has `inner` *columns*. Short rows are *joined* to fill whole bundles.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from surekern.core.arrays import CHANNELS_FIRST
from surekern.core.numbers import COMPUTED_IN, Array, DType
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import BUNDLE
from surekern.cpu.streaming import STREAM_FROM_BYTES
from surekern.cpu.target import ISA
from surekern.cpu.types import In
from surekern.ops.batch_norm.cpu.bundles import MAX_TERMS

# These were tuned on Zen 3.
_NS_PER_BYTE, _NS_PER_CHANNEL = 0.05, 10
_SHORT_PLANE, _LONG_PLANE = 24, 72
_TOGETHER, _LONG_TOGETHER = 8, 4
_JOINED_COLUMNS, _FEW_COLUMNS, _MANY_COLUMNS = 256, 1024, 4096
_ENOUGH_BLOCKS, _MAX_TILES = 8, 64
_ROWS_IN_PART = 128
_PART_BYTES, _TILE_BYTES = 32 << 10, 256 << 10
# A block's share of a sample lies together. The hardware fetches short shares slowly.
_SHORT_SHARE_BYTES, _LONG_SHARE_BYTES = 8 << 10, 32 << 10
# The size of x from which outputs go round the caches. In training, both passes compete for them.
_INFERENCE_STREAMS_FROM, _TRAINING_STREAMS_FROM = STREAM_FROM_BYTES / 2, STREAM_FROM_BYTES / 4.5
# A shorter run is streamed only if it is whole cache lines. Half types' tails cost more.
_STREAMED_RUN, _STREAMED_HALF_RUN = 192, 512
# In a large array of many samples, planes up to this long are taken as rows, which stream better.
_LARGE_BYTES, _MANY_SAMPLES, _STREAMED_PLANE = 12 << 20, 32, 256
# The size of x from which the loops fetch ahead. On what is in the cache, that costs up to a fifth.
_FETCHES_FROM = STREAM_FROM_BYTES / 4.5
_AHEAD_BYTES = 1 << 10
# From this size, the next block of such planes is fetched while one is written, unless a channel
# is too large to stay near.
_FETCHES_BLOCKS_FROM, _FETCHED_PLANE_BYTES, _FETCHED_CHANNEL_BYTES = 24 << 20, 3 << 10, 1 << 20

_LINE_BYTES = 64
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Plan(NamedTuple):
    outer: int
    channels: int
    inner: int
    blocks: int
    grain: int
    """Blocks start at multiples of this many channels."""
    parts: int
    """With one, a thread takes a block through every stage while it is in the cache."""
    together: int
    """Rows, or samples' planes, that are summed in one go. Parts split no such sample."""
    joined: int
    width: int
    """Room for a row's columns, in whole bundles, and one more. It is 0 for planes."""
    alignment: int
    """One less than the multiple that whole bundles must start on: 0 unless they are streamed."""
    values: int
    """Unmasked values in a channel."""
    probes: In[np.int64]
    """Where a few of the first channel's values are, from which to guess a mean."""
    sum_ahead: int
    write_ahead: int
    """How many elements ahead the loops fetch their inputs, or 0 to leave that to the CPU."""


def _power_of_two(most: int) -> int:
    """Such a number of tiles is shared evenly between the usual numbers of threads."""
    return 1 << max(most.bit_length() - 1, 0)


@lru_cache(maxsize=1024)
def _picks(values: int, inner: int) -> Array:
    """Return a few of range(values), spread in no rhythm that an image could share."""
    if values <= 8:
        return np.arange(values)
    # Within a row, one load fetches a value of many channels.
    steps = np.arange(32 if inner == 1 and values >= 1024 else 8)
    return ((0.5 + _GOLDEN_RATIO * steps) % 1 * values).astype(np.int64)


def _offsets(positions: Array, channels: int, inner: int) -> Array:
    return positions + positions // inner * (channels - 1) * inner


def _blocks_of_planes(outer: int, channels: int, plane_bytes: int) -> int:
    sample_bytes = channels * plane_bytes
    blocks = min(sample_bytes // _LONG_SHARE_BYTES, outer * sample_bytes // _TILE_BYTES)
    if sample_bytes >= _ENOUGH_BLOCKS * _SHORT_SHARE_BYTES:
        blocks = max(blocks, _ENOUGH_BLOCKS)
    blocks = _power_of_two(min(blocks, channels))
    return blocks if blocks >= _ENOUGH_BLOCKS else 1


def _blocks_of_rows(outer: int, channels: int, inner: int) -> int:
    row, most = channels * inner, _MANY_COLUMNS
    if outer < _ENOUGH_BLOCKS * _ROWS_IN_PART:
        most = min(max(row // _ENOUGH_BLOCKS, _FEW_COLUMNS), _MANY_COLUMNS)
    return min(_power_of_two(2 * divided_up(row, most) - 1), channels)


def _joined(outer: int, row: int, bundle: int) -> int:
    """Return enough rows to leave no tail, if that many fit."""
    whole = bundle // math.gcd(bundle, row)
    wanted = whole * divided_up(_JOINED_COLUMNS, whole * row)
    return max(min(wanted, _FEW_COLUMNS // row, outer // 16), 1)


@lru_cache(maxsize=1024)
def plan_for(
    shape: tuple[int, ...], layout: str, dtype: DType, masked: bool, summing: bool
) -> tuple[Plan, float]:
    """Return the plan, and about how many nanoseconds one core takes to go forward."""
    (outer, channels), inner = shape[:2], math.prod(shape[2:])
    if channels == 1 and outer * inner:
        outer, inner = 1, outer * inner
    elif layout != CHANNELS_FIRST or not inner:
        outer, inner = outer * inner, 1
    size = outer * channels * inner * dtype.itemsize
    bundle = BUNDLE * ISA.vector_bytes // COMPUTED_IN[dtype].itemsize
    # Each tile has a fixed cost, so they grow both in number and in size.
    tiles, grain, joined, width = min(math.isqrt(size // _PART_BYTES), _MAX_TILES), 1, 1, 0
    # Planes cost more for each tail, and rows for each column, which few samples do not repay.
    long_plane = min(_LONG_PLANE, _SHORT_PLANE + 2 * outer) if summing and inner % bundle else 0
    if long_plane and size > _LARGE_BYTES and outer >= _MANY_SAMPLES and dtype.itemsize > 2:
        long_plane = _STREAMED_PLANE
    together, fetches = _TOGETHER, summing and size > _FETCHES_FROM
    sum_ahead = write_ahead = 0
    if inner >= max(long_plane, bundle):
        in_order = not summing and outer >= tiles
        blocks = 1 if in_order else _blocks_of_planes(outer, channels, inner * dtype.itemsize)
        parts = 1 if blocks > 1 else min(tiles, outer * inner // (8 * bundle))
        short = together * inner <= MAX_TERMS * bundle
        if not short:
            together = _LONG_TOGETHER if outer >= _LONG_TOGETHER * parts else 1
        if fetches and not short:
            sum_ahead = write_ahead = _AHEAD_BYTES // dtype.itemsize
        plane = inner * dtype.itemsize
        suits = plane >= _FETCHED_PLANE_BYTES and outer * plane <= _FETCHED_CHANNEL_BYTES
        if summing and blocks > 1 and suits and size > _FETCHES_BLOCKS_FROM:
            blocks = min(size // _TILE_BYTES, channels)
            write_ahead = channels // blocks * inner
        run, stride, parts = inner, inner, parts if together == 1 else min(parts, outer)
    else:
        blocks = _blocks_of_rows(outer, channels, inner)
        if blocks == 1 and not masked:
            joined = _joined(outer, channels * inner, bundle)
        whole = bundle // math.gcd(bundle, inner)
        grain = whole if channels >= 2 * whole * blocks else 1
        parts = min(tiles // blocks, outer // joined // (_ROWS_IN_PART if blocks > 1 else 8))
        block = min(divided_up(divided_up(channels, grain), blocks) * grain, channels)
        run, stride = block * inner * joined, channels * inner * joined
        width = (divided_up(run, bundle) + 1) * bundle
        if fetches:
            write_ahead = _AHEAD_BYTES // dtype.itemsize
            sum_ahead = together * stride if blocks == 1 else write_ahead // 4
        elif summing and size > _FETCHES_FROM / 2 and stride * dtype.itemsize <= _AHEAD_BYTES:
            # The CPU does not foresee a walk down such short rows.
            sum_ahead = together * stride

    line = min(_LINE_BYTES // dtype.itemsize, bundle)
    streams = size > (_TRAINING_STREAMS_FROM if summing else _INFERENCE_STREAMS_FROM)
    long_run = _STREAMED_RUN if dtype.itemsize > 2 else _STREAMED_HALF_RUN
    streams &= run >= long_run or run % line == stride % line == 0
    probes = _offsets(_picks(outer * inner, inner), channels, inner)
    plan = Plan(
        outer, channels, inner, blocks, grain, _power_of_two(parts), together, joined, width,
        line - 1 if streams else 0, outer * inner, probes, sum_ahead, write_ahead,
    )  # fmt: skip
    return plan, size * _NS_PER_BYTE + channels * _NS_PER_CHANNEL


def mask_for(plan: Plan, mask: Array) -> Array:
    """A row's planes share a mask. It is repeated, so that a bundle can start anywhere in one."""
    if not plan.width or plan.inner == 1:
        return mask
    reach = min(plan.inner + BUNDLE * ISA.vector_bytes // 4, plan.channels * plan.inner)
    return mask.reshape(plan.outer, plan.inner).take(np.arange(reach) % plan.inner, 1)


def under_mask(plan: Plan, mask: Array) -> Plan:
    positions = np.flatnonzero(mask)
    picked = positions[_picks(len(positions), plan.inner)]
    return plan._replace(values=len(positions), probes=_offsets(picked, plan.channels, plan.inner))
