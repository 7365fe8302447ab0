import math

import numpy as np
import pytest

import surekern
from surekern import Quantization
from surekern.core.numbers import dtype_named


@pytest.fixture(params=["cpu", "reference"], autouse=True)
def target(request):
    with surekern.force_kernel(request.param):
        yield


def quantized(weights, bias=None, x=(1, 0, "uint8"), w=(1, 0, "int8"), y=None, **options):
    return surekern.QuantizedFullyConnected(
        weights,
        bias,
        input_q=Quantization(*x),
        weights_q=Quantization(*w),
        output_q=y and Quantization(*y),
        **options,
    )


def test_pairs_of_products_do_not_saturate():
    layer = quantized([[71, 107], [127, 127]])
    assert layer([[211, 171], [255, 255]]).diagonal().tolist() == [33278, 64770]


def test_zero_points_and_bias():
    q, operands = (1 / 255, 10, "uint8"), ([[30, 0, 28], [0, 30, 3]], [7, 5])
    assert quantized(*operands, q, q)([30, 0, 25]).tolist() == [777, -500]
    y = quantized(*operands, q, q, q, rounding="gemmlowp")([30, 0, 25])
    assert (y.tolist(), y.dtype) == ([13, 8], np.uint8)


@pytest.mark.parametrize(
    ("rounding", "expected"), [("gemmlowp", [1, -1, 2, -2]), ("nearest_even", [0, 0, 1, -2])]
)
def test_roundings(rounding, expected):
    layer = quantized([[1], [-2], [5], [-6]], y=(4, 0, "int8"), rounding=rounding)
    assert layer([1]).tolist() == expected


@pytest.mark.parametrize("rounding", ["gemmlowp", "nearest_even"])
@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (1, [1, -3, 0, 127, -128]),
        (1 / 3, [3, -9, 0, 127, -128]),
        (1e-30, [127, -128, 0, 127, -128]),
        (2.0**30, [0, 0, 0, 2, -2]),
        (1e30, [0, 0, 0, 0, 0]),
    ],
)
def test_multipliers_of_any_size(rounding, scale, expected):
    bias = [1, -3, 0, 2**31 - 1, 1 - 2**31]
    layer = quantized([[0]] * 5, bias, y=(scale, 0, "int8"), rounding=rounding)
    assert layer([200]).tolist() == expected


def test_the_longest_sum_is_exact_and_one_more_term_is_refused():
    options = {"x": (1, 0, "uint8"), "w": (1, 255, "uint8")}
    layer = quantized(np.zeros((1, 33025), np.uint8), **options)
    assert layer(np.full(33025, 255, np.uint8)).tolist() == [-33025 * 255 * 255]
    with pytest.raises(ValueError, match="at most 33025 inputs"):
        quantized(np.zeros((1, 33026), np.uint8), **options)
    with pytest.raises(ValueError, match="bias is so large"):
        quantized([[1]], [2**31 - 200])


def test_integer_activations():
    weights = [[-100], [3], [100]]
    assert quantized(weights, activation="relu")([1]).tolist() == [0, 3, 100]
    for activation, expected in ("relu", [7, 13, 207]), ("relu6", [7, 13, 19]):
        layer = quantized(weights, y=(0.5, 7, "uint8"), activation=activation)
        assert layer([1]).tolist() == expected
    for activation, expected in ("relu", [0, 3, 100]), ("relu6", [0, 3, 48]):
        fixed = surekern.FixedPointFullyConnected(
            np.int8(weights), fractional_bits=3, activation=activation
        )
        assert fixed([8]).tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "bits", "x", "weights", "bias", "expected"),
    [
        (np.int8, 3, [3], [4], 0, 2),
        (np.int8, 3, [-3], [4], 0, -1),
        (np.int8, 3, [1] * 4, [3] * 4, 0, 0),
        (np.int8, 3, [100, 100], [16, 16], -100, 27),
        (np.int8, 1, [127] * 10, [127] * 5 + [-127] * 5, 0, -128),
        (np.int8, 1, [127] * 10, [127, -127] * 5, 0, 5),
        (np.int16, 13, [8192, -12288], [4097, 1], 5, 4101),
    ],
)
def test_fixed_point(dtype, bits, x, weights, bias, expected):
    layer = surekern.FixedPointFullyConnected(dtype([weights]), [bias], fractional_bits=bits)
    y = layer(x)
    assert (y.tolist(), y.dtype) == ([expected], dtype)


def test_fixed_point_from_floats():
    values = [0.25, -0.25, 0.75, np.nextafter(0.25, 0), 1e9, -np.inf]
    steps = surekern.to_fixed_point(values, 1, np.int8)
    assert steps.tolist() == [1, -1, 2, 0, 127, -128]
    assert surekern.from_fixed_point(steps, 1).tolist() == [0.5, -0.5, 1, 0, 63.5, -64]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("n", [1, 40])
def test_halves_are_summed_in_float32(precision, n):
    weights = np.ones((n, 4096), dtype_named(precision))
    for y in surekern.FullyConnected(weights)(weights), surekern.fully_connected(weights, weights):
        assert y.dtype == weights.dtype
        assert (y.astype(float) == 4096).all()


