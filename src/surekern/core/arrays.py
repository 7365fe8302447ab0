"""Taking arrays from users, and making arrays for them."""

import math
import sys
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from surekern.core.numbers import INT64, PRECISIONS, Array, DType, name_of
from surekern.core.recycling import recycled

CHANNELS_FIRST, CHANNELS_LAST, ANY_LAYOUT = LAYOUTS = "channels_first", "channels_last", "any"

RECYCLE_FROM_BYTES = 512 << 10
"""Below this, aligning and recycling an array cost more time than they save."""

_ABSURD_BYTES = 1 << 40
_floats: set[DType] = set()
"""The types that `float_array` has returned."""


class Form(NamedTuple):
    """All that a call's checks ask of an array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


def is_float(dtype: DType) -> bool:
    return name_of(dtype) in PRECISIONS


def _refuse_if_absurd(name: str, array: Array) -> None:
    """An array that is empty or has zero strides can have any shape, as it takes no memory."""
    size = math.prod(filter(None, array.shape)) * array.itemsize
    if size >= _ABSURD_BYTES and (0 in array.shape or 0 in array.strides):
        raise ValueError(f"{name} is too large to work on, with shape {array.shape}")


def _is_nested(value: Any) -> bool:
    """Return whether NumPy reads a value item by item, and not through an array protocol."""
    if type(value) is list:
        return True
    if isinstance(value, str | bytes | memoryview) or not hasattr(value, "__getitem__"):
        return False
    return not (hasattr(value, "__array__") or hasattr(value, "__array_interface__"))


def _holds_masked_array(value: Any, depth: int) -> bool:
    """Search nested sequences, whose masks `np.asarray` would drop."""
    # A masked array cannot exist before its module has been imported.
    masked_array = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked_array is None or not depth or not _is_nested(value):
        return False
    sequences = [value]
    for level in range(depth, 0, -1):
        item_types = set(map(type, chain.from_iterable(sequences)))
        if any(issubclass(item_type, masked_array) for item_type in item_types):
            return True
        if level > 1:
            sequences = [s for s in chain.from_iterable(sequences) if _is_nested(s)]
    return False


def as_array(name: str, value: Any, dtype: type | None = None) -> Array:
    """Return a plain array in native byte order. `dtype` applies to lists, not to arrays."""
    if type(value) is not np.ndarray:
        if value is None or hasattr(value, "fill_value"):
            raise TypeError(f"{name} must be a plain array, got {type(value).__name__}")
        source = value
        try:
            value = np.asarray(source, dtype if isinstance(source, list | tuple) else None)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"{name} cannot be read as an array: {error}") from None
        if _holds_masked_array(source, value.ndim):
            raise TypeError(f"{name} must hold plain arrays, got a masked array in it")
    if not 0 < value.nbytes < _ABSURD_BYTES:
        _refuse_if_absurd(name, value)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def float_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype in _floats and 0 < value.nbytes < _ABSURD_BYTES:
        return value
    array = as_array(name, value, float)
    if not is_float(array.dtype):
        raise TypeError(f"{name} must be one of {', '.join(PRECISIONS)}, got {array.dtype}")
    _floats.add(array.dtype)
    return array


def integer_array(name: str, value: Any) -> Array:
    """Return int64 values. Those past its range become its largest, which no check accepts."""
    if type(value) is np.ndarray and value.dtype is INT64:
        return value
    array = as_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.dtype.kind == "u" and array.itemsize == 8:
        array = np.minimum(array, np.iinfo(np.int64).max)
    return array.astype(np.int64, copy=False) if array.size else np.empty(array.shape, INT64)


def rounded(array: Array, dtype: DType) -> Array:
    """Return an array in a float type, without a warning for overflow or underflow."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def require_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")


def memory_axes(rank: int, layout: str) -> tuple[int, ...]:
    """Return the axes of an (N, C, ...) array from the slowest to the fastest."""
    return (0, *range(2, rank), 1) if layout == CHANNELS_LAST else tuple(range(rank))


@lru_cache(maxsize=1024)
def dense_layouts(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
) -> tuple[str, ...]:
    """Return the layouts in which such an array is contiguous."""

    def is_contiguous(axes: tuple[int, ...]) -> bool:
        sizes = [shape[axis] for axis in axes]
        return all(
            shape[axis] == 1 or strides[axis] == dtype.itemsize * math.prod(sizes[place + 1 :])
            for place, axis in enumerate(axes)
        )

    both = (CHANNELS_FIRST, CHANNELS_LAST) if len(shape) > 2 else (CHANNELS_FIRST,)
    return tuple(
        each for each in both if 0 in shape or is_contiguous(memory_axes(len(shape), each))
    )


def nearest_layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> str:
    """Return the layout that such an (N, C, ...) array is in, or is nearer to."""
    if dense_in := dense_layouts(shape, strides, dtype):
        return dense_in[0]
    nearer = len(shape) > 2 and 0 < abs(strides[1]) < abs(strides[-1])
    return CHANNELS_LAST if nearer else CHANNELS_FIRST


def layout_of(array: Array) -> str:
    return nearest_layout(array.shape, array.strides, array.dtype)


def dense(array: Array, layout: str) -> Array:
    """Return the array, copied only if it is not contiguous in the layout."""
    axes = memory_axes(array.ndim, layout)
    return np.ascontiguousarray(array.transpose(axes)).transpose(np.argsort(axes))


def empty_like(array: Array) -> Array:
    """Return an unset array with the shape, type and strides of a contiguous one.

    A large one starts on a page. Just past its inputs' offset in a page, stores to it would look
    to the CPU like stores to what is read next, which costs up to 40%.
    """
    if array.nbytes < RECYCLE_FROM_BYTES:
        return (
            np.empty(array.shape, array.dtype) if array.flags.c_contiguous else np.empty_like(array)
        )
    return recycled(array.shape, array.dtype, array.strides, array.nbytes)


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an unset array in C order, placed as `empty_like` would."""
    size = math.prod(shape) * dtype.itemsize
    if size < RECYCLE_FROM_BYTES:
        return np.empty(shape, dtype)
    return recycled(shape, dtype, None, size)
