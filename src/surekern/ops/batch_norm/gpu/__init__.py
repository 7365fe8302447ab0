"""Batch norm's Triton kernels, as the registry calls them.

A pass is one launch where a program can take whole channels, and three where they are shared out.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from surekern.gpu.launch import launch
from surekern.gpu.numbers import blocks_of
from surekern.gpu.partials import add_partials
from surekern.gpu.tiling import Tiling, tiling
from surekern.ops.batch_norm.gpu import forward as phases
from surekern.ops.batch_norm.gpu.backward import backward
from surekern.ops.batch_norm.gpu.forward import forward

_WHOLE, _MEASURE, _MERGE = phases.WHOLE.value, phases.MEASURE.value, phases.MERGE.value
_APPLY, _INFER = phases.APPLY.value, phases.INFER.value


@lru_cache(maxsize=1024)
def _tiling(shape: tuple[int, ...], channels_first: bool, itemsize: int) -> Tiling:
    samples, channels, inner = shape[0], shape[1], math.prod(shape[2:])
    if channels_first:
        return tiling(samples, channels, inner, itemsize)
    return tiling(samples * inner, channels, 1, itemsize)


def _merging(splits: int, channels: int) -> Tiling:
    down, wide = (8, 16) if splits <= 32 else (256, 2)
    tiles = blocks_of(down, splits)
    numbers = splits, channels, 1, tiles, tiles, down, wide, 1, 1, False
    return Tiling(blocks_of(wide, channels), 1, 4, numbers)


def batch_norm(*arguments: Any, out: tuple[Tensor | None, Tensor | None]) -> None:
    x, (momentum, blend, eps, inverse, relu, parts) = arguments[0], arguments[8:]
    blocks, splits, warps, numbers = _tiling(x.shape, x.is_contiguous(), x.element_size())
    tensors, options = (*arguments[:8], *out), (momentum, blend, eps, inverse, relu)
    if momentum == 0 and blend == 1:
        last = _INFER
    elif splits == 1 and parts is None:
        last = _WHOLE
    else:
        last, count = _APPLY, 1
        if parts is None:
            parts, count = x.new_empty((3, splits, x.shape[1]), dtype=torch.float64), splits
            launch(forward, blocks * splits, warps, (*tensors, parts), *options, _MEASURE, *numbers)
        merge = _merging(count, x.shape[1])
        launch(
            forward, merge.blocks, merge.warps, (*tensors, parts), *options, _MERGE, *merge.numbers
        )
    launch(forward, blocks * splits, warps, (*tensors, None), *options, last, *numbers)


def batch_norm_backward(*arguments: Any, out: tuple[Tensor | None, ...]) -> None:
    x, (training, totals) = arguments[1], arguments[7:]
    blocks, splits, warps, numbers = _tiling(x.shape, x.is_contiguous(), x.element_size())
    tensors = *arguments[:7], *out
    if splits > 1 and totals is None:
        sums = x.new_empty((splits, 2, x.shape[1]), dtype=torch.float64)
        launch(backward, blocks * splits, warps, (*tensors, sums), training, _MEASURE, *numbers)
        totals = sums.new_empty(sums.shape[1:])
        add_partials(sums, splits, totals)
    last = _WHOLE if totals is None else _APPLY
    launch(backward, blocks * splits, warps, (*tensors, totals), training, last, *numbers)
