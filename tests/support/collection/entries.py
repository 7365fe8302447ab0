"""How a kernel joins the collection."""

from collections.abc import Callable
from typing import NamedTuple

from surekern.testing import FailureKind, check_gradient, check_kernel

# For an error whose size puts it in either kind, by the seed.
WRONG_OR_PRECISION = FailureKind.WRONG, FailureKind.PRECISION


class Entry(NamedTuple):
    name: str
    function: Callable
    """A kernel, or a backward pass."""
    against: Callable
    """Its reference, or its forward pass."""
    cases: list
    expected_kinds: tuple
    message: str | None
    """What the failure must say; None for a right kernel."""
    is_gradient: bool
    options: dict

    def check(self, seed):
        if self.is_gradient:
            return check_gradient(
                self.against, self.function, self.cases, seed=seed, **self.options
            )
        return check_kernel(self.function, self.against, self.cases, seed=seed, **self.options)


ENTRIES = []


def wrong(against, case, kind, message, *, is_gradient=False, **options):
    def add(function):
        cases = case if isinstance(case, list) else [case]
        name, kinds = function.__name__, kind if isinstance(kind, tuple) else (kind,)
        ENTRIES.append(Entry(name, function, against, cases, kinds, message, is_gradient, options))
        return function

    return add


def right(against, case, **options):
    return wrong(against, case, (), None, **options)


def wrong_gradient(forward, case, kind, message, **options):
    return wrong(forward, case, kind, message, is_gradient=True, **options)


def right_gradient(forward, case, **options):
    return wrong_gradient(forward, case, (), None, **options)
