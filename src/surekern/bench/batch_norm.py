"""Batch norm beside PyTorch, torch.compile, oneDNN and JAX. Every workload needs PyTorch."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import surekern
from surekern.bench.limits import seconds_to_copy
from surekern.bench.shapes import Shape, drawn_shape
from surekern.bench.shapes import growth as growth
from surekern.bench.workload import Job, Target, Workload

FIRST = Target("nn batch norm, training, channels-first", 4, 2, 15, passes=2)
RIVALS = Target("the same, beside compilers and oneDNN", 2, 1.2, 15, passes=2)
LAST = Target("nn batch norm, training, channels-last and (N, C)", 2, 1.1, 15, passes=2)
SMALL = Target("nn batch norm, training, small inputs", None, None, 15, passes=2)
FUSED = Target("nn batch norm, training, with a residual and a ReLU", None, None, 15, passes=2)
MASKED = Target("nn batch norm, training, masked", None, None, 15, passes=2)
ALONE = Target("nn.SyncBatchNorm, training in one process", None, None, 15, passes=2)
INFERENCE = Target("nn batch norm, inference", 1.3, 0.95, 15)
ARRAYS = Target("batch_norm, training forward", None, None, 3)
GRADIENTS = Target("batch_norm_backward", None, None, 3)
PER_ACTIVATION = Target("batch_norm, training forward, not spatial", None, None, 3)
FOLDING = Target("fold_batch_norm", None, None, 3)

_LARGE = 500_000
# Enough for the Python objects of a call, and for each thread's columns.
_SMALL_CHANGE = 256 << 10


_IMAGES = [
    (64, 64, 56, 56),
    (32, 128, 28, 28),
    (32, 256, 16, 16),
    (64, 32, 16, 16),
    (32, 2048, 7, 7),
    (64, 2048, 2, 2),
    (8, 3, 512, 512),
]
_LISTED = [
    *[Shape(sizes, last) for last in (False, True) for sizes in _IMAGES],
    *[Shape(sizes) for sizes in ((512, 2048), (65536, 64), (2, 8, 4, 4), (8, 16))],
    *[Shape(_IMAGES[1], precision=name) for name in ("float64", "float16", "bfloat16")],
]
_WITH_FEATURES = [Shape(_IMAGES[1]), Shape(_IMAGES[1], True), Shape((32, 256, 400))]


def _fresh(rng: np.random.Generator, place: int) -> Shape:
    """Half are channels-first, a third channels-last, and a sixth (N, C)."""
    while True:
        most = [100_000, 4096] if place % 6 == 5 else [128, 2048, 128, 128]
        sizes = np.exp(rng.uniform(0, np.log(most))).astype(int).tolist()
        if _LARGE <= math.prod(sizes) < 3e7:
            return Shape(tuple(sizes), place % 6 in (1, 3))


def check_close(actual: Any, expected: Any, terms: float = 1, epsilons: int = 8) -> None:
    """A sum of `terms` terms may cancel, which leaves its rounding as large as ever."""
    import torch

    size = max(expected.abs().max().item(), terms**0.5)
    allowed = (epsilons * torch.finfo(actual.dtype).eps + 1e-12) * size
    assert (actual - expected.double()).abs().max() <= allowed, "batch norm's result is wrong"


def _jax_step(*arrays: Any) -> Job:
    import jax

    axes = (0, *range(2, arrays[0].ndim))

    def normalise(x: Any, weight: Any, bias: Any) -> Any:
        mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        scale = weight.reshape(mean.shape) * jax.lax.rsqrt(var + 1e-5)
        return (x - mean) * scale + bias.reshape(mean.shape), (mean, var)

    @jax.jit
    def step(x: Any, dy: Any, weight: Any, bias: Any) -> Any:
        y, pullback, moments = jax.vjp(normalise, x, weight, bias, has_aux=True)
        return y, moments, pullback(dy)

    on_device = [jax.numpy.asarray(array) for array in arrays]
    return lambda: jax.block_until_ready(step(*on_device))


class _Setting:
    """One shape's tensors, and the same layer as ours, as PyTorch's and in float64."""

    def __init__(self, shape: Shape, fresh: bool, rng: np.random.Generator) -> None:
        import torch

        self.shape, self.fresh, dtype = shape, fresh, getattr(torch, shape.precision)
        generator = torch.Generator().manual_seed(int(rng.integers(1 << 31)))
        channels, rank = shape.sizes[1], len(shape.sizes)

        def normal(*sizes: int) -> Any:
            return torch.randn(sizes, generator=generator)

        def stored(values: Any) -> Any:
            axis = -1 if shape.channels_last else 1
            return values.to(dtype).movedim(1, axis).contiguous().movedim(axis, 1)

        # Each channel has a mean of its own, as a convolution's outputs do.
        x = normal(*shape.sizes) + 3 * normal(channels, *[1] * (rank - 2))
        self.x = stored(x).requires_grad_()
        self.dy = stored(normal(*shape.sizes))
        name, real = f"BatchNorm{max(rank - 2, 1)}d", torch.promote_types(dtype, torch.float32)
        self.ours = getattr(surekern.nn, name)(channels, dtype=real)
        self.ours.weight.data.copy_(normal(channels))
        self.theirs = getattr(torch.nn, name)(channels, dtype=real)
        self.theirs.load_state_dict(self.ours.state_dict())

    def step(self, layer: Any, call: Any = None, x: Any = None, dy: Any = None) -> tuple[Any, ...]:
        import torch

        x, dy = (self.x, self.dy) if x is None else (x, dy)
        y = layer(x) if call is None else call(layer, x)
        return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)

    def verify(self, call: Any, results: tuple[Any, ...]) -> None:
        exact, x = copy.deepcopy(self.theirs).double(), self.x.detach().double().requires_grad_()
        expected = self.step(exact, call and partial(call, like=results[0]), x, self.dy.double())
        for actual, right in zip(results, expected, strict=True):
            check_close(actual.detach(), right.detach(), x.numel() / right.numel())

    def training(
        self, target: Target, peers: dict[str, Job], ours: Any = None, theirs: Any = None
    ) -> Workload:
        # Forward reads one array and writes one, and backward reads two and writes one. With a
        # residual and a ReLU they move three more.
        copies = 4 if target is FUSED else 2.5
        return Workload(
            target,
            str(self.shape),
            self.fresh,
            partial(self.step, self.ours, ours),
            partial(self.verify, theirs),
            peers or {"PyTorch": partial(self.step, self.theirs, theirs)},
            lambda: copies * seconds_to_copy(self.x.nbytes),
        )

    def synchronised(self) -> Workload:
        layer = surekern.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(self.ours))
        return self.training(ALONE, {})._replace(ours=partial(self.step, layer))

    def rivals(self) -> dict[str, Job]:
        import torch

        torch.compiler.reset()
        compiled = torch.compile(self.theirs, dynamic=False)
        peers: dict[str, Job] = {"torch.compile": partial(self.step, compiled)}
        if self.shape.precision == "float32" and torch.backends.mkldnn.is_available():
            x, dy = self.x.detach().to_mkldnn().requires_grad_(), self.dy.to_mkldnn()
            peers["oneDNN"] = partial(self.step, self.theirs, None, x, dy)
        if self.shape.precision == "float32" and find_spec("jax"):
            tensors = self.x, self.dy, self.theirs.weight, self.theirs.bias
            peers["JAX"] = _jax_step(*(tensor.detach().numpy() for tensor in tensors))
        return peers

    def inference(self) -> Workload:
        ours, theirs = (
            copy.deepcopy(m).eval().requires_grad_(False) for m in (self.ours, self.theirs)
        )
        theirs.load_state_dict(ours.state_dict())
        x = self.x.detach()
        return Workload(
            INFERENCE,
            str(self.shape),
            self.fresh,
            lambda: ours(x),
            lambda y: check_close(y, copy.deepcopy(theirs).double()(x.double())),
            {"PyTorch": lambda: theirs(x)},
            lambda: seconds_to_copy(x.nbytes),
        )

    def on_arrays(self) -> Workload:
        from torch.nn.functional import batch_norm

        from surekern.core.tensors import to_array, to_tensor

        state = list(self.theirs.state_dict().values())[:4]
        tensor, (x, weight, bias, mean, var) = self.x.detach(), map(to_array, (self.x, *state))
        peer = partial(batch_norm, tensor, state[2], state[3], state[0], state[1], True)

        def verify(result: Any) -> None:
            wide = [each.double() for each in (tensor, *state)]
            check_close(
                to_tensor(result[0]), batch_norm(wide[0], None, None, wide[1], wide[2], True)
            )

        return Workload(
            ARRAYS,
            str(self.shape),
            self.fresh,
            lambda: surekern.batch_norm(x, weight, bias, running_mean=mean, running_var=var),
            verify,
            {"PyTorch": peer},
            lambda: seconds_to_copy(x.nbytes),
            output_bytes=x.nbytes + 56 * len(mean),
            allowed_bytes=_SMALL_CHANGE + 32 * len(mean) + x.nbytes // 16,
        )

    def gradients_on_arrays(self) -> Workload:
        import torch

        from surekern.core.tensors import to_array, to_tensor

        tensors = self.dy, self.x.detach(), self.theirs.weight.detach()
        dy, x, weight = map(to_array, tensors)
        saved = surekern.batch_norm(x, weight)[1]
        _, *moments = torch.native_batch_norm(*tensors[1:], None, None, None, True, 0.1, 1e-5)
        peer = partial(torch.ops.aten.native_batch_norm_backward.default, *tensors, None, None)

        def verify(found: Any) -> None:
            y = self.ours(self.x)
            self.verify(None, (y, *map(to_tensor, found[:3])))

        return Workload(
            GRADIENTS,
            str(self.shape),
            self.fresh,
            lambda: surekern.batch_norm_backward(dy, x, weight, saved),
            verify,
            {"PyTorch": partial(peer, *moments, True, 1e-5, [True] * 3)},
            lambda: 1.5 * seconds_to_copy(x.nbytes),
            output_bytes=x.nbytes + 2 * weight.nbytes,
            allowed_bytes=_SMALL_CHANGE + 48 * len(weight) + x.nbytes // 16,
        )

    def per_activation(self) -> Workload:
        from torch.nn.functional import batch_norm

        from surekern.core.tensors import to_array, to_tensor

        x = to_array(tensor := self.x.detach())
        rows = (tensor.movedim(1, -1) if self.shape.channels_last else tensor).flatten(1)
        peer = partial(batch_norm, running_mean=None, running_var=None, training=True)
        return Workload(
            PER_ACTIVATION,
            str(self.shape),
            self.fresh,
            lambda: surekern.batch_norm(x, spatial=False),
            lambda found: check_close(
                to_tensor(found[0]).flatten(1), peer(tensor.flatten(1).double())
            ),
            {"PyTorch": partial(peer, rows)},
            lambda: seconds_to_copy(x.nbytes),
        )

    def folding(self) -> Workload:
        """Fold into a layer whose weight is x, with its outputs along the channels."""
        from torch.nn.utils import fuse_linear_bn_weights

        from surekern.core.tensors import to_array, to_tensor

        matrix = self.x.detach().transpose(0, 1).flatten(1).contiguous()
        *affine, mean, var = state = list(self.theirs.state_dict().values())[:4]
        layer, weight, bias, *running = map(to_array, (matrix, *state))
        peer = partial(fuse_linear_bn_weights, matrix, None, mean, var, 1e-5, *affine)
        return Workload(
            FOLDING,
            str(self.shape),
            self.fresh,
            lambda: surekern.fold_batch_norm(
                layer, None, weight, bias, running_mean=running[0], running_var=running[1]
            ),
            lambda found: check_close(to_tensor(found[0]), peer()[0].double()),
            {"PyTorch": peer},
            lambda: seconds_to_copy(layer.nbytes),
        )

    def features(self) -> Iterator[Workload]:
        import torch

        residual, positions = self.dy.flip(0), self.x[0, 0].numel()
        lengths = torch.linspace(positions // 2 + 1, positions, len(self.x))
        mask = (torch.arange(positions) < lengths[:, None]).reshape(self.x[:, 0].shape)

        def unfused(layer: Any, x: Any, like: Any = None) -> Any:
            # A sum within rounding of 0 may fall on either side, so the check takes our side.
            y = layer(x).add_(residual)
            return y.relu_() if like is None else y * (like > 0)

        def gathered(layer: Any, x: Any, like: Any = None) -> Any:
            pixels = x.movedim(1, -1)
            state = layer.running_mean, layer.running_var, layer.weight, layer.bias
            y = torch.zeros_like(pixels)
            y[mask] = torch.nn.functional.batch_norm(pixels[mask], *state, True)
            return y.movedim(-1, 1)

        yield self.training(
            FUSED, {}, lambda f, x: f(x, residual=residual, activation="relu"), unfused
        )
        yield self.training(MASKED, {}, lambda f, x: f(x, mask), gathered)


def shapes(seed: int, fresh: int) -> list[tuple[Shape, bool]]:
    rng = np.random.default_rng(seed)
    return [(shape, False) for shape in _LISTED] + [(_fresh(rng, i), True) for i in range(fresh)]


def _target(shape: Shape) -> Target:
    if math.prod(shape.sizes) < _LARGE:
        return SMALL
    return LAST if shape.channels_last or len(shape.sizes) == 2 else FIRST


def workloads_for(shape: Shape, fresh: bool, rng: np.random.Generator) -> Iterator[Workload]:
    setting, target = _Setting(shape, fresh, rng), _target(shape)
    # Autograd alone can take the peer past 50 µs a pass.
    yield setting.training(target, {})._replace(tiny=True if target is SMALL else None)
    if target is FIRST:
        yield setting.training(RIVALS, setting.rivals())
    yield setting.inference()
    yield setting.on_arrays()


def workloads(seed: int, fresh: int) -> Iterator[Workload]:
    if not find_spec("torch"):
        return
    rng = np.random.default_rng(seed)
    for shape, is_fresh in shapes(seed, fresh):
        yield from workloads_for(shape, is_fresh, rng)
    for shape in _WITH_FEATURES:
        yield from _Setting(shape, False, rng).features()


def drawn(place: int, rng: np.random.Generator) -> Shape:
    while True:
        shape = drawn_shape(place, rng, (2, 3, 4, 4, 4, 5))
        # With fewer values in a channel, the gradient is mostly rounding.
        if math.prod(shape.sizes) >= 4 * shape.sizes[1]:
            return shape


def swept(shape: Shape, rng: np.random.Generator) -> Iterator[Workload]:
    """The compilers are left out, as they would compile for each shape."""
    if not find_spec("torch"):
        return
    setting = _Setting(shape, True, rng)
    yield setting.training(_target(shape), {})
    yield setting.synchronised()
    yield setting.inference()
    yield setting.on_arrays()
    yield setting.gradients_on_arrays()
    yield from setting.features()
    yield setting.folding()
    if shape.sizes[0] >= 4:
        yield setting.per_activation()
