import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import surekern
from surekern.core.arrays import dense
from surekern.core.numbers import PRECISIONS, dtype_named
from surekern.ops.batch_norm.cpu import planning
from surekern.testing import check_gradient, tensor

LAYOUTS = ["channels_first", "channels_last"]


def by_formula(x, weight, bias, mean, var, residual, mask, spatial, momentum, blend, relu):
    """Return y and the new running values. It is complex-differentiable, and shares no code."""
    axes = (0, *range(2, x.ndim)) if spatial else 0
    on = np.broadcast_to(True if mask is None else mask[:, None], x.shape)
    m = on.sum(axes, keepdims=True)
    weight, bias, mean, var = (each.reshape(m.shape) for each in (weight, bias, mean, var))
    mu = (on * x).sum(axes, keepdims=True) / m
    v = (on * (x - mu) ** 2).sum(axes, keepdims=True) / m
    mean, var = mean + momentum * (mu - mean), var + momentum * (v * m / (m - 1) - var)
    inv_std = blend * (var + 1e-5) ** -0.5 + (1 - blend) * (v + 1e-5) ** -0.5
    y = weight * (x - blend * mean - (1 - blend) * mu) * inv_std + bias + residual
    return y * on * (y.real > 0 if relu else 1), mean.ravel(), var.ravel()


