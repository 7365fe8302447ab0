"""Batch norm's two passes on checked tensors, and their autograd."""

from typing import Any

import torch
from torch import Tensor

from surekern.core.arrays import CHANNELS_FIRST, CHANNELS_LAST
from surekern.core.dispatch import forced_rules
from surekern.core.tensors import dense_tensor, layout_of_tensor
from surekern.nn.batch_norm import cpu, gpu
from surekern.nn.batch_norm.checks import REAL, check
from surekern.nn.batch_norm.sync import merged, summed
from surekern.nn.routes import EAGER, applier, as_forced, backward_route
from surekern.ops.batch_norm import MOMENTS, plain
from surekern.ops.batch_norm.checks import one_value_error


def dense(x: Tensor) -> Tensor:
    """Return x, copied only if it is in neither layout."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return x
    return dense_tensor(x, layout_of_tensor(x))


def forward(
    saving: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    mask: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool,
    group: str | None,
) -> tuple[Tensor, Any]:
    """Return y and saved for a dense x. Values are checked only where that stalls no device."""
    moments, blend, run = None, 0.0, cpu.forward if x.is_cpu else gpu.forward
    layout = CHANNELS_FIRST if x.is_contiguous() else CHANNELS_LAST
    if not training:
        momentum, blend = 0.0, 1.0
    if group is not None:
        only_x = x, *[None] * 5, mask, None, 0.0, 0.0, float(eps), False, False, None
        moments = merged(torch.as_tensor(run(layout, only_x, False, True)[1])[MOMENTS], group)
        if x.is_cpu and (moments[2] == 1).any():
            raise one_value_error(x.shape, mask is not None)
    elif mask is not None and training and x.is_cpu and mask.count_nonzero() == 1:
        raise one_value_error(x.shape, True)
    if residual is not None:
        residual = dense_tensor(residual, layout)
    arguments = (
        x, weight, bias, mean, var, batches, mask, residual,
        float(momentum), blend, float(eps), False, relu, moments,
    )  # fmt: skip
    return run(layout, arguments, True, saving)


def gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    saved: Any,
    mask: Tensor | None,
    y: Tensor | None,
    training: bool,
    group: str | None,
    wants_residual: bool,
) -> tuple[Any, ...]:
    # A hook on saved tensors, or a new `.data`, may have changed anything about them.
    shape, dtype, device = dy.shape, dy.dtype, dy.device
    unchanged = x.shape == shape and x.dtype is dtype and x.device == device
    if weight is not None:
        fits = (
            weight.dtype is REAL[dtype] and weight.shape == (shape[1],) and weight.is_contiguous()
        )
        unchanged = unchanged and fits and weight.device == device
    if not (y is None and mask is None):
        unchanged = unchanged and check(x, (None,) * 4, None, mask, y, True, 1.0, "")
    if not unchanged:
        raise RuntimeError("a tensor has changed its shape, type or device since the forward pass")
    layout, run = CHANNELS_FIRST, cpu.backward if x.is_cpu else gpu.backward
    if not x.is_contiguous() and not (x := dense(x)).is_contiguous():
        layout = CHANNELS_LAST
    y = None if y is None else dense_tensor(y, layout)
    given = dense_tensor(dy, layout), x, weight, saved, mask, y, None, training
    if group is None:
        return run(layout, (*given, None), True, wants_residual)
    _, d_weight, d_bias, _ = run(layout, (*given, None), False, False)
    totals = summed(torch.stack([d_weight, d_bias]).to(plain.widest(x)), group)
    dx, _, _, d_residual = run(layout, (*given, totals), True, wants_residual)
    return dx, d_weight, d_bias, d_residual


def _plain_gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    saved: Any,
    mask: Tensor | None,
    y: Tensor | None,
    training: bool,
    group: str | None,
    eps: float,
) -> tuple[Any, ...]:
    saved = saved if isinstance(saved, Tensor) else torch.from_numpy(saved)
    if training and torch.is_grad_enabled():
        # A second derivative goes through the statistics too.
        moments = plain.moments_of(x, mask)
        moments = moments if group is None else merged(moments, group)
        saved = plain.saved_rows(moments, REAL[x.dtype], eps)
    sums = plain.sums_of(dy, x, saved, mask, y)
    totals = sums if group is None else summed(sums, group)
    dx, _, _, d_residual = plain.backward(dy, x, weight, saved, mask, y, None, training, totals)
    return dx, *sums.to(REAL[x.dtype]).unbind(), d_residual


def backward(
    ctx: Any, dy: Tensor, tensors: Any, saved: Any, forward_route: str, on_kernels: Any
) -> tuple[Any, ...]:
    """Return the gradients of x, weight, bias and residual."""
    (x, weight, mask, y), (training, group, eps) = tensors, ctx.options
    needs = ctx.needs_input_grad
    # Without a mask or a ReLU, the residual's gradient is dy itself.
    gated = needs[3] and not (mask is None and y is None)
    dx, d_weight, d_bias, d_residual = (
        _plain_gradients(dy, x, weight, saved, mask, y, training, group, eps)
        if backward_route(dy, forward_route) != forward_route
        else on_kernels(dy, x, weight, saved, mask, y, training, group, gated)
    )
    return (
        dx,
        d_weight if needs[1] else None,
        d_bias if needs[2] else None,
        d_residual if gated else dy if needs[3] else None,
    )


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, rest: tuple[Any, ...]
    ) -> Tensor:
        y, ctx.saved = forward(True, x, weight, bias, residual, *rest)
        _, _, _, mask, training, _, eps, relu, group = rest
        ctx.options, ctx.rules = (training, group, eps), forced_rules()
        ctx.save_for_backward(x, weight, mask, y if relu else None)
        return y

    @staticmethod
    @as_forced
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return *backward(ctx, dy, ctx.saved_tensors, ctx.saved, EAGER, gradients), None


eager = applier(BatchNorm)
