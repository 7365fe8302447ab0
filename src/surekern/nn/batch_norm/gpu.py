"""`cpu.forward` and `cpu.backward` off the CPU: a GPU's kernel, or the plain form."""

from typing import Any

import torch
from torch import Tensor

from surekern.core.dispatch import dispatch_on_gpu
from surekern.nn.batch_norm.checks import REAL
from surekern.ops.batch_norm import ROWS, plain


def forward(
    layout: str, arguments: tuple[Any, ...], wants_y: bool, wants_saved: bool
) -> tuple[Any, Any]:
    x: Tensor = arguments[0]
    if not (kernel := dispatch_on_gpu("batch_norm", x, layout)):
        return plain.forward(*arguments)
    out = (
        torch.empty_like(x) if wants_y else None,
        x.new_empty((ROWS, x.shape[1]), dtype=torch.float64) if wants_saved else None,
    )
    kernel(*arguments, out=out)
    return out


def backward(
    layout: str, arguments: tuple[Any, ...], wants_dx: bool, wants_residual: bool
) -> tuple[Any, Any, Any, Any]:
    x: Tensor = arguments[1]
    if not (kernel := dispatch_on_gpu("batch_norm_backward", x, layout)):
        return plain.backward(*arguments)
    d_weight = x.new_empty(x.shape[1], dtype=REAL[x.dtype]) if arguments[-1] is None else None
    out = (
        torch.empty_like(x) if wants_dx else None,
        d_weight,
        None if d_weight is None else torch.empty_like(d_weight),
        torch.empty_like(x) if wants_residual else None,
    )
    kernel(*arguments, out=out)
    return out
