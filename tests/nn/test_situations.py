"""Ways of running a module in which a custom kernel is easily, and silently, wrong."""

import copy
import pickle
import sys

import pytest

import surekern

torch = pytest.importorskip("torch")
from support import subjects  # noqa: E402

close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


CRFS = ["Likelihood", "MeanLikelihood", "Marginals"]
NORMS = ["BatchNorm", "FusedBatchNorm", "FrozenBatchNorm"]


@pytest.fixture(params=["Axpy", "Linear", *CRFS, *NORMS])
def module(request):
    torch.manual_seed(0)
    return getattr(subjects, request.param)().double()


@pytest.fixture
def decoder():
    torch.manual_seed(0)
    return subjects.Decoder().double()


def draw():
    return torch.randn(subjects.SHAPE, dtype=torch.float64, requires_grad=True)


def with_gradients(module, function, x):
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


def assert_right(module, function):
    x = draw()
    close(with_gradients(module, function, x), with_gradients(module, module.oracle, x))


def test_eager(module):
    assert_right(module, module)
    with torch.inference_mode():
        x = draw()
        result = module(x)
    close(result, module.oracle(x.clone()))


def test_second_derivatives(module):
    def penalty(function):
        def of(x):
            return torch.autograd.grad(function(x).square().sum(), x, create_graph=True)[0]

        return of

    x = draw()
    close(*(with_gradients(module, penalty(function), x) for function in (module, module.oracle)))
    assert torch.autograd.gradgradcheck(module, x, fast_mode=True)


def test_function_transforms(module):
    x, tangent = draw().detach(), draw().detach()
    for transform in (
        lambda f: torch.func.jvp(f, (x,), (tangent,)),
        lambda f: torch.func.jacrev(f)(x),
        lambda f: torch.func.hessian(lambda x: f(x).square().sum())(x),
        lambda f: torch.vmap(f)(torch.stack([x, tangent])),
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ):
        close(transform(module), transform(module.oracle))


def test_forward_mode(module):
    x, tangent = draw().detach(), draw().detach()
    with torch.autograd.forward_ad.dual_level():
        dual = module(torch.autograd.forward_ad.make_dual(x, tangent))
        found = torch.autograd.forward_ad.unpack_dual(dual).tangent
    close(found, torch.func.jvp(module.oracle, (x,), (tangent,))[1])


def test_vmap_over_a_backward_pass(module):
    x = draw()

    def rows(function):
        y = function(x)
        upstream = torch.arange(2.0 * y.numel(), dtype=y.dtype).reshape(2, *y.shape)
        return torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(upstream)

    close(rows(module), rows(module.oracle))


def test_trace(module):
    assert_right(module, torch.jit.trace(module, draw()))


@pytest.mark.slow
def test_export(module):
    program, x = torch.export.export(module, (draw(),)), draw()
    assert "surekern" not in str([node.target for node in program.graph.nodes])
    close(program.module()(x), module.oracle(x))


@pytest.mark.slow
def test_make_fx(module):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = draw()
    close(make_fx(module)(draw())(x), module.oracle(x))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.slow
def test_onnx(module, dynamo):
    x = draw().float()
    close(subjects.run_as_onnx(module.float(), draw().float(), x, dynamo)[0], module.oracle(x))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.slow
def test_onnx_decoding(decoder, dynamo):
    x = draw().float()
    decoder.forward = lambda x: decoder.crf.decode_padded(x, decoder.mask)
    close(subjects.run_as_onnx(decoder.float(), draw().float(), x, dynamo)[0], decoder(x))


def test_a_traced_crf_takes_other_batches_and_refuses_other_lengths():
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.crf = surekern.nn.CRF(3)

        def forward(self, x, tags, mask):
            return (
                self.crf(x, tags, mask, "mean"),
                self.crf.decode_padded(x, mask),
                self.crf.marginals(x),
            )

    def inputs(steps, sequences):
        return (
            torch.randn(steps, sequences, 3),
            torch.randint(3, (steps, sequences)),
            torch.rand(steps, sequences) < 0.6,
        )

    tagger = Tagger()
    traced, other = torch.jit.trace(tagger, inputs(4, 2)), inputs(4, 5)
    close(traced(*other), tagger(*other))
    for steps in 1, 3, 5:
        with pytest.raises(RuntimeError, match="Expected 4 elements"):
            traced(*inputs(steps, 2))
    with pytest.raises(RuntimeError, match="use decode_padded"):
        torch.jit.trace(lambda x: tagger.crf.decode(x), other[0])


@pytest.mark.slow
def test_decoding_by_every_route(decoder):
    x = draw()
    for function in (
        torch.jit.trace(decoder, draw()),
        torch.export.export(decoder, (draw(),)).module(),
        torch.compile(decoder, fullgraph=True, backend="aot_eager"),
        lambda x: [each[0] for each in torch.vmap(decoder)(x[None])],
    ):
        close(tuple(function(x)), decoder(x))
    lists = decoder.crf.decode(x, decoder.mask)
    assert torch.compile(decoder.crf.decode, backend="aot_eager")(x, decoder.mask) == lists
    assert decoder.crf.decode(x.as_subclass(subjects.Subclass), decoder.mask) == lists


@pytest.mark.slow
def test_compile_runs_our_operators(module):
    graphs = []
    torch.compiler.reset()
    torch.compile(
        module, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )(draw())
    assert "torch.ops.surekern" in graphs[0]
    torch.compiler.reset()
    assert_right(module, torch.compile(module, fullgraph=True))


@pytest.mark.slow
def test_compiled_transforms(module):
    x, tangent = draw().detach(), draw().detach()
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: torch.func.jvp(module, (x,), (tangent,)), backend="aot_eager"
    )
    close(compiled(x), torch.func.jvp(module.oracle, (x,), (tangent,)))


