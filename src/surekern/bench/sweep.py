"""Every public call on many drawn shapes: the widest gaps, and whether costs outgrow the job.

An operator's module in this package gives three functions:

    drawn(place, rng)   a shape, with its number type and layout
    swept(shape, rng)   the workloads for a shape
    growth()            shapes, each with larger ones and how many times more work those are
"""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from surekern.bench.workload import TINY_US, Measurement, Workload, peak_bytes, seconds

# Timings are brief, and a larger job fits the caches less well than its limit allows for.
_TIME_SLACK, _MEMORY_SLACK = 1.5, 1.1


class Gap(NamedTuple):
    work: str
    shape: str
    ours_us: float
    bar_us: float
    """The time that would close it."""

    @property
    def ratio(self) -> float:
        return self.ours_us / self.bar_us


class Growth(NamedTuple):
    """The ratios of a larger call's figures to a smaller one's."""

    work: str
    shape: str
    job: float
    limit: float
    time: float
    memory: float
    ok: bool


def workloads(operator: ModuleType, seed: int, places: range) -> Iterator[Workload]:
    """Each place's shape depends on the seed alone, so a sweep can be run in pieces."""
    for place in places:
        rng = np.random.default_rng([seed, place])
        yield from operator.swept(operator.drawn(place, rng), rng)


def _widest_first(rows: list[Measurement], bars: list[float | None]) -> list[Gap]:
    found = zip(rows, bars, strict=True)
    gaps = [Gap(row.target.work, row.shape, row.ours_us, bar) for row, bar in found if bar]
    return sorted(gaps, key=lambda gap: -gap.ratio)


def gaps_to_peers(rows: list[Measurement]) -> list[Gap]:
    """The bar is the target's floor, or without one the fastest peer's time."""

    def bar(row: Measurement) -> float:
        peer, target = min(row.peers_us.values()), row.target
        return (
            peer + target.tiny_margin_us * target.passes if row.tiny else peer / (target.floor or 1)
        )

    return _widest_first(rows, [bar(row) if row.peers_us else None for row in rows])


def gaps_to_limit(rows: list[Measurement]) -> list[Gap]:
    """Jobs whose limit is tiny are left out: the cost of a call is all that they show."""
    limits = [row.ours_us * (row.share_of_limit or 0) for row in rows]
    return _widest_first(rows, [limit if limit >= TINY_US else None for limit in limits])


def _costs(workload: Workload) -> tuple[float, float, float]:
    limit = workload.limit_seconds() if workload.limit_seconds else np.nan
    return limit, seconds(workload.ours), peak_bytes(workload.ours)


def growths(operator: ModuleType) -> Iterator[Growth]:
    rng = np.random.default_rng(0)
    for small, larger in operator.growth():
        before = {each.target: _costs(each) for each in operator.swept(small, rng)}
        for large, job in larger:
            for each in operator.swept(large, rng):
                if each.target in before:
                    limit, time, memory = np.divide(_costs(each), before[each.target]).tolist()
                    limit = limit if each.limit_seconds else job
                    ok = time <= _TIME_SLACK * max(job, limit) and memory <= _MEMORY_SLACK * job
                    name = f"{small} to {each.shape}"
                    yield Growth(each.target.work, name, job, limit, time, memory, ok)
