"""Comparing arrays with a stated tolerance."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from surekern.core.scalars import flag, real_number
from surekern.testing.numbers import Array, DType, as_array, is_inexact, unit_of, widened
from surekern.testing.patterns import index_of, pattern

# A block's temporaries stay in the second-level cache.
_BLOCK = 1 << 15
_DEFAULT_EPSILONS = 5
# Zero strides let an array be this large without the memory, and comparing it would take hours.
_ABSURD_SIZE = 1 << 38
# On Arm, converting a signalling NaN would warn.
with np.errstate(invalid="ignore"):
    _SINGLE_OF_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_FARTHEST = np.iinfo(np.uint64).max


def _is_plain_number(value: Any) -> bool:
    return type(value) in (bool, int, float, complex)


def _numbers(name: str, value: Any) -> Array:
    try:
        array = as_array(value)
    except ValueError as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSUMm" or issubclass(array.dtype.type, np.void):
        raise TypeError(f"{name} must hold numbers, got {array.dtype}")
    if array.size >= _ABSURD_SIZE and 0 in array.strides:
        raise ValueError(f"{name} is too large to compare, with shape {array.shape}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _pair(first: Any, second: Any, names: tuple[str, str]) -> tuple[Array, Array]:
    """Return two arrays. A Python number takes the type of a float array beside it."""
    a, b = _numbers(names[0], first), _numbers(names[1], second)
    if _is_plain_number(first) != _is_plain_number(second):
        number, dtype = (a, b.dtype) if _is_plain_number(first) else (b, a.dtype)
        fits = number.dtype.kind == "i" and number.astype(dtype) == number
        if fits or (is_inexact(dtype) and (number.dtype.kind != "c" or dtype.kind == "c")):
            return a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    return a, b


def _broadcastable(a: Array, b: Array, names: tuple[str, str]) -> tuple[Array, Array]:
    if any(m != n and 1 not in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)):
        raise ValueError(
            f"{' and '.join(names)} must broadcast, got shapes {a.shape} and {b.shape}"
        )
    return a, b


def _promoted(first: Any, second: Any, names: tuple[str, str]) -> tuple[Array, Array]:
    a, b = _broadcastable(*_pair(first, second, names), names)
    try:
        dtype = np.result_type(a, b)
    except TypeError:
        raise TypeError(
            f"{' and '.join(names)} have no common type: {a.dtype}, {b.dtype}"
        ) from None
    return a.astype(dtype, copy=False), b.astype(dtype, copy=False)


def _tolerance(name: str, value: Any, dtype: DType) -> float:
    if value is None:
        return _DEFAULT_EPSILONS * 2 * unit_of(dtype)
    checked = real_number(name, value, math.inf)
    return value if isinstance(value, int) else checked


def _integer_distance(a: Array, b: Array) -> Array:
    return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)


def _integers_within(a: Array, b: Array, tolerance: Any) -> Array:
    if isinstance(tolerance, int):
        return _integer_distance(a, b) <= min(tolerance, _FARTHEST)
    # Whole numbers compare exactly, as 64-bit distances and floats would not.
    limit = np.asarray(tolerance, np.float64)
    return (limit >= 2.0**64) | (_integer_distance(a, b) <= limit.astype(np.uint64))


def _settled(a: Array, b: Array, within: Array, equal_nan: bool) -> Array:
    close = (a == b) | (within & np.isfinite(a) & np.isfinite(b))
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


def _near(a: Array, b: Array, tol: float, equal_nan: bool) -> Array:
    if not is_inexact(a.dtype):
        return _integers_within(a, b, tol)
    return _settled(a, b, np.abs(a - b).astype(np.float64) <= tol, equal_nan)


def _is_clearly_close(actual: Array, expected: Array, atol: float, rtol: float) -> bool:
    """Judge float16 in float32, which NumPy is far faster in, with room for float16's rounding."""
    a, e = (_SINGLE_OF_HALF.take(each.view(np.uint16)) for each in (actual, expected))
    atol, rtol = (0.99 * float(np.float16(each)) for each in (atol, rtol))
    return bool((np.abs(a - e) < atol - 2**-24 + rtol * np.abs(e)).all())


def _close(actual: Array, expected: Array, atol: float, rtol: float, equal_nan: bool) -> Array:
    if not is_inexact(actual.dtype):
        limit = atol + rtol * np.abs(expected.astype(np.float64)) if rtol else atol
        return (actual == expected) | _integers_within(actual, expected, limit)
    if actual.dtype == np.float16 and _is_clearly_close(actual, expected, atol, rtol):
        return np.ones(np.broadcast_shapes(actual.shape, expected.shape), bool)[()]
    distance = np.abs(actual - expected)
    real = distance.dtype.type
    # A complex number's magnitude may overflow where its parts do not.
    is_complex = expected.dtype.kind == "c"
    limit = real(atol) + (
        np.abs(real(rtol) * expected) if is_complex else real(rtol) * np.abs(expected)
    )
    # A strict comparison is false for every infinity and NaN, so it usually settles all.
    if (clearly := distance < limit).all():
        return clearly
    return _settled(actual, expected, distance <= limit, equal_nan)


@np.errstate(all="ignore")
def near(a: Any, b: Any, tol: float, *, equal_nan: bool = False) -> Array:
    """Return where a == b or |a - b| <= tol, subtracting in the arrays' type."""
    a, b = _promoted(a, b, ("a", "b"))
    return _near(a, b, _tolerance("tol", tol, a.dtype), flag("equal_nan", equal_nan))


