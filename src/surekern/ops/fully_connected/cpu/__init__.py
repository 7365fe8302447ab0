"""Fully connected's CPU kernels. Each picks a format and its blocking, and calls the driver."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from surekern.core.numbers import FLOAT32, Array, DType
from surekern.cpu.arithmetic import BYTES
from surekern.ops.fully_connected import Packed
from surekern.ops.fully_connected.cpu import floats, integers
from surekern.ops.fully_connected.cpu.driver import Sizes
from surekern.ops.fully_connected.cpu.floats import ACTIVATIONS
from surekern.ops.fully_connected.cpu.strips import (
    aligned_zeros,
    from_strips,
    in_strips,
    runner,
    strip_sizes,
)
from surekern.ops.fully_connected.cpu.unpacked import dotted, few_outputs
from surekern.ops.fully_connected.cpu.unpacked import fully_connected as fully_connected
from surekern.ops.fully_connected.cpu.unpacked import (
    fully_connected_backward as fully_connected_backward,
)

_MAX_FLOAT32 = float(np.finfo(FLOAT32).max)


def _packing(pack: Callable[..., Packed]) -> Callable[..., None]:
    """Make the kernel that packs at each call, with `pack` for the layers that do it once."""

    def function(x: Array, *arguments: Any, out: tuple[Array]) -> None:
        pack(x.dtype, *arguments).run(x, *out)

    function.pack = pack  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = pack.__name__
    return function


def _with_any_activation(
    product: tuple[Any, Any, Sizes],
    operands: tuple[Any, ...],
    activation: str | None,
    unpack: Callable[[], Array],
) -> Packed:
    runs = {name: runner(*product, (*operands, number)) for name, number in ACTIVATIONS.items()}
    return Packed(runs[activation], unpack, runs)


@_packing
def fully_connected_packed(
    stored: DType, weights: Array, bias: Array | None, activation: str | None
) -> Packed:
    n, k = weights.shape
    if few_outputs(stored, n, k):
        products, arithmetic, sizes = dotted(stored, n, k)
        packed = aligned_zeros(weights.shape, stored)
        packed[...], unpack = weights, packed.copy
    else:
        form, products = floats.packed(stored)
        arithmetic = form.arithmetic
        sizes = strip_sizes(arithmetic, form.tile, n, k)
        packed = in_strips(weights, arithmetic, sizes)
        unpack = partial(from_strips, packed, sizes)
    operands = packed, bias
    return _with_any_activation((products, arithmetic, sizes), operands, activation, unpack)


def _padded(rows: Any, dtype: type) -> Array:
    table: Array = np.asarray(rows).astype(dtype)
    return np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, integers.NR)]).copy("C")


@_packing
def fully_connected_int8(
    stored: DType, weights: Array, scales: Array, bias: Array | None, activation: str | None
) -> Packed:
    sizes = strip_sizes(BYTES, integers.INT8.tile, *weights.shape)
    starts = range(0, max(sizes.k, 1), sizes.kc)
    sums = [weights[:, k : k + sizes.kc].sum(1, np.int32) for k in starts]
    operands = (
        packed := in_strips(weights, BYTES, sizes),
        _padded(sums, np.int32),
        _padded(scales, np.float32),
        _padded(np.zeros(sizes.n) if bias is None else bias, np.float32),
        float(np.abs(scales).max(initial=0)) * 128 * 256 * sizes.k > _MAX_FLOAT32,
    )
    product, unpack = (integers.int8_product, BYTES, sizes), partial(from_strips, packed, sizes)
    return _with_any_activation(product, operands, activation, unpack)


@_packing
def fully_connected_quantized(
    stored: DType,
    weights: Array,
    zero_points: Array,
    bias: Array,
    multipliers: Array,
    stage: tuple[int, int, int, int, str | None],
) -> Packed:
    x_zero, *output, rounding = stage
    kind, (n, k) = weights.dtype, weights.shape
    flip, drop = 128 * (stored == np.int8), np.uint8(128 * (kind == np.uint8))
    signed, zeros = (weights.view(np.uint8) ^ drop).view(np.int8), zero_points - np.int64(drop)
    constants = bias - (x_zero + flip - integers.OFFSET) * (signed.sum(1, np.int64) - k * zeros)
    fractions, exponents = np.frexp(multipliers.astype(np.float64))
    bits = fractions * 2.0**31 if rounding == "gemmlowp" else multipliers.view(np.int32)
    # Past these shifts, every result has saturated or is 0.
    rows = constants, zeros, bits.astype(np.int64), np.clip(exponents, -33, 31)
    sizes = strip_sizes(BYTES, integers.QUANTIZED.tile, n, k)
    packed, table = in_strips(signed, BYTES, sizes), _padded(rows, np.int32)
    layer = integers.QuantizedLayer(packed, table, flip, integers.ROUNDINGS[rounding], *output)
    product = integers.quantized_product[FLOAT32]

    def with_both_outputs(*arguments: Any) -> int:
        x, y, _ = arguments[-1]
        operands = (x, y, layer, None) if rounding else (x, None, layer, y)
        return product(*arguments[:-1], operands)

    return Packed(
        runner({stored: with_both_outputs}, BYTES, sizes, layer),
        lambda: (from_strips(packed, sizes).view(np.uint8) ^ drop).view(kind),
    )


@_packing
def fully_connected_fixed_point(stored: DType, weights: Array, bias: Array, *stage: int) -> Packed:
    form, products = integers.fixed_point_format(stored)
    sizes = strip_sizes(form.arithmetic, form.tile, len(weights), weights.shape[1], whole=True)
    packed = in_strips(weights, form.arithmetic, sizes)
    run = runner(
        products, form.arithmetic, sizes, (packed, np.pad(bias, (0, form.tile.nr)), *stage)
    )
    return Packed(run, partial(from_strips, packed, sizes))
