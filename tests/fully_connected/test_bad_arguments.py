import numpy as np
import pytest

import surekern
from surekern import (
    FixedPointFullyConnected,
    FullyConnected,
    Int8FullyConnected,
    Quantization,
    fully_connected,
    fully_connected_backward,
)

W, X, BYTES = np.ones((3, 4), np.float32), np.ones((2, 4), np.float32), np.ones((3, 4), np.int8)
Q = Quantization(1, 0, np.int8)


def quantized(weights=BYTES, bias=None, **options):
    usual = {"input_q": Q, "weights_q": Q, "output_q": Q}
    return surekern.QuantizedFullyConnected(weights, bias, **usual | options)


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (TypeError, "weights", lambda: FullyConnected(BYTES)),
        (TypeError, "weights", lambda: FullyConnected(None)),
        (ValueError, "weights", lambda: FullyConnected(W[0])),
        (ValueError, "bias", lambda: FullyConnected(W, np.ones(4))),
        (ValueError, "layout", lambda: FullyConnected(W, layout="NK")),
        (ValueError, "activation", lambda: FullyConnected(W, activation=["relu"])),
        (ValueError, "out_features", lambda: FullyConnected(W, out_features=4)),
        (ValueError, "out_features", lambda: FullyConnected(W, layout="interleaved")),
        (TypeError, "out_features", lambda: FullyConnected(W, out_features=3.0)),
        (ValueError, "weights", lambda: FullyConnected(W, layout="interleaved", out_features=13)),
        (TypeError, "x", lambda: FullyConnected(W)(X.astype(float))),
        (TypeError, "x", lambda: FullyConnected(W)(X.view(np.int32))),
        (TypeError, "x", lambda: FullyConnected(W)(np.ma.array(X))),
        (ValueError, "x", lambda: FullyConnected(W)(X.T)),
        (ValueError, "x", lambda: FullyConnected(W[:, :1])(np.float32(1))),
        (ValueError, "x", lambda: FullyConnected(W)(X, input_axes=2)),
        (ValueError, "x", lambda: FullyConnected(W)(X[0], input_axes=2)),
        (ValueError, "input_axes", lambda: FullyConnected(W)(X, input_axes=0)),
        (ValueError, "x", lambda: FullyConnected(W).output_shape((2, 5))),
        (TypeError, "shape", lambda: FullyConnected(W).output_shape(X)),
        (ValueError, "out", lambda: FullyConnected(W)(X, out=np.empty((3, 2), np.float32))),
        (TypeError, "out", lambda: FullyConnected(W)(X, out=np.empty((2, 3), np.int32))),
        (TypeError, "out", lambda: FullyConnected(W)(X, out=[])),
        (ValueError, "out", lambda: FullyConnected(W)(X, out=np.broadcast_to(X[0, 0], (2, 3)))),
        (TypeError, "x", lambda: fully_connected(X.astype(float), W)),
        (TypeError, "weights", lambda: fully_connected(BYTES, BYTES)),
        (ValueError, "x", lambda: fully_connected(X, W.T)),
        (ValueError, "bias", lambda: fully_connected(X, W, X[0])),
        (TypeError, "bias", lambda: fully_connected(X, W, np.ones(3, np.int32))),
        (ValueError, "activation", lambda: fully_connected(X, W, activation="tanh")),
        (ValueError, "out", lambda: fully_connected(X, W, out=X)),
        (ValueError, "dy", lambda: fully_connected_backward(X, X, W)),
        (TypeError, "dy", lambda: fully_connected_backward(np.ones((2, 3)), X, W)),
        (ValueError, "weights", lambda: Int8FullyConnected(W * np.nan)),
        (ValueError, "weights", lambda: Int8FullyConnected([[1e39]])),
        (TypeError, "x", lambda: Int8FullyConnected(W)(BYTES)),
        (TypeError, "out", lambda: Int8FullyConnected(W)(X.astype(float), out=X[:, :3])),
        (ValueError, "weights", lambda: Int8FullyConnected.from_quantized([[-128]], [1])),
        (ValueError, "scales", lambda: Int8FullyConnected.from_quantized(BYTES, [1])),
        (TypeError, "weights", lambda: quantized(BYTES.view(np.uint8))),
        (ValueError, "weights", lambda: quantized([[128]])),
        (TypeError, "bias", lambda: quantized(bias=np.ones(3))),
        (ValueError, "bias", lambda: quantized(bias=[0, 0, 2**31])),
        (TypeError, "input_q", lambda: quantized(input_q=(1, 0))),
        (TypeError, "weights_q", lambda: quantized(weights_q=None)),
        (TypeError, "output_q", lambda: quantized(output_q=Quantization(1, 0, np.int32))),
        (ValueError, "input_q", lambda: quantized(input_q=Quantization([1] * 3, 0, np.int8))),
        (ValueError, "weights_q", lambda: quantized(weights_q=Quantization([1] * 4, 0, np.int8))),
        (ValueError, "output_q", lambda: quantized(output_q=Quantization(1e-40, 0, np.int8))),
        (ValueError, "rounding", lambda: quantized(rounding=None)),
        (ValueError, "activation", lambda: quantized(activation="gelu")),
        (ValueError, "activation", lambda: quantized(activation="relu6", output_q=None)),
        (TypeError, "x", lambda: quantized()(BYTES.view(np.uint8))),
        (TypeError, "x", lambda: quantized()([0.5] * 4)),
        (ValueError, "x", lambda: quantized()([200] * 4)),
        (TypeError, "weights", lambda: FixedPointFullyConnected(W, fractional_bits=3)),
        (ValueError, "fractional_bits", lambda: FixedPointFullyConnected(BYTES, fractional_bits=8)),
        (ValueError, "fractional_bits", lambda: FixedPointFullyConnected(BYTES, fractional_bits=0)),
        (ValueError, "bias", lambda: FixedPointFullyConnected(BYTES, [300] * 3, fractional_bits=1)),
        (ValueError, "scale", lambda: Quantization(0, 0, np.int8)),
        (ValueError, "scale", lambda: Quantization(1e39, 0, np.int8)),
        (ValueError, "scale", lambda: Quantization([1, 2], [0, 0, 0], np.int8)),
        (ValueError, "zero_point", lambda: Quantization(1, 128, np.int8)),
        (TypeError, "zero_point", lambda: Quantization(1, 0.5, np.int8)),
        (TypeError, "dtype", lambda: Quantization(1, 0, np.float32)),
        (ValueError, "values", lambda: Q.quantize([np.nan])),
        (ValueError, "values", lambda: Quantization([1, 2], 0, np.int8).quantize(W)),
        (ValueError, "values", lambda: Quantization.fit([np.inf])),
        (ValueError, "axis", lambda: Quantization.fit(W, axis=2)),
        (ValueError, "values", lambda: surekern.to_fixed_point([np.nan], 3, np.int8)),
        (TypeError, "values", lambda: surekern.from_fixed_point(W, 3)),
    ],
)
def test_the_error_names_the_argument(error, name, call):
    with pytest.raises(error, match=rf"\b{name} (must|is|and)"):
        call()
