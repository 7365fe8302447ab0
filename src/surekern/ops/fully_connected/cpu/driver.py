"""The one blocked matrix product. It owns blocking, edges and threads, and a `Format` the rest.

The result is m rows by n columns, of depth k. A task takes some rows and some columns, and goes
through the depth `kc` at a time. Within that, a *block* of `nc` columns stays in the second-level
cache while each tile of rows passes along it, and meanwhile the next block is fetched.

Each `kc` terms are summed alone and then added to those before. Nothing else in the blocking, and
nothing in the division into tasks, changes a result's bits.
"""

from typing import Any, NamedTuple

import numpy as np

from surekern.core.numbers import DType
from surekern.cpu.arithmetic import Arithmetic
from surekern.cpu.compiler import CompiledKernel, helper, kernel
from surekern.cpu.emit import Function
from surekern.cpu.launch import even_task, launch, workers_of
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import store
from surekern.cpu.products import WHOLE_SHARE, Tile
from surekern.cpu.scratch import Scratch, carve, on_stack
from surekern.cpu.target import ISA
from surekern.cpu.team import Team
from surekern.cpu.vector import lanes_of, splat

# Each row's share of a worker's `notes`.
NOTES = 4
# A row of packed inputs has this much room past its end, in items.
SLACK = 64
# Workers' parts of each space are multiples of this many items, so they share no cache line.
_APART = 16

# Tuned on Zen 3. Two blocks take half of the smallest second-level cache that is common.
BLOCK_BYTES = 128 << 10
# The most columns whose unfinished sums a task keeps.
_MAX_PARTIAL_COLUMNS = 1024
# A large job has several tasks for each worker, so that a slow core takes fewer.
_TASK_NS, _MAX_ROUNDS = 300_000, 4
# With this many rows in a part, reading byte weights again costs less than quantising x again.
_BYTE_ROWS = 48
# Where parts of a row of y meet, two cores fight over a cache line. That costs like this much of x.
_EDGE_DEPTH = 128


@helper
def _no_shift(operands: Any) -> int:
    return 0


class Format(NamedTuple):
    """The helpers that the driver calls. Each takes the format's `operands` first."""

    name: str
    operands: type
    arithmetic: Arithmetic
    tile: Tile
    packs_rows: bool
    packs_columns: bool
    partial: DType
    """The type of unfinished sums, and of `notes`."""
    rows: Function
    """(sizes, i, count, k, depth, buffer, notes) -> (a, a_row), for `count` rows from row i.

    It may keep `NOTES` numbers about each row. A count of 0 means that `buffer` has the rows.
    """
    columns: Function
    """(sizes, j, count, k, depth, buffer) -> (b, b_column, b_step), for columns from j on."""
    terms: Function
    """(sizes, like, j, count, k) -> whatever the next two need of a tile's columns, as wide as
    the vector `like`."""
    corrected: Function
    """(sums, terms, notes) -> a row of a tile's sums as `partial`, given its row's notes."""
    finish: Function
    """(total, terms, notes, index, count): write `count` results."""
    shift: Function = _no_shift
    """() -> the tile's shift."""


class Sizes(NamedTuple):
    n: int
    k: int
    mc: int
    """The most rows in a task."""
    nc: int
    """A multiple of the tile's `nr`."""
    kc: int
    """A multiple of the arithmetic's group, and at least 1."""


class _Plan(NamedTuple):
    m: int
    row_parts: int
    column_parts: int
    rows_size: int
    columns_size: int
    partials_row: int
    tallest: int


class _Block(NamedTuple):
    i: int
    j: int
    k: int
    m: int
    n: int
    depth: int


