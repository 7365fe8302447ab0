"""Fully connected: y = activation(x·weightsᵀ + bias).

    operator                      arguments                                 out
    fully_connected               x, weights, bias, activation              y
    fully_connected_backward      dy, x, weights                            d_x, d_weights, d_bias
    fully_connected_packed        x, weights, bias, activation              y
    fully_connected_int8          x, weights, scales, bias, activation      y
    fully_connected_quantized     x, weights, zero_points, bias, multipliers, stage     y
    fully_connected_fixed_point   x, weights, bias, fractional_bits, low, high          y

x is (..., K), and y and dy are (..., N). They and the gradients are C-contiguous. weights is
(N, K), contiguous in C or Fortran order. The other arrays are (N,). activation is None, "relu",
"relu6" or "gelu". A gradient that is not wanted is None, and so may be what only it needs.

x has the kernel's precision, and so has every other array, except:

    float operators   bias has the computing type, and may be None
    int8              weights are int8 from -127 to 127; scales and bias are float32
    quantized         weights are int8 or uint8; zero_points and bias are int32; multipliers are
                      float32 and positive; y is int8 or uint8, or int32 if rounding is None.
                      stage is (x_zero, y_zero, low, high, rounding), and no sum overflows

The last four serve layers. Such a kernel may have an attribute `pack`, which takes x's type and
the other arguments, once, and returns a `Packed`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from surekern.core.numbers import Array


class Packed(NamedTuple):
    run: Callable[[Array, Array], object]
    """Takes x and y. For int8 inside, they may have any of that operator's precisions."""
    weights: Callable[[], Array]
    """Returns a copy of the weights that it was given."""
    direct: Mapping[str | None, Callable[..., object]] | None = None
    """For float results and each activation: takes x and y as (address, length), and their type."""
