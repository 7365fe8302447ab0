"""Multiplying a layer's weights by a scale for each output, which is what folding takes."""

from typing import NamedTuple

from surekern.core.numbers import Array
from surekern.cpu.channels import Channel, each_bundle, of_channels, run_along
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.memory import load_like, store, zero_bundle
from surekern.cpu.team import Team
from surekern.cpu.types import In, Out, Real, Stored


class _Job(NamedTuple):
    weights: In[Stored]
    scales: In[Real]
    out: Out[Stored]


def scale_along(axis: int, weights: Array, scales: Array, out: Array) -> None:
    """`weights` has the strides of `out`, and may be `out` itself."""
    run_along(axis, _scale[out.dtype], out, len(scales), (weights, scales, out))


@kernel
def _scale(team: Team, channels: int, inner: int, job: _Job) -> None:
    each_bundle(team, _step, job, (len(job.out), channels, inner), job.out)


@helper
def _step(job: _Job, i: int, count: int, channel: Channel) -> None:
    weights = load_like(zero_bundle(job.weights), job.weights, i)
    store(job.out, i, weights * of_channels(weights, job.scales, channel), count)
