"""The layers that take and return integers."""

from typing import Any

import numpy as np

from surekern.core.arrays import as_array
from surekern.core.numbers import Array, DType
from surekern.core.scalars import one_of
from surekern.ops.fully_connected.checks import (
    ACTIVATIONS,
    integers_of,
    integers_within,
    per_output,
    weights_matrix,
)
from surekern.ops.fully_connected.layer import Layer
from surekern.ops.fully_connected.quantization import Quantization, fixed_point_type

_INT32 = np.dtype(np.int32)
_INT32_MAX = np.iinfo(_INT32).max
_CLAMPS = ACTIVATIONS[:3]
_BIAS_ADVICE = "Fit weights_q with min_scale=abs(float_bias) / (input_q.scale * 2**30)"


def _of_bytes(name: str, q: Any, outputs: int | None = None) -> Quantization:
    if not isinstance(q, Quantization):
        raise TypeError(f"{name} must be a Quantization, got {type(q).__name__}")
    if q.dtype.itemsize != 1:
        raise TypeError(f"{name} must be of uint8 or int8, got {q.dtype}")
    if {np.size(q.scale), np.size(q.zero_point)} - {1, outputs}:
        each = "" if outputs is None else f", or one for each of {outputs} outputs"
        raise ValueError(f"{name} must have one scale and zero point{each}")
    return q


def _reach(q: Quantization) -> Any:
    """Return how far from its zero point an integer can be."""
    zero, info = np.asarray(q.zero_point, np.int64), np.iinfo(q.dtype)
    return np.maximum(zero - info.min, info.max - zero)


def _refuse_overflow(
    weights: Array, bias: Array, input_q: Quantization, weights_q: Quantization
) -> None:
    k, limit, x_reach = weights.shape[1], _INT32_MAX, int(_reach(input_q).max())
    term = x_reach * int(_reach(weights_q).max(initial=1))
    if k * term > limit:
        raise ValueError(
            f"weights must have at most {limit // term} inputs with these zero points, or an int32 "
            f"sum could overflow; got {k}"
        )
    room = limit - np.abs(bias.astype(np.int64))
    if (room < k * term).any():
        zeros = np.asarray(weights_q.zero_point, np.int16).reshape(-1, 1)
        if (room < x_reach * np.abs(weights - zeros).sum(1, np.int64)).any():
            raise ValueError(f"bias is so large that an int32 sum could overflow. {_BIAS_ADVICE}")


@np.errstate(all="ignore")
def _compute_multipliers(input_scale: Any, weight_scales: Any, output_scale: Any) -> Array:
    """Return input·weight/output in float32, without underflow or overflow in the product."""
    (x, x_exponent), (w, w_exponent), (y, y_exponent) = (
        np.frexp(np.float32(scale)) for scale in (input_scale, weight_scales, output_scale)
    )
    return np.ldexp(x * w / y, x_exponent + w_exponent - y_exponent)


def _check_weights_axis(weights_q: Quantization, shape: tuple[int, ...], layout: str) -> None:
    """For square weights, the number of scales cannot show that they belong to the inputs."""
    output_axis = int(layout == "in_out")
    is_square = shape[0] == shape[1] > 1
    if is_square and weights_q.axis is not None and weights_q.axis % 2 != output_axis:
        raise ValueError(
            f"weights_q has its scales along axis {weights_q.axis}, but with layout={layout!r} "
            f"the outputs are axis {output_axis}"
        )


