"""A call that is remembered must not answer for one that differs."""

import copy

import pytest

import surekern

torch = pytest.importorskip("torch")
from torch.nn.functional import batch_norm  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from surekern.nn import functional  # noqa: E402

CHANGES = {
    "strides": lambda t: torch.stack([t, t], -1)[..., 0],
    "reversed axes": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "negated view": lambda t: torch._neg_view(-t),
    "no gradient": lambda t: t.detach(),
    "parameter": lambda t: torch.nn.Parameter(t.detach()),
}
CALLS = {
    "axpy": (
        [(2, 3, 1), (2, 3, 4), (2, 3, 4)],
        functional.axpy,
        lambda scale, x, bias: scale * x + bias,
    ),
    "batch_norm": (
        [(2, 3, 4), (3,), (3,)],
        lambda x, *affine: functional.batch_norm(x, torch.zeros(3), torch.ones(3), *affine, True),
        lambda x, *affine: batch_norm(x, None, None, *affine, True),
    ),
    "fused": (
        [(2, 3, 4), (3,), (3,), (2, 3, 4)],
        lambda x, w, b, skip: functional.batch_norm(
            x, torch.zeros(3), torch.ones(3), w, b, True, residual=skip, activation="relu"
        ),
        lambda x, w, b, skip: (batch_norm(x, None, None, w, b, True) + skip).relu(),
    ),
    "residual": (
        [(2, 3, 4), (3,), (3,), (2, 3, 4)],
        lambda x, w, b, skip: functional.batch_norm(
            x, torch.zeros(3), torch.ones(3), w, b, True, residual=skip
        ),
        lambda x, w, b, skip: batch_norm(x, None, None, w, b, True) + skip,
    ),
}


def results(call, inputs, dy):
    y = call(*inputs)
    return y, torch.autograd.grad(y, [each for each in inputs if each.requires_grad], dy)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("name", CALLS)
def test_each_tensor_in_another_form(name, change):
    (shapes, ours, theirs), _ = CALLS[name], torch.manual_seed(0)
    usual = [torch.randn(shape, requires_grad=True) for shape in shapes] + [torch.randn(2, 3, 4)]
    for place in range(len(usual)):
        *inputs, dy = (change(t) if i == place else t for i, t in enumerate(usual))
        results(ours, usual[:-1], usual[-1])
        for _ in range(2):
            torch.testing.assert_close(results(ours, inputs, dy), results(theirs, inputs, dy))


@pytest.mark.parametrize("name", CALLS)
def test_checks_and_modes_still_apply(name):
    shapes, ours, _ = CALLS[name]
    inputs, seen = [torch.randn(shape, requires_grad=True) for shape in shapes], []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    assert ours(*inputs).requires_grad
    with torch.no_grad():
        assert not ours(*inputs).requires_grad
    with pytest.raises((ValueError, RuntimeError), match="bias"):
        ours(*inputs[:2], inputs[2][:1], *inputs[3:])
    with Watcher():
        ours(*inputs)
    assert any("mul" in each for each in seen)


@pytest.mark.usefixtures("scratch_registry")
def test_a_kernel_registered_later_is_used():
    inputs = [torch.ones(shape) for shape in CALLS["axpy"][0]]
    assert (functional.axpy(*inputs) == 2).all()
    surekern.register_kernel("axpy", precision="float32", name="sevens", priority=100)(
        lambda *arguments, out: out[0].fill(7)
    )
    assert (functional.axpy(*inputs) == 7).all()
    with surekern.force_kernel("reference"):
        assert (functional.axpy(*inputs) == 2).all()


MODULES = {
    "Linear": ((4, 4), "weight", lambda layer: layer(torch.ones(3, 4))),
    "BatchNorm1d": ((4,), "weight", lambda layer: layer(torch.eye(4))),
    "CRF": ((4,), "transitions", lambda crf: crf.marginals(torch.ones(3, 2, 4))),
}


@pytest.mark.parametrize("name", MODULES)
def test_whatever_stands_before_a_parameter_is_used(name):
    (sizes, attribute, call), kind = MODULES[name], getattr(surekern.nn, name)
    usual = kind(*sizes)
    other = torch.rand_like(getattr(usual, attribute))
    shadowed, subclassed = copy.deepcopy(usual), copy.deepcopy(usual)
    vars(shadowed)[attribute] = other
    subclassed.__class__ = type("Masked", (kind,), {attribute: property(lambda _: other)})
    getattr(usual, attribute).data = other
    for layer in shadowed, subclassed:
        torch.testing.assert_close(call(layer), call(usual))
