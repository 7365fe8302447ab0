"""Holding one argument's claimed gradient against differences, and finding its wrong entries."""

import math
from dataclasses import dataclass

import numpy as np

from surekern.testing.bounds import roundings
from surekern.testing.differences import Differences, Slope, Style, norm
from surekern.testing.numbers import SINGLE, Array
from surekern.testing.patterns import index_of

_DIFFERENCE_ERRORS = 3
_CONFIRMING_DIRECTIONS = 8


@dataclass
class Claim:
    """For every direction v, the sum of gradient·v must be that of dy·(the outputs' slope)."""

    differences: Differences
    gradient: Array
    dy: Array
    """For all float outputs, end to end."""
    unit: float
    blur: float
    """How many times its usual rounding a saturated output's gradient may carry."""
    atol: float
    rtol: float
    """Stated by the user for each entry, beyond what is derived."""
    terms: float = 1
    noise: Array | float = 0.0
    """How far each entry moves when the inputs change in their last bit."""

    def _sides(self, slope: Slope) -> tuple[float, float]:
        measured = np.where(self.dy != 0, np.conj(self.dy) * slope.value, 0).sum().real
        return float((np.conj(self.gradient) * slope.direction).sum().real), float(measured)

    def _parts(self, slope: Slope) -> tuple[float, float]:
        """Return the error allowed along one direction, and the size of a right sum."""

        def weighted(values: Array) -> float:
            return norm(np.where(self.dy != 0, self.dy * values, 0))

        def floored(entries: Array | float) -> float:
            usual = norm(entries) / math.sqrt(np.size(entries))
            terms = np.abs(np.maximum(np.abs(entries), usual) * slope.direction)
            return float(terms.sum()) if self.differences.style is Style.OUTWARD else norm(terms)

        count = int(np.count_nonzero(slope.direction))
        relative, noises, floors = sum(roundings(min(self.unit, SINGLE), self.terms)), 8.0, 16
        noises += 2 * math.sqrt(self.terms)
        if self.unit > SINGLE:
            # Roundings to a half type are few, and average out over many entries.
            relative += self.unit * (4 + 8 / math.sqrt(max(count, 1)))
            noises, floors = 2 + 4 / math.sqrt(max(count, 1)), 2
        signal = weighted(slope.value)
        share = math.sqrt(count / slope.direction.size)
        allowed = math.hypot(
            _DIFFERENCE_ERRORS * weighted(slope.error),
            relative * max(floored(self.gradient), signal),
            noises * floored(self.noise),
            # Terms as large as the outputs may cancel, as in 1 - tanh².
            floors * self.unit * self.blur * share * weighted(self.differences.centre),
            1e-300 if self.unit < SINGLE else 1e-36,
        )
        stated = self.atol * norm(slope.direction) + self.rtol * max(floored(self.gradient), signal)
        return allowed + 2 * stated, signal

    def excess(self, slopes: list[Slope]) -> float:
        """Return the two sums' distance over what is allowed. Above 1, the claim is wrong."""
        distance = norm([claimed - measured for claimed, measured in map(self._sides, slopes)])
        ratio = distance / norm([self._parts(slope)[0] for slope in slopes])
        return 0.0 if math.isnan(ratio) else ratio

    def could_fail(self, slopes: list[Slope]) -> bool:
        allowed, signal = zip(*map(self._parts, slopes), strict=True)
        return norm(signal) > norm(allowed)

    def confirmed(self) -> list[Slope] | None:
        """Return further slopes, by another step, if they disagree with the claim too."""
        slopes = self.differences.slopes(_CONFIRMING_DIRECTIONS, stretch=0.7)
        return slopes if self.excess(slopes) > 1 else None

    def _within(self, start: int, stop: int) -> list[Slope]:
        chosen = np.zeros(self.gradient.size)
        chosen[start:stop] = 1
        return self.differences.slopes(2, chosen.reshape(self.gradient.shape))

    def _bisect(self, from_the_end: bool) -> int:
        """Return the first or the last entry that is wrong, or else the likeliest."""
        start, stop = 0, self.gradient.size
        while stop - start > 1:
            middle = (start + stop) // 2
            near, far = [(start, middle), (middle, stop)][:: -1 if from_the_end else 1]
            excess = self.excess(self._within(*near))
            start, stop = near if excess > 1 or excess > self.excess(self._within(*far)) else far
        return start

    def described(self, slopes: list[Slope]) -> str:
        claimed, measured = np.array([self._sides(slope) for slope in slopes]).T
        factor = (claimed @ measured) / (measured @ measured)
        if (
            self.gradient.size > 1
            and norm(claimed - factor * measured) < norm(claimed - measured) / 4
        ):
            return f"is wrong: it is {factor:.4g} times the true gradient"
        first, last = sorted([self._bisect(False), self._bisect(True)])
        at, end = (index_of(each, self.gradient.shape) for each in (first, last))
        slope = self._within(first, first + 1)[0]
        here, there = (side / abs(slope.direction[at]) for side in self._sides(slope))
        sign = -1 if slope.direction[at].real < 0 else 1
        values = f"it is {sign * here:.7g}, and finite differences give {sign * there:.7g}"
        if first == last:
            return f"is wrong in one entry of {self.gradient.size}: at {at} {values}"
        return f"is wrong in entries from {at} to {end} of {self.gradient.shape}: at {at} {values}"