class QuantizedFullyConnected(Layer):
    """uint8 or int8 in and out. Sums, and the bias, are exact in int32.

    output_q: None to return the int32 sums.
    rounding: "nearest_even", as in ONNX Runtime, or "gemmlowp", as in Arm Compute Library.
    The other keywords are those of `FullyConnected`, without "gelu".
    """

    __module__ = "surekern"

    def __init__(
        self,
        weights: Any,
        bias: Any = None,
        *,
        input_q: Quantization,
        weights_q: Quantization,
        output_q: Quantization | None,
        rounding: str = "nearest_even",
        layout: str = "out_in",
        out_features: int | None = None,
        activation: str | None = None,
    ) -> None:
        if not isinstance(weights_q, Quantization):
            raise TypeError(f"weights_q must be a Quantization, got {type(weights_q).__name__}")
        weights = integers_of("weights", weights, weights_q.dtype)
        matrix = weights_matrix(weights, layout, out_features)
        if layout != "interleaved":
            _check_weights_axis(weights_q, matrix.shape, layout)
        self._build(matrix, bias, activation, input_q, weights_q, output_q, rounding)
        # `_refuse_overflow` accepts a saturated bias if the output's weights are all zero.
        if weights_q._is_fitted and self._bias is not None and _INT32_MAX in self._bias:
            raise ValueError(f"bias has saturated int32. {_BIAS_ADVICE}")

    def _build(
        self,
        weights: Array,
        bias: Any,
        activation: str | None,
        input_q: Quantization,
        weights_q: Quantization,
        output_q: Quantization | None,
        rounding: str,
    ) -> None:
        n = len(weights)
        self._settings = {
            "input_q": _of_bytes("input_q", input_q),
            "weights_q": _of_bytes("weights_q", weights_q, n),
            "output_q": None if output_q is None else _of_bytes("output_q", output_q),
            "rounding": one_of("rounding", rounding, ("nearest_even", "gemmlowp")),
        }
        self._bias, added = _integer_bias(bias, n, _INT32)
        self._activation = one_of("activation", activation, _CLAMPS[: 3 if output_q else 2])
        _refuse_overflow(weights, added, input_q, weights_q)
        result = output_q or Quantization(1, 0, _INT32)
        multipliers = _compute_multipliers(input_q.scale, weights_q.scale, result.scale)
        multipliers = np.broadcast_to(multipliers, n).copy()
        if output_q is None:
            multipliers.fill(1)
        if not (np.isfinite(multipliers) & (multipliers > 0)).all():
            raise ValueError("the scales of input_q·weights_q / output_q must be within float32")
        ends = [-np.inf if activation is None else 0, 6 if activation == "relu6" else np.inf]
        low, high = result.quantize([ends], axis=0).ravel().tolist()
        x_zero, y_zero = (np.asarray(q.zero_point).item() for q in (input_q, result))
        stage = x_zero, y_zero, low, high, rounding if output_q else None
        zeros = np.broadcast_to(weights_q.zero_point, n).astype(_INT32)
        types = input_q.dtype, result.dtype
        self._pack("fully_connected_quantized", types, weights, zeros, added, multipliers, stage)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._settings


def _integer_bias(bias: Any, n: int, dtype: DType) -> tuple[Array | None, Array]:
    """Return the bias that a layer shows, and the one that it adds."""
    if bias is None:
        return None, np.zeros(n, dtype)
    checked = per_output("bias", integers_within("bias", bias, dtype), n)
    return checked, checked


class FixedPointFullyConnected(Layer):
    """int8 (QS8) or int16 (QS16) throughout, with `fractional_bits` in every array.

    Each product is rounded, and sums saturate step by step. The other keywords are those of
    `FullyConnected`, without "gelu".
    """

    __module__ = "surekern"

    def __init__(
        self,
        weights: Any,
        bias: Any = None,
        *,
        fractional_bits: int,
        layout: str = "out_in",
        out_features: int | None = None,
        activation: str | None = None,
    ) -> None:
        weights = as_array("weights", weights)
        _, bits = fixed_point_type("the type of weights", weights.dtype, fractional_bits)
        self._build(weights_matrix(weights, layout, out_features), bias, activation, bits)

    def _build(
        self, weights: Array, bias: Any, activation: str | None, fractional_bits: int
    ) -> None:
        dtype, info, self._fractional_bits = weights.dtype, np.iinfo(weights.dtype), fractional_bits
        self._bias, added = _integer_bias(bias, len(weights), dtype)
        self._activation = one_of("activation", activation, _CLAMPS)
        low = info.min if activation is None else 0
        high = min(6 << fractional_bits, info.max) if activation == "relu6" else info.max
        arguments = weights, added, fractional_bits, low, high
        self._pack("fully_connected_fixed_point", (dtype, dtype), *arguments)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"fractional_bits": self._fractional_bits}