def test_a_long_float32_sum_does_not_stall():
    weights = np.full((20, 1 << 20), 0.1, np.float32)
    x = np.ones(1 << 20, np.float32)
    for y in (
        surekern.FullyConnected(weights)(x),
        surekern.FullyConnected(weights[:1])(x),
        surekern.fully_connected(x, weights),
        surekern.fully_connected_backward(x[:, None], weights[:1].T, weights[:1, :1]).weights,
    ):
        np.testing.assert_allclose(y, 0.1 * 2**20, rtol=5e-5)


def test_int8_scales_each_row_alone():
    layer = surekern.Int8FullyConnected(np.eye(2))
    x = np.float32([[0.01, -0.02], [100, -100]])
    np.testing.assert_allclose(layer(x)[0], x[0], atol=1e-4, rtol=0)
    assert layer(x)[0].tobytes() == layer(x[0]).tobytes()


@pytest.mark.parametrize("value", [0, 3, -3, 1e-30, 3e38, -3e38])
def test_int8_on_constant_rows(value):
    y = surekern.Int8FullyConnected(np.full((3, 50), 0.01))(np.full(50, value, np.float32))
    np.testing.assert_allclose(y, value / 2, rtol=1e-6)


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "gelu"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_int8_keeps_nan_in_its_row(bad, activation):
    layer = surekern.Int8FullyConnected(np.eye(3, 70), activation=activation)
    x = np.ones((141, 70), np.float32)
    np.fill_diagonal(x[1::2], bad)
    y = layer(x)
    assert np.isnan(y[1::2]).all()
    assert (y[::2] == layer(x[0])).all()


def test_int8_sums_cannot_overflow():
    y = surekern.Int8FullyConnected(np.ones((2, 200_000)))(np.ones(200_000, np.float32))
    np.testing.assert_allclose(y, 200_000, rtol=1e-5)


@pytest.mark.parametrize("precision", ["float64", "float16", "bfloat16"])
def test_int8_returns_the_type_of_x(precision):
    x = np.array([[1, -2, 0.5]], dtype_named(precision))
    y = surekern.Int8FullyConnected(np.eye(3, dtype=np.float32), [1, 2, 3])(x)
    assert y.dtype == x.dtype
    np.testing.assert_allclose(y.astype(float), [[2, 0, 3.5]], atol=0.02)


def test_interleave():
    weights = np.float32([[10, 11], [20, 21], [30, 31], [40, 41], [50, 51]])
    expected = [[10, 20, 30, 40, 11, 21, 31, 41], [50, 0, 0, 0, 51, 0, 0, 0]]
    assert surekern.interleave(weights).tolist() == expected
    layer = surekern.FullyConnected(np.float32(expected), layout="interleaved", out_features=5)
    assert layer([1, 0]).tolist() == [10, 20, 30, 40, 50]


@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 12.5), (np.float64, 36.5)])
def test_gelu_is_accurate_far_into_its_tail(dtype, reach):
    x = np.linspace(-reach, reach, 20001).astype(dtype)
    layer = surekern.FullyConnected(np.ones((1, 1), dtype), activation="gelu")
    exact = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    error = np.abs(layer(x[:, None])[:, 0] - exact)
    assert (error <= (16 + x * x) * np.finfo(dtype).eps * np.abs(exact)).all()
    assert layer([[1e30], [-1e30], [np.inf]]).ravel().tolist() == [dtype(1e30), 0, np.inf]


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "gelu"])
@pytest.mark.parametrize(("rows", "n"), [(2, 3), (40, 19)])
def test_nan_and_infinity_reach_only_their_own_results(activation, rows, n):
    x, weights = np.ones((rows, 131), np.float32), np.ones((n, 131), np.float32)
    x[1, 0], weights[2, 0], x[0, -4] = np.nan, np.nan, np.inf
    expected = np.full((rows, n), 6.0 if activation == "relu6" else 131.0)
    expected[0] = 6 if activation == "relu6" else np.inf
    expected[1] = expected[:, 2] = np.nan
    for y in (
        surekern.FullyConnected(weights, activation=activation)(x),
        surekern.fully_connected(x, weights, activation=activation),
    ):
        np.testing.assert_array_equal(y, expected)


def test_quantization():
    q = Quantization(0.5, 3, np.uint8)
    assert q.quantize([0.25, 0.75, -9, np.inf]).tolist() == [3, 5, 0, 255]
    assert q.dequantize([0, 255]).tolist() == [-1.5, 126]
    assert Quantization.fit([-1, 4.1]) == Quantization(0.02, 50, np.uint8)
    assert Quantization.fit([2, 2.55], np.int8) == Quantization(0.01, -128, np.int8)
    weights = np.array([[1.27, -0.5], [0, 0], [1, -254]])
    each = Quantization.fit(weights, np.int8, symmetric=True, axis=0)
    assert each.quantize(weights).tolist() == [[127, -50], [0, 0], [0, -127]]
    assert (each.quantize(weights.T, axis=1) == each.quantize(weights).T).all()
    assert Quantization(1, 0, np.int32).quantize([2**24 + 1, 1e20]).tolist() == [
        2**24 + 1,
        2**31 - 1,
    ]
