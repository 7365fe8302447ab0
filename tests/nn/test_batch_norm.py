import copy
import sys
from pathlib import Path

import pytest

import surekern

torch = pytest.importorskip("torch")
close = torch.testing.assert_close
HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def pair(name="BatchNorm2d", **options):
    """Return our layer and PyTorch's in float64, with the same state."""
    ours, theirs = getattr(surekern.nn, name)(3, **options), getattr(torch.nn, name)(3, **options)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs.double()


def step(layer, x, function=None):
    x = x.detach().requires_grad_()
    y = layer(x) if function is None else function(x)
    dy = torch.arange(y.numel()).remainder(5).reshape(y.shape).to(y.dtype)
    return y, torch.autograd.grad(y, [x, *layer.parameters()], dy), layer.state_dict()


def assert_same(ours, theirs, x, function=None, tolerance=2e-5):
    results = step(ours, x, function), step(theirs, x.double())
    close(*results, check_dtype=False, atol=tolerance, rtol=tolerance)
    return results[0]


def test_the_samples_of_pytorch(python):
    pytest.importorskip("expecttest")
    counts = list(map(int, python(HERE / "pytorch_samples.py").split()))
    assert len(counts) == 6
    assert min(counts) >= 10


def test_two_processes_equal_one(python):
    output = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", HERE / "synchronised.py"),
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )
    assert output.count("agrees") == 2


ROUTES = {
    "eager": lambda layer, x: layer,
    "compiled": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    "plain": lambda layer, x: lambda x: layer(x.as_subclass(Subclass)).as_subclass(torch.Tensor),
}


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
@pytest.mark.slow
def test_training_then_evaluation_follow_pytorch(route, options):
    (ours, theirs), x = pair(**options), torch.randn(4, 3, 5, 2)
    function = ROUTES[route](ours, x)
    for training in True, True, False:
        x = 2 * x.flip(0) + 1
        assert_same(ours.train(training), theirs.train(training), x, function)


@pytest.mark.parametrize("capture", ["inductor", "trace", "export"])
@pytest.mark.slow
def test_a_captured_layer_goes_on_tracking(capture):
    (ours, theirs), x = pair(momentum=None), torch.randn(4, 3, 5, 2)
    if capture == "inductor":
        captured = torch.compile(ours, fullgraph=True, dynamic=True)
    elif capture == "trace":
        captured = torch.jit.trace(ours, x, check_trace=False)
    else:
        batch = [{0: torch.export.Dim("n", min=2)}]
        captured = ours = torch.export.export(ours, (x,), dynamic_shapes=batch).module()
    ours.load_state_dict(theirs.state_dict())
    for samples in 4, 7:
        assert_same(ours, theirs, torch.randn(samples, 3, 5, 2), captured)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_bad_batches_leave_the_state_alone(route):
    layer, x = surekern.nn.BatchNorm1d(3, momentum=None), torch.full((4, 3), torch.inf)
    before, off = copy.deepcopy(layer.state_dict()), torch.zeros(4, dtype=torch.bool)
    call = (
        torch.compile(layer, fullgraph=True, backend="aot_eager") if route == "compiled" else layer
    )
    x = x.as_subclass(Subclass) if route == "plain" else x
    assert not call(x, off).any()
    with pytest.raises(Exception, match="more than 1 value per channel"):
        call(x[:1])
    if route != "plain":
        with pytest.raises(ValueError, match="a mask that leaves 1"):
            call(x, torch.arange(4) == 2)
    close(layer.state_dict(), before)
    assert call(x).isnan().all()
    # Were it counted, the next batch would be averaged with the initial values.
    close(layer.state_dict(), before)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("bad_batch", [0, 1, 2])
def test_cumulative_average_counts_each_channels_finite_batches(route, bad_batch):
    layer = surekern.nn.BatchNorm1d(2, momentum=None)
    call = ROUTES[route](layer, None)
    batches = torch.randn(3, 4, 2) + torch.tensor([0.0, 90, 0])[:, None, None]
    batches[bad_batch, 0, 1] = torch.nan
    for reset in layer.reset_running_stats, layer.num_batches_tracked.zero_:
        reset()
        for batch in batches:
            call(batch)
        close(layer.running_mean, batches.mean(1).nanmean(0))
        close(layer.running_var, batches.var(1).nanmean(0))
        assert layer.num_batches_tracked == 3
    assert list(layer.state_dict()) == list(torch.nn.BatchNorm1d(2).state_dict())


