"""Getting kernels of every make into the child process."""

import ctypes
import ctypes.util
import importlib
import os
import shutil
import subprocess
import threading

import numpy as np
import pytest

from surekern.testing import check_gradient, check_kernel, tensor

CASES = [(tensor(30),)]
FACTOR = 3


def double(x):
    return 2 * x


@pytest.mark.slow
def test_one_worker_serves_every_check_and_is_replaced_after_a_crash():
    def process():
        report = check_kernel(lambda x: int(f"pid {os.getpid()}"), double, CASES)
        return report.failures[0].message

    first = process()
    assert process() == first
    assert f"pid {os.getpid()}'" not in first
    assert "exit status 3" in str(check_kernel(lambda x: os._exit(3), double, CASES))
    assert process() != first


def test_a_crash_that_happens_once_is_not_lost(tmp_path):
    def crashes_once(x):
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.abort()
        return 2 * x

    assert not check_kernel(abs, double, CASES).ok
    assert "SIGABRT once, where a wrong kernel" in str(check_kernel(crashes_once, double, CASES))
    (tmp_path / "crashed").unlink()
    assert check_kernel(crashes_once, double, CASES).failures[0].kind == "crash"


def test_a_test_modules_globals_are_current(monkeypatch):
    def scaled(x):
        return FACTOR * x

    assert not check_kernel(scaled, double, CASES).ok
    monkeypatch.setitem(globals(), "FACTOR", 2)
    assert check_kernel(scaled, double, CASES).ok


def test_a_reloaded_package_is_not_stale(tmp_path, monkeypatch):
    (source := tmp_path / "edited" / "__init__.py").parent.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    source.write_text("def kernel(x): return 30 * x")
    module = importlib.import_module("edited")
    assert not check_kernel(module.kernel, double, CASES).ok
    source.write_text("def kernel(x): return 2 * x")
    assert check_kernel(importlib.reload(module).kernel, double, CASES).ok


def test_a_kernel_that_cannot_be_pickled_runs_here_with_a_note():
    lock = threading.Lock()

    def kernel(x, factor):
        with lock:
            return factor() * x

    report = check_kernel(kernel, lambda x, factor: 2 * x, [(tensor(30), lambda: 2)])
    assert report.ok
    assert "ran in this process" in report.notes[0]
    assert not check_kernel(kernel, lambda x, factor: 2 * x, [(tensor(30), lambda: 3)]).ok


def test_a_script_needs_no_main_guard_and_imports_no_more_than_it_must(python, tmp_path):
    (tmp_path / "checks.py").write_text(
        "from surekern.testing import check_kernel, tensor\n"
        "def kernel(x): return x + x\n"
        "print(check_kernel(kernel, lambda x: 2 * x, [(tensor(5),)]))\n"
    )
    (script := tmp_path / "script.py").write_text(
        "import sys, checks\n"
        "print(checks.check_kernel(lambda x: -x, abs, [(checks.tensor(5, high=0),)]))\n"
        "print({'torch', 'numba', 'ml_dtypes', 'pytest'} & set(sys.modules))\n"
    )
    assert python(script).splitlines() == ["passed 1 case", "passed 1 case", "set()"]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.slow
def test_c_kernels(tmp_path):
    (source := tmp_path / "kernels.c").write_text(
        "void twice(float *x, float *y, int n) { while (n--) y[n] = 2 * x[n]; }\n"
        "float peek(volatile float *x, int n) { return x[n]; }\n"
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "k.so"], check=True)
    library = ctypes.CDLL(str(tmp_path / "k.so"))
    library.twice.argtypes = [np.ctypeslib.ndpointer(np.float32, flags="C")] * 2 + [ctypes.c_int]
    library.twice.restype = None
    peek, pointer = library.peek, ctypes.POINTER(ctypes.c_float)
    peek.argtypes = [pointer, ctypes.c_int]

    def sound(x, out):
        library.twice(x, out, len(x))

    def overreads(x, out):
        peek(x.ctypes.data_as(pointer), len(x))
        sound(x, out)

    assert str(check_kernel(sound, double, CASES)) == "passed 1 case"
    assert "protected page" in str(check_kernel(overreads, double, CASES))
    assert check_gradient(sound, lambda dy, x: 2 * dy, CASES, reference=double).ok
    assert not check_gradient(sound, lambda dy, x: 2.02 * dy, CASES, reference=double).ok
