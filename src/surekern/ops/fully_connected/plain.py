"""Fully connected in plain PyTorch: any device, any transform, any order of derivative."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surekern.core.numbers import COMPUTED_IN, Array
from surekern.core.tensors import to_tensor
from surekern.ops.plainly import write


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def backward(
    dy: Tensor, x: Tensor, weights: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    return (
        dy @ weights if wanted[0] else None,
        _rows(dy).T @ _rows(x) if wanted[1] else None,
        _rows(dy).sum(0) if wanted[2] else None,
    )


def as_quantised(x: Tensor) -> Tensor:
    """Return the float32 values that an int8 layer takes the rows of x for."""
    x = x.float()
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    extent, tiny = high.double() - low.double(), torch.finfo(torch.float32).tiny
    scale = torch.where(extent < tiny, tiny, extent / 255)
    # The inverse of a subnormal scale would overflow.
    factor = torch.where(scale < tiny, 256.0, 1.0).float()
    inverse = (1 / (scale * factor)).float()
    steps = torch.minimum((x * factor * inverse).round(), 255 + (low * factor * inverse).round())
    return steps * scale.float()


def _widened(*arrays: Array | None) -> list[Tensor]:
    return [a if a is None else to_tensor(a.astype(COMPUTED_IN[a.dtype])) for a in arrays]  # type: ignore[misc]


def fully_connected(
    x: Array, weights: Array, bias: Array | None, activation: str | None, *, out: tuple[Array]
) -> None:
    y = functional.linear(*_widened(x, weights, bias))
    if activation == "gelu":
        # PyTorch's own form cancels below zero.
        y = y * torch.erfc(y * -math.sqrt(0.5)) / 2
    elif activation is not None:
        y = y.clamp(0, 6 if activation == "relu6" else None)
    write(out, [y])


def fully_connected_backward(*arguments: Array, out: tuple[Array | None, ...]) -> None:
    dy, x, weights = _widened(*arguments)
    write(out, backward(dy, x, weights, [each is not None for each in out]))
