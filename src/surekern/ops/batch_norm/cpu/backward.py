"""The backward pass: dx = factor 1·(g + (x - shift)·factor 2 + factor 3), with the shift near mu.

Multiplied out, the second factor would go as S², which leaves float32's range long before dx does.
"""

from typing import Any, NamedTuple

import numpy as np

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.memory import load, same_start, store
from surekern.cpu.products import fetch
from surekern.cpu.scratch import Scratch
from surekern.cpu.team import Team
from surekern.cpu.types import In, Out, Real, Stored, Vector
from surekern.cpu.vector import fma, lanes_of, splat, where, widen
from surekern.ops.batch_norm import BATCH_MEAN, INV_STD, MEAN, SHARE, SLOPE
from surekern.ops.batch_norm.cpu.bundles import Place, Sums, bundle_at, masked, put, shifted_at
from surekern.ops.batch_norm.cpu.planes import sum_planes, write_planes
from surekern.ops.batch_norm.cpu.planning import Plan
from surekern.ops.batch_norm.cpu.rows import sum_rows, write_rows
from surekern.ops.batch_norm.cpu.stages import run, totals_of, wide


class Job(NamedTuple):
    """The operator's arguments. Absent arrays are empty."""

    x: In[Stored]
    dy: In[Stored]
    weight: In[Real]
    saved: In[np.float64]
    mask: In[np.uint8]
    y: In[Stored]
    add_to: In[Stored]
    totals: In[np.float64]
    dx: Out[Stored]
    d_weight: Out[Real]
    d_bias: Out[Real]
    d_residual: Out[Stored]
    training: bool
    streaming: bool
    sum_ahead: int
    write_ahead: int


@helper
def _guess(job: Job, plan: Plan, shifts: Out[Real], low: int, high: int) -> None:
    for c in range(low, high, lanes_of(job.saved)):
        store(shifts, c, load(job.saved, BATCH_MEAN * plan.channels + c, high - c), high - c)


@helper
def _gradient(job: Job, i: int, place: Place, care: int) -> Vector:
    dy = bundle_at(job.dy, i, place, care)
    if care and len(job.y):
        dy = where(bundle_at(job.y, i, place, care) <= 0, 0, dy)
    return masked(dy, job.mask, place, care)


@helper
def _fetch(job: Job, i: int, ahead: int, like: Vector) -> None:
    if ahead:
        fetch(job.x, i + ahead, like)
        fetch(job.dy, i + ahead, like)


@helper
def _term(job: Job, i: int, shift: Vector, place: Place, care: int) -> Sums:
    _fetch(job, i, job.sum_ahead if care else 0, shift)
    # In this order, x needs no registers while the gradient branches.
    return _gradient(job, i, place, care), shifted_at(job, i, shift, place, care)


@helper
def _settle(
    job: Job, plan: Plan, factors: Out[Real], sums: In[np.float64], low: int, high: int, final: bool
) -> bool:
    saved, channels, zero = job.saved, plan.channels, widen(splat(factors, 0))
    for c in range(low, high, lanes_of(zero)):
        count, shift = high - c, wide(zero, factors, c)
        inv_std = wide(zero, saved, INV_STD * channels + c)
        if len(job.totals):
            d_weight, d_bias = wide(zero, job.totals, c), wide(zero, job.totals, channels + c)
        else:
            d_bias, products = totals_of(zero, sums, plan, c)
            d_weight = (
                products + (shift - wide(zero, saved, MEAN * channels + c)) * d_bias
            ) * inv_std
            store(job.d_weight, c, d_weight, count)
            store(job.d_bias, c, d_bias, count)
        weight = wide(zero, job.weight, c) if len(job.weight) else zero + 1
        slope = where(inv_std == 0, 0, wide(zero, saved, SLOPE * channels + c) / inv_std) * d_weight
        level = wide(zero, saved, SHARE * channels + c) * d_bias
        left_out = wide(zero, saved, BATCH_MEAN * channels + c) - shift
        store(factors, channels + c, weight * inv_std, count)
        store(factors, 2 * channels + c, 0 - slope, count)
        store(factors, 3 * channels + c, slope * left_out - level, count)
    return True


@helper
def _write(
    job: Job, i: int, count: int, shifted: Vector, factors: Any, place: Place, care: int
) -> None:
    _fetch(job, i, job.write_ahead if care else 0, shifted)
    g = _gradient(job, i, place, care)
    dx = g + fma(shifted, factors[1], factors[2]) if job.training or not care else g
    dx = masked(dx * factors[0], job.mask, place, care)
    if care and len(job.add_to):
        dx += bundle_at(job.add_to, i, place, care)
    put(job.dx, i, dx, count, job.streaming, place, care)
    if care and len(job.d_residual):
        put(job.d_residual, i, g, count, job.streaming, place, care)


@helper
def _backward(scratch: Scratch, team: Team, job: Job, plan: Plan, stages: int, steps: Any) -> int:
    options = len(job.y) | len(job.add_to) | len(job.d_residual) | (not job.training)
    return run(scratch, team, steps, job, plan, stages, same_start(job.dx, job.add_to), options)


@kernel
def backward_planes(scratch: Scratch, team: Team, job: Job, plan: Plan, stages: int) -> int:
    steps = _guess, _term, _settle, _write, sum_planes, write_planes
    return _backward(scratch, team, job, plan, stages, steps)


@kernel
def backward_rows(scratch: Scratch, team: Team, job: Job, plan: Plan, stages: int) -> int:
    steps = _guess, _term, _settle, _write, sum_rows, write_rows
    return _backward(scratch, team, job, plan, stages, steps)
