"""From a user's arguments to the route that runs them."""

import math
from typing import Any

import torch
from torch import Tensor

from surekern.core.scalars import flag, real_number
from surekern.core.tensors import to_array
from surekern.nn.batch_norm import direct
from surekern.nn.batch_norm.averaging import add_to_average
from surekern.nn.batch_norm.checks import REAL, check
from surekern.nn.batch_norm.operators import OPERATOR
from surekern.nn.batch_norm.passes import dense, eager, forward
from surekern.nn.batch_norm.sync import merged
from surekern.nn.routes import COMPILED, EAGER, is_captured, route
from surekern.ops.batch_norm import plain
from surekern.ops.batch_norm.checks import is_relu, warn_of_overflow
from surekern.ops.batch_norm.operands import boolean_mask


def normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    mask: Tensor | None,
    residual: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
    group: str | None,
    skip_counts: Tensor | None = None,
) -> Tensor:
    """`group` names the processes that share the batch. averaging.py explains momentum None."""
    relu = activation is not None and is_relu(activation)
    eps = eps if type(eps) is float else real_number("eps", eps)
    is_average = momentum is None and training
    if momentum is None:
        momentum = 0.0
    elif type(momentum) is not float:
        momentum = real_number("momentum", momentum)
    training = training if type(training) is bool else flag("training", training)
    if mask is None and group is None and not is_average:
        settings = training, eps, torch.is_grad_enabled()
        if entry := direct.forward_entry(settings, x, weight, bias, mean, var, batches, residual):
            others = mean, var, batches, training, momentum, eps, relu
            if entry.wants_gradients:
                return direct.with_gradients(x, weight, bias, residual, entry, others)
            return direct.forward(x, weight, bias, residual, entry, others)[0]
    if not check(x, (weight, bias, mean, var), batches, mask, residual, training, eps, group):
        options = training, None if is_average else momentum, eps, activation, group, skip_counts
        return _converted(x, weight, bias, mean, var, batches, mask, residual, options)
    way = route(x, weight, bias, mean, var, mask, residual)
    if batches is not None and group is None and x.numel() == 0:
        # As PyTorch counts them.
        batches.add_(1)
    if is_average and not (mean is None or var is None or batches is None):
        # Momentum 1 replaces the NaN in each channel that does not skip the batch.
        statistics = torch.full_like(mean, math.nan), torch.full_like(var, math.nan)
        y = normalise(
            x, weight, bias, *statistics, None, mask, residual, True, 1.0, eps, activation, group
        )
        add_to_average((mean, var), statistics, batches, skip_counts)
        return y
    rest = mean, var, batches, mask, training, momentum, eps, relu, group
    if way == EAGER:
        if not x.is_contiguous():
            x = dense(x)
        if torch.is_grad_enabled() and (x.requires_grad or _needs_gradient(weight, bias, residual)):
            return eager(x, weight, bias, residual, rest)
        return forward(training, x, weight, bias, residual, *rest)[0]
    if way == COMPILED:
        y, _, *updated = OPERATOR(x, weight, bias, residual, *rest)
        for buffer, values in zip((mean, var, batches), updated, strict=True):
            if training and buffer is not None:
                buffer.copy_(values)
        return y

    if group is not None and is_captured():
        raise RuntimeError("SyncBatchNorm cannot be traced or exported while it is training")
    moments = None if group is None else merged(plain.moments_of(x, mask), group)
    step, blend = (momentum, 0.0) if training else (0.0, 1.0)
    y, _ = plain.forward(
        x, weight, bias, mean, var, batches, mask, residual, step, blend, eps, False, relu, moments
    )
    return y


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _converted(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    mask: Tensor | None,
    residual: Tensor | None,
    rest: tuple[Any, ...],
) -> Tensor:
    """Normalise copies that the kernels take, and copy the running values back."""
    if x.dim() < 2:
        # PyTorch takes an empty vector, though it has no channels.
        return x.clone()
    if mask is not None and mask.dtype is not torch.bool:
        if mask.is_cpu and route(mask) == EAGER:
            boolean_mask(to_array(mask))
        else:
            # Values cannot be checked here, and an additive mask must not pass for its opposite.
            x = torch.where(((mask == 0) | (mask == 1))[:, None], x, torch.nan)
        mask = mask != 0
    if residual is not None and residual.dtype is not x.dtype:
        # As adding them would. Under autocast, a float32 skip connection meets half types.
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    copies: list[Any] = [
        None if tensor is None else tensor.to(REAL[x.dtype]).flatten().contiguous()
        for tensor in (weight, bias, mean, var)
    ]
    flat = x
    if x.dim() > 5:
        flat, residual = x.flatten(2), None if residual is None else residual.flatten(2)
        mask = None if mask is None else mask.flatten(1)
    count = None if batches is None else batches.to(x.device, torch.int64).reshape(())
    copies += count, None if mask is None else mask.contiguous(), residual, *rest
    y = normalise(flat, *copies)
    if batches is not None and count is not None:
        batches.copy_(count)
    training, were_copied = rest[0], not (copies[2] is mean and copies[3] is var)
    if training and were_copied and mean is not None and var is not None:
        _copy_back((mean, var), copies[2:4])
    return y if flat is x else y.reshape(x.shape)


def _copy_back(buffers: tuple[Tensor, Tensor], updated: list[Tensor]) -> None:
    """A channel keeps its running values if a half type cannot hold the new ones."""
    pairs = list(zip(buffers, updated, strict=True))
    mean_lost, var_lost = (new.isfinite() & new.to(old.dtype).isinf() for old, new in pairs)
    lost = mean_lost | var_lost
    for old, new in pairs:
        old.copy_(torch.where(lost, old.flatten(), new.to(old.dtype)).reshape(old.shape))
    if lost.is_cpu and route(lost) == EAGER and lost.any():
        warn_of_overflow()
