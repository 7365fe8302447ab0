"""The usual call on the CPU, with nothing between it and the kernel.

It has dense tensors, a fixed momentum, and neither a mask nor other processes.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surekern.core.arrays import Form, dense_layouts
from surekern.core.dispatch import direct_form
from surekern.core.loading import imported
from surekern.nn.batch_norm import passes
from surekern.nn.batch_norm.checks import REAL, check
from surekern.nn.forms import by_forms, empty_like, form_of
from surekern.nn.routes import EAGER, applier, on_torch_threads
from surekern.ops.batch_norm import ROWS
from surekern.ops.batch_norm.checks import warn_of_overflow


class _Entry(NamedTuple):
    run: Any
    form: Form
    size: int
    layout: str
    wants_gradients: bool
    halves: Any = None
    """The kernels that convert the parameters and running values, if they have a half type."""


def _entry(op: str, x: Tensor, like_x: Tensor | None, wants_gradients: bool) -> _Entry | None:
    form = form_of(x)
    if not x.numel() or not (layouts := dense_layouts(*form)):
        return None
    run = direct_form(op, form.dtype, form.shape, layouts[0])
    if run and (like_x is None or form_of(like_x) == form):
        return _Entry(run, form, x.numel(), layouts[0], wants_gradients)
    return None


@by_forms
def forward_entry(options: tuple[bool, float, bool], x: Tensor, *others: Any) -> _Entry | None:
    """`options` are training, eps and grad mode. `others` go from the weight to the residual."""
    (training, eps, grad_mode), (*per_channel, batches, residual) = options, others
    given = [each for each in per_channel if each is not None]
    halves = (
        x.itemsize == 2 and given and all(t.dtype is x.dtype and t.is_contiguous() for t in given)
    )
    wide = (each.float() if halves and each is not None else each for each in per_channel)
    if not check(x, tuple(wide), batches, None, residual, training, eps, None):
        return None
    wanted = any(each is not None and each.requires_grad for each in (x, *others))
    entry = _entry("batch_norm", x, residual, grad_mode and wanted)
    if entry and halves:
        return entry._replace(halves=imported("surekern.ops.batch_norm.cpu.halves"))
    return entry


@by_forms
def _backward_entry(
    form: Form, dy: Tensor, x: Tensor, weight: Tensor | None, y: Tensor | None
) -> _Entry | None:
    if weight is not None and not (
        weight.dtype is REAL[dy.dtype]
        and weight.shape == form.shape[1:2]
        and weight.is_contiguous()
    ):
        return None
    return _entry("batch_norm_backward", x, y, False) if form_of(dy) == form_of(x) == form else None


@on_torch_threads
def forward(
    x: Tensor, weight: Any, bias: Any, residual: Any, entry: _Entry, rest: tuple[Any, ...]
) -> tuple[Tensor, Any]:
    """Return y and saved."""
    run, form, size, layout, wants_gradients, halves = entry
    (shape, _, dtype), (mean, var, batches, training, momentum, eps, relu) = form, rest
    y, channels = empty_like(x, form), shape[1]
    saved = np.empty((ROWS, channels)) if training or wants_gradients else None
    spans: Any
    given = spans = (
        None if weight is None else (weight.data_ptr(), channels),
        None if bias is None else (bias.data_ptr(), channels),
        None if mean is None else (mean.data_ptr(), channels),
        None if var is None else (var.data_ptr(), channels),
    )
    if halves:
        halves.widen_rows[dtype](*given, rows := np.empty((4, channels), np.float32))
        spans = (
            given[0] and rows[0],
            given[1] and rows[1],
            given[2] and rows[2],
            given[3] and rows[3],
        )
    run(
        dtype, shape, layout,
        (x.data_ptr(), size), spans[0], spans[1], spans[2], spans[3],
        None if batches is None else (batches.data_ptr(), 1),
        None,
        None if residual is None else (residual.data_ptr(), size),
        momentum if training else 0.0, 0.0 if training else 1.0, eps, False, relu, None,
        (y.data_ptr(), size),
        saved,
    )  # fmt: skip
    if halves and training and halves.narrow_running[dtype](rows, given[2], given[3]):
        warn_of_overflow()
    return y, saved


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, entry: _Entry, rest: Any
    ) -> Tensor:
        y, ctx.saved = forward(x, weight, bias, residual, entry, rest)
        ctx.entry, ctx.options = entry, (rest[3], None, rest[5])
        ctx.save_for_backward(x, weight, y if rest[6] else None)
        return y

    @staticmethod
    @on_torch_threads
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (x, weight, y), form, needs = ctx.saved_tensors, ctx.entry.form, ctx.needs_input_grad
        if ctx.entry.halves and weight is not None:
            weight = weight.float()
        if torch.is_grad_enabled() or not (entry := _backward_entry(form, dy, x, weight, y)):
            found = passes.backward(
                ctx, dy, (x, weight, None, y), ctx.saved, EAGER, passes.gradients
            )
            return *found, None, None
        (shape, _, dtype), size, training = form, entry.size, ctx.options[0]
        dx, channels, d_weight, d_bias = empty_like(x, form), shape[1], None, None
        if training or needs[1] or needs[2]:
            like = x.new_empty(channels, dtype=REAL[x.dtype]) if weight is None else weight
            d_weight, d_bias = torch.empty_like(like), torch.empty_like(like)
        gated = empty_like(x, form) if needs[3] and y is not None else None
        entry.run(
            dtype, shape, entry.layout,
            (dy.data_ptr(), size),
            (x.data_ptr(), size),
            None if weight is None else (weight.data_ptr(), channels),
            ctx.saved, None,
            None if y is None else (y.data_ptr(), size),
            None, training,
            # Given totals, the kernel sums nothing.
            np.zeros((2, channels)) if d_bias is None else None,
            (dx.data_ptr(), size),
            None if d_weight is None else (d_weight.data_ptr(), channels),
            None if d_bias is None else (d_bias.data_ptr(), channels),
            None if gated is None else (gated.data_ptr(), size),
        )  # fmt: skip
        d_residual = dy if needs[3] and y is None else gated
        return (
            dx,
            d_weight if needs[1] else None,
            d_bias if needs[2] else None,
            d_residual,
            None,
            None,
        )


with_gradients = applier(BatchNorm)