@pytest.mark.parametrize("route", ["eager", "compiled"])
def test_cumulative_average_continues_after_inference_mode(route):
    layer, x = surekern.nn.BatchNorm1d(2, momentum=None), torch.randn(4, 2)
    call = ROUTES[route](layer, None)
    with torch.inference_mode():
        call(x)
    call(x + 2)
    close(layer.running_mean, x.mean(0) + 1)


def test_symbolic_trace_of_a_cumulative_average_keeps_the_state_dict_keys():
    model, x = torch.nn.Sequential(surekern.nn.BatchNorm1d(2, momentum=None)), torch.randn(4, 2)
    traced = torch.fx.symbolic_trace(model)
    traced(x)
    traced(x + 2)
    close(traced.state_dict(), model.state_dict())
    close(model[0].running_mean, x.mean(0) + 1)


def test_a_large_constant_gives_the_bias():
    layer = pair()[0]
    for route in ROUTES.values():
        y = route(layer, None)(torch.full((8, 3, 9, 9), 1e7))
        assert (y.movedim(1, -1) == layer.bias).all()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "shape", "arrange"),
    [
        ("BatchNorm1d", (3, 8), lambda x: x.T),
        ("BatchNorm1d", (4, 9, 3), lambda x: x.movedim(-1, 1)),
        ("BatchNorm2d", (4, 5, 2, 3), lambda x: x.movedim(-1, 1)),
        ("BatchNorm2d", (4, 5, 4, 3), lambda x: x.movedim(-1, 1)[..., ::2]),
        ("BatchNorm2d", (1, 3, 4, 5), lambda x: x.expand(2, -1, -1, -1).mT),
        ("BatchNorm2d", (6, 1, 1, 3), lambda x: x.movedim(-1, 1)),
        ("BatchNorm3d", (2, 5, 2, 4, 3), lambda x: x.movedim(-1, 1)),
        ("SyncBatchNorm", (2, 3, 2, 2, 1, 2, 2), lambda x: x),
        ("BatchNorm2d", (0, 3, 2, 2), lambda x: x),
    ],
)
@pytest.mark.slow
def test_any_strides(route, name, shape, arrange):
    (ours, theirs), x = pair(name), arrange(torch.randn(shape))
    y = assert_same(ours, theirs, x, ROUTES[route](ours, x))[0]
    if x.dim() > 2 and x.movedim(1, -1).is_contiguous():
        assert y.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("whole_layer", [False, True])
