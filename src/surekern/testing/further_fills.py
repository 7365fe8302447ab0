"""Fills that a case gets only if its reference shows a use for them."""

import numpy as np

from surekern.testing.cases import Tensor
from surekern.testing.fills import NORMAL, Fill, Rng, around, ends, is_bounded, main_place
from surekern.testing.numbers import SINGLE, Array, as_floats, unit_of
from surekern.testing.oracle import Oracle

# From this length on, one term or a few bits can hide within a sum's bound.
_LONG_SUM = 512
_MOST_SPIKES, _SPIKED_ELEMENTS = 32, 2_000_000


def has_long_sums(base: Oracle) -> bool:
    return base.largest_argument >= _LONG_SUM and max(base.terms, default=0) >= _LONG_SUM


def _tall(rng: Rng, spec: Tensor, sign: int) -> Array:
    return around(rng, spec, ends(spec)[sign > 0] if is_bounded(spec) else 8 * sign, 1 / 8)


def _spikes(turn: int, turns: int) -> Fill:
    """Over its turns, each term of a long sum is once among the few that outweigh the rest."""

    def draw(rng: Rng, spec: Tensor) -> Array:
        low, high = ends(spec)
        tall = _tall(rng, spec, 1 if high >= -low else -1)
        if spec.low is None and spec.high is None and unit_of(spec.dtype) > SINGLE:
            # A half result shows a term only if the others cancel.
            tall = tall * rng.choice([-1, 1], spec.shape)
        chosen = rng.integers(turns, size=spec.shape) == turn
        return np.where(chosen, tall, around(rng, spec, 0, 2**-6))

    return Fill("spikes", draw, extreme=True, main_only=True, thin=True)


def _edge(index: int, sign: int) -> Fill:
    """A maximum or a top-k shows an element only if it wins. Loops lose those at their ends."""

    def draw(rng: Rng, spec: Tensor) -> Array:
        low, high = ends(spec)
        values = np.array(NORMAL.floats(rng, spec))
        tall = _tall(rng, spec, sign)
        if is_bounded(spec):
            values, tall = values / 2 + low / 4 + high / 4, tall / 4 + 0.75 * ends(spec)[sign > 0]
        edge = (slice(None),) * int(np.argmax(spec.shape)) + (index,)
        values[edge] = tall[edge]
        return values

    return Fill("edges", draw, extreme=True, main_only=True)


HALVES = Fill(
    "halves",
    lambda rng, spec: np.rint(8 * around(rng, spec, 0, 6)) / 8,
    extreme=True,
    main_only=True,
)


def further_fills(base: Oracle) -> list[Fill]:
    main = main_place(base.case)
    fills: list[Fill] = []
    spec = None if main is None else base.case.tensors[main]
    if spec is None or spec.given is not None or spec.size < 16:
        return fills
    results = [as_floats(each) for each in base.expected if each is not None and each.size]
    if has_long_sums(base) or any(each.size < spec.size for each in results):
        fills += [_edge(-1, 1), _edge(-1, -1), _edge(0, 1)]
    if has_long_sums(base):
        affordable = max(4, _SPIKED_ELEMENTS // base.largest_argument)
        turns = min(_MOST_SPIKES, affordable, int(max(base.terms)) // 128)
        fills += [_spikes(turn, turns) for turn in range(turns)]
    if any((each == np.rint(each)).all() for each in results):
        fills.append(HALVES)
    return fills
