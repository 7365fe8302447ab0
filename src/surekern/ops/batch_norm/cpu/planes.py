"""The loops over a tile of long planes. A bundle holds one channel, with its factors at hand."""

from typing import Any, NamedTuple

from surekern.cpu.compiler import helper
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import fold, load_bundle, zero_bundle
from surekern.cpu.types import Vector
from surekern.cpu.vector import lanes_of, splat, sum_across, widen
from surekern.ops.batch_norm.cpu.bundles import (
    CAREFUL,
    MAX_TERMS,
    OPTIONS,
    PLAIN,
    Helper,
    Sums,
    Tile,
    bundle_at,
    with_terms,
)
from surekern.ops.batch_norm.cpu.planning import Plan


class _Piece(NamedTuple):
    """Whole bundles of one channel, or part of one, in each of a few samples."""

    base: int
    """Position p of the first sample is at base + p."""
    start: int
    stop: int
    samples: int


@helper
def _sum_piece(term: Helper, job: Any, plan: Plan, piece: _Piece, shift: Vector, care: int) -> Sums:
    """Go along one sample's plane, or across those of a few, which the CPU fetches sooner.

    The sums start and end here. Shared with the loops of another `care`, they would be spilled.
    """
    (base, p, stop, samples), lanes, zero = piece, lanes_of(shift), splat(shift, 0)
    along = samples == 1 and stop - p >= lanes
    step, in_mask = (lanes, lanes) if along else (plan.channels * plan.inner, plan.inner)
    reach, both = stop - p if along else samples * step, (zero, zero)
    while p < stop:
        at, count = (base + p, base + p + reach, step), stop - p if care == CAREFUL else lanes
        both = with_terms(term, job, at, count, shift, both, (p, in_mask), True, care)
        p += reach if along else lanes
    return fold(both[0]), fold(both[1])


@helper
def sum_planes(term: Helper, job: Any, plan: Plan, tile: Tile) -> None:
    channels, inner, sums, zero = plan.channels, plan.inner, tile.sums, zero_bundle(job.x)
    lanes, last = lanes_of(zero), divided_up(tile.stop, inner)
    longest = MAX_TERMS // plan.together * lanes
    for c in range(tile.low, tile.high):
        sums[c] = sums[channels + c] = 0
    for n in range(tile.start // inner, last, plan.together):
        start, stop = max(tile.start, n * inner), min(tile.stop, (n + 1) * inner)
        samples = min(plan.together, last - n)
        for c in range(tile.low, tile.high):
            shift, base = splat(zero, tile.factors[c]), (n * (channels - 1) + c) * inner
            p, first, second = start, fold(zero), fold(zero)
            while p < stop:
                size = min(longest, (stop - p) & -lanes)
                piece = _Piece(base, p, p + size if size else stop, samples)
                if len(job.mask) or not size:
                    both = _sum_piece(term, job, plan, piece, shift, CAREFUL)
                elif tile.plain:
                    both = _sum_piece(term, job, plan, piece, shift, PLAIN)
                else:
                    both = _sum_piece(term, job, plan, piece, shift, OPTIONS)
                p, first, second = piece.stop, first + both[0], second + both[1]
                if p == stop or size == longest:
                    sums[c] += sum_across(widen(first))[0]
                    sums[channels + c] += sum_across(widen(second))[0]
                    first = second = fold(zero)


@helper
def write_planes(write: Helper, job: Any, plan: Plan, tile: Tile) -> None:
    channels, inner, values, zero = plan.channels, plan.inner, tile.factors, zero_bundle(job.x)
    lanes = lanes_of(zero)
    for n in range(tile.start // inner, divided_up(tile.stop, inner)):
        start, stop = max(tile.start, n * inner), min(tile.stop, (n + 1) * inner)
        rewriting = tile.rewriting and stop - start >= lanes
        for c in range(tile.low, tile.high):
            shift, base = splat(zero, values[c]), (n * (channels - 1) + c) * inner
            factors = (
                splat(zero, values[channels + c]),
                splat(zero, values[2 * channels + c]),
                splat(zero, values[3 * channels + c]),
            )
            i, end = base + start, base + stop
            while i < end:
                head = -i & plan.alignment
                last = -1 if head or len(job.mask) else end - lanes
                while i < (end if rewriting else last + 1):
                    i = min(i, last)
                    shifted = load_bundle(job.x, i, True) - shift
                    if tile.plain:
                        write(job, i, lanes, shifted, factors, (0, True), PLAIN)
                    else:
                        write(job, i, lanes, shifted, factors, (0, True), OPTIONS)
                    i += lanes
                count = head if head else lanes
                count = min(count, end - i)
                if count:
                    shifted = bundle_at(job.x, i, (0, True), CAREFUL) - shift
                    write(job, i, count, shifted, factors, (i - base, True), CAREFUL)
                    i += count
