"""Holding one output against the oracle."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from surekern.testing.bounds import Bound, bounds, roundings
from surekern.testing.closeness import in_ulps
from surekern.testing.fills import NORMAL, POSITIVE
from surekern.testing.numbers import (
    SINGLE,
    Array,
    as_floats,
    format_of,
    is_inexact,
    unit_of,
)
from surekern.testing.oracle import Oracle
from surekern.testing.patterns import index_of, pattern_of
from surekern.testing.probes import sample
from surekern.testing.report import ErrorMap, FailureKind

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_ENOUGH_FOR_A_MEAN = 16


class Stated(NamedTuple):
    atol: float
    rtol: float


class Mismatch(NamedTuple):
    kind: FailureKind
    text: str
    """It follows the output's name."""
    error_map: ErrorMap | None = None


def error_map(excess: Array) -> ErrorMap:
    cells = np.nan_to_num(np.minimum(excess, 1e30), nan=1e30)
    cells = cells.reshape(-1, excess.shape[-1] if excess.ndim else 1)
    for axis, most in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        count = min(most, cells.shape[axis])
        cells = np.maximum.reduceat(cells, np.arange(count) * cells.shape[axis] // count, axis)
    return ErrorMap(excess.shape, [[float(f"{cell:.3g}") for cell in row] for row in cells])


def fits(expected: Array, actual: Array) -> bool:
    """Say whether the kernel's result type can hold the right results."""
    if not expected.size or actual.dtype.kind == "b":
        return True
    if found := format_of(actual.dtype):
        sizes = np.abs(as_floats(expected))
        return not ((sizes > found.largest / 2) & (sizes < np.inf)).any()
    info, exact = np.iinfo(actual.dtype), 0.5 / (unit_of(expected.dtype) or 2.0**-66)
    least, most = expected.real.min().item(), expected.real.max().item()
    return bool(max(info.min, -exact) <= least and most <= min(info.max, exact))


def _errors(actual: Array, expected: Array, nan_is_meant: bool) -> Array:
    """Return each element's error: 0 where it is as right as it can be, and inf for a NaN."""
    if not is_inexact(actual.dtype) and not is_inexact(expected.dtype):
        distance = np.abs(as_floats(actual) - as_floats(expected))
        return np.where(actual == expected, 0, np.maximum(distance, 1))
    got, wanted = as_floats(actual), as_floats(expected)
    errors = np.asarray(np.abs(got - wanted))
    if not (errors < np.inf).all():
        if (found := format_of(actual.dtype)) and actual.dtype.kind != "c":
            # An infinity stands for anything past the largest value.
            overflowed = np.isinf(got) & np.isfinite(wanted)
            short = np.maximum(found.largest - wanted.real * np.sign(got), 0)
            errors = np.where(overflowed & (short < found.largest / 2), short, errors)
        settled = (got == wanted) | (np.isnan(wanted) & (np.isnan(got) | (not nan_is_meant)))
        errors = np.where(settled, 0, np.where(np.isnan(errors), np.inf, errors))
    return errors


def _rounding(oracle: Oracle, index: int, actual: Array) -> Any:
    """Return the error of storing a result: a step of its type, or a flushed subnormal."""
    total: Any = 0.0
    for dtype in {actual.dtype, oracle.expected[index].dtype}:
        if (found := format_of(dtype)) and (dtype == actual.dtype or found.unit >= SINGLE):
            least = found.smallest_normal * (1 if found.largest > 1e30 else 2 * found.unit)
            total = total + least + 2 * found.unit * oracle.magnitudes[index]
    return total


def _with_stated(bound: Bound, oracle: Oracle, index: int, stated: Stated) -> Bound:
    """A stated tolerance is meant for ordinary values, so it grows with the other fills."""
    growth = np.maximum(1, bound.size / (oracle.base.typical[index] or np.inf))
    return bound._replace(drift=bound.drift + stated.atol * growth + stated.rtol * bound.size)


def _mean_error(
    actual: Array, expected: Array, oracle: Oracle, bound: Bound, step: Any
) -> str | None:
    """Describe a mean error that is too large for rounding, which mostly cancels."""
    nearest = as_floats(expected.astype(actual.dtype))
    errors = (as_floats(actual) - nearest) / bound.size
    used = np.isfinite(errors) & ~np.asarray(bound.unstable)
    if (count := int(np.count_nonzero(used))) < _ENOUGH_FOR_A_MEAN:
        return None

    def mean(values: Array) -> Any:
        return values.sum(where=used) / count

    means = mean(errors * np.conj(np.sign(nearest))).real, mean(errors).real
    drift, scatter = mean(bound.drift / bound.size), mean((bound.scatter + 2 * step) / bound.size)
    # The outputs of one normalised row share that row's error, and equal outputs all theirs.
    groups = max(1, min(count, oracle.largest_argument / bound.terms))
    worst = max(means, key=abs)
    if abs(worst) > drift + scatter / groups**0.5:
        groups = min(groups, len(np.unique(sample(expected))))
    if abs(worst) <= (allowed := drift + scatter / groups**0.5):
        return None
    ways = ("towards zero", "away from zero") if worst == means[0] else ("downwards", "upwards")
    return (
        f"is biased {ways[int(worst > 0)]}: its mean signed error is {abs(worst):.2g} of its "
        f"size, and rounding explains {allowed:.2g}"
    )


def _scale_error(
    actual: Array, expected: Array, oracle: Oracle, index: int, bound: Bound
) -> str | None:
    """Describe a common factor, which many half results show where no single one does."""
    used = np.isfinite(expected) & np.isfinite(actual) & ~np.asarray(bound.unstable)
    if oracle.unit <= SINGLE or (count := int(np.count_nonzero(used))) < 16 * _ENOUGH_FOR_A_MEAN:
        return None
    nearest = expected.astype(actual.dtype)
    got, wanted = ((as_floats(each) / bound.size)[used] for each in (actual, nearest))
    weight = np.vdot(wanted, wanted).real
    error = np.vdot(wanted, got - wanted).real / weight
    # Two constants may each be rounded to the half type.
    allowed = 2 * oracle.unit + sum(roundings(SINGLE, bound.terms, 1))
    if not abs(error) > allowed:
        return None
    rows = count if oracle.is_linear[index] else max(1, oracle.largest_argument / bound.terms)
    groups = min(rows, len(np.unique(sample(expected)))) * weight / count
    if abs(error) <= allowed + 4 * oracle.unit / groups**0.5:
        return None
    return f"is biased: on average it is {1 + error:.4g} times the right values"


def _trend(actual: Array, expected: Array, relative: Array) -> tuple[FailureKind, str]:
    """Return a kind of failure and a remark, from what the wrong elements have in common."""
    got, wanted = as_floats(actual), as_floats(expected)
    ratios = got / wanted
    if got.size < 4 or not np.isfinite(got).all():
        return FailureKind.WRONG, ""
    if ratios.std() < 0.05 * abs(ratios.mean() - 1):
        return FailureKind.WRONG, f". The wrong values are {ratios.mean():.7g} times the right ones"
    small = relative.max() < max(2**-8, 64 * unit_of(actual.dtype))
    bits = -np.log2(np.median(relative))
    loss = f". It loses precision: about {bits:.0f} bits are right" * bool(small)
    if got.size >= _ENOUGH_FOR_A_MEAN and (small or np.abs(got - wanted).max() <= 1.0):
        ways = {"towards zero": np.abs(got) < np.abs(wanted)}
        ways |= {"downwards": got.real < wanted.real, "upwards": got.real > wanted.real}
        if way := next((name for name, each in ways.items() if each.all()), None):
            loss += f". The errors are biased {way}"
    return FailureKind.PRECISION if small else FailureKind.WRONG, loss


def _described(actual: Array, expected: Array, errors: Array, allowed: Any, size: Any) -> Mismatch:
    wrong = np.asarray(~(errors <= allowed))
    relative = np.asarray(errors / np.maximum(size, 1e-300))
    at = index_of(np.argmax(np.where(wrong, relative, -1)), wrong.shape)
    count, where, right = int(np.count_nonzero(wrong)), pattern_of(wrong), expected[at].item()
    spread = f" in {count} of {wrong.size} elements{', ' * bool(where)}{where}: at {at}"
    shown = right if isinstance(right, int) else f"{right:.{17 if actual.itemsize > 4 else 9}g}"
    text = f"is wrong{spread if wrong.ndim else ':'} it is {actual[at]!s}, not {shown}"
    if is_inexact(actual.dtype) and np.isfinite(actual[at]) and np.isfinite(right):
        nearest = np.asarray(right if actual.dtype.kind == "c" else right.real).astype(actual.dtype)
        limit = float(np.broadcast_to(allowed, wrong.shape)[at])
        text += f" ± {limit:.2g} ({in_ulps(actual[at], nearest)})"
    kind, remark = _trend(actual[wrong], expected[wrong], relative[wrong])
    if kind == FailureKind.PRECISION and (where or not is_inexact(actual.dtype)):
        kind, remark = FailureKind.WRONG, ""
    return Mismatch(kind, text + remark, error_map(np.where(errors > 0, errors / allowed, 0)))


def compare(oracle: Oracle, index: int, actual: Array, stated: Stated | None) -> Mismatch | None:
    """Return what is wrong with an output, if anything."""
    expected = oracle.expected[index]
    if actual.shape != expected.shape:
        return Mismatch(FailureKind.SHAPE, f"has shape {actual.shape}, not {expected.shape}")
    errors = _errors(actual, expected, oracle.nan_is_meant)
    if not errors.any():
        return None
    if stated and oracle.fill is NORMAL:
        allowed = stated.atol + stated.rtol * oracle.magnitudes[index]
        size = np.maximum(oracle.magnitudes[index], oracle.typical[index])
        within = (errors <= allowed).all()
        return None if within else _described(actual, expected, errors, allowed, size)

    step, bias = _rounding(oracle, index, actual), None
    averaged = oracle.fill in (NORMAL, POSITIVE) and is_inexact(actual.dtype) and not stated
    averaged &= expected.dtype.kind != "c" or actual.dtype.kind == "c"
    outside = 0
    for bound in bounds(oracle, index, actual.dtype):
        bound = _with_stated(bound, oracle, index, stated) if stated else bound
        allowed = bound.scatter + bound.drift + step
        before, outside = outside, int(np.count_nonzero(~(errors <= allowed)))
        if outside:
            # Many errors, of which no jump explains any, need no further search.
            if bound.unstable is not False and outside == before > _ENOUGH_FOR_A_MEAN:
                break
            continue
        bias = _mean_error(actual, expected, oracle, bound, step) if averaged else None
        if averaged and not bias:
            bias = _scale_error(actual, expected, oracle, index, bound)
        if not bias:
            break
    if outside:
        # It is wrong in any order, and the usual bound shows better how.
        return _described(actual, expected, errors, allowed - bound.worst_order, bound.size)
    return Mismatch(FailureKind.BIASED, bias, error_map(errors / allowed)) if bias else None


def could_fail(
    oracle: Oracle, index: int, actual: Array, other: Any, stated: Stated | None
) -> bool:
    """Say whether a kernel that gave one constant would fail. `other` came from other inputs."""
    expected = as_floats(oracle.expected[index])
    judged = np.isfinite(expected)
    if not judged.any():
        return False
    some = np.sort(sample(expected[judged]))
    signal, size = np.abs(expected - some[len(some) // 2]), np.abs(expected)
    if other is not None and other.shape == expected.shape:
        signal = np.fmax(signal, np.abs(as_floats(other) - expected) / 2)
        size = np.where(size > 0, size, np.abs(as_floats(other)))
    if stated:
        allowed = stated.atol + stated.rtol * oracle.magnitudes[index]
    else:
        _, bound = islice(bounds(oracle, index, actual.dtype), 2)
        allowed = bound.scatter + bound.drift
    return all(np.any(judged & (each > allowed)) for each in (signal, size))
