import pytest

import surekern

torch = pytest.importorskip("torch")
axpy = surekern.nn.functional.axpy


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_equals_addcmul(dtype, layout):
    torch.manual_seed(0)
    tensors = [
        torch.randn(2, 5, *plane).to(dtype, memory_format=layout)
        for plane in ((1, 1), (3, 7), (3, 7))
    ]
    scale, x, bias = wide = [tensor.double().requires_grad_() for tensor in tensors]
    y, expected = (
        axpy(*(tensor.requires_grad_() for tensor in tensors)),
        torch.addcmul(bias, scale, x),
    )
    assert y.is_contiguous(memory_format=layout)
    torch.testing.assert_close(y, expected.to(dtype))
    # The gradient of a sum arrives with strides of 0.
    gradients = torch.autograd.grad(expected.sum(), wide)
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), tensors), [g.to(dtype) for g in gradients]
    )


def test_x_is_not_kept_for_a_fixed_scale():
    leaf = torch.ones(1, 2, 3, requires_grad=True)
    x = leaf.clone()
    y = axpy(torch.full((1, 2), 5.0), x, x)
    x.zero_()
    assert (torch.autograd.grad(y.sum(), leaf)[0] == 6).all()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bad_input(device):
    x = torch.ones(2, 3, 4, device=device)
    with pytest.raises(ValueError, match="bias must have x's shape"):
        axpy(x[..., 0], x, x[:1])
    with pytest.raises(ValueError, match="scale must have shape"):
        axpy(x[0, :, 0], x, x)
    with pytest.raises(TypeError, match="x must be a tensor of one of"):
        axpy(x[..., 0], x.long(), x)
    with pytest.raises(TypeError, match="scale must be a tensor"):
        axpy(2.0, x, x)
