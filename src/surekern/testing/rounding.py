"""Faults too small to pass a bound, which show in how a kernel rounds."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from surekern.testing.fills import main_place
from surekern.testing.numbers import SINGLE, Array, as_floats, is_inexact, spacing, widened
from surekern.testing.oracle import Oracle
from surekern.testing.probes import sample

_ENOUGH, _PLENTY = 160, 500
_LOW_BITS = np.uint32(0xFFF)


class Directions:
    """A tally of which way an output's results were rounded, over a whole check."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, actual: Array, expected: Array) -> str | None:
        """Return the way that they are always rounded, once that is beyond chance."""
        if self._counts["all"] >= _PLENTY:
            return None
        if not is_inexact(actual.dtype) or "c" in (actual.dtype.kind, expected.dtype.kind):
            return None
        # Equal results would only repeat one another.
        got, first = np.unique(as_floats(sample(actual)), return_index=True)
        wanted = as_floats(sample(expected))[first]
        steps = (got - wanted) / spacing(np.abs(wanted), actual.dtype)
        # An exact or nearly exact result shows no direction.
        telling = np.isfinite(steps) & (np.abs(steps - np.rint(steps)) > 0.02) & (got != 0)
        steps, signs, counts = steps[telling], np.sign(wanted[telling]), self._counts
        ways = {"towards zero (it truncates)": -signs, "away from zero": signs, "down": -1, "up": 1}
        counts["all"] += steps.size
        counts["nearly a step"] += int(np.count_nonzero(np.abs(steps) > 0.85))
        counts["nearly exact"] += int(np.count_nonzero(np.abs(steps) < 0.15))
        for name, way in ways.items():
            counts[name] += int(np.count_nonzero((steps * way > 0) & (steps * way < 1)))
        # A rounded constant also errs one way, but not by everything from nothing to a step.
        if (
            counts["all"] < _ENOUGH
            or 20 * min(counts["nearly a step"], counts["nearly exact"]) < counts["all"]
        ):
            return None
        return next((name for name in ways if counts[name] >= 0.99 * counts["all"]), None)


def way_of_ties(oracle: Oracle, index: int, actual: Array) -> str | None:
    """Return the way that a kernel rounds every half, if the reference rounds them to even."""
    main, expected = main_place(oracle.case), as_floats(oracle.expected[index])
    sides = [
        oracle.evaluate([k * widened(v) if i == main else v for i, v in enumerate(oracle.values)])
        for k in (1 + 2**-30, 1 - 2**-30)
    ]
    if not all(side and side[index].shape == actual.shape for side in sides):
        return None
    outer, inner = (as_floats(side[index]) for side in sides if side)
    ties = np.abs(outer - inner) == 1
    if expected.dtype.kind == "c" or len(np.unique(outer[ties])) < 8 or (expected[ties] % 2).any():
        return None
    ways = {"up": np.maximum(outer, inner), "down": np.minimum(outer, inner)}
    ways |= {"away from zero": outer, "towards zero": inner}
    got = as_floats(actual)[ties]
    if len(np.unique(got[got != expected[ties]])) < 4:
        return None
    return next((name for name, each in ways.items() if (got == each[ties]).all()), None)


def ignored_low_bits(oracle: Oracle, is_unmoved: Callable[[int, Array], bool]) -> int | None:
    """Return a float32 argument whose last 12 bits move the reference and not the kernel.

    In a long sum of one sign, rounding the inputs hides within a plain loop's error.
    """
    for place, spec in oracle.case.tensors.items():
        if spec.dtype != np.float32 or spec.size < 128:
            continue
        values: list[Any] = list(oracle.values)
        bits = np.array(values[place]).view(np.uint32)
        # The last bit is set, so that no value becomes a tie for a shorter type.
        lowered = np.where(bits & _LOW_BITS, bits & ~_LOW_BITS | 1, bits).view(np.float32)
        low, high = (-np.inf if spec.low is None else spec.low), spec.high
        inside = (as_floats(lowered) >= low) & (high is None or as_floats(lowered) <= high)
        values[place] = np.where(inside, lowered, values[place])
        moves = oracle.distances(oracle.evaluate(values))
        for move, size, typical in zip(moves, oracle.magnitudes, oracle.typical, strict=True):
            clear = move > 256 * SINGLE * np.maximum(size, typical)
            if clear.size and clear.mean() >= 0.5 and is_unmoved(place, values[place]):
                return place
    return None
