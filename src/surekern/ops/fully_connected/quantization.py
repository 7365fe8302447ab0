"""Integers that stand for real numbers."""

import math
from functools import partial
from typing import Any

import numpy as np

from surekern.core.arrays import as_array, empty, float_array, rounded
from surekern.core.loading import imported
from surekern.core.numbers import FLOAT32, FLOAT64, Array, DType, name_of
from surekern.core.scalars import flag, whole_number
from surekern.core.storage import add_format_version, remove_format_version
from surekern.ops.fully_connected.checks import integers_of, integers_within

# A subnormal float32 of this size still has 16 significant bits.
_MIN_SCALE = 2.0**-134
# A channel's scale is raised only if it is below both this fraction of the largest and this value.
_MIN_RELATIVE_SCALE, _ORDINARY_SCALE = 2.0**-10, 2.0**-20
_MAX_FLOAT32 = float(np.finfo(np.float32).max)

# Imported at first use, as it brings in Numba.
_kernels = partial(imported, "surekern.ops.fully_connected.cpu.rounding")


def integer_type(name: str, dtype: Any, *allowed: str) -> DType:
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or name_of(found) not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(allowed)}, got {found or dtype!r}")
    return np.dtype(name_of(found))


def _numbers(name: str, values: Any) -> Array:
    array = as_array(name, values)
    return array if array.dtype.kind in "iu" else float_array(name, array)


def _result_for(values: Array, dtype: DType) -> tuple[Array, Array]:
    """Return the values, copied only if they are not contiguous, and an array in their order."""
    if values.flags.c_contiguous or not values.flags.f_contiguous:
        return np.asarray(values, order="C"), empty(values.shape, dtype)
    return values, empty(values.shape[::-1], dtype).T


def _to_integers(
    reals: Array, axis: int, scales: Array, zeros: Array, dtype: DType, ties_away: bool
) -> Array:
    """The scales' type is the one to divide in."""
    reals, steps = _result_for(rounded(reals, scales.dtype), dtype)
    if steps.size and not _kernels().to_integers(axis, reals, scales, zeros, ties_away, steps):
        raise ValueError("values must not hold NaN, which no integer stands for")
    return steps if steps.ndim else steps[()]


def _to_reals(steps: Array, axis: int, scales: Array, zeros: Array) -> Array:
    steps, reals = _result_for(steps, FLOAT32)
    if reals.size:
        _kernels().to_reals(axis, steps, scales, zeros, reals)
    return reals if reals.ndim else reals[()]


def _frozen(array: Array) -> Any:
    """Return a number, or a read-only copy."""
    array = array.copy()
    array.flags.writeable = False
    return array if array.ndim else array.item()


def _choose_scales(finest_scales: Array, step_count: int) -> Array:
    """Return each channel's scale, given the finest that spans its values in `step_count` steps.

    A bias is quantized at the input's scale times the weights'. At the finest scale of a pruned
    channel, int32 could not hold it.
    """
    largest_scale = finest_scales.max(initial=0) or _ORDINARY_SCALE
    min_scale = min(largest_scale * _MIN_RELATIVE_SCALE, _ORDINARY_SCALE)
    is_pruned = finest_scales * step_count < min_scale
    scales = np.where(is_pruned, largest_scale, np.maximum(finest_scales, min_scale))
    return np.maximum(scales, _MIN_SCALE)


