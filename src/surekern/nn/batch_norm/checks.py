"""The checks of a call on tensors, which read no values."""

from typing import Any

import torch
from torch import Tensor

from surekern.nn.routes import require_float
from surekern.ops.batch_norm.checks import check_positions, one_value_error

_NAMES = "weight", "bias", "running_mean", "running_var"
REAL = {
    dtype: torch.promote_types(dtype, torch.float32)
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)
}


def check(
    x: Tensor,
    per_channel: tuple[Any, ...],
    batches: Tensor | None,
    mask: Any,
    residual: Any,
    training: bool,
    eps: float,
    group: str | None,
) -> bool:
    """Raise what PyTorch would, and say whether the kernels take the tensors as they are."""
    require_float("input", x)
    shape, real, device = x.shape, REAL[x.dtype], x.device
    if len(shape) < 2:
        if shape == (0,):
            return False
        raise ValueError(f"expected at least 2D input (got {len(shape)}D input)")
    if training and shape[0] == 1 and group is None and shape[2:].numel() == 1:
        raise one_value_error(shape, False)
    if not (eps > 0 if training else eps >= 0):
        wanted = "positive during training" if training else "non-negative"
        raise ValueError(f"batch_norm eps must be {wanted}, but got {eps}")
    mean, var = per_channel[2:]
    if mean is None or var is None:
        if not training:
            name = "running_mean" if mean is None else "running_var"
            raise RuntimeError(f"{name} must be defined in evaluation mode")
        if mean is not var:
            raise ValueError(
                "running_mean and running_var must either both be None or neither be None"
            )

    ready, channels = len(shape) <= 5, (shape[1],)
    for tensor in per_channel:
        if tensor is not None and not (
            isinstance(tensor, Tensor)
            and tensor.dtype is real
            and tensor.shape == channels
            and tensor.device == device
            and tensor.is_contiguous()
        ):
            _check_per_channel(x, per_channel)
            ready = False
    if mean is not None and (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("batch_norm is not differentiable with respect to running statistics")
    if batches is not None:
        ready = (
            ready and batches.dtype is torch.int64 and batches.device == device and not batches.ndim
        )
    if mask is None and residual is None:
        return ready

    for name, tensor in ("mask", mask), ("residual", residual):
        if tensor is not None:
            _require_beside(x, name, tensor)
    if residual is not None:
        require_float("residual", residual)
        ready = ready and residual.dtype is x.dtype
    check_positions(shape, *(None if each is None else each.shape for each in (mask, residual)))
    return ready and (mask is None or (mask.dtype is torch.bool and mask.is_contiguous()))


def _require_beside(x: Tensor, name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the input is on {x.device}")


def _check_per_channel(x: Tensor, tensors: tuple[Any, ...]) -> None:
    for name, tensor in zip(_NAMES, tensors, strict=True):
        if tensor is None:
            continue
        _require_beside(x, name, tensor)
        if tensor.numel() != x.shape[1]:
            raise RuntimeError(f"{name} should contain {x.shape[1]} elements not {tensor.numel()}")
        if tensor.dtype not in (x.dtype, REAL[x.dtype]):
            raise RuntimeError(f"mixed dtype: {name} is {tensor.dtype}, but the input is {x.dtype}")
