"""Batch norm in plain PyTorch: any device, any transform, any order of derivative.

`forward` and `backward` take the operators' arguments as tensors, and return what kernels write.
Nothing here reads a value on the host.
"""

import math
from typing import Any

import torch
from torch import Tensor

from surekern.core.numbers import Array
from surekern.ops.batch_norm import INV_STD, MEAN
from surekern.ops.plainly import as_tensors, write


def _real(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def widest(x: Tensor) -> torch.dtype:
    """Return the type of per-channel values. Apple's GPUs have no float64."""
    return torch.float32 if x.is_mps else torch.float64


def _along(values: Tensor, x: Tensor) -> Tensor:
    return values.to(_real(x))[(..., *[None] * (x.dim() - 2))]


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else torch.where(mask[:, None], values, 0)


def _total(values: Tensor) -> Tensor:
    return values.sum((0, *range(2, values.dim()))).to(widest(values))


def _centred(x: Tensor, mean: Tensor, mask: Tensor | None) -> Tensor:
    """Return x - mean. A mean wider than x is taken off in two parts."""
    centred, rounded = x.to(_real(x)) - _along(mean, x), mean.to(_real(x))
    if rounded.dtype != mean.dtype:
        centred = centred - _along((mean - rounded).detach(), x)
    return _masked(centred, mask)


def _mix(share: float, a: Tensor, b: Tensor) -> Tensor:
    return b if share == 0 else a if share == 1 else share * a + (1 - share) * b


def moments_of(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return each channel's mean, variance and count, as rows."""
    x = _masked(x.to(_real(x)), mask)
    total = _total(x.detach())
    m = torch.zeros_like(total) + (x[:, :1].numel() if mask is None else mask.sum())
    divisor = m.clamp(min=1)
    rough = (total / divisor).to(x.dtype)
    deviations = _centred(x, rough, mask)
    error = _total(deviations) / divisor
    deviations = _masked(deviations - _along(error, x), mask)
    return torch.stack([rough + error, _total(deviations * deviations) / divisor, m])


def saved_rows(
    moments: Tensor,
    real: torch.dtype,
    eps: float,
    running: tuple[Tensor, Tensor] | None = None,
    momentum: float = 0.0,
    blend: float = 0.0,
    inverse: bool = False,
) -> Tensor:
    """Return `saved` for a batch with these moments, and update the running pair."""
    mu, v, m = moments.unbind()
    per_value, per_other = 1 / m.clamp(min=1), 1 / (m - 1).clamp(min=1)
    s, unbiased, largest = (v + eps).rsqrt(), v * m * per_other, torch.finfo(real).max
    finite = (mu.abs() <= largest) & (unbiased <= largest)
    centre, inv_std, share, slope = mu, s, per_value, s * s * per_value
    if running is not None:
        updating, (mean, spread) = finite & (m >= 2), (each.to(mu.dtype) for each in running)
        mean = torch.where(updating, _mix(momentum, mu, mean), mean)
        spread = torch.where(updating, _mix(momentum, s if inverse else unbiased, spread), spread)
        if momentum:
            running[0].copy_(mean.detach())
            running[1].copy_(spread.detach())
        if blend:
            r, q = spread if inverse else (spread + eps).rsqrt(), slope * s
            through_r = _mix(momentum, q if inverse else r**3 * per_other, torch.zeros_like(q))
            centre, inv_std = _mix(blend, mean, mu), _mix(blend, r, s)
            share = (1 - blend + updating.to(mu.dtype) * momentum * blend) * per_value
            slope = _mix(blend, torch.where(updating, through_r, 0), q) / inv_std
            slope = torch.where(inv_std == 0, 0, slope)
    rows = torch.where(finite, torch.stack([centre, inv_std, mu, v, share, slope]), math.nan)
    rows = torch.where(m > 0, rows, 0)
    return torch.cat([rows[:4], m[None], rows[4:]])


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_spread: Tensor | None,
    batches: Tensor | None,
    mask: Tensor | None,
    residual: Tensor | None,
    momentum: float,
    blend: float,
    eps: float,
    inverse: bool,
    relu: bool,
    moments: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return y and saved."""
    running = (
        None if running_mean is None or running_spread is None else (running_mean, running_spread)
    )
    if running is not None and blend == 1 and momentum == 0:
        # An exported model is then free of float64.
        mean, inv_std = running[0], running[1] if inverse else (running[1] + eps).rsqrt()
        saved = torch.stack([mean, inv_std, mean, *[torch.zeros_like(mean)] * 4]).to(widest(x))
    else:
        moments = moments_of(x, mask) if moments is None else moments
        saved = saved_rows(moments, _real(x), eps, running, momentum, blend, inverse)
        mean, inv_std = saved[MEAN], saved[INV_STD]
        if batches is not None:
            batches.add_((moments[2, :1] >= 2).sum())
    y = _centred(x, mean, mask) * _along(inv_std if weight is None else weight * inv_std, x)
    if bias is not None:
        y = y + _along(bias, x)
    if residual is not None:
        y = y + residual
    return _masked(y.relu() if relu else y, mask).to(x.dtype), saved


def _gated(dy: Tensor, mask: Tensor | None, y: Tensor | None) -> Tensor:
    return _masked(dy if y is None else torch.where(y <= 0, 0, dy), mask).to(_real(dy))


def sums_of(dy: Tensor, x: Tensor, saved: Tensor, mask: Tensor | None, y: Tensor | None) -> Tensor:
    """Return the gradients of the weight and bias, as rows."""
    g = _gated(dy, mask, y)
    return torch.stack([_total(g * _centred(x, saved[MEAN], mask)) * saved[INV_STD], _total(g)])


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    mask: Tensor | None,
    y: Tensor | None,
    add_to: Tensor | None,
    training: bool,
    totals: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return dx, d_weight, d_bias and d_residual."""
    _, inv_std, mu, _, _, share, slope = saved.unbind()
    d_weight, d_bias = (sums_of(dy, x, saved, mask, y) if totals is None else totals).unbind()
    g, factor = _gated(dy, mask, y), 1 if weight is None else weight
    dx = g
    if training:
        # S stays outside the bracket, as its square may be out of float32's range.
        slope = slope * d_weight / torch.where(inv_std == 0, 1, inv_std)
        dx = g - _along(share * d_bias, x) - _centred(x, mu, mask) * _along(slope, x)
    dx = dx * _along(factor * inv_std, x)
    dx = _masked(dx, mask) if add_to is None else _masked(dx, mask) + add_to
    return dx.to(x.dtype), d_weight.to(g.dtype), d_bias.to(g.dtype), g.to(x.dtype)


def batch_norm(*arguments: Any, out: tuple[Array | None, ...]) -> None:
    tensors = as_tensors(arguments)
    write(out, forward(*tensors))
    momentum, blend = arguments[8:10]
    if momentum:
        write(arguments[3:5], tensors[3:5])
    if momentum or blend != 1:
        write(arguments[5:6], tensors[5:6])


def batch_norm_backward(*arguments: Any, out: tuple[Array | None, ...]) -> None:
    write(out, backward(*as_tensors(arguments)))