@pytest.mark.parametrize("size", [5, 300])
def test_half_types(dtype, whole_layer, size):
    ours, theirs = pair()
    ours.to(dtype if whole_layer else torch.float32)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, size, size, 3).to(dtype).movedim(-1, 1)
    y, (dx, *_), state = step(ours, x)
    expected = step(theirs, x.double())
    assert (y.dtype, dx.dtype, y.stride()) == (dtype, dtype, x.stride())
    tolerance = torch.finfo(dtype).eps
    close(
        (y, dx, state),
        (expected[0], expected[1][0], expected[2]),
        check_dtype=False,
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_whole_layers_of_any_type_go_straight_to_a_kernel(
    monkeypatch, dtype, options, training, frozen
):
    monkeypatch.delattr("surekern.nn.batch_norm.routing.check")
    ours = surekern.nn.BatchNorm1d(11, dtype=dtype, **options).train(training)
    for each in ours.state_dict().values():
        each.copy_(torch.rand(each.shape) + 1)
    theirs = torch.nn.BatchNorm1d(11, dtype=torch.float64, **options).train(training)
    theirs.load_state_dict(ours.state_dict())
    x, dy = torch.randn(2, 4, 11, 5).to(dtype)

    def results(layer, x, dy):
        leaves = [x.requires_grad_(), *layer.requires_grad_(not frozen).parameters()]
        y = layer(x)
        return y, torch.autograd.grad(y, leaves[:1] if frozen else leaves, dy), layer.state_dict()

    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    expected = results(theirs, x.double(), dy.double())
    close(results(ours, x, dy), expected, check_dtype=False, atol=tolerance, rtol=tolerance)


def test_a_half_layer_keeps_a_variance_that_it_could_not_hold():
    layer = surekern.nn.BatchNorm1d(2).half()
    with pytest.warns(RuntimeWarning, match="keep them in float32"):
        assert layer(torch.tensor([[-3e3, 1], [4e3, 3]]).half()).isfinite().all()
    close(
        torch.stack([layer.running_mean, layer.running_var]),
        torch.tensor([[0, 0.2], [1, 1.1]]).half(),
    )


def test_buffers_that_the_kernels_cannot_take_are_still_updated():
    ours, theirs = pair()
    ours.type(torch.float32)
    ours.running_var = torch.ones(6)[::2]
    assert_same(ours, theirs, torch.randn(4, 3, 2, 2))


def test_pruned_and_parametrised_weights_are_the_ones_used():
    from torch.nn.utils import parametrize, prune

    for change in (
        lambda layer: prune.l1_unstructured(layer, "weight", 1),
        lambda layer: parametrize.register_parametrization(layer, "bias", torch.nn.Tanh()),
    ):
        assert_same(*map(change, pair()), torch.randn(4, 3, 2, 2))


ONES, X = torch.ones(3), torch.ones(4, 3, 2)


@pytest.mark.parametrize(
    "arguments",
    [
        (X, None, None),
        (X, ONES, None, None, None, True),
        (X, ONES[:2], ONES),
        (X, ONES, ONES, torch.ones(4)),
        (X, ONES, ONES, ONES.double()),
        (X[:1, :, :1], None, None, None, None, True),
        (X, ONES.clone().requires_grad_(), ONES),
    ],
)
def test_errors_have_the_type_of_pytorchs(arguments):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        torch.nn.functional.batch_norm(*arguments)
    with pytest.raises(theirs.type):
        surekern.nn.functional.batch_norm(*arguments)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": torch.ones(4, 3)}, ValueError, "mask must have"),
        ({"mask": torch.full((4, 2), -1e9)}, ValueError, "only 0 and 1"),
        ({"mask": [[1, 1]] * 4}, TypeError, "mask must be a tensor"),
        ({"mask": torch.ones(4, 2, device="meta")}, RuntimeError, "mask is on meta"),
        ({"residual": X[:1]}, ValueError, "residual must have"),
        ({"residual": X.int()}, TypeError, "residual must be a tensor of"),
        ({"activation": torch.relu}, ValueError, "activation must be"),
    ],
)
def test_our_own_arguments_are_checked(options, error, message):
    layer = surekern.nn.BatchNorm1d(3)
    with pytest.raises(error, match=message):
        layer(X, **options)
    assert layer.num_batches_tracked == 0


def test_an_attention_mask_serves():
    layer, x, mask = surekern.nn.BatchNorm1d(3), torch.randn(4, 3, 2), torch.eye(2, 4).long().T
    close(layer(x, mask), layer(x, mask.bool().contiguous()))


@pytest.mark.parametrize("route", ["compiled", "plain"])
def test_an_additive_mask_that_cannot_be_checked_gives_nan(route):
    layer, x = surekern.nn.BatchNorm1d(1), torch.tensor([[[1.0, 2, 3, 100, 200]]])
    call = (
        torch.compile(layer, fullgraph=True, backend="aot_eager") if route == "compiled" else layer
    )
    mask = torch.tensor([[0, 0, 0, -torch.inf, -torch.inf]])
    assert call(x, mask.as_subclass(Subclass) if route == "plain" else mask).isnan().any()
    assert layer.running_mean == 0


