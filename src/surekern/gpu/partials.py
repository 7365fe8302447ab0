"""Adding up the partial sums of programs, in a fixed order and so without atomics."""

import triton
import triton.language as tl
from torch import Tensor

from surekern.gpu.launch import launch
from surekern.gpu.numbers import blocks_of, store_real

_TILE_VALUES = 2048


@triton.jit(do_not_specialize=["parts", "columns"])
def _add_partials(
    partials: tl.tensor,
    total: tl.tensor,
    parts: tl.tensor,
    columns: tl.tensor,
    scale: tl.float64,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((PARTS, COLUMNS), tl.float64)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS).to(tl.int64)[:, None]
        inside = (part < parts) & (column < columns)
        sums += tl.load(partials + part * columns + column, inside, 0)
    store_real(total, column, tl.sum(sums, 0) * scale, column < columns)


def add_partials(partials: Tensor, parts: int, total: Tensor, scale: float = 1.0) -> None:
    """Set `total` to the scaled sum of the first `parts` arrays of its size in `partials`."""
    columns = total.numel()
    down = 8 if parts <= 64 else 256
    across = _TILE_VALUES // down
    programs = blocks_of(across, columns)
    launch(_add_partials, programs, 8, (partials, total), parts, columns, scale, down, across)
