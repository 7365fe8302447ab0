"""Compile each kind of launch for the architecture in argv, without a GPU, and describe it."""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from surekern.gpu import launch
from surekern.ops.axpy import gpu as axpy
from surekern.ops.batch_norm import gpu as batch_norm
from surekern.ops.crf import gpu as crf
from surekern.ops.crf.gpu.packing import pack


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(kernel, programs, warps, tensors, numbers):
    compiled = kernel.warmup(*tensors, *numbers, grid=(programs,), num_warps=warps)
    ptx = compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    wide_loads = re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)|cp\.async\S+ .*, 0x10", ptx)
    print(
        compiled.name,
        re.search(r"\.target (\w+)", ptx)[1],
        compiled.metadata.shared,
        len(wide_loads),
    )


triton.runtime.driver.set_active(Driver())
launch._through_triton = compile_only
whole, wide = torch.zeros(4, dtype=torch.int64), torch.zeros(4, dtype=torch.float64)

for shape, layout, dtype in (
    ((32, 64, 14, 14), torch.contiguous_format, torch.float32),
    ((64, 64, 56, 56), torch.channels_last, torch.bfloat16),
    ((4, 8, 2, 2), torch.contiguous_format, torch.float64),
):
    x = torch.empty(shape, dtype=dtype, memory_format=layout)
    w, mask = torch.empty(shape[1], dtype=torch.promote_types(dtype, torch.float32)), whole.bool()
    axpy.axpy(x, x, x, out=(x,))
    axpy.axpy_backward(x, x[:, :, 0, 0], x, out=(x, x))
    for options in (0.1, 0.25, 1e-5, False, True), (0.0, 1.0, 1e-5, True, False):
        batch_norm.batch_norm(x, w, w, w, w, whole, mask, x, *options, None, out=(x, wide))
    batch_norm.batch_norm_backward(x, x, w, wide, mask, x, x, True, None, out=(x, w, w, x))

for tags, dtype in (9, torch.float16), (200, torch.float32), (70, torch.float64):
    real = torch.promote_types(dtype, torch.float32)
    x, w = torch.empty((4, tags), dtype=dtype), torch.empty(tags, dtype=real)
    batch = x, *pack((w, w, w), whole.bool(), whole, 2, 2, True, real, 1.0)[:3]
    crf.crf_backward(*batch, whole, w, out=(w, w, w))
    crf.crf_decode(*batch, out=(whole, wide))
    if tags == 9:
        crf.crf(*batch, whole, out=(w,))
        crf.crf_partition(*batch, out=(wide,))
        crf.crf_marginals(*batch, out=(wide, w))
