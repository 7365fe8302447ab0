"""Turning a caller's arrays into those that the kernels take."""

import math
from typing import Any

import numpy as np

from surekern.core.arrays import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    as_array,
    dense,
    dense_layouts,
    float_array,
    is_float,
    layout_of,
    memory_axes,
    require_shape,
    rounded,
)
from surekern.core.numbers import Array, DType
from surekern.ops.batch_norm.checks import warn_of_overflow
from surekern.ops.destinations import require_writable


def main_array(x: Any) -> tuple[Array, str]:
    """Return x, copied only if it is in neither layout, and its layout."""
    x = float_array("x", x)
    if not 2 <= x.ndim <= 5:
        raise ValueError(f"x must have shape (N, C, ...) and rank 2 to 5, got {x.shape}")
    if x.flags.c_contiguous:
        return x, CHANNELS_FIRST
    if CHANNELS_LAST in dense_layouts(x.shape, x.strides, x.dtype):
        return x, CHANNELS_LAST
    x = dense(x, layout_of(x))
    return x, layout_of(x)


def in_layout(array: Array, layout: str) -> Array:
    if layout in dense_layouts(array.shape, array.strides, array.dtype):
        return array
    return dense(array, layout)


def like_x(name: str, value: Any, x: Array, layout: str) -> Array:
    array = float_array(name, value)
    if array.shape != x.shape:
        raise ValueError(f"{name} must have x's shape, {x.shape}, got {array.shape}")
    if array.dtype != x.dtype:
        raise TypeError(f"{name} must have x's type, {x.dtype}, got {array.dtype}")
    return array if array.strides == x.strides else in_layout(array, layout)


def by_activation(array: Array, layout: str) -> Array:
    """View (N, C, ...) as (N, activations), in the order in which x's memory has them."""
    ordered = array.transpose(memory_axes(array.ndim, layout))
    return ordered.reshape(len(array), math.prod(array.shape[1:]))


def as_samples(rows: Array, sample: tuple[int, ...], layout: str) -> Array:
    """Undo `by_activation`, for samples of this shape."""
    if layout == CHANNELS_LAST:
        axes = 0, len(sample), *range(1, len(sample))
        return rows.reshape(len(rows), *sample[1:], sample[0]).transpose(axes)
    return rows.reshape(len(rows), *sample)


def per_statistic(name: str, value: Any, shape: tuple[int, ...], real: DType, layout: str) -> Array:
    """Return a flat, contiguous array of the computing type: the same one, if it is such."""
    if type(value) is not np.ndarray or value.dtype is not real:
        value = rounded(float_array(name, value), real)
    require_shape(name, value, shape)
    return np.ascontiguousarray(value if len(shape) == 1 else by_activation(value[None], layout)[0])


def boolean_mask(mask: Any) -> Array:
    """Return a C-contiguous copy, which later changes to the caller's mask cannot reach."""
    mask = as_array("mask", mask)
    if mask.dtype.kind not in "biu" and not is_float(mask.dtype):
        raise TypeError(f"mask must be bool, integer or float, got {mask.dtype}")
    on = mask.astype(bool, order="C")
    if mask.dtype.kind != "b" and (on != mask).any():
        raise ValueError("mask must hold only 0 and 1")
    return on


def check_running(name: str, array: Any, others: tuple[tuple[str, Any], ...]) -> None:
    """Check an array that will be updated in place."""
    require_writable(name, array)
    for other_name, other in others:
        if other is array or (
            isinstance(other, np.ndarray)
            # Arrays that own their memory are apart.
            and (other.base is not None or array.base is not None)
            and np.shares_memory(array, other)
        ):
            raise ValueError(f"{name} is updated in place, but shares memory with {other_name}")


@np.errstate(all="ignore")
def write_back(running: tuple[Array, Array], updated: tuple[Array, Array], layout: str) -> None:
    """Copy the kernel's running values to the caller's arrays, of another type or order.

    A channel keeps its running values if a half type cannot hold the new ones.
    """
    new = [
        as_samples(a[None], running[0].shape, layout)[0] if running[0].ndim > 1 else a
        for a in updated
    ]
    pairs = list(zip(running, new, strict=True))
    mean_lost, spread_lost = (np.isfinite(b) & np.isinf(b.astype(a.dtype)) for a, b in pairs)
    lost = mean_lost | spread_lost
    for old, values in pairs:
        old[~lost] = values[~lost]
    if lost.any():
        warn_of_overflow()
