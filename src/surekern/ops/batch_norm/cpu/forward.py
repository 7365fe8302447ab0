"""The forward pass: y = (x - shift)·factor 1 + factor 2.

Statistics take one pass: the sums of x - shift and of its square. That is exact enough while the
shift is within a few standard deviations of the mean. It is guessed from a few values, and a block
in which the sums show a poor guess is summed again about the mean that they gave.
"""

from typing import Any, NamedTuple

import numpy as np

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.maths import LARGEST
from surekern.cpu.memory import load_like, load_strided, same_start, store
from surekern.cpu.products import fetch
from surekern.cpu.scratch import Scratch
from surekern.cpu.team import Team
from surekern.cpu.types import In, Out, Real, Stored, Vector
from surekern.cpu.vector import (
    convert,
    first_true,
    fma,
    lanes_of,
    maximum,
    per_type,
    splat,
    sqrt,
    where,
    widen,
)
from surekern.ops.batch_norm import BATCH_MEAN, BATCH_VAR, COUNT
from surekern.ops.batch_norm.cpu.bundles import Place, Sums, bundle_at, masked, put, shifted_at
from surekern.ops.batch_norm.cpu.planes import sum_planes, write_planes
from surekern.ops.batch_norm.cpu.planning import Plan
from surekern.ops.batch_norm.cpu.rows import sum_rows, write_rows
from surekern.ops.batch_norm.cpu.stages import run, totals_of, wide

# A shift whose squared error is this many variances costs the variance two or three bits.
_POOR_GUESS = 4
_KEEPS_THREE_BITS = per_type(lambda info: 0.125 / info.eps)


class Job(NamedTuple):
    """The operator's arguments. Absent arrays are empty."""

    x: In[Stored]
    weight: In[Real]
    bias: In[Real]
    running_mean: In[Real]
    running_spread: In[Real]
    new_mean: Out[Real]
    new_spread: Out[Real]
    wide_mean: Out[np.float64]
    wide_spread: Out[np.float64]
    """In place of the four above, for running arrays that are wider than the computing type."""
    batches: Out[np.int64]
    mask: In[np.uint8]
    residual: In[Stored]
    y: Out[Stored]
    saved: Out[np.float64]
    momentum: float
    blend: float
    eps: float
    inverse: bool
    relu: bool
    streaming: bool
    sum_ahead: int
    write_ahead: int
    measuring: bool
    """Otherwise this is inference, or `saved` holds the moments already."""


@helper
def _guess(job: Job, plan: Plan, shifts: Out[Real], low: int, high: int) -> None:
    x, probes = job.x, plan.probes
    for c in range(low, high, lanes_of(x)):
        # Differences from the first value give a constant channel exactly that value.
        first = total = distance = splat(x, 0)
        for k in range(len(probes)):
            if plan.inner == 1:
                values = load_like(first, x, probes[k] + c)
            else:
                values = load_strided(x, probes[k] + c * plan.inner, plan.inner, high - c)
            first = first if k else values
            total, distance = (
                total + (values - first),
                distance + maximum(values - first, first - values),
            )
        # Rounded to an eighth of the values' spread, the shift has few digits. Many equal terms, as
        # zeros give, then add exactly; otherwise they would all round the same way.
        share = 1 / max(len(probes), 1)
        coarse = distance * share * _KEEPS_THREE_BITS(x)
        store(shifts, c, fma(total, share, first) + coarse - coarse, high - c)


@helper
def _term(job: Job, i: int, shift: Vector, place: Place, care: int) -> Sums:
    if care and job.sum_ahead:
        fetch(job.x, i + job.sum_ahead, shift)
    shifted = shifted_at(job, i, shift, place, care)
    return shifted, shifted


@helper
def _measure(
    saved: Out[np.float64], plan: Plan, shifts: Out[Real], sums: In[np.float64], low: int, high: int
) -> bool:
    """Save the moments, move the shifts to the means, and say whether the shifts were good."""
    zero, good, per_value = widen(splat(shifts, 0)), True, 1 / max(plan.values, 1)
    for c in range(low, high, lanes_of(zero)):
        first, second = totals_of(zero, sums, plan, c)
        error = first * per_value
        mu, v = wide(zero, shifts, c) + error, maximum(0, second * per_value - error * error)
        good &= first_true(error * error > _POOR_GUESS * v) >= min(high - c, lanes_of(zero))
        store(shifts, c, mu, high - c)
        for row, value in (BATCH_MEAN, mu), (BATCH_VAR, v), (COUNT, zero + plan.values):
            store(saved, row * plan.channels + c, value, high - c)
    return good


@helper
def _mix(share: float, a: Vector, b: Vector) -> Vector:
    return b if share == 0 else a if share == 1 else share * a + (1 - share) * b


