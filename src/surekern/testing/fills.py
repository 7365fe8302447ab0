"""The values that a case's arrays are filled with."""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from surekern.testing.cases import Case, Tensor, limits
from surekern.testing.numbers import SINGLE, Array, is_inexact, spacing, unit_of, widened

Rng: TypeAlias = np.random.Generator
_Draw: TypeAlias = Callable[[Rng, Tensor], Array]

# A float64 reference holds sums of such integers exactly.
_WIDEST_INTEGER = 2**40
_SPARSE_TERMS = 8


def _by_precision(spec: Tensor, half: float, single: float, double: float) -> float:
    unit = unit_of(spec.dtype)
    return half if unit > 2**-20 else single if unit > 2**-40 else double


def is_bounded(spec: Tensor) -> bool:
    return spec.low is not None and spec.high is not None


def ends(spec: Tensor) -> tuple[Any, Any]:
    least, most = limits(spec.dtype)
    if not is_inexact(spec.dtype):
        least = (
            max(least, -_WIDEST_INTEGER) if spec.low is None else max(least, math.ceil(spec.low))
        )
        most = min(most, _WIDEST_INTEGER) if spec.high is None else min(most, math.floor(spec.high))
        if least > most:
            reach = limits(spec.dtype)
            return (
                (max(most - 255, reach[0]), most)
                if spec.low is None
                else (least, min(least + 255, reach[1]))
            )
        return least, most
    return (
        least if spec.low is None else max(least, spec.low),
        most if spec.high is None else min(most, spec.high),
    )


def around(rng: Rng, spec: Tensor, centre: float, spread: float) -> Array:
    """Draw normal values about the allowed value nearest `centre`, mirrored at the ends."""
    low, high = ends(spec)
    centre = min(max(centre, low), high)
    spread = min(max(spread, 8 * unit_of(spec.dtype) * abs(centre)), high / 4 - low / 4)
    values = centre + spread * rng.standard_normal(spec.shape)
    if spec.low is None and spec.high is None:
        return values
    values = np.where(values < low, 2.0 * low - values, values)
    return np.where(values > high, 2.0 * high - values, values)


def _uniform(rng: Rng, spec: Tensor) -> Array:
    (low, high), share = ends(spec), rng.random(spec.shape)
    return low * (1 - share) + high * share


def _normal(rng: Rng, spec: Tensor) -> Array:
    return _uniform(rng, spec) if is_bounded(spec) else around(rng, spec, 0, 1)


def _positive(rng: Rng, spec: Tensor) -> Array:
    return np.abs(_normal(rng, spec))


def _wide(rng: Rng, spec: Tensor) -> Array:
    low, high = ends(spec)
    if is_bounded(spec) and low > 0:
        return np.exp(rng.uniform(math.log(low), math.log(high), spec.shape))
    values = around(rng, spec, 0, 6)
    if spec.low is None and spec.high is None and unit_of(spec.dtype) <= SINGLE:
        # A few go as far as exp can.
        return np.where(rng.random(spec.shape) < 1 / 16, rng.uniform(-80, 80, spec.shape), values)
    return values


def _small(rng: Rng, spec: Tensor) -> Array:
    return around(rng, spec, 0, _by_precision(spec, 2**-5, 2**-8, 2**-8))


def _large(rng: Rng, spec: Tensor) -> Array:
    if is_bounded(spec):
        either = rng.choice(np.array(ends(spec), np.float64), spec.shape)
        return np.where(rng.random(spec.shape) < 0.25, either, _uniform(rng, spec))
    # Past where exp overflows, though a half's square does not.
    return around(rng, spec, 0, _by_precision(spec, 48, 100, 800))


def _offset(sign: int) -> _Draw:
    def draw(rng: Rng, spec: Tensor) -> Array:
        # A mean whose square swamps the variance. As a power of two, it adds up without bias.
        # The negative one, which only one argument gets, also has a square too large for float16.
        mean = _by_precision(spec, 2**7 if sign > 0 else 2**8, 2**12, 2**26)
        end = ends(spec)[sign > 0]
        if (spec.high if sign > 0 else spec.low) is None:
            return around(rng, spec, sign * mean, 1)
        return around(rng, spec, end, abs(end) / mean or 1 / mean)

    return draw


def _whole(rng: Rng, spec: Tensor) -> Array:
    low, high = ends(spec)
    # Without zeros every term counts, and with ones alone a half type holds the sum.
    reach = 1 if spec.size > 512 and unit_of(spec.dtype) > 2**-20 else 3
    first = math.ceil(min(max(-reach, low), high - 2 * reach))
    choices = [k for k in range(first, first + 2 * reach + 1) if low <= k <= high]
    if sum(k != 0 for k in choices) > 1:
        choices = [k for k in choices if k]
    if len(choices) < 2:
        return _normal(rng, spec)
    return rng.choice(np.array(choices, np.float64), spec.shape)


def _sparse(rng: Rng, spec: Tensor) -> Array:
    values = _normal(rng, spec) if spec.given is None else widened(spec.given)
    density = min(0.5, _SPARSE_TERMS / max((1, *spec.shape)))
    return np.where(rng.random(spec.shape) < density, values, 0)


