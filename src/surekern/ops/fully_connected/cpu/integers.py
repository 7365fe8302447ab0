"""The integer formats: int8 inside floats, static quantisation, and fixed point.

Products of bytes take signed weights, and inputs that are `OFFSET` below their unsigned values.
Zero points are taken off afterwards, by way of the sums of the columns and of the rows. On the way
int32 may wrap, which leaves right any result that it can hold.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from surekern.core.numbers import FLOAT32, DType
from surekern.cpu.arithmetic import BYTES, fixed_point
from surekern.cpu.compiler import CompiledKernel, helper
from surekern.cpu.conversions import as_integers, nearest_integers, store_integers, sum_of_integers
from surekern.cpu.memory import BUNDLE, leading, load, load_bundle, load_like, store, zero_bundle
from surekern.cpu.products import fetch, strip_tile
from surekern.cpu.types import In, Out, Stored, Vector
from surekern.cpu.vector import (
    fma,
    from_bits,
    lanes_of,
    max_across,
    maximum,
    minimum,
    splat,
    sum_across,
    to_bits,
    to_float,
    where,
)
from surekern.ops.fully_connected.cpu.driver import NOTES, Format, Sizes, product_kernel, row_stride
from surekern.ops.fully_connected.cpu.floats import activated, unchanged
from surekern.ops.fully_connected.cpu.strips import packed_columns

OFFSET = 128 if BYTES.left == np.int8 else 0
ROUNDINGS = {None: 0, "nearest_even": 1, "gemmlowp": 2}

_NEAREST_EVEN = ROUNDINGS["nearest_even"]
_TINY = float(np.finfo(np.float32).tiny)
_LANES = BYTES.lanes
_TILE = strip_tile(BYTES)
NR, _load_row = _TILE.nr, _TILE.load_row


@helper
def _clamped(vector: Vector, low: int, high: int) -> Vector:
    raised = where(vector < low, low, vector)
    return where(raised > high, high, raised)


class Int8Layer(NamedTuple):
    weights: In[np.int8]
    column_sums: In[np.int32]
    """A row for each part of the depth. Here and below, a row has n + NR items."""
    scales: In[np.float32]
    bias: In[np.float32]
    has_huge_scale: bool
    """Whether a sum times one of `scales` could overflow."""
    activation: int


class _Int8(NamedTuple):
    x: In[Stored]
    y: Out[Stored]
    layer: Int8Layer


@helper
def _note_range(row: In[Stored], size: int, notes: Out[np.float32]) -> None:
    """Note a row's scale, or NaN unless it is finite; its inverse; its zero point; and a factor.

    The inverse of a subnormal scale would overflow, so the factor holds a part of it.
    """
    lanes = lanes_of(row)
    bundled = size - size % (BUNDLE * lanes)
    lows = highs = faults = zero_bundle(row)
    for d in range(0, bundled, BUNDLE * lanes):
        values = load_bundle(row, d)
        lows, highs, faults = minimum(values, lows), maximum(values, highs), fma(values, 0, faults)
    low, high = splat(row, 0 - max_across(0 - lows)[0]), splat(row, max_across(highs)[0])
    fault = splat(row, sum_across(faults)[0])
    for d in range(bundled, size, lanes):
        value = load(row, d, size - d)
        low, high, fault = minimum(value, low), maximum(value, high), fma(value, 0, fault)
    below = max_across(0 - low)
    extent = np.float64(max_across(high)[0]) + below[0]
    scale = extent / 255 if extent >= _TINY else _TINY
    factor = 256.0 if scale < _TINY else 1.0
    notes[0], notes[1], notes[3] = scale + sum_across(fault)[0], 1 / (scale * factor), factor
    notes[2] = from_bits(nearest_integers(below * notes[3] * notes[1]) - OFFSET)[0]


@helper
def _steps(values: Vector, inverse: float, zero: int) -> Vector:
    steps = nearest_integers(values * inverse) + zero
    return where(steps > 255 - OFFSET, 255 - OFFSET, steps)


@helper
def _zero_point(notes: Out[np.float32]) -> int:
    return to_bits(splat(notes, notes[2]))[0]


@helper
def _quantised_rows(
    operands: _Int8, sizes: Sizes, i: int, count: int, k: int, depth: int, buffer: Any, notes: Any
) -> Any:
    stride = row_stride(sizes)
    for r in range(count):
        row, about, to = operands.x[(i + r) * sizes.k :], notes[r * NOTES :], buffer[r * stride :]
        if k == 0:
            _note_range(row, sizes.k, about)
        inverse, zero, factor = about[1], _zero_point(about), about[3]
        # Only the slower loop applies the factor.
        bundled = depth - depth % (BUNDLE * _LANES) if factor == 1 else 0
        for d in range(0, bundled, BUNDLE * _LANES):
            store_integers(to, d, _steps(load_bundle(row, k + d), inverse, zero))
        for d in range(bundled, depth, _LANES):
            store_integers(to, d, _steps(load(row, k + d, depth - d) * factor, inverse, zero))
    return buffer, stride


@helper
def _int8_terms(operands: _Int8, sizes: Sizes, like: Vector, j: int, count: int, k: int) -> Any:
    layer, part = operands.layer, k // sizes.kc if k else 0
    column_sums = _load_row(layer.column_sums, part * (sizes.n + NR) + j)
    return column_sums, _load_row(layer.scales, j), _load_row(layer.bias, j)


@helper
def _int8_corrected(operands: _Int8, sums: Vector, terms: Any, notes: Any) -> Vector:
    return to_float(sums - terms[0] * _zero_point(notes))


@helper
def _int8_finish(
    operands: _Int8, total: Vector, terms: Any, notes: Any, index: int, count: int
) -> None:
    fetch(operands.y, index + 2 * NR, total)
    _, weight_scales, bias = terms
    scaled = total * weight_scales
    y = fma(scaled, notes[0], bias)
    if operands.layer.has_huge_scale:
        # Where this order overflows, the other does only if the result does.
        y = where(scaled * 0 == 0, y, fma(total * notes[0], weight_scales, bias))
    store(operands.y, index, activated(y, operands.layer.activation), count)


INT8 = Format(
    "int8",
    _Int8,
    BYTES,
    _TILE,
    True,
    False,
    FLOAT32,
    _quantised_rows,
    packed_columns(BYTES),
    _int8_terms,
    _int8_corrected,
    _int8_finish,
)
int8_product = product_kernel(INT8)


class QuantizedLayer(NamedTuple):
    weights: In[np.int8]
    table: In[np.int32]
    """Rows of n + NR: the constant to add to a sum, the weights' zero point, and the
    multiplier's bits. For gemmlowp that is its 31-bit fraction, and the last is its exponent."""
    flip: int
    """What turns the bits of an input into its unsigned value, when added modulo 256."""
    rounding: int
    zero: int
    low: int
    high: int


