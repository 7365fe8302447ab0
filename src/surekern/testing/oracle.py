"""The right results for one fill of a case, and what the reference can tell about them.

Each measurement costs calls of the reference, so it is made when a bound first asks for it.
"""

import math
from typing import Any

import numpy as np

from surekern.testing import probes
from surekern.testing.cases import Case
from surekern.testing.fills import Fill, draw, generator, main_place
from surekern.testing.lazy import cached_property
from surekern.testing.numbers import (
    SINGLE,
    Array,
    as_floats,
    is_inexact,
    unit_of,
    widened,
    with_parts,
)
from surekern.testing.reference import Reference

FEW_JITTERS, MANY_JITTERS = 2, 12
LARGE = 4
"""Inputs above this size carry more rounding than a result near 1 has."""

_ENOUGH_ELEMENTS, _MOST_REDRAWS = 64, 16


def _distance(first: Array, second: Array) -> Array:
    """Return |first - second|, with 0 where either is not finite or the shapes differ."""
    if first.shape != second.shape:
        return np.zeros(second.shape)
    distance = np.abs(as_floats(first) - as_floats(second))
    return np.where(distance < np.inf, distance, 0)


class Oracle:
    """Its lists have an entry for each result, and then for each updated argument."""

    def __init__(
        self,
        reference: Reference,
        case: Case,
        fill: Fill,
        values: list[Any],
        expected: list[Any],
        seed: int,
        units: tuple[float, float],
        base: "Oracle | None",
    ) -> None:
        """`units` are those of `Options.units_for`; `base` is on the normal fill."""
        self.reference, self.case, self.fill, self.values = reference, case, fill, values
        self.expected, self.seed, self.units, self.base = expected, seed, units, base or self
        self.unit = units[0]
        # Well above the float64 reference's own rounding.
        self.jitter = max(2 * self.unit, 2.0**-40)
        self.allowed_any_order = False
        """A bound had to allow for the worst order of a sum, so a sparse fill must follow."""
        self._squares: list[Any] = [0.0] * len(expected)
        self._spreads: dict[int, list[Any]] = {}
        self._farthest: dict[tuple[Any, ...], list[Any]] = {}

    def evaluate(self, values: list[Any], *, widen: bool = True) -> list[Any] | None:
        results = self.reference.attempt(self.case, values, widen=widen)
        return results if results and len(results) == len(self.expected) else None

    def distances(self, results: list[Any] | None) -> list[Any]:
        return [
            np.zeros(()) if results is None or right is None else _distance(results[i], right)
            for i, right in enumerate(self.expected)
        ]

    @cached_property
    def magnitudes(self) -> list[Any]:
        sizes = [0.0 if each is None else np.abs(as_floats(each)) for each in self.expected]
        return [np.where(each < np.inf, each, 0) for each in sizes]

    @cached_property
    def typical(self) -> list[float]:
        return [probes.typical(each) for each in self.magnitudes]

    @cached_property
    def not_finite(self) -> int:
        return sum(int((~np.isfinite(each)).sum()) for each in self.expected if each is not None)

    @cached_property
    def is_given(self) -> bool:
        specs = self.case.tensors.values()
        return all(spec.given is not None for spec in specs if is_inexact(spec.dtype))

    @cached_property
    def is_exact(self) -> bool:
        """The user gave floats on a coarse grid, where sums are exact and ties are meant."""
        arrays = [16 * widened(self.values[i]) for i in probes.float_places(self.case)]
        on_grid = (((each == np.rint(each)) | (each != each)).all() for each in arrays)
        return self.is_given and bool(arrays) and all(on_grid)

    @cached_property
    def nan_is_meant(self) -> bool:
        """Otherwise a NaN only says that a fill left the operator's domain."""
        given = [spec.given for spec in self.case.tensors.values() if spec.given is not None]
        return self.is_given or not all(np.isfinite(each).all() for each in given)

    @cached_property
    def largest_argument(self) -> int:
        return max((spec.size for spec in self.case.tensors.values()), default=1)

    @cached_property
    def input_sizes(self) -> dict[int, float]:
        return probes.input_sizes(self.case, self.values)

    def spread(self, count: int) -> list[Any]:
        """Return how far each output moves for a unit of relative jitter in the inputs."""
        for done in range(len(self._spreads), count):
            rng = generator(self.case, self.seed, "jitter", done)
            values = probes.jittered(self.case, self.values, rng, self.jitter)
            moves = self.distances(self.evaluate(values))
            self._squares = [np.hypot(a, b) for a, b in zip(self._squares, moves, strict=True)]
            scale, kept = 1 / self.jitter / math.sqrt(done + 1), done + 1 in (count, FEW_JITTERS)
            self._spreads[done + 1] = [scale * each for each in self._squares] if kept else []
        return self._spreads[count]

    def farthest(
        self, amount: float, count: int, *, keep_ties: bool = False, only_large: bool = False
    ) -> list[Any]:
        """Return each output's farthest move under so many jitters of about `amount`."""
        amount = 2.0 ** round(math.log2(amount))
        if (key := (amount, count, keep_ties, only_large)) not in self._farthest:
            farthest: list[Any] = [0.0] * len(self.expected)
            for number in range(count):
                # In opposite pairs, so that a tie is tried from both sides.
                rng = generator(self.case, self.seed, "jump", count, number // 2)
                signed = -amount if number % 2 else amount
                values = probes.jittered(self.case, self.values, rng, signed, keep_ties=keep_ties)
                for place, size in self.input_sizes.items():
                    values[place] = (
                        self.values[place] if only_large and size <= LARGE else values[place]
                    )
                moves = self.distances(self.evaluate(values))
                farthest = [np.maximum(a, b) for a, b in zip(farthest, moves, strict=True)]
            self._farthest[key] = farthest
        return self._farthest[key]

    def least_terms(self, index: int) -> float:
        return max(1, self.largest_argument / max(1, np.size(self.magnitudes[index])))

    @cached_property
    def terms(self) -> list[float]:
        """Return how many elements of an argument each output reads."""
        if self.base is not self:
            return self.base.terms
        rng = generator(self.case, self.seed, "terms")
        found = probes.fan_ins(self.evaluate, self.case, self.values, self.expected, rng)
        return [
            max([self.least_terms(index), *(counts[index] for counts in found.values())])
            for index in range(len(self.expected))
        ]

    @cached_property
    def is_linear(self) -> list[bool]:
        """Say whether each output is a sum to which zeros in the main argument add nothing."""
        place, none_are = main_place(self.case), [False] * len(self.expected)
        if place is None:
            return none_are
        none, half = (
            self.evaluate([k * widened(v) if i == place else v for i, v in enumerate(self.values)])
            for k in (0, 0.5)
        )
        if none is None or half is None:
            return none_are
        return [
            whole is not None
            and whole.shape == zero.shape == middle.shape
            and _distance(as_floats(zero) / 2 + whole / 2, middle).sum() <= 1e-5 * moved.sum()
            and np.abs(zero).sum() <= 8 * moved.sum()
            for whole, zero, middle, moved in zip(
                self.expected, none, half, self.distances(none), strict=True
            )
        ]

    def narrow(self, *, halves: bool) -> list[Any] | None:
        """Run the reference in the kernel's types or, without `halves`, in at least float32."""
        values = list(self.values)
        for place in probes.float_places(self.case):
            dtype = self.case.tensors[place].dtype
            if unit_of(dtype) > SINGLE and not halves:
                values[place] = values[place].astype(with_parts(dtype, np.float32))
        return self.evaluate(values, widen=False)

    @cached_property
    def own_errors(self) -> list[Any]:
        """The reference's errors in the kernel's type. Its sums in a half would be unsound."""
        return self.distances(self.narrow(halves=False))

    @cached_property
    def pooled(self) -> list[float]:
        """Return each output's typical size over further draws. A few elements cannot show it."""
        sizes = [np.size(each) for each in self.magnitudes if np.size(each)]
        redraws = min(_MOST_REDRAWS, _ENOUGH_ELEMENTS // min(sizes, default=_ENOUGH_ELEMENTS + 1))
        pools: list[list[Array]] = [[np.zeros(0)] for _ in self.expected]
        for repeat in range(0 if self.is_given else redraws):
            results = self.evaluate(draw(self.case, self.fill, self.seed, 1 + repeat))
            for pool, result in zip(pools, results or (), strict=False):
                pool += [] if result is None else [np.abs(as_floats(result)).reshape(-1)]
        return [probes.typical(np.concatenate(pool)) for pool in pools]
