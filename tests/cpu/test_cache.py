import os
import time

import numba
import numpy as np
import pytest

from surekern.core.numbers import FLOAT32, FLOAT64
from surekern.cpu import cache, cache_key, target
from surekern.cpu.compiler import CompiledKernel, kernel
from surekern.cpu.types import In, Stored


def first_plus_one(x: In[Stored]):
    return x[0] + 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SUREKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(cache_directory, monkeypatch):
    """Call the kernel as a new process would, and say whether it was compiled."""
    compiled, compile_ = [], CompiledKernel.compile
    monkeypatch.setattr(CompiledKernel, "compile", lambda *a: compiled.append(1) or compile_(*a))

    def call(dtype=FLOAT32):
        compiled.clear()
        assert kernel(first_plus_one)[dtype](np.array([41], dtype)) == 42
        return bool(compiled)

    return call


def test_each_type_is_compiled_once(run, cache_directory):
    assert [run(), run(), run(FLOAT64), run(FLOAT64)] == [True, False, True, False]
    assert len(list(cache_directory.iterdir())) == 2


def test_the_users_own_directory_is_private(run, cache_directory, monkeypatch):
    monkeypatch.delenv("SUREKERN_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: cache_directory)
    run()
    assert cache_directory.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_entry_is_loaded_only_if_surekern_is_theirs_too(
    run, cache_directory, monkeypatch
):
    run()
    (entry,) = cache_directory.iterdir()
    os.chown(entry, 12345, -1)
    assert cache.read_entry(entry) is None
    monkeypatch.setattr(cache, "_INSTALLATION_PATH", entry)
    assert cache.read_entry(entry)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:99] + b"scribbled" + b[108:]]
)
def test_a_damaged_entry_is_replaced(run, cache_directory, damage):
    run()
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(), run()] == [True, False]


def test_an_entry_that_others_can_write_is_not_loaded(run, cache_directory):
    run()
    next(cache_directory.iterdir()).chmod(0o666)
    assert [run(), run()] == [True, False]


def test_kernels_run_without_a_usable_directory(run, cache_directory):
    cache_directory.touch()
    assert [run(), run()] == [True, True]


def test_another_cpu_or_source_misses(run, monkeypatch):
    run()
    monkeypatch.setattr(target, "MACHINE", ("another", "cpu", ""))
    assert run()
    monkeypatch.setattr(cache_key, "_COMPILER_SOURCES", "edited")
    assert run()


def test_surplus_entries_of_other_installations_are_evicted_first(
    run, cache_directory, monkeypatch
):
    def compile_entry(age_seconds, dtype=FLOAT32):
        before = set(cache_directory.glob("*"))
        run(dtype)
        (entry,) = set(cache_directory.iterdir()) - before
        os.utime(entry, (time.time() - age_seconds,) * 2)
        return entry

    own_entry = compile_entry(10**8)
    with monkeypatch.context() as patch:
        patch.setattr(target, "MACHINE", ("another", "cpu", ""))
        older_entry, newer_entry = compile_entry(20), compile_entry(10, FLOAT64)
    abandoned_draft, live_draft = (cache_directory / f"draft-{digit * 32}.kernel" for digit in "01")
    users_file = cache_directory / f"{'0' * 64}.kernel"
    for path, age_seconds in (abandoned_draft, 10**6), (live_draft, 0), (users_file, 10**8):
        path.touch()
        os.utime(path, (time.time() - age_seconds,) * 2)
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    new_entry = compile_entry(0, FLOAT64)
    assert set(cache_directory.iterdir()) == {
        own_entry,
        new_entry,
        newer_entry,
        live_draft,
        users_file,
    }
    assert not older_entry.exists()


def test_kernel_that_reaches_an_unsupported_value_runs_uncached(cache_directory):
    add_one = numba.njit(lambda value: value + 1)

    def call_numba_function(x: In[Stored]):
        return add_one(x[0])

    assert kernel(call_numba_function)[FLOAT32](np.float32([7])) == 8
    assert not cache_directory.exists()
