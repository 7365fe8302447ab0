"""Derivatives along random directions, from finite differences that know their own error."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from surekern.testing import probes
from surekern.testing.cases import Tensor
from surekern.testing.fills import Rng
from surekern.testing.numbers import Array, is_inexact, unit_of, widened

_SHORTEST_STEP, _LONGEST_STEP = 2.0**-18, 2.0**-2
# An output whose slope is this uncertain, relative to its size, is on a kink or a jump.
_SMOOTH, _ROUGH = 1e-6, 0.25


class Style(Enum):
    """How directions are drawn. None looks at the claimed gradient."""

    RANDOM = auto()
    TIED = auto()
    """Equal values move together, which shows how a gradient is shared among them."""
    OUTWARD = auto()
    """Away from zero, where the terms of a loss add up and few meet a kink."""


class Slope(NamedTuple):
    """The derivative of all float outputs, end to end, along a direction."""

    direction: Array
    value: Array
    error: Array


def flattened(results: list[Any]) -> Array:
    floats = [widened(r).reshape(-1) for r in results if r is not None and is_inexact(r.dtype)]
    return np.concatenate(floats) if floats else np.zeros(0)


def norm(values: Any) -> float:
    """Return the root of the sum of squares, which cannot overflow."""
    sizes = np.abs(values)
    top = float(np.max(sizes, initial=0))
    return top * float(np.sqrt(np.square(sizes / top).sum())) if 0 < top < np.inf else top


def agree(first: list[Any] | None, second: list[Any], unit: float) -> bool:
    """Say whether two precisions of a function give much the same results."""
    a, b = flattened(first or []), flattened(second)
    if a.shape != b.shape or (np.isfinite(a) != np.isfinite(b)).any():
        return False
    finite = np.isfinite(b)
    return norm((a - b)[finite]) <= max(2**-7, 16 * unit) * norm(b[finite])


def signed(rng: Rng, shape: tuple[int, ...], complex_too: bool) -> Array:
    """Return random values of either sign, none near zero, so that every element counts."""
    values = rng.uniform(-0.5, 0.5, shape)
    values = values + np.copysign(0.5, values)
    return np.asarray(values + 1j * signed(rng, shape, False) if complex_too else values)


def _reach(values: Array, spec: Tensor, unit: float) -> Array:
    """Return how far each element may move: the usual size, but never out of the domain."""
    size, spread = probes.typical(np.abs(values)) or 1.0, values[np.isfinite(values)].std()
    # About a large mean, the function varies on the scale of the spread.
    least = size * 256 * unit / _SHORTEST_STEP
    reach = np.full(values.shape, min(size, max(4 * spread, least)) if spread > 0 else size)
    if values.dtype.kind != "c":
        if spec.low is not None:
            reach = np.minimum(reach, values - spec.low)
        if spec.high is not None:
            reach = np.minimum(reach, spec.high - values)
        if spec.given is not None and (values > 0).all():
            reach = np.minimum(reach, values)
    return np.where(np.isfinite(values), np.maximum(reach, 0), 0)


class Differences:
    """Differences in one argument, at one point."""

    def __init__(
        self,
        evaluate: probes.Evaluate,
        values: list[Any],
        results: list[Any],
        place: int,
        spec: Tensor,
        unit: float,
        rng: Rng,
        style: Style,
    ) -> None:
        """`unit` is one rounding in the backward pass; `results` came from `evaluate`."""
        self._evaluate, self._values, self._place = evaluate, values, place
        self._rng, self.style = rng, style
        self._point, self.centre = widened(values[place]), flattened(results)
        self._rounding = max(unit_of(each.dtype) for each in results if each is not None)
        self._least = probes.typical(np.abs(self.centre)) / 64
        self.reach = _reach(self._point, spec, unit)
        self.step = self._best_step(unit)

    def _direction(self, chosen: Array | None) -> Array:
        if self.style is Style.OUTWARD:
            share = np.minimum(np.abs(self._point) / self.reach, 1) * np.sign(self._point)
            values = np.where(self.reach > 0, share, 0) * self._rng.uniform(0.5, 1, share.shape)
        elif self.style is Style.TIED:
            key = int(self._rng.integers(1 << 62, 1 << 63))
            values = probes.noise_by_value(np.abs(self._point), key)
            values = (values + np.copysign(1, values)) / 2
        else:
            values = signed(self._rng, self._point.shape, self._point.dtype.kind == "c")
        return np.asarray(values * self.reach * (1 if chosen is None else chosen))

    def _change(self, move: Array) -> Array:
        values = list(self._values)
        values[self._place] = np.asarray(self._point + move)
        moved = flattened(self._evaluate(values) or [])
        return moved - self.centre if moved.shape == self.centre.shape else self.centre * np.nan

    def _slope(self, direction: Array, step: float) -> Slope:
        up, down, half_up, half_down = (
            self._change(k * step * direction) for k in (1, -1, 0.5, -0.5)
        )
        coarse, fine = (up - down) / (2 * step), (half_up - half_down) / step
        # Curvature cancels from this, and a change of slope does not.
        kink = (4 * (half_up + half_down) - (up + down)) / (2 * step)
        error = np.hypot(np.abs(coarse - fine), np.abs(kink))
        rounding = self._rounding * np.abs(self.centre) / step
        return Slope(direction, (4 * fine - coarse) / 3, np.hypot(error, rounding))

    def slopes(self, count: int, chosen: Array | None = None, stretch: float = 1) -> list[Slope]:
        """Differentiate along new directions, in the chosen elements alone."""
        return [self._slope(self._direction(chosen), stretch * self.step) for _ in range(count)]

    def _uncertainty(self, slopes: list[Slope]) -> Array:
        sizes = np.max([np.abs(slope.value) for slope in slopes], axis=0)
        sizes = np.maximum(sizes, max(probes.typical(sizes), self._least, 1e-300))
        relative = np.max([slope.error for slope in slopes], axis=0) / sizes
        return np.where(np.isfinite(relative) & np.isfinite(sizes), relative, np.inf)

    def _steps(self, unit: float) -> Iterator[float]:
        # The shortest still spans the backward pass's rounding, which may cross a kink.
        step = max(min(256 * unit, max(8 * unit, 2.0**-10)), _SHORTEST_STEP)
        while step <= _LONGEST_STEP:
            yield step
            step *= 4

    def _best_step(self, unit: float) -> float:
        """Lengthen the step while the function's own rounding spoils the differences."""
        best, least = _LONGEST_STEP, np.inf
        for number, step in enumerate(self._steps(unit)):
            count = 1 if self.centre.size > 16 else 3
            slopes = [self._slope(self._direction(None), step) for _ in range(count)]
            uncertainty = self._uncertainty(slopes)
            live = np.sort(uncertainty[(uncertainty > 0) & (uncertainty < np.inf)])
            usual = float(live[len(live) // 2]) if live.size else 0.0
            if usual < least or not number:
                best, least = step, usual
            if usual < max(unit, 1e-9) or usual > 2 * least:
                break
        return best

    def rough(self, slopes: list[Slope]) -> Array:
        """Return the outputs that are not smooth here. A dy of zero leaves them out."""
        uncertainty = self._uncertainty(slopes)
        live = np.sort(uncertainty[uncertainty > 0])
        usual = float(live[len(live) // 2]) if live.size else 0.0
        rough = uncertainty > min(_ROUGH, max(16 * usual, _SMOOTH))
        # A small output that the step takes through a whole transition looks flat beside others.
        swing = max(2**-7, 64 * self._rounding) * np.abs(self.centre) / self.step
        for slope in slopes:
            rough |= slope.error > np.maximum(swing, _ROUGH * np.abs(slope.value))
        return np.asarray(rough)
