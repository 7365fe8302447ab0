"""How far from the right results a sound kernel can be.

An element's bound is a number of roundings times its size. Bounds come in a widening series, each
costing more calls of the reference, and a comparison stops at the first that holds.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from surekern.testing import probes
from surekern.testing.fills import NORMAL, SPARSE, WHOLE, can_thin
from surekern.testing.further_fills import HALVES
from surekern.testing.numbers import SINGLE, Array, DType, as_floats, is_inexact, unit_of
from surekern.testing.oracle import FEW_JITTERS, LARGE, MANY_JITTERS, Oracle

# Roundings allowed, tuned between the right and the wrong kernels of tests/testing/collection.
# The first of each pair may differ from one element to the next; the second they may all share.
_FORMULA = 32, 12
_HALF_FORMULA = 4, 1.5
# A plain loop's error has a deviation of about √n / 4. Repeated terms add up linearly, and so do
# the small terms that a large sum absorbs.
_PER_ROOT_TERM, _LEAST_REPETITION = 4, 1 / 16
# Winograd's and Strassen's transforms amplify rounding, whatever the length of the sum.
_PER_TRANSFORMED_TERM, _TRANSFORMS = 24, 192
# Sorted terms make partial sums √n times as large as a random order does.
_PER_SORTED_TERM = 0.75
_OWN_ERRORS = 4
_JUMP_JITTERS = 4, 32
_SPARSE_GAIN = 16


class Bound(NamedTuple):
    scatter: Any
    """For errors that differ from one element to the next."""
    drift: Any
    """For errors that many elements may share."""
    size: Any
    terms: float = 1
    """The length of the sums."""
    unstable: Any = False
    """Where the reference jumps within rounding of these inputs."""
    worst_order: float = 0
    """The part of the scatter that only a sum of sorted terms needs."""


def roundings(unit: float, terms: float, repetition: float = 0) -> tuple[float, float]:
    """Return the relative scatter and drift of arithmetic in a type. Halves sum in float32."""
    transforms = min(_PER_TRANSFORMED_TERM * (terms - 1), _TRANSFORMS)
    scatter = _FORMULA[0] + transforms + _PER_ROOT_TERM * math.sqrt(terms)
    drift = _FORMULA[1] + terms * max(repetition, _LEAST_REPETITION) / 2
    if unit <= SINGLE:
        return unit * scatter, unit * drift
    return SINGLE * scatter + unit * _HALF_FORMULA[0], SINGLE * drift + unit * _HALF_FORMULA[1]


def _is_short(oracle: Oracle, index: int) -> bool:
    return oracle.fill is SPARSE and oracle.is_linear[index]


def _sums(oracle: Oracle, index: int) -> tuple[float, float]:
    """Return the length of an output's sums, and how alike their terms are."""
    terms = oracle.terms[index]
    if _is_short(oracle, index):
        return max(min(terms, _SPARSE_GAIN), terms / _SPARSE_GAIN), 0
    resolution = 2 * min(oracle.unit, SINGLE) * terms
    places = probes.float_places(oracle.case) or oracle.case.tensors
    summed = [oracle.values[i] for i in places if oracle.values[i].size >= terms / 4]
    return terms, max((probes.repetition(each, resolution) for each in summed), default=1)


def _floor(oracle: Oracle, index: int) -> float:
    """Return the least size of an element. An FFT's error, or 1 + erf's, is not relative."""
    own, usual = oracle.typical[index], oracle.base.typical[index]
    return own if oracle.fill.thin and own else max(own, usual)


def _sizes(oracle: Oracle, index: int, jitters: int, floor: float) -> Array:
    spread, inputs = oracle.spread(jitters)[index], max(oracle.input_sizes.values(), default=0)
    size = np.maximum(oracle.magnitudes[index], spread)
    if floor <= min(4 * oracle.jitter * probes.typical(np.asarray(spread)), 2**-40 * inputs):
        # Terms that always cancel leave no trace in the results.
        floor = inputs
    return np.maximum(size, max(floor, probes.typical(size)))


