"""Checking many kernels, on several processes where that pays."""

from collections.abc import Iterator
from concurrent.futures import as_completed
from itertools import groupby
from typing import Any

from surekern.cli.common import most_jobs, processes, progress, title_of
from surekern.cli.schema import serialize_failure, serialize_kernel
from surekern.core.registry import Kernel, kernels
from surekern.ops import checking

# A process takes seconds to import its libraries. A GPU kernel compiles for far longer than that.
_CPU_KERNELS_FOR_A_JOB = 24


def _replay(kernel: Kernel, full: bool, seed: int) -> str:
    is_users = isinstance(kernel.source, str) and kernel.source == kernel.name
    what = f"{kernel.name} --op {kernel.op}" if is_users else kernel.op
    options = f"--target {kernel.target} --precision {kernel.precision} --layout {kernel.layout}"
    return f"surekern check {what} {options} --seed {seed}{' --full' * full}"


def _result(kernel: Kernel, full: bool, seed: int) -> dict[str, Any]:
    report = checking.check(kernel, full=full, seed=seed)
    if isinstance(report, str):
        return serialize_kernel(kernel) | {
            "status": "skipped",
            "reason": report,
            "cases": 0,
            "failures": [],
        }
    return serialize_kernel(kernel) | {
        "status": "passed" if report.ok else "failed",
        "cases": report.cases,
        "failures": [serialize_failure(failure) for failure in report.failures],
        "notes": report.notes,
        "replay": _replay(kernel, full, seed),
    }


def _key(kernel: Kernel) -> tuple[str, ...]:
    return kernel.op, kernel.precision, kernel.target, kernel.layout, kernel.name


def _by_key(keys: list[tuple[str, ...]], full: bool, seed: int) -> list[dict[str, Any]]:
    registered = {_key(kernel): kernel for kernel in kernels()}
    return [_result(registered[key], full, seed) for key in keys]


def _results(chosen: list[Kernel], full: bool, seed: int, jobs: int) -> Iterator[dict[str, Any]]:
    """Kernels of one operator and precision stay together, to share their reference's work."""
    # Another process finds the built-in kernels in its own registry.
    sent = [k for k in chosen if jobs > 1 and isinstance(k.source, str) and k.source != k.name]
    with processes(jobs) as pool:
        groups = groupby(map(_key, sent), lambda key: key[:2])
        futures = [pool.submit(_by_key, list(keys), full, seed) for _, keys in groups]
        yield from (_result(kernel, full, seed) for kernel in chosen if kernel not in sent)
        for future in as_completed(futures):
            yield from future.result()


def run_checks(
    chosen: list[Kernel], *, full: bool, seed: int, jobs: int | None = None
) -> list[dict[str, Any]]:
    if jobs is None:
        on_gpu = all(kernel.target == "cuda" for kernel in chosen)
        repaid = len(chosen) // (1 if on_gpu or full else _CPU_KERNELS_FOR_A_JOB)
        jobs = max(1, min(repaid, most_jobs()))
    results = []
    with progress() as bar:
        task = bar.add_task("", total=len(chosen))
        bar.refresh()
        for result in _results(sorted(chosen, key=_key), full, seed, jobs):
            results.append(result)
            bar.update(task, description=title_of(result), advance=1, refresh=True)
    return sorted(results, key=title_of)
