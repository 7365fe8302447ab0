"""Batch norm and axpy on the Triton kernels, through `surekern.nn`, beside float64 PyTorch."""

import copy
import math

import pytest

import surekern

torch = pytest.importorskip("torch")
close, F = torch.testing.assert_close, surekern.nn.functional


def draw(shape, device, last=False, dtype=torch.float32, mean=0):
    x = (torch.randn(shape, device=device) + mean).to(dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_()


def same(actual, expected, roundings=8):
    eps = torch.finfo(actual.dtype).eps * (1 if actual.element_size() == 2 else roundings)
    close(actual.double(), expected, rtol=0, atol=eps * max(1, expected.abs().max().item()))


def assert_like_pytorch(x, dy_last=False, roundings=8):
    kind = {2: "1d", 3: "1d", 4: "2d", 5: "3d"}[x.dim()]
    ours = getattr(surekern.nn, f"BatchNorm{kind}")(x.shape[1]).to(x.device)
    for parameter in ours.parameters():
        parameter.data.normal_()
    theirs = getattr(torch.nn, f"BatchNorm{kind}")(x.shape[1]).to(x.device).double()
    theirs.load_state_dict(ours.state_dict())
    dy, wide = draw(x.shape, x.device, dy_last, x.dtype), x.detach().double().requires_grad_()
    for training in True, False:
        y, expected = ours.train(training)(x), theirs.train(training)(wide)
        assert (y.dtype, y.stride()) == (x.dtype, x.stride())
        found = torch.autograd.grad(y, [x, *ours.parameters()], dy)
        wanted = torch.autograd.grad(expected, [wide, *theirs.parameters()], dy.double())
        for pair in zip((y, *found), (expected, *wanted), strict=True):
            same(*pair, roundings)
        for name in "running_mean", "running_var":
            same(getattr(ours, name), getattr(theirs, name))
        assert ours.num_batches_tracked == 1
        theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize(
    ("shape", "last", "dtype"),
    [
        ((9, 5), False, torch.float32),
        ((4, 6, 3, 3), True, torch.bfloat16),
        ((3, 2, 2, 3, 4), False, torch.float16),
        ((2, 1, 40000), False, torch.float32),
    ],
)
def test_batch_norm(device, launched, shape, last, dtype):
    assert_like_pytorch(draw(shape, device, last, dtype, mean=3), not last, 16)
    assert {"forward", "backward"} <= set(launched)


@pytest.mark.parametrize(
    ("shape", "last", "dtype"),
    [
        ((64, 64, 56, 56), False, torch.float32),
        ((64, 64, 56, 56), True, torch.float32),
        ((64, 2048, 2, 2), False, torch.float32),
        ((16, 3, 224, 224), True, torch.float16),
        ((1, 65, 100, 100), True, torch.float32),
        ((140000, 1), False, torch.float32),
        ((3, 70000), False, torch.float16),
    ],
)
def test_batch_norm_on_large_inputs(cuda, shape, last, dtype):
    assert_like_pytorch(draw(shape, cuda, last, dtype, mean=0.5), not last, 16)


@pytest.mark.parametrize("size", [10, 70000])
def test_statistics_are_exact_on_hard_channels(device, size):
    x = torch.randn(5, size)
    x[0], x[1], x[2, 0] = 9999 + 2 * (torch.arange(size) % 2), 1e10, 1e6
    x[3, : size // 8], x[4, 3] = -3e4, math.inf
    norm = surekern.nn.BatchNorm1d(5, momentum=1).to(device)
    y, wide = norm(x[None].to(device))[0].cpu(), x.double()
    expected = (wide - wide.mean(1, True)) / (wide.var(1, False, True) + 1e-5).sqrt()
    close(y[:4], expected[:4].float(), rtol=1e-6, atol=1e-7)
    close(norm.running_var.cpu()[:4], wide.var(1)[:4].float(), rtol=1e-6, atol=0)
    assert not y[1].any()
    assert not y[4].isfinite().any()
    assert (norm.running_mean[4], norm.running_var[4]) == (0, 1)


def test_mask_residual_and_relu(device):
    x, residual, dy = (draw((4, 3, 9), device) for _ in range(3))
    mask, norm = torch.rand(4, 9, device=device) < 0.6, surekern.nn.BatchNorm1d(3).to(device)
    theirs = torch.nn.BatchNorm1d(3).to(device)
    y = norm(x.masked_fill(~mask[:, None], math.nan), mask, residual=residual, activation="relu")
    expected = torch.zeros_like(x).transpose(1, 2)
    expected[mask] = (theirs(x.transpose(1, 2)[mask]) + residual.transpose(1, 2)[mask]).relu()
    close(y, expected.transpose(1, 2))
    close(
        torch.autograd.grad(y, [x, residual, *norm.parameters()], dy),
        torch.autograd.grad(expected, [x, residual, *theirs.parameters()], dy.transpose(1, 2)),
    )
    assert not norm(x, mask & False).any()
    close(norm.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("last", [False, True])
def test_axpy(device, launched, last):
    x, bias, scale = (
        draw((2, 5, 7, 3), device, last),
        draw((2, 5, 7, 3), device),
        draw((2, 5, 1, 1), device),
    )
    dy = torch.randn(3, device=device).expand(x.shape)
    with surekern.force_kernel("triton"):
        y = F.axpy(scale, x, bias)
        found = torch.autograd.grad(y, [scale, x, bias], dy)
    close((y, *found), (scale * x + bias, (dy * x).sum((2, 3), True), scale * dy, dy))
    assert y.stride() == x.stride()
    assert launched == ["_scale_channels"] * 2


def test_more_than_2_to_the_31_elements(cuda):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("it needs 40 GiB of GPU memory")
    small = draw((2, 8, 128, 128), cuda, dtype=torch.float16, mean=2)
    for memory in torch.contiguous_format, torch.channels_last:
        x = small.detach().repeat(8200, 1, 1, 1).contiguous(memory_format=memory).requires_grad_()
        norm, scale = surekern.nn.BatchNorm2d(8).cuda(), draw((2, 8), cuda, dtype=x.dtype)
        for function in norm, lambda x, scale=scale: F.axpy(scale.repeat(len(x) // 2, 1), x, x):
            y, expected = function(x), function(small)
            close(y[-2:], expected)
            dx = torch.autograd.grad(y, x, x.detach())[0][-2:].clone()
            close(dx, torch.autograd.grad(expected, small, small.detach())[0], atol=1e-3, rtol=1e-3)
            del y


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.crf = surekern.nn.BatchNorm1d(6), surekern.nn.CRF(5, batch_first=True)
        self.register_buffer("tags", torch.randint(5, (4, 6)))

    def forward(self, x):
        return self.crf(F.axpy(x[:, :, 0], self.norm(x), x), self.tags)


def step(model, x):
    result = model(x)
    return result.detach(), *torch.autograd.grad(result, [x, *model.parameters()])


def test_compiled_autocast_and_on_the_cpu(cuda):
    model, x = Model().cuda(), draw((4, 6, 5), cuda)
    expected = step(copy.deepcopy(model).cpu(), x.cpu())
    close(step(model, x), expected, check_device=False)
    close(step(torch.compile(model, fullgraph=True), x), expected, check_device=False)
    with torch.autocast("cuda", torch.float16):
        close(step(model, x), expected, check_device=False)


def test_a_cuda_graph_on_another_stream(cuda):
    model, x, other = Model().cuda(), draw((4, 6, 5), cuda), draw((4, 6, 5), cuda)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step(model, other)
    with torch.cuda.graph(graph, stream=stream):
        found = step(model, x)
    x.data.copy_(other)
    graph.replay()
    close(found, expected, rtol=0, atol=0)
    assert model.norm.num_batches_tracked == 2


def test_a_misaligned_tensor_does_not_get_an_aligned_ones_kernel(cuda):
    memory, norm = torch.randn(8 * 4 * 64 + 1, device=cuda), surekern.nn.BatchNorm1d(4).cuda()
    for x in [memory[:-1].view(8, 4, 64), memory[1:].view(8, 4, 64)] * 2:
        close(norm(x), norm(x.clone()))


def test_a_tensor_that_shrinks_before_the_backward_pass_is_refused(device):
    model = Model().to(device)
    for function in (
        model.norm,
        lambda x: F.axpy(draw((4, 6), device), x, x),
        lambda x: model.crf(x, model.tags, reduction="none"),
    ):
        x = draw((4, 6, 5), device)
        with surekern.force_kernel("triton"):
            y = function(x)
            x.data = x.data[:2].clone()
            with pytest.raises((ValueError, RuntimeError), match="shape"):
                y.sum().backward()


def test_tensors_whose_values_are_not_in_memory(device):
    x, scale = draw((4, 6, 5), device), draw((4, 6), device)
    for function in surekern.nn.BatchNorm1d(6).to(device), lambda x: F.axpy(scale, x, x):
        with surekern.force_kernel("triton"):
            close(function(torch._neg_view(x)), function(-x))
            assert not torch.autograd.grad(function(x).sgn().sum(), x)[0].any()
