"""Which batch norm calls go to PyTorch. Without a GPU, CPU tensors claim to be on one."""

import copy
import pickle

import pytest

import surekern

torch = pytest.importorskip("torch")
nn = torch.nn
LARGE_SHAPE = 1 << 12, 4, 1 << 13


@pytest.fixture
def get_implementation(monkeypatch, scratch_registry):
    """Return a function that calls a layer on the GPU, and tells whose batch norm ran."""
    device, calls = "cuda" if torch.cuda.is_available() else "cpu", []

    def record_call(*arguments, out):
        calls.append("surekern")

    for op in "batch_norm", "batch_norm_backward":
        surekern.register_kernel(op, precision="float32", target="cuda", priority=1)(record_call)
    monkeypatch.setattr(nn.functional, "batch_norm", lambda x, *_: calls.append("pytorch") or x)
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)

    def call_layer(layer, shape=(8, 4, 5), **keywords):
        layer.to(device)(torch.empty(shape, device=device), **keywords)
        return calls.pop()

    return call_layer


def make_switched_layer(**options):
    report = surekern.nn.accelerate(layer := nn.BatchNorm1d(4, **options))
    assert "left to PyTorch" in str(report)
    assert list(report.delegated) == [""]
    return layer


def test_switched_layer_leaves_training_and_small_inference_to_pytorch(get_implementation):
    original = make_switched_layer()
    for layer in original, copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
        assert get_implementation(layer.train()) == "pytorch"
        assert get_implementation(layer.train(), LARGE_SHAPE) == "pytorch"
        assert get_implementation(layer.eval(), LARGE_SHAPE) == "pytorch"
        with torch.no_grad():
            assert get_implementation(layer.eval()) == "pytorch"
            assert get_implementation(layer.eval(), LARGE_SHAPE) == "surekern"


def test_batch_statistics_in_evaluation_are_left_to_pytorch(get_implementation):
    layer = make_switched_layer(track_running_stats=False).eval().requires_grad_(False)
    assert get_implementation(layer, LARGE_SHAPE) == "pytorch"


def test_large_inference_that_needs_a_conversion_is_left_to_pytorch(get_implementation):
    layer = make_switched_layer().half().eval().requires_grad_(False)
    assert get_implementation(layer, LARGE_SHAPE) == "pytorch"


def test_switched_layer_keeps_our_keywords_and_forced_kernels(get_implementation):
    layer = make_switched_layer()
    assert get_implementation(layer, activation="relu") == "surekern"
    with surekern.force_kernel("record_call"):
        assert get_implementation(layer) == "surekern"
    with surekern.force_kernel("plain", "axpy"):
        assert get_implementation(layer) == "pytorch"


def test_layers_built_from_surekern_keep_our_kernels(get_implementation):
    built = surekern.nn.BatchNorm1d(4)
    surekern.nn.accelerate(built)
    converted = surekern.nn.SyncBatchNorm.convert_sync_batchnorm(make_switched_layer())
    for layer in built, converted:
        assert get_implementation(layer.train()) == get_implementation(layer.eval()) == "surekern"


def test_device_without_a_kernel_is_left_to_pytorch():
    layer = make_switched_layer().to("meta").eval().requires_grad_(False)
    with torch.profiler.profile() as profile:
        layer(torch.empty(LARGE_SHAPE, device="meta"))
    assert "aten::batch_norm" in {event.name for event in profile.events()}


CALL_WITH_TRITON_VERSION = """
import sys, torch, triton, surekern
triton.__version__ = sys.argv[1]
(kernel,) = surekern.kernels("crf", target="cuda", precision="float32")
print(kernel.declines(surekern.Call("crf", "float32", "any", (4, 3))))
torch.Tensor.is_cuda = True
print(surekern.which_kernel("crf", torch.ones(2, 2, 3)).name)
"""


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0+git1"])
def test_untested_triton_version_gets_the_pytorch_fallback(python, version):
    pytest.importorskip("triton")
    output = python("-c", CALL_WITH_TRITON_VERSION, version, TRITON_INTERPRET=1)
    assert output.splitlines() == [f"Triton must be 3.6 to 3.9, got {version}", "plain"]
