"""Results that are known, from every kernel and in both layouts."""

import os
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest

import surekern
from surekern.core.arrays import dense
from surekern.core.numbers import COMPUTED_IN, dtype_named
from surekern.ops.batch_norm import ROWS, cases, cpu, reference
from surekern.testing import Case, assert_close, check_kernel, inout, tensor

LAYOUTS = ["channels_first", "channels_last"]
X, DY = np.array([[1.0], [2], [3], [6]]), np.array([[1.0], [0], [-1], [2]])
long = pytest.mark.skipif(
    not os.environ.get("SUREKERN_LONG_TESTS"), reason="set SUREKERN_LONG_TESTS=1"
)


@pytest.fixture(params=["cpu", "torch", "reference"])
def kernel(request):
    if request.param == "torch" and not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    with surekern.force_kernel(request.param):
        yield


def near(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=0, atol=1.5e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_worked_example(kernel, dtype):
    x, dy = X.astype(dtype), DY.astype(dtype)

    def run(**options):
        options["running_mean"] = np.ones(1, dtype)
        y, saved = surekern.batch_norm(x, [2], [0.5], **options)
        return y, saved, surekern.batch_norm_backward(dy, x, [2], saved), options["running_mean"]

    var = np.full(1, 4, dtype)
    y, _, gradients, mean = run(running_var=var)
    near(y, [-1.638087, -0.569043, 0.5, 3.707130])
    near([mean, var, gradients.weight, gradients.bias], [1.2, 4.066667, 2.138087, 2])
    near(gradients.x, [1.145402, -0.229082, -1.603565, 0.687245])

    _, saved, gradients, _ = run(running_var=np.full(1, 4, dtype), blend=0.25)
    near([saved.mean, saved.inv_std, gradients.weight], [2.55, 0.524862, 2.571825])
    near(gradients.x, [1.224119, -0.116187, -1.456493, 0.820937])

    inv_std = np.full(1, 0.5, dtype)
    saved = run(running_inv_std=inv_std, blend=0.25)[1]
    near([inv_std, saved.inv_std], [0.503452, 0.526754])


SHAPES = [(1000, 1), (10, 3, 100), (5, 40, 2, 4)]


@pytest.mark.parametrize(("shape", "layout"), list(product(SHAPES, LAYOUTS)))
def test_an_offset_costs_no_accuracy(kernel, shape, layout):
    signs = np.resize(np.float32([-1, 1]), (shape[0], *shape[2:]))[:, None].repeat(shape[1], 1)
    y, saved = surekern.batch_norm(dense(10000 + signs, layout))
    near(saved.inv_std**-2 - 1e-5, 1)
    near(y * signs, 0.999995)


@pytest.mark.parametrize(("shape", "layout"), list(product(SHAPES, LAYOUTS)))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_channel_gives_the_bias(kernel, shape, layout, dtype):
    bias = np.linspace(-1, 2, shape[1], dtype=dtype)
    for value in 0, 0.1, -1e7, 1e10 / 3, 1e10:
        y, _ = surekern.batch_norm(dense(np.full(shape, value, dtype), layout), 3 + bias, bias)
        assert (np.moveaxis(y, 1, -1) == bias).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_outlier_costs_no_accuracy_wherever_it_is(layout, dtype):
    """Channel c has its outlier at position c, so some are among those that the shift is from."""
    x = np.random.default_rng(0).standard_normal((6, 600, 100)).astype(dtype)
    channels = np.arange(600)
    x[channels // 100, channels, channels % 100] = 1e6
    exact = x.astype(np.longdouble)
    mean, inv_std = exact.mean((0, 2)), (exact.var((0, 2)) + 1e-5) ** -0.5
    y, saved = surekern.batch_norm(dense(x, layout))
    rtol = 16 * np.finfo(dtype).eps
    np.testing.assert_allclose(saved.inv_std, inv_std, rtol)
    np.testing.assert_allclose(y, (exact - mean[:, None]) * inv_std[:, None], 4 * rtol)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_zeros_cost_no_accuracy(layout):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((16, 300, 500), np.float32) * (rng.random((16, 300, 500)) < 0.03)
    saved = surekern.batch_norm(dense(x, layout))[1]
    np.testing.assert_allclose(saved.mean, x.mean((0, 2), np.float64), rtol=0, atol=2e-8)


def test_a_very_long_channel():
    y, saved = surekern.batch_norm(np.ones((2**25, 2), np.float32))
    assert saved.mean.tolist() == [1, 1]
    assert not y.any()


@pytest.mark.parametrize("shape", [(2**22, 2), (2, 2, 2**21)])
def test_a_long_channel_whose_level_drifts(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x += np.linspace(1000, 1100, x.size, dtype=np.float32).reshape(shape)
    saved, axes = surekern.batch_norm(x)[1], (0, 2)[: len(shape) - 1]
    np.testing.assert_allclose(saved.mean, x.mean(axes, np.float64), 1e-9)
    np.testing.assert_allclose(saved.inv_std, (x.var(axes, np.float64) + 1e-5) ** -0.5, 1e-7)


@pytest.mark.parametrize("shape", [(10, 1), (1, 1, 10), (2, 1, 5)])
def test_masked_values_do_not_count(kernel, shape):
    x = np.float32([1, 2, 3, 4, 5, *[np.nan] * 5]).reshape(shape)
    mask, mean, var = ~np.isnan(x[:, 0]), np.zeros(1), np.ones(1)
    y, saved = surekern.batch_norm(x, running_mean=mean, running_var=var, mask=mask, residual=x)
    near([saved.mean, saved.inv_std**-2 - 1e-5, var], [3, 2, 1.15])
    gradients = surekern.batch_norm_backward(x, x, None, saved)
    for each in y, gradients.x, gradients.residual:
        assert not each.ravel()[5:].any()
    near([gradients.bias, gradients.weight], [15, 10 / np.sqrt(2 + 1e-5)])


def test_a_wholly_masked_batch_changes_nothing(kernel):
    x, mean, var = np.full((3, 2, 4), np.nan), np.ones(2), np.full(2, 4.0)
    y, saved = surekern.batch_norm(
        x, None, [1, 2], running_mean=mean, running_var=var, momentum=1, mask=np.zeros((3, 4), bool)
    )
    assert (mean.tolist(), var.tolist()) == ([1, 1], [4, 4])
    assert not any(each.any() for each in (y, *surekern.batch_norm_backward(x, x, None, saved)[:3]))


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize(("momentum", "blend"), [(0.1, 0), (1, 0), (0.1, 1)])
@pytest.mark.parametrize("spread", ["running_var", "running_inv_std"])
def test_an_overflowed_channel_keeps_its_running_values(kernel, bad, momentum, blend, spread):
    x, running = np.float32([[1, 1], [bad, 2], [3, 3], [4, 6]]), np.float32([[1, 1], [4, 4]])
    options = {"running_mean": running[0], spread: running[1], "activation": "relu"}
    y, _ = surekern.batch_norm(x, momentum=momentum, blend=blend, **options)
    assert running[:, 0].tolist() == [1, 4]
    assert np.isnan(y[:, 0]).all()
    assert np.isfinite(y[:, 1]).all()
    near(running[0, 1], 1 + 2 * momentum)


def test_a_term_of_weight_zero_is_never_computed(kernel):
    mean, var = np.full(1, np.nan), np.full(1, np.nan)
    y, _ = surekern.batch_norm(X, running_mean=mean, running_var=var, momentum=0.1)
    assert np.isfinite(y).all()
    surekern.batch_norm(X, running_mean=mean, running_var=var, momentum=1, blend=0.5)
    near([mean, var], [3, 14 / 3])

    x = np.where(X == 2, np.nan, X)
    y, saved = surekern.batch_norm(x, running_mean=mean, running_var=var, training=False)
    assert np.isnan(y).ravel().tolist() == [False, True, False, False]
    near(surekern.batch_norm_backward(DY, x, None, saved).x, DY.ravel() / np.sqrt(14 / 3 + 1e-5))


def test_backward_takes_a_callers_statistics_as_given(kernel):
    h = (X - 2) * -0.5
    for training in True, False:
        saved = surekern.BatchNormSaved([2], [-0.5], training=training)
        gradients = surekern.batch_norm_backward(DY, X, [3], saved)
        through_batch = (h * (DY * h).sum() + DY.sum()) / 4 if training else 0
        near(gradients.x, (3 * -0.5 * (DY - through_batch)).ravel())
        near([gradients.weight, gradients.bias], [(DY * h).sum(), 2])


def test_a_small_gradient_of_huge_values_does_not_underflow(kernel):
    x, dy = np.float32(X * 1e17), np.float32(DY * 1e-12)
    dx = surekern.batch_norm_backward(dy, x, [2], surekern.batch_norm(x)[1]).x
    near(dx * 1e29, [1.145405, -0.229081, -1.603567, 0.687243])


def by_reference(x, dy):
    with surekern.force_kernel("reference"):
        x, dy = x.astype(np.float64), dy.astype(np.float64)
        y, saved = surekern.batch_norm(x)
        return y, *surekern.batch_norm_backward(dy, x, None, saved)[:3]


@pytest.mark.parametrize(
    ("shape", "precision", "x_layout", "dy_layout"),
    [
        ((16, 3, 224, 224), "float16", "channels_last", "channels_last"),
        ((1, 65, 100, 100), "float32", "channels_last", "channels_last"),
        ((140000, 1), "float32", "channels_first", "channels_first"),
        ((2, 70000), "float64", "channels_first", "channels_first"),
        ((4, 6, 9, 11), "float32", "channels_last", "channels_first"),
        ((4, 6, 9, 11), "bfloat16", "channels_first", "channels_last"),
    ],
)
def test_awkward_inputs_agree_with_float64(shape, precision, x_layout, dy_layout):
    rng, dtype = np.random.default_rng(0), dtype_named(precision)
    x, dy = (dense(rng.random(shape).astype(dtype), layout) for layout in (x_layout, dy_layout))
    y, saved = surekern.batch_norm(x)
    results = y, *surekern.batch_norm_backward(dy, x, None, saved)[:3]
    assert y.strides == results[1].strides == x.strides
    assert [each.dtype for each in results] == [dtype] * 2 + [COMPUTED_IN[dtype]] * 2
    # The sizes of the terms that cancel in each result.
    root_count = np.sqrt(x.size / shape[1])
    terms = 1, saved.inv_std.max(), root_count, root_count
    for actual, expected, size in zip(results, by_reference(x, dy), terms, strict=True):
        rounding, ulp = np.finfo(COMPUTED_IN[dtype]).eps, float(np.spacing(actual.dtype.type(1)))
        assert_close(actual.astype(np.float64), expected, atol=8 * rounding * size, rtol=4 * ulp)


def guarded(x, dy=None, mask=None, blend=0.0, spread=4.0, inverse=False):
    """Hold both kernels to the reference on given values, between guard bands."""
    real, channels = COMPUTED_IN[x.dtype], x.shape[1]
    weight, bias, mean, spread = (np.full(channels, value, real) for value in (2, 0.5, 1, spread))
    order = "channels_first" if x.flags.c_contiguous else "channels_last"
    like_x, each = tensor(x.shape, x.dtype, order=order), tensor(channels, real)
    options, saved = (
        (mask, None, 0.1, blend, 1e-5, inverse, False, None),
        np.empty((ROWS, channels)),
    )
    reference.batch_norm(x, weight, bias, mean + 0, spread + 0, None, *options, out=(None, saved))
    forward = x, weight, bias, inout(mean), inout(spread), None, *options
    backward = like_x if dy is None else dy, x, weight, saved, mask, None, None, True, None
    for op, case in (
        ("batch_norm", Case(forward, out=(like_x, tensor(saved.shape, "float64")), fills=())),
        ("batch_norm_backward", Case(backward, out=(like_x, each, each, None), fills=())),
    ):
        check(op, [case], real)


def check(op, some_cases, real):
    options = {"precision": real, "deterministic": True, "isolate": False, "runs": 2}
    check_kernel(getattr(cpu, op), getattr(reference, op), some_cases, **options).raise_if_failed()


def test_the_known_values_between_guard_bands():
    x, dy = X.astype(np.float32), DY.astype(np.float32)
    outlier = np.random.default_rng(0).standard_normal((5000, 1), np.float32)
    outlier[0], padded = 1e6, np.float32([1, 2, 3, 4, 5, *[np.nan] * 5])
    guarded(x, dy)
    guarded(x, dy, blend=0.25)
    guarded(x, dy, blend=0.25, spread=0.5, inverse=True)
    guarded(np.resize(np.float32([9999, 10001]), (1000, 1)))
    guarded(np.float32([[1e10, 1], [1e10, 2], [1e10, 4]]))
    guarded(outlier)
    guarded(padded[:, None], mask=~np.isnan(padded))
    guarded(np.float32([[1, 1], [np.inf, 2], [3, 3], [4, 6]]))


@long
@pytest.mark.parametrize("shape", ["long", "images"])
def test_the_large_known_values_between_guard_bands(shape):
    if shape == "long":
        guarded(np.resize(np.float32([[1, 1], [1, 2]]), (2**25, 2)))
    else:
        x, dy = np.moveaxis(np.random.default_rng(0).random((2, 16, 224, 224, 3)), -1, 2)
        guarded(x.astype(np.float16), dy.astype(np.float16))


@long
@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_backward"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", cases.MOMENTA_AND_BLENDS)
def test_every_listed_shape_with_every_option(op, layout, options):
    dtype, words = np.dtype(np.float32), f"{options} lean"
    check(op, [cases.case_for(op, s, words, dtype, layout, 0) for s in cases.LISTED_SHAPES], dtype)


@long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_two_to_the_31_elements(layout):
    """It takes 9 GiB. Every sample is the same but the last, so a small batch gives the answer."""
    samples, rng = 2**13 + 2, np.random.default_rng(0)
    distinct = dense((rng.standard_normal((2, 4, 2**16)) + 3).astype(np.float16), layout)
    distinct[1] *= 20
    x = np.empty_like(distinct, shape=(samples, *distinct.shape[1:]))
    x[:-1], x[-1] = distinct
    assert x[:-1].size > 2**31
    exact, shares = distinct.astype(np.float64), np.reshape([samples - 1, 1], (2, 1, 1)) / samples

    def mean(values):
        return (shares * values).mean(2, keepdims=True).sum(0)

    def assert_right(actual, expected, atol):
        assert_close(actual[[0, -1]].astype(np.float64), expected, atol=atol, rtol=1e-3)
        bits = actual.view(np.uint16)
        assert all((sample == bits[0]).all() for sample in bits[:-1])

    inv_std = (mean((exact - mean(exact)) ** 2) + 1e-5) ** -0.5
    h = (exact - mean(exact)) * inv_std
    y, saved = surekern.batch_norm(x)
    np.testing.assert_allclose(saved.inv_std, inv_std.ravel(), 4 * np.finfo(np.float32).eps)
    assert_right(y, h, 1e-6)

    del y
    x_as_dy = surekern.batch_norm_backward(x, x, None, surekern.BatchNormSaved([1] * 4, [0.1] * 4))
    h = (exact - 1) * 0.1
    np.testing.assert_allclose(x_as_dy.weight, mean(exact * h).ravel() * samples * 2**16, 1e-6)
    assert_right(x_as_dy.x, 0.1 * (exact - mean(exact) - h * mean(exact * h)), 1e-6)


@pytest.mark.parametrize("samples", [0, 3])
def test_gradients_over_no_values_are_zero_whatever_the_running_values(samples):
    x, mask, nan = np.ones((samples, 2)), np.zeros(samples, bool), np.full(2, np.nan)
    saved = surekern.batch_norm(x, running_mean=nan, running_var=nan, training=False, mask=mask)[1]
    assert not any(each.any() for each in surekern.batch_norm_backward(x, x, None, saved)[:3])
