"""Batch norm's CPU kernels. They are bound by memory, so x is read twice and, if it can be, the
second time from the cache.

Each kernel has a form `direct`. That takes x's type, shape and layout, then the arguments and
outputs. The mask must be an array.
"""

from typing import Any

import numpy as np

from surekern.core.arrays import CHANNELS_FIRST, CHANNELS_LAST
from surekern.core.numbers import COMPUTED_IN, Array, DType
from surekern.cpu.scratch import with_scratch
from surekern.cpu.team import team_for
from surekern.ops.batch_norm import MOMENTS
from surekern.ops.batch_norm.cpu.backward import backward_planes, backward_rows
from surekern.ops.batch_norm.cpu.forward import forward_planes, forward_rows
from surekern.ops.batch_norm.cpu.planning import mask_for, plan_for, under_mask
from surekern.ops.batch_norm.cpu.stages import GUESS, SETTLE, SUM, WRITE


def batch_norm(x: Array, *arguments: Any, out: tuple[Array | None, ...]) -> None:
    layout = CHANNELS_FIRST if x.flags.c_contiguous else CHANNELS_LAST
    _forward(x.dtype, x.shape, layout, x, *arguments, *out)


def batch_norm_backward(
    dy: Array, x: Array, *arguments: Any, out: tuple[Array | None, ...]
) -> None:
    layout = CHANNELS_FIRST if x.flags.c_contiguous else CHANNELS_LAST
    _backward(x.dtype, x.shape, layout, dy, x, *arguments, *out)


def _forward(dtype: DType, shape: tuple[int, ...], layout: str, *arguments: Any) -> None:
    (
        x, weight, bias, mean, spread, batches, mask, residual,
        momentum, blend, eps, inverse, relu, moments, y, saved,
    ) = arguments  # fmt: skip
    if not shape[1]:
        return
    stages, training = SETTLE, momentum != 0 or blend != 1
    plan, work = plan_for(shape, layout, dtype, mask is not None, training)
    if not training:
        batches = None
    elif moments is None:
        plan, stages = plan if mask is None else under_mask(plan, mask), GUESS | SUM | SETTLE
    else:
        saved[MOMENTS] = moments
    wide: tuple[Any, Any] = None, None
    if isinstance(mean, np.ndarray) and mean.dtype != COMPUTED_IN[dtype]:
        # Those that are not updated may be read-only.
        wide, mean, spread = (
            (mean, spread) if momentum else (mean.copy(), spread.copy()),
            None,
            None,
        )
    job = (
        x, weight, bias, mean, spread, mean if momentum else None, spread if momentum else None,
        wide[0], wide[1], batches, None if mask is None else mask_for(plan, mask), residual,
        y, saved, momentum, blend, eps, inverse, relu,
        plan.alignment, plan.sum_ahead, plan.write_ahead, stages != SETTLE,
    )  # fmt: skip
    kernel = (forward_rows if plan.width else forward_planes)[dtype]
    with_scratch(kernel, team_for(work), job, plan, stages if y is None else stages | WRITE)


def _backward(dtype: DType, shape: tuple[int, ...], layout: str, *arguments: Any) -> None:
    (
        dy, x, weight, saved, mask, y, add_to, training, totals, dx, d_weight, d_bias, d_residual,
    ) = arguments  # fmt: skip
    if not shape[1]:
        return
    if 0 in shape or (mask is not None and not mask.any()):
        # Sums over nothing are 0, even with running values that are not finite.
        saved = np.zeros_like(saved)
    plan, work = plan_for(shape, layout, dtype, mask is not None, True)
    job = (
        x, dy, weight, saved, None if mask is None else mask_for(plan, mask), y, add_to, totals,
        dx, d_weight, d_bias, d_residual,
        training, plan.alignment and add_to is None, plan.sum_ahead, plan.write_ahead,
    )  # fmt: skip
    stages = GUESS | SETTLE | (SUM if totals is None else 0) | (0 if dx is None else WRITE)
    kernel = (backward_rows if plan.width else backward_planes)[dtype]
    with_scratch(kernel, team_for(2 * work), job, plan, stages)


vars(batch_norm)["direct"] = _forward
vars(batch_norm_backward)["direct"] = _backward
