"""ONNX's own cases, from the installed package, and ONNX Runtime's bits."""

import warnings
from importlib import import_module

import numpy as np
import pytest

import surekern
from surekern import Quantization, QuantizedFullyConnected

onnx = pytest.importorskip("onnx")


def cases_of(op):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module(f"onnx.backend.test.case.node.{op.lower()}")
    for case in import_module("onnx.backend.test.case.node")._NodeTestCases:
        (node, *others) = case.model.graph.node
        if node.op_type == op and not others:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            ((inputs, (expected,)),) = case.data_sets
            yield inputs, attributes, expected


def test_matmul_integer():
    cases = list(cases_of("MatMulInteger"))
    assert cases
    for (x, weights, x_zero, w_zero), _, expected in cases:
        layer = QuantizedFullyConnected(
            weights,
            layout="in_out",
            input_q=Quantization(1, x_zero, x.dtype),
            weights_q=Quantization(1, w_zero, weights.dtype),
            output_q=None,
        )
        np.testing.assert_array_equal(layer(x), expected, strict=True)


def qlinear_matmul(x, x_scale, x_zero, weights, w_scale, w_zero, y_scale, y_zero):
    return QuantizedFullyConnected(
        weights,
        layout="in_out",
        input_q=Quantization(x_scale, x_zero, x.dtype),
        weights_q=Quantization(w_scale, w_zero, weights.dtype),
        output_q=Quantization(y_scale, y_zero, y_zero.dtype),
    )(x)


def test_qlinear_matmul():
    cases = [case for case in cases_of("QLinearMatMul") if case[2].ndim == 2]
    assert len(cases) >= 4
    for inputs, _, expected in cases:
        np.testing.assert_array_equal(qlinear_matmul(*inputs), expected, strict=True)


def test_gemm():
    cases = [
        (inputs, attributes, expected)
        for inputs, attributes, expected in cases_of("Gemm")
        if expected.ndim == 2 and all(len(np.atleast_2d(c)) == 1 for c in inputs[2:])
    ]
    assert len(cases) >= 8
    for (a, b, *c), attributes, expected in cases:
        x = attributes.get("alpha", 1) * (a.T if attributes.get("transA") else a)
        bias = attributes.get("beta", 1) * np.resize(c or np.float32(0), expected.shape[1])
        layout = "out_in" if attributes.get("transB") else "in_out"
        for y in (
            surekern.FullyConnected(b, bias, layout=layout)(x),
            surekern.fully_connected(x, b, bias, layout=layout),
        ):
            np.testing.assert_allclose(y, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("dtype", "reach", "per_output", "y_scale"),
    # On AVX2 its sums of uint8 by int8 are exact only with 7-bit weights. The last has many ties.
    [(np.uint8, 128, False, 0.17), (np.int8, 64, True, 0.09), (np.uint8, 128, False, None)],
)
def test_nearest_even_has_onnx_runtimes_bits(dtype, reach, per_output, y_scale):
    runtime = pytest.importorskip("onnxruntime")
    rng, middle = np.random.default_rng(0), np.iinfo(dtype).min + 128
    w_scale = rng.uniform(0.004, 0.008, 1000 if per_output else ())
    scales = (0.023, w_scale, y_scale) if y_scale else (1, 1, 1024)
    x_scale, w_scale, y_scale = (np.array(each, np.float32) for each in scales)
    inputs = {
        "x": rng.integers(0, 256, (1000, 67), np.uint8),
        "x_scale": x_scale,
        "x_zero": np.array(121, np.uint8),
        "weights": rng.integers(middle - reach, middle + reach, (67, 1000), dtype),
        "w_scale": w_scale,
        "w_zero": np.full(w_scale.shape, middle + 3, dtype),
        "y_scale": y_scale,
        "y_zero": np.array(131, np.uint8),
    }
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node("QLinearMatMul", list(inputs), ["y"])],
        "product",
        [],
        [helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, None)],
        [onnx.numpy_helper.from_array(value, name) for name, value in inputs.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (expected,) = session.run(None, {})
    assert len(np.unique(expected)) > 200
    np.testing.assert_array_equal(qlinear_matmul(**inputs), expected, strict=True)
