"""The float formats: packed strips, unpacked dot products, and strips packed during the call."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from surekern.core.numbers import COMPUTED_IN, DType
from surekern.cpu import arithmetic
from surekern.cpu.compiler import CompiledKernel, helper
from surekern.cpu.conversions import load_as_wide, read_only
from surekern.cpu.emit import Function
from surekern.cpu.gelu import gelu
from surekern.cpu.memory import load, load_like, store
from surekern.cpu.products import dot_tile, fetch, strip_tile
from surekern.cpu.target import PAIRS_BFLOAT16
from surekern.cpu.tiles import copy_transposed
from surekern.cpu.types import In, Out, Real, Stored, Vector
from surekern.cpu.vector import lanes_of, maximum, minimum, splat
from surekern.ops.fully_connected.checks import INTERLEAVED_BYTES
from surekern.ops.fully_connected.cpu.driver import Format, Sizes, product_kernel, row_stride
from surekern.ops.fully_connected.cpu.strips import packed_columns

ACTIVATIONS = {None: 0, "relu": 1, "relu6": 2, "gelu": 3}
_RELU6, _GELU = ACTIVATIONS["relu6"], ACTIVATIONS["gelu"]

_ROWS_AHEAD, _STEPS_OF_A_RUN = 8, 16

ARRANGEMENTS = "out_in", "in_out", "in_place", "interleaved"
"""The layouts of unpacked weights. "in_place" is "in_out" that is better not packed."""
_OUT_IN, _IN_OUT, _IN_PLACE, _INTERLEAVED = range(len(ARRANGEMENTS))


class Layer(NamedTuple):
    weights: In[Stored]
    bias: In[Real]
    """Empty if there is none."""
    activation: int


class _Operands(NamedTuple):
    x: In[Stored]
    y: Out[Stored]
    layer: Layer


class _Paired(NamedTuple):
    x: In[np.uint16]
    """bfloat16's bits."""
    y: Out[Stored]
    layer: Layer


class _General(NamedTuple):
    x: In[Stored]
    """Empty for all ones."""
    y: Out[Stored]
    layer: Layer
    x_transposed: bool
    """x is (k, m), not (m, k)."""
    arrangement: int


@helper
def activated(y: Vector, activation: int) -> Vector:
    if activation == 0:
        return y
    if activation == _GELU:
        return gelu(y)
    return minimum(6.0 if activation == _RELU6 else math.inf, maximum(0, y))


@helper
def bias_terms(operands: Any, sizes: Sizes, like: Vector, j: int, count: int, k: int) -> Vector:
    bias = operands.layer.bias
    return load_as_wide(like, bias, j, count) if len(bias) else splat(like, 0)


@helper
def unchanged(operands: Any, sums: Vector, terms: Any, notes: Out[Any]) -> Vector:
    return sums


@helper
def _finish(
    operands: Any, total: Vector, bias: Vector, notes: Out[Real], index: int, count: int
) -> None:
    fetch(operands.y, index + 2 * lanes_of(total), total)
    store(operands.y, index, activated(total + bias, operands.layer.activation), count)


@helper
def _rows_in_place(
    operands: Any, sizes: Sizes, i: int, count: int, k: int, depth: int, buffer: Any, notes: Any
) -> Any:
    return operands.x[i * sizes.k + k :], sizes.k


@helper
def _rows_widened(
    operands: Any, sizes: Sizes, i: int, count: int, k: int, depth: int, buffer: Any, notes: Any
) -> Any:
    x, stride = operands.x, row_stride(sizes)
    for r in range(count):
        start = (i + r) * sizes.k + k
        for d in range(0, depth, lanes_of(x)):
            store(buffer, r * stride + d, load_like(splat(x, 0), x, start + d))
    return read_only(buffer), stride


@helper
def _rows_paired(
    operands: Any, sizes: Sizes, i: int, count: int, k: int, depth: int, buffer: Any, notes: Any
) -> Any:
    x, stride = operands.x, row_stride(sizes)
    for r in range(count):
        start = (i + r) * sizes.k + k
        for d in range(0, depth, lanes_of(x)):
            store(buffer, r * stride + d, load(x, start + d, depth - d))
    return buffer, stride


@helper
def _columns_in_place(
    operands: Any, sizes: Sizes, j: int, count: int, k: int, depth: int, buffer: Any
) -> Any:
    return operands.layer.weights[j * sizes.k + k :], sizes.k, 0


def _general_rows(untransposed: Function) -> Function:
    @helper
    def rows(
        operands: Any, sizes: Sizes, i: int, count: int, k: int, depth: int, buffer: Any, notes: Any
    ) -> Any:
        x, stride, m = operands.x, row_stride(sizes), len(operands.y) // sizes.n
        if not len(x):
            for d in range(0, depth, lanes_of(x)):
                store(buffer, d, splat(x, 1))
            return read_only(buffer), 0
        if not operands.x_transposed:
            return untransposed(operands, sizes, i, count, k, depth, buffer, notes)
        for d in range(0, depth, lanes_of(x)):
            for r in range(0, count, lanes_of(x)):
                source, to = x[(k + d) * m + i + r :], buffer[r * stride + d :]
                copy_transposed(source, m, depth - d, count - r, to, stride)
        return read_only(buffer), stride

    return rows