def block_columns(tile: Tile, column_bytes: int, block_bytes: int = BLOCK_BYTES) -> int:
    """Return the `nc` that fills a block."""
    return max(1, block_bytes // (tile.nr * column_bytes)) * tile.nr


def nanoseconds(arithmetic: Arithmetic, n: int, k: int) -> tuple[float, float]:
    """Estimate one core's time for a product: for each row, and for reading the weights."""
    steps = (n / arithmetic.lanes + 1) * (k / arithmetic.group + 8)
    return steps * 0.15 * (1 + arithmetic.spare / 2), n * k * arithmetic.right.itemsize * 0.01


def _storage(dtype: DType) -> Any:
    """Return the NumPy type of a buffer for such items."""
    return np.uint16 if dtype.name in ("float16", "bfloat16") else dtype.type


def _block_helper(form: Format) -> Function:
    multiply, mr, nr, load_row = form.tile
    terms_of, corrected, finish, shift_of = form.terms, form.corrected, form.finish, form.shift
    # With fewer rows the memory is the limit, and the CPU's own fetching does better.
    fetch_from = 3 if form.arithmetic.spare else mr + 1

    @helper
    def multiply_block(
        operands: Any, sizes: Sizes, block: _Block, left: Any, right: Any, kept: Any
    ) -> None:
        (i0, j0, k, m, n, depth), (a, a_row), (b, b_column, b_step) = block, left, right
        sums, partials, partials_row, notes = kept
        # Tiles of nearly equal heights: a low one has too few sums to hide their latency.
        tiles = divided_up(m, mr)
        low, taller, i = m // tiles, m % tiles, 0
        share = WHOLE_SHARE // tiles if m >= fetch_from else 0
        for t in range(tiles):
            rows, inputs = low + (t < taller), a[i * a_row :]
            for j in range(0, n, nr):
                count, done = min(nr, n - j), 0
                while done < count:
                    at = (j + done) * b_column
                    ahead = n * b_column - at + (t * n * b_column + at) * share // WHOLE_SHARE
                    done += multiply(
                        rows, count - done, depth, inputs, a_row, b[at:], b_column, b_step,
                        sums[done:], shift_of(operands), ahead, share,
                    )  # fmt: skip
                terms = terms_of(operands, sizes, load_row(sums, 0), j0 + j, count, k)
                for r in range(i, i + rows):
                    about, place = notes[r * NOTES :], r * partials_row + j
                    total = corrected(operands, load_row(sums, (r - i) * nr), terms, about)
                    if k > 0:
                        total += load_row(partials, place)
                    if k + depth < sizes.k:
                        store(partials, place, total)
                    else:
                        finish(operands, total, terms, about, (i0 + r) * sizes.n + j0 + j, count)
            i += rows

    return multiply_block


def _task_helper(form: Format) -> Function:
    multiply_block, rows_of, columns_of = _block_helper(form), form.rows, form.columns
    total_type, nr, tile_size = (
        form.arithmetic.total.type,
        form.tile.nr,
        form.tile.mr * form.tile.nr,
    )

    @even_task
    def run_task(
        task: int, worker: int, operands: Any, sizes: Sizes, plan: _Plan, spaces: Any
    ) -> None:
        all_rows, all_columns, all_partials, all_notes, held = spaces
        row_part, column_part = task // plan.column_parts, task % plan.column_parts
        i = row_part * plan.m // plan.row_parts
        m = (row_part + 1) * plan.m // plan.row_parts - i
        units = divided_up(sizes.n, nr)
        first = column_part * units // plan.column_parts * nr
        end = min((column_part + 1) * units // plan.column_parts * nr, sizes.n)
        buffer = all_rows[worker * plan.rows_size :]
        strips = all_columns[worker * plan.columns_size :]
        partials = all_partials[worker * plan.tallest * plan.partials_row :]
        notes, sums = all_notes[worker * plan.tallest * NOTES :], on_stack(total_type, tile_size)
        # Spare lanes are computed too, and whatever was on the stack may be subnormal and slow.
        for at in range(0, tile_size, lanes_of(sums)):
            store(sums, at, splat(sums, 0), tile_size - at)
        k = 0
        while k < max(sizes.k, 1) and m > 0:
            depth = min(sizes.kc, sizes.k - k)
            count = 0 if held[_APART * worker] == i and depth == sizes.k else m
            left = rows_of(operands, sizes, i, count, k, depth, buffer, notes)
            held[_APART * worker], j = i, first
            while j < end:
                n = min(sizes.nc, end - j)
                right = columns_of(operands, sizes, j, n, k, depth, strips)
                kept = sums, partials[min(j - first, plan.partials_row) :], plan.partials_row, notes
                multiply_block(operands, sizes, _Block(i, j, k, m, n, depth), left, right, kept)
                j += n
            k += sizes.kc

    return run_task


@helper
def _parts(
    m: int, sizes: Sizes, nr: int, workers: int, work: int, of_bytes: bool
) -> tuple[int, int]:
    """Return how many parts the rows and the columns are cut into."""
    rows = divided_up(m, sizes.mc)
    columns = divided_up(sizes.n, _MAX_PARTIAL_COLUMNS) if sizes.k > sizes.kc else 1
    if workers > 1:
        wanted = workers * min(1 + work // (workers * _TASK_NS), _MAX_ROUNDS)
        while rows * columns < wanted or (
            rows * columns < 8 * workers and rows * columns % workers
        ):
            # Each part of the rows reads all of the weights, and each of the columns all of x.
            tall = of_bytes and m >= _BYTE_ROWS * (rows + 1)
            narrow = m * columns * (sizes.k + _EDGE_DEPTH) > 2 * sizes.n * rows * sizes.k
            if tall or narrow or columns * nr >= sizes.n:
                rows += 1
            else:
                columns += 1
    return rows, columns


def product_kernel(form: Format) -> CompiledKernel:
    """Return the entry point `(scratch, team, work, m, sizes, operands)`, for m and n above 0.

    `work` is the estimate that chose the team.
    """
    run_task, nr = _task_helper(form), form.tile.nr
    left_type, partial_type = _storage(form.arithmetic.left), form.partial.type
    right_type, of_bytes = _storage(form.arithmetic.right), form.arithmetic.right.itemsize == 1
    packs_rows, packs_columns, lanes = form.packs_rows, form.packs_columns, form.arithmetic.lanes

    def product(
        scratch: Scratch, team: Team, work: float, m: int, sizes: Sizes, operands: Any
    ) -> int:
        workers = workers_of(team)
        row_parts, column_parts = _parts(m, sizes, nr, workers, int(work), of_bytes)
        tallest = divided_up(divided_up(m, row_parts), _APART) * _APART
        widest = divided_up(divided_up(sizes.n, nr), column_parts) * nr
        rows_size = tallest * row_stride(sizes) if packs_rows else 0
        columns_size = (min(sizes.nc, widest) * row_stride(sizes) + lanes * lanes) * packs_columns
        partials_row = widest + _APART if sizes.k > sizes.kc else 0
        rows, used = carve(scratch, 0, left_type, workers * rows_size)
        columns, used = carve(scratch, used, right_type, workers * columns_size)
        partials, used = carve(scratch, used, partial_type, workers * tallest * partials_row)
        notes, used = carve(scratch, used, partial_type, workers * tallest * NOTES)
        held, used = carve(scratch, used, np.int64, _APART * workers)
        if used > len(scratch):
            return -used
        for worker in range(workers):
            held[_APART * worker] = -1
        plan = _Plan(m, row_parts, column_parts, rows_size, columns_size, partials_row, tallest)
        spaces = rows, columns, partials, notes, held
        launch(team, run_task, row_parts * column_parts, operands, sizes, plan, spaces)
        return 0

    product.__annotations__["operands"] = form.operands
    product.__name__ = product.__qualname__ = f"{form.name}_{form.arithmetic.name}_{ISA.name}"
    return kernel(product)


@helper
def row_stride(sizes: Sizes) -> int:
    """The distance between packed rows: an odd multiple of `SLACK`, which spreads cache sets."""
    return (divided_up(sizes.kc, SLACK) + 1 | 1) * SLACK
