import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.layer_kinds import KINDS, assert_same, draw, operands

import surekern

each_kind = pytest.mark.parametrize("kind", KINDS)


def in_each_layout(weights):
    yield weights, {}
    yield weights.T.copy(), {"layout": "in_out"}
    yield surekern.interleave(weights), {"layout": "interleaved", "out_features": len(weights)}


@each_kind
@pytest.mark.parametrize(
    ("n", "inputs", "batches"),
    [
        (10, (1,), [(), (3,)]),
        (10, (1, 1, 1), [(3,)]),
        (271, (7, 5, 9), [(), (3,), (2, 3), (0,)]),
        (529, (201,), [(), (3,)]),
        (989, (3127,), [(), (2,)]),
        (5, (0,), [(2,)]),
        (0, (5,), [(2,)]),
    ],
)
def test_shapes_in_each_layout(kind, n, inputs, batches):
    k = int(np.prod(inputs))
    make, weights, bias, _ = operands(kind, k, n)
    with surekern.force_kernel("reference"):
        reference = make(weights, bias)
    layers = [make(each, bias, **options) for each, options in in_each_layout(weights)]
    for batch in batches:
        x = operands(kind, k, 1, *batch)[-1]
        expected, shaped = reference(x), x.reshape(batch + inputs)
        for layer in layers:
            assert layer.output_shape(shaped.shape, len(inputs)) == (*batch, n)
            assert_same(layer(shaped, input_axes=len(inputs)), expected)


@pytest.mark.parametrize("rows", [2, 40])
def test_unpacked_weights_and_gradients_in_each_layout(rows):
    x, weights, bias, dy = (draw("float32", s) for s in ((rows, 5, 9), (21, 45), 21, (rows, 21)))
    flat = x.reshape(rows, 45)
    for (given_, options), (expected, _) in zip(
        in_each_layout(weights), in_each_layout(dy.T @ flat), strict=True
    ):
        y = surekern.fully_connected(x, given_, bias, input_axes=2, **options)
        assert_same(y, flat @ weights.T + bias)
        gradients = surekern.fully_connected_backward(dy, x, given_, input_axes=2, **options)
        assert_same(gradients.x, (dy @ weights).reshape(x.shape))
        assert_same(gradients.weights, expected)
        assert_same(gradients.bias, dy.sum(0))


@pytest.mark.parametrize("kind", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (70, 1, 75), (70, 140, 1), (1, 1100, 131), (3, 700, 13), (30, 9, 300), (2, 0, 3)],
)
def test_thin_and_deep_products_in_each_layout_and_order(kind, m, k, n, threads):
    threads(2)
    x, weights, dy = (draw(kind, shape) for shape in ((m, k), (n, k), (m, n)))
    for stored, options in in_each_layout(weights):
        with surekern.force_kernel("reference"):
            y = surekern.fully_connected(x, stored, **options)
            gradients = surekern.fully_connected_backward(dy, x, stored, **options)
        for given_ in stored, np.asfortranarray(stored):
            assert_same(surekern.fully_connected(x, given_, **options), y)
            found = surekern.fully_connected_backward(dy, x, given_, **options)
            for each, expected in zip(found, gradients, strict=True):
                assert_same(each, expected)


