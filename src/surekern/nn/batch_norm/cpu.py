"""Batch norm's two kernels on CPU tensors that are checked and dense.

The built-in kernels are given addresses. Making each tensor an array would cost a third of a small
call, and leave its storage unable to be resized. `saved` stays a NumPy array.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from surekern.core.arrays import Form
from surekern.core.dispatch import direct_form, dispatch
from surekern.core.tensors import to_array, to_tensor
from surekern.nn.batch_norm.checks import REAL
from surekern.nn.forms import are_as_stored, empty_like, form_of, span
from surekern.nn.routes import on_torch_threads
from surekern.ops.batch_norm import ROWS


def _direct(op: str, form: Form, layout: str, *tensors: Tensor | None) -> Any:
    return are_as_stored(*tensors) and direct_form(op, form.dtype, form.shape, layout)


def _as_arrays(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(to_array(each) if isinstance(each, Tensor) else each for each in values)


@on_torch_threads
def forward(
    layout: str, arguments: tuple[Any, ...], wants_y: bool, wants_saved: bool
) -> tuple[Any, Any]:
    """Take the operator's arguments. Return y and saved, or None for one that is not wanted."""
    x, weight, bias, mean, var, _, mask, residual, *options, moments = arguments
    shape, _, dtype = form = form_of(x)
    y = empty_like(x, form) if wants_y else None
    saved = np.empty((ROWS, shape[1])) if wants_saved else None
    if run := _direct("batch_norm", form, layout, x, weight, bias, mean, var, residual):
        run(
            dtype, shape, layout, *map(span, arguments[:6]),
            None if mask is None else to_array(mask), span(residual), *options,
            None if moments is None else to_array(moments), span(y), saved,
        )  # fmt: skip
    else:
        kernel = dispatch("batch_norm", form, layout)
        kernel(*(arrays := _as_arrays(arguments)), out=_as_arrays((y, saved)))
        for buffer, values in zip((mean, var), arrays[3:5], strict=True):
            if options[0] and buffer is not None and buffer.is_neg():
                buffer.detach().copy_(to_tensor(values))
    return y, saved


@on_torch_threads
def backward(
    layout: str, arguments: tuple[Any, ...], wants_dx: bool, wants_residual: bool
) -> tuple[Any, Any, Any, Any]:
    """Likewise, return dx, d_weight, d_bias and d_residual. There is no `add_to`."""
    dy, x, weight, saved, mask, y, _, training, totals = arguments
    shape, _, dtype = form = form_of(x)
    dx = empty_like(x, form) if wants_dx else None
    d_residual = empty_like(x, form) if wants_residual else None
    d_weight = d_bias = None
    if totals is None:
        like = x.new_empty(shape[1], dtype=REAL[x.dtype]) if weight is None else weight
        d_weight, d_bias = torch.empty_like(like), torch.empty_like(like)
    out = dx, d_weight, d_bias, d_residual
    if run := _direct("batch_norm_backward", form, layout, dy, x, weight, y):
        run(
            dtype, shape, layout, span(dy), span(x), span(weight), saved,
            None if mask is None else to_array(mask), span(y), None, training,
            None if totals is None else to_array(totals), *map(span, out),
        )  # fmt: skip
    else:
        dispatch("batch_norm_backward", form, layout)(*_as_arrays(arguments), out=_as_arrays(out))
    return out
