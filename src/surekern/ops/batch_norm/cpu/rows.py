"""The loops over a tile of rows. A bundle spans channels, and each column has its own factors."""

from typing import Any

from surekern.cpu.compiler import helper
from surekern.cpu.memory import accumulate, load, load_bundle, store, zero_bundle
from surekern.cpu.types import In, Real, Vector
from surekern.cpu.vector import lanes_of, splat, sum_across
from surekern.ops.batch_norm.cpu.bundles import (
    CAREFUL,
    FACTORS,
    MAX_TERMS,
    OPTIONS,
    PLAIN,
    Helper,
    Tile,
    bundle_at,
    with_terms,
)
from surekern.ops.batch_norm.cpu.planning import Plan


@helper
def _to_columns(plan: Plan, tile: Tile, count: int) -> None:
    """Give each column its channel's first `count` factors."""
    channels, inner = tile.high - tile.low, plan.inner
    for k in range(count):
        values = tile.factors[k * plan.channels + tile.low :]
        for repeat in range(plan.joined):
            columns = tile.column_factors[k * plan.width + repeat * channels * inner :]
            if inner == 1:
                for c in range(0, channels, lanes_of(values)):
                    store(columns, c, load(values, c, channels - c))
            else:
                for c in range(channels):
                    for j in range(c * inner, (c + 1) * inner, lanes_of(values)):
                        store(columns, j, splat(values, values[c]))


@helper
def _from_columns(plan: Plan, tile: Tile) -> None:
    """Add the sums of each channel's columns."""
    channels, inner = tile.high - tile.low, plan.inner
    for k in range(2):
        totals = tile.sums[k * plan.channels + tile.low :]
        columns, lanes = tile.column_sums[k * plan.width :], lanes_of(totals)
        for repeat in range(1, plan.joined):
            for j in range(0, channels * inner, lanes):
                count = channels * inner - j
                accumulate(columns, j, load(columns, repeat * channels * inner + j, count), count)
        if inner == 1:
            for c in range(0, channels, lanes):
                store(totals, c, load(columns, c), channels - c)
        else:
            for c in range(channels):
                total = load(columns, c * inner + (inner & -lanes), inner & lanes - 1)
                for j in range(c * inner, c * inner + (inner & -lanes), lanes):
                    total += load(columns, j)
                totals[c] = sum_across(total)[0]


@helper
def _rows_of(plan: Plan, tile: Tile) -> tuple[int, int, int, int]:
    """Return where the rows start, where the last one ends, their stride and their size."""
    channels, inner, run = plan.channels, plan.inner, plan.inner * plan.joined
    start, end = tile.start * channels + tile.low, (tile.stop - 1) * channels + tile.high
    return start * inner, end * inner, channels * run, (tile.high - tile.low) * run


@helper
def _in_mask(job: Any, plan: Plan, row: int, j: int) -> tuple[int, int]:
    """Return where a row's column is in the mask, and the step to the next row."""
    if plan.inner == 1 or not len(job.mask):
        return row, 1
    step = len(job.mask) // plan.outer
    return row * step + j % plan.inner, step


@helper
def sum_rows(term: Helper, job: Any, plan: Plan, tile: Tile) -> None:
    """Take a few rows together, a bundle wide, so that their sums stay in registers."""
    sums, width, zero, position = tile.column_sums, plan.width, zero_bundle(job.x), tile.start
    lanes, (i, end, stride, size) = lanes_of(zero), _rows_of(plan, tile)
    # The places of the later factors hold the sums of the latest rows.
    shifts, recent, terms = tile.column_factors, tile.column_factors[width:], 0
    _to_columns(plan, tile, 1)
    for j in range(0, 2 * width, lanes):
        store(recent, j, zero)
        store(sums, j, zero)
    while i < end:
        size, count = min(size, end - i), plan.together
        if i + (count - 1) * stride + size > end:
            count = (end - i - size) // stride + 1
        stop, place, j = i + (count - 1) * stride + 1, (position, 1), 0
        whole = 0 if len(job.mask) else size & -lanes
        while j < size:
            at, shift = (i + j, stop + j, stride), load_bundle(shifts, j)
            both = load_bundle(recent, j), load_bundle(recent, width + j)
            if j < whole and tile.plain:
                both = with_terms(term, job, at, lanes, shift, both, place, False, PLAIN)
            elif j < whole:
                both = with_terms(term, job, at, lanes, shift, both, place, False, OPTIONS)
            else:
                place, along = _in_mask(job, plan, position, j), plan.inner > 1
                both = with_terms(term, job, at, size - j, shift, both, place, along, CAREFUL)
            store(recent, j, both[0])
            store(recent, width + j, both[1])
            j += lanes
        i, position, terms = i + count * stride, position + count, terms + count
        if terms >= MAX_TERMS or i >= end:
            terms = 0
            for j in range(0, 2 * width, lanes):
                accumulate(sums, j, load_bundle(recent, j), lanes)
                store(recent, j, zero)
    _from_columns(plan, tile)


@helper
def _factors_at(columns: In[Real], width: int, j: int) -> tuple[Vector, Vector, Vector]:
    return (
        load_bundle(columns, width + j),
        load_bundle(columns, 2 * width + j),
        load_bundle(columns, 3 * width + j),
    )


@helper
def write_rows(write: Helper, job: Any, plan: Plan, tile: Tile) -> None:
    columns, width, position = tile.column_factors, plan.width, tile.start
    lanes, (i, end, stride, size) = lanes_of(zero_bundle(job.x)), _rows_of(plan, tile)
    _to_columns(plan, tile, FACTORS)
    while i < end:
        j, size, place = 0, min(size, end - i), (position, False)
        rewriting = tile.rewriting and size >= lanes
        is_masked = len(job.mask) != 0 and (plan.inner > 1 or job.mask[position] == 0)
        while j < size:
            head = -(i + j) & plan.alignment
            last = -1 if head or is_masked else size - lanes
            while j < (size if rewriting else last + 1):
                j = min(j, last)
                shifted = load_bundle(job.x, i + j) - load_bundle(columns, j)
                if tile.plain:
                    write(job, i + j, lanes, shifted, _factors_at(columns, width, j), place, PLAIN)
                else:
                    write(
                        job, i + j, lanes, shifted, _factors_at(columns, width, j), place, OPTIONS
                    )
                j += lanes
            count = head if head else lanes
            count = min(count, size - j)
            if count:
                part = _in_mask(job, plan, position, j)[0], plan.inner > 1
                shifted = bundle_at(job.x, i + j, part, CAREFUL) - load_bundle(columns, j)
                write(job, i + j, count, shifted, _factors_at(columns, width, j), part, CAREFUL)
                j += count
        i, position = i + stride, position + 1
