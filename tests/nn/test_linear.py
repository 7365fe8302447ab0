"""nn.Linear beside PyTorch's. test_situations.py runs it in each unusual way."""

import pytest

import surekern

torch = pytest.importorskip("torch")
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def without_the_rule_for_tiny_products(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(surekern.nn.Linear, "least_work", 0)
    monkeypatch.setattr("surekern.nn.linear._MULTIPLIES_BFLOAT16", False)


def pair(k=45, n=21, **options):
    ours, theirs = surekern.nn.Linear(k, n, **options), torch.nn.Linear(k, n, **options)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def is_ours(y):
    return y.grad_fn.name() == "LinearBackward"


def with_gradients(layer, x):
    y = layer(x)
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return y, *torch.autograd.grad(y, leaves, torch.linspace(-1, 1, y.numel()).view_as(y).to(y))


@pytest.mark.parametrize("batch", [(), (0,), (3,), (5, 9), (2, 1, 3)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_it_agrees_with_pytorch(batch, bias, dtype):
    ours, theirs = pair(bias=bias, dtype=dtype)
    x = torch.randn(*batch, 45, dtype=dtype, requires_grad=True)
    found = with_gradients(ours, x)
    assert is_ours(found[0])
    y = theirs.double()(wide := x.detach().double().requires_grad_())
    dy = torch.linspace(-1, 1, y.numel()).view_as(y).to(dtype).double()
    expected = y, *torch.autograd.grad(y, [wide, *theirs.parameters()], dy)
    close(found, tuple(each.to(dtype) for each in expected))


@pytest.mark.parametrize("frozen", ["x", "weight", "bias"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_only_wanted_gradients(frozen, compiled):
    ours, theirs = pair()
    x = torch.randn(30, 45, requires_grad=frozen != "x")
    for layer in ours, theirs:
        getattr(layer, frozen, x).requires_grad_(False)
    expected = with_gradients(theirs, x)
    if compiled:
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="aot_eager")
    close(with_gradients(ours, x), expected)


@pytest.mark.parametrize("rows", [2, 40])
def test_any_strides(rows):
    ours, theirs = pair()
    values = theirs.weight.detach()
    for weight in values.T.contiguous().T, values.repeat_interleave(2, 1)[:, ::2]:
        ours.weight.data, ours.bias.data = weight, theirs.bias.detach().repeat_interleave(2)[::2]
        for x in torch.randn(45, rows).T, torch.randn(45).expand(rows, 45):
            close(*(with_gradients(each, x.requires_grad_()) for each in (ours, theirs)))
    close(*(torch.autograd.grad(each(x).sum(), each.weight) for each in (ours, theirs)))
    close(*(torch.autograd.grad(each(x).sgn().sum(), each.weight) for each in (ours, theirs)))


def test_it_reads_the_live_weight():
    layer, x = pair()[0], torch.randn(30, 45)
    optimiser = torch.optim.AdamW(layer.parameters(), 0.1, fused=True)

    def step():
        layer(x).square().sum().backward()
        optimiser.step()

    for change in (
        step,
        lambda: layer.weight.data.mul_(2),
        lambda: layer.weight.detach().numpy().fill(0.5),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(21, 45))),
    ):
        before = layer(x)
        change()
        assert not torch.allclose(layer(x), before)
        close(layer(x), x @ layer.weight.T + layer.bias)


def test_its_weight_can_still_be_freed_and_regrown():
    """As sharded training does between passes."""
    layer = pair()[0]
    layer(torch.randn(30, 45, requires_grad=True)).sum().backward()
    storage = layer.weight.untyped_storage()
    storage.resize_(0)
    with pytest.raises((TypeError, RuntimeError, ValueError)):
        layer(torch.randn(30, 45))
    storage.resize_(4 * layer.weight.numel())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast_gives_pytorchs_types(dtype):
    x = torch.randn(4, 45, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (with_gradients(each, x) for each in pair(dtype=dtype))
    assert is_ours(found[0])
    close(found, expected, rtol=2**-6, atol=2**-8)


def test_tiny_products_go_to_pytorch(monkeypatch):
    monkeypatch.undo()
    assert not is_ours(surekern.nn.Linear(16, 16)(torch.ones(4, 16)))
    assert is_ours(surekern.nn.Linear(768, 3072)(torch.ones(768)))
    layer, x = surekern.nn.Linear(256, 256), torch.ones(8, 256)
    assert not is_ours(layer(x))
    assert is_ours(layer.half()(x.half()))


def test_so_do_many_rows_of_bfloat16_where_the_cpu_multiplies_it(monkeypatch):
    monkeypatch.setattr("surekern.nn.linear._MULTIPLIES_BFLOAT16", True)
    layer, x = pair()[0], torch.ones(100, 45)
    assert is_ours(layer(x))
    assert is_ours(layer.bfloat16()(x[:3].bfloat16()))
    assert not is_ours(layer(x.bfloat16()))


@pytest.mark.filterwarnings("ignore")
def test_what_only_pytorch_computes():
    (ours, theirs), x = pair(), torch.randn(4, 45)
    close(ours(x.to_sparse()), theirs(x))
    for layout in torch.strided, torch.jagged:
        close(ours(torch.nested.nested_tensor([x, x[:2]], layout=layout)).unbind()[0], theirs(x))
    close(torch.jit.script(ours)(x), theirs(x))
    close(torch.fx.symbolic_trace(ours)(x), theirs(x))
    ours, theirs = pair(dtype=torch.complex64)
    close(ours(x.cfloat()), theirs(x.cfloat()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch lacks oneDNN")
def test_no_inputs_in_the_layout_of_onednn(monkeypatch):
    monkeypatch.undo()
    layer = surekern.nn.Linear(0, 9, bias=False)
    layer.weight = torch.nn.Parameter(torch.ones(9, 0).to_mkldnn())
    for x in torch.ones(4, 0), torch.ones(4, 0).to_mkldnn():
        close(layer(x), torch.zeros(4, 9))


def test_bad_inputs_get_pytorchs_errors():
    layer = pair()[0]
    for x in torch.ones(4, 44), torch.ones(()), torch.ones(4, 45).double(), torch.ones(45).long():
        with pytest.raises(RuntimeError):
            layer(x)
    with pytest.raises(TypeError, match="must be Tensor"):
        layer(None)
    x = torch.ones(4, 44)
    with pytest.raises(ValueError, match="fit together"):
        torch.ops.surekern.linear(x, layer.weight, None)
    for arguments in (None, layer.weight), (x[:3], None):
        with pytest.raises(ValueError, match="fit together"):
            torch.ops.surekern.linear_backward(x, *arguments, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(dtype):
    layer, ops = pair(dtype=dtype)[0], torch.ops.surekern
    x, dy = torch.randn(45, 4, dtype=dtype).T, torch.randn(4, 21, dtype=dtype)
    for operator, arguments in (
        (ops.linear, (x.clone().requires_grad_(), layer.weight, layer.bias)),
        (ops.linear, (x, layer.weight, None)),
        (ops.linear_backward, (dy, x, layer.weight.detach(), True)),
        (ops.linear_backward, (dy, x, None, False)),
    ):
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_outputs_are_apart_and_can_be_changed_in_place(dtype):
    layer, x = pair(8, 700, dtype=dtype)[0], torch.randn(2, 600, 8, dtype=dtype)
    first = layer(x[0]).relu_()
    kept = first.detach().clone()
    layer(x[1]).relu_().sum().backward()
    assert torch.equal(first, kept)
