"""Statistics and sums over the processes of a group, which is given by its name."""

from typing import Any

import torch
from torch import Tensor, distributed


class _Sum(torch.autograd.Function):
    """The sum over the processes, whose derivative is the same sum."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None


def _named(name: Any) -> Any:
    return distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


def summed(values: Tensor, group: str) -> Tensor:
    return _Sum.apply(values, _named(group))


def merged(moments: Tensor, group: str) -> Tensor:
    """Return the whole batch's mean, variance and count from each process's.

    The moments are gathered, as sums of squares would lose the variance of a channel far from 0.
    """
    rank, size = _named(group).rank(), _named(group).size()
    padding = 0, 0, 0, 0, rank, size - 1 - rank
    means, variances, counts = summed(
        torch.nn.functional.pad(moments[None], padding), group
    ).unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    mean = mean + (shares * (means - mean)).sum(0)
    deviations = torch.where(counts > 0, means - mean, 0)
    return torch.stack([mean, (shares * (variances + deviations * deviations)).sum(0), count])
