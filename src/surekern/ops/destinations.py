"""Checks on an array that a caller gives an operator to write to."""

from typing import Any

import numpy as np

from surekern.core.arrays import dense_layouts, require_shape
from surekern.core.numbers import Array


def require_writable(name: str, array: Any) -> None:
    if not isinstance(array, np.ndarray) or hasattr(array, "fill_value"):
        raise TypeError(f"{name} must be a plain NumPy array, got {type(array).__name__}")
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    if not array.flags.forc and _overlaps_itself(array):
        raise ValueError(f"{name} has elements that share memory")


def check_destination(name: str, array: Any, x: Array) -> None:
    """Check an array that is to hold a result of x's shape and type."""
    require_writable(name, array)
    if array.dtype != x.dtype and array.dtype.newbyteorder() != x.dtype:
        raise TypeError(f"{name} must have x's type, {x.dtype}, got {array.dtype}")
    require_shape(name, array, x.shape)


def _overlaps_itself(array: Array) -> bool:
    """Say whether some axis of a strided array steps within the reach of the finer axes."""
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False


def kernel_can_write(
    out: Array, layout: str, replaced: tuple[Array | None, ...], kept: tuple[Array | None, ...]
) -> bool:
    """Say whether `out` is dense, is apart from `kept`, and is each of `replaced` or is apart."""
    if layout not in dense_layouts(out.shape, out.strides, out.dtype) or not out.dtype.isnative:
        return False
    for other in kept:
        if other is not None and np.may_share_memory(out, other):
            return False
    for other in replaced:
        if other is None or other is out or not np.may_share_memory(out, other):
            continue
        if out.ctypes.data != other.ctypes.data:
            return False
    return True
