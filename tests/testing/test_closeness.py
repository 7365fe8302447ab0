import json
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from surekern.testing import assert_close, assert_equal, assert_near, is_close, near, ulp_distance

# The verdicts of TensorFlow's own tests of these two rules.
VERDICTS = list(
    map(json.loads, Path(__file__).with_name("closeness.jsonl").read_text().splitlines())
)
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def holds(assertion, *arguments, **keywords):
    try:
        assertion(*arguments, **keywords)
    except AssertionError:
        return False
    return True


def test_every_verdict_agrees():
    assert len(VERDICTS) == 102
    for row in VERDICTS:
        a, b = (np.array([float(row[name])], row["dtype"]) for name in "ab")
        limits = {name: float(row[name]) for name in ("tol", "atol", "rtol") if name in row}
        test, assertion = (near, assert_near) if "tol" in row else (is_close, assert_close)
        assert test(a, b, **limits)[0] == holds(assertion, a, b, **limits) == row["expected"], row
        assert test(a[0], b[0], **limits) == row["expected"], row


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_default_is_five_epsilons(dtype):
    eps = float(ml_dtypes.finfo(dtype).eps)
    values = (1 + eps * np.array([0, 10, 11])).astype(dtype)
    assert is_close(values, np.ones(3, dtype)).tolist() == [True, True, False]
    assert ulp_distance(values, np.ones(3, dtype)).tolist() == [0, 10, 11]


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64])
def test_special_values(dtype):
    a = np.array([np.nan, np.nan, np.inf, np.inf, np.inf, 1, 0.0], dtype)
    b = np.array([np.nan, 1, np.inf, -np.inf, 1, np.inf, -0.0], dtype)
    for equal_nan in False, True:
        right = [equal_nan, False, True, False, False, False, True]
        assert is_close(a, b, atol=np.inf, rtol=1, equal_nan=equal_nan).tolist() == right
        assert near(a, b, np.inf, equal_nan=equal_nan).tolist() == right
        assert holds(assert_equal, a, a, equal_nan=equal_nan) == equal_nan


def test_a_complex_magnitude_does_not_overflow():
    assert not is_close(np.complex64(0), np.complex64(3e38 + 3e38j))


@pytest.mark.parametrize(("atol", "rtol"), [(0, 0.01), (1e-7, 0), (0.3, 1e-3), (6e4, 2)])
def test_float16_is_judged_in_its_own_arithmetic(atol, rtol):
    rng = np.random.default_rng(0)
    for e in rng.integers(0, 0x7C00, 500).astype(np.uint16).view(np.float16):
        with np.errstate(over="ignore"):
            limit = np.float16(atol) + np.float16(rtol) * e
            a = np.float16(float(e) - float(limit) * rng.uniform(0.95, 1.05))
            assert is_close(a, e, atol=atol, rtol=rtol) == (np.isfinite(a) and abs(a - e) <= limit)


def test_ulps_cross_zero():
    least = np.float32(1e-45)
    assert ulp_distance(-least, least) == 2
    assert ulp_distance(np.float64(-0.0), 0.0) == 0
    assert ulp_distance(-np.inf, np.inf) == 2 * 0x7FF0 << 48
    assert ulp_distance(np.nan, np.nan) == 2**64 - 1
    assert ulp_distance(np.complex64(1), np.complex64(1 + 1j * least)) == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_integers_are_exact_and_never_wrap(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([most, most, least], dtype), np.array([most, most - 1, most], dtype)
    assert is_close(a, b).tolist() == [True, False, False]
    assert is_close(a, b, atol=1).tolist() == near(b, a, 1.5).tolist() == [True, True, False]
    assert near(a, b, most - least).all()
    assert not near(a, b, most - least - 1).all()
    assert ulp_distance(a, b).tolist() == [0, 1, most - least]


def test_asserts_never_broadcast_or_convert():
    with pytest.raises(AssertionError, match=r"shapes differ: \(3,\), not \(1,\)"):
        assert_close(np.ones(3), np.ones(1))
    with pytest.raises(AssertionError, match="dtypes differ: float32, not float64"):
        assert_equal(np.ones(3, np.float32), np.ones(3))
    with pytest.raises(ValueError, match="atol must be at least 0"):
        is_close(1.0, 1.0, atol=-1)
    assert_close(np.float32(0.1), 0.1)
    assert_close(np.empty((0, 3)), np.empty((0, 3)))


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[:, :, -1], "only the last column"),
        (np.s_[:, 0], "only the first row"),
        (np.s_[1, :, -3:], "only the last 3 columns of index 1 of axis 0"),
        (np.s_[:, :, 3::4], "only one column in every 4, from 3"),
    ],
)
def test_a_failure_says_where(where, words):
    expected = np.ones((3, 200, 100), np.float32)
    actual = np.asfortranarray(expected)
    actual[where] = 1.5
    worst = tuple(np.argwhere(actual > 1)[-1].tolist())
    actual[worst] = 2
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected)
    assert str(caught.value).startswith(f"{actual[where].size} of 60000 elements")
    assert f"{words}. The worst is at {worst}: 2.0, not 1.0 (8388608 ULPs)" in str(caught.value)


def test_memory_is_constant():
    a = np.ones((2000, 2000), np.float32)
    b = np.zeros_like(a).T
    tracemalloc.start()
    assert not holds(assert_close, a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_tensors():
    torch = pytest.importorskip("torch")
    x = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    assert_close(x * 1.01, x)
    assert not holds(assert_close, x * 1.1, x)
