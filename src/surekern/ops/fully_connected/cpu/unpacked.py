"""The products whose weights are read afresh at each call.

Each kernel has a form `direct`. That takes the stored type, M, N, K and the layout of the weights'
memory, and returns a function of the kernel's arguments and outputs, or None.
"""

import math
from functools import lru_cache
from typing import Any

from surekern.core.numbers import COMPUTED_IN, Array, DType
from surekern.cpu.emit import Function
from surekern.cpu.scratch import with_scratch
from surekern.cpu.target import ISA
from surekern.cpu.team import team_for
from surekern.ops.fully_connected.cpu import floats
from surekern.ops.fully_connected.cpu.driver import BLOCK_BYTES, Sizes, block_columns, nanoseconds
from surekern.ops.fully_connected.cpu.floats import ACTIVATIONS, ARRANGEMENTS
from surekern.ops.fully_connected.cpu.strips import depth_blocks, task_rows

# Tuned on Zen 3. Up to this many rows, packing (N, K) or (K, N) weights costs more than it saves.
_DOTTED_ROWS, _SHALLOW_ROWS = 24, 12
# So few rows of (K, N) weights are read where they lie, as are more with so few items.
_SHALLOW, _SHALLOW_ITEMS = 16, 8 << 10
# Deeper than this, so many short sums would lose accuracy as they were added.
_SHALLOW_DEPTH = 1 << 14
# Likewise, the most terms in one dot product.
_DOTTED_DEPTH = 1 << 14
# Such a block of weights stays in the first-level cache.
_DOTTED_BLOCK_BYTES = 16 << 10
# Weights that are packed during a call are packed again for each task's rows.
_GENERAL_TASK_BYTES = 2 << 20


def _lanes(stored: DType) -> int:
    return ISA.vector_bytes // COMPUTED_IN[stored].itemsize


def few_outputs(stored: DType, n: int, k: int) -> bool:
    """Say whether vectors are better filled along the depth than across the outputs."""
    return n <= _lanes(stored) and k >= 16 * _lanes(stored)


def dotted(stored: DType, n: int, k: int) -> tuple[Any, Any, Sizes]:
    form, products = floats.dotted(stored)
    # With so few parts, the last is never shorter than a vector.
    kc = depth_blocks(k, max(_DOTTED_DEPTH, 8 * math.isqrt(k)), 16)
    nc = block_columns(form.tile, kc * stored.itemsize, _DOTTED_BLOCK_BYTES)
    return products, form.arithmetic, Sizes(n, k, task_rows(kc, stored.itemsize), nc, kc)


def _general(stored: DType, m: int, n: int, k: int, layout: str) -> tuple[Any, Any, Sizes, str]:
    form, products = floats.general(stored)
    size = form.arithmetic.total.itemsize
    # A shallow block is wide, so the rows of (K, N) weights are read in long runs.
    shallow = layout == "in_out" and (k <= _SHALLOW or (m <= _SHALLOW_ROWS and k <= _SHALLOW_DEPTH))
    most = min(max(_SHALLOW, _SHALLOW_ITEMS // n) if shallow else k + 1, 4096 // size)
    kc = depth_blocks(k, most, 16)
    nc = block_columns(form.tile, kc * size, min(BLOCK_BYTES, 4096 * kc))
    sizes = Sizes(n, k, task_rows(kc, size, _GENERAL_TASK_BYTES), nc, kc)
    return products, form.arithmetic, sizes, "in_place" if shallow else layout


@lru_cache(maxsize=1024)
def _product(
    stored: DType, m: int, n: int, k: int, layout: str, x_transposed: bool = False
) -> Function:
    """Return the function of x, weights, bias, activation and y. An x of None is all ones."""
    if not (m and n):
        return lambda *arguments: None
    if layout != "interleaved" and 1 in (n, k):
        # Both layouts hold, and one of them fills the vectors.
        layout = "out_in" if k > 1 else "in_out"
    flags: tuple[Any, ...] = ()
    few_rows = m <= _DOTTED_ROWS and k >= 4 * _lanes(stored)
    if layout == "out_in" and not x_transposed and (few_rows or few_outputs(stored, n, k)):
        products, arithmetic, sizes = dotted(stored, n, k)
    else:
        products, arithmetic, sizes, arrangement = _general(stored, m, n, k, layout)
        flags = x_transposed and m > 1 and k > 1, ARRANGEMENTS.index(arrangement)
    each_row, reading = nanoseconds(arithmetic, n, k)
    product, work = products[stored], m * each_row + reading

    def multiply(x: Any, weights: Any, bias: Any, activation: str | None, y: Any) -> None:
        operands = (x, y, (weights, bias, ACTIVATIONS[activation])) + flags  # noqa: RUF005
        with_scratch(product, team_for(work), work, m, sizes, operands)

    return multiply


@lru_cache(maxsize=1024)
def _gradients(stored: DType, m: int, n: int, k: int, layout: str) -> Function | None:
    if layout == "interleaved":
        return None
    of_x = _product(stored, m, k, n, "in_out" if layout == "out_in" else "out_in")
    of_bias = _product(stored, 1, n, m, "in_out", True)
    # One column of d_weights is better found as one row.
    of_weights = of_bias if k == 1 else _product(stored, n, k, m, "in_out", True)

    def run(dy: Any, x: Any, weights: Any, d_x: Any, d_weights: Any, d_bias: Any) -> None:
        if d_x is not None:
            of_x(dy, weights, None, None, d_x)
        if d_weights is not None:
            of_weights(*((x, dy) if k == 1 else (dy, x)), None, None, d_weights)
        if d_bias is not None:
            of_bias(None, dy, None, None, d_bias)

    return run


def _layout(weights: Array | None) -> str:
    return "out_in" if weights is None or weights.flags.c_contiguous else "in_out"


def fully_connected(
    x: Array, weights: Array, bias: Array | None, activation: str | None, *, out: tuple[Array]
) -> None:
    multiply = _product(x.dtype, math.prod(x.shape[:-1]), *weights.shape, _layout(weights))
    multiply(x, weights, bias, activation, *out)


def fully_connected_backward(
    dy: Array, x: Array | None, weights: Array | None, *, out: tuple[Array | None, ...]
) -> None:
    k = next((each.shape[-1] for each in (x, weights) if each is not None), 0)
    run: Any = _gradients(dy.dtype, math.prod(dy.shape[:-1]), dy.shape[-1], k, _layout(weights))
    run(dy, x, weights, *out)


vars(fully_connected)["direct"] = _product
vars(fully_connected_backward)["direct"] = _gradients
