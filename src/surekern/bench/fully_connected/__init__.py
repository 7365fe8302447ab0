"""Fully connected beside NumPy, PyTorch, oneDNN, ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import surekern
from surekern.bench.fully_connected import peers
from surekern.bench.fully_connected.limit import byte_products_per_second
from surekern.bench.fully_connected.peers import Peer, for_each
from surekern.bench.limits import multiply_adds_per_second
from surekern.bench.shapes import GROWTH, drawn_sizes, each_grown, named, precision_at
from surekern.bench.workload import Job, Target, Workload
from surekern.core.numbers import COMPUTED_IN, FLOAT32, Array, dtype_named
from surekern.ops.fully_connected import reference
from surekern.ops.fully_connected.checks import LAYOUTS

PACKED = {
    "float32": Target("FullyConnected, float32", 1.25, 0.95, 3),
    "float64": Target("FullyConnected, float64", None, None, 3),
    "float16": Target("FullyConnected, float16", 4, 0.95, 3),
    "bfloat16": Target("FullyConnected, bfloat16", 1.2, 0.95, 3),
}
DYNAMIC = Target("Int8FullyConnected", 1.3, 0.95, 3)
STATIC = Target("QuantizedFullyConnected", 1.3, 0.95, 3)
FIXED_POINT = Target("FixedPointFullyConnected", None, 30, 3)
UNPACKED = Target("fully_connected", None, None, 3)
BACKWARD = Target("fully_connected_backward", None, None, 3)
MODULE = Target("nn.Linear, forward and backward", 1.5, 0.95, 15, passes=2)
FROZEN = [Target(f"a frozen Linear, {kind}", None, None, 15) for kind in ("float", "int8")]

# Several times the last-level cache that one core commonly has.
_COLD_BYTES = 128 << 20
_CHECKED_ROWS = 3


class _Shape(NamedTuple):
    m: int
    k: int
    n: int
    fresh: bool = False
    cold: bool = False
    """Enough layers take turns that each one's weights come from memory."""
    precision: str = "float32"
    layout: str = "out_in"
    """These two are for the calls that take either."""

    def __str__(self) -> str:
        return named(f"{self[:3]}{' cold' * self.cold}", self.precision)


_MAIN = [
    _Shape(8, 256, 256),
    *[_Shape(m, 768, 3072) for m in (1, 12, 126)],
    _Shape(1020, 1024, 1024),
]
_OTHERS = [_Shape(1, 16, 10), _Shape(2048, 768, 768), _Shape(512, 1024, 3), _Shape(6, 11565, 2123)]
_COLD = [_Shape(m, 768, 3072, cold=True) for m in (1, 12, 32)]


def _fresh(rng: np.random.Generator) -> _Shape:
    while True:
        m, k, n = np.exp(rng.uniform(np.log([1, 32, 8]), np.log([2049, 4097, 4097]))).astype(int)
        if 1e6 < (m + 8) * k * n < 2e9:
            return _Shape(int(m), int(k), int(n), fresh=True)


