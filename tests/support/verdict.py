"""What every entry point promises: the reference's result, or a clear error and no write."""

import os
import re
import traceback

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from surekern.core.numbers import PRECISIONS

EXAMPLES = int(os.environ.get("SUREKERN_TEST_EXAMPLES", 200))
"""For each subject."""

# Far above rounding, which the checker judges, and far below what misread memory would give.
_TOLERANCES = dict(zip(PRECISIONS, (1e-4, 1e-10, 4e-3, 3e-2), strict=True))


def for_many_draws(test):
    return settings(max_examples=EXAMPLES)(given(random=st.randoms(use_true_random=False))(test))


def outcome(function, arguments):
    try:
        return function(**arguments)
    except Exception as error:
        return error


def assert_clear(error, names, kinds=(TypeError, ValueError)):
    """It must be one of our own `raise` statements, and name an argument."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = "surekern" in frame.filename and frame.line.startswith("raise ")
    named = set(re.findall(r"\w+", str(error))) & set(names)
    if not (isinstance(error, kinds) and ours and named):
        raise AssertionError(f"unclear: {error!r}") from error


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for each in result for leaf in leaves(each)]
    return [] if result is None else [np.asarray(result)]


def assert_same(actual, expected, precisions):
    """The coarsest of `precisions` sets the tolerance."""
    tolerance = max(_TOLERANCES.get(each, 0) for each in precisions)
    for a, e in zip(leaves(actual), leaves(expected), strict=True):
        assert (a.shape, a.dtype.name) == (e.shape, e.dtype.name)
        if e.dtype.name not in PRECISIONS:
            assert np.array_equal(a, e)
            continue
        a, e = a.astype(float), e.astype(float)
        largest = np.abs(e[np.isfinite(e)]).max(initial=1)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * largest)
