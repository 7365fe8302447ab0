import pickle
import tracemalloc

import numpy as np
import pytest

import surekern
from surekern import BatchNormSaved, batch_norm, batch_norm_backward, fold_batch_norm
from surekern.core.arrays import dense
from surekern.core.numbers import dtype_named
from surekern.core.recycling import release_memory

LAYOUTS = ["channels_first", "channels_last"]
X = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
X.flags.writeable = False
ONE = np.arange(20).reshape(4, 5) == 7
FROZEN = np.broadcast_to(np.float32(1), 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, "x must have shape"),
        ({"x": X.reshape(4, 3, 5, 1, 1, 1)}, ValueError, "rank 2 to 5"),
        ({"x": X.astype(int)}, TypeError, "x must be one of"),
        ({"x": X[:1, :, :1]}, ValueError, "more than 1 value per channel"),
        ({"mask": ONE}, ValueError, "a mask that leaves 1"),
        ({"mask": ONE.T}, ValueError, "mask must have"),
        ({"mask": ONE * -1e9}, ValueError, "only 0 and 1"),
        ({"mask": ONE.astype(str)}, TypeError, "mask must be bool"),
        ({"weight": np.ones(4)}, ValueError, r"weight must have shape \(3,\)"),
        ({"bias": np.ones(3, int)}, TypeError, "bias must be one of"),
        ({"spatial": False}, ValueError, r"running_mean must have shape \(3, 5\)"),
        ({"running_var": None}, ValueError, "must come with"),
        ({"running_inv_std": np.ones(3)}, ValueError, "not both"),
        ({"running_var": [1.0] * 3}, TypeError, "running_var must be a plain NumPy array"),
        ({"running_var": FROZEN}, ValueError, "running_var is read-only"),
        ({"running_var": np.ones(3, int)}, TypeError, "running_var must be one of"),
        ({"running_mean": None, "running_var": None, "training": False}, ValueError, "inference"),
        ({"running_mean": None, "running_var": None, "blend": 0.5}, ValueError, "blend needs"),
        ({"momentum": 1.5}, ValueError, "momentum must be from 0 to 1"),
        ({"momentum": None}, TypeError, "momentum must be a number"),
        ({"blend": np.nan}, ValueError, "blend must be from 0 to 1"),
        ({"eps": -1e-5}, ValueError, "eps must be"),
        ({"eps": np.inf}, ValueError, "eps must be"),
        ({"activation": "gelu"}, ValueError, "activation must be"),
        ({"residual": X[:2]}, ValueError, "residual must have x's shape"),
        ({"residual": X.astype(float)}, TypeError, "residual must have x's type"),
        ({"out": X.copy()[:2]}, ValueError, "out must have shape"),
        ({"out": X.astype(float)}, TypeError, "out must have x's type"),
        ({"out": X}, ValueError, "out is read-only"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(changes, error, message):
    mean, var, out = np.zeros(3, np.float32), np.ones(3, np.float32), np.zeros_like(X)
    with pytest.raises(error, match=message):
        batch_norm(**{"x": X, "running_mean": mean, "running_var": var, "out": out} | changes)
    assert not any(each.any() for each in (mean, var - 1, out))


def test_a_running_array_may_not_be_another_argument():
    both = np.ones(4, np.float32)
    with pytest.raises(
        ValueError, match="running_var is updated in place, but shares memory with weight"
    ):
        batch_norm(X, both[:3], running_mean=np.zeros(3), running_var=both[1:])
    with pytest.raises(ValueError, match="shares memory with running_mean"):
        batch_norm(X[:, :1].repeat(4, 1), running_mean=both, running_var=both)
    batch_norm(X, FROZEN, running_mean=FROZEN, running_var=FROZEN, training=False)


def test_bad_arguments_to_backward():
    saved = batch_norm(X)[1]
    for arguments, error, message in [
        ((X[:2], X, None, saved), ValueError, "dy must have x's shape"),
        ((X.astype(float), X, None, saved), TypeError, "dy must have x's type"),
        ((X[:2], X[:2], None, saved), ValueError, "the forward pass's shape"),
        ((X, X, np.ones(2), saved), ValueError, "weight must have shape"),
        ((X, X, None, (saved.mean, saved.inv_std)), TypeError, "saved must be"),
        ((X, X, None, BatchNormSaved([0, 0], [1, 1])), ValueError, "saved.mean must have shape"),
        ((X, X, None, BatchNormSaved([0] * 3, [1] * 3, mask=[1])), ValueError, "mask must have"),
    ]:
        with pytest.raises(error, match=message):
            batch_norm_backward(*arguments)
    with pytest.raises(ValueError, match="add_to is read-only"):
        batch_norm_backward(X, X, None, saved, add_to=X)
    with pytest.raises(ValueError, match="inv_std must have shape"):
        BatchNormSaved([0, 0], [1])


def test_bad_arguments_to_folding():
    running = {"running_mean": np.zeros(3), "running_var": np.ones(3)}
    with pytest.raises(ValueError, match=r"running_var must have shape \(4,\)"):
        fold_batch_norm(X, **running)
    with pytest.raises(ValueError, match="axis must be"):
        fold_batch_norm(X, axis=3, **running)
    half = dtype_named("bfloat16")
    assert [each.dtype for each in fold_batch_norm(X.astype(half), axis=1, **running)] == [half] * 2


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ">f4"])
def test_running_arrays_of_any_type_and_strides_are_updated(dtype):
    running = np.ones((3, 2), dtype)
    batch_norm(X, running_mean=running[:, 0], running_var=running[:, 1], momentum=1)
    np.testing.assert_allclose(running.T, [X.mean((0, 2)), X.var((0, 2), ddof=1)], 1e-3)