def test_lazy_zeros_and_negations():
    layer, x = surekern.nn.BatchNorm1d(3), torch.randn(4, 3, 2, requires_grad=True)
    assert not torch.autograd.grad(layer(x).sgn().sum(), x)[0].any()
    close(layer(torch._neg_view(x)), layer(-x))
    dy = torch.randn_like(x)
    close(*(torch.autograd.grad(layer(x), x, each) for each in (torch._neg_view(dy), -dy)))


def test_symbolic_tracing():
    ours, theirs = map(torch.nn.Sequential, pair())
    assert_same(torch.fx.symbolic_trace(ours), theirs, torch.randn(4, 3, 2, 2))


def test_memory_that_has_gone_since_the_forward_pass_is_not_read():
    layer, x = surekern.nn.BatchNorm1d(3), torch.randn(4, 3, 2, requires_grad=True)
    y = layer(x)
    layer.half()
    with pytest.raises(RuntimeError, match="changed its shape, type or device"):
        y.sum().backward()
    y = layer.float()(x)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="the kernel needs"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["reference", "torch"])
def test_a_forced_kernel_is_used(name, monkeypatch):
    monkeypatch.setattr("surekern.ops.batch_norm.cpu.with_scratch", None)
    with surekern.force_kernel(name):
        assert_same(*pair(), torch.randn(4, 3, 2, 2))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_opcheck(training, dtype):
    x, residual, dy = (torch.randn(4, 5, 3, dtype=dtype).movedim(-1, 1) for _ in range(3))
    weight, bias, mean, var = (torch.rand(3) + 1 for _ in range(4))
    mask, ops = torch.rand(4, 5) < 0.7, torch.ops.surekern
    rest = mean, var, torch.tensor(3), mask, training, 0.25, 1e-5, True, None
    y, saved, *_ = ops.batch_norm(x, weight, bias, residual, *rest)
    leaves = [each.clone().requires_grad_() for each in (x, weight, bias, residual)]
    for operator, arguments in (
        (ops.batch_norm, (*leaves, *rest)),
        (ops.batch_norm, (leaves[0], *[None] * 7, True, 0.1, 1e-5, False, None)),
        (ops.batch_norm_backward, (dy, x, weight, saved, mask, y, training, None, True)),
        (
            ops.batch_norm_backward,
            (dy.contiguous(), x, None, saved, None, None, training, None, False),
        ),
    ):
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}
    with pytest.raises(RuntimeError, match="weight should contain 3"):
        ops.batch_norm(x, weight[:2], bias, residual, *rest)
    with pytest.raises(RuntimeError, match="saved is not"):
        ops.batch_norm_backward(dy, x, weight, saved[:2], mask, y, training, None, True)


def test_converting_to_sync_keeps_parameters_and_hooks():
    calls, layer = [], torch.nn.BatchNorm2d(3)
    layer.register_forward_hook(lambda *_: calls.append(1))
    model, weight = torch.nn.Sequential(torch.nn.ReLU(), layer), layer.weight
    assert surekern.nn.SyncBatchNorm.convert_sync_batchnorm(model) is model
    model(torch.randn(4, 3, 2, 2))
    assert (type(model[1]), model[1].weight is weight, calls) == (
        surekern.nn.SyncBatchNorm,
        True,
        [1],
    )

    class Frozen(torch.nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    for odd in Frozen(3), torch.nn.LazyBatchNorm2d():
        with pytest.raises(TypeError, match=f"0 is a {type(odd).__name__}"):
            surekern.nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.Sequential(odd))
    assert surekern.nn.SyncBatchNorm(
        3, bias=False
    ).state_dict().keys() == layer.state_dict().keys() - {"bias"}


@pytest.mark.parametrize("momentum", [float("inf"), float("nan")])
def test_momentum_does_not_reach_the_references_gradient(momentum):
    x, found = torch.tensor([[1.0, 2], [3, 7]], requires_grad=True), []
    with surekern.force_kernel("reference"):
        for each in momentum, 0.1:
            running = torch.ones(2), torch.ones(2)
            y = surekern.nn.functional.batch_norm(x, *running, training=True, momentum=each)
            found += torch.autograd.grad(y, x, torch.eye(2))
    assert torch.equal(*found)
