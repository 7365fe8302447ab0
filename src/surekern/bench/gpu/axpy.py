"""nn.functional.axpy beside torch.addcmul, on a GPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from surekern.bench.axpy import shapes
from surekern.bench.gpu import seconds_to_copy
from surekern.bench.shapes import Shape
from surekern.bench.workload import Target, Workload
from surekern.nn.functional import axpy

MODULE = Target("GPU nn.functional.axpy, forward and backward", None, None, 15, passes=2)

_LARGE = [
    Shape((samples, 256, 56, 56), last, "float16")
    for samples in (64, 128, 256)
    for last in (False, True)
]


def _addcmul(scale: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(bias, scale, x)


def _step(function: Callable[..., Tensor], dy: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    return (y := function(*leaves)), *torch.autograd.grad(y, leaves, dy)


def _workload(shape: Shape, fresh: bool) -> Workload:
    layout = torch.channels_last if shape.channels_last else torch.contiguous_format
    dy, scale, x, bias = tensors = [
        torch.randn(sizes, device="cuda")
        .to(getattr(torch, shape.precision), memory_format=layout)
        .requires_grad_()
        for sizes in (shape.sizes, (*shape.sizes[:2], 1, 1), shape.sizes, shape.sizes)
    ]

    def verify(results: tuple[Tensor, ...]) -> None:
        expected = _step(_addcmul, *(tensor[-1:].double() for tensor in tensors))
        for actual, right in zip(results, expected, strict=True):
            size = right.abs().max().clamp(min=(x[0].numel() / right.numel()) ** 0.5)
            error = (actual[-1:] - right).abs().max()
            assert error <= 16 * torch.finfo(x.dtype).eps * size, "axpy's result is wrong"

    return Workload(
        MODULE,
        str(shape),
        fresh,
        partial(_step, axpy, dy, scale, x, bias),
        verify,
        {"PyTorch": partial(_step, _addcmul, dy, scale, x, bias)},
        # Each pass moves three arrays.
        lambda: 3 * seconds_to_copy(x.nbytes),
        wait=torch.cuda.synchronize,
    )


def workloads(seed: int, fresh: int) -> Iterator[Workload]:
    torch.manual_seed(seed)
    for shape, is_fresh in [(shape, False) for shape in _LARGE] + shapes(seed, fresh):
        yield _workload(shape, is_fresh)
