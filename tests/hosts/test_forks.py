"""Forks that skip Python's hooks, hide from /proc, or race with another thread."""

import sys
import textwrap
from pathlib import Path

import pytest
from support import jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

PRELUDE = f"""
import ctypes, os, pathlib, signal, sys, threading, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support import jobs
signal.alarm(60)
fork_without_hooks = ctypes.PyDLL(None).fork

def run_in_child(function, fork=os.fork):
    if not (child := fork()):
        signal.alarm(30)
        print(function(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def run_threaded_job():
    import surekern
    surekern.set_num_threads(2)
    return jobs.axpy()

def start_libgomp_pool():
    task = ctypes.CDLL(None).getpid
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(task, None, 2, 0)

def hide_process_flags(read_bytes=pathlib.Path.read_bytes):
    stat = b"1 (python) R" + b" 0" * 49
    pathlib.Path.read_bytes = lambda p: stat if str(p) == "/proc/self/stat" else read_bytes(p)
"""


@pytest.fixture
def run_program(python):
    jobs.axpy()
    return lambda code: python("-c", PRELUDE + textwrap.dedent(code)).split()


def test_fork_waits_when_logging_is_imported_after_surekern(run_program):
    code = """
    import surekern, logging, concurrent.futures.thread
    threading.Thread(target=jobs.axpy).start()
    while "numba" not in sys.modules:
        time.sleep(0.001)
    run_in_child(jobs.axpy)
    """
    assert run_program(code) == [jobs.axpy()]


def test_fork_waits_for_the_users_own_numba_compilation(run_program):
    code = """
    import surekern
    from numba.core.compiler_lock import global_compiler_lock
    compiling = threading.Event()
    hold_lock = global_compiler_lock(lambda: (compiling.set(), time.sleep(0.3)))
    threading.Thread(target=hold_lock).start()
    compiling.wait()
    run_in_child(jobs.axpy)
    """
    assert run_program(code) == [jobs.axpy()]


def test_fork_without_hooks_during_a_first_call_gives_an_error(run_program):
    code = """
    def raises_fork_error():
        try:
            jobs.axpy()
        except RuntimeError as error:
            return "forked" in str(error)
    import surekern
    threading.Thread(target=jobs.axpy).start()
    while "numba" not in sys.modules:
        time.sleep(0.001)
    run_in_child(raises_fork_error, fork_without_hooks)
    """
    assert run_program(code) == ["True"]


def test_fork_without_hooks_hangs_neither_surekern_nor_other_openmp_code(run_program):
    code = """
    run_threaded_job()
    run_in_child(run_threaded_job, fork_without_hooks)
    run_threaded_job()
    run_in_child(start_libgomp_pool, fork_without_hooks)
    print(run_threaded_job())
    """
    assert run_program(code) == [jobs.axpy(), "None", jobs.axpy()]


@pytest.mark.parametrize("import_in_parent", ["import surekern", "pass"])
def test_fork_is_detected_when_process_flags_are_zero(run_program, import_in_parent):
    code = f"""
    hide_process_flags()
    {import_in_parent}
    start_libgomp_pool()
    def run_as_newer_python():
        threading.main_thread()._native_id = os.getpid()
        return run_threaded_job()
    run_in_child(run_threaded_job)
    run_in_child(run_as_newer_python)
    run_in_child(run_threaded_job, fork_without_hooks)
    """
    assert run_program(code) == [jobs.axpy()] * 3


def test_unforked_process_uses_libgomp_when_process_flags_are_zero(run_program):
    code = """
    hide_process_flags()
    run_threaded_job()
    print("libgomp" in open("/proc/self/maps").read())
    """
    assert run_program(code) == ["True"]


def test_checker_works_in_a_child_forked_during_a_check(run_program):
    code = """
    from surekern.testing import check_kernel, tensor
    checking, forked = threading.Event(), threading.Event()
    def run_check(reference):
        cases = [(tensor(4, "float32"),)]
        return check_kernel(lambda x: x * 1.001, reference, cases, isolate=False).ok
    def block_in_cached_property(x):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "__get__":
            frame = frame.f_back
        if frame:
            checking.set()
            forked.wait()
        return x + 0
    threading.Thread(target=run_check, args=[block_in_cached_property], daemon=True).start()
    checking.wait()
    run_in_child(lambda: run_check(lambda x: x + 0))
    """
    assert run_program(code) == ["False"]
