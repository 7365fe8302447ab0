"""Axpy beside torch.addcmul and NumPy."""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

import surekern
from surekern.bench.limits import seconds_to_copy
from surekern.bench.shapes import Shape, drawn_shape
from surekern.bench.shapes import growth as growth
from surekern.bench.workload import Job, Target, Workload
from surekern.core.numbers import Array, dtype_named

FORWARD = Target("axpy", 1.3, 0.95, 3)
BACKWARD = Target("axpy_backward", 1.3, 0.95, 3)
MODULE = Target("nn.functional.axpy, forward and backward", None, 0.95, 15, passes=2)

# Enough for the Python objects of a call, and for the sums of the scale's gradient.
_SMALL_CHANGE = 64 << 10


# The four stages of SE-ResNet-50, in training and for one image, then other types and a tiny input.
_STAGES = [(256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7)]
_LISTED = [
    *[Shape((32, *stage), last) for stage in _STAGES for last in (False, True)],
    *[Shape((1, *stage)) for stage in _STAGES[::3]],
    *[Shape((8, *_STAGES[1]), precision=name) for name in ("float64", "float16", "bfloat16")],
    Shape((2, 8, 4, 4)),
]


def _fresh(rng: np.random.Generator) -> Shape:
    while True:
        sizes = np.exp(rng.uniform(0, np.log([64, 1024, 128, 128]))).astype(int).tolist()
        if 1e4 < math.prod(sizes) < 3e7:
            return Shape(tuple(sizes), bool(rng.integers(2)))


def _close(actual: Any, expected: Array, terms: Array) -> None:
    epsilon = float(np.spacing(actual.dtype.type(1)))
    error = np.abs(actual[0].astype(np.float64) - expected[0])
    assert (error <= 4 * epsilon * terms[0] + 1e-7).all(), "axpy's result is wrong"


def _workloads(shape: Shape, fresh: bool, rng: np.random.Generator) -> Iterator[Workload]:
    dtype, axes = dtype_named(shape.precision), tuple(range(2, len(shape.sizes)))
    scale = rng.standard_normal(shape.sizes[:2] + (1,) * len(axes)).astype(dtype)
    x, bias, dy = (shape.normal(rng) for _ in range(3))
    first_scale, first_x, first_bias, first_dy = (
        a[:1].astype(np.float64) for a in (scale, x, bias, dy)
    )

    def verify_forward(y: Array) -> None:
        _close(
            y,
            first_scale * first_x + first_bias,
            np.abs(first_scale * first_x) + np.abs(first_bias),
        )

    def verify_backward(gradients: Any) -> None:
        products, d_x = first_dy * first_x, first_scale * first_dy
        _close(
            gradients[0],
            *(each.sum(axes, keepdims=True) for each in (products, np.abs(products))),
        )
        _close(gradients[1], d_x, np.abs(d_x))

    def numpy_forward() -> Array:
        y = scale * x
        y += bias
        return y

    plane = "dhw"[: len(axes)]
    product = f"nc{plane},nc{plane}->nc"
    forward_peers: dict[str, Job] = {"NumPy": numpy_forward}
    backward_peers: dict[str, Job] = {"NumPy": lambda: (np.einsum(product, dy, x), scale * dy)}
    if dtype.itemsize == 2:
        backward_peers = {}
    if find_spec("torch"):
        import torch

        from surekern.core.tensors import to_array, to_tensor
        from surekern.nn.functional import axpy

        t_scale, t_x, t_bias, t_dy = map(to_tensor, (scale, x, bias, dy))
        forward_peers["PyTorch"] = lambda: torch.addcmul(t_bias, t_scale, t_x)
        backward_peers["PyTorch"] = lambda: ((t_dy * t_x).sum(axes), t_scale * t_dy)
        leaves = [tensor.detach().requires_grad_() for tensor in (t_scale, t_x, t_bias)]
        yield Workload(
            MODULE,
            str(shape),
            fresh,
            lambda: torch.autograd.grad(axpy(*leaves), leaves, t_dy),
            lambda gradients: verify_backward([to_array(each) for each in gradients]),
            {
                "PyTorch": lambda: torch.autograd.grad(
                    torch.addcmul(leaves[2], *leaves[:2]), leaves, t_dy
                )
            },
            lambda: 3 * seconds_to_copy(x.nbytes),
        )
    for target, ours, verify, peers in (
        (FORWARD, lambda: surekern.axpy(scale, x, bias), verify_forward, forward_peers),
        (BACKWARD, lambda: surekern.axpy_backward(dy, scale, x), verify_backward, backward_peers),
    ):
        yield Workload(
            target,
            str(shape),
            fresh,
            ours,
            verify,
            peers,
            # A copy moves two arrays, and axpy three.
            lambda: 1.5 * seconds_to_copy(x.nbytes),
            output_bytes=x.nbytes + scale.nbytes,
            allowed_bytes=_SMALL_CHANGE + x.nbytes // 16,
        )


def shapes(seed: int, fresh: int) -> list[tuple[Shape, bool]]:
    """Return the shapes, and whether each is fresh."""
    rng = np.random.default_rng(seed)
    return [(shape, False) for shape in _LISTED] + [(_fresh(rng), True) for _ in range(fresh)]


def workloads(seed: int, fresh: int) -> Iterator[Workload]:
    rng = np.random.default_rng(seed)
    for shape, is_fresh in shapes(seed, fresh):
        yield from _workloads(shape, is_fresh, rng)


def drawn(place: int, rng: np.random.Generator) -> Shape:
    return drawn_shape(place, rng, (3, 4, 4, 5))


def swept(shape: Shape, rng: np.random.Generator) -> Iterator[Workload]:
    return _workloads(shape, True, rng)
