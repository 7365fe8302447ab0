"""A padded batch and its parameters in the form that kernels take, from one launch.

The host reads no value. A mask that is not all 0 and 1, or a parameter that is NaN or +inf, makes
the start scores NaN, and so the results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surekern.gpu.launch import launch
from surekern.gpu.numbers import INF, blocks_of, not_a_number
from surekern.gpu.partials import add_partials
from surekern.ops.crf.gpu.lattice import END, START, TRANSITIONS

_BLOCK = tl.constexpr(2048)
# Each lister counts the steps before its own, so their number bounds that repeated work.
_MOST_LISTERS = 16


@triton.jit
def _pack_scores(
    start: tl.tensor,
    end: tl.tensor,
    transitions: tl.tensor,
    forbidden: tl.tensor,
    scores: tl.tensor,
    K: tl.tensor,
    faults: tl.tensor,
) -> None:
    real: tl.constexpr = scores.dtype.element_ty
    size = (K + 2) * K
    # Last to first, so that every fault is known by the time the start scores are written.
    for base in range((size - 1) // _BLOCK * _BLOCK, -1, -_BLOCK):
        at = base + tl.arange(0, _BLOCK)
        row = at // K
        value = tl.load(transitions + at - TRANSITIONS * K, (row >= TRANSITIONS) & (at < size), 0)
        value = tl.where(row == START, tl.load(start + at % K).to(real), value.to(real))
        value = tl.where(row == END, tl.load(end + at % K).to(real), value)
        if forbidden is not None:
            value = tl.where(tl.load(forbidden + at, at < size, 0), -INF, value)
        faults |= tl.max(tl.where(value < INF, 0, 1), 0)
        value = tl.where(row == tl.where(faults != 0, START, -1), not_a_number(value), value)
        tl.store(scores + at, value, at < size)


@triton.jit
def _steps(
    mask: tl.tensor,
    place: tl.tensor,
    end: tl.tensor,
    sequences: tl.tensor,
    steps: tl.tensor,
    time_major: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows of places that are numbered sequence by sequence, and 1 for each step."""
    row = tl.where(time_major != 0, place % steps * sequences + place // steps, place)
    on = place < end if mask is None else tl.load(mask + row, place < end, 0) != 0
    return row, on.to(tl.int32)


@triton.jit(do_not_specialize=["sequences", "steps", "time_major", "share", "K"])
def _pack(
    start: tl.tensor,
    end: tl.tensor,
    transitions: tl.tensor,
    forbidden: tl.tensor,
    mask: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    weight: tl.float64,
    sequences: tl.tensor,
    steps: tl.tensor,
    time_major: tl.tensor,
    share: tl.tensor,
    K: tl.tensor,
) -> None:
    """Program 0 packs the scores. Each of the others lists `share` places."""
    size, lister = sequences * steps, tl.program_id(0) - 1
    if lister < 0:
        faults = tl.zeros((_BLOCK,), tl.int32)
        if mask is not None and mask.dtype.element_ty != tl.int1:
            for base in range(0, size, _BLOCK):
                value = tl.load(
                    mask + base + tl.arange(0, _BLOCK), base + tl.arange(0, _BLOCK) < size, 0
                )
                faults |= tl.where((value == 0) | (value == 1), 0, 1)
        _pack_scores(start, end, transitions, forbidden, scores, K, tl.max(faults, 0))
        tl.store(offsets, 0)
    else:
        first = lister * share
        earlier = tl.zeros((_BLOCK,), tl.int32)
        for base in range(0, first, _BLOCK):
            place = base + tl.arange(0, _BLOCK)
            earlier += _steps(mask, place, first, sequences, steps, time_major)[1]
        count = tl.sum(earlier, 0)
        for base in range(first, tl.minimum(first + share, size), _BLOCK):
            place = base + tl.arange(0, _BLOCK)
            row, on = _steps(mask, place, size, sequences, steps, time_major)
            counts = count + tl.cumsum(on, 0)
            tl.store(rows + counts - 1, row, on != 0)
            ends = (place % steps == steps - 1) & (place < size)
            tl.store(offsets + place // steps + 1, counts, ends)
            if weights is not None:
                tl.store(weights + place // steps, tl.full((), weight, tl.float64), ends)
            count += tl.sum(on, 0)


def pack(
    parameters: tuple[Tensor, Tensor, Tensor],
    forbidden: Tensor | None,
    mask: Tensor | None,
    sequences: int,
    steps: int,
    time_major: bool,
    real: torch.dtype,
    weight: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the scores, rows, offsets and any weights of a batch that has steps.

    The tensors are contiguous.
    """
    start, size = parameters[0], sequences * steps
    tags = start.shape[0]
    scores = start.new_empty((tags + 2, tags), dtype=real)
    rows = start.new_empty(size, dtype=torch.int64)
    offsets = rows.new_empty(sequences + 1)
    weights = scores.new_empty(sequences) if weight else None
    share = blocks_of(_MOST_LISTERS * _BLOCK.value, size) * _BLOCK.value
    tensors = *parameters, forbidden, mask, scores, rows, offsets, weights
    programs = 1 + blocks_of(share, size)
    launch(_pack, programs, 8, tensors, weight, sequences, steps, int(time_major), share, tags)
    return scores, rows, offsets, weights


def total(loss: Tensor, weight: float) -> Tensor:
    """Return the weighted sum of the sequences' losses, from one launch."""
    add_partials(loss, loss.shape[0], result := loss.new_empty(()), weight)
    return result