@settings(max_examples=150)
@given(
    samples=st.integers(3, 20),
    channels=st.sampled_from([1, 2, 3, 8, 17, 40]),
    plane=st.sampled_from([(), (1,), (5,), (7, 7), (2, 3, 4), (131,)]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    flags=st.tuples(*[st.booleans()] * 4),
    factors=st.sampled_from([(0.1, 0), (1, 0), (0.1, 0.25), (0.3, 1), (0, 1), (0, 0.5)]),
)
def test_every_mix_of_options_follows_the_formula(
    samples, channels, plane, layouts, flags, factors
):
    (spatial, masked, relu, adding), shape = flags, (samples, channels, *plane)
    rng, each = np.random.default_rng(shape), shape[1:2] if spatial else shape[1:]
    x, residual, dy, start = (dense(rng.standard_normal(shape), layouts[i % 2]) for i in range(4))
    weight, bias, mean, var = rng.uniform(0.5, 2, (4, *each))
    mask = rng.random((samples, *plane)) < 0.6 if masked else None
    if masked:
        mask[:3] = True
    inputs, options = (
        [x, weight, bias, mean + 0, var + 0, residual],
        (mask, spatial, *factors, relu),
    )
    expected = by_formula(*inputs, *options)

    padded = np.where(mask[:, None], x, np.nan) if masked else x
    y, saved = surekern.batch_norm(
        dense(padded, layouts[0]), weight, bias, running_mean=mean, running_var=var, mask=mask,
        momentum=factors[0], blend=factors[1], spatial=spatial, residual=residual,
        activation="relu" if relu else None,
    )  # fmt: skip
    for actual, right in zip((y, mean.ravel(), var.ravel()), expected, strict=True):
        np.testing.assert_allclose(actual, right, 1e-11, 1e-11)

    add_to = start.copy("K") if adding else None
    found = surekern.batch_norm_backward(
        dy, dense(padded, layouts[adding]), weight, saved, add_to=add_to
    )
    assert found.x is add_to or not adding
    for place, gradient in zip((0, 1, 2, 5), (found.x - start * adding, *found[1:]), strict=True):
        direction, moved = rng.standard_normal(gradient.shape), inputs.copy()
        moved[place] = inputs[place] + 1e-20j * direction
        slope = (dy * by_formula(*moved, *options)[0]).sum().imag * 1e20
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-9, abs=1e-8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spread", ["running_var", "running_inv_std"])
@pytest.mark.parametrize("blend", [0, 0.25, 1])
@pytest.mark.parametrize("extras", ["", "mask", "relu", "mask relu"])
@pytest.mark.slow
def test_the_gradient_passes_its_check(dtype, spread, blend, extras):
    def run(x, weight, bias, residual):
        mask = np.arange(x[:, 0].size).reshape(x[:, 0].shape) % 3 > 0
        return surekern.batch_norm(
            x, weight, bias, running_mean=np.ones_like(bias), **{spread: np.full_like(bias, 0.8)},
            momentum=0.3, blend=blend, mask=mask if "mask" in extras else None, residual=residual,
            activation="relu" if "relu" in extras else None,
        )  # fmt: skip

    def backward(dy, x, weight, *rest):
        return tuple(surekern.batch_norm_backward(dy, x, weight, run(x, weight, *rest)[1]))

    arrays = [tensor((4, 3, 101), dtype), tensor((5, 6, 3, 2), dtype, order="channels_last")]
    cases = [(x, *[tensor(x.shape[1], dtype)] * 2, x) for x in arrays]
    report = check_gradient(lambda *a: run(*a)[0], backward, cases, isolate=False)
    report.raise_if_failed()


def everything(x, mask):
    rng, channels = np.random.default_rng(1), x.shape[1]
    weight, bias, mean, var = rng.uniform(0.5, 2, (4, channels)).astype(np.float32)
    y, saved = surekern.batch_norm(
        x, weight, bias, running_mean=mean, running_var=var, blend=0.25, mask=mask,
        residual=x[::-1], activation="relu",
    )  # fmt: skip
    gradients = surekern.batch_norm_backward(x[:, ::-1], x, weight, saved)
    frozen = surekern.batch_norm(x, running_mean=mean, running_var=var, training=False, mask=mask)
    return [
        each.tobytes() for each in (y, mean, var, saved.mean, saved.inv_std, *gradients, frozen[0])
    ]


SPLIT_SHAPES = [(9, 70, 517), (3, 2, 40001), (40, 900, 7), (5000, 37), (1200, 2100), (7, 16, 48)]


@pytest.mark.parametrize("shape", SPLIT_SHAPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.slow
def test_bits_depend_on_neither_threads_nor_streaming(threads, monkeypatch, shape, layout, masked):
    rng = np.random.default_rng(0)
    # Heavy tails make some blocks take their second try.
    x = dense(rng.standard_cauchy(shape).astype(np.float32), layout)
    mask = rng.random(x[:, 0].shape) < 0.8 if masked else None
    threads(1)
    expected = everything(x, mask)
    for count in 2, 3, 7:
        threads(count)
        assert everything(x, mask) == expected
    for size in "_TRAINING_STREAMS_FROM", "_INFERENCE_STREAMS_FROM", "_FETCHES_FROM":
        monkeypatch.setattr(planning, size, 0)
    planning.plan_for.cache_clear()
    try:
        assert everything(x, mask) == expected
    finally:
        planning.plan_for.cache_clear()


STREAMED = f"""
import numpy as np, surekern
from surekern.core.arrays import dense
from surekern.ops.batch_norm.cpu import planning
planning._TRAINING_STREAMS_FROM = 0
for shape in {SPLIT_SHAPES} + [(20, 529), (3, 599, 2)]:
    for layout in {LAYOUTS}:
        x = dense(np.ones(shape, np.float32), layout)
        y, saved = surekern.batch_norm(x)
        print(y.any() or surekern.batch_norm_backward(x, x, None, saved).x.any())
"""


def test_streamed_tiles_stay_within_their_spans(python):
    assert set(python("-c", STREAMED, SUREKERN_CHECK_BOUNDS=1).split()) == {"False"}


@pytest.mark.parametrize("shape", [*SPLIT_SHAPES, (7, 501, 1003), (33, 250, 197)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_of_many_tiles_follow_the_formula(shape, layout):
    rng = np.random.default_rng(0)
    x, per_channel = dense(rng.standard_cauchy(shape), layout), rng.uniform(0.5, 2, (4, shape[1]))
    expected = by_formula(x, *per_channel, 0, None, True, 0.1, 0, False)[0]
    np.testing.assert_allclose(surekern.batch_norm(x, *per_channel[:2])[0], expected, 1e-10, 1e-10)


@pytest.mark.parametrize("spread", ["running_var", "running_inv_std"])
@pytest.mark.parametrize("affine", [False, True])
def test_a_folded_layer_equals_the_two_layers(spread, affine):
    rng = np.random.default_rng(0)
    layer_bias, weight, bias, mean, values = rng.uniform(0.5, 2, (5, 6))
    layer_bias, *parameters = (layer_bias, weight, bias) if affine else (None, None, None)
    running = {"running_mean": mean, spread: values, "eps": 0.01}
    images = np.lib.stride_tricks.sliding_window_view(
        rng.standard_normal((2, 4, 9, 9)), (3, 3), (2, 3)
    )
    for x, formula, shape, axis in (
        (rng.standard_normal((5, 4)), "nk,ok->no", (6, 4), 0),
        (rng.standard_normal((5, 4)), "nk,ko->no", (4, 6), -1),
        (images, "nkhwij,okij->nohw", (6, 4, 3, 3), 0),
    ):

        def layer(w, b, x=x, formula=formula):
            return np.moveaxis(
                np.moveaxis(np.einsum(formula, x, w), 1, -1) + (0 if b is None else b), -1, 1
            )

        w = rng.standard_normal(shape)
        two = surekern.batch_norm(layer(w, layer_bias), *parameters, training=False, **running)[0]
        one = layer(*surekern.fold_batch_norm(w, layer_bias, *parameters, axis=axis, **running))
        np.testing.assert_allclose(one, two, 1e-12, 1e-12)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "shape", [(37,), (1, 1), (5, 67), (67, 5), (3, 1, 19), (9, 10, 3, 3), (4, 0)]
)
def test_folded_weights_are_rounded_once_in_any_order_of_memory(precision, shape, threads):
    threads(3)
    rng, dtype = np.random.default_rng(0), dtype_named(precision)
    w = rng.standard_normal(shape).astype(dtype)
    second_last = np.moveaxis(np.moveaxis(w, w.ndim // 2, -1).copy(), -1, w.ndim // 2)
    for axis in range(w.ndim):
        scale = rng.standard_normal(shape[axis], np.float32)
        exact = np.moveaxis(np.moveaxis(w, axis, -1).astype(float) * scale, -1, axis)
        for stored in w, np.asfortranarray(w), second_last, np.repeat(w[::-1], 2, 0)[::-2]:
            running = {"running_mean": 0 * scale, "running_inv_std": scale}
            folded, _ = surekern.fold_batch_norm(stored, axis=axis, **running)
            assert folded.dtype == dtype
            assert (stored == w).all()
            error = np.abs(folded.astype(float) - exact)
            assert (error <= 0.501 * np.spacing(np.abs(folded)).astype(float)).all()


@pytest.mark.parametrize(("weight", "scale"), [(1e-10, 1e45), (1e30, 1e-45)])
def test_folding_by_a_scale_that_float32_cannot_hold(weight, scale):
    running = {"running_mean": [0.0], "running_inv_std": [scale]}
    folded, _ = surekern.fold_batch_norm(np.float32([[weight, 0]]), **running)
    np.testing.assert_allclose(folded, np.float32([[weight * scale, 0]]), 2e-7, strict=True)


def test_the_cases_of_onnx():
    onnx = pytest.importorskip("onnx")
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import batch_normalization  # noqa: F401

    cases = [
        c for c in node._NodeTestCases if c.model.graph.node[0].op_type == "BatchNormalization"
    ]
    assert len(cases) >= 4
    for case in cases:
        given = {
            a.name: onnx.helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute
        }
        (((x, weight, bias, mean, var), expected),) = case.data_sets
        training, kept = bool(given.get("training_mode")), given.get("momentum", 0.9)
        new_mean, new_var, m = mean.copy(), var.copy(), x[:, 0].size
        y, _ = surekern.batch_norm(
            x, weight, bias, running_mean=new_mean, running_var=new_var, training=training,
            momentum=1 - kept, eps=given.get("epsilon", 1e-5),
        )  # fmt: skip
        # ONNX tracks the biased variance.
        biased = kept * var + (new_var - kept * var) * (m - 1) / m
        for actual, right in zip((y, new_mean, biased), expected, strict=False):
            np.testing.assert_allclose(actual, right, 1e-5, 1e-5)
