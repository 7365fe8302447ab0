"""How many CPUs this process may keep busy."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

LIBGOMP = "libgomp.so.1"

_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def count_usable_cpus() -> int:
    """Return the number of CPUs in the affinity mask, or the cgroup's quota if that is lower."""
    return max(1, int(min([_count_allowed_cpus(), *_read_cpu_quotas()])))


def _count_allowed_cpus() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, loading libgomp narrows this thread's
    # mask to the first OpenMP place. Only libgomp still has the original.
    with suppress(OSError, AttributeError):
        libgomp = ctypes.CDLL(LIBGOMP, os.RTLD_NOLOAD)
        if place_count := libgomp.omp_get_num_places():
            cpus_in_places = sum(map(libgomp.omp_get_place_num_procs, range(place_count)))
            return min(cpus_in_places, libgomp.omp_get_num_procs())
    return len(os.sched_getaffinity(0))


def _read_cpu_quotas() -> Iterator[float]:
    """Yield the quota, in CPUs, of this process's cgroups and their ancestors, in v1 and v2."""
    cgroups = {PurePosixPath()}
    with suppress(OSError, ValueError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                cgroup = PurePosixPath(path.lstrip("/"))
                cgroups |= {cgroup, *cgroup.parents}
    for cgroup in cgroups:
        v1_directory = _CGROUP_ROOT / "cpu" / cgroup
        yield _read_quota(_CGROUP_ROOT / cgroup / "cpu.max")
        yield _read_quota(v1_directory / "cpu.cfs_quota_us", v1_directory / "cpu.cfs_period_us")


def _read_quota(*files: Path) -> float:
    """Together the files hold a quota and a period. No limit is "max" in v2, and -1 in v1."""
    try:
        quota, period = map(int, " ".join(file.read_text() for file in files).split())
    except (OSError, ValueError):
        return math.inf
    return quota / period if quota > 0 else math.inf
