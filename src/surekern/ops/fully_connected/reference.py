"""Fully connected in plain NumPy: floats in float64, and integers in int64."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Stage: TypeAlias = tuple[int, int, int, int, str | None]

_erfc = np.vectorize(math.erfc, otypes=[float])


def _rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1]).astype(np.float64)


def _finished(sums: Array, bias: Array | None, activation: str | None) -> Array:
    y = sums if bias is None else sums + bias.astype(np.float64)
    if activation == "gelu":
        return y * _erfc(-y / math.sqrt(2)) / 2
    return y if activation is None else np.clip(y, 0, 6 if activation == "relu6" else np.inf)


@np.errstate(all="ignore")
def fully_connected(
    x: Array, weights: Array, bias: Array | None, activation: str | None, *, out: tuple[Array]
) -> None:
    out[0][...] = _finished(x.astype(np.float64) @ weights.T.astype(np.float64), bias, activation)


fully_connected_packed = fully_connected


@np.errstate(all="ignore")
def fully_connected_backward(
    dy: Array, x: Array, weights: Array, *, out: tuple[Array | None, ...]
) -> None:
    d_x, d_weights, d_bias = out
    if d_x is not None:
        d_x[...] = dy.astype(np.float64) @ weights.astype(np.float64)
    if d_weights is not None:
        d_weights[...] = _rows(dy).T @ _rows(x)
    if d_bias is not None:
        d_bias[...] = _rows(dy).sum(0)


@np.errstate(all="ignore")
def fully_connected_int8(
    x: Array,
    weights: Array,
    scales: Array,
    bias: Array | None,
    activation: str | None,
    *,
    out: tuple[Array],
) -> None:
    # Which step a value falls on is decided in float32.
    x = x.astype(np.float32)
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    extent, tiny = high.astype(np.float64) - low, np.finfo(np.float32).tiny
    scale = np.where(extent < tiny, tiny, extent / 255)
    # The inverse of a subnormal scale would overflow.
    factor = np.where(scale < tiny, 256, 1).astype(np.float32)
    inverse = (1 / (scale * factor)).astype(np.float32)
    steps = np.minimum(np.rint(x * factor * inverse), 255 + np.rint(low * factor * inverse))
    sums = steps.astype(np.float64) @ weights.T.astype(np.float64)
    out[0][...] = _finished(sums * scales * scale, bias, activation)


def _gemmlowp(acc: Array, multipliers: Array) -> Array:
    fraction, exponent = np.frexp(multipliers.astype(np.float64))
    m = np.rint(fraction * 2.0**31).astype(np.int64)
    acc = np.clip(acc * 2.0 ** np.maximum(exponent, 0), -(2**31), 2**31 - 1).astype(np.int64)
    v = (acc * m + 2**30) >> 31
    return np.sign(v) * np.floor(np.abs(v) * 2.0 ** np.minimum(exponent, 0) + 0.5)


@np.errstate(all="ignore")
def fully_connected_quantized(
    x: Array,
    weights: Array,
    zero_points: Array,
    bias: Array,
    multipliers: Array,
    stage: Stage,
    *,
    out: tuple[Array],
) -> None:
    x_zero, y_zero, low, high, rounding = stage
    # Below 2^53, float64 holds these sums exactly.
    acc = (x.astype(np.float64) - x_zero) @ (weights.T.astype(np.float64) - zero_points) + bias
    if rounding == "nearest_even":
        acc = np.rint(acc.astype(np.float32) * multipliers.astype(np.float32))
    elif rounding == "gemmlowp":
        acc = _gemmlowp(acc, multipliers)
    out[0][...] = np.clip(acc + y_zero, low, high)


def fully_connected_fixed_point(
    x: Array,
    weights: Array,
    bias: Array,
    fractional_bits: int,
    low: int,
    high: int,
    *,
    out: tuple[Array],
) -> None:
    def saturated(values: Array, bits: int) -> Array:
        return np.clip(values, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    bits, acc = 8 * x.itemsize, np.zeros(out[0].shape, np.int64)
    for k in range(x.shape[-1]):
        products = x[..., k, None].astype(np.int64) * weights[:, k]
        term = (products + 2 ** (fractional_bits - 1)) >> fractional_bits
        acc = saturated(acc + term, 2 * bits)
    out[0][...] = np.clip(saturated(acc, bits) + bias, low, high)
