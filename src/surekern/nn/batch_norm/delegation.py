"""Which calls of a switched batch norm go to PyTorch, on devices other than the CPU."""

from typing import Any

import torch
from torch import Tensor

from surekern.core.dispatch import dispatch_on_gpu, is_forced_on_gpu
from surekern.core.tensors import layout_of_tensor
from surekern.nn.batch_norm.checks import REAL
from surekern.nn.routes import EAGER, route

# Our call takes about 8 µs longer on the host than PyTorch's. At this size, an H100 needs 45 µs
# just to read and write a 16-bit input, which hides that.
_MIN_INFERENCE_ELEMENTS = 1 << 25

DELEGATION_RULE = "on a GPU, training and small inference calls are left to PyTorch"


def should_delegate(layer: Any, x: Tensor) -> bool:
    """Return False only for a forced kernel, or a large inference call that our kernel takes."""
    if torch.compiler.is_compiling():
        # Inductor fuses PyTorch's batch norm with its neighbors, and cannot fuse ours.
        return True
    if is_forced_on_gpu("batch_norm"):
        return False
    if layer.training or x.numel() < _MIN_INFERENCE_ELEMENTS:
        return True
    tensors = x, layer.weight, layer.bias, layer.running_mean
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return (
        needs_grad
        or layer.running_mean is None
        # Converting half-precision parameters, or copying x, takes more launches.
        or layer.running_mean.dtype is not REAL.get(x.dtype)
        or not (x.is_contiguous() or x.movedim(1, -1).is_contiguous())
        or route(*tensors) != EAGER
        or dispatch_on_gpu("batch_norm", x, layout_of_tensor(x)) is None
    )
