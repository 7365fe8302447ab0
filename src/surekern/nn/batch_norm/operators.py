"""Batch norm as torch.library operators.

An operator with autograd may not change its arguments, so the new running values are results.
Absent results are empty. Anyone can call an operator, so both check their arguments again.
"""

from typing import Any

import torch
from torch import Tensor

from surekern.core.tensors import to_array
from surekern.nn.batch_norm.checks import REAL, check
from surekern.nn.batch_norm.passes import backward, dense, forward, gradients
from surekern.nn.routes import COMPILED, define_operator
from surekern.ops.batch_norm import ROWS, plain


def _require_ready(*arguments: Any) -> None:
    if not check(*arguments):
        raise RuntimeError("the tensors do not have the types and strides that the kernels take")


def _operator(x: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> tuple[Tensor, ...]:
    mean, var, batches, mask, training, _, eps, _, group = rest
    _require_ready(x, (weight, bias, mean, var), batches, mask, residual, training, eps, group)
    running = [each.clone() if training and each is not None else each for each in rest[:3]]
    with torch.no_grad():
        y, saved = forward(True, dense(x), weight, bias, residual, *running, *rest[3:])
    updated = (each if training and each is not None else x.new_empty(0) for each in running)
    return y, torch.as_tensor(saved), *updated


def _describe(x: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> tuple[Tensor, ...]:
    saved, training = x.new_empty((ROWS, x.shape[1]), dtype=plain.widest(x)), rest[4]
    updated = (
        torch.empty_like(each) if training and each is not None else x.new_empty(0)
        for each in rest[:3]
    )
    return torch.empty_like(x), saved, *updated


def _backward_operator(
    dy: Tensor, x: Tensor, weight: Any, saved: Tensor, mask: Any, y: Any, *rest: Any
) -> tuple[Tensor, ...]:
    _require_ready(x, (weight, None, None, None), None, mask, dy, True, 1.0, "")
    if saved.shape != (ROWS, x.shape[1]) or (saved.dtype, saved.device) != (
        plain.widest(x),
        x.device,
    ):
        raise RuntimeError("saved is not what the forward pass returns for this input")
    with torch.no_grad():
        rows = to_array(saved.contiguous()) if x.is_cpu else saved.contiguous()
        *results, d_residual = gradients(dy, x, weight, rows, mask, y, *rest)
    return *results, d_residual if rest[2] else x.new_empty(0)


def _describe_gradients(dy: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    dx, d_weight = torch.empty_like(x), x.new_empty(x.shape[1], dtype=REAL[x.dtype])
    return (
        dx,
        d_weight,
        torch.empty_like(d_weight),
        torch.empty_like(dx) if rest[-1] else x.new_empty(0),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, _, _, _, _, mask, training, _, eps, relu, group = inputs
    ctx.options = training, group, eps
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, mask, output[0] if relu else None, output[1])


def _operator_backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    return *backward(ctx, dy, tensors, saved, COMPILED, _BACKWARD), *[None] * 9


OPERATOR = define_operator(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? running_mean, "
    "Tensor? running_var, Tensor? batches, Tensor? mask, bool training, float momentum, "
    "float eps, bool relu, str? group) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _operator,
    _describe,
)
torch.library.register_autograd(OPERATOR, _operator_backward, setup_context=_remember)
_BACKWARD = define_operator(
    "batch_norm_backward(Tensor dy, Tensor x, Tensor? weight, Tensor saved, Tensor? mask, "
    "Tensor? y, bool training, str? group, bool wants_residual) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _backward_operator,
    _describe_gradients,
)
