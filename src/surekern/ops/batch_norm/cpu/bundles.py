"""What the loops over planes and over rows share. `planning.py` explains the words.

A pass's `job` holds its arguments, x and mask among them, and the pass supplies two helpers:

    term(job, i, shift, place, care)                         u and shifted, to sum u and u·shifted
    write(job, i, count, shifted, factors, place, care)      writes `count` outputs from i

`shifted` is a bundle of x less the first factor. `care` is a constant at each call, so the compiler
leaves out the code for what it excludes. Even branches that are never taken cost registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from surekern.cpu.compiler import helper
from surekern.cpu.memory import leading, load_bundle, load_like, store, zero_bundle
from surekern.cpu.streaming import can_stream, store_whole
from surekern.cpu.types import In, Out, Real, Stored, Vector
from surekern.cpu.vector import fma, splat, where

Helper: TypeAlias = Callable[..., Any]
Sums: TypeAlias = tuple[Vector, Vector]
Place: TypeAlias = tuple[int, bool]
"""An index in the mask, and whether the mask lies along the lanes or has one value for them all.

For a whole, unmasked bundle, the second says instead that the lanes' order does not matter.
"""

PLAIN, OPTIONS, CAREFUL = range(3)
"""A whole, unmasked bundle of a job without options; one of any job; any bundle at all."""

FACTORS = 4
MAX_TERMS = 64
"""No lane adds more terms in the computing type before its sum goes into a float64 one."""


class Tile(NamedTuple):
    low: int
    high: int
    """Its channels."""
    start: int
    stop: int
    """Its positions for planes, and its outer indices for rows."""
    factors: In[Real]
    """(FACTORS, channels)"""
    sums: Out[np.float64]
    """(2, channels), for this part."""
    column_factors: Out[Real]
    """(FACTORS, width), the thread's own."""
    column_sums: Out[np.float64]
    """(2, width), likewise."""
    rewriting: bool
    """Whether a run's last bundle may go back over outputs, which is quicker than a part of one."""
    plain: bool


@helper
def bundle_at(array: In[Stored], i: int, place: Place, care: int) -> Vector:
    return (
        load_like(zero_bundle(array), array, i)
        if care == CAREFUL
        else load_bundle(array, i, place[1])
    )


@helper
def put(
    array: Out[Stored], i: int, values: Vector, count: int, streaming: bool, place: Place, care: int
) -> None:
    if care == CAREFUL:
        store(array, i, values, count)
    else:
        store_whole(array, i, values, (care == OPTIONS) & streaming & can_stream(array), place[1])


@helper
def masked(values: Vector, mask: In[np.uint8], place: Place, care: int) -> Vector:
    """Return the values, with 0 where the mask is off."""
    if care != CAREFUL or not len(mask):
        return values
    if place[1]:
        return where(load_like(values, mask, place[0]) == 0, 0, values)
    return values if mask[place[0]] else splat(values, 0)


@helper
def shifted_at(job: Any, i: int, shift: Vector, place: Place, care: int) -> Vector:
    return masked(bundle_at(job.x, i, place, care) - shift, job.mask, place, care)


@helper
def with_terms(
    term: Helper,
    job: Any,
    at: tuple[int, int, int],
    count: int,
    shift: Vector,
    sums: Sums,
    in_mask: tuple[int, int],
    along: bool,
    care: int,
) -> Sums:
    """Add to both sums, in the first `count` lanes, the terms of the bundles at range(*at).

    `in_mask` is the first bundle's index in the mask, and the step to the next one's.
    """
    (i, stop, step), (first, second), position = at, sums, in_mask[0]
    inside = leading(shift, count)
    while i < stop:
        u, shifted = term(job, i, shift, (position, along), care)
        u, shifted = where(inside, u, 0), where(inside, shifted, 0)
        first, second = first + u, fma(u, shifted, second)
        i, position = i + step, position + in_mask[1]
    return first, second