def _saturation(oracle: Oracle, index: int, unit: float, size: Array) -> Any:
    """A saturated probability no longer moves, yet exp(x - log Z) keeps the rounding of x."""
    inputs, magnitudes = max(oracle.input_sizes.values(), default=0), oracle.magnitudes[index]
    if inputs <= LARGE:
        return 0
    moves = oracle.farthest(oracle.jitter, 4, only_large=True)[index]
    if 16 * (magnitudes * (moves < oracle.jitter * magnitudes / 256)).sum() < magnitudes.sum():
        return 0
    return min(roundings(unit, 1)[0] * inputs / 2, 1 / 16) * np.minimum(size, 1)


def _reach_of_rounding(oracle: Oracle, index: int, unit: float) -> float:
    """Return the jitter that moves a value on the way to a result as far as rounding could."""
    terms = oracle.terms[index]
    amount = roundings(unit, terms)[0] / 3
    if unit > SINGLE:
        # Over terms of one sign jitter averages out, and the rounding of their sum does not.
        signs = [np.sign(as_floats(probes.sample(oracle.values[i]))) for i in oracle.input_sizes]
        amount *= 1 + math.sqrt(terms) * min((abs(np.nanmean(s)) ** 2 for s in signs), default=0)
    return min(amount, 1 / 8)


def _float_bounds(oracle: Oracle, index: int, unit: float) -> Iterator[Bound]:
    def bound(size: Array, terms: float, alike: float) -> Bound:
        scatter, drift = roundings(unit, terms, alike)
        return Bound(scatter * size, drift * size, size, terms)

    floor = _floor(oracle, index)
    terms = 1 if oracle.fill is SPARSE else oracle.least_terms(index)
    yield bound(np.maximum(oracle.magnitudes[index], floor), terms, 0)
    size = _sizes(oracle, index, FEW_JITTERS, floor)
    yield bound(size, terms, 0)
    terms, alike = _sums(oracle, index)
    yield bound(size, terms, alike)

    if (oracle.fill is SPARSE and not _is_short(oracle, index)) or not oracle.fill.thin:
        floor = max(floor, oracle.base.typical[index], oracle.base.pooled[index])
    size = _sizes(oracle, index, MANY_JITTERS, max(floor, oracle.pooled[index]))
    smooth, own = bound(size, terms, alike), oracle.own_errors[index]
    # Another order of operations is unlucky at other elements than the reference is.
    pooled = np.quantile(probes.sample(own), 0.99)
    smooth = smooth._replace(
        scatter=smooth.scatter + _saturation(oracle, index, unit, size),
        drift=smooth.drift
        + _OWN_ERRORS * (own + np.minimum(pooled, 256 * unit * size + probes.typical(own))),
    )
    yield smooth

    if oracle.fill is not SPARSE and can_thin(oracle.case) and oracle.is_linear[index]:
        moves = oracle.farthest(oracle.jitter, MANY_JITTERS, keep_ties=True)[index] / oracle.jitter
        worst = _PER_SORTED_TERM * terms * min(unit, SINGLE) * probes.typical(np.asarray(moves))
        smooth, oracle.allowed_any_order = (
            smooth._replace(scatter=smooth.scatter + worst, worst_order=worst),
            True,
        )
        yield smooth
    for count in _JUMP_JITTERS:
        jump = oracle.farthest(_reach_of_rounding(oracle, index, unit), count)[index]
        unstable = jump > smooth.scatter
        yield smooth._replace(scatter=smooth.scatter + 2 * jump * unstable, unstable=unstable)


