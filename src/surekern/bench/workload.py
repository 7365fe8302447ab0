"""What an operator tells the benchmark, and how that is measured."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from surekern.core.dispatch import force_kernel
from surekern.core.errors import NoKernelError
from surekern.core.recycling import release_memory
from surekern.cpu.scratch import release_scratch

Job: TypeAlias = Callable[[], Any]

TINY_US = 50
_MAX_IDLE_SECONDS = 0.3


class Pace(NamedTuple):
    rounds: int
    round_seconds: float
    idle_seconds: float
    """How long the process must be idle for OpenMP's and XLA's threads to have stopped spinning."""


THOROUGH, BRISK = Pace(5, 0.04, 0.03), Pace(3, 0.006, 0.008)
_pace = ContextVar("pace", default=THOROUGH)


@contextmanager
def at_pace(pace: Pace) -> Iterator[None]:
    token = _pace.set(pace)
    try:
        yield
    finally:
        _pace.reset(token)


class Target(NamedTuple):
    work: str
    mean: float | None
    """The geometric mean of the speed-ups over the fastest peer."""
    floor: float | None
    tiny_margin_us: float
    """How much longer than the peer a tiny input may take a pass. It replaces mean and floor."""
    passes: int = 1


class Workload(NamedTuple):
    target: Target
    shape: str
    fresh: bool
    """Drawn from the seed, and so never tuned to."""
    ours: Job
    verify: Callable[[Any], None]
    """Raises AssertionError unless given the right result of `ours`."""
    peers: dict[str, Job]
    limit_seconds: Callable[[], float] | None = None
    """Measures the least time that this machine could take."""
    tiny: bool | None = None
    """By default, an input is tiny if the peer takes under 50 µs a pass."""
    output_bytes: int = 0
    allowed_bytes: int | None = None
    """The work space allowed beyond the outputs."""
    wait: Job | None = None
    """Waits for a device on which the jobs only queue work."""
    forcible: bool = True
    """Whether `force_kernel` changes what `ours` runs."""
    beside: Mapping[str, Job] = MappingProxyType({})
    """Timed and shown as plugins are, but no part of the speed-up."""


class Measurement(NamedTuple):
    target: Target
    shape: str
    fresh: bool
    tiny: bool
    ours_us: float
    peers_us: dict[str, float]
    plugins_us: dict[str, float]
    share_of_limit: float | None
    work_bytes: int | None
    allowed_bytes: int | None

    @property
    def speed_up(self) -> float | None:
        return min(self.peers_us.values()) / self.ours_us if self.peers_us else None


def _queued_round(job: Job, wait: Job) -> float:
    """Return the time of a call among many, which is the longer of the host's and the device's."""
    calls, elapsed = 1, 0.0
    while elapsed < _pace.get().round_seconds / 4:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            job()
        wait()
        elapsed, calls = time.perf_counter() - start, 4 * calls
    return 4 * elapsed / calls


def _let_threads_rest() -> None:
    """OpenBLAS's and ONNX Runtime's threads spin for longer than the rest."""
    pause = _pace.get().idle_seconds
    for _ in range(int(_MAX_IDLE_SECONDS / pause) if pause else 0):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 2:
            return


def _one_round(job: Job, wait: Job | None) -> float:
    if wait:
        return _queued_round(job, wait)
    _let_threads_rest()
    job()
    times: list[float] = []
    end = time.perf_counter() + _pace.get().round_seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def seconds(job: Job, wait: Job | None = None) -> float:
    """Return the median over rounds of each round's median time."""
    return statistics.median(_one_round(job, wait) for _ in range(_pace.get().rounds))


def peak_bytes(job: Job) -> int:
    release_scratch()
    release_memory()
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _plugin_us(workload: Workload, name: str) -> float | None:
    try:
        with force_kernel(name):
            workload.verify(workload.ours())
            return 1e6 * seconds(workload.ours, workload.wait)
    except NoKernelError:
        return None


def measure(workload: Workload, plugins: list[str]) -> Measurement:
    """Verify, then time. The sides take turns, so that a change in the machine's load hits all."""
    workload.verify(workload.ours())
    jobs = [workload.ours, *workload.peers.values()]
    rounds = [[_one_round(job, workload.wait) for job in jobs] for _ in range(_pace.get().rounds)]
    ours, *others = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
    counted = workload.allowed_bytes is not None
    return Measurement(
        workload.target,
        workload.shape,
        workload.fresh,
        min(others, default=ours) < TINY_US * workload.target.passes
        if workload.tiny is None
        else workload.tiny,
        ours,
        dict(zip(workload.peers, others, strict=True)),
        {
            name: time
            for name in plugins
            if workload.forcible and (time := _plugin_us(workload, name))
        }
        | {name: 1e6 * seconds(job, workload.wait) for name, job in workload.beside.items()},
        1e6 * workload.limit_seconds() / ours if workload.limit_seconds else None,
        max(0, peak_bytes(workload.ours) - workload.output_bytes) if counted else None,
        workload.allowed_bytes,
    )
