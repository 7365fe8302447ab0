"""Fully connected as other CPUs would compile it. Instructions that this one lacks are emulated."""

import pickle

import pytest
from support.layer_kinds import KINDS, assert_same, operands

CHECK = """
import sys, surekern
from surekern.ops import checking
for name in sys.argv[1:]:
    op, precision = name.split()
    (kernel,) = surekern.kernels(f"fully_connected_{op}", target="cpu", precision=precision)
    checking.check(kernel, seed=2).raise_if_failed()
from surekern.cpu.arithmetic import BYTES
print(BYTES.name, BYTES.lanes)
"""
STATIC = "quantized uint8", "quantized int8"
FIXED = "fixed_point int8", "fixed_point int16"


@pytest.mark.parametrize(
    ("sizes", "product", "lanes", "kernels"),
    [
        ("avx512", "vnni", 16, (*STATIC, *FIXED, "packed bfloat16")),
        ("avx512", "widening", 16, STATIC),
        ("avx2", "vnni", 8, STATIC),
        ("neon", "sdot", 4, STATIC),
        ("neon", "widening", 4, STATIC),
    ],
)
def test_each_product_with_bounds_checked(python, sizes, product, lanes, kernels):
    variables = {"SUREKERN_VECTOR_SIZES": sizes, "SUREKERN_BYTE_PRODUCT": product}
    output = python("-c", CHECK, *kernels, SUREKERN_CHECK_BOUNDS=1, **variables)
    assert output.split() == [product, str(lanes)]


RUN = """
import pathlib, pickle, sys
path = pathlib.Path(sys.argv[1])
path.write_bytes(pickle.dumps([(layer, layer(x)) for layer, x in pickle.loads(path.read_bytes())]))
"""


@pytest.mark.parametrize(
    "variables",
    [
        {"NUMBA_CPU_NAME": "generic"},
        {"SUREKERN_VECTOR_SIZES": "avx512", "SUREKERN_CHECK_BOUNDS": 1},
    ],
    ids=["baseline", "avx512"],
)
def test_a_pickle_goes_to_another_cpu_and_back(python, tmp_path, variables):
    path, sent = tmp_path / "layers.pickle", []
    for kind in KINDS.keys() - {"float64", "float16", "bfloat16"}:
        make, weights, bias, x = operands(kind, 2111, 37, 9)
        sent.append((make(weights, bias, activation="relu"), x))
    path.write_bytes(pickle.dumps(sent))
    python("-c", RUN, path, **variables)
    for (layer, x), (returned, y) in zip(sent, pickle.loads(path.read_bytes()), strict=True):
        assert_same(y, layer(x))
        assert returned(x).tobytes() == layer(x).tobytes()