class _Quantized(NamedTuple):
    x: In[np.uint8]
    y: Out[np.uint8]
    layer: QuantizedLayer
    acc: Out[np.int32]
    """Takes the results instead of y, if there is no rounding."""


@helper
def _shifted_rows(
    operands: Any, sizes: Sizes, i: int, count: int, k: int, depth: int, buffer: Any, notes: Any
) -> Any:
    """Note the sum of each row's part. That is at most 256 vectors, so 16 bits hold a lane's."""
    x, flip, stride = operands.x, operands.layer.flip, row_stride(sizes)
    whole = depth - depth % lanes_of(x)
    for r in range(count):
        row, to = x[(i + r) * sizes.k + k :], buffer[r * stride :]
        rest = load_like(splat(x, 0), row, whole) + flip
        totals = as_integers(where(leading(rest, depth - whole), rest, 0), np.uint16)
        store_integers(to, whole, totals - OFFSET)
        for d in range(0, whole, lanes_of(x)):
            values = as_integers(load(row, d) + flip, np.uint16)
            store_integers(to, d, values - OFFSET)
            totals += values
        notes[r * NOTES] = sum_of_integers(as_integers(totals, np.int32)) - OFFSET * depth
    return buffer, stride


@helper
def _quantized_terms(
    operands: _Quantized, sizes: Sizes, like: Any, j: int, count: int, k: int
) -> Any:
    table, row = operands.layer.table[j:], sizes.n + NR
    return _load_row(table, 0), _load_row(table, row), table[2 * row :], table[3 * row :]


