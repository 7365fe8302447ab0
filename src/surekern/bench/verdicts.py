"""Measurements held against their targets."""

import statistics
from typing import NamedTuple

from surekern.bench.workload import Measurement, Target

# A kernel this close to the machine's limit has met any floor.
_AT_THE_LIMIT = 0.9


class Verdict(NamedTuple):
    work: str
    listed_mean: float | None
    fresh_mean: float | None
    mean: float | None
    least: float | None
    target_mean: float | None
    target_floor: float | None
    misses: list[str]


def _mean(rows: list[Measurement]) -> float | None:
    ratios = [row.speed_up for row in rows if row.speed_up]
    return statistics.geometric_mean(ratios) if ratios else None


def _misses(row: Measurement) -> list[str]:
    found = []
    if (
        row.work_bytes is not None
        and row.allowed_bytes is not None
        and row.work_bytes > row.allowed_bytes
    ):
        found.append(f"{row.shape}: {row.work_bytes} bytes of work space, over {row.allowed_bytes}")
    if row.speed_up is None:
        return found
    extra, margin, floor = (
        row.ours_us - min(row.peers_us.values()),
        row.target.tiny_margin_us * row.target.passes,
        row.target.floor,
    )
    if row.tiny and extra > margin:
        found.append(f"{row.shape}: {extra:.1f} µs more than the peer, over {margin:g}")
    elif (
        not row.tiny
        and floor
        and row.speed_up < floor
        and (row.share_of_limit or 0) < _AT_THE_LIMIT
    ):
        found.append(f"{row.shape}: {row.speed_up:.3g}×, under the floor of {floor:g}×")
    return found


def _verdict(target: Target, rows: list[Measurement]) -> Verdict:
    large = [row for row in rows if not row.tiny]
    mean, misses = _mean(large), [miss for row in rows for miss in _misses(row)]
    if not any(row.peers_us for row in rows):
        misses.append("no peer is installed")
    if mean and target.mean and mean < target.mean:
        misses.append(f"the mean is {mean:.3g}×, under {target.mean:g}×")
    listed, fresh = (_mean([row for row in large if row.fresh == each]) for each in (False, True))
    least = min((row.speed_up for row in large if row.speed_up), default=None)
    return Verdict(target.work, listed, fresh, mean, least, target.mean, target.floor, misses)


def verdicts(rows: list[Measurement]) -> list[Verdict]:
    targets = dict.fromkeys(row.target for row in rows)
    return [_verdict(target, [row for row in rows if row.target == target]) for target in targets]