class Quantization:
    """real = scale·(q - zero_point), where q is uint8 or int8, or int32 for a bias.

    scale, which is kept as float32, and zero_point are each a number or one for each output.
    axis: the output axis of the values that are converted; None means 0.
    """

    __module__ = "surekern"

    _is_fitted = False

    def __init__(self, scale: Any, zero_point: Any, dtype: Any, *, axis: int | None = None) -> None:
        self._dtype = integer_type("dtype", dtype, "uint8", "int8", "int32")
        self._axis = None if axis is None else whole_number("axis", axis, -math.inf)
        scales = rounded(_numbers("scale", scale), FLOAT32)
        zeros = integers_within("zero_point", zero_point, self._dtype)
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(f"scale must be positive and finite in float32, got {scale!r}")
        if len({scales.shape, zeros.shape} - {()}) > 1 or max(scales.ndim, zeros.ndim) > 1:
            raise ValueError(
                "scale and zero_point must each be a number or have shape (N,), "
                f"got shapes {scales.shape} and {zeros.shape}"
            )
        self._scale, self._zero_point = _frozen(scales), _frozen(zeros)
        # As the kernels take them. As in ONNX, bytes are decided in float32.
        real = FLOAT32 if self._dtype.itemsize == 1 else FLOAT64
        self._scales, self._zeros = np.array(np.broadcast_arrays(scales, zeros), real).reshape(
            2, -1
        )

    @property
    def scale(self) -> Any:
        return self._scale

    @property
    def zero_point(self) -> Any:
        return self._zero_point

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def axis(self) -> int | None:
        return self._axis

    @classmethod
    @np.errstate(all="ignore")
    def fit(
        cls,
        values: Any,
        dtype: Any = np.uint8,
        *,
        symmetric: bool = False,
        axis: int | None = None,
        min_scale: Any = 0.0,
    ) -> "Quantization":
        """Return the finest quantization that spans the values and 0, or one along `axis` for each.

        A symmetric one has its zero point in the middle, and leaves the lowest integer unused.
        Outputs whose values are negligible get a coarser scale, which leaves int32 room for a bias.
        min_scale: a lower bound on the scale, or on each.
        """
        info = np.iinfo(integer_type("dtype", dtype, "uint8", "int8"))
        reals, symmetric = _numbers("values", values), flag("symmetric", symmetric)
        if axis is not None:
            axis = whole_number("axis", axis, -reals.ndim, reals.ndim - 1)
        others = tuple(i for i in range(reals.ndim) if axis not in (i, i - reals.ndim))
        low, high = np.array([reals.min(others, initial=0), reals.max(others, initial=0)], float)
        if not (np.isfinite(low) & np.isfinite(high)).all():
            raise ValueError("values must be finite")
        bounds = _numbers("min_scale", min_scale).astype(float)
        if not (np.isfinite(bounds) & (bounds >= 0)).all():
            raise ValueError(f"min_scale must be finite and at least 0, got {min_scale!r}")
        if axis is None:
            bounds = bounds.max(initial=0)
        elif bounds.shape not in ((), low.shape):
            raise ValueError(f"min_scale must have shape () or {low.shape}, got {bounds.shape}")
        extent, step_count = (np.maximum(high, -low), 127) if symmetric else (high - low, 255)
        scale = np.maximum(_choose_scales(extent / step_count, step_count), bounds)
        zero_point = info.min + (128 if symmetric else np.rint(-low / scale).astype(np.int64))
        # The extreme values of float32 must not be dequantized as infinite.
        max_steps = 127 if symmetric else np.maximum(zero_point - info.min, info.max - zero_point)
        max_scale = np.nextafter((_MAX_FLOAT32 / np.asarray(max_steps)).astype(FLOAT32), 0)
        scale = np.where(
            np.maximum(high, -low) <= _MAX_FLOAT32, np.minimum(scale, max_scale), scale
        )
        fitted = cls(scale, zero_point, info.dtype, axis=axis)
        fitted._is_fitted = True
        return fitted

    def _resolve_axis(self, values: Array, axis: int | None) -> int:
        if isinstance(self._scale, float) and isinstance(self._zero_point, int):
            return 0
        if axis is None:
            axis = (self._axis or 0) if values.ndim > 1 else 0
        axis = whole_number("axis", axis, -values.ndim, values.ndim - 1) % values.ndim
        if values.shape[axis] != (size := len(self._scales)):
            raise ValueError(f"values must have {size} along axis {axis}, got {values.shape}")
        return axis

    def quantize(self, values: Any, *, axis: int | None = None) -> Array:
        """Return the nearest integers, with ties to even, saturated. `axis` overrides `.axis`."""
        axis = self._resolve_axis(reals := _numbers("values", values), axis)
        return _to_integers(reals, axis, self._scales, self._zeros, self._dtype, False)

    def dequantize(self, values: Any, *, axis: int | None = None) -> Array:
        """Return the float32 numbers that integers stand for. `axis` overrides `.axis`."""
        axis = self._resolve_axis(steps := integers_of("values", values, self._dtype), axis)
        if steps.itemsize == 1:
            return _to_reals(steps, axis, self._scales, self._zeros)
        shape = (-1, *[1] * (steps.ndim - 1 - axis))[: steps.ndim]
        with np.errstate(all="ignore"):
            centred = (steps - self._zeros.reshape(shape)).astype(FLOAT32)
            return centred * self._scales.astype(FLOAT32).reshape(shape)

    def _get_arguments(self) -> tuple[Any, Any, str]:
        return self._scale, self._zero_point, self._dtype.name

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"axis": self._axis, "is_fitted": self._is_fitted}
        return type(self), self._get_arguments(), add_format_version(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = remove_format_version(state)
        self._axis, self._is_fitted = state["axis"], state["is_fitted"]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Quantization):
            return NotImplemented
        same_axis = (self._axis or 0) == (other._axis or 0)
        return same_axis and all(map(np.array_equal, self._get_arguments(), other._get_arguments()))

    def __hash__(self) -> int:
        return hash((self._dtype, np.asarray(self._scale).tobytes()))

    def __repr__(self) -> str:
        axis = "" if self._axis is None else f", axis={self._axis}"
        return f"Quantization({', '.join(map(repr, self._get_arguments()))}{axis})"


def fixed_point_type(name: str, dtype: Any, fractional_bits: Any) -> tuple[DType, int]:
    kind = integer_type(name, dtype, "int8", "int16")
    return kind, whole_number("fractional_bits", fractional_bits, 1, 8 * kind.itemsize - 1)


def to_fixed_point(values: Any, fractional_bits: int, dtype: Any) -> Array:
    """Return int8 or int16 fixed point: rounded half away from zero, and saturated."""
    kind, bits = fixed_point_type("dtype", dtype, fractional_bits)
    reals = _numbers("values", values)
    real = FLOAT64 if reals.itemsize == 8 else FLOAT32
    return _to_integers(reals, 0, np.full(1, 2.0**-bits, real), np.zeros(1, real), kind, True)


def from_fixed_point(values: Any, fractional_bits: int) -> Array:
    """Return the float32 numbers that int8 or int16 fixed point stands for, exactly."""
    steps = as_array("values", values)
    _, bits = fixed_point_type("the type of values", steps.dtype, fractional_bits)
    return _to_reals(steps, 0, np.full(1, 2.0**-bits, FLOAT32), np.zeros(1, FLOAT32))
