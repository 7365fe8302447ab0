"""Going once through a flat array whose items each belong to a channel, a bundle at a time.

The array is (outer, channels, inner). A *run* is one channel's `inner` items or, if `inner` is 1,
one item of each channel.
"""

from typing import Any, TypeAlias

from surekern.core.numbers import Array
from surekern.cpu.compiler import helper
from surekern.cpu.emit import Function
from surekern.cpu.launch import even_task, launch, workers_of
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import BUNDLE, load_like
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import In, Vector
from surekern.cpu.vector import lanes_of, splat

Channel: TypeAlias = tuple[int, bool]
"""That of a bundle's first lane, and whether each further lane has the next one."""

_NS_PER_ITEM = 0.15


def run_along(axis: int, kernel: Function, out: Array, channels: int, *arguments: Any) -> Any:
    """Return `kernel(team, channels, inner, *arguments)`. `out` is dense, and not empty."""
    inner = out.strides[axis] // out.itemsize if channels > 1 else out.size
    return kernel(team_for(out.size * _NS_PER_ITEM), channels, inner, *arguments)


@helper
def each_bundle(
    team: Team, step: Function, job: Any, shape: tuple[int, ...], like: In[Any]
) -> None:
    """Call `step(job, i, count, channel)` to cover all items. `count` may exceed the lanes.

    `shape` is (size, channels, inner), and bundles are those of the span `like`.
    """
    launch(team, _share, workers_of(team), workers_of(team), step, job, shape, like)


@helper
def of_channels(like: Vector, values: In[Any], channel: Channel) -> Vector:
    """Return each lane's channel's value. `like` has the values' type."""
    return load_like(like, values, channel[0]) if channel[1] else splat(like, values[channel[0]])


@even_task
def _share(
    task: int,
    worker: int,
    tasks: int,
    step: Function,
    job: Any,
    shape: tuple[int, ...],
    like: In[Any],
) -> None:
    (size, channels, inner), lanes = shape, BUNDLE * lanes_of(like)
    run, share = inner if inner > 1 else channels, divided_up(size, tasks * lanes) * lanes
    i, end = task * share, min((task + 1) * share, size)
    start, channel = i - i % run, i // run % channels
    while i < end:
        stop = min(start + run, end)
        while inner > 1 and i + lanes <= stop:
            step(job, i, lanes, (channel, False))
            i += lanes
        while i < stop:
            step(job, i, stop - i, (channel if inner > 1 else i - start, inner == 1))
            i += lanes
        i = start = start + run
        channel = channel + 1 if channel + 1 < channels else 0
