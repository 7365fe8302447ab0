"""Each public entry point on arrays. A subject returns a function and sound keywords for it."""

import numpy as np

import surekern
from support.arguments import HUGE, with_few_paths
from surekern import Quantization

WRITTEN = {"out", "add_to", "running_mean", "running_var", "running_inv_std"}


def axpy(draw):
    shape = draw.shape(3, 4, 5)
    scale = draw.floats(*shape[:2], *[1] * (len(shape) - 2) * draw.sometimes())
    given = {"scale": scale, "x": draw.floats(*shape)}
    if draw.sometimes():
        return surekern.axpy_backward, given | {"dy": draw.floats(*shape)}
    out = draw.maybe(out=lambda: draw.floats(*shape))
    return surekern.axpy, given | {"bias": draw.floats(*shape)} | out


def _running(draw, each):
    dtype, spread = draw.one(None, "float32", "float64"), draw.one("var", "inv_std")
    return {
        "running_mean": draw.floats(*each, dtype=dtype),
        f"running_{spread}": draw.floats(*each, dtype=draw.one(dtype, "float32"), low=1),
    }


def _batch_norm(draw):
    shape, spatial = draw.shape(2, 3, 4, 5), not draw.sometimes(4)
    each = shape[1:2] if spatial else shape[1:]
    given = {"x": draw.floats(*shape), "spatial": spatial, "eps": 0.123} | draw.maybe(
        weight=lambda: draw.floats(*each),
        bias=lambda: draw.floats(*each),
        mask=lambda: draw.mask(shape[0], *shape[2:]),
        residual=lambda: draw.floats(*shape),
    )
    if draw.sometimes():
        given |= _running(draw, each)
        given |= draw.maybe(training=lambda: False, momentum=lambda: 0.3, blend=lambda: 0.25)
    return shape, each, given


def batch_norm(draw):
    def call(**given):
        y, saved = surekern.batch_norm(**given)
        return y, saved.mean, saved.inv_std

    shape, _, given = _batch_norm(draw)
    return call, given | draw.maybe(out=lambda: draw.floats(*shape), activation=lambda: "relu")


def batch_norm_backward(draw):
    shape, each, forward = _batch_norm(draw)
    given = {"dy": draw.floats(*shape), "x": forward["x"], "weight": forward.get("weight")}
    given |= draw.maybe(add_to=lambda: draw.floats(*shape))
    if draw.may_be_huge or draw.sometimes():
        given |= {k: draw.floats(*each, low=1) for k in ("mean", "inv_std")}

        def call(mean, inv_std, training, mask, **rest):
            saved = surekern.BatchNormSaved(mean, inv_std, training, mask=mask)
            return surekern.batch_norm_backward(saved=saved, **rest)

        return call, given | {"training": draw.sometimes(), "mask": forward.get("mask")}
    try:
        copies = {k: v.copy() if k in WRITTEN else v for k, v in forward.items()}
        saved = surekern.batch_norm(**copies, activation=draw.one(None, "relu"))[1]
    except ValueError:
        saved = None
    return surekern.batch_norm_backward, given | {"saved": saved}


def fold_batch_norm(draw):
    shape = draw.shape(2, 4)
    each = (shape[axis := draw.one(0, 1, -1)],)
    vectors = dict.fromkeys(["layer_bias", "weight", "bias"], lambda: draw.floats(*each))
    given = {"layer_weight": draw.floats(*shape), "axis": axis, "eps": 0.1}
    return surekern.fold_batch_norm, given | _running(draw, each) | draw.maybe(**vectors)


def crf(draw):
    method = draw.one("loss", "loss_and_grad", "log_partition", "marginals", "decode", "n_best")

    def call(transitions=None, start=None, end=None, constraints=None, **rest):
        if "packed" in rest:
            model = surekern.LinearChainCRF.from_packed(rest.pop("packed"), constraints=constraints)
        else:
            model = surekern.LinearChainCRF(transitions, start, end, constraints=constraints)
        return getattr(model, method)(**with_few_paths(rest))

    (sequences, steps), k = draw.shape(2), draw.one(3, 1, 2, 9, 17)
    if sequences + steps < HUGE and draw.sometimes(3):
        shape, given = (sequences * steps,), {"offsets": np.arange(sequences + 1) * steps}
    else:
        shape, given = (sequences, steps), draw.maybe(mask=lambda: draw.mask(sequences, steps))
    if draw.sometimes(3):
        given |= {"packed": draw.floats(k + 2, k)}
    else:
        given |= {"transitions": draw.floats(k, k)}
        given |= draw.maybe(start=lambda: draw.floats(k), end=lambda: draw.floats(k))
    if draw.sometimes(4):
        given["constraints"] = surekern.Constraints(draw.rng.random((k, k)) < 0.95)
    if method.startswith("loss"):
        given["tags"] = draw.integers(shape, 0, k, draw.one("int64", "int8", "uint32"))
        given |= draw.maybe(weight=lambda: draw.floats(sequences))
    return call, given | {"emissions": draw.floats(*shape, k)} | [{}, {"n": 3}][method == "n_best"]


def constraints(draw):
    if draw.sometimes():
        given = {"labels": ["O", "B-x", "I-x"], "scheme": "BIO", "start": False, "end": True}
        return lambda **given: surekern.tagging_constraints(**given).forbidden, given
    k = draw.one(3, 1, 0)
    given = {"transitions": draw.integers((k, k), 0, 2, "bool")}
    given |= draw.maybe(**dict.fromkeys(["start", "end"], lambda: draw.integers([k], 0, 2, "bool")))
    return lambda **given: surekern.Constraints(**given).forbidden, given


