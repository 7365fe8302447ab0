"""Fully connected on NumPy arrays, with weights that are read afresh at each call."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from surekern.core.arrays import empty, float_array, require_shape
from surekern.core.choices import choices
from surekern.core.dispatch import direct_form, dispatch, forced_rules
from surekern.core.numbers import COMPUTED_IN, Array, DType
from surekern.core.scalars import one_of, whole_number
from surekern.ops.fully_connected.checks import (
    ACTIVATIONS,
    LAYOUTS,
    batch_shape,
    float_bias,
    floats_of,
    interleave,
    kernel_can_fill,
    weights_matrix,
    weights_sizes,
)

_TRANSPOSED = {"out_in": "in_out", "in_out": "out_in"}


class FullyConnectedGradients(NamedTuple):
    """Each has its argument's shape."""

    x: Array
    weights: Array
    bias: Array


def _by_dispatch(op: str, rows: tuple[int, ...], layout: str, n: int, *arguments: Any) -> None:
    if op == "fully_connected":
        x, weights, bias, activation, y = arguments
        x = x.reshape(rows)
        dispatch(op, x)(x, weights_matrix(weights, layout, n), bias, activation, out=(y,))
    else:
        dy, x, weights, d_x, *others = arguments
        x, out = x.reshape(rows), (d_x.reshape(rows), *others)
        dispatch(op, x)(dy, x, weights_matrix(weights, layout, n), out=out)


def _prepared(
    op: str,
    dtype: DType,
    x: tuple[int, ...],
    weights: tuple[int, ...],
    in_c_order: bool,
    layout: str,
    out_features: int | None,
    input_axes: int,
) -> tuple[Any, tuple[int, ...], int]:
    """Return a function of the kernel's arguments and outputs, y's shape, and K."""
    n, k = weights_sizes(weights, dtype.itemsize, layout, out_features)
    *batch, _ = rows = (*batch_shape(x, input_axes, k), k)
    in_memory = layout if in_c_order else _TRANSPOSED.get(layout)
    direct = in_memory and direct_form(op, dtype, rows)
    run = direct and direct(dtype, math.prod(batch), n, k, in_memory)
    return run or partial(_by_dispatch, op, rows, layout, n), (*batch, n), k


def _operands(
    op: str, x: Any, weights: Any, layout: str, out_features: int | None, input_axes: int
) -> tuple[Array, Array, Any]:
    """Return x and the weights, checked and contiguous, and what `_prepared` does."""
    if isinstance(weights, (list, tuple)):
        weights = floats_of("weights", weights, float_array("x", x).dtype)
    weights = float_array("weights", weights)
    x = np.asarray(floats_of("x", x, dtype := weights.dtype), order="C")
    if not (flags := weights.flags).forc:
        flags = (weights := np.ascontiguousarray(weights)).flags
    # Only then can they be a key: True equals 1, and a list has no hash.
    if type(layout) is not str or type(input_axes) is not int:
        layout = one_of("layout", layout, LAYOUTS)
        input_axes = whole_number("input_axes", input_axes, 1)
    if out_features is not None and type(out_features) is not int:
        out_features = whole_number("out_features", out_features, 0)
    return x, weights, choices[
        _prepared, forced_rules(), op, dtype, x.shape, weights.shape, flags.c_contiguous,
        layout, out_features, input_axes,
    ]  # fmt: skip


def fully_connected(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    layout: str = "out_in",
    out_features: int | None = None,
    activation: str | None = None,
    input_axes: int = 1,
    out: Array | None = None,
) -> Array:
    """Return activation(x·weightsᵀ + bias). The keywords are those of `FullyConnected`.

    Nothing is kept, so the last bits of a row may depend on how many rows there are.
    """
    x, weights, (run, shape, _) = _operands(
        "fully_connected", x, weights, layout, out_features, input_axes
    )
    bias = float_bias(bias, shape[-1], COMPUTED_IN[x.dtype])
    if activation is not None:
        one_of("activation", activation, ACTIVATIONS)
    direct = out is not None and kernel_can_fill(out, shape, x.dtype, x, weights)
    y: Any = out if direct else empty(shape, x.dtype)
    run(x, weights, bias, activation, y)
    if out is None or direct:
        return y
    out[...] = y
    return out


def fully_connected_backward(
    dy: Any,
    x: Any,
    weights: Any,
    *,
    layout: str = "out_in",
    out_features: int | None = None,
    input_axes: int = 1,
) -> FullyConnectedGradients:
    """Return the gradients of `fully_connected`. dy is that of its result before any activation."""
    x, weights, (run, shape, k) = _operands(
        "fully_connected_backward", x, weights, layout, out_features, input_axes
    )
    require_shape("dy", dy := floats_of("dy", dy, dtype := x.dtype), shape)
    d_x, d_weights = empty(x.shape, dtype), empty((shape[-1], k), dtype)
    run(np.ascontiguousarray(dy), x, weights, d_x, d_weights, d_bias := np.empty(shape[-1], dtype))
    if layout != "out_in":
        d_weights = d_weights.T if layout == "in_out" else interleave(d_weights)
    return FullyConnectedGradients(d_x, d_weights, d_bias)
