"""Each kind of fully connected layer, with random weights and inputs over their whole range."""

from functools import partial

import numpy as np

import surekern
from surekern import Quantization
from surekern.core.numbers import dtype_named


def _quantized(rounding, x_type, w_type):
    def make(weights, bias, **options):
        n = len(bias)
        return surekern.QuantizedFullyConnected(
            weights,
            bias,
            input_q=Quantization(0.02, 100, x_type),
            weights_q=Quantization(np.linspace(0.01, 0.02, n), np.arange(n) % 101, w_type),
            output_q=rounding and Quantization(30, 17, x_type),
            rounding=rounding or "gemmlowp",
            **options,
        )

    return make, x_type, w_type


KINDS = {
    **{
        name: (surekern.FullyConnected, name, name)
        for name in ("float32", "float64", "float16", "bfloat16")
    },
    "int8": (surekern.Int8FullyConnected, "float32", "float32"),
    "sums": _quantized(None, "int8", "uint8"),
    "nearest_even": _quantized("nearest_even", "uint8", "int8"),
    "gemmlowp": _quantized("gemmlowp", "uint8", "uint8"),
    "QS8": (partial(surekern.FixedPointFullyConnected, fractional_bits=5), "int8", "int8"),
    "QS16": (partial(surekern.FixedPointFullyConnected, fractional_bits=13), "int16", "int16"),
}


def draw(name, shape, seed=0):
    rng, dtype = np.random.default_rng(seed), dtype_named(name)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)
    return rng.standard_normal(shape, np.float32).astype(dtype)


def operands(kind, k, n, *batch):
    """Return the layer's constructor, its weights and bias, and an x."""
    make, x_type, w_type = KINDS[kind]
    x, weights = draw(x_type, (*batch, k)), draw(w_type, (n, k), 1)
    if kind.startswith("QS"):
        # So that most sums are in range.
        x, weights = x // 16, weights // 16
    return make, weights, draw(w_type, n, 2), x


def assert_same(actual, expected):
    """Integers must be equal, and floats within rounding of the largest."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    unit = {"float64": 1e-13, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}
    actual, wide = actual.astype(np.float64), expected.astype(np.float64)
    bound = unit.get(expected.dtype.name, 0) * np.abs(wide).max(initial=0)
    np.testing.assert_allclose(actual, wide, rtol=0, atol=bound)
