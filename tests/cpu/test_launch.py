import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import surekern
from surekern.core.numbers import FLOAT32
from surekern.cpu import team
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import flushing_task, launch
from surekern.cpu.target import IS_X86
from surekern.cpu.team import SERIAL, Slot, Team, team_for
from surekern.cpu.types import Out, Stored


@helper
def record(task, worker, visits, workers):
    visits[task] += 1
    workers[task] = worker


@kernel
def visit(crew: Team, visits: Out[np.int64], workers: Out[np.int64]):
    launch(crew, record, len(visits), visits, workers)


@flushing_task
def square(task, worker, x):
    x[task] *= x[task]


@kernel
def square_all(crew: Team, x: Out[Stored]):
    launch(crew, square, len(x), x)


@pytest.mark.parametrize("tasks", [0, 1, 2, 100_000])
@pytest.mark.parametrize(("size", "workers"), [(1, 1), (2, 2), (7, 7), (7, 3)])
@pytest.mark.parametrize("forked", [False, True])
def test_each_task_runs_once_on_an_allowed_worker(
    threads, monkeypatch, tasks, size, workers, forked
):
    monkeypatch.setattr(team, "is_forked", lambda: forked)
    threads(size)
    visits, used = np.zeros((2, tasks), np.int64)
    visit[FLOAT32](team_for(math.inf, workers), visits, used)
    assert (visits == 1).all()
    assert ((used >= 0) & (used < workers)).all()


def test_small_jobs_stay_serial():
    assert team_for(100) is SERIAL


def test_a_stall_pauses_threads(threads, monkeypatch):
    monkeypatch.setattr(team, "_MAX_PAUSE_NS", 10**12)
    monkeypatch.setattr(team, "_pause", 0)
    threads(2)
    crew = team_for(math.inf)
    assert crew is not SERIAL
    crew[Slot.LOST] = 10**12
    assert team_for(math.inf) is SERIAL
    assert team_for(math.inf) is SERIAL


def test_subnormals_are_flushed_only_inside_the_task(threads):
    threads(2)
    x = np.full(1000, 1e-20, np.float32)
    square_all[FLOAT32](team_for(math.inf), x)
    assert (x == 0).all() == IS_X86
    tiny = np.full((1, 1, 1 << 16), 1e-20, np.float32)
    assert (surekern.axpy(tiny[:, :, 0], tiny, 0 * tiny) > 0).all()


def crf_results(shape):
    rng = np.random.default_rng(0)
    crf = surekern.LinearChainCRF.from_packed(
        rng.standard_normal((shape[2] + 2, shape[2]), np.float32)
    )
    x, tags = rng.standard_normal(shape, np.float32), rng.integers(0, shape[2], shape[:2])
    mask = rng.random(shape[:2]) < 0.8
    results = *crf.loss_and_grad(x, tags, mask=mask), *crf.decode(x, mask=mask)
    return [result.tobytes() for result in results]


def axpy_results(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    last = x.swapaxes(1, 2)
    results = (
        *surekern.axpy_backward(x, x[:, :, 0], x),
        *surekern.axpy_backward(last, x[:, 0], last),
    )
    return [result.tobytes() for result in results]


@pytest.mark.parametrize(
    ("compute", "shape"),
    [(crf_results, (70, 60, 9)), (crf_results, (11, 200, 75)), (axpy_results, (3, 700, 9001))],
)
@pytest.mark.slow
def test_bits_do_not_depend_on_threads_or_on_other_callers(threads, compute, shape):
    threads(1)
    expected = compute(shape)
    for count in 2, 3, 7:
        threads(count)
        assert compute(shape) == expected
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert all(result == expected for result in pool.map(compute, [shape] * 8))


def test_thread_count(python):
    code = "import surekern; print(surekern.get_num_threads())"
    assert python("-c", code, OMP_NUM_THREADS="1,4") == "1\n"
    if sys.platform == "linux":
        pinned = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); " + code
        assert python("-c", pinned, OMP_NUM_THREADS="") == "1\n"
    for bad, error in (0, ValueError), (10**6, ValueError), (1.5, TypeError), (True, TypeError):
        with pytest.raises(error, match="count"):
            surekern.set_num_threads(bad)
