"""Checks on what fully connected's functions and layers are given."""

import math
from typing import Any

import numpy as np

from surekern.core.arrays import as_array, float_array, require_shape, rounded
from surekern.core.numbers import Array, DType
from surekern.core.scalars import one_of, whole_number
from surekern.ops.destinations import require_writable

LAYOUTS = "out_in", "in_out", "interleaved"
ACTIVATIONS = None, "relu", "relu6", "gelu"
INTERLEAVED_BYTES = 16


def floats_of(name: str, value: Any, dtype: DType) -> Array:
    """Return an array that has a float type already, or a list in that type."""
    array = float_array(name, value)
    if array.dtype == dtype:
        return array
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must have the weights' type, {dtype}, got {array.dtype}")
    return rounded(array, dtype)


def integers_within(name: str, value: Any, dtype: DType) -> Array:
    """Return integers of any type as `dtype`, which must hold them."""
    array, info = as_array(name, value), np.iinfo(dtype)
    if array.dtype == dtype or not array.size:
        return array if array.size else np.empty(array.shape, dtype)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    # Copying first refuses a huge array of zero strides, which would take hours to search.
    converted = array.astype(dtype)
    if array.min() < info.min or array.max() > info.max:
        raise ValueError(f"{name} must lie from {info.min} to {info.max}, as {dtype} does")
    return converted


def integers_of(name: str, value: Any, dtype: DType) -> Array:
    """Return an array that has an integer type already, or a list in that type."""
    if not isinstance(value, list | tuple) and (found := as_array(name, value).dtype) != dtype:
        raise TypeError(f"{name} must have type {dtype}, got {found}")
    return integers_within(name, value, dtype)


def _require_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"weights must have two axes, got shape {shape}")


def interleave(weights: Any) -> Array:
    """Return (N, K) weights in the "interleaved" layout: P[n // L, k·L + n % L] = W[n, k].

    L items take 16 bytes, and the last row is filled with zeros.
    """
    weights = as_array("weights", weights)
    _require_matrix(weights.shape)
    if weights.itemsize not in (1, 2, 4, 8) or weights.dtype.kind not in "iufV":
        raise TypeError(f"weights must hold floats or integers, got {weights.dtype}")
    (n, k), run = weights.shape, INTERLEAVED_BYTES // weights.itemsize
    rows = -(-n // run)
    runs = np.zeros((rows, k, run), weights.dtype)
    # A few rows at a time, in the cache. NumPy is slow to go along so short a last axis.
    for first in range(0, rows if k else 0, step := 1 + (1 << 13) // (k or 1)):
        for lane in range(run):
            part = weights[first * run + lane : (first + step) * run : run]
            runs[first : first + len(part), :, lane] = part
    return runs.reshape(rows, k * run)


def weights_sizes(
    shape: tuple[int, ...], itemsize: int, layout: str, out_features: int | None
) -> tuple[int, int]:
    """Check the shape of weights in a layout, and return N and K."""
    _require_matrix(shape)
    given = None if out_features is None else whole_number("out_features", out_features, 0)
    n, k = shape[::-1] if one_of("layout", layout, LAYOUTS) == "in_out" else shape
    if layout == "interleaved":
        if given is None:
            raise ValueError('out_features must be given with layout="interleaved"')
        run = INTERLEAVED_BYTES // itemsize
        if n != -(-given // run) or k % run:
            raise ValueError(
                f"weights must have shape ({-(-given // run)}, {run}·K) when interleaved, for "
                f"out_features={given} and items of {itemsize} bytes, got {shape}"
            )
        return given, k // run
    if given not in (None, n):
        raise ValueError(f"out_features must be the weights' {n}, got {given}")
    return n, k


def weights_matrix(weights: Array, layout: str, out_features: int | None) -> Array:
    """Return weights as (N, K), contiguous in either order, and copied only if need be."""
    n, k = weights_sizes(weights.shape, weights.itemsize, layout, out_features)
    if layout == "in_out":
        weights = weights.T
    elif layout == "interleaved":
        rows, run = len(weights), INTERLEAVED_BYTES // weights.itemsize
        weights = weights.reshape(rows, k, run).swapaxes(1, 2).reshape(rows * run, k)[:n]
    return weights if weights.flags.forc else np.ascontiguousarray(weights)


def per_output(name: str, array: Array, n: int) -> Array:
    """Return a private, contiguous copy of an (N,) array."""
    require_shape(name, array, (n,))
    return array.copy()


def float_bias(bias: Any, n: int, dtype: DType) -> Array | None:
    return (
        None if bias is None else per_output("bias", rounded(float_array("bias", bias), dtype), n)
    )


def batch_shape(shape: tuple[int, ...], input_axes: Any, k: int) -> tuple[int, ...]:
    """Return the axes of x that come before its K inputs."""
    axes = whole_number("input_axes", input_axes, 1)
    if len(shape) < axes or math.prod(shape[-axes:]) != k:
        last = "its last axis" if axes == 1 else f"its last {axes} axes (input_axes)"
        raise ValueError(f"x must have {k} inputs in {last}, got shape {shape}")
    return shape[:-axes]


def kernel_can_fill(out: Any, shape: tuple[int, ...], dtype: DType, *read: Array | None) -> bool:
    """Check `out`, and say whether it is contiguous and apart from the arrays that are read."""
    if type(out) is not np.ndarray or not out.flags.carray:
        require_writable("out", out)
    if out.dtype != dtype and out.dtype.newbyteorder() != dtype:
        raise TypeError(f"out must have type {dtype}, got {out.dtype}")
    require_shape("out", out, shape)
    for array in read:
        if array is not None and np.may_share_memory(out, array):
            return False
    return type(out) is np.ndarray and out.flags.c_contiguous and out.dtype.isnative