def _general_columns(stored: DType) -> Function:
    run = INTERLEAVED_BYTES // stored.itemsize

    @helper
    def packed_now(
        operands: Any, sizes: Sizes, j: int, count: int, k: int, depth: int, buffer: Any
    ) -> Any:
        weights, lanes, like = operands.layer.weights, lanes_of(buffer), splat(buffer, 0)
        # Room for a whole last square, and an odd number of cache lines.
        stride, unit = (depth + lanes - 1) // lanes * lanes + 2, min(run, lanes)
        if operands.arrangement == _OUT_IN:
            for c in range(0, count, lanes):
                for d in range(0, depth, lanes):
                    source, to = (j + c) * sizes.k + k + d, buffer[c * stride + d * lanes :]
                    copy_transposed(weights[source:], sizes.k, count - c, depth - d, to, lanes)
        elif operands.arrangement == _INTERLEAVED:
            # The memory delivers several runs at once sooner than one after another.
            for first in range(0, depth, _STEPS_OF_A_RUN):
                for c in range(0, count, unit):
                    source = ((j + c) & -run) * sizes.k + k * run + ((j + c) & (run - 1))
                    to = buffer[(c & -lanes) * stride + (c & (lanes - 1)) :]
                    for d in range(first, min(first + _STEPS_OF_A_RUN, depth)):
                        fetch(weights, source + (d + 4 * _STEPS_OF_A_RUN) * run, like)
                        store(to, d * lanes, load(weights, source + d * run, unit), unit)
        else:
            for d in range(depth):
                start = (k + d) * sizes.n + j
                for c in range(0, count, lanes):
                    fetch(weights, start + c + _ROWS_AHEAD * sizes.n, like)
                    store(buffer, c * stride + d * lanes, load_like(like, weights, start + c))
        return read_only(buffer), stride, lanes

    @helper
    def packed_if_need_be(
        operands: Any, sizes: Sizes, j: int, count: int, k: int, depth: int, buffer: Any
    ) -> Any:
        weights, start = operands.layer.weights, k * sizes.n + j
        # A tile reads whole vectors, which must end within the span.
        inside = start + (depth - 1) * sizes.n + count + -count % lanes_of(buffer) <= len(weights)
        if operands.arrangement == _IN_PLACE and depth > 0 and inside:
            return weights[start:], 1, sizes.n
        return packed_now(operands, sizes, j, count, k, depth, buffer)

    return packed_if_need_be if stored == COMPUTED_IN[stored] else packed_now


def _float_format(name: str, steps: arithmetic.Arithmetic, **parts: Any) -> Format:
    usual: dict[str, Any] = {"operands": _Operands, "packs_rows": False, "packs_columns": False}
    usual |= {"terms": bias_terms, "corrected": unchanged, "finish": _finish}
    return Format(name, arithmetic=steps, partial=steps.total, **usual | parts)


@cache
def packed(stored: DType) -> tuple[Format, CompiledKernel]:
    """The weights are in strips."""
    steps, is_half = arithmetic.floats(stored), stored != COMPUTED_IN[stored]
    rows = _rows_widened if is_half else _rows_in_place
    operands: type = _Operands
    if stored.name == "bfloat16" and PAIRS_BFLOAT16:
        steps, rows, operands = arithmetic.bfloat16_pairs(), _rows_paired, _Paired
    form = _float_format(
        "packed",
        steps,
        operands=operands,
        tile=strip_tile(steps),
        packs_rows=is_half,
        rows=rows,
        columns=packed_columns(steps),
    )
    return form, product_kernel(form)


@cache
def dotted(stored: DType) -> tuple[Format, CompiledKernel]:
    """The weights are (n, k), and nothing is packed. No part of k is under a vector."""
    steps = arithmetic.floats(stored)
    form = _float_format(
        "dotted", steps, tile=dot_tile(steps), rows=_rows_in_place, columns=_columns_in_place
    )
    return form, product_kernel(form)


@cache
def general(stored: DType) -> tuple[Format, CompiledKernel]:
    """Either operand may be transposed, and each block of the weights is packed as it comes."""
    steps = arithmetic.floats(COMPUTED_IN[stored])
    form = _float_format(
        f"general_{stored.name}",
        steps,
        operands=_General,
        tile=strip_tile(steps, fetches=False),
        packs_rows=True,
        packs_columns=True,
        rows=_general_rows(_rows_in_place if stored == steps.total else _rows_widened),
        columns=_general_columns(stored),
    )
    return form, product_kernel(form)
