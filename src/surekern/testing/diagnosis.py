"""Finding out why a call went wrong, by running it again with one thing changed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from surekern.testing.calls import Outcome, Request
from surekern.testing.fills import Fill
from surekern.testing.memory import ZEROS, Placement, poison_for
from surekern.testing.numbers import Array, same_bits
from surekern.testing.patterns import pattern_of
from surekern.testing.report import FailureKind, Finding

_REPEATS = 4
_MISALIGNED = FailureKind.ALIGNMENT, "it assumes aligned memory, and fails on an offset view"

_FILL_HINTS = {
    "small integers": "on small integers, where sums are exact and ties are common: "
    "look for a dropped or repeated term, or the rule for ties",
    "large mean": "on a large mean with a small spread: "
    "look for cancellation, as in a one-pass variance, or for overflow or saturation",
    "positive": "on positive values, whose sums grow: look for a narrow accumulator",
    "large values": "on large values: look for overflow, as in exp, or saturation",
    "sparse": "on sparse values: look for lost precision, or for how zeros are treated",
    "negative mean": "on a large negative mean: look for cancellation, underflow, "
    "or a maximum that starts at zero",
    "spikes": "where a few terms outweigh the rest: look for a dropped or repeated term",
    "edges": "where the first or last element stands out: look for a loop that drops it",
    "halves": "on multiples of 1/8: look for the rule for ties",
    "wide": "on a wider range of values: look for overflow, or an approximation's limits",
    "small values": "on small values: look for a misplaced epsilon or an absolute threshold",
}


def _arrays(outcome: Outcome) -> list[Any]:
    return [*outcome.results, *outcome.updated]


def alike(first: Outcome, second: Outcome) -> bool:
    if first.fault or second.fault or len(_arrays(first)) != len(_arrays(second)):
        return False
    pairs = zip(_arrays(first), _arrays(second), strict=True)
    return all(a is b if a is None or b is None else same_bits(a, b) for a, b in pairs)


def _is_poison(array: Array, poison: int) -> Array:
    raw = (
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(*array.shape, array.itemsize)
    )
    return np.asarray((raw == int(poison_for(array.dtype, poison)) & 0xFF).all(axis=-1))


def _unwritten(outcomes: dict[int, Outcome]) -> tuple[FailureKind, str] | None:
    for index, arrays in enumerate(
        zip(*(each.results for each in outcomes.values()), strict=False)
    ):
        if all(each is not None and each.shape == arrays[0].shape for each in arrays):
            left = np.all(
                [_is_poison(*pair) for pair in zip(arrays, outcomes, strict=True)], axis=0
            )
            if count := np.count_nonzero(left):
                where = pattern_of(left)
                return FailureKind.UNWRITTEN, (
                    f"{count} of the {left.size} elements of output {index} were left unwritten"
                    f"{', ' * bool(where)}{where}"
                )
    return None


def explained(finding: Finding, cause: tuple[FailureKind, str] | None) -> Finding:
    """Put a cause before what was seen."""
    if cause is None:
        return finding
    seen = f". {finding.message[0].upper()}{finding.message[1:]}"
    return finding._replace(
        kind=cause[0], message=cause[1] + seen * (cause[0] != FailureKind.UNWRITTEN)
    )


def by_fill(finding: Finding, fill: Fill) -> tuple[FailureKind, str] | None:
    """Say what a failure on this fill suggests."""
    if fill.name not in _FILL_HINTS or finding.kind in (FailureKind.CRASH, FailureKind.HANG):
        return None
    return finding.kind, f"it fails {_FILL_HINTS[fill.name]}"


def cause(
    run: Callable[[Request], Outcome],
    passes: Callable[[Outcome], bool],
    request: Request,
    outcome: Outcome,
) -> tuple[FailureKind, str] | None:
    """Return a kind of failure and its explanation, if it lies in memory or timing."""
    aligned = request._replace(placement=Placement.ALIGNED)
    if outcome.fault:
        if (
            outcome.fault.kind not in (FailureKind.CRASH, FailureKind.EXCEPTION)
            or request.placement is Placement.ALIGNED
        ):
            return None
        if run(aligned).fault:
            return None
        if not run(request).fault:
            return outcome.fault.kind, "it fails only on some runs: look for a race"
        if outcome.fault.kind == FailureKind.CRASH and request.placement is Placement.PAGE_END:
            return (
                FailureKind.CRASH,
                "it reads past the end of an array, out of bounds, into a protected page",
            )
        if outcome.fault.kind == FailureKind.CRASH and request.placement is Placement.PAGE_START:
            return (
                FailureKind.CRASH,
                "it reads before the start of an array, out of bounds, into a protected page",
            )
        return _MISALIGNED

    if not all(alike(outcome, run(request)) for _ in range(_REPEATS)):
        return FailureKind.VARIES, (
            "its results vary from run to run on the same inputs: look for a race, "
            "uninitialised memory or state kept between calls"
        )
    around, inside = request.poisons
    other = run(request._replace(poisons=(around, 1 - inside)))
    if not other.fault and not alike(outcome, other):
        zeroed = run(request._replace(poisons=(around, ZEROS)))
        return _unwritten({inside: outcome, 1 - inside: other, ZEROS: zeroed}) or (
            FailureKind.READS_OUTPUT,
            "it reads its output before writing it: the results depend on what the buffer held",
        )
    if not alike(outcome, run(request._replace(poisons=(1 - around, inside)))):
        return (
            FailureKind.BOUNDS,
            "it reads past an input, out of bounds: the results depend on the guard bands",
        )
    if request.placement is not Placement.ALIGNED and passes(run(aligned)):
        return _MISALIGNED
    return None
