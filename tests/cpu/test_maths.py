import math

import mpmath
import numpy as np
import pytest

from surekern.cpu.compiler import kernel
from surekern.cpu.maths import exp, floor_log2, inverse_power_of_two, log
from surekern.cpu.memory import load, store
from surekern.cpu.types import In, Out, Stored
from surekern.cpu.vector import lanes_of

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@kernel
def all_four(x: In[Stored], out: Out[Stored]):
    for i in range(0, len(x), lanes_of(x)):
        left = len(x) - i
        value = load(x, i, left)
        store(out, i, exp(value), left)
        store(out, len(x) + i, log(value), left)
        store(out, 2 * len(x) + i, inverse_power_of_two(value), left)
        store(out, 3 * len(x) + i, floor_log2(value), left)


def evaluate(x):
    out = np.empty((4, len(x)), x.dtype)
    all_four[x.dtype](x, out)
    return out


def worst_ulps(x, y, name):
    if x.dtype == np.float32:
        exact = getattr(np, name)(x.astype(float))
        return np.max(np.abs(y - exact) / np.spacing(np.abs(exact).astype(x.dtype)))
    with mpmath.workprec(100):
        pairs = zip(x.tolist(), y.tolist(), strict=True)
        return max(abs(getattr(mpmath, name)(a) - b) / math.ulp(b) for a, b in pairs)


def test_exp_is_within_one_ulp(dtype):
    rng, info, count = (
        np.random.default_rng(0),
        np.finfo(dtype),
        10**6 if dtype == np.float32 else 10**4,
    )
    whole_range = rng.uniform(math.log(info.tiny) + 1e-3, math.log(info.max) - 1e-3, count)
    x = np.concatenate([whole_range, rng.normal(size=count)]).astype(dtype)
    assert worst_ulps(x, evaluate(x)[0], "exp") < 1


def test_log_is_within_one_ulp(dtype):
    rng, info, count = (
        np.random.default_rng(0),
        np.finfo(dtype),
        10**6 if dtype == np.float32 else 10**4,
    )
    whole_range = np.exp(
        rng.uniform(math.log(info.smallest_subnormal) + 1, math.log(info.max), count)
    )
    x = np.concatenate([whole_range, rng.uniform(0.5, 2, count)]).astype(dtype)
    assert worst_ulps(x, evaluate(x)[1], "log") < 1


def test_special_values(dtype):
    x = np.array([-np.inf, -1e30, -800, 0, 800, 1e30, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(evaluate(x)[0], [0, 0, 0, 1, np.inf, np.inf, np.inf, np.nan])
    x = np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(
        evaluate(x)[1], [np.nan, np.nan, -np.inf, -np.inf, 0, np.inf, np.nan]
    )


def test_exp_is_normal_or_zero_around_its_lower_limit(dtype):
    edge = dtype(math.log(np.finfo(dtype).tiny))
    y = evaluate(edge + np.arange(-50, 50, dtype=dtype) * np.spacing(abs(edge)))[0]
    assert (y[:45] == 0).all()
    assert (y[55:] > 0).all()
    assert (y[y > 0] >= np.finfo(dtype).tiny).all()


def test_powers_of_two(dtype):
    x = np.array([np.finfo(dtype).tiny, 0.3, 1, 1.999, 2, 1e30], dtype)
    _, _, inverse, exponent = evaluate(x)
    np.testing.assert_array_equal(exponent, np.frexp(x)[1] - 1)
    np.testing.assert_array_equal(inverse, 2.0**-exponent)