@np.errstate(all="ignore")
def is_close(
    actual: Any,
    expected: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    equal_nan: bool = False,
) -> Array:
    """Return where a == e or |a - e| <= atol + rtol·|e|, all in the arrays' type.

    Each tolerance defaults to 5 eps of that type, and to 0 for integers.
    """
    a, e = _promoted(actual, expected, ("actual", "expected"))
    atol, rtol = _tolerance("atol", atol, a.dtype), _tolerance("rtol", rtol, a.dtype)
    return _close(a, e, atol, rtol, flag("equal_nan", equal_nan))


def _rank(values: Array) -> Array:
    """Number a type's values in order, with both zeros at 0."""
    bits = values.view(f"i{values.itemsize}").astype(np.int64)
    return np.where(bits < 0, -(bits & ((1 << 8 * values.itemsize - 1) - 1)), bits)


@np.errstate(all="ignore")
def ulp_distance(a: Any, b: Any) -> Array:
    """Return the steps from a to b among their type's values, as uint64.

    NaN is as far from everything as uint64 can say. Complex numbers give their farther part.
    """
    a, b = _broadcastable(*_pair(a, b, ("a", "b")), ("a", "b"))
    if a.dtype != b.dtype:
        raise TypeError(f"b must have a's type, {a.dtype}, got {b.dtype}")
    if a.dtype.kind == "c":
        return np.maximum(ulp_distance(a.real, b.real), ulp_distance(a.imag, b.imag))
    if not is_inexact(a.dtype):
        return _integer_distance(a, b)
    steps = _integer_distance(_rank(a), _rank(b))
    return steps | (np.isnan(a) | np.isnan(b)) * np.uint64(_FARTHEST)


def in_ulps(actual: Array, expected: Array) -> str:
    """Describe the distance between two single values of one type."""
    if not is_inexact(actual.dtype):
        return f"{ulp_distance(actual, expected)} apart"
    if np.isnan(actual) or np.isnan(expected):
        return "NaN has no distance in ULPs"
    steps = int(ulp_distance(actual, expected))
    return f"{steps} ULP{'s' * (steps != 1)}" if steps < 10**7 else f"{steps:.2g} ULPs"


def _blocks(a: Array, b: Array) -> Iterator[Any]:
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return iter(np.nditer([a, b], flags, order="C", buffersize=_BLOCK))


def _matching(
    actual: Any, expected: Any, names: tuple[str, str] = ("actual", "expected")
) -> tuple[Array, Array]:
    __tracebackhide__ = True
    a, e = _pair(actual, expected, names)
    if a.shape != e.shape:
        raise AssertionError(f"the shapes differ: {a.shape}, not {e.shape}")
    if a.dtype != e.dtype:
        raise AssertionError(f"the dtypes differ: {a.dtype}, not {e.dtype}")
    return a, e


def _assert_all(a: Array, e: Array, test: Callable[[Array, Array], Array], rule: str) -> None:
    __tracebackhide__ = True
    count, start, worst, worst_error = 0, 0, 0, -1.0
    hits: list[Array] = []
    for first, second in _blocks(a, e):
        if not (close := test(first, second)).all():
            wrong = np.flatnonzero(~close)
            x, y = widened(first[wrong]), widened(second[wrong])
            errors = np.abs(x - y) if is_inexact(x.dtype) else _integer_distance(x, y)
            errors = np.where(np.isnan(errors), np.inf, errors)
            if errors.max() > worst_error:
                worst, worst_error = start + wrong[errors.argmax()], errors.max()
            hits = hits or [np.zeros(size, bool) for size in a.shape]
            indices = np.unravel_index(start + wrong, a.shape) if a.ndim else ()
            for hit, index in zip(hits, indices, strict=True):
                hit[index] = True
            count += len(wrong)
        start += len(first)
    if count:
        at, where = index_of(worst, a.shape), pattern(hits, count)
        raise AssertionError(
            f"{count} of {a.size} elements {rule}{': ' * bool(where)}{where}. The worst is at "
            f"{at}: {a[at]!s}, not {e[at]!s} ({in_ulps(a[at], e[at])})"
        )


@np.errstate(all="ignore")
def assert_near(a: Any, b: Any, tol: float, *, equal_nan: bool = False) -> None:
    """Raise AssertionError unless shapes and types match and `near` holds everywhere."""
    __tracebackhide__ = True
    (a, b), equal_nan = _matching(a, b, ("a", "b")), flag("equal_nan", equal_nan)
    tol = _tolerance("tol", tol, a.dtype)
    _assert_all(a, b, lambda x, y: _near(x, y, tol, equal_nan), f"differ by more than {tol:g}")


@np.errstate(all="ignore")
def assert_close(
    actual: Any,
    expected: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    equal_nan: bool = False,
) -> None:
    """Raise AssertionError unless shapes and types match and `is_close` holds everywhere."""
    __tracebackhide__ = True
    (a, e), equal_nan = _matching(actual, expected), flag("equal_nan", equal_nan)
    absolute, relative = _tolerance("atol", atol, a.dtype), _tolerance("rtol", rtol, a.dtype)
    rule = f"are not close (atol {absolute:.3g}, rtol {relative:.3g})"
    _assert_all(a, e, lambda x, y: _close(x, y, absolute, relative, equal_nan), rule)


@np.errstate(all="ignore")
def assert_equal(actual: Any, expected: Any, *, equal_nan: bool = False) -> None:
    """Raise AssertionError unless shapes, types and values match. +0 equals -0."""
    __tracebackhide__ = True
    equal_nan = flag("equal_nan", equal_nan)

    def equal(x: Array, y: Array) -> Array:
        return (x == y) | (np.isnan(x) & np.isnan(y)) if equal_nan else x == y

    _assert_all(*_matching(actual, expected), equal, "differ")
