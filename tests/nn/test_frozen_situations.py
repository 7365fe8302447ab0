"""The situations of test_situations.py, for frozen layers. Each gives eager's result, or raises."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import surekern

torch = pytest.importorskip("torch")
from support import models, subjects  # noqa: E402

nn, close = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
NO_GRADIENT = "a frozen layer has no gradient"


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
        self.conv = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
        self.mlp, self.normed, self.last = models.mlp(), models.normed_mlp(), conv1d(5, 3)
        nn.init.normal_(self.last.weight)
        models.trained(self)

    def forward(self, x):
        rows = self.conv(x).flatten(0, 1)
        y = self.mlp(rows) + self.normed(rows) + rows[:, :3] @ self.mlp[4].weight[:, :3]
        return self.last(y)


@pytest.fixture(params=["float", "int8"])
def frozen(request):
    torch.manual_seed(0)
    return surekern.nn.freeze(EveryKind(), int8=request.param == "int8")


def draw():
    return torch.randn(2, 4, 6)


def test_no_derivative_is_silently_dropped(frozen):
    from torch.autograd import forward_ad
    from torch.utils.checkpoint import checkpoint

    def forward_mode(x):
        with forward_ad.dual_level():
            frozen(forward_ad.make_dual(x, x))

    x = draw().requires_grad_()
    close(frozen(x), frozen(x.detach()), atol=0, rtol=0)
    for differentiate in (
        lambda x: frozen(x).sum().backward(),
        lambda x: torch.autograd.grad(frozen(x).sum(), x, create_graph=True),
        lambda x: torch.func.jvp(frozen, (x,), (x,)),
        torch.func.jacrev(frozen),
        forward_mode,
        lambda x: checkpoint(frozen, x, use_reentrant=False).sum().backward(),
        lambda x: checkpoint(frozen, x, use_reentrant=True).sum().backward(),
    ):
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            differentiate(x)


def test_a_head_trains_on_it(frozen, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    model, x = nn.Sequential(frozen, head := nn.Linear(5, 1)), draw()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    close(head.weight.grad[0], frozen(x).sum(0))


@pytest.mark.slow
def test_captured_graphs(frozen):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, programs = draw(), [torch.export.export(frozen, (draw(),), strict=s) for s in (False, True)]
    assert "surekern" not in str([node.target for each in programs for node in each.graph.nodes])
    for captured in (
        *(program.module() for program in programs),
        torch.jit.trace(frozen, draw()),
        make_fx(frozen)(draw()),
        lambda x: torch.vmap(frozen)(x[None])[0],
    ):
        close(captured(x), frozen(x))
    nested = nn.Sequential(frozen.conv, frozen.mlp)
    close(torch.fx.symbolic_trace(nested)(x), nested(x))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.slow
def test_onnx(frozen, dynamo):
    x = draw()
    close(subjects.run_as_onnx(frozen, draw(), x, dynamo)[0], frozen(x))


@pytest.mark.slow
def test_compile_runs_our_operator(frozen):
    graphs, x = [], draw()
    torch.compiler.reset()
    torch.compile(
        frozen, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )(x)
    assert graphs[0].count("torch.ops.surekern.frozen_linear") == 6
    torch.compiler.reset()
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    close(compiled(x), frozen(x))
    frozen.load_state_dict(surekern.nn.freeze(EveryKind(), frozen.last._int8).state_dict())
    close(compiled(x), frozen(x))
    y = compiled(x.requires_grad_())
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        y.sum().backward()


@pytest.mark.slow
def test_inductor_and_opcheck(frozen):
    x = draw()
    torch.compiler.reset()
    close(torch.compile(frozen.mlp, fullgraph=True, dynamic=True)(x), frozen.mlp(x))
    arguments = x.transpose(0, 1), frozen.mlp[0]._number, 20, "gelu"
    results = torch.library.opcheck(torch.ops.surekern.frozen_linear.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_autocast(frozen):
    x = draw()
    with torch.autocast("cpu", torch.bfloat16):
        y = frozen(x)
    assert y.dtype is torch.bfloat16
    close(y.float(), frozen(x), atol=0.1, rtol=0.05)


def test_inference_mode_and_changing_the_output_in_place(frozen):
    x = draw()
    with torch.inference_mode():
        made_there, y = surekern.nn.freeze(frozen), frozen(x).add_(1).relu_()
    for each in frozen, made_there:
        close(each(x.requires_grad_()).add_(1).relu_(), y)


def test_a_subclass_stays_one(frozen):
    x = draw()
    y = frozen(x.as_subclass(subjects.Subclass))
    assert type(y) is subjects.Subclass
    close(y.as_subclass(torch.Tensor), frozen(x))


def test_conversions(frozen):
    x = draw()
    y = frozen(x)
    close(frozen.to("cpu").share_memory()(x), y, atol=0, rtol=0)
    close(frozen.double()(x.double()), y.double(), atol=1e-5, rtol=1e-5)
    close(frozen.half()(x.half()), y.half(), atol=0.05, rtol=0.02)
    assert frozen.last.weight.dtype is torch.float16
    on_meta = frozen.to("meta")(x.half().to("meta"))
    assert (on_meta.is_meta, on_meta.shape, on_meta.dtype) == (True, y.shape, torch.float16)


def test_copies_and_threads(frozen):
    x = draw()
    twins = [copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))]
    y = frozen(x)
    frozen.double()
    with ThreadPoolExecutor(8) as pool:
        close(list(pool.map(lambda twin: twin(x), twins * 8)), [y] * 16, atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="cannot train"):
        twins[1].train()


@pytest.mark.parametrize("start", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
@pytest.mark.slow
def test_other_processes_give_the_same_bits(start):
    model = nn.Sequential(*(surekern.nn.freeze(models.folding_mlp(), int8=True), nn.Linear(3, 3)))
    frozen, x = surekern.nn.freeze(model), torch.randn(9, 6)
    loader = torch.utils.data.DataLoader(
        subjects.Outputs(frozen, x), None, num_workers=1, multiprocessing_context=start, timeout=120
    )
    close(list(loader), [frozen(x)] * 2, atol=0, rtol=0)
