import pytest

from surekern.gpu.device import kernel_device, why_unavailable


@pytest.fixture
def device(monkeypatch):
    """The GPU or, in Triton's interpreter, the CPU with tensors that claim to be on one."""
    if reason := why_unavailable():
        pytest.skip(reason)
    import torch

    torch.manual_seed(0)
    if kernel_device() == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    return kernel_device()


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("the interpreter is not a GPU")
    return device


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the kernels that have been launched."""
    from surekern.gpu import launch

    names, through_triton = [], launch._through_triton
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(
        launch,
        "_through_triton",
        lambda kernel, *rest: names.append(kernel.fn.__name__) or through_triton(kernel, *rest),
    )
    return names
