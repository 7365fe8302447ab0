import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import surekern
from surekern.core.choices import choices
from surekern.core.numbers import PRECISIONS, dtype_named


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = [
    np.array,
    channels_last,
    read_only,
    np.asfortranarray,
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: a[::-1].copy()[::-1],
    lambda a: a.astype(a.dtype.newbyteorder()) if a.dtype.kind == "f" else a,
]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_right_values(precision, target):
    scale, x = (np.array(a).astype(dtype_named(precision)) for a in ([[2, -1]], [[[1, 2], [3, 4]]]))
    with surekern.force_kernel(target):
        y, gradients = (
            surekern.axpy(scale, x, np.ones_like(x)),
            surekern.axpy_backward(np.ones_like(x), scale, x),
        )
    assert y.dtype == gradients.scale.dtype == gradients.x.dtype == x.dtype
    assert y.tolist() == [[[3, 5], [-2, -3]]]
    assert gradients.scale.tolist() == [[3, 7]]
    assert gradients.x.tolist() == [[[2, 2], [-1, -1]]]


@given(
    shape=array_shapes(min_dims=3, max_dims=5, min_side=0, max_side=5),
    forms=st.tuples(*[st.sampled_from(FORMS)] * 3),
    out_form=st.sampled_from([form for form in FORMS if form is not read_only]),
    keep_axes=st.booleans(),
)
def test_any_form_of_array(shape, forms, out_form, keep_axes):
    rng, axes = np.random.default_rng(0), tuple(range(2, len(shape)))
    scale, x, other = (
        rng.integers(-9, 9, size).astype(np.float32) for size in (shape[:2], shape, shape)
    )
    spread = np.expand_dims(scale, axes)
    s, a, b = (
        form(array)
        for form, array in zip(forms, (spread if keep_axes else scale, x, other), strict=True)
    )
    np.testing.assert_array_equal(surekern.axpy(s, a, b), spread * x + other, strict=True)
    out = out_form(np.empty_like(x))
    assert surekern.axpy(s, a, b, out=out) is out
    np.testing.assert_array_equal(out, spread * x + other)
    gradients = surekern.axpy_backward(b, s, a)
    np.testing.assert_array_equal(gradients.x, spread * other, strict=True)
    np.testing.assert_array_equal(
        gradients.scale, (other * x).sum(axes, keepdims=keep_axes), strict=True
    )


@pytest.mark.parametrize("form", [np.array, channels_last])
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (4, 32, 100, 100)])
def test_layout_is_kept_and_nothing_is_copied(form, shape):
    x, scale = form(np.ones(shape, np.float32)), np.full(shape[:2], 2, np.float32)
    bias = x.copy("K")
    assert (
        surekern.axpy(scale, x, bias).strides
        == surekern.axpy_backward(bias, scale, x).x.strides
        == x.strides
    )
    tracemalloc.start()
    surekern.axpy(scale, x, bias, out=x)
    surekern.axpy(scale, x, bias, out=bias[:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000
    assert (x == 3).all()
    assert (bias == 7).all()


@pytest.mark.parametrize("shift", [-7, -1, 1, 7])
def test_out_may_overlap_any_input(shift):
    memory = np.arange(400, dtype=np.float32)
    x, out = (memory[start : start + 300].reshape(2, 3, 50) for start in (20, 20 + shift))
    scale = memory[100:106].reshape(2, 3)
    expected = scale[..., None] * x + x
    np.testing.assert_array_equal(surekern.axpy(scale, x, x, out=out), expected)


@pytest.fixture
def streaming(monkeypatch):
    from surekern.ops.axpy import cpu

    def forget():
        for remembered in cpu._forward_for, cpu._backward_for:
            remembered.cache_clear()
        choices.clear()

    monkeypatch.setattr(cpu, "STREAM_FROM_BYTES", 0)
    forget()
    yield
    forget()


@pytest.mark.usefixtures("streaming")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", [np.array, channels_last])
def test_streamed_stores_at_any_alignment(threads, precision, form):
    threads(3)
    dtype, rng = dtype_named(precision), np.random.default_rng(0)
    (backward,) = surekern.kernels("axpy_backward", target="cpu", precision=precision)[:1]
    for shape in (3, 48, 37), (3, 37, 48), (2, 1040, 3), (2, 2051, 3), (2, 3, 2051), (37, 61, 1):
        x, scale = (
            form(rng.integers(-1, 2, shape).astype(dtype)),
            rng.integers(-9, 9, shape[:2]).astype(dtype),
        )
        memory, d_scale = np.zeros(x.nbytes + 64, np.uint8), np.empty_like(scale)
        for offset in range(0, 64, 2):
            memory.fill(0)
            out = np.ndarray(shape, dtype, memory, offset, x.strides)
            assert (surekern.axpy(scale, x, x, out=out) == scale[..., None] * x + x).all()
            backward(x, scale, x, out=(d_scale, out))
            assert (out == scale[..., None] * x).all()
            assert (d_scale == (x != 0).sum(2).astype(dtype)).all()


def test_nan_stays_in_its_channel():
    x, scale = np.ones((1, 5, 3), np.float32), np.array([[1, np.nan, 1, np.inf, 1]], np.float32)
    for form in np.array, channels_last:
        assert np.isfinite(surekern.axpy(scale, form(x), x))[0, :, 0].tolist() == [1, 0, 1, 0, 1]
        gradients = surekern.axpy_backward(x * scale[..., None], x[..., 0], form(x))
        np.testing.assert_array_equal(gradients.scale, 3 * scale)


@pytest.mark.parametrize("form", [np.array, channels_last])
def test_long_sums_keep_their_precision(form):
    x = form(np.full((1, 2, 1 << 23), 1.1, np.float32))
    np.testing.assert_allclose(
        surekern.axpy_backward(x, x[..., 0], x).scale, float(x[0, 0, 0]) ** 2 * (1 << 23), rtol=4e-6
    )


X = np.ones((2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0]}, ValueError, "x must have shape"),
        ({"x": X[..., None, None, None]}, ValueError, "rank 3 to 5"),
        ({"x": X.astype(int)}, TypeError, "x must be one of"),
        ({"scale": X[0, :, 0]}, ValueError, "scale must have shape"),
        ({"scale": X[..., :2]}, ValueError, "scale must have shape"),
        ({"scale": np.ones((2, 3))}, TypeError, "scale must have x's type"),
        ({"bias": X[:1]}, ValueError, "bias must have x's shape"),
        ({"bias": X.astype(np.float16)}, TypeError, "bias must have x's type"),
        ({"bias": None}, TypeError, "bias"),
        ({"out": read_only(X)}, ValueError, "out is read-only"),
        ({"out": X[:1]}, ValueError, "out must have shape"),
        ({"out": X.astype(float)}, TypeError, "out must have x's type"),
        ({"out": X.tolist()}, TypeError, "out must be a plain NumPy array"),
        (
            {"out": np.lib.stride_tricks.as_strided(X, strides=(4, 4, 4))},
            ValueError,
            "out has elements",
        ),
    ],
)
def test_bad_input_changes_nothing(arguments, error, message):
    out = np.zeros_like(X)
    with pytest.raises(error, match=message):
        surekern.axpy(**{"scale": X[..., 0], "x": X, "bias": X, "out": out} | arguments)
    assert not out.any()
    assert (X == 1).all()
