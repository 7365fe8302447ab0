"""Tensors' layouts, and arrays that share their memory. Only PyTorch code imports this."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch

from surekern.core.arrays import (
    CHANNELS_FIRST,
    RECYCLE_FROM_BYTES,
    dense_layouts,
    empty,
    nearest_layout,
)
from surekern.core.numbers import Array, DType, dtype_named, name_of

# Tensors count their strides in elements.
_UNIT = np.dtype(np.uint8)


class _Exported:
    """A tensor for `np.from_dlpack`. Its own method is slow, and refuses one with a gradient."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor

    def __dlpack__(self, **options: Any) -> Any:
        return torch._C._to_dlpack_versioned(self.tensor)


def to_array(tensor: torch.Tensor) -> Array:
    """Return a CPU tensor's memory, or a copy of another's values. Keep it only during a call.

    `Tensor.numpy` would leave the storage unable to be resized, which is how FSDP frees weights.
    """
    if tensor.dtype is torch.bfloat16:
        bits = tensor.detach().resolve_neg().view(torch.int16)
        return to_array(bits).view(dtype_named("bfloat16"))
    if not tensor.is_cpu or tensor.is_neg():
        return tensor.numpy(force=True)
    if not tensor.data_ptr():
        if tensor.numel() and not tensor._is_zerotensor():
            raise RuntimeError("a tensor's storage has been freed")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu").numpy()
    exported = _Exported()
    exported.tensor = tensor
    return np.from_dlpack(exported)


def to_tensor(array: Array) -> torch.Tensor:
    if array.itemsize == 2 and name_of(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@cache
def stored_type(dtype: torch.dtype) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."))


def new_empty(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Return an unset CPU tensor of the same type. A large one is in recycled memory."""
    if math.prod(shape) * like.itemsize < RECYCLE_FROM_BYTES:
        return like.new_empty(shape)
    return to_tensor(empty(shape, stored_type(like.dtype)))


def layout_of_tensor(tensor: torch.Tensor) -> str:
    if tensor.is_contiguous():
        return CHANNELS_FIRST
    return nearest_layout(tensor.shape, tensor.stride(), _UNIT)


def dense_tensor(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """Return the tensor, copied only if it is not contiguous in the layout."""
    if layout == CHANNELS_FIRST:
        return tensor.contiguous()
    if layout in dense_layouts(tensor.shape, tensor.stride(), _UNIT):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
