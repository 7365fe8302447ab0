"""That warmup leaves nothing out is also checked after every run of tests, in conftest.py."""

import json
import shutil
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from support import jobs
from typer.testing import CliRunner

import surekern
from surekern.cli import app

AS_ANOTHER_USER = """
import os, jobs
from surekern.cpu import compiler
from surekern.ops.axpy import cpu
compiler._compile = None
# That user may be unable to read this Python's libraries, so they are imported first.
jobs.axpy()
if os.geteuid() == 0:
    os.setuid(12345)
for kernel in compiler.kernels_in(cpu):
    kernel.clear()
print(jobs.axpy())
"""


def warmup(*arguments, status=0):
    result = CliRunner().invoke(app, ["warmup", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_an_image_runs_as_another_user_with_nothing_writable(python):
    with tempfile.TemporaryDirectory() as name:
        (image := Path(name)).chmod(0o755)
        package = Path(surekern.__file__).parent
        shutil.copytree(package, image / "surekern", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(jobs.__file__, image)
        variables = {"SUREKERN_CACHE_DIR": f"{name}/cache", "PYTHONPATH": name, "HOME": name}
        command = "-m", "surekern", "warmup", "axpy", "--precision", "float32"
        assert "0 of 2 entries" in python(*command, "--check", status=1, **variables)
        assert "Compiled 2. 2 of 2 entries" in python(*command, "--jobs", 1, **variables)
        assert python("-c", AS_ANOTHER_USER, **variables).strip() == jobs.axpy()


def test_one_precision_brings_the_wider_kernels_that_it_falls_back_on(monkeypatch):
    from surekern.cli.warmup import entry_points
    from surekern.cpu.compiler import CompiledKernel

    used = set()

    def noted(kernel, stored):
        used.add(kernel.get_cache_path(stored))
        return dict.__getitem__(kernel, stored)

    monkeypatch.setattr(CompiledKernel, "__getitem__", noted, raising=False)
    rng = np.random.default_rng(0)
    for sequences, scale in product((1, 40), (1, 300, 10_000)):
        x = (scale * rng.normal(size=(sequences, 9, 4))).astype(np.float16)
        model = surekern.LinearChainCRF(scale * rng.normal(size=(4, 4)))
        model.loss_and_grad(x, rng.choice([-100, 0, 1, 2, 3], x.shape[:2]))
        model.decode(x), model.marginals(x), model.n_best(x, 3)
    warmed = entry_points("crf", "float16")
    assert used <= set(warmed)
    assert {warmed[path][1].name for path in used} == {"float16", "float32", "float64"}


def test_choosing_and_bad_choices(tmp_path, monkeypatch):
    def entries(*arguments):
        return warmup(*arguments, "--check", "--json", status=1)["entries"]

    monkeypatch.setenv("SUREKERN_CACHE_DIR", str(tmp_path / "file"))
    (tmp_path / "file").touch()
    assert entries() == entries("axpy", "crf") + entries("batch_norm", "fully_connected")
    assert entries("axpy") == 2 * entries("axpy", "--precision=float32", "--precision=float16")
    assert "must be one of axpy" in warmup("conv", status=2)
    assert "--precision" in warmup("crf", "--precision", "int8", status=2)
    assert "SUREKERN_CACHE_DIR" in warmup("axpy", status=2)