def test_no_layout_of_unpacked_weights_is_copied():
    x, weights = draw("float32", (2, 600)), draw("float32", (900, 600))
    for stored, options in in_each_layout(weights):
        surekern.fully_connected(x, stored, **options)
        tracemalloc.start()
        surekern.fully_connected(x, stored, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < weights.nbytes / 100


@settings(max_examples=60)
@given(st.sampled_from(list(KINDS)), st.integers(0, 70), st.integers(0, 300), st.integers(0, 150))
def test_any_size_agrees_with_the_reference(kind, m, k, n):
    make, weights, bias, x = operands(kind, k, n, m)
    with surekern.force_kernel("reference"):
        expected = make(weights, bias)(x)
    assert_same(make(weights, bias)(x), expected)


@each_kind
@pytest.mark.parametrize(("k", "n"), [(77, 131), (4300, 70), (517, 3)])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(kind, k, n, threads):
    make, weights, bias, x = operands(kind, k, n, 230)
    layer = make(weights, bias, activation="gelu" if "float" in KINDS[kind][1] else None)
    threads(1)
    alone = np.stack([layer(row) for row in x])
    for count in 1, 2, 3, 7:
        threads(count)
        for rows in *range(1, 14), 37, 230:
            assert layer(x[-rows:]).tobytes() == alone[-rows:].tobytes()


@pytest.mark.parametrize("rows", [3, 300])
def test_unpacked_bits_do_not_depend_on_threads(rows, threads):
    x, weights, dy = (draw("float32", s) for s in ((rows, 1100), (150, 1100), (rows, 150)))
    results = set()
    for count in 1, 2, 3, 7:
        threads(count)
        y = surekern.fully_connected(x, weights)
        gradients = surekern.fully_connected_backward(dy, x, weights)
        results.add(b"".join(each.tobytes() for each in (y, *gradients)))
    assert len(results) == 1


@each_kind
@pytest.mark.parametrize(("k", "n"), [(4301, 19), (300, 2)])
def test_a_layer_keeps_its_own_copy_and_gives_it_back(kind, k, n):
    make, weights, bias, x = operands(kind, k, n, 3)
    layer, original = make(weights, bias), weights.copy()
    expected = layer(x)
    for array in weights, bias, layer.weights, layer.bias:
        array.fill(0)
    assert (layer.in_features, layer.out_features) == (k, n)
    assert layer.weights.dtype == original.dtype
    error = np.abs(layer.weights.astype(float) - original.astype(float))
    assert (error <= (0.5001 * layer.scales[:, None] if kind == "int8" else 0)).all()
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert twin(x).tobytes() == expected.tobytes()


def test_an_int8_layer_is_rebuilt_from_its_integers():
    make, weights, bias, x = operands("int8", 100, 30, 3)
    layer = make(weights, bias, activation="gelu")
    twin = make.from_quantized(layer.quantized_weights, layer.scales, bias, activation="gelu")
    assert twin(x).tobytes() == layer(x).tobytes()
    assert len(pickle.dumps(layer)) < weights.nbytes / 3


@each_kind
def test_a_call_with_out_allocates_no_array(kind):
    make, weights, bias, x = operands(kind, 200, 300, 100)
    layer = make(weights, bias)
    out = layer(x)
    expected, out[...] = out.copy(), 0
    tracemalloc.start()
    assert layer(x, out=out) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000
    assert (out == expected).all()


@pytest.mark.parametrize("kind", ["float32", "int8", "nearest_even", "QS16"])
def test_strided_swapped_and_overlapping_arrays(kind):
    make, weights, bias, x = operands(kind, 70, 70, 40)
    expected = make(weights, bias)(x)
    swapped = x.astype(x.dtype.newbyteorder())
    layer = make(weights[::-1].copy()[::-1], np.repeat(bias, 2)[::2])
    for same in np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], swapped:
        assert (layer(same) == expected).all()
    for out in np.empty((70, 40), x.dtype).T, swapped, x:
        assert layer(x, out=out) is out
        assert (out == expected).all()


@pytest.mark.parametrize("overwritten", [0, 1])
def test_the_function_may_write_over_its_operands(overwritten):
    arrays = [draw("float32", (70, 70), seed) for seed in (0, 1)]
    expected = surekern.fully_connected(*arrays)
    assert (surekern.fully_connected(*arrays, out=arrays[overwritten]) == expected).all()


def test_threads_may_share_a_layer():
    make, weights, bias, x = operands("int8", 300, 200, 64, 20)
    layer = make(weights, bias)
    with ThreadPoolExecutor(8) as pool:
        assert (np.stack(list(pool.map(layer, x))) == layer(x)).all()


def test_a_layer_uses_a_plugin_that_cannot_pack(scratch_registry):
    @surekern.register_kernel("fully_connected_int8", precision="float32", priority=1)
    def totals(x, weights, scales, bias, activation, *, out):
        out[0][...] = x.sum() + weights.sum()

    layer = surekern.Int8FullyConnected(np.eye(2))
    assert layer(np.float16([1, 2])).tolist() == [257, 257]
    assert surekern.which_kernel("fully_connected_int8", np.float32([1])).name == "totals"
    assert surekern.which_kernel("fully_connected_fixed_point", np.int16([1])).name == "vector"
