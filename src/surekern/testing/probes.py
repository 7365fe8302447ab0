"""Measuring a function as a black box: how its results move, and how long its sums are."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from surekern.testing.cases import Case
from surekern.testing.fills import Rng, moved
from surekern.testing.numbers import Array, is_inexact, widened

Evaluate: TypeAlias = Callable[[list[Any]], list[Any] | None]

_SAMPLE = 2048
# How many elements of an argument each probe changes. Most may not matter, as in max or a mask.
_CHANGED = (1, 1, 8, 128)


def sample(values: Array) -> Array:
    """Return up to about 2,000 elements, by an odd step that rarely follows a column."""
    return values.reshape(-1)[:: values.size // _SAMPLE | 1]


def float_places(case: Case) -> list[int]:
    return [i for i, spec in case.tensors.items() if is_inexact(spec.dtype) and spec.size]


def typical(magnitudes: Array) -> float:
    """Return the mean of the finite magnitudes above zero, with outliers held down."""
    live = magnitudes[(magnitudes > 0) & (magnitudes < np.inf)]
    if not live.size:
        return 0.0
    if live.max() > 1:
        some = np.sort(sample(live))
        # Probabilities and activations bunch near zero, and their ones are no outliers.
        live = np.minimum(live, max(16 * some[len(some) // 2], 1))
    return float(live.sum()) / live.size


def input_sizes(case: Case, values: list[Any]) -> dict[int, float]:
    return {i: typical(np.abs(widened(sample(values[i])))) for i in float_places(case)}


def noise_by_value(values: Array, key: int) -> Array:
    """Return noise from -1 to 1 that is equal where the values' magnitudes are."""
    bits = np.abs(widened(values)).reshape(-1).view(np.uint64)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(key | 1)
    return (bits.view(np.int64) / 2.0**63).reshape(values.shape)


def _shaky(integers: Array, amount: float, key: int) -> Array:
    """Return integers that jitter the first inexact floats which NumPy makes from them.

    A kernel has such a value, a requantised sum or a position's angle, only in its own type.
    """

    class Shaky(np.ndarray[Any, Any]):
        def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False, /) -> Any:
            plain = np.asarray(array)
            if plain.dtype == np.float64 and (plain.astype(np.float32) != plain).any():
                return plain * (1 + amount * noise_by_value(plain, key))
            return plain[()] if scalar else plain.view(Shaky)

    return integers.view(Shaky)


def jittered(
    case: Case, values: list[Any], rng: Rng, amount: float, *, keep_ties: bool = False
) -> list[Any]:
    """Return the arguments with each float moved by about `amount` of itself.

    Part of the move is common to an array, which shows the size of sums that later cancel.
    """
    result, key = list(values), int(rng.integers(1 << 62, 1 << 63))
    for place in float_places(case):
        array = values[place]
        noise = noise_by_value(array, key) if keep_ties else rng.uniform(-1, 1, array.shape)
        common = 0 if keep_ties else rng.uniform(-1, 1)
        result[place] = moved(array, 1 + amount * (1.5 * noise + common), case.tensors[place])
    for place, value in enumerate(values):
        if isinstance(value, float) and np.float32(value) != np.float64(value):
            # A kernel may round a number to its own type, but only once.
            result[place] = value * (
                1 + amount * rng.uniform(-1, 1) * (1.5 if keep_ties else 1 / 8)
            )
        elif place in case.tensors and value.dtype.kind in "iu":
            result[place] = _shaky(value, amount, key)
    return result


def _differing(first: Array, second: Array) -> int:
    return int(np.count_nonzero((first != second) & ((first == first) | (second == second))))


def fan_ins(
    evaluate: Evaluate, case: Case, values: list[Any], results: list[Any], rng: Rng
) -> dict[int, list[float]]:
    """Estimate, for each float argument and each result, how many elements one output reads."""
    found = {}
    for place in float_places(case):
        spec, counts = case.tensors[place], [0.0] * len(results)
        for probe, changed in enumerate(n for n in _CHANGED if n <= spec.size):
            # A scan or a causal mask reads the first element most.
            chosen = rng.choice(spec.size, changed, replace=False) if probe else [0]
            factors = np.ones(spec.size)
            factors[chosen] = 1.25
            array = moved(values[place], factors.reshape(spec.shape), spec)
            if spec.low is None and spec.high is None:
                array[(array == 0) & (factors.reshape(spec.shape) > 1)] = 0.25
            after = evaluate([*values[:place], array, *values[place + 1 :]])
            for index, before in enumerate(results):
                if before is None or not before.size:
                    continue
                comparable = after is not None and after[index].shape == before.shape
                share = (
                    _differing(before, after[index]) / before.size if comparable and after else 1
                )
                counts[index] = max(counts[index], share * spec.size / changed)
        found[place] = counts
    return found


def repetition(values: Array, resolution: float) -> float:
    """Return the root of the chance that two elements are alike, and so round alike in a sum."""
    some = widened(sample(values))
    some = some[np.isfinite(some)]
    if some.size < 2 or some.std() <= resolution * abs(some.mean()):
        return 1.0
    counts = np.unique(some, return_counts=True)[1]
    return math.sqrt(float((counts * (counts - 1)).sum()) / (some.size * (some.size - 1)))
