"""An exception from a signal handler reaches the caller, and the next call is correct."""

import gc
import os
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import jobs

import surekern

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and POSIX signals")
HERE = Path(__file__).parent

PRELUDE = f"""
import gc, os, signal, sys, threading, time
sys.path.insert(0, {str(HERE.parent)!r})
from support import jobs
signal.signal(signal.SIGINT, signal.default_int_handler)

def signal_on_call(is_target, signal_number=signal.SIGINT):
    def inspect_call(frame, event, argument):
        if event == "call" and is_target(frame.f_code):
            sys.setprofile(None)
            signal.raise_signal(signal_number)
    sys.setprofile(inspect_call)

def get_exception_name(function):
    try:
        function()
    except BaseException as error:
        return type(error).__name__
"""


@pytest.fixture
def run_program(python):
    return lambda code, **options: python("-c", PRELUDE + textwrap.dedent(code), **options).split()


@pytest.mark.skipif(
    not os.environ.get("SUREKERN_LONG_TESTS"), reason="SUREKERN_LONG_TESTS is unset"
)
@pytest.mark.parametrize("phase", ["import", "first_call", "cached_load", "training"])
def test_interrupts_at_random_times_in_each_phase(python, phase):
    pytest.importorskip("torch")
    assert python(HERE / "interrupts.py", phase, 50).split() == ["correct"] * 50


@pytest.fixture
def without_other_finalizers():
    """Hypothesis and JAX add callbacks to the collector, and other tests leave garbage."""
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    gc.collect()
    yield
    gc.callbacks[:] = callbacks


@pytest.mark.usefixtures("without_other_finalizers")
def test_interrupts_in_a_training_loop_are_not_lost():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 1), torch.nn.BatchNorm2d(32))
    surekern.nn.accelerate(model)
    x, lost_count = torch.randn(8, 32, 32, 32), 0
    (expected := model(x)).backward(x)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.collect()
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 1e-2, 100):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    model(x).backward(x)
                model(x)
                lost_count += 1
            except KeyboardInterrupt:
                pass
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert lost_count == 0
    assert torch.equal(model(x), expected)


def list_python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    function()
    sys.setprofile(None)
    return calls


def test_freeing_a_large_output_runs_no_python_code():
    x = np.ones((4, 4, 1 << 16), np.float32)
    outputs = [surekern.axpy(x[..., 0], x, x)]
    assert list_python_calls(outputs.clear) == []


@pytest.mark.usefixtures("without_other_finalizers")
def test_freeing_a_frozen_layer_runs_no_python_code():
    torch = pytest.importorskip("torch")
    gc.collect()
    layers = [surekern.nn.freeze(torch.nn.Linear(3, 3))]
    assert list_python_calls(layers.clear) + list_python_calls(gc.collect) == []


TARGETS = {
    "numba_import": "code.co_filename.endswith('numba/core/cpu.py')",
    "import_lock_callback": "code.co_name == 'cb' and 'numba' in sys.modules",
    "object_cache_callback": "code.co_name == '_raw_object_cache_getbuffer'",
    "finalizer": "code.co_name == '__del__' and 'llvmlite' in code.co_filename",
}


@pytest.mark.parametrize("target", TARGETS)
def test_interrupt_in_the_first_call_is_delivered(run_program, target):
    expected = jobs.axpy()
    code = f"""
    import surekern
    signal_on_call(lambda code: {TARGETS[target]})
    print(get_exception_name(jobs.axpy), jobs.axpy(), gc.isenabled())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    assert run_program(code) == ["KeyboardInterrupt", expected, "True"]


def test_other_handlers_are_deferred_and_compilation_leaves_no_finalizers(run_program, tmp_path):
    code = """
    import surekern
    def raise_timeout(signal_number, frame):
        raise TimeoutError(frame.f_lineno)
    signal.signal(signal.SIGALRM, raise_timeout)
    signal_on_call(lambda code: code.co_name == "_raw_object_cache_notify", signal.SIGALRM)
    print(get_exception_name(jobs.axpy), jobs.axpy())
    signal_on_call(lambda code: code.co_name == "__del__")
    gc.collect()
    print(sys.getprofile() is not None)
    sys.setprofile(None)
    """
    assert run_program(code, SUREKERN_CACHE_DIR=tmp_path) == ["TimeoutError", jobs.axpy(), "True"]


@pytest.mark.parametrize(
    ("package", "module"),
    [("surekern", "ops/crf/api.py"), ("surekern.nn", "nn/crf.py")],
)
def test_interrupted_import_can_be_repeated(run_program, package, module):
    pytest.importorskip("torch")
    code = f"""
    seen = set()
    def is_target(code):
        seen.add(code.co_filename.endswith({module!r}))
        return code.co_name == "cb" and True in seen
    signal_on_call(is_target)
    print(get_exception_name(lambda: __import__({package!r})))
    __import__({package!r})
    print(jobs.axpy())
    """
    assert run_program(code) == ["KeyboardInterrupt", jobs.axpy()]


def test_interrupt_does_not_lose_a_plugin(run_program, tmp_path):
    (metadata := tmp_path / "plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[surekern.kernels]\nplugin = plugin\n")
    (tmp_path / "plugin.py").write_text(
        "import surekern\nsurekern.register_kernel('axpy', precision='float32', name='p')(print)"
    )
    code = f"""
    sys.path.append({str(tmp_path)!r})
    import surekern
    signal_on_call(lambda code: code.co_filename.endswith("plugin.py"))
    print(get_exception_name(surekern.kernels), "p" in [k.name for k in surekern.kernels()])
    """
    assert run_program(code) == ["KeyboardInterrupt", "True"]


def test_interrupt_while_a_fork_waits_is_delivered(run_program):
    code = """
    import surekern
    def interrupt_during_import(frame, event, argument):
        if frame.f_code.co_filename.endswith("numba/__init__.py"):
            sys.setprofile(None)
            loading.set()
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGINT)
    def fork():
        if not os.fork():
            signal.alarm(20)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            print(jobs.axpy(), flush=True)
            os._exit(0)
        time.sleep(1)
    loading = threading.Event()
    threading.Thread(target=lambda: (sys.setprofile(interrupt_during_import), jobs.axpy())).start()
    loading.wait()
    exception_name = get_exception_name(fork)
    os.wait()
    print(exception_name)
    """
    assert run_program(code) == [jobs.axpy(), "KeyboardInterrupt"]


def test_first_call_keeps_native_signal_handlers(run_program):
    code = """
    import faulthandler
    signal.signal(signal.SIGUSR1, lambda *arguments: print("python"))
    faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
    jobs.axpy()
    signal.raise_signal(signal.SIGUSR1)
    """
    assert {"python", "Current"} <= set(run_program(code))
