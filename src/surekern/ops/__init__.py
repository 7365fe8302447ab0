"""The operators, one folder each. Importing this registers their kernels and loads none."""

import math
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from surekern.core import registry
from surekern.core.arrays import (
    ANY_LAYOUT,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    as_array,
    float_array,
    layout_of,
)
from surekern.core.dispatch import choose, precision_of
from surekern.core.loading import imported
from surekern.core.numbers import PRECISIONS, Array, dtype_named
from surekern.gpu.device import why_unavailable


class Folder(NamedTuple):
    """Its modules `reference`, `cpu` and `plain` have a function for each operator."""

    operators: tuple[str, ...]
    layouts: tuple[str, ...]
    as_dispatched: Callable[[Array], tuple[str, tuple[int, ...]]]
    """The layout and shape in which kernels get a caller's main array."""
    plain_on_gpu: tuple[str, ...] = ()
    """The operators that the module `gpu` has no function for."""
    gpu_limit: Callable[[tuple[int, ...]], str | None] = lambda shape: None
    """Why those that it has decline a shape."""
    gpu_from: int = 0
    """The size in elements from which they are faster than the plain form, on an H100."""
    cpu_only: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    """The operators that have no PyTorch form either, and their precisions."""


def _crf_gpu_limit(shape: tuple[int, ...]) -> str | None:
    # A sequence runs on one multiprocessor, which at more tags is slower than the plain form.
    if shape[1] > 1024:
        return "it takes at most 1,024 tags"
    return "it takes fewer than 2^30 steps" if shape[0] >= 1 << 30 else None


_SUMS = "crf", "crf_backward", "crf_partition", "crf_marginals"
_PRODUCTS = "fully_connected", "fully_connected_backward"
_PACKED_PRODUCTS = {
    "fully_connected_packed": PRECISIONS,
    "fully_connected_int8": ("float32", "float16", "bfloat16"),
    "fully_connected_quantized": ("uint8", "int8"),
    "fully_connected_fixed_point": ("int8", "int16"),
}

FOLDERS = {
    "axpy": Folder(
        ("axpy", "axpy_backward"),
        (CHANNELS_FIRST, CHANNELS_LAST),
        lambda x: (layout_of(x), x.shape),
        gpu_from=1 << 26,
    ),
    "batch_norm": Folder(
        ("batch_norm", "batch_norm_backward"),
        (CHANNELS_FIRST, CHANNELS_LAST),
        lambda x: (layout_of(x), x.shape),
    ),
    "crf": Folder(
        (*_SUMS, "crf_marginals_backward", "crf_decode", "crf_n_best"),
        (ANY_LAYOUT,),
        lambda emissions: (ANY_LAYOUT, (math.prod(emissions.shape[:-1]), *emissions.shape[-1:])),
        ("crf_marginals_backward", "crf_n_best"),
        _crf_gpu_limit,
    ),
    "fully_connected": Folder(
        (*_PRODUCTS, *_PACKED_PRODUCTS),
        (ANY_LAYOUT,),
        lambda x: (ANY_LAYOUT, x.shape),
        _PRODUCTS,
        cpu_only=_PACKED_PRODUCTS,
    ),
}


def folder_of(op: str) -> str:
    return next(name for name, folder in FOLDERS.items() if op in folder.operators)


def which_kernel(op: str, example: Any) -> registry.Kernel:
    """Return the kernel that `op` would use now for an array like `example` (x, or emissions)."""
    if not isinstance(op, str) or op not in registry.operators():
        raise ValueError(f"op must be among {', '.join(registry.operators())}, got {op!r}")
    if on_gpu := getattr(example, "is_cuda", False):
        # An array of the same form, which is never read.
        one = np.empty(1, dtype_named(precision_of(example.dtype)))
        example = as_strided(one, example.shape, [one.itemsize * s for s in example.stride()])
    folder = FOLDERS[folder_of(op)]
    array = (as_array if op in folder.cpu_only else float_array)("example", example)
    layout, shape = folder.as_dispatched(array)
    return choose(registry.Call(op, array.dtype.name, layout, shape), on_gpu)[0]


def _instruction_set() -> str:
    return imported("surekern.cpu.target:NATIVE")


def _needs_torch(call: registry.Call) -> str | None:
    return None if find_spec("torch") else "PyTorch is not installed"


def _register(folder: str, op: str) -> None:
    def source(module: str) -> str:
        return f"{__name__}.{folder}.{module}:{op}"

    precisions = FOLDERS[folder].cpu_only.get(op, PRECISIONS)
    registry.add(source("reference"), op, name="numpy", target="reference", precision=precisions)
    registry.add(
        source("cpu"),
        op,
        name="vector",
        target="cpu",
        precision=precisions,
        layout=FOLDERS[folder].layouts,
        instruction_set=_instruction_set,
    )
    if op in FOLDERS[folder].cpu_only:
        return
    registry.add(source("plain"), op, name="plain", target="torch", declines=_needs_torch)
    if op not in FOLDERS[folder].plain_on_gpu:
        registry.add(
            source("gpu"),
            op,
            name="triton",
            target="cuda",
            layout=FOLDERS[folder].layouts,
            declines=lambda call: why_unavailable() or FOLDERS[folder].gpu_limit(call.shape),
            default_from=FOLDERS[folder].gpu_from,
        )


for _name, _folder in FOLDERS.items():
    for _op in _folder.operators:
        _register(_name, _op)
