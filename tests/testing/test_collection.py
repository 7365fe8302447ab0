"""Each wrong kernel must fail with its expected kind and message, and each correct one pass."""

import os
import re
from pathlib import Path

import pytest
from support.collection import ENTRIES

SEEDS = range(int(os.environ.get("SUREKERN_TEST_SEEDS", "1")))


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
@pytest.mark.slow
def test_verdict(entry):
    for seed in SEEDS:
        report = entry.check(seed)
        assert report.ok == (entry.message is None), report
        assert report.ok or report.failures[0].kind in entry.expected_kinds, report
        assert re.search(entry.message or "passed", str(report), re.DOTALL | re.IGNORECASE)
        assert not any("this process" in note for note in report.notes)


def test_the_docs_count_this_collection():
    kinds = [(entry.is_gradient, entry.message is None) for entry in ENTRIES]
    cells = " | ".join(f"{kinds.count(k)} of {kinds.count(k)}" for k in sorted(set(kinds)))
    page = Path(__file__).parents[2] / "docs" / "testing.md"
    assert f"| `surekern.testing` | {cells} |" in page.read_text("utf-8")
