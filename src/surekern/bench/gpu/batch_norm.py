"""The batch norm modules beside PyTorch's, which run cuDNN, on a GPU."""

import copy
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from surekern import nn
from surekern.bench.batch_norm import check_close, shapes
from surekern.bench.gpu import captured, seconds_to_copy
from surekern.bench.shapes import Shape
from surekern.bench.workload import Target, Workload

TRAINING = Target("GPU batch norm, forward and backward", 1.5, 1, 15, passes=2)
REPLAYED = Target("GPU batch norm, forward and backward in a CUDA graph", 1.5, 1, 15, passes=2)
INFERENCE = Target("GPU batch norm, inference", 1.5, 1, 15)

# ResNet-50's stages at a batch of 256, as mixed-precision training has them.
_LARGE = [
    Shape((256, *stage), last, "float16")
    for last in (False, True)
    for stage in ((256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7))
]


_close = partial(check_close, epsilons=16)


def _step(layer: Any, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)


def _workloads(shape: Shape, fresh: bool) -> Iterator[Workload]:
    dtype, channels, rank = getattr(torch, shape.precision), shape.sizes[1], len(shape.sizes)
    layout = torch.channels_last if shape.channels_last else torch.contiguous_format
    x, dy = torch.randn(2, *shape.sizes, device="cuda")
    # Each channel has a mean of its own, as a convolution's outputs do.
    x += 3 * torch.randn(channels, *[1] * (rank - 2), device="cuda")
    x, dy = (each.to(dtype, memory_format=layout, copy=True) for each in (x, dy))
    name, real = f"BatchNorm{max(rank - 2, 1)}d", torch.promote_types(dtype, torch.float32)
    ours, theirs, exact = (
        getattr(module, name)(channels, device="cuda", dtype=kind)
        for module, kind in ((nn, real), (torch.nn, real), (torch.nn, torch.float64))
    )
    expected = _step(exact, x.double().requires_grad_(), dy.double())

    def verify(results: tuple[Tensor, ...]) -> None:
        for actual, right in zip(results, expected, strict=True):
            _close(actual, right, x.numel() / right.numel())

    copying = cache(lambda: seconds_to_copy(x.nbytes))
    workload = partial(Workload, shape=str(shape), fresh=fresh, wait=torch.cuda.synchronize)
    for target, ready in (TRAINING, lambda job: job), (REPLAYED, captured):
        # A leaf remembers the stream that it was first used on, so each job has its own.
        step, peer = (
            ready(partial(_step, copy.deepcopy(layer), x.detach().requires_grad_(), dy))
            for layer in (ours, theirs)
        )
        yield workload(
            target,
            ours=step,
            verify=verify,
            peers={"cuDNN": peer},
            # Forward reads one array and writes one, and backward reads two and writes one.
            limit_seconds=lambda: 2.5 * copying(),
            forcible=target is TRAINING,
        )
    for layer in ours, theirs, exact:
        layer.eval().requires_grad_(False).load_state_dict(exact.state_dict())
    yield workload(
        INFERENCE,
        ours=lambda: ours(x),
        verify=lambda y: _close(y, exact(x.double())),
        peers={"cuDNN": lambda: theirs(x)},
        limit_seconds=copying,
    )


def workloads(seed: int, fresh: int) -> Iterator[Workload]:
    torch.manual_seed(seed)
    for shape, is_fresh in [(shape, False) for shape in _LARGE] + shapes(seed, fresh):
        yield from _workloads(shape, is_fresh)
