"""The layers that take and return floats."""

from typing import Any

import numpy as np

from surekern.core.arrays import float_array, rounded
from surekern.core.numbers import COMPUTED_IN, FLOAT32, Array
from surekern.core.scalars import one_of
from surekern.ops.fully_connected.checks import (
    ACTIVATIONS,
    float_bias,
    integers_of,
    kernel_can_fill,
    per_output,
    weights_matrix,
)
from surekern.ops.fully_connected.layer import Layer

_INT8 = np.dtype(np.int8)
_QUANTIZED_AT_ONCE = 1 << 16
_TINY = np.finfo(FLOAT32).tiny
# 127 times this is finite.
_MAX_SCALE = np.nextafter(np.finfo(FLOAT32).max / 127, np.float32(0))


class FullyConnected(Layer):
    """activation(x·weightsᵀ + bias), in the weights' float type. Half types are summed in float32.

    layout: "out_in" for (N, K) weights, "in_out" for (K, N), or "interleaved" with `out_features`.
    activation: None, "relu", "relu6" or "gelu".
    """

    __module__ = "surekern"

    def __init__(
        self,
        weights: Any,
        bias: Any = None,
        *,
        layout: str = "out_in",
        out_features: int | None = None,
        activation: str | None = None,
    ) -> None:
        matrix = weights_matrix(float_array("weights", weights), layout, out_features)
        self._build(matrix, bias, activation)

    def _build(self, weights: Any, bias: Any, activation: str | None) -> None:
        self._bias = float_bias(bias, len(weights), COMPUTED_IN[weights.dtype])
        self._activation = one_of("activation", activation, ACTIVATIONS)
        self._pack("fully_connected_packed", (weights.dtype,) * 2, weights, self._bias, activation)


@np.errstate(all="ignore")
def _symmetric_bytes(weights: Array) -> tuple[Array, Array]:
    """Return int8 weights and each output's scale, with few floats alive at once."""
    steps, scales = np.empty(weights.shape, _INT8), np.empty(len(weights), FLOAT32)
    run = max(1, _QUANTIZED_AT_ONCE // max(1, weights.shape[1]))
    for first in range(0, len(weights), run):
        rows = weights[first : first + run].astype(FLOAT32)
        largest = np.abs(rows).max(1, initial=0)
        if not np.isfinite(largest).all():
            raise ValueError("weights must be finite in float32")
        # Only a row with a normal weight gets a subnormal scale, which is slow to multiply by.
        scale = np.minimum(largest / 127, _MAX_SCALE)
        # The second test is for a thread that flushes subnormal results to 0.
        scale = np.where((largest < _TINY) | (scale == 0), _TINY, scale)
        scales[first : first + run] = scale
        steps[first : first + run] = np.rint(rows / scale[:, None])
    return steps, scales


class Int8FullyConnected(Layer):
    """Floats in and out, and int8 inside. The keywords are those of `FullyConnected`.

    The weights have a scale for each output. Each row of x gets its own scale and zero point at
    each call. x may have any float type, which y then has too.
    """

    __module__ = "surekern"

    def __init__(
        self,
        weights: Any,
        bias: Any = None,
        *,
        layout: str = "out_in",
        out_features: int | None = None,
        activation: str | None = None,
    ) -> None:
        matrix = weights_matrix(float_array("weights", weights), layout, out_features)
        self._build(*_symmetric_bytes(matrix), bias, activation)

    @classmethod
    def from_quantized(
        cls, weights: Any, scales: Any, bias: Any = None, *, activation: str | None = None
    ) -> "Int8FullyConnected":
        """Return the layer that has these `quantized_weights`, as (N, K), and `scales`."""
        layer = cls.__new__(cls)
        layer._build(weights, scales, bias, activation)
        return layer

    def _build(self, weights: Any, scales: Any, bias: Any, activation: str | None) -> None:
        weights = weights_matrix(integers_of("weights", weights, _INT8), "out_in", None)
        if weights.min(initial=0) < -127:
            raise ValueError("weights must lie from -127 to 127")
        n = len(weights)
        self._scales = per_output("scales", rounded(float_array("scales", scales), FLOAT32), n)
        self._bias = float_bias(bias, n, FLOAT32)
        self._activation = one_of("activation", activation, ACTIVATIONS)
        arguments = weights, self._scales, self._bias, activation
        self._pack("fully_connected_int8", (FLOAT32, FLOAT32), *arguments)

    @property
    def quantized_weights(self) -> Array:
        """A copy of the int8 weights, as (N, K)."""
        return self._unpack()

    @property
    def scales(self) -> Array:
        """A copy of each output's scale."""
        return self._scales.copy()

    @property
    @np.errstate(all="ignore")
    def weights(self) -> Array:
        """The float32 weights that the int8 ones stand for, as (N, K)."""
        return self._unpack() * self._scales[:, None]

    def _converting(self, x: Any, input_axes: int, out: Array | None) -> Array:
        x = np.asarray(float_array("x", x), order="C")
        if x.dtype == FLOAT32 or (x.itemsize == 2 and self._is_packed):
            self._y_types[x.dtype] = x.dtype
            return Layer.__call__(self, x, input_axes=input_axes, out=out)
        shape = self.output_shape(x.shape, input_axes)
        if out is None:
            out = np.empty(shape, x.dtype)
        kernel_can_fill(out, shape, x.dtype)
        with np.errstate(all="ignore"):
            out[...] = Layer.__call__(self, x.astype(FLOAT32), input_axes=input_axes)
        return out

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"scales": self._scales}