@pytest.mark.slow
def test_one_compilation_serves_any_length():
    crf = surekern.nn.CRF(3, constraints=subjects.RULES)
    torch.compiler.reset()
    compiled = torch.compile(crf, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps, stance in (6, "default"), (9, "fail_on_recompile"):
        x, tags = torch.randn(steps, 4, 3, requires_grad=True), torch.randint(2, (steps, 4))
        with torch.compiler.set_stance(stance):
            close(
                *(
                    with_gradients(crf, lambda x, f=f, tags=tags: f(x, tags), x)
                    for f in (compiled, crf)
                )
            )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_opcheck(transposed, dtype):
    subject, ops = subjects.Likelihood(), torch.ops.surekern
    x = torch.randn(4, 3, 3).transpose(0, 1) if transposed else torch.randn(subjects.SHAPE)
    x, scale = x.to(dtype).requires_grad_(), torch.randn(3, 4, 1, dtype=dtype, requires_grad=True)
    inputs = x, *subject.crf.parameters(), subject.crf._forbidden, subject.mask, subject.tags, True
    fixed = [each.detach() for each in inputs[:-1]] + [True]
    for operator, arguments in (
        (ops.axpy, (scale, x, torch.randn_like(x))),
        (ops.axpy_backward, (torch.randn_like(x), scale.detach(), x.detach())),
        (ops.crf, inputs),
        (ops.crf_marginals, inputs),
        (ops.crf_backward, (*fixed, torch.randn(3))),
        (ops.crf_marginals_backward, (*fixed, torch.randn(subjects.SHAPE))),
        (ops.crf_n_best, (*fixed, 1)),
        (ops.crf_n_best, (*fixed, 3)),
    ):
        assert set(torch.library.opcheck(operator.default, tuple(arguments)).values()) == {
            "SUCCESS"
        }


def test_autocast(module):
    module, x = module.float(), draw().float()
    with torch.autocast("cpu", torch.bfloat16):
        low = x @ torch.eye(3)
        y = module(low)
    if isinstance(module, subjects.Linear):
        module.bfloat16().float()
    # As with PyTorch's, batch norm keeps its input's type unless a float32 residual is added.
    keeps_type = type(module) in (subjects.BatchNorm, subjects.FrozenBatchNorm, subjects.Linear)
    assert (low.dtype, y.dtype) == (torch.bfloat16, low.dtype if keeps_type else torch.float32)
    close(y, module.oracle(low.float()).to(y.dtype))
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_the_output_can_be_changed_in_place(module):
    x = draw()
    if isinstance(module, subjects.FusedBatchNorm):
        # As after any ReLU.
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            module(x).add_(1).sum().backward()
        return
    close(
        with_gradients(module, lambda x: module(x).add_(1).relu_(), x),
        with_gradients(module, lambda x: (module.oracle(x) + 1).relu(), x),
    )


def test_changing_an_input_before_backward_is_an_error_or_harmless(module):
    leaf = draw()
    expected, x = with_gradients(module, module.oracle, leaf)[1][0], leaf.clone()
    y = module(x)
    with torch.no_grad():
        x.zero_()
    if isinstance(module, subjects.MeanLikelihood):
        close(torch.autograd.grad(y.square().sum(), leaf)[0], expected)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_subclass_stays_one(module):
    assert type(module(draw().as_subclass(subjects.Subclass))) is subjects.Subclass
    assert_right(
        module, lambda x: module(x.as_subclass(subjects.Subclass)).as_subclass(torch.Tensor)
    )


def test_a_device_without_kernels(module):
    expected, x = module(draw()), draw().detach().to("meta").requires_grad_()
    y, gradients = with_gradients(module, module.to("meta"), x)
    assert (y.device.type, y.shape, y.dtype, gradients[0].shape) == (
        "meta",
        expected.shape,
        expected.dtype,
        x.shape,
    )


def test_the_route_of_a_gpu(module, monkeypatch):
    """CPU tensors that deny it take the path of any device with values and no kernel."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "from_numpy", None)
        assert_right(module, module)
    if isinstance(module, subjects.Likelihood):
        module.tags[1, 0] = 2
        with pytest.raises(ValueError, match="sequence 1, step 0: tag 2 cannot start"):
            module.crf(draw(), module.tags, module.mask)


def test_copies_pickles_and_conversions(module):
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert_right(twin, twin)
    x = draw().detach().bfloat16()
    y = module.to(torch.bfloat16)(x)
    assert y.dtype == (torch.float32 if isinstance(module, subjects.Likelihood) else x.dtype)
    close(y, module.double().oracle(x.double()).to(y.dtype))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(module, reentrant):
    from torch.utils.checkpoint import checkpoint

    x = draw()
    checkpoint(module, x, use_reentrant=reentrant).square().sum().backward()
    close([t.grad for t in (x, *module.parameters())], with_gradients(module, module.oracle, x)[1])


@pytest.mark.parametrize("start", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
@pytest.mark.slow
def test_data_loader_workers(module, start):
    x = draw().detach()
    expected, outputs = module(x), subjects.Outputs(module, x)
    loader = torch.utils.data.DataLoader(
        outputs, None, num_workers=1, multiprocessing_context=start, timeout=120
    )
    close(list(loader), [expected] * 2)


@pytest.mark.slow
def test_distributed_data_parallel(module, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    inputs = [draw().detach(), draw().detach()]
    torch.multiprocessing.spawn(subjects.train_in_parallel, (module, inputs, tmp_path), nprocs=2)
    loss = sum(module.oracle(x).square().sum() for x in inputs) / 2
    expected = torch.autograd.grad(loss, list(module.parameters()))
    for rank in 0, 1:
        close(torch.load(tmp_path / f"{rank}.pt"), expected)
