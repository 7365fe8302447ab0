"""The CRF's log likelihoods, summed or averaged.

Every sequence will get the same gradient, so one pass finds both the loss and its gradients. They
are handed to autograd, not copied, so a second backward pass computes them again.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from surekern.core.dispatch import forced_rules
from surekern.nn.crf_gpu import GpuCall
from surekern.nn.crf_ops import GRADIENTS, Inputs, is_suspect, unpacked
from surekern.nn.routes import EAGER, applier, as_forced, backward_route, on_torch_threads
from surekern.ops.crf.problem import terms_of


def _remember(ctx: Any, inputs: Inputs, weight: float, gradients: tuple[Any, Any]) -> None:
    ctx.options, ctx.gradients = (weight, inputs.batch_first), gradients
    ctx.save_for_backward(*inputs[:-1])


def _computed_again(ctx: Any, gradient: Tensor, way: str) -> tuple[Tensor | None, ...]:
    weight, batch_first = ctx.options
    inputs = Inputs._make((*ctx.saved_tensors, batch_first))
    each = (gradient * weight).expand(inputs.flip(inputs.emissions).shape[0])
    d_x, d_scores = GRADIENTS[way](*inputs, each)
    return None, None, d_x, *unpacked(d_scores)


@on_torch_threads
def find_on_cpu(reduction: str, inputs: Inputs) -> tuple[Any, ...]:
    """Return the reduction's weight, and what `Problem.gradients` does."""
    problem = inputs.problem()
    weight = 1 / terms_of(reduction, problem.sequences, problem.steps)
    return weight, *problem.gradients(inputs.labels(), weight)


class _OnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, found: Any, inputs: Inputs, *differentiated: Tensor) -> Tensor:
        weight, loss, d_x, d_scores = found
        _remember(ctx, inputs, weight, (d_x, d_scores))
        return torch.from_numpy(np.array(-weight * sum(loss.tolist()), loss.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        way, of_loss, ctx.gradients = backward_route(gradient, EAGER), ctx.gradients, None
        if way != EAGER or of_loss is None:
            return _computed_again(ctx, gradient, way)
        if (factor := -gradient.item()) != 1:
            with np.errstate(all="ignore"):
                for array in of_loss:
                    array *= factor
        return None, None, *map(torch.from_numpy, (of_loss[0], *unpacked(of_loss[1])))


class _OnGpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: float, call: GpuCall, *differentiated: Tensor) -> Tensor:
        loss, d_x, d_scores = call.gradients(call.weights)
        _remember(ctx, call.inputs, weight, (d_x, d_scores))
        ctx.rules = forced_rules()
        total = call.total(loss, -weight)
        if is_suspect(total):
            call.inputs.problem().loss(call.inputs.labels())
        return total

    @staticmethod
    @as_forced
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        way, found, ctx.gradients = backward_route(gradient, EAGER), ctx.gradients, None
        if way != EAGER or found is None:
            return _computed_again(ctx, gradient, way)
        torch._foreach_mul_(found, gradient)
        return None, None, found[0], *unpacked(found[1])


on_cpu, on_gpu = applier(_OnCpu), applier(_OnGpu)