def _integers(reach: float, side: int = 0) -> _Draw:
    """Draw within `reach` of zero or, given a side, of that end. A stated range is used whole."""

    def draw(rng: Rng, spec: Tensor) -> Array:
        low, high = ends(spec)
        if spec.dtype.kind == "b":
            return rng.integers(low, high, spec.shape, endpoint=True)
        if side:
            low, high = (
                (max(low, high - reach), high) if side > 0 else (low, min(high, low + reach))
            )
        elif not is_bounded(spec):
            centre = min(max(0, low), high)
            low, high = max(low, centre - reach), min(high, centre + reach)
        values = rng.integers(low, high, spec.shape, spec.dtype, endpoint=True)
        extremes = np.array([low, high] if not side else [high if side > 0 else low], spec.dtype)
        at_an_end = rng.random(spec.shape) < (3 / 4 if side else 1 / 16)
        return np.where(at_an_end, rng.choice(extremes, spec.shape), values)

    return draw


_BYTES = _integers(255)


class Fill(NamedTuple):
    name: str
    floats: _Draw
    integers: _Draw = _BYTES
    extreme: bool = False
    """It counts only if the reference, run in the kernel's type, survives it."""
    main_only: bool = False
    """Only the largest float argument gets it."""
    thin: bool = False
    """Few terms count, so that sums are smaller than on the normal fill."""


NORMAL = Fill("normal", _normal)
POSITIVE = Fill("positive", _positive, _integers(3))
WHOLE = Fill("small integers", _whole, _integers(3))
SPARSE = Fill("sparse", _sparse, main_only=True, thin=True)
_BY_NAME = {
    fill.name: fill
    for fill in (
        NORMAL,
        WHOLE,
        Fill("small values", _small, extreme=True),
        Fill("large values", _large, _integers(math.inf), extreme=True),
        Fill("wide", _wide, _integers(2**14), extreme=True),
        POSITIVE,
        Fill("large mean", _offset(1), _integers(1, 1), extreme=True),
        Fill("negative mean", _offset(-1), _integers(1, -1), extreme=True, main_only=True),
        SPARSE,
    )
}
FILLS = tuple(_BY_NAME)


def fills_for(case: Case) -> list[Fill]:
    if unknown := set(case.fills or ()) - set(FILLS):
        raise ValueError(f"fills must be among {', '.join(FILLS)}, got {min(unknown)!r}")
    if not any(spec.given is None and spec.size for spec in case.tensors.values()):
        return [NORMAL]
    names = FILLS if case.fills is None else dict.fromkeys((NORMAL.name, *case.fills))
    main = main_place(case)
    is_thinned = main is not None and can_thin(case) and case.tensors[main].given is None
    return [_BY_NAME[name] for name in names if name != SPARSE.name or is_thinned]


def _may_be_zero(spec: Tensor) -> bool:
    return bool(ends(spec)[0] <= 0 <= ends(spec)[1])


def main_place(case: Case) -> int | None:
    """Return the position of the largest float argument, preferring those that can be sparse."""
    ranks = {
        place: (_may_be_zero(spec), spec.given is None, spec.size)
        for place, spec in case.tensors.items()
        if is_inexact(spec.dtype)
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def can_thin(case: Case) -> bool:
    return (main := main_place(case)) is not None and _may_be_zero(case.tensors[main])


def _rounded_inside(values: Array, spec: Tensor) -> Array:
    """Round to the type without leaving low..high, whose ends the type may lack."""
    low, high = ends(spec)
    if spec.dtype.kind == "c" or (spec.low is None and spec.high is None):
        return np.clip(values, low, high).astype(
            np.float64 if spec.dtype.kind == "c" else spec.dtype
        )
    gaps = spacing(np.abs(np.array([low, high], np.float64)), spec.dtype)
    inner = np.ceil(low / gaps[0]) * gaps[0], np.floor(high / gaps[1]) * gaps[1]
    return np.clip(values, *(inner if inner[0] <= inner[1] else (low, high))).astype(spec.dtype)


def _filled(rng: Rng, spec: Tensor, fill: Fill) -> Array:
    if not is_inexact(spec.dtype):
        return np.asarray(fill.integers(rng, spec), spec.dtype)
    low, high = ends(spec)
    if fill is POSITIVE and high < -low:
        fill = NORMAL
    values = _rounded_inside(fill.floats(rng, spec), spec)
    if spec.dtype.kind == "c":
        values = values + 1j * _rounded_inside(fill.floats(rng, spec), spec)
    return np.asarray(values, spec.dtype)


def generator(case: Case, seed: int, *purpose: int | str) -> Rng:
    """Return random numbers that depend on the case's shapes, and not on its place in a list."""
    shapes = [spec.shape for spec in case.tensors.values()]
    return np.random.default_rng([seed, zlib.crc32(repr((shapes, purpose)).encode())])


def draw(case: Case, fill: Fill, seed: int, repeat: int = 0) -> list[Any]:
    """Return a case's arguments, with an array for each Tensor."""
    rng, main = generator(case, seed, fill.name, repeat), main_place(case)
    values = list(case.arguments)
    for place, spec in case.tensors.items():
        if spec.given is None:
            plain = fill.main_only and place != main and is_inexact(spec.dtype)
            values[place] = _filled(rng, spec, NORMAL if plain else fill)
        elif fill is SPARSE and place == main:
            values[place] = _sparse(rng, spec).astype(spec.dtype)
        else:
            values[place] = spec.given
    return values


def moved(values: Array, factors: Array | float, spec: Tensor) -> Array:
    """Return float64 values times factors, or over them where that would leave low..high."""
    wide = widened(values)
    result = wide * factors
    if spec.dtype.kind == "c" or (spec.low is None and spec.high is None):
        return np.asarray(result)
    low, high = ends(spec)
    inside = (low <= result) & (result <= high)
    return np.asarray(np.clip(np.where(inside, result, wide / factors), low, high))
