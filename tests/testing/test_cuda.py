"""The tensor tests again on a GPU, and faults that only a GPU has."""

import os

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

from testing.test_torch import (  # noqa: E402, F401
    test_a_numpy_reference_serves_a_torch_kernel,
    test_autograd_finds_a_wrong_function,
    test_autograd_passes_float32_layers,
    test_memory_faults,
    test_torch_dtypes_give_tensors,
)

from surekern.testing import check_kernel, tensor  # noqa: E402

PRODUCT = [(tensor((64, 512)), tensor((512, 64)))]


@pytest.fixture
def device():
    return "cuda"


def matmul(a, b):
    return a @ b


def test_tensor_cores_are_not_float32():
    def in_tf32(a, b):
        torch.set_float32_matmul_precision("high")
        try:
            return a @ b
        finally:
            torch.set_float32_matmul_precision("highest")

    check_kernel(matmul, matmul, PRODUCT, device="cuda").raise_if_failed()
    assert "loses precision" in str(check_kernel(in_tf32, matmul, PRODUCT, device="cuda"))
    halves = [tuple(tensor(each.shape, "bfloat16") for each in PRODUCT[0])]
    check_kernel(matmul, matmul, halves, device="cuda").raise_if_failed()


def test_work_on_another_stream_is_waited_for():
    def late(a, b, out):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            torch.matmul(a, b, out=out)

    check_kernel(late, matmul, PRODUCT, device="cuda").raise_if_failed()


def test_the_context_is_kept_until_it_is_broken():
    def process():
        report = check_kernel(
            lambda a, b: int(f"pid {os.getpid()}"), matmul, PRODUCT, device="cuda"
        )
        return report.failures[0].message

    def illegal(a, b):
        return a[torch.full((64,), 1 << 30, device="cuda")] @ b

    assert process() == process()
    assert "CUDA" in str(check_kernel(illegal, matmul, PRODUCT, device="cuda"))
    check_kernel(matmul, matmul, PRODUCT, device="cuda").raise_if_failed()
