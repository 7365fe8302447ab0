"""Axpy in plain PyTorch: any device, any transform, any order of derivative."""

import torch
from torch import Tensor

from surekern.core.numbers import Array
from surekern.ops.plainly import as_tensors, write


def _per_channel(scale: Tensor, x: Tensor) -> Tensor:
    return scale[(..., *[None] * (x.dim() - scale.dim()))]


def forward(scale: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(bias, _per_channel(scale, x), x)


def backward(dy: Tensor, scale: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    products = dy.to(torch.promote_types(dy.dtype, torch.float32)) * x
    d_scale = products.sum(tuple(range(2, x.dim()))).reshape(scale.shape)
    return d_scale.to(scale.dtype), _per_channel(scale, x) * dy


def axpy(*arguments: Array, out: tuple[Array]) -> None:
    write(out, [forward(*as_tensors(arguments))])


def axpy_backward(*arguments: Array, out: tuple[Array, Array]) -> None:
    write(out, backward(*as_tensors(arguments)))