def _floats(shape: _Shape, dtype: Any, weight_bytes: int = 4) -> tuple[Array, list[Array], Array]:
    rng, (m, k, n, _, cold) = np.random.default_rng(0), shape[:5]
    x, weights, bias = (rng.standard_normal(each, FLOAT32) for each in ((m, k), (n, k), n))
    layers = range(_COLD_BYTES // (n * k * weight_bytes) if cold else 1)
    return x.astype(dtype), [np.roll(weights, i).astype(dtype) for i in layers], bias.astype(dtype)


def _near_product(x: Array, weights: Array, bias: Any, unit: float) -> Callable[[Any], None]:
    """Return a check of the last rows, to within `unit` times the size of their terms."""
    rows, matrix = x[-_CHECKED_ROWS:].astype(np.float64), weights.T.astype(np.float64)
    expected, bound = rows @ matrix + bias, unit * (np.abs(rows) @ np.abs(matrix) + np.abs(bias))
    # float16's subnormals are this far apart.
    bound += 2**-24

    def verify(y: Array) -> None:
        error = np.abs(y[-_CHECKED_ROWS:].astype(np.float64) - expected)
        assert (error <= bound).all(), "fully connected's result is wrong"

    return verify


def _unit(x: Array) -> float:
    return 1e-5 if x.itemsize > 2 else 2**-8


def _unpacked_peers(x: Array) -> dict[str, Peer]:
    """NumPy has no quick product of half types."""
    return peers.UNPACKED if x.itemsize > 2 else peers.PYTORCH


def _jobs(sides: dict[str, Peer], *operands: Any) -> dict[str, Job]:
    return {name: peer(*operands) for name, peer in sides.items()}


def _byte_sides(sides: dict[str, Peer], *operands: Any) -> dict[str, Any]:
    """Peers whose sums saturate on this CPU are shown, and not held against us."""
    wrong = {f"{name}, saturating": peer for name, peer in sides.items() if peers.saturates(peer)}
    exact = {name: peer for name, peer in sides.items() if not peers.saturates(peer)}
    return {"peers": _jobs(exact, *operands), "beside": _jobs(wrong, *operands)}


def _workload(
    target: Target, shape: _Shape, ours: Job, verify: Any, work: int, **fields: Any
) -> Workload:
    """`work` is how many products of this shape `ours` computes."""
    rate = (
        byte_products_per_second
        if target in (DYNAMIC, STATIC, FROZEN[1])
        else multiply_adds_per_second
    )
    terms = work * shape.m * shape.k * shape.n * (2 if shape.precision == "float64" else 1)
    limit = (lambda: terms / rate()) if work else None
    # A layer chooses its kernel when it is made.
    usual: dict[str, Any] = {
        "limit_seconds": limit,
        "forcible": target in (UNPACKED, BACKWARD, MODULE),
    }
    return Workload(target, str(shape), shape.fresh, ours, verify, **usual | fields)


def _packed(shape: _Shape, precision: str = "float32") -> Workload:
    x, weights, bias = _floats(shape, dtype_named(precision))
    ours = for_each([surekern.FullyConnected(w, bias) for w in weights], x)
    verify = _near_product(x, weights[0], bias, _unit(x))
    sides = _jobs(peers.FLOAT32 if precision == "float32" else _unpacked_peers(x), x, weights, bias)
    return _workload(PACKED[precision], shape, ours, verify, len(weights), peers=sides)


def _in_layout(weights: Array, layout: str) -> Array:
    if layout == "interleaved":
        return surekern.interleave(weights)
    return weights.T.copy() if layout == "in_out" else weights


def _unpacked(shape: _Shape) -> Workload:
    x, (weights,), bias = operands = _floats(shape, dtype_named(shape.precision))
    verify, sides = _near_product(x, weights, bias, _unit(x)), _jobs(_unpacked_peers(x), *operands)
    stored, bias = _in_layout(weights, shape.layout), bias.astype(COMPUTED_IN[x.dtype])
    ours = partial(surekern.fully_connected, x, stored, bias)
    if shape.layout != "out_in":
        ours = partial(ours, layout=shape.layout, out_features=shape.n)
    workload = _workload(UNPACKED, shape, ours, verify, 1, peers=sides)
    return workload._replace(shape=f"{shape} {shape.layout}".removesuffix(" out_in"))


def _backward(shape: _Shape) -> Workload:
    x, (weights,), _ = _floats(shape, dtype_named(shape.precision))
    dy = np.random.default_rng(0).standard_normal((shape.m, shape.n), FLOAT32).astype(x.dtype)
    sides: dict[str, Job] = {}
    if x.itemsize > 2:
        sides["NumPy"] = lambda: (dy @ weights, dy.T @ x, dy.sum(0))
    if peers.PYTORCH:
        from surekern.core.tensors import to_tensor

        g, rows, matrix = map(to_tensor, (dy, x, weights))
        sides["PyTorch"] = lambda: (g @ matrix, g.T @ rows, g.sum(0))
    ours, verify = surekern.fully_connected_backward, _near_product(dy, weights.T, 0, _unit(x))
    return _workload(
        BACKWARD, shape, partial(ours, dy, x, weights), lambda d: verify(d.x), 2, peers=sides
    )


def _dynamic(shape: _Shape) -> Workload:
    x, weights, bias = operands = _floats(shape, FLOAT32, weight_bytes=1)
    ours = for_each([surekern.Int8FullyConnected(w, bias) for w in weights], x)
    verify = _near_product(x, weights[0], bias, 0.1 / np.sqrt(shape.k))
    return _workload(
        DYNAMIC, shape, ours, verify, len(weights), **_byte_sides(peers.DYNAMIC, *operands)
    )


def _equals_reference(make: Callable[[], Any], x: Array) -> Callable[[Any], None]:
    def verify(y: Array) -> None:
        with surekern.force_kernel("reference"):
            expected = make()(x[-_CHECKED_ROWS:])
        assert np.array_equal(y[-_CHECKED_ROWS:], expected), "fully connected's result is wrong"

    return verify


def _static(shape: _Shape) -> Workload:
    rng, (sx, sw, sy) = np.random.default_rng(0), peers.STATIC_SCALES
    x = rng.integers(0, 256, (shape.m, shape.k), np.uint8)
    weights = rng.integers(-128, 128, (shape.n, shape.k), np.int8)

    def make() -> Any:
        return surekern.QuantizedFullyConnected(
            weights,
            input_q=surekern.Quantization(sx, 128, np.uint8),
            weights_q=surekern.Quantization(sw, 0, np.int8),
            output_q=surekern.Quantization(sy, 128, np.uint8),
        )

    sides = _byte_sides(peers.STATIC, x, [weights], None)
    return _workload(STATIC, shape, for_each([make()], x), _equals_reference(make, x), 1, **sides)


def _fixed_point(shape: _Shape, dtype: Any, bits: int) -> Workload:
    floats, (real_weights,), real_bias = _floats(shape, FLOAT32)
    x, weights, bias = (
        surekern.to_fixed_point(each / 4, bits, dtype) for each in (floats, real_weights, real_bias)
    )

    def make() -> Any:
        return surekern.FixedPointFullyConnected(weights, bias, fractional_bits=bits)

    def in_numpy() -> Array:
        y, info = np.empty((shape.m, shape.n), dtype), np.iinfo(dtype)
        reference.fully_connected_fixed_point(x, weights, bias, bits, info.min, info.max, out=(y,))
        return y

    ours, verify = for_each([make()], x), _equals_reference(make, x)
    workload = _workload(FIXED_POINT, shape, ours, verify, 0, peers={"NumPy": in_numpy})
    return workload._replace(shape=f"{shape} QS{8 * x.itemsize}")


def _module(shape: _Shape) -> Workload:
    import torch

    from surekern.core.tensors import to_array, to_tensor

    x, (weights,), _ = _floats(shape, dtype_named(shape.precision))
    rows = to_tensor(x).requires_grad_()
    dy = torch.randn(shape.m, shape.n, dtype=rows.dtype)

    def step(kind: Any) -> Job:
        layer = kind(shape.k, shape.n, dtype=rows.dtype)
        layer.weight.data = to_tensor(weights).clone()
        leaves = rows, layer.weight, layer.bias
        return lambda: torch.autograd.grad(layer(rows), leaves, dy)

    def verify(gradients: Any) -> None:
        _near_product(to_array(dy), weights.T, 0, _unit(x))(to_array(gradients[0]))
        _near_product(to_array(dy).T, x.T, 0, _unit(x))(to_array(gradients[1]))

    sides = {"PyTorch": step(torch.nn.Linear)}
    return _workload(MODULE, shape, step(surekern.nn.Linear), verify, 3, peers=sides)


def _frozen(shape: _Shape, int8: bool) -> Workload:
    import torch

    from surekern.core.tensors import to_array, to_tensor

    x, (weights,), bias = _floats(shape, dtype_named(shape.precision))
    rows, model = to_tensor(x), torch.nn.Sequential(layer := torch.nn.Linear(shape.k, shape.n))
    layer.weight.data, layer.bias.data = to_tensor(weights), to_tensor(bias)
    ours = surekern.nn.freeze(model.requires_grad_(False).eval(), int8=int8)
    near = _near_product(x, weights, bias, 0.1 / np.sqrt(shape.k) if int8 else _unit(x))
    sides: dict[str, Job] = {
        "PyTorch": partial(peers.quantized_model(model) if int8 else model, rows)
    }
    return _workload(
        FROZEN[int8], shape, partial(ours, rows), lambda y: near(to_array(y)), 1, peers=sides
    )


def workloads(seed: int, fresh: int) -> Iterator[Workload]:
    rng = np.random.default_rng(seed)
    drawn = [_fresh(rng) for _ in range(fresh)]
    warm, few = _MAIN + _OTHERS + drawn, _MAIN[:4] + drawn[: fresh // 3]
    yield from map(_packed, warm + _COLD)
    yield from map(_dynamic, warm + _COLD)
    yield from map(_static, _MAIN + few[4:])
    yield from map(_unpacked, _MAIN + _OTHERS[:1] + few[4:])
    for shape in [each for each in few if each.m * each.k * each.n < 5e7]:
        yield _fixed_point(shape, np.int8, 5)
        yield _fixed_point(shape, np.int16, 11)
    if peers.PYTORCH:
        for precision in "float16", "bfloat16":
            yield from (_packed(shape, precision) for shape in few)
        yield from map(_module, warm)


def drawn(place: int, rng: np.random.Generator) -> _Shape:
    """Draw up to ten times the work of (128, 768, 3072), and less where the peers are slow."""
    precision, layout = precision_at(place), LAYOUTS[place % 3]
    m, k, n = drawn_sizes(rng, (8192, 8192, 8192), (1e3, 3e7 if "16" in precision else 3e9))
    return _Shape(m, k, n, True, False, precision, layout)


def swept(shape: _Shape, rng: np.random.Generator) -> Iterator[Workload]:
    yield _packed(shape, shape.precision)
    yield _unpacked(shape)
    yield _backward(shape)
    if peers.PYTORCH:
        yield _module(shape)
        yield _frozen(shape, False)
    if peers.PYTORCH and shape.precision == "float32":
        yield _frozen(shape, True)
    if shape.precision == "float32":
        yield _dynamic(shape)
        yield _static(shape)
        if shape.m * shape.k * shape.n < 2e7:
            yield _fixed_point(shape, *((np.int8, 5) if shape.n % 2 else (np.int16, 11)))


def growth() -> Iterator[tuple[_Shape, list[tuple[_Shape, float]]]]:
    # A smaller tensor would be in PyTorch's memory, which tracemalloc does not see.
    small = _Shape(240, 500, 600)
    yield small, [(_Shape(m, k, n), GROWTH) for m, k, n in each_grown(small[:3])]
