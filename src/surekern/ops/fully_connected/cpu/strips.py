"""Weights packed once, in the order in which the driver reads them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from surekern.core.numbers import Array, DType
from surekern.cpu.arithmetic import Arithmetic
from surekern.cpu.compiler import helper
from surekern.cpu.emit import Function
from surekern.cpu.products import Tile
from surekern.cpu.scratch import with_scratch
from surekern.cpu.team import team_for
from surekern.cpu.types import Out
from surekern.ops.fully_connected.cpu.driver import Sizes, block_columns, nanoseconds

# Tuned on Zen 3: the bytes of a column that a tile takes at once, and of all a task's rows.
# The sums of quantised rows, in integers.py, would overflow with a longer column.
_COLUMN_BYTES = 4096
_TASK_BYTES = 768 << 10
# Strips are this many steps longer than they need be, so that they start in different cache sets.
_SKEW = 4
_ALIGNMENT = 64


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return zeros that start on a cache line."""
    memory = np.zeros(int(np.prod(shape)) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def depth_blocks(k: int, most: int, unit: int = 1) -> int:
    """Return the `kc` that cuts k into nearly equal parts, of at most `most` and whole units."""
    parts = max(1, -(-k // most))
    return max(1, -(-k // (parts * unit))) * unit


def task_rows(kc: int, itemsize: int, task_bytes: int = _TASK_BYTES) -> int:
    """Return the `mc` that fills a task."""
    return max(6, min(task_bytes // (kc * itemsize), 1024))


def strip_sizes(arithmetic: Arithmetic, tile: Tile, n: int, k: int, whole: bool = False) -> Sizes:
    """Return the blocking of packed weights. `whole` sums must not be cut."""
    most = max(k, 1) if whole else _COLUMN_BYTES // arithmetic.right.itemsize
    kc = depth_blocks(k, most, arithmetic.group)
    nc = block_columns(tile, kc * arithmetic.right.itemsize)
    return Sizes(n, k, task_rows(kc, arithmetic.left.itemsize), nc, kc)


def in_strips(weights: Array, arithmetic: Arithmetic, sizes: Sizes) -> Array:
    """Return (N, K) weights as [part of the depth][strip][step][lane][group], padded with zeros."""
    lanes, group, (n, k, _, _, kc) = arithmetic.lanes, arithmetic.group, sizes
    parts, strips, steps = max(1, -(-k // kc)), -(-n // lanes), kc // group
    packed = aligned_zeros((parts, strips, steps + _SKEW, lanes, group), weights.dtype)
    # A group is moved as one word, and a few strips at a time, in the cache.
    words = packed.view(f"u{group * weights.itemsize}")[..., 0]
    run = max(1, (256 << 10) // (lanes * parts * kc * weights.itemsize))
    for first in range(0, strips, run):
        rows = weights[first * lanes : (first + run) * lanes]
        padded = np.zeros((-(-len(rows) // lanes) * lanes, parts * kc), weights.dtype)
        padded[: len(rows), :k] = rows
        source = padded.view(words.dtype).reshape(-1, lanes, parts, steps)
        words[:, first : first + run, :steps] = source.transpose(2, 0, 3, 1)
    return packed


def from_strips(packed: Array, sizes: Sizes) -> Array:
    parts, strips, _, lanes, _ = packed.shape
    rows = packed[:, :, :-_SKEW].transpose(1, 3, 0, 2, 4).reshape(strips * lanes, parts * sizes.kc)
    return rows[: sizes.n, : sizes.k].copy()


def packed_columns(arithmetic: Arithmetic) -> Function:
    """Make a format's `columns`, for operands whose `weights` are in strips."""
    lanes = arithmetic.lanes
    skew, step = _SKEW * arithmetic.group, lanes * arithmetic.group

    @helper
    def columns(
        operands: Any, sizes: Sizes, j: int, count: int, k: int, depth: int, buffer: Out[Any]
    ) -> Any:
        before = k // sizes.kc * ((sizes.n + lanes - 1) // lanes * lanes) + j
        return operands.layer.weights[before * (sizes.kc + skew) :], sizes.kc + skew, step

    return columns


def runner(
    products: Mapping[DType, Function], arithmetic: Arithmetic, sizes: Sizes, layer: tuple[Any, ...]
) -> Function:
    """Return the `Packed.run` of a kernel whose operands are (x, y, layer)."""
    n, (each_row, reading) = sizes.n, nanoseconds(arithmetic, sizes.n, sizes.k)

    def run(x: Any, y: Any, stored: DType | None = None) -> None:
        stored, size = (x.dtype, y.size) if stored is None else (stored, y[1])
        if size:
            work = size // n * each_row + reading
            with_scratch(products[stored], team_for(work), work, size // n, sizes, (x, y, layer))

    return run
