"""Every registered kernel through the checker, here and as other CPUs would compile it."""

from pathlib import Path

import pytest

import surekern
from surekern.ops import checking

KERNELS = [kernel for kernel in surekern.kernels() if kernel.target != "reference"]
KERNELS.sort(key=lambda kernel: (kernel.op, kernel.precision))


def make_parameter(kernel):
    """The quick tier has the CPU's kernels, in float32, float16 and the integer types."""
    is_quick = kernel.target == "cpu" and kernel.precision not in ("float64", "bfloat16")
    name = f"{kernel.op}-{kernel.target}-{kernel.precision}-{kernel.layout}"
    return pytest.param(kernel, id=name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("kernel", list(map(make_parameter, KERNELS)))
def test_kernel_agrees_with_its_reference(kernel, threads):
    threads(3)
    # In this process, where the thread count is set.
    report = checking.check(kernel, isolate=False)
    if isinstance(report, str):
        assert kernel.target != "cpu", report
        pytest.skip(report)
    report.raise_if_failed()
    assert report.cases > 20


CHECK = """
import sys, surekern
from surekern.ops import checking
for kernel in surekern.kernels(target="cpu"):
    if kernel.precision in sys.argv[1:]:
        checking.check(kernel, seed=1).raise_if_failed()
        print(kernel.instruction_set)
"""


@pytest.mark.parametrize("sizes", ["avx512", "neon"])
def test_no_access_leaves_its_span_with_other_vector_sizes(python, sizes):
    output = python("-c", CHECK, "float32", SUREKERN_VECTOR_SIZES=sizes, SUREKERN_CHECK_BOUNDS=1)
    assert len(output.split()) == 19


@pytest.mark.parametrize("sizes", ["avx512", "neon"])
def test_nor_in_the_code_that_the_registry_does_not_reach(python, sizes):
    tests = [
        "fully_connected/test_quantization.py",
        "fully_connected/test_layers.py::test_thin_and_deep_products_in_each_layout_and_order",
        "batch_norm/test_properties.py::test_folded_weights_are_rounded_once_in_any_order_of_memory",
        "crf/test_direct.py::test_faults_get_the_general_ways_errors",
    ]
    paths = [Path(__file__).parent / each for each in tests]
    chosen = "not (float32 or float64 or bfloat16)"
    output = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *paths,
        SUREKERN_VECTOR_SIZES=sizes, SUREKERN_CHECK_BOUNDS=1,
    )  # fmt: skip
    assert " passed" in output