@helper
def _quantized_corrected(operands: _Quantized, sums: Vector, terms: Any, notes: Any) -> Vector:
    return sums - terms[1] * notes[0]


@helper
def _gemmlowp(acc: Vector, fraction: Vector, exponent: Vector) -> Vector:
    power = as_integers(exponent, np.int64)
    left, right = where(power > 0, power, 0), where(power < 0, 0 - power, 0)
    scaled = _clamped(as_integers(acc, np.int64) << left, -(2**31), 2**31 - 1)
    v = (scaled * as_integers(fraction, np.int64) + 2**30) >> 31
    size = (where(v < 0, 0 - v, v) + ((1 << right) >> 1)) >> right
    return as_integers(where(v < 0, 0 - size, size), np.int32)


@helper
def _quantized_finish(
    operands: _Quantized, total: Vector, terms: Any, notes: Any, index: int, count: int
) -> None:
    _, _, _, rounding, zero, low, high = operands.layer
    acc = total + terms[0]
    if rounding == 0:
        store(operands.acc, index, _clamped(acc, low, high), count)
        return
    if rounding == _NEAREST_EVEN:
        scaled = to_float(acc) * from_bits(_load_row(terms[2], 0))
        steps = nearest_integers(minimum(maximum(scaled, low - zero), high - zero))
    else:
        steps = _gemmlowp(acc, _load_row(terms[2], 0), _load_row(terms[3], 0))
        steps = _clamped(steps, low - zero, high - zero)
    store_integers(operands.y, index, steps + zero, count)


QUANTIZED = INT8._replace(
    name="quantized",
    operands=_Quantized,
    partial=BYTES.total,
    rows=_shifted_rows,
    terms=_quantized_terms,
    corrected=_quantized_corrected,
    finish=_quantized_finish,
)
quantized_product = product_kernel(QUANTIZED)


class FixedPointLayer(NamedTuple):
    weights: In[Stored]
    bias: In[Stored]
    fractional_bits: int
    low: int
    high: int


class _FixedPoint(NamedTuple):
    x: In[Stored]
    y: Out[Stored]
    layer: FixedPointLayer


@cache
def fixed_point_format(stored: DType) -> tuple[Format, CompiledKernel]:
    """The order of its terms matters, so the depth must not be cut."""
    steps = fixed_point(stored)
    wide, lanes, least, most = steps.total.type, steps.lanes, *_limits(stored)

    @helper
    def rows(
        operands: Any, sizes: Sizes, i: int, count: int, k: int, depth: int, buffer: Any, notes: Any
    ) -> Any:
        stride = row_stride(sizes)
        for r in range(count):
            for d in range(0, depth, lanes):
                values = load_like(splat(buffer, 0), operands.x, (i + r) * depth + d)
                store_integers(buffer, r * stride + d, values)
        return buffer, stride

    @helper
    def terms(
        operands: _FixedPoint, sizes: Sizes, like: Vector, j: int, count: int, k: int
    ) -> Vector:
        return as_integers(load_like(like, operands.layer.bias, j), wide)

    @helper
    def finish(
        operands: _FixedPoint, total: Vector, bias: Vector, notes: Any, at: int, count: int
    ) -> None:
        layer = operands.layer
        y = _clamped(total, least, most) + bias
        store_integers(operands.y, at, _clamped(y, layer.low, layer.high), count)

    @helper
    def shift(operands: _FixedPoint) -> int:
        return operands.layer.fractional_bits

    stages = rows, packed_columns(steps), terms, unchanged, finish, shift
    form = Format("fixed", _FixedPoint, steps, strip_tile(steps), True, False, steps.total, *stages)
    return form, product_kernel(form)


def _limits(stored: DType) -> tuple[int, int]:
    return int(np.iinfo(stored).min), int(np.iinfo(stored).max)