def test_running_values_that_are_kept_or_would_not_fit_stay_as_they_are():
    x = X * np.float32([[1], [1000], [np.inf]])
    mean, var = np.full(3, 0.1), np.ones(3, np.float16)
    with pytest.warns(RuntimeWarning, match="keep them in float32"):
        batch_norm(x, running_mean=mean, running_var=var, momentum=1)
    assert (mean[1:].tolist(), var[1:].tolist()) == ([0.1, 0.1], [1, 1])
    assert mean[0] == pytest.approx(X[:, 0].mean())


@pytest.mark.parametrize("kernel", ["cpu", "reference"])
def test_float64_running_arrays_keep_their_precision(kernel):
    x, mean, var = 1e5 + X / 100, np.full(3, 1e5 + 0.003), np.full(3, 1e-4)
    with surekern.force_kernel(kernel):
        y, _ = batch_norm(x, running_mean=mean, running_var=var, training=False)
        np.testing.assert_allclose(y, (x - mean[0]) / np.sqrt(1.1e-4), atol=1e-6)
        expected = mean + 1e-4 * (x.mean((0, 2), np.float64) - mean)
        batch_norm(x, running_mean=mean, running_var=var, momentum=1e-4)
    np.testing.assert_allclose(mean, expected, 1e-15)


def test_backward_refuses_what_has_been_overwritten():
    x = X.copy()
    saved = batch_norm(x, out=x[:])[1]
    with pytest.raises(ValueError, match="x was overwritten"):
        batch_norm_backward(X, x, None, saved)
    batch_norm_backward(X, X, None, saved)

    y, saved = batch_norm(dense(X, "channels_last"), activation="relu")
    batch_norm_backward(X, X, None, pickle.loads(pickle.dumps(saved)))
    y -= 1
    with pytest.raises(ValueError, match="y has changed"):
        batch_norm_backward(X, X, None, saved)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((8, 16, 8, 8), np.float32), ((3, 5, 27, 23), np.float16), ((5, 3, 81, 83), np.float64)],
)
def test_backward_detects_any_change_to_the_relu_output(shape, dtype, layout):
    rng = np.random.default_rng(0)
    x = dense(rng.standard_normal(shape).astype(dtype), layout)
    y, saved = batch_norm(x, activation="relu")
    original = y.copy()
    indices = [(0, 0, slice(1, 4)), (-1, -1, -1, -1), *map(tuple, rng.integers(0, shape, (20, 4)))]
    changes = [(index, original[index] - 1) for index in indices]
    for index, values in *changes, (..., original[::-1]), (..., -original):
        y[index] = values
        with pytest.raises(ValueError, match="y has changed"):
            batch_norm_backward(x, x, None, saved)
        y[...] = original
    batch_norm_backward(x, x, None, saved)


