"""Every operator inside programs that fork, thread, share cores and die."""

import os
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's affinity")

START = f"""
import multiprocessing, os, signal, sys, threading, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support import jobs

def in_a_fork(job):
    if not (child := os.fork()):
        signal.alarm(300)
        job()
        sys.stdout.flush()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def report():
    print(jobs.all_jobs(), flush=True)
"""


@pytest.fixture(scope="module")
def expected():
    return jobs.all_jobs()


@pytest.fixture
def program(python, expected):
    """Run code after START, and return its lines. The shared cache is warm by then."""
    return lambda code, **options: python(
        "-c", START + textwrap.dedent(code), **options
    ).splitlines()


def test_each_start_method_and_a_fork_of_a_fork(program, expected):
    code = """
    report()
    for method in "fork", "spawn", "forkserver":
        multiprocessing.set_start_method(method, force=True)
        with multiprocessing.Pool(1) as pool:
            print(*pool.map_async(jobs.all_jobs, [0]).get(300), flush=True)
    in_a_fork(lambda: (report(), in_a_fork(report)))
    report()
    """
    assert program(code) == [expected] * 7


def test_first_calls_from_eight_threads_while_another_forks(program, expected):
    code = """
    import surekern
    found = set()
    def calls(first):
        jobs.JOBS[first % 4]()
        found.add(jobs.all_jobs())
    callers = [threading.Thread(target=calls, args=[n]) for n in range(8)]
    for shape in (16, 64, 3001), (17, 17), (128, 300, 17), (700, 500), (300, 500):
        jobs.normal(*shape)
    for caller in callers:
        caller.start()
    while "numba" not in sys.modules:
        time.sleep(0.001)
    in_a_fork(report)
    for caller in callers:
        caller.join()
    print(*found)
    """
    assert program(code) == [expected] * 2


def test_a_fork_while_another_thread_compiles(program, expected, tmp_path):
    code = """
    from surekern.cpu import compiler
    threading.Thread(target=jobs.axpy).start()
    while not compiler._helpers:
        time.sleep(0.001)
    in_a_fork(lambda: print(jobs.axpy()))
    """
    assert program(code, SUREKERN_CACHE_DIR=tmp_path) == expected.split()[:1]


def test_threads_that_have_to_share_a_core(program, expected):
    code = """
    import surekern
    surekern.set_num_threads(4)
    report()
    core = [min(os.sched_getaffinity(0))]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), core)
    for _ in range(3):
        report()
    """
    assert program(code) == [expected] * 4


def test_without_libgomp(program, expected):
    code = """
    from surekern.cpu import team
    team.LIBGOMP = "libabsent.so.1"
    report()
    assert "libgomp" not in open("/proc/self/maps").read()
    """
    assert program(code) == [expected]


def test_six_cold_processes_fill_one_cache(program, expected, tmp_path):
    def run(_):
        return program("print(jobs.axpy())", SUREKERN_CACHE_DIR=tmp_path)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(6))) == [expected.split()[:1]] * 6
    entries = {entry: entry.stat().st_ino for entry in tmp_path.iterdir()}
    assert run(None) == expected.split()[:1]
    assert {entry: entry.stat().st_ino for entry in tmp_path.iterdir()} == entries


def test_a_process_killed_as_it_stores_a_kernel_then_one_interrupted(program, expected, tmp_path):
    killed = """
    def half(path, data, write=__import__("pathlib").Path.write_bytes):
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    __import__("pathlib").Path.write_bytes = half
    jobs.axpy()
    """
    program(killed, status=-signal.SIGKILL, SUREKERN_CACHE_DIR=tmp_path)
    assert os.listdir(tmp_path)
    interrupted = """
    import gc
    from surekern.cpu import compiler
    def interrupt():
        while len(compiler._helpers) < 2:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        jobs.axpy()
    except KeyboardInterrupt:
        print(jobs.axpy(), gc.isenabled())
    """
    assert program(interrupted, SUREKERN_CACHE_DIR=tmp_path) == [f"{expected.split()[0]} True"]


@pytest.mark.parametrize("first", ["surekern", "torch"])
def test_either_import_order_with_forks_between(program, expected, first):
    pytest.importorskip("torch")
    code = f"""
    if {first == "surekern"}:
        report()
        import torch
        # Our pool must not hang the child's PyTorch.
        in_a_fork(lambda: torch.ones(1 << 22).exp())
    else:
        import torch
        torch.ones(1 << 22).exp()
        in_a_fork(report)
    torch.set_num_threads(3)
    for flush in False, True:
        flush &= torch.set_flush_denormal(flush)
        report()
        print(jobs.module_jobs(), flush=True)
        # Flushing is set for this thread alone, and its absence must hold for the whole pool.
        squares = torch.full([1 if flush else 1 << 20], 1e-20) ** 2
        assert ((squares.view(torch.int32) == 0) == flush).all()
        assert torch.get_num_threads() == 3
    """
    modules = jobs.module_jobs()
    assert program(code) == [expected, *[expected, modules] * 2]
