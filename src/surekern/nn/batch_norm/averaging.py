"""The cumulative average that `momentum=None` asks for.

A channel whose statistics are not finite skips a batch, so each channel has its own count:
`num_batches_tracked` less the batches that it has skipped.
"""

from typing import Any

import torch
from torch import Tensor

from surekern.nn.routes import EAGER, PLAIN, route


def get_skip_counts(layer: Any, running_mean: Tensor) -> Tensor | None:
    """Return the layer's count of skipped batches for each channel, to be updated in place."""
    counts, device = layer._skip_counts, running_mean.device
    if counts is not None and len(counts) != running_mean.numel():
        counts = None
    if route(running_mean) == PLAIN:
        # Tracers and transforms can update only buffers.
        zeros = torch.zeros_like(running_mean, dtype=torch.int64).flatten()
        return None if counts is None else zeros + counts.to(device)
    if counts is None:
        counts = torch.zeros(running_mean.numel(), dtype=torch.int64, device=device)
    elif counts.device != device or torch.compiler.is_compiling() or counts.is_inference():
        # A tensor that was made in inference mode cannot be updated outside it.
        counts = counts.to(device, copy=True)
    else:
        return counts
    layer._skip_counts = counts
    return counts


def add_to_average(
    running_statistics: tuple[Tensor, Tensor],
    batch_statistics: tuple[Tensor, Tensor],
    batch_count: Tensor,
    skip_counts: Tensor | None,
) -> None:
    """Average a batch's mean and variance in. They are NaN for the channels that skip it."""
    batch_mean, _ = batch_statistics
    is_skipped = batch_mean.isnan()
    is_readable = batch_mean.is_cpu and route(batch_mean) == EAGER and len(batch_mean)
    if is_readable and skip_counts is not None and not (is_skipped | skip_counts).any():
        # All channels have one count, which saves two thirds of the tensor operations.
        step = 1 / int(batch_count.add_(1))
        for average, values in zip(running_statistics, batch_statistics, strict=True):
            average.lerp_(values, step)
        return
    is_counted = ~is_skipped.all()
    if skip_counts is not None:
        # Resetting `batch_count` resets these too.
        skip_counts.copy_(torch.minimum(skip_counts, batch_count) + (is_skipped & is_counted))
    batch_count.add_(is_counted)
    channel_counts = batch_count if skip_counts is None else batch_count - skip_counts
    weight = channel_counts.to(batch_mean.dtype).reciprocal()
    for average, values in zip(running_statistics, batch_statistics, strict=True):
        average.copy_(torch.where(is_skipped, average, average.lerp(values, weight)))
