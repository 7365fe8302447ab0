"""Scales at the ends of float32's range, pruned outputs, and the axis of a quantization."""

import pickle

import numpy as np
import pytest

import surekern
from surekern import Quantization

RNG = np.random.default_rng(0)
WEIGHTS, X = RNG.standard_normal((10, 64), np.float32), RNG.standard_normal((3, 64), np.float32)


def run_static_layer(weights, bias, x, axis=0, use_min_scale=False):
    """Return the result of the manual's recipe, the float result, and the output's step."""
    expected = x.astype(float) @ weights.T + bias
    input_q, output_q = Quantization.fit(x), Quantization.fit(expected)
    options = {"min_scale": abs(bias) / (input_q.scale * 2**30)} if use_min_scale else {}
    weights_q = Quantization.fit(weights, np.int8, symmetric=True, axis=axis, **options)
    weights_q = pickle.loads(pickle.dumps(weights_q))
    bias_q = Quantization(input_q.scale * weights_q.scale, 0, np.int32)
    layer = surekern.QuantizedFullyConnected(
        weights_q.quantize(weights),
        bias_q.quantize(bias),
        input_q=input_q,
        weights_q=weights_q,
        output_q=output_q,
    )
    return output_q.dequantize(layer(input_q.quantize(x))), expected, output_q.scale


@pytest.mark.parametrize("bias", [2, -2])
@pytest.mark.parametrize("row_magnitude", [0, 1e-40, 1e-12, 1e-7, 1e-5])
@pytest.mark.parametrize("layer_magnitude", [1, 0.02, 0])
def test_pruned_row_keeps_its_bias(layer_magnitude, row_magnitude, bias):
    weights = WEIGHTS * np.float32(layer_magnitude)
    weights[3] = WEIGHTS[3] * row_magnitude * bool(layer_magnitude)
    actual, expected, step = run_static_layer(weights, np.eye(10)[3] * bias, X)
    np.testing.assert_allclose(actual[:, 3], expected[:, 3], rtol=0, atol=step)


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("bias", [2, -2])
def test_bias_beyond_int32_is_refused_and_accepted_with_min_scale(bias, axis):
    weights, biases = WEIGHTS * np.float32(1e-9), np.eye(10)[3] * bias
    weights[3] = 0
    with pytest.raises(ValueError, match=r"bias.*min_scale"):
        run_static_layer(weights, biases, X, axis)
    actual, expected, step = run_static_layer(weights, biases, X, axis, use_min_scale=True)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=step)


def test_all_zero_weights_keep_the_bias_beside_large_inputs():
    actual, expected, step = run_static_layer(0 * WEIGHTS, np.linspace(0, 2, 10), X * 1e5)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=step)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("signs", [(-1, 1), (0, 1), (-1, 0.3)])
def test_extreme_float32_values_are_dequantized_as_finite(signs, symmetric):
    values = np.float32(signs) * np.finfo(np.float32).max
    q = Quantization.fit(values, symmetric=symmetric)
    np.testing.assert_allclose(
        q.dequantize(q.quantize(values)), values, rtol=0, atol=1.01 * q.scale
    )


def test_all_zero_calibration_input_keeps_the_bias():
    actual, expected, step = run_static_layer(WEIGHTS, np.full(10, 2.0), 0 * X)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=step)


@pytest.mark.parametrize("magnitudes", [np.logspace(-4, 4, 10), np.full(10, 1e-37)])
def test_fit_gives_ordinary_rows_their_finest_scale(magnitudes):
    weights = WEIGHTS * magnitudes[:, None]
    scales = Quantization.fit(weights, np.int8, symmetric=True, axis=0).scale
    np.testing.assert_allclose(scales, abs(weights).max(1) / 127, rtol=1e-4)


@pytest.mark.parametrize("scales", [(1e-24, 1e-21, 1e-44), (1e20, 1e19, 1e38)])
def test_multiplier_survives_a_product_of_scales_outside_float32(scales):
    input_q, weights_q, output_q = (Quantization(scale, 0, np.int8) for scale in scales)
    layer = surekern.QuantizedFullyConnected(
        [[1]], input_q=input_q, weights_q=weights_q, output_q=output_q
    )
    multiplier = input_q.scale * weights_q.scale / output_q.scale
    assert layer([120]) == min(round(120 * multiplier), 127)


@pytest.mark.parametrize("kernel", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("weight_magnitude", "x_magnitude"),
    [(1e37, 1e-10), (1e-10, 1e37), (1e37, 1e-37), (1e-37, 1e37), (1e-37, 1e10), (1e-15, 1e-15)],
)
def test_int8_error_is_independent_of_magnitudes(kernel, weight_magnitude, x_magnitude):
    weights, x = WEIGHTS * np.float32(weight_magnitude), X * np.float32(x_magnitude)
    with surekern.force_kernel(kernel):
        actual = surekern.Int8FullyConnected(weights)(x)
    expected = x.astype(float) @ weights.T
    assert np.linalg.norm(actual - expected) < 0.012 * np.linalg.norm(expected)


def test_huge_int8_weights_do_not_affect_other_outputs():
    largest = np.finfo(np.float32).max
    weights = np.float32([[largest, largest], [1, 1], [1e-30, 1e-30]])
    layer = surekern.Int8FullyConnected(weights)
    x = np.float32([[1e-10, 1e-10], [1e30, 1e30]])
    expected = [[2e-10 * float(largest), 2e-10, 2e-40], [np.inf, 2e30, 2]]
    np.testing.assert_allclose(layer(x), expected, rtol=1e-4)
    np.testing.assert_allclose(layer.weights, weights, rtol=1e-6)


@pytest.mark.parametrize("axis", [1, -1])
def test_quantization_keeps_the_axis_that_it_was_fitted_on(axis):
    weights = WEIGHTS[:, :10] * np.logspace(-1, 1, 10, dtype=np.float32)
    fitted = Quantization.fit(weights, np.int8, axis=axis)
    for q in fitted, pickle.loads(pickle.dumps(fitted)):
        assert (abs(q.dequantize(q.quantize(weights)) - weights) <= q.scale).all()
        assert (q.quantize(weights.T, axis=0) == q.quantize(weights).T).all()
        assert (q.quantize(weights[0]) == q.quantize(weights)[0]).all()
        assert q == Quantization(q.scale, q.zero_point, q.dtype, axis=axis)
        assert q != Quantization(q.scale, q.zero_point, q.dtype)


def test_layer_refuses_scales_along_its_inputs():
    weights = WEIGHTS[:, :10]
    weights_q = Quantization.fit(weights, np.int8, axis=1)
    options = {"input_q": Quantization.fit(X), "weights_q": weights_q, "output_q": None}
    with pytest.raises(ValueError, match="weights_q has its scales along axis 1"):
        surekern.QuantizedFullyConnected(weights_q.quantize(weights), **options)
    surekern.QuantizedFullyConnected(weights_q.quantize(weights), layout="in_out", **options)


@pytest.mark.parametrize("min_scale", [-1, np.nan, np.ones(3), "1"])
def test_invalid_min_scale_is_refused(min_scale):
    with pytest.raises((TypeError, ValueError), match=r"^min_scale"):
        Quantization.fit(WEIGHTS, axis=0, min_scale=min_scale)
