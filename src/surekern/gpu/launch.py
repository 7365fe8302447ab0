"""Launching a Triton kernel in less time than `kernel[grid](...)` takes to look it up."""

from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

_MAX_REMEMBERED = 4096
_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, programs: int, warps: int, tensors: tuple[Tensor | None, ...], *numbers: Any
) -> None:
    """Run a kernel whose parameters are tensors, then numbers, on its tensors' device."""
    # Triton specialises on nothing that is not in the key.
    key, pointers = [id(kernel), warps, numbers], []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
            pointers.append(0)
        else:
            pointer, device = tensor.data_ptr(), tensor.get_device()
            if tensor.is_neg() or (not pointer and tensor._is_zerotensor()):
                return launch(kernel, programs, warps, tuple(map(_in_memory, tensors)), *numbers)
            key += tensor.dtype, device, pointer & 15
            pointers.append(pointer)
    compiled = _compiled.get(found := tuple(key))
    if compiled is not None and device == torch._C._cuda_getDevice():
        # As `JITFunction.run` ends, without the hooks of Triton's own profiler.
        stream, function = torch._C._cuda_getCurrentRawStream(device), compiled.function
        compiled.run(
            programs, 1, 1, stream, function, compiled.packed_metadata, None, None, None,
            *pointers, *numbers,
        )  # fmt: skip
    elif programs:
        if len(_compiled) >= _MAX_REMEMBERED:
            _compiled.clear()
        _compiled[found] = _through_triton(kernel, programs, warps, tensors, numbers)


def _in_memory(tensor: Tensor | None) -> Tensor | None:
    """PyTorch can leave a tensor's zeros unstored, or its sign unapplied."""
    if tensor is None:
        return None
    return tensor.new_zeros(tensor.shape) if tensor._is_zerotensor() else tensor.resolve_neg()


def _through_triton(
    kernel: Any,
    programs: int,
    warps: int,
    tensors: tuple[Tensor | None, ...],
    numbers: tuple[Any, ...],
) -> Any:
    """Return the compiled kernel, or None from the interpreter."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise ValueError(f"the tensors must be on one device, got {sorted(map(str, devices))}")
    (device,) = devices
    # The interpreter computes with NumPy, which would warn of the NaN in an unused lane.
    with torch.cuda.device(device if device.type == "cuda" else -1), np.errstate(all="ignore"):
        compiled = kernel[(programs,)](*tensors, *numbers, num_warps=warps)
    return None if triton.knobs.runtime.interpret else compiled