def _integer_bounds(oracle: Oracle, index: int, unit: float, dtype: DType) -> Iterator[Bound]:
    """Integers are exact, but for those that rounding in the floats before them can flip."""
    expected, size = oracle.expected[index], oracle.magnitudes[index]
    rounding: Any = 0.0
    if is_inexact(expected.dtype):
        rounding = (expected != np.rint(expected)) * (0.5 + roundings(unit, 1)[0] * size)
    yield Bound(rounding, 0.0, size)
    own = oracle.own_errors[index] if oracle.input_sizes else 0
    yield Bound(rounding + own, 0.0, size)
    # A sort may put ties in any order. Which of them an argmax takes is part of its meaning.
    ranks = [oracle.values[place].ndim for place in oracle.input_sizes]
    any_tie_order = not oracle.is_given and dtype.kind != "b" and expected.ndim >= max(ranks)
    if any_tie_order and oracle.fill in (SPARSE, HALVES):
        # Jitter cannot part zeros.
        yield Bound(np.inf, 0.0, size)
    for count in () if oracle.is_exact else _JUMP_JITTERS:
        # An integer seldom changes with one term, so the length of its sums cannot be measured.
        longest = max((n for spec in oracle.case.tensors.values() for n in spec.shape), default=1)
        amount = sum(roundings(min(unit, SINGLE), max(longest, 1))) / 3
        amount = max(amount, _reach_of_rounding(oracle, index, unit))
        jump = oracle.farthest(amount, count, keep_ties=True)[index] + own
        if any_tie_order:
            jump = np.maximum(jump, oracle.farthest(oracle.jitter, count)[index])
        yield Bound(rounding + 2 * jump, 0.0, size, unstable=jump > 0)


def _held_exact(oracle: Oracle, index: int, dtype: DType, bound: Bound) -> Bound:
    """Where whole inputs give whole results that the type holds, no term may be missing."""
    if oracle.fill is not WHOLE and not (oracle.fill is NORMAL and oracle.is_exact):
        return bound
    expected, unit = as_floats(oracle.expected[index]), max(oracle.unit, unit_of(dtype))
    if not (expected == np.rint(expected)).all() or oracle.typical[index] > 0.5 / unit:
        return bound
    held = oracle.magnitudes[index] <= 0.5 / unit
    if oracle.is_exact:
        held &= oracle.own_errors[index] == 0
    else:
        # An element that is this sensitive sits on a jump, such as floor(x / 0.1).
        held &= oracle.spread(MANY_JITTERS)[index] * min(unit, 2.0**-12) < 0.1
        held &= ~np.asarray(bound.unstable)
    # Transforms are not exact even on integers.
    most = np.maximum(0.25, roundings(min(unit, SINGLE), 1)[0] * oracle.magnitudes[index])
    most = np.where(held, most, np.inf)
    scatter, drift = np.minimum(bound.scatter, most), np.minimum(bound.drift, most)
    return bound._replace(scatter=scatter, drift=drift, worst_order=0)


def bounds(oracle: Oracle, index: int, dtype: DType) -> Iterator[Bound]:
    """Yield ever wider bounds for an output that a kernel gave in `dtype`."""
    # A kernel need be no more precise than its result, if float32 or an argument has that type.
    unit = max(oracle.unit, min(unit_of(dtype), max(oracle.units[1], SINGLE)))
    if not is_inexact(dtype):
        return _integer_bounds(oracle, index, unit, dtype)
    return (_held_exact(oracle, index, dtype, b) for b in _float_bounds(oracle, index, unit))


def survives(oracle: Oracle) -> bool:
    """Say whether the reference is still right when run in the kernel's types."""
    if integers := [i for i, spec in oracle.case.tensors.items() if spec.dtype.kind in "iu"]:
        wide = [v.astype(np.int64) if i in integers else v for i, v in enumerate(oracle.values)]
        moves = zip(oracle.distances(oracle.evaluate(wide)), oracle.magnitudes, strict=True)
        if any(np.any(move > 1e-3 * size) for move, size in moves):
            return False
    narrow = oracle.narrow(halves=True) or oracle.narrow(halves=False) or []
    if not narrow and oracle.base.narrow(halves=False):
        return False
    for index, (result, expected) in enumerate(zip(narrow, oracle.expected, strict=False)):
        if expected is None:
            continue
        if not is_inexact(expected.dtype):
            if not np.array_equal(result, expected):
                return False
            continue
        if result.shape != expected.shape or (np.isfinite(expected) > np.isfinite(result)).any():
            return False
        size = _sizes(oracle, index, MANY_JITTERS, _floor(oracle, index))
        # An overflow on the way can end in a finite result, such as x / inf.
        if 2 * oracle.distances(narrow)[index].sum() > oracle.magnitudes[index].sum() > 0:
            return False
        allowed = sum(roundings(oracle.unit, *_sums(oracle, index))) * size
        if (
            oracle.own_errors[index] > allowed + _saturation(oracle, index, oracle.unit, size)
        ).any():
            return False
    return True
