"""The CRF's Triton kernels, as the registry calls them. A program takes a sequence at a time."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from surekern.gpu.launch import launch
from surekern.gpu.numbers import blocks_of, power_of_two_from
from surekern.gpu.partials import add_partials
from surekern.ops.crf.gpu import steps, sums, viterbi

# Each program has its own counts of the transitions, which these two bound.
_MOST_PROGRAMS, _MOST_COUNTS = 4096, 1 << 26
_CLEARED = steps.CLEARED.value


class _Sizes(NamedTuple):
    """The names are those of the kernels' constants."""

    warps: int
    lanes: int
    rows: int
    exact_rows: int
    steps: int
    tile: int


@cache
def _sizes(tags: int, itemsize: int) -> _Sizes:
    """Tuned on an H100."""
    lanes = max(16, power_of_two_from(tags))
    warps = min(16, blocks_of(32, lanes))
    # How many rows give each thread 8 values.
    few = 256 * warps // lanes
    rows = lanes if lanes * itemsize <= 512 else 16 * few // itemsize
    return _Sizes(warps, lanes, rows, few, few, 16 if warps == 1 else 32 if warps < 8 else 64)


def _sum_paths(
    batch: tuple[Tensor, ...],
    labels: Tensor | None,
    weights: Tensor | None,
    totals: Tensor,
    marginals: Tensor | None = None,
    d_scores: Tensor | None = None,
) -> None:
    emissions, scores, _, _ = batch
    (size, tags), sequences = emissions.shape, totals.shape[0]
    sizes, programs, counts = _sizes(tags, scores.element_size()), sequences, 0
    if d_scores is not None:
        programs = min(sequences, _MOST_PROGRAMS, _MOST_COUNTS // tags**2)
        counts = programs * (tags + 2) * tags
    # Triton loads vectors from rows of 16·n values. That suits tiles, but not a column to a thread.
    width = (tags + 1) | 1 if sizes.rows == sizes.lanes else 16 * blocks_of(16, tags)
    kept = 0 if marginals is None else size * tags
    factors = scores.new_empty((2 * tags + 1) * width + programs * sizes.lanes + kept)
    wide = scores.new_empty(counts + size * tags, dtype=torch.float64)

    preparers = blocks_of(16, width) + blocks_of(_CLEARED, kept)
    launch(steps.prepare, preparers, 4, (scores, factors, marginals), kept, tags, width)
    tensors = *batch, labels, weights, factors, wide, totals, marginals
    launch(sums.sum_paths, programs, sizes.warps, tensors, sequences, tags, width, *sizes[1:])
    if d_scores is not None:
        add_partials(wide, programs, d_scores)


def crf(*arguments: Tensor, out: tuple[Tensor]) -> None:
    _sum_paths(arguments[:4], arguments[4], None, *out)


def crf_backward(*arguments: Tensor, out: tuple[Tensor, Tensor, Tensor]) -> None:
    _sum_paths(arguments[:4], arguments[4], arguments[5], *out)


def crf_partition(*arguments: Tensor, out: tuple[Tensor]) -> None:
    _sum_paths(arguments, None, None, *out)


def crf_marginals(*arguments: Tensor, out: tuple[Tensor, Tensor]) -> None:
    _sum_paths(arguments, None, None, *out)


def crf_decode(*arguments: Tensor, out: tuple[Tensor, Tensor]) -> None:
    (path, score), shape = out, arguments[0].shape
    sizes = _sizes(shape[1], 8)
    path.fill_(-1)
    tensors = *arguments, score.new_empty(shape), path, score
    numbers = shape[1], sizes.lanes, sizes.rows, sizes.steps
    launch(viterbi.decode, score.shape[0], sizes.warps, tensors, *numbers)
