"""The disk cache, as seen through its directory, the environment and `surekern warmup`."""

import os
import shutil
import sys
import time

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits and /etc/passwd")

WARMUP = "warmup", "axpy", "--precision", "float32"
DAY_SECONDS = 24 * 3600
DRAFTS = shutil.ignore_patterns("draft-*")

# The kernel that compiles fastest.
RUN_KERNEL = """
import numpy as np, surekern
assert surekern.from_fixed_point(np.int8([4]), 1) == 2
"""
RUN_COMMAND = "\nfrom surekern.cli import app; app(prog_name='surekern')"
LIMIT_FILE_SIZE = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
REMOVE_HOME = """
import os, pwd
for name in "HOME", "XDG_CACHE_HOME", "SUREKERN_CACHE_DIR":
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
"""


def set_age(path, days):
    os.utime(path, (time.time() - days * DAY_SECONDS,) * 2)


def test_compilation_keeps_users_files_and_old_warmup_entries(python, tmp_path):
    python("-m", "surekern", *WARMUP, SUREKERN_CACHE_DIR=tmp_path)
    for name in "gaussian.kernel", "draft-1.kernel", "0" * 64 + ".kernel":
        (tmp_path / name).write_text("the user's")
    for index in range(1000):
        (tmp_path / f"filter{index}.kernel").touch()
    kept_paths = set(tmp_path.iterdir())
    for path in kept_paths:
        set_age(path, 90)
    python("-c", RUN_KERNEL, SUREKERN_CACHE_DIR=tmp_path)
    assert kept_paths < set(tmp_path.iterdir())
    python("-m", "surekern", *WARMUP, "--check", SUREKERN_CACHE_DIR=tmp_path)


def test_settings_that_change_machine_code_get_their_own_entries(python, tmp_path):
    def count_entries_after_call(**variables):
        python("-c", RUN_KERNEL, SUREKERN_CACHE_DIR=tmp_path, **variables)
        return len(os.listdir(tmp_path))

    assert count_entries_after_call(NUMBA_OPT=0) == 1
    assert count_entries_after_call() == 2
    assert count_entries_after_call(NUMBA_DEBUGINFO=1) == 3
    assert count_entries_after_call(NUMBA_NUM_THREADS=7, NUMBA_CACHE_DIR=tmp_path) == 3


def test_failed_write_leaves_no_file_and_warmup_gives_the_reason(python, tmp_path):
    variables = {"SUREKERN_CACHE_DIR": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    python("-c", LIMIT_FILE_SIZE + RUN_KERNEL, **variables)
    assert not os.listdir(tmp_path)
    output = python("-c", LIMIT_FILE_SIZE + RUN_COMMAND, *WARMUP, status=2, **variables)
    assert "File too large" in output
    assert "Traceback" not in output
    assert not os.listdir(tmp_path)


def test_runs_uncached_without_a_home_directory(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python("-c", REMOVE_HOME + RUN_KERNEL)
    output = python("-c", REMOVE_HOME + RUN_COMMAND, *WARMUP, status=2)
    assert "needs a home directory" in output
    assert not os.listdir(tmp_path)


def test_home_is_expanded_in_the_cache_directory(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in "~/kernels", "$HOME/kernels":
        python("-c", RUN_KERNEL, SUREKERN_CACHE_DIR=directory, HOME=tmp_path)
        assert os.listdir(tmp_path) == ["kernels"]


@pytest.mark.parametrize("precision", ["int8", "float64"])
def test_int8_layer_compiles_nothing_after_warmup(python, tmp_path, precision):
    command = "-m", "surekern", "warmup", "fully_connected", "--precision", precision
    # The shared cache already has most entries. Those that warmup reads get a new time.
    python(*command)
    shutil.copytree(os.environ["SUREKERN_CACHE_DIR"], tmp_path, dirs_exist_ok=True, ignore=DRAFTS)
    for path in tmp_path.iterdir():
        set_age(path, 2)
    python(*command, "--check", SUREKERN_CACHE_DIR=tmp_path)
    for path in list(tmp_path.iterdir()):
        if path.stat().st_mtime < time.time() - DAY_SECONDS:
            path.unlink()
    entries = set(tmp_path.iterdir())
    code = "import numpy as np, surekern; surekern.Int8FullyConnected(np.eye(3))(np.ones(3))"
    python("-c", code, SUREKERN_CACHE_DIR=tmp_path)
    assert set(tmp_path.iterdir()) == entries