def test_other_strides_and_byte_orders_give_the_same_result():
    expected = batch_norm(X)[0]
    spaced = np.repeat(X, 2, 2)[:, :, ::2]
    for x in spaced, np.asfortranarray(X), X.astype(">f4"), X[::-1].copy()[::-1]:
        np.testing.assert_allclose(batch_norm(x)[0], expected, atol=1e-6)
    assert batch_norm(X.tolist())[0].dtype == np.float64


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 3, 5), (9, 35, 101)])
@pytest.mark.parametrize("spatial", [True, False])
def test_outputs_may_overlap_inputs(layout, shape, spatial):
    x, other = (dense(a, layout) for a in np.random.default_rng(0).random((2, *shape), np.float32))
    expected, saved = batch_norm(x, residual=other, spatial=spatial)
    for place in 0, 1:
        arrays = x.copy("K"), other.copy("K")
        y, _ = batch_norm(arrays[0], residual=arrays[1], spatial=spatial, out=arrays[place][:])
        assert (arrays[place] == expected).all()
    memory = dense(np.concatenate([x, x[:1]]), layout)
    for out in memory[1:], np.empty((*shape, 2), np.float32)[..., 0]:
        memory[:-1] = x
        y, _ = batch_norm(memory[:-1], residual=other, spatial=spatial, out=out)
        assert y is out
        assert (out == expected).all()

    total, dy = batch_norm_backward(other, x, None, saved).x + other, other.copy("K")
    assert batch_norm_backward(dy, x, None, saved, add_to=dy).x is dy
    assert (dy == total).all()


@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4), (2, 0, 4), (2, 3, 0)])
@pytest.mark.parametrize("spatial", [True, False])
def test_empty_batches(shape, spatial):
    x, each = np.ones(shape, np.float32), shape[1:2] if spatial else shape[1:]
    mean, var = np.ones(each), np.ones(each)
    y, saved = batch_norm(x, running_mean=mean, running_var=var, spatial=spatial)
    gradients = batch_norm_backward(y, x, None, saved)
    assert (y.shape, gradients.x.shape, gradients.weight.shape) == (shape, shape, each)
    assert not any(each.any() for each in (*gradients[1:3], mean - 1, var - 1))


@pytest.mark.parametrize("spatial", [True, False])
def test_saved_stands_alone(spatial):
    """It survives pickling and a change to the mask, and a caller can build its like."""
    mask = np.arange(20).reshape(4, 5) % 7 > 0
    saved = batch_norm(X, mask=mask, spatial=spatial)[1]
    built = BatchNormSaved(saved.mean, saved.inv_std, mask=mask)
    expected = batch_norm_backward(X**2, X, None, saved)
    assert expected.residual is None
    assert b"surekern.ops" not in pickle.dumps(saved)
    mask[:] = True
    for twin in saved, pickle.loads(pickle.dumps(saved)), built:
        assert (batch_norm_backward(X**2, X, None, twin).x == expected.x).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_neither_layout_is_copied(layout):
    x = dense(np.random.default_rng(0).random((16, 32, 40, 40), np.float32), layout)
    saved = batch_norm(x)[1]
    for call in lambda: batch_norm(x), lambda: batch_norm_backward(x, x, None, saved):
        call()
        release_memory()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert x.nbytes <= peak < 1.05 * x.nbytes
    assert surekern.which_kernel("batch_norm", x).layout == layout
