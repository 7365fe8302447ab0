import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import surekern

ROOT = Path(__file__).parents[1]
os.environ.setdefault("SUREKERN_CACHE_DIR", str(ROOT / "build" / "test-kernels"))

# An example may compile a kernel, so none has a deadline.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


TIERS = "quick", "full", "isa"


def pytest_addoption(parser):
    parser.addoption(
        "--tier",
        choices=TIERS,
        default="full",
        help="Run the tests of this tier and of those before it. docs/architecture.md lists them.",
    )


def get_tier(item):
    if item.get_closest_marker("isa"):
        return "isa"
    return "full" if item.get_closest_marker("slow") or "python" in item.fixturenames else "quick"


def pytest_collection_modifyitems(config, items):
    selected_tiers = TIERS[: TIERS.index(config.getoption("--tier")) + 1]
    config.hook.pytest_deselected(items=[i for i in items if get_tier(i) not in selected_tiers])
    items[:] = [item for item in items if get_tier(item) in selected_tiers]


def pytest_terminal_summary(terminalreporter, config):
    if omitted_tiers := TIERS[TIERS.index(config.getoption("--tier")) + 1 :]:
        terminalreporter.write_line(f"Tiers not run: {', '.join(omitted_tiers)}. See --tier.")


@pytest.fixture
def python():
    """Run a new interpreter, with keywords as environment variables."""

    def run(*arguments, status=0, interpreter=(sys.executable,), **variables):
        result = subprocess.run(
            [*map(str, interpreter), *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout if status == 0 else result.stdout + result.stderr

    return run


@pytest.fixture
def threads(monkeypatch):
    """Return set_num_threads, with threads used for jobs of any size."""
    from surekern.cpu import team

    before = surekern.get_num_threads()
    monkeypatch.setattr(team, "_POOLED_WORK", -float("inf"))
    monkeypatch.setattr(team, "_MAX_PAUSE_NS", 0)
    monkeypatch.setattr(team, "_serial_until", 0)
    team._team.cache_clear()
    yield surekern.set_num_threads
    surekern.set_num_threads(before)
    team._team.cache_clear()


@pytest.fixture
def scratch_registry(monkeypatch):
    """Undo whatever a test registers."""
    from surekern.core import registry
    from surekern.core.choices import choices

    monkeypatch.setattr(registry, "_kernels", dict(registry._kernels))
    yield
    choices.clear()


@pytest.fixture(scope="session", autouse=True)
def warmup_covers_whatever_any_test_compiles():
    from surekern.cli.warmup import entry_points
    from surekern.cpu.compiler import CompiledKernel
    from surekern.ops import FOLDERS

    def noted(kernel, stored, load=CompiledKernel.__missing__):
        if kernel.function.__module__.startswith("surekern.ops."):
            used.add((kernel.function.__module__, kernel.function.__qualname__, stored.name))
        return load(kernel, stored)

    used = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledKernel, "__missing__", noted)
        yield
    warmed = {
        (kernel.function.__module__, kernel.function.__qualname__, stored.name)
        for folder in {module.split(".")[2] for module, _, _ in used}
        for op in FOLDERS[folder].operators
        for reference in surekern.kernels(op, target="reference")
        for kernel, stored in entry_points(op, reference.precision).values()
    }
    assert used <= warmed, "name these in the operator's warmup.py"
