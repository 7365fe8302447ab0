"""Cases as pytest parameters."""

from collections.abc import Iterable
from typing import Any

from surekern.testing.cases import as_cases


def each_case(cases: Iterable[Any], name: str = "case") -> Any:
    """Return a decorator that runs a test once for each case, and each size of its sweeps.

    The test takes a parameter `name`, and checks `[case]`. Its ID shows the shapes and sizes.
    """
    import pytest

    expanded = [case for declared in as_cases(cases) for case in declared.expanded()[::-1]]
    if not expanded:
        raise ValueError("cases is empty, so no test would run")
    ids = [str(case).replace(", ", ",").replace(" ", "-") for case in expanded]
    return pytest.mark.parametrize(name, expanded, ids=ids)
