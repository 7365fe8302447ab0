"""Axpy's Triton kernels. Each sample is a copy of the tiling, with scales of its own."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from surekern.gpu.launch import launch
from surekern.gpu.numbers import computing_type, load_real, store_real
from surekern.gpu.partials import add_partials
from surekern.gpu.tiling import (
    SIZES,
    Tiling,
    channel_sums,
    locate,
    open_block,
    tile_zeros,
    tiling,
)


@triton.jit(do_not_specialize=["samples", *SIZES])
def _scale_channels(
    scale: tl.tensor,
    source: tl.tensor,
    other: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    samples: tl.tensor,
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
    """result = scale·source + other; or result = scale·source, and each split sums source·other."""
    each = tl.num_programs(0) // samples
    sample = (tl.program_id(0) // each).to(tl.int64)
    block, c, channels, split = open_block(
        tl.program_id(0) % each, outer, channels, inner, OUTER, CHANNELS, INNER, VECTOR, WIDE
    )
    factor = load_real(scale + sample * channels, c, c < channels)
    products = tile_zeros(block, computing_type(source.dtype))
    # Only channels-last memory has several samples, and its inner size is 1.
    start = sample * outer * channels if INNER == 1 else 0
    for tile in range(split * share, tl.minimum(split * share + share, tiles)):
        at, inside, _, _ = locate(block, tile, None)
        a, b = load_real(source + start, at, inside), load_real(other + start, at, inside)
        if sums is None:
            store_real(result + start, at, tl.fma(factor, a, b), inside)
        else:
            store_real(result + start, at, factor * a, inside)
            products += a * b
    if sums is not None:
        sums += (split * samples + sample) * channels
        store_real(sums, c, channel_sums(products), c < channels)


def _tiling(x: Tensor) -> tuple[Tiling, int]:
    samples, channels, *plane = x.shape
    if x.is_contiguous():
        return tiling(1, samples * channels, math.prod(plane), x.element_size()), 1
    return tiling(math.prod(plane), channels, 1, x.element_size(), samples), samples


def axpy(scale: Tensor, x: Tensor, bias: Tensor, *, out: tuple[Tensor]) -> None:
    (blocks, splits, warps, numbers), samples = _tiling(x)
    tensors = scale, x, bias, out[0], None
    launch(_scale_channels, samples * blocks * splits, warps, tensors, samples, *numbers)


def axpy_backward(dy: Tensor, scale: Tensor, x: Tensor, *, out: tuple[Tensor, Tensor]) -> None:
    ((blocks, splits, warps, numbers), samples), (d_scale, d_x) = _tiling(x), out
    sums = d_scale if splits == 1 else x.new_empty((splits, scale.numel()), dtype=torch.float64)
    tensors = scale, dy, x, d_x, sums
    launch(_scale_channels, samples * blocks * splits, warps, tensors, samples, *numbers)
    if splits > 1:
        add_partials(sums, splits, d_scale)