@helper
def _settle(
    job: Job, plan: Plan, factors: Out[Real], sums: In[np.float64], low: int, high: int, final: bool
) -> bool:
    saved, momentum, blend, eps, channels = (
        job.saved,
        job.momentum,
        job.blend,
        job.eps,
        plan.channels,
    )
    if job.measuring and not _measure(saved, plan, factors, sums, low, high) and not final:
        return False
    zero = widen(splat(factors, 0))
    for c in range(low, high, lanes_of(zero)):
        count, mean, spread = high - c, zero, zero
        if len(job.running_mean):
            mean, spread = wide(zero, job.running_mean, c), wide(zero, job.running_spread, c)
        elif len(job.wide_mean):
            mean, spread = wide(zero, job.wide_mean, c), wide(zero, job.wide_spread, c)
        if momentum == 0 and blend == 1:
            mu, v, m, share, slope = mean, zero, zero, zero, zero
            inv_std = spread if job.inverse else 1 / sqrt(spread + eps)
        else:
            mu = wide(zero, saved, BATCH_MEAN * channels + c)
            v = wide(zero, saved, BATCH_VAR * channels + c)
            m = wide(zero, saved, COUNT * channels + c)
            s, per_value, per_other = 1 / sqrt(v + eps), 1 / m, 1 / maximum(m - 1, 1)
            unbiased = v * m * per_other
            finite = (LARGEST(factors) >= maximum(0 - mu, mu)) & (LARGEST(factors) >= unbiased)
            updating = finite & (m >= 2)
            mean = where(updating, _mix(momentum, mu, mean), mean)
            spread = where(updating, _mix(momentum, s if job.inverse else unbiased, spread), spread)
            if len(job.new_mean):
                store(job.new_mean, c, mean, count)
                store(job.new_spread, c, spread, count)
            elif len(job.wide_mean):
                store(job.wide_mean, c, mean, count)
                store(job.wide_spread, c, spread, count)
            inv_std, share, slope = s, per_value, s * s * per_value
            if blend != 0:
                r, q = spread if job.inverse else 1 / sqrt(spread + eps), slope * s
                through_r = _mix(momentum, q if job.inverse else r * r * r * per_other, zero)
                inv_std = _mix(blend, r, s)
                share = (1 - blend + where(updating, zero + momentum * blend, 0)) * per_value
                slope = _mix(blend, where(updating, through_r, 0), q) / inv_std
                slope = where(inv_std == 0, 0, slope)
            sound, otherwise = finite & (m > 0), where(m > 0, zero + np.nan, 0)
            mean, mu = where(sound, _mix(blend, mean, mu), otherwise), where(sound, mu, otherwise)
            inv_std, v = where(sound, inv_std, otherwise), where(sound, v, otherwise)
            share, slope = where(sound, share, otherwise), where(sound, slope, otherwise)
        if len(saved):
            rows = mean, inv_std, mu, v, m, share, slope
            for row in range(len(rows)):
                store(saved, row * channels + c, rows[row], count)

        scale = inv_std * wide(zero, job.weight, c) if len(job.weight) else inv_std
        bias = wide(zero, job.bias, c) if len(job.bias) else zero
        shift = widen(convert(mean, factors))
        store(factors, c, shift, count)
        store(factors, channels + c, scale, count)
        bias = where(shift == mean, bias, bias + (shift - mean) * scale)
        store(factors, 2 * channels + c, bias, count)
    return True


@helper
def _write(
    job: Job, i: int, count: int, shifted: Vector, factors: Any, place: Place, care: int
) -> None:
    if care and job.write_ahead:
        fetch(job.x, i + job.write_ahead, shifted)
    y = fma(shifted, factors[0], factors[1])
    if care and len(job.residual):
        y += bundle_at(job.residual, i, place, care)
    if care and job.relu:
        y = maximum(0, y)
    put(job.y, i, masked(y, job.mask, place, care), count, job.streaming, place, care)


@helper
def _forward(scratch: Scratch, team: Team, job: Job, plan: Plan, stages: int, steps: Any) -> int:
    in_place = same_start(job.y, job.x) or same_start(job.y, job.residual)
    options = len(job.residual) | job.relu
    status = run(scratch, team, steps, job, plan, stages, in_place, options)
    if status == 0 and len(job.batches) and job.saved[COUNT * plan.channels] >= 2:
        job.batches[0] += 1
    return status


# Two kernels, so that a first call compiles only the loops that it needs.


@kernel
def forward_planes(scratch: Scratch, team: Team, job: Job, plan: Plan, stages: int) -> int:
    steps = _guess, _term, _settle, _write, sum_planes, write_planes
    return _forward(scratch, team, job, plan, stages, steps)


@kernel
def forward_rows(scratch: Scratch, team: Team, job: Job, plan: Plan, stages: int) -> int:
    steps = _guess, _term, _settle, _write, sum_rows, write_rows
    return _forward(scratch, team, job, plan, stages, steps)
