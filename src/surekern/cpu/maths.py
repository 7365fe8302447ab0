"""Vector exp and log for float32 and float64, and smaller arithmetic.

The series are Taylor's, cut where the next term is under a tenth of a unit in the last place.
"""

import math

from surekern.cpu.compiler import helper
from surekern.cpu.memory import BUNDLE, load, load_bundle, store
from surekern.cpu.types import Out, Real, Vector
from surekern.cpu.vector import (
    fma,
    from_bits,
    lanes_of,
    per_type,
    polynomial,
    splat,
    to_bits,
    to_float,
    where,
)

TINY = per_type(lambda info: info.tiny)
LARGEST = per_type(lambda info: info.max)
EPSILON = per_type(lambda info: info.eps)

_MANTISSA_BITS = per_type(lambda info: int(info.nmant))
_LOG_TINY = per_type(lambda info: math.log(info.tiny) * (1 - float(info.eps)))
_LOG_MAX = per_type(lambda info: math.log(info.max) * (1 - float(info.eps) / 2))
# Adding this rounds a small float to an integer, which then fills the low bits of the mantissa.
ROUNDER = per_type(lambda info: 1.5 * 2.0**info.nmant)

# The first part of log 2 is short enough that its product with any exponent is exact.
_LN2_HIGH = 45426 / 65536
_LN2_LOW = 1.4286068203094173e-06

_EXP_SERIES = polynomial(
    lambda info: [1 / math.factorial(n) for n in range(2, 8 if info.bits == 32 else 14)]
)
_ATANH_SERIES = polynomial(lambda info: [2 / n for n in range(3, 11 if info.bits == 32 else 23, 2)])


@helper
def divided_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


@helper
def exp(x: Vector) -> Vector:
    """e^x within 1 ULP. Results below the smallest normal number are 0."""
    rounded = fma(x, 1 / (_LN2_HIGH + _LN2_LOW), ROUNDER(x))
    power = rounded - ROUNDER(x)
    high, low = fma(power, -_LN2_HIGH, x), power * -_LN2_LOW
    r = high + low
    near_one = fma(r * r, _EXP_SERIES(r), low) + high + 1
    y = from_bits(to_bits(near_one) + (to_bits(rounded) << _MANTISSA_BITS(x)))
    # Adding infinity keeps a NaN.
    return where(x < _LOG_TINY(x), 0, where(x < _LOG_MAX(x), y, x + math.inf))


@helper
def exp_in_place(values: Out[Real]) -> None:
    lanes = lanes_of(values)
    bundled = len(values) - len(values) % (BUNDLE * lanes)
    for i in range(0, bundled, BUNDLE * lanes):
        store(values, i, exp(load_bundle(values, i)))
    for i in range(bundled, len(values), lanes):
        store(values, i, exp(load(values, i, len(values) - i)), len(values) - i)


@helper
def log(x: Vector) -> Vector:
    """log x within 1 ULP, for every x."""
    subnormal = x < TINY(x)
    bits = to_bits(where(subnormal, x * (1 / EPSILON(x)), x))
    # x = 2^power·(1 + f), with 1 + f between √½ and √2.
    exponent = (bits - to_bits(splat(x, 0.5**0.5))) >> _MANTISSA_BITS(x)
    f = from_bits(bits - (exponent << _MANTISSA_BITS(x))) - 1
    power = to_float(where(subnormal, exponent - _MANTISSA_BITS(x), exponent))
    # log(1 + f) = 2·atanh s, arranged so that the exact f is added last.
    s = f / (f + 2)
    half_square = 0.5 * f * f
    tail = fma(s, fma(s * s, _ATANH_SERIES(s * s), half_square), power * _LN2_LOW)
    y = fma(power, _LN2_HIGH, f - (half_square - tail))
    return where(x > 0, where(x < math.inf, y, x), where(x == 0, splat(x, -math.inf), math.nan))


@helper
def inverse_power_of_two(x: Vector) -> Vector:
    """The power of two that brings x into [1, 2), for normal x below half the largest float."""
    exponent = to_bits(x) & to_bits(splat(x, math.inf))
    return from_bits((to_bits(splat(x, 1)) << 1) - exponent)


@helper
def floor_log2(x: Vector) -> Vector:
    """The exponent of a positive, normal x, as a float."""
    return to_float((to_bits(x) - to_bits(splat(x, 1))) >> _MANTISSA_BITS(x))
