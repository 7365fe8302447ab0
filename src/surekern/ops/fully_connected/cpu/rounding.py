"""Between real numbers and the integers that stand for them, with a scale and zero point a channel.

Arrays are dense, have the same order of memory, and are not empty. Scales and zero points have the
reals' type.
"""

from typing import NamedTuple

import numpy as np

from surekern.core.numbers import Array
from surekern.cpu.channels import Channel, each_bundle, of_channels, run_along
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.conversions import as_integers, nearest, store_integers, truncated
from surekern.cpu.memory import load_like, store, zero_bundle
from surekern.cpu.team import Team
from surekern.cpu.types import In, Out, Real, Stored
from surekern.cpu.vector import (
    first_true,
    lanes_of,
    maximum,
    minimum,
    per_type,
    splat,
    to_float,
    where,
)

# Adding a half itself would round the number just below a half up to 1.
_UNDER_A_HALF = per_type(lambda info: 0.5 - info.eps / 4)
_SIZES = 1, 2, 4


class _Rounding(NamedTuple):
    reals: In[Real]
    scales: In[Real]
    zeros: In[Real]
    low: float
    high: float
    ties_away: bool
    """Otherwise they go to even."""
    has_nan: Out[np.uint8]
    bytes: Out[np.int8]
    shorts: Out[np.int16]
    words: Out[np.int32]
    """One of these three takes the results' low bits."""


class _Widening(NamedTuple):
    steps: In[Stored]
    scales: In[np.float32]
    zeros: In[np.float32]
    reals: Out[np.float32]


def to_integers(
    axis: int, reals: Array, scales: Array, zeros: Array, ties_away: bool, out: Array
) -> bool:
    """Round and saturate. Say whether all went well: no integer stands for NaN."""
    has_nan, low = np.zeros(1, bool), -(out.dtype.kind == "i") << 8 * out.itemsize - 1
    outputs = (out if out.itemsize == size else None for size in _SIZES)
    job = reals, scales, zeros, low, low + 256**out.itemsize - 1, ties_away, has_nan, *outputs
    run_along(axis, rounding[reals.dtype], out, len(scales), job)
    return not has_nan[0]


def to_reals(axis: int, steps: Array, scales: Array, zeros: Array, out: Array) -> None:
    """The integers have at most 16 bits."""
    run_along(axis, widening[steps.dtype], out, len(scales), (steps, scales, zeros, out))


@kernel
def rounding(team: Team, channels: int, inner: int, job: _Rounding) -> None:
    each_bundle(team, _round, job, (len(job.reals), channels, inner), job.reals)


@helper
def _round(job: _Rounding, i: int, count: int, channel: Channel) -> None:
    x = load_like(zero_bundle(job.reals), job.reals, i)
    if first_true(where(x == x, splat(x, 0), 1) > 0) < lanes_of(x):
        job.has_nan[0] = 1
    zero = of_channels(x, job.zeros, channel)
    y = minimum(maximum(x / of_channels(x, job.scales, channel), job.low - zero), job.high - zero)
    if job.ties_away:
        steps = truncated(y + where(y < 0, splat(y, -_UNDER_A_HALF(y)), _UNDER_A_HALF(y)))
    else:
        steps = truncated(nearest(y) + zero)
    if len(job.bytes):
        store_integers(job.bytes, i, steps, count)
    elif len(job.shorts):
        store_integers(job.shorts, i, steps, count)
    else:
        store_integers(job.words, i, steps, count)


@kernel
def widening(team: Team, channels: int, inner: int, job: _Widening) -> None:
    each_bundle(team, _widen, job, (len(job.reals), channels, inner), job.reals)


@helper
def _widen(job: _Widening, i: int, count: int, channel: Channel) -> None:
    steps = to_float(as_integers(load_like(zero_bundle(job.reals), job.steps, i), np.int32))
    centred = steps - of_channels(steps, job.zeros, channel)
    store(job.reals, i, centred * of_channels(steps, job.scales, channel), count)
