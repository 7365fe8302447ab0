"""Conversions between reals and integers, beside their formulas in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import surekern
from surekern import Quantization
from surekern.core.numbers import PRECISIONS, dtype_named

ORDERS = [np.array, np.asfortranarray, lambda a: np.flip(np.flip(a).copy())]


def saturated(steps, dtype):
    return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@settings(max_examples=150)
@given(
    array_shapes(min_dims=1, max_dims=3, min_side=1, max_side=70),
    st.integers(0, 2),
    st.sampled_from([np.uint8, np.int8, np.int32]),
    st.sampled_from(PRECISIONS),
    st.sampled_from(ORDERS),
    st.booleans(),
)
def test_any_shape_axis_and_order(shape, axis, dtype, precision, order, each):
    rng, axis = np.random.default_rng(0), axis % len(shape)
    size, along = shape[axis] if each else (), (-1, *[1] * (len(shape) - 1 - axis))
    # Powers of two among the scales make ties.
    scale = rng.choice(np.float32([0.5, 0.25, 0.37, 3e-3, 1e-9]), size)
    zero = rng.integers(0, 100, size) - 50 * (dtype != np.uint8)
    q, x = Quantization(scale, zero, dtype), rng.integers(-500, 500, shape) / 8
    x, scale, zero = x.astype(dtype_named(precision)), scale.reshape(along), zero.reshape(along)
    quotient = x.astype(float if dtype == np.int32 else np.float32) / scale
    steps = saturated(np.rint(quotient).astype(float) + zero, dtype)
    np.testing.assert_array_equal(q.quantize(order(x), axis=axis), steps, strict=True)
    reals = (steps.astype(np.int64) - zero).astype(np.float32) * scale
    np.testing.assert_array_equal(q.dequantize(order(steps), axis=axis), reals, strict=True)


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize(("dtype", "bits"), [(np.int8, 1), (np.int8, 7), (np.int16, 9)])
def test_fixed_point_at_every_tie_and_beside_it(real, dtype, bits, threads):
    threads(3)
    ties = (np.arange(-33000, 33000, dtype=real) + real(0.5)) / real(2**bits)
    extremes = np.array([np.inf, -np.inf, np.finfo(real).max, np.finfo(real).tiny, -0.0], real)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), extremes])
    fraction, whole = np.modf(np.clip(x.astype(float), -1e6, 1e6) * 2**bits)
    steps = saturated(whole + np.trunc(2 * fraction), dtype)
    np.testing.assert_array_equal(surekern.to_fixed_point(x, bits, dtype), steps, strict=True)
    np.testing.assert_array_equal(surekern.from_fixed_point(steps, bits), steps / 2**bits)


@pytest.mark.parametrize("place", [0, 31, 32, 500, 1002])
def test_nan_is_refused_wherever_it_is(place, threads):
    threads(3)
    x = np.zeros((17, 59), np.float32)
    x.flat[place] = np.nan
    for convert in (
        Quantization(np.ones(59), 0, np.int8).quantize,
        lambda x, axis: surekern.to_fixed_point(x, 3, np.int16),
    ):
        with pytest.raises(ValueError, match="NaN"):
            convert(x, axis=1)
    for dtype in map(dtype_named, PRECISIONS):
        with pytest.raises(ValueError, match="finite"):
            Quantization.fit(x.astype(dtype))


def test_numbers_and_empty_arrays():
    for dtype in np.uint8, np.int32:
        q = Quantization(0.5, 3, dtype)
        assert (q.quantize(1.0), q.dequantize(dtype(5))) == (5, 1)
        assert np.shape(q.quantize(1.0)) == np.shape(q.dequantize(dtype(5))) == ()
        assert q.dequantize(q.quantize(np.zeros((0, 3)))).shape == (0, 3)
    assert surekern.from_fixed_point(surekern.to_fixed_point(-3, 2, np.int8), 2) == -3
