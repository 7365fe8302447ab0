"""A kernel is compiled again exactly when code or a constant that it reaches has changed."""

import importlib
import sys

import numpy as np
import pytest

from surekern.core.numbers import FLOAT32
from surekern.cpu.team import SERIAL

SOURCES = {
    "shared_constants/values.py": "OFFSET = 10\nUNUSED = 1\n",
    "shared_helpers/maths.py": '''
from typing import NamedTuple

from shared_constants import values
from surekern.cpu.compiler import helper
from surekern.cpu.launch import even_task, flushing_task
from surekern.cpu.vector import per_type

FACTOR = 2
HUNDREDS = per_type(lambda info: 100.0)

class Pair(NamedTuple):
    first: float
    second: float

def make_adder(addend):
    @helper
    def add(x):
        return x + addend
    return add

add_thousand = make_adder(1000)

@helper
def transform(x, like):
    """Docstring."""
    pair = Pair(x, 0.0)
    return add_thousand(pair.first * FACTOR + values.OFFSET + HUNDREDS(like))

@even_task
def run_task(index, worker, x):
    x[index] = transform(x[index], x)

def unused_function():
    return 5
''',
    "own_operator/entry.py": """
from shared_helpers.maths import run_task
from surekern.cpu.compiler import kernel
from surekern.cpu.launch import launch
from surekern.cpu.team import Team
from surekern.cpu.types import Out, Stored

@kernel
def apply(team: Team, x: Out[Stored]):
    launch(team, run_task, len(x), x)
""",
}
ORIGINAL_RESULT = 1112


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Return a function that writes the sources with one replacement, and imports them afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_edited(old_text="", new_text=""):
        assert any(old_text in source for source in SOURCES.values())
        for name, source in SOURCES.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(source.replace(old_text, new_text))
        importlib.invalidate_caches()
        remove_modules()
        return importlib.import_module("own_operator.entry").apply

    def remove_modules():
        for name in list(sys.modules):
            if name.partition(".")[0] in {path.partition("/")[0] for path in SOURCES}:
                del sys.modules[name]

    yield import_edited
    remove_modules()


def run_kernel(kernel):
    kernel[FLOAT32](SERIAL, x := np.ones(1, np.float32))
    return x.item()


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("pair.first * FACTOR", "pair.first / FACTOR", 1110.5),
        ("FACTOR = 2", "FACTOR = 3", 1113),
        ("OFFSET = 10", "OFFSET = 20", 1122),
        ("info: 100.0", "info: 200.0", 1212),
        ("make_adder(1000)", "make_adder(2000)", 2112),
        ("first: float\n    second", "second: float\n    first", 1110),
        ("@even_task", "@flushing_task", ORIGINAL_RESULT),
    ],
)
def test_edit_in_another_directory_is_compiled(import_kernel, old_text, new_text, expected):
    original = import_kernel()
    assert run_kernel(original) == ORIGINAL_RESULT
    edited = import_kernel(old_text, new_text)
    assert edited.get_cache_path(FLOAT32) != original.get_cache_path(FLOAT32)
    assert run_kernel(edited) == expected


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("Docstring.", "Another\n    docstring."),
        ("FACTOR = 2", "# A comment.\nFACTOR = 2"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("return 5", "return 6"),
    ],
)
def test_edit_that_the_kernel_does_not_reach_keeps_its_entry(import_kernel, old_text, new_text):
    run_kernel(original := import_kernel())
    assert import_kernel(old_text, new_text).get_cache_path(FLOAT32).exists()
    assert original.get_cache_path(FLOAT32).exists()


def test_upgrade_under_a_running_process_does_not_store_old_code_as_new(import_kernel):
    old_kernel = import_kernel("FACTOR = 2", "FACTOR = 4")
    new_kernel = import_kernel("FACTOR = 2", "FACTOR = 5")
    assert [run_kernel(old_kernel), run_kernel(new_kernel)] == [1114, 1115]
