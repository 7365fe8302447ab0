"""Kernels on tensors."""

import numpy as np
import pytest

from surekern.testing import check_gradient, check_kernel, inout, tensor

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture
def device():
    return "cpu"


def longer(x):
    return x.as_strided((len(x) + 1,), (1,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.slow
def test_torch_dtypes_give_tensors(dtype, device):
    def kernel(x, w):
        assert (x.dtype, x.device.type) == (dtype, device)
        return F.layer_norm(x, (64,), w).softmax(-1)

    def reference(x, w):
        assert x.dtype == torch.float64
        return F.layer_norm(x, (64,), w).softmax(-1)

    cases = [(tensor((8, 64), dtype), torch.linspace(-1, 1, 64).to(device, dtype))]
    check_kernel(kernel, reference, cases).raise_if_failed()


@pytest.mark.slow
def test_a_numpy_reference_serves_a_torch_kernel(device):
    def kernel(x, total, out):
        total += x.sum(0)
        torch.exp(x, out=out)

    def reference(x, total):
        total += x.astype(np.float64).sum(0)
        return np.exp(x)

    for dtype in "float32", torch.float32:
        cases = [(tensor((n, 5), dtype), inout(tensor(5))) for n in (0, 9)]
        check_kernel(kernel, reference, cases, device=device, strided=True).raise_if_failed()


def test_either_side_may_want_tensors_unasked():
    cases = [(tensor(9, "float32"),)]
    assert check_kernel(np.tanh, torch.tanh, cases).ok
    assert check_kernel(torch.tanh, np.tanh, cases).ok
    assert "device='cpu'" in check_kernel(torch.sin, np.tanh, cases).failures[0].replay
    assert check_gradient(torch.sin, lambda dy, x: dy * x.cos(), cases).ok


def test_a_missing_device_is_not_the_kernels_fault():
    with pytest.raises(ValueError, match="device 'abacus'"):
        check_kernel(abs, abs, [(tensor(3),)], device="abacus")


def test_memory_faults(device):
    def message(kernel):
        return str(check_kernel(kernel, lambda x: 2 * x, [(tensor(33),)], device=device))

    def aligned_only(x):
        return 2 * x * (x.data_ptr() % 16 == 0)

    assert "past its end" in message(lambda x, out: longer(out).copy_(2 * longer(x)))
    assert "reads past an input" in message(lambda x: 2 * x + 0 * longer(x)[1:])
    assert "unwritten, only the last element" in message(lambda x, out: out[:-1].copy_(2 * x[:-1]))
    assert "argument 0 was changed" in message(lambda x: x.mul_(2))
    assert "assumes aligned" in message(aligned_only)


@pytest.mark.slow
def test_autograd_passes_float32_layers(device):
    torch.manual_seed(0)
    block = torch.nn.Sequential(
        torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32), torch.nn.LayerNorm(32)
    ).to(device)
    check_gradient(block, [(tensor((16, 64)),)], device=device).raise_if_failed()
    labelled = tensor((32, 100), torch.float32), tensor(32, torch.int64, 0, 99)
    check_gradient(F.cross_entropy, cases=[labelled], device=device).raise_if_failed()
    check_gradient(lambda x: x.sort(), None, [(tensor(50),)], device=device).raise_if_failed()


def test_autograd_finds_a_wrong_function(device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            dx = 2 * dy * ctx.saved_tensors[0]
            dx[57, 3] *= 1.1
            return dx

    report = check_gradient(Square.apply, [(tensor((100, 100)),)], device=device)
    assert "one entry of 10000: at (57, 3)" in str(report)
    assert not check_gradient(lambda x: x * x.detach(), [(tensor(9),)], device=device).ok
