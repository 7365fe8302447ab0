"""Containers' limits, other libraries' settings and unusual installations."""

import gc
import os
import shutil
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import surekern

needs_two_cpus = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)

COUNT_THREADS_IN_CONTAINER = """
import builtins, io, os
os.sched_getaffinity = lambda pid: set(range(64))
def open_container_file(path, *arguments, original=io.open, **keywords):
    if not str(path).startswith(("/sys/fs/cgroup", "/proc/self/cgroup")):
        return original(path, *arguments, **keywords)
    if str(path) not in FILES:
        raise FileNotFoundError(path)
    return io.StringIO(FILES[str(path)] + "\\n")
builtins.open = io.open = open_container_file
import surekern
print(surekern.get_num_threads())
"""

RUN_INT8_LAYER = """
import numpy as np
np.seterr(all="raise")
import surekern
print(surekern.Int8FullyConnected(np.ones((1, 2)), activation="relu")(np.ones(2)).round())
"""


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_default_thread_count_is_within_the_cpu_quota(python, membership, files, expected):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    code = f"FILES = {files | {'/proc/self/cgroup': membership}}" + COUNT_THREADS_IN_CONTAINER
    assert int(python("-c", code, OMP_NUM_THREADS="")) == expected


@needs_two_cpus
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_openmp_thread_binding_does_not_lower_the_thread_count(python, binding):
    code = "import surekern; print(surekern.get_num_threads())"
    load_libgomp = "import ctypes; ctypes.CDLL('libgomp.so.1'); "
    assert python("-c", load_libgomp + code, **binding) == python("-c", code)


def test_compiles_with_numba_jit_disabled_and_numpy_errors_raised(python, tmp_path):
    code = RUN_INT8_LAYER + "import numba; assert not hasattr(numba.njit(lambda: 0), 'py_func')"
    assert python("-c", code, NUMBA_DISABLE_JIT=1, SUREKERN_CACHE_DIR=tmp_path) == "[2.]\n"


def test_package_in_a_zip_file_shares_the_disk_cache(python, tmp_path):
    package, ignore = Path(surekern.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, tmp_path / "root" / "surekern", ignore=ignore)
    archive = shutil.make_archive(tmp_path / "package", "zip", tmp_path / "root")
    surekern.Int8FullyConnected(np.ones((1, 2)))(np.ones(2))
    forbid_compiling = "import numba.core.compiler as c; c.compile_extra = None"
    code = forbid_compiling + RUN_INT8_LAYER + "assert '.zip' in surekern.__file__"
    assert python("-c", code, PYTHONPATH=archive) == "[2.]\n"


@pytest.mark.parametrize("magnitude", [1e-300, 1e-44, 1e-38, 1e37, 1e300])
def test_numpy_error_settings_do_not_affect_results(magnitude):
    rng = np.random.default_rng(0)
    wide = rng.uniform(0.5, 1, (3, 3)) * magnitude
    with np.errstate(all="ignore"):
        x, finite = np.float32([wide]), np.minimum(wide, 1e37)
    tags, crf = [[0, -100, 2]], surekern.LinearChainCRF(finite)
    emissions = np.minimum(x, 1e37)
    calls = [
        lambda: surekern.Int8FullyConnected(finite, wide[0])(wide),
        lambda: surekern.Int8FullyConnected(finite).weights,
        lambda: surekern.Quantization.fit(finite, axis=0).quantize(wide),
        lambda: surekern.fully_connected(x, x[0], wide[0]),
        lambda: surekern.batch_norm(x, wide[0], wide[0])[0],
        lambda: surekern.batch_norm_backward(x, x, None, surekern.BatchNormSaved(*wide[:2])).x,
        lambda: crf.loss(emissions, tags, weight=finite[0, :1]),
        lambda: crf.loss_and_grad(emissions, tags, weight=finite[0, :1]).emissions,
        lambda: crf.decode(emissions).log_prob,
        lambda: crf.n_best(emissions, 2)[0][1].log_prob,
    ]
    for call in calls:
        with np.errstate(all="ignore"):
            expected = call()
        with np.errstate(all="raise"):
            np.testing.assert_array_equal(call(), expected)


def test_work_space_is_freed_when_its_thread_exits():
    crf = surekern.LinearChainCRF(np.zeros((200, 200), np.float32))
    emissions, tags = np.zeros((32, 64, 200), np.float32), np.zeros((32, 64), int)
    crf.loss_and_grad(emissions, tags)
    barrier = threading.Barrier(16)

    def make_call():
        barrier.wait()
        crf.loss(emissions, tags - 100)

    callers = [threading.Thread(target=make_call) for _ in range(barrier.parties)]
    crf.loss(emissions, tags - 100)
    tracemalloc.start()
    try:
        for thread in callers:
            thread.start()
        for thread in callers:
            thread.join()
        gc.collect()
        # The pool of freed outputs keeps its blocks.
        traces = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*scratch.py")]
        )
        assert sum(trace.size for trace in traces.traces) < 1 << 16
    finally:
        tracemalloc.stop()