def _product(draw, values):
    """Return N, the batch, the keywords for the weights, and those for x."""
    (n, k), batch, layout = draw.shape(2), draw.shape(1, 0, 2), draw.one(None, "in_out", "packed")
    weights = {"weights": values(n, k)}
    if layout == "in_out":
        weights = {"weights": values(k, n), "layout": "in_out"}
    elif layout and n + k < HUGE:
        packed = surekern.interleave(weights["weights"])
        weights = {"weights": packed, "layout": "interleaved", "out_features": n}
    axes = draw.one(1, 2)
    return n, batch, weights, {"x": values(*batch, *(1, k)[-axes:]), "input_axes": axes}


def fully_connected(draw):
    n, batch, weights, x = _product(draw, draw.floats)
    if draw.sometimes(3):
        return surekern.fully_connected_backward, weights | x | {"dy": draw.floats(*batch, n)}
    return surekern.fully_connected, weights | x | draw.maybe(
        bias=lambda: draw.floats(n, dtype=draw.one(None, "float32")),
        activation=lambda: draw.one("relu", "relu6", "gelu"),
        out=lambda: draw.floats(*batch, n),
    )


def _built_and_called(make):
    def call(x, input_axes, out=None, **rest):
        layer = make(**rest)
        return layer(x, input_axes=input_axes, out=out), layer.weights, layer.bias

    return call


def float_layers(draw):
    n, batch, weights, x = _product(draw, draw.floats)
    make = draw.one(surekern.FullyConnected, surekern.Int8FullyConnected)
    if make is surekern.Int8FullyConnected and "layout" not in weights and draw.sometimes():
        steps = draw.integers(weights["weights"].shape, -127, 128, "int8")
        make, weights = make.from_quantized, {"weights": steps, "scales": draw.floats(n)}
    return _built_and_called(make), weights | x | draw.maybe(
        bias=lambda: draw.floats(n),
        activation=lambda: draw.one("relu", "relu6", "gelu"),
        out=lambda: draw.floats(*batch, n),
    )


def integer_layers(draw):
    make, dtype = draw.one(
        *[(surekern.QuantizedFullyConnected, each) for each in ("uint8", "int8")],
        *[(surekern.FixedPointFullyConnected, each) for each in ("int8", "int16")],
    )
    info = np.iinfo(dtype)

    def values(*shape):
        return draw.integers(shape, info.min, info.max + 1, dtype)

    n, batch, weights, x = _product(draw, values)
    options = {"fractional_bits": draw.one(1, 7)}
    if make is surekern.QuantizedFullyConnected:
        options = {"input_q": Quantization(0.1, 3, dtype), "weights_q": Quantization(0.1, 5, dtype)}
        options |= {"output_q": Quantization(9, 7, dtype)}
        options |= {"rounding": draw.one("nearest_even", "gemmlowp")}
    return _built_and_called(make), weights | x | options | draw.maybe(
        bias=lambda: values(n), activation=lambda: "relu", out=lambda: values(*batch, n)
    )


def number_formats(draw):
    shape, dtype = draw.shape(1, 2, 3), draw.one("int8", "uint8")
    floats, steps = draw.floats(*shape), draw.integers(shape, 0, 99, dtype)
    q = {"scale": draw.one(0.5, draw.floats(shape[0], low=1)), "zero_point": 3, "dtype": dtype}

    def converter(method):
        return lambda values, axis, **q: getattr(Quantization(**q), method)(values, axis=axis)

    def fitted(**given):
        return (q := Quantization.fit(**given)).scale, q.zero_point

    return draw.one(
        (converter("quantize"), q | {"values": floats, "axis": 0}),
        (converter("dequantize"), q | {"values": steps, "axis": 0}),
        (fitted, {"values": floats, "dtype": dtype, "symmetric": True, "axis": 0}),
        (surekern.to_fixed_point, {"values": floats, "fractional_bits": 3, "dtype": "int16"}),
        (surekern.from_fixed_point, {"values": steps.view("int8"), "fractional_bits": 3}),
        (surekern.interleave, {"weights": draw.floats(*draw.shape(2))}),
    )


def registry(draw):
    def forcing(**given):
        with surekern.force_kernel(**given):
            return 0

    def choosing(**given):
        return len(surekern.which_kernel(**given).op)

    def counting(count):
        before = surekern.get_num_threads()
        surekern.set_num_threads(count)
        surekern.set_num_threads(before)

    op, layer = draw.one("axpy", "crf", "batch_norm"), surekern.FullyConnected(np.ones((2, 3)))
    return draw.one(
        (choosing, {"op": op, "example": draw.floats(*draw.shape(3))}),
        (forcing, {"name": "vector", "op": op}),
        (counting, {"count": 2}),
        (layer.output_shape, {"shape": (*draw.shape(0, 2), 3), "input_axes": 1}),
        (
            lambda **given: len(surekern.kernels(**given)),
            {"op": op, "target": "cpu", "precision": np.float32, "layout": "any"},
        ),
    )


SUBJECTS = [
    *(axpy, batch_norm, batch_norm_backward, fold_batch_norm, crf, constraints, fully_connected),
    *(float_layers, integer_layers, number_formats, registry),
]
